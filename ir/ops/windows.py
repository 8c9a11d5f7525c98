"""Ops that move elements: views, gathers, updates and concatenation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import build
from fusee.ir.dtypes import I64
from fusee.ir.graph import Cotangents, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Layout, NDArray, Shape, contiguous
from fusee.ir.ops.elementwise import linear
from fusee.ir.ops.sources import Empty, Iota
from fusee.ir.scalar import REDUCTIONS


class Part(NamedTuple):
    """A cotangent that is zero but for `value`, which is added through a window and any indices."""

    layout: Layout
    value: Node
    indices: Sequence[Any] = ()


class Windowed(Op):
    """An op on a strided window of its first operand.

    Index operands, all int64 and of one shape, pick along the window's leading axes, and that
    shape replaces those axes. Negative indices count from the end. Checking them is a separate
    `Assert`: out of range, a read gives some element and a write is dropped.
    """

    layout: Layout

    def window_shape(self, base: Node, indices: Sequence[Node]) -> Shape:
        lowest, highest = self.layout.bounds
        self.require(self.layout.size == 0 or 0 <= lowest <= highest < base.size, "the window is out of bounds")
        self.require(all(index.type == (indices[0].shape, I64) for index in indices), "indices differ in type")
        return (indices[0].shape if indices else ()) + self.layout.shape[len(indices) :]

    def in_range(self, indices: Sequence[NDArray]) -> Any:
        return np.all([(-n <= index) & (index < n) for index, n in zip(indices, self.layout.shape)], axis=0)

    def describe(self) -> str:
        shape, strides, offset = self.layout
        return f"{self.name} shape={shape} strides={strides} offset={offset}"

    def batched(self, graph: Graph, base: Node, indices: Sequence[Node]) -> tuple[Layout, list[Node]]:
        """The window onto a stack of bases, and its indices: one more, if there are any, picks the base."""
        shape, strides, offset = self.layout
        layout = Layout((base.shape[0], *shape), (math.prod(base.shape[1:]), *strides), offset)
        return layout, [build.positions(graph, indices[0].shape, 0), *indices] if indices else []


@dataclass(frozen=True)
class View(Windowed):
    """Any mix of slicing, transposing, reshaping and broadcasting."""

    layout: Layout
    only_renames = True

    def infer(self, *inputs: Node) -> Type:
        return Type(self.window_shape(inputs[0], ()), inputs[0].dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return self.layout.of(np.asarray(inputs[0], order="C"))

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return linear(graph, out, tangents)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        return [Part(self.layout, cotangent)]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return build.view(graph, inputs[0], self.batched(graph, inputs[0], ())[0])


@dataclass(frozen=True)
class Gather(Windowed):
    """gather(base, *indices)"""

    layout: Layout

    def infer(self, *inputs: Node) -> Type:
        return Type(self.window_shape(inputs[0], inputs[1:]), inputs[0].dtype)

    def evaluate(self, *inputs: Any) -> Any:
        base, *indices = inputs
        if not self.layout.size:  # every index is out of range
            return np.zeros((*np.shape(indices[0]), *self.layout.shape[len(indices) :]), base.dtype)
        valid = self.in_range(indices)
        return self.layout.of(np.asarray(base, order="C"))[tuple(np.where(valid, index, 0) for index in indices)]

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return linear(graph, out, tangents)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        return [Part(self.layout, cotangent, operands[1:])]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        base, *indices = inputs
        if not mapped[0]:
            return graph.add(self, build.unmapped(graph, base), *indices)
        layout, indices = self.batched(graph, base, indices)
        return graph.add(Gather(layout), base, *indices)


@dataclass(frozen=True)
class Update(Windowed):
    """update(base, value, *indices): `base` with its window replaced by, or combined with, `value`.

    With indices it is a scatter. Where they repeat, the last value wins or all are combined.
    """

    layout: Layout
    combine: str | None = None
    unique: bool = False  # the indices are known not to repeat

    @property
    def inherits(self) -> Mapping[int, int]:
        return {0: 0}

    def infer(self, *inputs: Node) -> Type:
        base, value, *indices = inputs
        self.require(value.type == (self.window_shape(base, indices), base.dtype), "the value doesn't fit")
        self.require(self.combine is None or (indices and self.combine in REDUCTIONS), "can't combine")
        return base.type

    def evaluate(self, *inputs: Any) -> Any:
        base, value, *indices = inputs
        result = np.array(base, order="C")
        window = self.layout.of(result)
        if not indices:
            window[...] = value
            return result
        valid = self.in_range(indices)
        chosen = tuple(index[valid] for index in indices)
        if self.combine:
            getattr(np, self.combine).at(window, chosen, value[valid])
        else:
            window[chosen] = value[valid]
        return result

    def describe(self) -> str:
        return super().describe() + (f" combine={self.combine}" if self.combine else "")

    def read(self, graph: Graph, base: Node, indices: Sequence[Any]) -> Node:
        """What `base` holds where this update writes."""
        return graph.add(Gather(self.layout), base, *indices) if indices else build.view(graph, base, self.layout)

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        if self.combine in (None, "add"):
            return linear(graph, out, tangents)
        indices, olds = out.inputs[2:], [build.Term(graph, x) for x in out.inputs[:2]]
        changes = [build.Term(graph, t or build.zeros_like(graph, x)) for t, x in zip(tangents, out.inputs[:2])]

        def total(terms: Sequence[build.Term], combine: str = "add") -> build.Term:
            return build.Term(graph, graph.add(replace(self, combine=combine), *(t.node for t in terms), *indices))

        if self.combine == "multiply":  # a zero factor hides the changes of all the others
            zeros = [x.equal(0).weight(out) for x in olds]
            count, factors = total(zeros), [x + zero for x, zero in zip(olds, zeros)]
            relative = total([t / x for t, x in zip(changes, factors)]) * count.equal(0).weight(out)
            of_zero = total([t * zero for t, zero in zip(changes, zeros)]) * count.equal(1).weight(out)
            return ((relative + of_zero) * total(factors, "multiply")).node
        wins = [x.equal(result).weight(out) for x, result in zip(olds, (out, self.read(graph, out, indices)))]
        return (total([t * win for t, win in zip(changes, wins)]) / total(wins)).node

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        indices: list[Any] = list(operands[2:])
        written = self.read(graph, cotangent, indices)
        for index, extent in zip(indices, self.layout.shape if indices and indices[0].shape else ()):
            lands = build.apply(graph, "less", index, extent)  # a slice's padding is aimed past the end
            lands = build.spread(graph, lands, written.shape, range(len(index.shape)))
            written = build.apply(graph, "where", lands, written, 0)
        if self.combine:
            return [cotangent, written]
        if indices and indices[0].size > 1 and not self.unique:  # only the last write to a slot counts
            slots, shape = Update(contiguous(self.layout.shape[: len(indices)])), indices[0].shape
            turn = build.reshape(graph, graph.add(Iota(indices[0].size)), shape)
            last = slots.read(
                graph, graph.add(slots, graph.add(Empty(Type(slots.layout.shape, I64))), turn, *indices), indices
            )
            counts = build.spread(graph, build.apply(graph, "equal", last, turn), written.shape, range(len(shape)))
            written = build.apply(graph, "where", counts, written, 0)
        return [graph.add(self, cotangent, build.zeros_like(graph, written), *indices), written]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        base, value, *indices = inputs
        unique = bool(indices) and (self.unique or indices[0].size == base.shape[0])
        layout, indices = self.batched(graph, base, indices)
        return graph.add(Update(layout, self.combine, unique), base, value, *indices)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def infer(self, *inputs: Node) -> Type:
        axis, first = self.axis, inputs[0]
        others = {(node.shape[:axis], node.shape[axis + 1 :], node.dtype) for node in inputs}
        self.require(len(others) == 1 and axis < len(first.shape), "operands differ in type")
        length = sum(node.shape[axis] for node in inputs)
        return Type((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.concatenate(inputs, self.axis)

    def describe(self) -> str:
        return f"concatenate axis={self.axis}"

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return linear(graph, out, tangents)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        lengths = [operand.shape[self.axis] for operand in operands]
        starts = itertools.accumulate(lengths, initial=0)
        return [build.narrow(graph, cotangent, self.axis, start, length) for start, length in zip(starts, lengths)]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return build.concatenate(graph, inputs, self.axis + 1)
