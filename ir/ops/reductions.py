"""Ops that combine elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusee.ir import build, dtypes
from fusee.ir.graph import Cotangents, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Shape
from fusee.ir.ops.elementwise import linear
from fusee.ir.scalar import REDUCTIONS


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, in any order, and drops those axes."""

    combine: str
    axes: Shape

    def infer(self, *inputs: Node) -> Type:
        (x,) = inputs
        self.require(self.combine in REDUCTIONS and all(0 <= a < len(x.shape) for a in self.axes), "bad parameters")
        return Type(tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes), x.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        (x,) = inputs
        # NumPy sums pairwise only along the innermost axis.
        wide = np.result_type(x, np.float64) if self.combine == "add" and x.dtype.kind in "fc" else x.dtype
        initial = dtypes.identity(self.combine, wide)
        return getattr(np, self.combine).reduce(x, self.axes, wide, initial=initial).astype(x.dtype)

    def describe(self) -> str:
        return f"reduce {self.combine} axes={self.axes}"

    def _spread(self, graph: Graph, reduced: Node, shape: Shape) -> Node:
        return build.spread(graph, reduced, shape, [axis for axis in range(len(shape)) if axis not in self.axes])

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        (x,), (tangent,), total = out.inputs, tangents, Reduce("add", self.axes)
        if self.combine == "add" or not x.size or not tangent:
            return tangent and graph.add(total, tangent)
        if self.combine == "multiply":  # by the product rule down a tree, which is right at zeros to any order
            kept = [axis for axis in range(len(x.shape)) if axis not in self.axes]
            shape = (x.size // out.size, *out.shape)
            rows = [build.reshape(graph, build.transpose(graph, y, [*self.axes, *kept]), shape) for y in (x, tangent)]
            while (length := rows[0].shape[0]) > 1:
                half = length // 2
                a, b, rest = (
                    [build.narrow(graph, y, 0, *part) for y in rows]
                    for part in [(0, half), (half, half), (2 * half, length % 2)]
                )
                rows = [build.concatenate(graph, pair, 0) for pair in zip(_combined(graph, "multiply", a, b), rest)]
            return build.reshape(graph, rows[1], out.shape)
        wins = build.Term(graph, x).equal(self._spread(graph, out, x.shape))  # ties share equally
        shares = graph.add(total, build.apply(graph, "where", wins.node, tangent, 0))
        return build.apply(graph, "divide", shares, graph.add(total, wins.weight(x).node))

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        return [self._spread(graph, cotangent, operands[0].shape)]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(Reduce(self.combine, tuple(axis + 1 for axis in self.axes)), *inputs)


@dataclass(frozen=True)
class Total(Reduce):
    """Along one axis of what is computed from a `NestedDot`. Only planning adds it."""

    stored_because = "it is a reduction"


@dataclass(frozen=True)
class Cumulative(Op):
    combine: str
    axis: int
    stored_because = "it is a reduction"

    def infer(self, *inputs: Node) -> Type:
        self.require(self.combine in REDUCTIONS and 0 <= self.axis < len(inputs[0].shape), "bad parameters")
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return getattr(np, self.combine).accumulate(inputs[0], self.axis, inputs[0].dtype)

    def describe(self) -> str:
        return f"cumulative {self.combine} axis={self.axis}"

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        if self.combine == "add" or not tangents[0]:
            return linear(graph, out, tangents)
        rows, length, distance = [out.inputs[0], tangents[0]], out.shape[self.axis], 1
        while distance < length:
            parts = [(0, distance), (0, length - distance), (distance, length - distance)]
            done, a, b = ([build.narrow(graph, y, self.axis, *part) for y in rows] for part in parts)
            rows = [
                build.concatenate(graph, pair, self.axis) for pair in zip(done, _combined(graph, self.combine, a, b))
            ]
            distance *= 2
        return rows[1]

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        def flipped(x: Node) -> Node:
            return build.narrow(graph, x, self.axis, x.shape[self.axis] - 1, x.shape[self.axis], -1)

        return [flipped(graph.add(self, flipped(cotangent)))]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(Cumulative(self.combine, self.axis + 1), *inputs)


@dataclass(frozen=True)
class Sorted(Op):
    """Along a short axis, or the positions that would sort it. Only planning adds it."""

    axis: int
    gives_positions: bool
    stored_because = "it is sorted"

    def infer(self, *inputs: Node) -> Type:
        (x,) = inputs
        self.require(0 <= self.axis < len(x.shape), "bad parameters")
        return Type(x.shape, dtypes.I64 if self.gives_positions else x.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return (np.argsort if self.gives_positions else np.sort)(inputs[0], self.axis, stable=True)


def _combined(graph: Graph, combine: str, a: Sequence[Node], b: Sequence[Node]) -> tuple[Node, Any]:
    """Combines two pairs of a value and its tangent."""
    value = build.apply(graph, combine, a[0], b[0])
    return value, value.op.jvp(graph, value, [a[1], b[1]])
