"""The loop, which serves for while_loop, fori_loop and scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fusee.ir import build, derivatives, ops
from fusee.ir.batching import Batch, batched, choose
from fusee.ir.control.regions import (
    Batched,
    flagged,
    or_zeros,
    present,
    region_of,
    types_of,
    unflagged,
)
from fusee.ir.derivatives import reaches
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.graph import NOTHING, Differentiated, Graph, Node, Op, Tangents, Type

ENDLESS = 2**62  # trips, with room to count past them


@dataclass(frozen=True)
class Loop(Op):
    """loop(*carries, *sequences, *invariants) gives the last carries and the stacked step outputs.

    The body takes the step's number, the carries, one row of each sequence, and the invariants. It
    returns new carries, then its step outputs. It runs `trips` times, or as often as the invariant numbered
    `count` says, or with neither, while the first carry is true.
    """

    body: Graph
    carried: int
    scanned: int = 0
    trips: int | None = None
    count: int | None = None
    most: int = ENDLESS  # that the count can be
    runs_alone = True
    reverse_mode: ClassVar[Callable[..., Differentiated]]  # from `ir/reversal.py`, since it builds loops

    @cached_property
    def inherits(self) -> Mapping[int, int]:
        return {number: number for number in range(self.carried)}

    @property
    def is_while(self) -> bool:
        return self.trips is None and self.count is None

    @property
    def most_trips(self) -> int:
        return self.most if self.trips is None else self.trips

    @property
    def count_position(self) -> int:
        """Among all the operands."""
        assert self.count is not None
        return self.carried + self.scanned + self.count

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
        wanted = [Type((), I64), *types_of(carries), *rows, *types_of(invariants)]
        self.require(types_of(self.body.inputs) == wanted, "operands don't fit")
        self.require(types_of(self.body.outputs[: self.carried]) == types_of(carries), "a carry changes type")
        self.require(all(node.shape[0] == self.trips for node in sequences), "a sequence has the wrong length")
        self.require(self.trips is not None or len(self.body.outputs) == self.carried, "outputs need fixed trips")
        self.require(not self.is_while or carries[0].type == ((), BOOL), "a while loop's first carry must be a truth")
        self.require(self.count is None or invariants[self.count].type == ((), I64), "the count must be an int64")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        stacked = [Type((self.trips or 0, *node.shape), node.dtype) for node in self.body.outputs[self.carried :]]
        return types_of(self.body.outputs[: self.carried]) + stacked

    def interpret(self, run: Any, *operands: Any) -> Any:
        carries, sequences, invariants = self.split(operands)
        stacks = [np.empty(*stack) for stack in self.result_types()[self.carried :]]
        step, trips = 0, self.most_trips if self.count is None else invariants[self.count]
        while carries[0] if self.is_while else step < trips:
            rows = [sequence[step, ...] for sequence in sequences]
            outputs = run(self.body, [np.array(step, I64), *carries, *rows, *invariants])
            carries = outputs[: self.carried]
            for stack, output in zip(stacks, outputs[self.carried :]):
                stack[step] = output
            step += 1
        return [*carries, *stacks]

    def describe(self) -> str:
        trips = self.trips if self.count is None else f"operand {self.count_position}"
        return f"loop carried={self.carried} scanned={self.scanned} trips={trips}"

    def spreading(self, flags: Sequence[bool], floats_only: bool) -> tuple[list[bool], list[bool]]:
        """The operands and the body's outputs that flagged operands come to affect over many trips."""
        flags = list(flags)
        while True:
            outputs = reaches(self.body, [False, *flags], floats_only)
            carries = [a or b for a, b in zip(flags, outputs[: self.carried])]
            if carries == flags[: self.carried]:
                return flags, carries + outputs[self.carried :]
            flags[: self.carried] = carries

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        if reverse:
            return self.reverse_mode(graph, inputs, tangents)
        active, varying = self.spreading(list(map(bool, tangents)), True)
        step, *inner = self.body.inputs
        kinds = [(values, flagged(flags, values)) for values, flags in zip(self.split(inner), self.split(active))]
        carried, extra = self.carried, len(kinds[0][1])

        def body(graph: Graph, given: list[Any]) -> list[Node]:
            remaining = iter(given[1:])
            groups = [[next(remaining) for _ in group] for kind in kinds for group in kind]
            values, changes = ([x for group in groups[side::2] for x in group] for side in (0, 1))
            outputs, found = derivatives.jvp(graph, self.body, [given[0], *values], [None, *unflagged(active, changes)])
            moved = or_zeros(graph, varying, found, outputs)
            return [*outputs[:carried], *moved[:extra], *outputs[carried:], *moved[extra:]]

        like = [step, *(x for kind in kinds for group in kind for x in group)]
        op = replace(self, body=region_of(like, body), carried=carried + extra, scanned=sum(map(len, kinds[1])))
        operands = [
            x
            for values, flags, changes in zip(*map(self.split, (inputs, active, tangents)))
            for x in (*values, *or_zeros(graph, flags, changes, values))
        ]
        results = build.call(graph, op, *operands)
        end = len(varying) + extra
        values, changes = (
            results[:carried] + results[carried + extra : end],
            results[carried : carried + extra] + results[end:],
        )
        return values, unflagged(varying, changes)

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        if self.count is not None and (mapped[self.count_position] or batch.live):
            return self._batched_as_while(graph, inputs, mapped, batch)
        carried, is_while = self.carried, self.is_while
        flags, results_mapped = self.spreading(mapped, False)
        # Elements that stop at different trips keep their carries while the loop runs on for the others.
        diverges = is_while and bool(flags[0] or batch.live)
        if diverges or batch.live:
            flags, results_mapped = self.spreading([True] * carried + list(mapped[carried:]), False)
            results_mapped = [True] * len(results_mapped)
        operands = [batch.spread(graph, x, was or not now) for x, was, now in zip(inputs, mapped, flags)]
        carries, sequences, invariants = self.split(operands)
        sequences = [_swapped(graph, x) if flag else x for x, flag in zip(sequences, flags[carried:])]

        def anyone(graph: Graph, carries: list[Node]) -> list[Node]:
            return [graph.add(ops.Reduce("maximum", (0,)), carries[0]), *carries] if diverges else carries

        def body(graph: Graph, given: list[Any]) -> list[Node]:
            step, *inner, live = given
            inner = inner[diverges:]
            outputs, found = batched(
                graph, self.body, [step, *inner], [False, *flags], batch._replace(live=inner[0] if diverges else live)
            )
            outputs = [
                batch.spread(graph, x, has or not wanted) for x, has, wanted in zip(outputs, found, results_mapped)
            ]
            return anyone(
                graph, [choose(graph, inner[0], *pair) for pair in zip(outputs, inner)] if diverges else outputs
            )

        if diverges:
            carries[0] = batch.narrowed(graph, carries[0]).live
        carries = anyone(graph, carries)
        rows = [Node(ops.Input(Type(x.shape[1:], x.dtype), x.device), (), None) for x in sequences]
        region = region_of([self.body.inputs[0], *carries, *rows, *invariants, batch.live], body)
        op = replace(self, body=region, carried=len(carries))
        results = build.call(graph, op, *carries, *sequences, *invariants, *present([batch.live]))[diverges:]
        return [
            _swapped(graph, x) if flag and n >= carried else x
            for n, (x, flag) in enumerate(zip(results, results_mapped))
        ], results_mapped

    def _batched_as_while(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        """Each element has a count of its own."""
        position = self.count_position

        def body(graph: Graph, given: list[Any]) -> list[Node]:
            step, _, *operands = given
            goes_on = build.apply(graph, "less", build.apply(graph, "add", step, 1), operands[position])
            return [goes_on, *self.body.inline(graph, [step, *operands])]

        step, *inner = self.body.inputs
        starts = build.apply(graph, "less", 0, inputs[position])
        loop = Loop(
            region_of([step, Node(ops.Input(Type((), BOOL), starts.device), (), None), *inner], body), self.carried + 1
        )
        results, flags = loop.batch_regions(graph, [starts, *inputs], [mapped[position], *mapped], batch)
        return results[1:], flags[1:]


def _swapped(graph: Graph, x: Node) -> Node:
    return build.transpose(graph, x, [1, 0, *range(2, len(x.shape))])
