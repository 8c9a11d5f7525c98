"""Value numbering across the scopes of a kernel."""

import collections
import re

import numpy as np
import pytest
from oracle import check, sample
from workloads import WORKLOADS, Data

import fusee
from fusee.backends.c import tiling
from fusee.ir.dtypes import F32, I64
from fusee.ir.errors import InvalidIRError
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Builder, Expr
from fusee.ir.kernel.kernel import Kernel, Store
from fusee.ir.kernel.schedule import Branch, schedule
from fusee.ir.kernel.share import Pointer
from fusee.ir.kernel.verifier import verify


def banded_overlay():
    function, (chunks,) = WORKLOADS["banded_overlay"](np, Data(), False)
    return function, chunks[:2]


def two_masks(x):
    costly = np.exp(x)
    return np.concatenate([costly[:3] * 2, x[3:] + costly[3:]]) + costly + np.pad(x[1:], (0, 1))


def c_definitions(source):
    """Each definition's right-hand side, with those that are in scope at that point."""
    scopes = [[]]
    for line in map(str.strip, source.splitlines()):
        if line == "}":
            scopes.pop()
        elif line.endswith("{"):
            scopes.append([])
        elif found := re.fullmatch(r"const \w+ v\d+ = (.*);", line):
            yield found[1], [formula for scope in scopes for formula in scope]
            scopes[-1].append(found[1])


@pytest.mark.parametrize("regions", [1, tiling.MOST_REGIONS], ids=["masked", "split into regions"])
@pytest.mark.parametrize("program", [banded_overlay(), (two_masks, sample(40))], ids=["banded_overlay", "two_masks"])
def test_c_repeats_nothing_that_an_enclosing_scope_has(program, regions, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_REGIONS", regions)
    source = fusee.jit(program[0]).lower(program[1]).source
    definitions = list(c_definitions(source))
    assert definitions and ("else" in source) == (regions == 1)
    assert not [formula for formula, visible in definitions if formula in visible]
    check(fusee.jit, *program)  # C's own scopes reject a value that leaks


@pytest.mark.parametrize("program", [banded_overlay(), (two_masks, sample(40))], ids=["banded_overlay", "two_masks"])
def test_triton_defines_each_constant_index_and_value_once(program):
    source = fusee.jit(program[0], backend="triton").lower(program[1]).source
    formulas = collections.Counter(re.findall(r"^ +[cv]\d+ = (.*)", source, re.MULTILINE))
    assert "mask=" in source and max(formulas.values()) == 1
    assert source.count("tl.full((), 0.0") <= 1 and source.count("libdevice.exp") <= 1


SOURCE, TARGET = Pointer(0, F32, "x", True), Pointer(1, F32, "out", True)


def masked_statements(outer_load=False):
    """out[i] = (x[i] + 1 if i >= 2 else 0) + (x[i] * 2 if i >= 5 else 0), and perhaps + x[i]."""
    builder, axis = Builder(), Axis(0, 9)
    load, zero = builder.load(SOURCE, axis.index), builder.const(0, F32)
    first = builder.branch(builder.guard(axis.index - 2), builder.call("add", load, 1), zero)
    total = builder.call(
        "add", first, builder.branch(builder.guard(axis.index - 5), builder.call("multiply", load, 2), zero)
    )
    value = builder.call("add", total, load) if outer_load else total
    statements = schedule(Kernel((axis,), (Store(TARGET, builder.index(axis.index), value),)), I64)
    verify(statements)
    return statements, [statement for statement in statements if isinstance(statement, Branch)]


def loads(statements):
    return [statement for statement in statements if isinstance(statement, Expr) and statement.op == "load"]


def test_a_load_is_not_shared_between_masks_but_comes_from_an_enclosing_scope():
    statements, (first, second) = masked_statements()
    assert not loads(statements) and len({*loads(first.inside), *loads(second.inside)}) == 2
    statements, (first, second) = masked_statements(outer_load=True)
    assert len(loads(statements)) == 1 and not loads(first.inside + second.inside)


def test_the_verifier_rejects_a_value_that_leaves_its_scope():
    statements, (first, _) = masked_statements()
    statements[-1] = statements[-1]._replace(value=first.inside[-1])
    with pytest.raises(InvalidIRError, match="outside the scope"):
        verify(statements)


def test_the_verifier_rejects_a_value_from_a_sibling():
    statements, (first, second) = masked_statements()
    second.inside[-1].args = (loads(first.inside)[0], second.inside[-1].args[1])
    with pytest.raises(InvalidIRError, match="outside the scope"):
        verify(statements)


def test_the_verifier_rejects_a_load_after_a_store():
    statements, _ = masked_statements()
    with pytest.raises(InvalidIRError, match="follows a store"):
        verify([*statements, Expr("load", F32, (statements[-1].address,), TARGET)])


def test_a_load_is_not_reused_across_a_store(jit):
    def f(x, y, i):
        before = x[i] * 1
        y[i] = 5  # the same memory
        return before, x[i] * 1, x + 0

    x = sample(6)
    assert [np.asarray(r).tolist() for r in jit(f)(x.copy(), x.copy(), np.array([2]))[:2]] == [[x[2]], [x[2]]]
    old = x[2]
    assert [np.asarray(r).tolist() for r in jit(f)(x, x, np.array([2]))[:2]] == [[old], [5]]


def test_a_pass_reuses_the_values_of_its_row():
    def f(x, scale):
        return (x * np.tanh(scale)[:, None]).sum(1) * np.tanh(scale)

    for backend, function in (("c", "fz_tanh"), ("triton", "libdevice.tanh")):
        assert fusee.jit(f, backend=backend).lower(sample(70, 5000), sample(70)).source.count(function) == 1
