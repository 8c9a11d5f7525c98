"""The verifier, the printer and the simplifier."""

import re

import numpy as np
import pytest
from oracle import sample

import fusee
from fusee.ir import build, ops
from fusee.ir.dtypes import F32, F64
from fusee.ir.errors import InvalidIRError
from fusee.ir.graph import Graph, Type
from fusee.ir.interpreter import interpret
from fusee.ir.layout import Layout
from fusee.ir.printer import format_graph
from fusee.ir.verifier import verify


def small_graph():
    graph = Graph()
    graph.inputs = [graph.add(ops.Input(Type((2, 3), F32), label="x"))]
    graph.outputs = [graph.add(ops.Reduce("add", (1,)), build.apply(graph, "multiply", graph.inputs[0], 2))]
    return graph


def test_printing_and_interpreting():
    verify(small_graph())
    assert format_graph(small_graph()).splitlines() == [
        "%0: float32[2, 3] = input 'x'",
        "%1: float32[] = constant 2.0",
        "%2: float32[2, 3] = multiply (%0, %1)",
        "%3: float32[2] = reduce add axes=(1,) (%2)",
        "return %3",
    ]
    assert interpret(small_graph(), [np.ones((2, 3), F32)])[0].tolist() == [6, 6]


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph.nodes.reverse(),
        lambda graph: graph.nodes.append(graph.nodes[1]),
        lambda graph: graph.nodes.pop(),
        lambda graph: graph.inputs.clear(),
        lambda graph: setattr(graph.nodes[2], "dtype", F64),
        lambda graph: graph.writes.update({0: graph.outputs[0]}),
        lambda graph: graph.add(ops.View(Layout((7,), (1,))), graph.inputs[0]),
        lambda graph: build.apply(graph, "add", graph.inputs[0], graph.outputs[0]),
    ],
)
def test_an_invalid_graph_is_rejected(damage):
    graph = small_graph()
    with pytest.raises(InvalidIRError):
        damage(graph)
        verify(graph)


def operations(function, *args):
    names = re.findall(r"= (\w+)", fusee.jit(function).lower(*args).ir)
    return [name for name in names if name not in ("input", "constant", "copy", "view")]


@pytest.mark.parametrize(
    ("function", "dtype", "left"),
    [
        (lambda x: x * (np.exp(np.ones(4, x.dtype)) + 1).sum(), "f4", ["multiply"]),
        (lambda x: np.sin(x) + np.sin(x), "f4", ["sin", "add"]),
        (lambda x: (np.sin(x), x + 1)[1], "f4", ["add"]),
        (lambda x: np.negative(-(x * 1 / 1 - 0.0 + -0.0)) ** 1, "f4", []),
        (lambda x: x + 0.0, "f4", ["add"]),
        (lambda x: x * 0, "f4", ["multiply"]),
        (lambda x: x - x, "f4", ["subtract"]),
        (lambda x: x / 4, "f4", ["multiply"]),
        (lambda x: x / 3, "f4", ["divide"]),
        (lambda x: x**2 + x**0.5, "f4", ["multiply", "sqrt", "add"]),
        (lambda x: (x + 0) * 0, "i4", []),
        (lambda x: np.where(True, x, np.cos(x)), "f4", []),
        (lambda x: (x[x], x)[1], "i8", ["greater_equal", "less", "bitwise_and", "assert"]),
        (lambda x: x[np.array([0, -4])], "f4", ["gather"]),
    ],
)
def test_simplification(function, dtype, left):
    assert operations(function, sample(4, dtype=dtype)) == left


def test_views_of_views_are_one_view():
    assert fusee.jit(lambda x: (x + 1).T[1:].T[::2].T * 2).lower(sample(4, 6)).ir.count("= view") == 1
