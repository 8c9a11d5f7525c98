"""Short ways to add common nodes to a graph, for passes and rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.graph import Graph, Node, Op
from fusee.ir.layout import Layout, Shape, contiguous
from fusee.ir.ops import Cast, Concatenate, Constant, Elementwise, Iota, Result, View
from fusee.ir.scalar import FUNCTIONS

ELEMENTWISE = {name: Elementwise(function) for name, function in FUNCTIONS.items()}


def scalar(graph: Graph, value: Any, dtype: DType) -> Node:
    return graph.add(Constant(np.array(value, dtype)))


def apply(graph: Graph, name: str, *operands: Any) -> Node:
    """An elementwise function. Python numbers take the dtype of the last node among the operands."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
    return graph.add(ELEMENTWISE[name], *(x if isinstance(x, Node) else scalar(graph, x, dtype) for x in operands))


def cast(graph: Graph, x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else graph.add(Cast(dtype), x)


def view(graph: Graph, x: Node, layout: Layout) -> Node:
    if layout.shape == x.shape and layout.is_whole(x.shape):
        return x
    return graph.add(View(layout.canonical()), x)


def broadcast(graph: Graph, x: Node, shape: Shape) -> Node:
    return view(graph, x, contiguous(x.shape).broadcast(shape))


def reshape(graph: Graph, x: Node, shape: Shape) -> Node:
    return view(graph, x, contiguous(shape))


def transpose(graph: Graph, x: Node, axes: Sequence[int]) -> Node:
    return view(graph, x, contiguous(x.shape).transpose(axes))


def narrow(graph: Graph, x: Node, axis: int, start: int, extent: int, step: int = 1) -> Node:
    return view(graph, x, contiguous(x.shape).narrow(axis, start, extent, step))


def spread(graph: Graph, x: Node, shape: Shape, axes: Sequence[int]) -> Node:
    """Broadcasts `x` to `shape`, in which its own axes are `axes`."""
    strides = dict(zip(axes, contiguous(x.shape).strides))
    return view(graph, x, Layout(shape, tuple(strides.get(axis, 0) for axis in range(len(shape)))))


def full(graph: Graph, shape: Shape, value: Any, dtype: DType) -> Node:
    return broadcast(graph, scalar(graph, value, dtype), shape)


def positions(graph: Graph, shape: Shape, axis: int) -> Node:
    """Each element's coordinate along `axis`."""
    return spread(graph, graph.add(Iota(shape[axis])), shape, [axis])


def concatenate(graph: Graph, parts: Sequence[Node], axis: int) -> Node:
    return graph.add(Concatenate(axis), *parts)


def call(graph: Graph, op: Op, *inputs: Node) -> list[Node]:
    """Adds an op that has several results, and returns them."""
    node = graph.add(op, *inputs)
    return [graph.add(Result(number), node) for number in range(len(op.result_types(*inputs)))]
