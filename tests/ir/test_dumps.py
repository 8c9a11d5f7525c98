"""Printing each pass's result, and overriding the tuning."""

import re

import numpy as np
import pytest
from oracle import check, sample

import fusee
from fusee import modes
from fusee.backends.c.tiling import Tiling
from fusee.ir.plan import planner
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu


def every_step(x, i):
    y = np.concatenate([x[:, 1:], np.cumsum(x, 1)[:, :1]], 1)[i] @ x.T
    y = fusee.fori_loop(0, 3, lambda n, carry: carry[::-1] + n, y)
    y += fusee.while_loop(lambda v: v < 9, lambda v: v * v + 2, y[0, 0])
    return fusee.cond(y.sum() > 0, np.linalg.inv, np.negative, y[:, :4])


def dump(names, monkeypatch, capsys, backend="c"):
    monkeypatch.setenv("FUSEE_DUMP", names)
    assert fusee.jit(every_step, backend=backend).lower(sample(20, 30), np.arange(4)).source
    return capsys.readouterr().err


@pytest.mark.parametrize("backend", ["c", "triton"])
def test_every_pass_can_be_dumped(backend, monkeypatch, capsys):
    text = dump("all", monkeypatch, capsys, backend)
    passes = [*planner.GRAPH_PASSES, *planner.PLAN_PASSES]
    assert set(re.findall(r"(?m)^--- after (\w+)", text)) == {"lower", *(each.__name__ for each in passes)}
    for part in ("launch for", "call matmul", "repeat trip1 < 3", "nest:", "else:", "of the arena"):
        assert part in text
    assert ("Tiling(vector=" if backend == "c" else "Blocks(sides=") in text


def test_only_the_named_passes_are_dumped(monkeypatch, capsys):
    assert re.findall(r"(?m)^--- (.*)", dump("fuse,choices", monkeypatch, capsys)) == ["after fuse", "choices"]


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def test_another_table_gives_another_program(jit):
    function, x = jit(softmax), sample(30, 70)
    usual = function.lower(x).stats.kernels
    function(x)
    with modes.changed(tuning=Tuning(Cpu(most_expressions=1), Gpu(most_expressions=1))):
        assert function.lower(x).stats.kernels > usual
        np.testing.assert_allclose(function(x), softmax(x), rtol=1e-5)
    assert function.cache_info().misses == 2


class Halving(Tuning):
    def revise(self, choices):
        if isinstance(choices, Tiling):
            return choices._replace(tiles={axis: -(-tile // 2) for axis, tile in choices.tiles.items()})
        return choices.halved(self.gpu)


@pytest.mark.parametrize("backend", ["c", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_kernels_choices_can_be_overridden(jit):
    x = sample(30, 70)
    usual = jit(softmax).lower(x).source
    with modes.changed(tuning=Halving()):
        assert jit(softmax).lower(x).source != usual
        check(jit, softmax, x)
