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
from fusee.ir.graph import Graph, Node, Op, Type

_INTEGER = Type((), I64)


@dataclass(frozen=True)
class InRange(Op):
    """in_range(index): the same integer, which has been proved to lie in range(extent) wherever it is computed."""

    extent: int
    is_pointwise = is_never_stored = True

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].type == _INTEGER, "takes one int64")
        return _INTEGER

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


def _along_steps(graph: Graph, scalars: Sequence[Node], capacity: int) -> tuple[Node, list[Node]]:
    shape = (scalars[0].shape[0], capacity)
    return build.positions(graph, shape, 1), [build.spread(graph, x, shape, [0]) for x in scalars]
