"""Ops for positions and lengths that are known only when the program runs.

An axis of run-time length is an ordinary axis of the most elements that it can have, its capacity, and the rest are
masked. So derivatives, `vmap` and the interpreter need nothing new. `plan/demand.py` turns the masks into loop bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusee.ir import build
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.graph import Graph, Node, Op, Tangents, Type
from fusee.ir.layout import contiguous
from fusee.ir.ops.elementwise import Copy
from fusee.ir.ops.reductions import Cumulative
from fusee.ir.ops.sources import Empty
from fusee.ir.ops.windows import Update

_INTEGER = Type((), I64)


@dataclass(frozen=True)
class InRange(Op):
    """in_range(index): the same integers, which have been proved to lie in range(extent) wherever they are computed."""

    extent: int
    is_pointwise = is_never_stored = True

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].dtype == I64, "takes int64")
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def describe(self) -> str:
        return f"in_range {self.extent}"

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        """An element whose own loop has ended runs on with the others, so the proof doesn't hold for it."""
        return inputs[0]


@dataclass(frozen=True)
class Live(Op):
    """live(length): for each of `capacity` positions, whether it comes before `length`."""

    capacity: int
    is_never_stored = True

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].type == _INTEGER, "takes one int64")
        return Type((self.capacity,), BOOL)

    def evaluate(self, *inputs: Any) -> Any:
        return np.arange(self.capacity) < inputs[0]

    def describe(self) -> str:
        return f"live capacity={self.capacity}"

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        steps, (length,) = _along_steps(graph, inputs, self.capacity)
        return build.apply(graph, "less", steps, length)


@dataclass(frozen=True)
class Span(Op):
    """span(start, step, length): the indices of a slice, which all lie in range(extent), and then `extent` itself.

    That is out of range, so a write to it is dropped.
    """

    capacity: int
    extent: int
    is_never_stored = True

    def infer(self, *inputs: Node) -> Type:
        self.require([x.type for x in inputs] == [_INTEGER] * 3, "takes three int64s")
        return Type((self.capacity,), I64)

    def evaluate(self, *inputs: Any) -> Any:
        start, step, length = inputs
        steps = np.arange(self.capacity)
        return np.where(steps < length, start + step * steps, self.extent)

    def describe(self) -> str:
        return f"span capacity={self.capacity} extent={self.extent}"

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        steps, (start, step, length) = _along_steps(graph, inputs, self.capacity)
        index = build.apply(graph, "add", start, build.apply(graph, "multiply", step, steps))
        return build.apply(graph, "where", build.apply(graph, "less", steps, length), index, self.extent)


@dataclass(frozen=True)
class Trim(Op):
    """trim(x, *lengths): `x` up to those lengths along `axes`, and anything past them."""

    axes: tuple[int, ...]
    stored_because = "only a run-time length of it is wanted"

    def infer(self, *inputs: Node) -> Type:
        self.require([x.type for x in inputs[1:]] == [_INTEGER] * len(self.axes), "takes an int64 for each axis")
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def describe(self) -> str:
        return f"trim axes={self.axes}"

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return tangents[0]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(Copy(), inputs[0])


@dataclass(frozen=True)
class Positions(Op):
    """positions(mask, length): where a vector is true before `length`, in order, and then anything."""

    def infer(self, *inputs: Node) -> Type:
        self.require(len(inputs[0].shape) == 1 and inputs[0].dtype == BOOL, "takes a vector of truths")
        return Type(inputs[0].shape, I64)

    def evaluate(self, *inputs: Any) -> Any:
        found = np.flatnonzero(inputs[0][: inputs[1]])
        return np.pad(found, (0, inputs[0].size - found.size))

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        steps, (length,) = _along_steps(graph, inputs[1:], inputs[0].shape[1])
        return by_counting(
            graph, build.apply(graph, "bitwise_and", inputs[0], build.apply(graph, "less", steps, length))
        )


def by_counting(graph: Graph, mask: Node, counts: Node | None = None) -> Node:
    """The positions of the truths along the last axis, from a running count of them."""
    shape, last = mask.shape, len(mask.shape) - 1
    counts = counts or graph.add(Cumulative("add", last), build.cast(graph, mask, I64))
    places = build.apply(graph, "where", mask, build.apply(graph, "subtract", counts, 1), shape[last])
    *rows, steps = (build.positions(graph, shape, axis) for axis in range(len(shape)))
    return graph.add(Update(contiguous(shape), unique=True), graph.add(Empty(Type(shape, I64))), steps, *rows, places)


def _along_steps(graph: Graph, scalars: Sequence[Node], capacity: int) -> tuple[Node, list[Node]]:
    shape = (scalars[0].shape[0], capacity)
    return build.positions(graph, shape, 1), [build.spread(graph, x, shape, [0]) for x in scalars]
