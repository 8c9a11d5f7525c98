"""A hot GPU kernel tries rival blocks, which change no bit, and the winner is kept on disk."""

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee import modes
from fusee.backends.triton.rivals import rivals_of
from fusee.ir.targets import Tuning
from fusee.ir.targets.gpu import Gpu
from fusee.programs.codegen import Code


def smooth(x):
    for _ in range(2):
        x = 0.3 * (np.roll(x, 1, 0) + np.roll(x, -1, 1))
        x = 0.3 * (np.roll(x, -1, 0) + np.roll(x, 1, 1))
    return x


PROGRAMS = {
    "elementwise": lambda x: np.sqrt(x * x + 1),
    "transposed": lambda x: np.ascontiguousarray(x.T) * 3,
    "argmax": lambda x: x.argmax(1),
    "count": lambda x: (x > 0).cumsum(0),
    "stencils": smooth,
}
EAGER_TO_TILE = {"least_tiled_bytes": 600, "least_tiling_gain": 0.01}


def kernels(function, x):
    return fusee.jit(function, backend="triton").lower(x)._program.code.triton


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_rival_gives_the_same_bits(name, backend):
    function, gpu, x = PROGRAMS[name], Gpu(**EAGER_TO_TILE, rival_tiles=2), sample(20, 270, dtype="f4") / 7
    with modes.changed(tuning=Tuning(gpu=gpu)):
        ((kernel, code),) = kernels(function, x).items()
    rivals = rivals_of(kernel, code.blocks, gpu)
    assert rivals and code.blocks not in rivals
    for rival in rivals:

        class Forced(Tuning):
            def revise(self, choices, rival=rival):
                return rival

        with modes.changed(tuning=Forced(gpu=gpu)):
            assert_same(fusee.jit(function, backend=backend)(x), function(x), str(rival), rtol=0)


@pytest.mark.parametrize("function", [lambda x: x.sum(1), lambda x: x.max(1), lambda x: x.cumsum(1)])
def test_a_result_that_shows_its_order_has_no_rivals(function):
    ((kernel, code),) = kernels(function, sample(3000, 500, dtype="f4")).items()
    assert not rivals_of(kernel, code.blocks, Gpu())


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_contest_waits_for_a_hot_kernel_and_is_held_once(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    compiled, rival = [], Code.rival
    monkeypatch.setattr(Code, "rival", lambda *args: compiled.append(args) or rival(*args))
    x = sample(700, 900, dtype="f4") / 7
    gpu, want = Gpu(**EAGER_TO_TILE, least_contested_work=1, work_between_rivals=x.nbytes), PROGRAMS[name](x)
    for is_first in (True, False):
        with modes.changed(tuning=Tuning(gpu=gpu)):
            function = fusee.jit(PROGRAMS[name], backend="triton")
            compiled.clear()
            for call in range(120):
                assert_same(function(x), want, rtol=0)
                assert call or not compiled
        assert bool(compiled) == is_first


def test_products_do_not_make_a_program_look_hot_early():
    """A rival compiles inside a call, so the calls between two must take much longer than that."""
    x, w = np.empty((8192, 1024), "f4"), np.empty((1024, 4096), "f4")
    program = fusee.jit(lambda x, w: np.tanh(x @ w), backend="triton").lower(x, w)._program
    calls_between_rivals = Gpu().work_between_rivals / sum(map(program.code.work_of, program.plan.launches))
    assert calls_between_rivals > 1000
