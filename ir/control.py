"""Control-flow operations. A region is a closed graph: what it needs from outside is an operand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusee.ir.dtypes import BOOL, I64
from fusee.ir.graph import NOTHING, Graph, Node, Op, Type


def _types(nodes: Sequence[Node]) -> list[Type]:
    return [node.type for node in nodes]


@dataclass(frozen=True)
class Cond(Op):
    """cond(predicate, *operands) runs one of two regions on the operands."""

    if_true: Graph
    if_false: Graph

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.if_true, self.if_false

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return Cond(*regions)

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].type == ((), BOOL), "the predicate must be a boolean scalar")
        self.require(all(_types(r.inputs) == _types(inputs[1:]) for r in self.regions), "operands don't fit")
        self.require(_types(self.if_true.outputs) == _types(self.if_false.outputs), "the branches differ in type")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return _types(self.if_true.outputs)

    def interpret(self, run: Any, predicate: Any, *operands: Any) -> Any:
        return run(self.if_true if predicate else self.if_false, operands)


@dataclass(frozen=True)
class Loop(Op):
    """loop(*carries, *sequences, *invariants) gives the last carries and the stacked step outputs.

    The body takes the step's number, the carries, one row of each sequence, and the invariants. It
    returns new carries, then its step outputs. It runs `trips` times or, if that is None, while the
    first carry is true.
    """

    body: Graph
    carried: int
    scanned: int = 0
    trips: int | None = None

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, body=regions[0])

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Carries, sequences and invariants, from anything that is listed like the operands."""
        end = self.carried + self.scanned
        return list(items[: self.carried]), list(items[self.carried : end]), list(items[end:])

    def infer(self, *inputs: Node) -> Type:
        carries, sequences, invariants = self.split(inputs)
        rows = [Type(node.shape[1:], node.dtype) for node in sequences]
        wanted = [Type((), I64), *_types(carries), *rows, *_types(invariants)]
        self.require(_types(self.body.inputs) == wanted, "operands don't fit")
        self.require(_types(self.body.outputs[: self.carried]) == _types(carries), "a carry changes type")
        self.require(all(node.shape[0] == self.trips for node in sequences), "a sequence has the wrong length")
        if self.trips is None:
            self.require(carries[0].type == ((), BOOL) and len(self.body.outputs) == self.carried, "not a while loop")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        stacked = [Type((self.trips or 0, *node.shape), node.dtype) for node in self.body.outputs[self.carried :]]
        return _types(self.body.outputs[: self.carried]) + stacked

    def interpret(self, run: Any, *operands: Any) -> Any:
        carries, sequences, invariants = self.split(operands)
        stacks = [np.empty(*stack) for stack in self.result_types()[self.carried :]]
        step = 0
        while carries[0] if self.trips is None else step < self.trips:
            rows = [sequence[step, ...] for sequence in sequences]
            outputs = run(self.body, [np.array(step, I64), *carries, *rows, *invariants])
            carries = outputs[: self.carried]
            for stack, output in zip(stacks, outputs[self.carried :]):
                stack[step] = output
            step += 1
        return [*carries, *stacks]

    def describe(self) -> str:
        return f"loop carried={self.carried} scanned={self.scanned} trips={self.trips}"
