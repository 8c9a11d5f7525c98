"""Value numbering across the scopes of a kernel."""

import collections
import re

import numpy as np
import pytest
from oracle import check, sample
from workloads import WORKLOADS, Data

import fusee
from fusee import modes
from fusee.ir.dtypes import F32, I64
from fusee.ir.errors import InvalidIRError
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Load
from fusee.ir.kernel.kernel import Kernel, Store
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.statements import If
from fusee.ir.kernel.verifier import verify
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu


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


@pytest.mark.parametrize("zones", [1, Cpu.most_zones], ids=["masked", "peeled"])
@pytest.mark.parametrize("program", [banded_overlay(), (two_masks, sample(40))], ids=["banded_overlay", "two_masks"])
def test_c_repeats_nothing_that_an_enclosing_scope_has(program, zones):
    with modes.changed(tuning=Tuning(cpu=Cpu(most_zones=zones))):
        source = fusee.jit(program[0]).lower(program[1]).source
        check(fusee.jit, *program)  # C's own scopes reject a value that leaks
    definitions = list(c_definitions(source))
    assert definitions and ("else" in source) == (zones == 1)
    assert not [formula for formula, visible in definitions if formula in visible]


@pytest.mark.parametrize("program", [banded_overlay(), (two_masks, sample(40))], ids=["banded_overlay", "two_masks"])
def test_triton_defines_each_constant_index_and_value_once(program):
    source = fusee.jit(program[0], backend="triton").lower(program[1]).source
    formulas = collections.Counter(re.findall(r"^ +[cv]\d+ = (.*)", source, re.MULTILINE))
    assert "mask=" in source and max(formulas.values()) == 1
    assert source.count("tl.full((), 0.0") <= 1 and source.count("libdevice.exp") <= 1


SOURCE, TARGET = Buffer(F32, 9, "cpu", "pointer", "x"), Buffer(F32, 9, "cpu", "pointer", "out")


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
    return statements, [statement for statement in statements if isinstance(statement, If)]


def loads(statements):
    return [statement for statement in statements if isinstance(statement, Load)]


def test_a_load_is_not_shared_between_masks_but_comes_from_an_enclosing_scope():
    statements, (first, second) = masked_statements()
    assert not loads(statements) and len({*loads(first.if_true), *loads(second.if_true)}) == 2
    statements, (first, second) = masked_statements(outer_load=True)
    assert len(loads(statements)) == 1 and not loads(first.if_true + second.if_true)


def test_the_verifier_rejects_a_value_that_leaves_its_scope():
    statements, (first, _) = masked_statements()
    statements[-1] = statements[-1]._replace(value=first.if_true[-1])
    with pytest.raises(InvalidIRError, match="outside the scope"):
        verify(statements)


def test_the_verifier_rejects_a_value_from_a_sibling():
    statements, (first, second) = masked_statements()
    second.if_true[-1].args = (loads(first.if_true)[0], second.if_true[-1].args[1])
    with pytest.raises(InvalidIRError, match="outside the scope"):
        verify(statements)


def test_the_verifier_rejects_a_load_after_a_store():
    statements, _ = masked_statements()
    with pytest.raises(InvalidIRError, match="follows a store"):
        verify([*statements, Load(F32, (statements[-1].address,), TARGET)])


def test_a_load_is_not_reused_across_a_store(jit):
    def f(x, y, i):
        before = x[i] * 1
        y[i] = 5  # the same memory
        return before, x[i] * 1, x + 0

    x = sample(6)
    assert [np.asarray(r).tolist() for r in jit(f)(x.copy(), x.copy(), np.array([2]))[:2]] == [[x[2]], [x[2]]]
    old = x[2]
    assert [np.asarray(r).tolist() for r in jit(f)(x, x, np.array([2]))[:2]] == [[old], [5]]


def test_a_sweep_reuses_the_values_of_its_row():
    def f(x, scale):
        return (x * np.tanh(scale)[:, None]).sum(1) * np.tanh(scale)

    for backend, function in (("c", "fz_tanh"), ("triton", "libdevice.tanh")):
        assert fusee.jit(f, backend=backend).lower(sample(70, 5000), sample(70)).source.count(function) == 1
