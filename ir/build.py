"""Short ways to add common nodes to a graph, for passes and rules.

The ops' rules use this module, so it looks each op up only when it is called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.ir import ops, sizes
from fusee.ir.dtypes import DType
from fusee.ir.graph import Graph, Node, Op
from fusee.ir.layout import Layout, Shape, contiguous
from fusee.ir.scalar import FUNCTIONS


@functools.cache
def elementwise(name: str) -> Op:
    return ops.Elementwise(FUNCTIONS[name])


def scalar(graph: Graph, value: Any, dtype: DType) -> Node:
    if sizes.is_open(value):
        return cast(graph, graph.add(ops.Extent(value)), dtype)
    return graph.add(ops.Constant(np.array(value, dtype)))


def apply(graph: Graph, name: str, *operands: Any) -> Node:
    """An elementwise function. Python numbers take the dtype of the last node among the operands."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
    return graph.add(elementwise(name), *(x if isinstance(x, Node) else scalar(graph, x, dtype) for x in operands))


def cast(graph: Graph, x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else graph.add(ops.Cast(dtype), x)


def view(graph: Graph, x: Node, layout: Layout) -> Node:
    if sizes.always_same(layout.shape, x.shape) and layout.is_whole(x.shape):
        return x
    return graph.add(ops.View(layout.canonical()), x)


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
    return spread(graph, graph.add(ops.Iota(shape[axis])), shape, [axis])


def concatenate(graph: Graph, parts: Sequence[Node], axis: int) -> Node:
    return graph.add(ops.Concatenate(axis), *parts)


def call(graph: Graph, op: Op, *inputs: Node) -> list[Node]:
    """Adds an op that has several results, and returns them."""
    node = graph.add(op, *inputs)
    return [graph.add(ops.Result(number), node) for number in range(len(op.result_types(*inputs)))]


def zeros_like(graph: Graph, x: Node) -> Node:
    return full(graph, x.shape, 0, x.dtype)


def mapped(graph: Graph, x: Node, size: int) -> Node:
    """`x` repeated along a new first axis."""
    return broadcast(graph, x, (size, *x.shape))


def unmapped(graph: Graph, x: Node) -> Node:
    """Undoes `mapped`."""
    return view(graph, x, contiguous(x.shape[1:])) if x.shape[0] else full(graph, x.shape[1:], 0, x.dtype)


def _operator(name: str, flipped: bool = False) -> Callable[[Term, Any], Term]:
    return (lambda a, b: a.call(name, b, a)) if flipped else (lambda a, b: a.call(name, a, b))


class Term:
    """A node with operators, for writing rules as formulas. `x.exp()` is the scalar function of that name."""

    def __init__(self, graph: Graph, node: Any) -> None:
        self.graph, self.node = graph, node

    def of(self, node: Node) -> Term:
        return Term(self.graph, node)

    def call(self, name: str, *operands: Any) -> Term:
        return self.of(apply(self.graph, name, *(x.node if isinstance(x, Term) else x for x in operands)))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return functools.partial(self.call, name, self)

    def weight(self, like: Node | Term) -> Term:
        """A condition as 0 or 1."""
        return self.of(cast(self.graph, self.node, like.node.dtype if isinstance(like, Term) else like.dtype))

    @property
    def mT(self) -> Term:
        rank = len(self.node.shape)
        return self.of(transpose(self.graph, self.node, [*range(rank - 2), rank - 1, rank - 2]))

    def conj(self) -> Term:
        return self.conjugate() if self.node.dtype.kind == "c" else self

    @property
    def H(self) -> Term:
        return self.conj().mT

    def astype(self, dtype: DType) -> Term:
        """From a complex type to a real one, it takes the real part."""
        return self.of(cast(self.graph, self.node, dtype))

    def resized(self, shape: Shape) -> Term:
        """Cut short, or padded with zeros."""
        node = self.node
        for axis, wanted in enumerate(shape):
            if wanted < node.shape[axis]:
                node = narrow(self.graph, node, axis, 0, wanted)
            elif wanted > node.shape[axis]:
                padding = (*node.shape[:axis], wanted - node.shape[axis], *node.shape[axis + 1 :])
                node = concatenate(self.graph, [node, full(self.graph, padding, 0, node.dtype)], axis)
        return self.of(node)

    def __matmul__(self, other: Term) -> Term:
        return self.of(self.graph.add(ops.Matmul(), self.node, other.node))

    def __neg__(self) -> Term:
        return self.negative()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
