"""Reverse mode through a loop: its trips run again from the last to the first, each from the carries that it had.

Only carries that the way back reads are kept, and of an array that a trip changes in part, only that part. If that is
still too much, or there is no bound on the trips, the loop is cut into segments. Checkpoints then hold the carries at
the start of some, and one segment at a time is run again and reversed.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from fusee.ir import build, ops, prune, sizes, undoing
from fusee.ir.build import Term
from fusee.ir.control import Loop, building
from fusee.ir.control.building import row_of, stack_for, with_row
from fusee.ir.control.loop import ENDLESS
from fusee.ir.control.regions import flagged, or_zeros, region_of, unflagged, without_effects
from fusee.ir.derivatives import deferred, linearise, pull_back
from fusee.ir.dtypes import I64
from fusee.ir.graph import Differentiated, Graph, Node, Tangents
from fusee.ir.undoing import History

MOST_SAVED = 1 << 28  # bytes: for all the trips of a loop, or for its checkpoints and one segment
MOST_SAVED_AT_CAPACITY = 1 << 24  # for a loop that may stop long before its bound
USUAL_SLOTS = 64  # checkpoints, and trips in a segment, if the bound is far off: each trip runs again once up to 4,096
FEWEST_SLOTS = 8  # with fewer, a long loop's trips would run again too often


def differentiate(op: Loop, graph: Graph, inputs: Sequence[Node], tangents: Tangents) -> Differentiated:
    stacked = len(op.body.outputs) - op.carried
    if sizes.always_equal(op.most_trips, 0):
        return build.call(graph, op, *inputs), [*tangents[: op.carried], *[None] * stacked]
    tangents = [*tangents[: op.carried], *[None] * stacked, *tangents[op.carried :]]
    op, inputs = building.with_carries_only(graph, op, inputs)
    needs = _Needs(op, op.spreading(list(map(bool, tangents)), floats_only=True)[0])
    way = _Whole(needs, graph, op, inputs) if needs.fits else _InSegments(needs, graph, inputs)
    changes = deferred(graph, way.results, way.values, tangents, way.backward)
    return way.results, [change if is_active else None for change, is_active in zip(changes, needs.active)]


Loop.reverse_mode = differentiate


class _Needs:
    """What the way back needs of each trip."""

    def __init__(self, op: Loop, active: list[bool]) -> None:
        self.op, self.active = op, active
        self.undone, self.copied, self.trip_bytes, self.carry_bytes = list[int](), list[int](), 0.0, 0
        for number in self._read():
            carry = op.body.inputs[1 + number]
            record, whole = undoing.bytes_between(op.body.outputs[number], carry), undoing.nbytes([carry])
            is_undone = undoing.is_worth_it(carry, record)
            (self.undone if is_undone else self.copied).append(number)
            self.trip_bytes += record if is_undone else whole
            self.carry_bytes += whole

    def _read(self) -> list[int]:
        trial = Graph()
        inputs = [trial.add(node.op) for node in self.op.body.inputs]
        linearised = linearise(trial, self.op.body, inputs, [False, *self.active])
        linear = {*linearised.unknowns, *linearised.steps}
        needed = prune.needed_for(trial, [x for step in linearised.steps for x in step.inputs if x not in linear])
        return [number for number in range(self.op.carried) if inputs[1 + number] in needed]

    @property
    def most_trips(self) -> int:
        return ENDLESS if sizes.example(self.op.most_trips) >= ENDLESS else sizes.hint(self.op.most_trips)

    @property
    def fits(self) -> bool:
        room = MOST_SAVED if self.op.trips is not None else MOST_SAVED_AT_CAPACITY
        return self.most_trips <= FEWEST_SLOTS or self.most_trips * self.trip_bytes <= room

    def segments(self) -> tuple[int, int]:
        """The trips in each, and the number of checkpoints. Each of the two takes about half of the memory."""
        length = slots = USUAL_SLOTS
        if self.op.trips is not None:
            length = math.isqrt(int(self.most_trips * self.carry_bytes / self.trip_bytes)) + 1
        length = max(1, min(length, int(MOST_SAVED / 2 / self.trip_bytes)))
        if self.op.trips is not None:
            slots = self.most_trips // length + 2
        return length, max(FEWEST_SLOTS, min(slots, MOST_SAVED // 2 // self.carry_bytes))

    def reached_from(self, cotangents: Tangents) -> _Needs:
        """The same, without the carries that no cotangent reaches. Each trip would fill theirs with zeros."""
        body, carried = self.op.body, self.op.carried
        reached, before = {number for number in range(carried) if cotangents[number]}, None
        while reached != before:
            needed, before = prune.needed_for(body, [body.outputs[number] for number in reached]), reached
            reached = reached | {number for number in range(carried) if body.inputs[1 + number] in needed}
        fewer = copy.copy(self)
        fewer.active = [is_active and (n >= carried or n in reached) for n, is_active in enumerate(self.active)]
        return fewer

    def starts(self, graph: Graph, like: Sequence[Node], cotangents: Tangents, totals: Tangents) -> list[Node]:
        """For each active operand, the cotangent that the way back starts from."""
        carried = self.op.carried
        return or_zeros(graph, self.active, [*cotangents[:carried], *totals[carried:]], like)

    def finished(self, graph: Graph, sums: Sequence[Node], totals: Tangents) -> Tangents:
        found = unflagged(self.active, sums)
        for number, total in enumerate(totals[: self.op.carried]):
            own = found[number]
            found[number] = build.apply(graph, "add", total, own) if total and own else total or own
        return found


class _Whole:
    """Keeps what it needs of every trip."""

    def __init__(self, needs: _Needs, graph: Graph, op: Loop, inputs: Sequence[Node]) -> None:
        self.needs, self.op = needs, op
        self.history = history = History(graph, op, inputs, needs.undone, needs.copied)
        self.results, stacks = history.results, [stack for each in history.stacks.values() for stack in each]
        self.values = [history.count, *(self.results[n] for n in needs.undone), *stacks, *inputs[op.carried :]]

    def backward(self, graph: Graph, values: list[Any], cotangents: Tangents, totals: Tangents) -> Tangents:
        needs, history, carried, remaining = (
            self.needs.reached_from(cotangents),
            self.history,
            self.op.carried,
            iter(values),
        )
        count, finals = next(remaining), [next(remaining) for _ in needs.undone]
        stacks = {number: [next(remaining) for _ in each] for number, each in history.stacks.items()}
        invariants, region = list(remaining), without_effects(self.op.body)
        active = needs.active + [False] * (len(region.inputs) - 1 - len(needs.active))

        def body(inner: Graph, trip: Node, own: list[Node]) -> list[Node]:
            after, sums = dict(zip(needs.undone, own)), unflagged(active, own[len(finals) :])
            state = [
                history.before(inner, number, after.get(number, carry), stacks[number], trip)
                if number in stacks
                else inner.add(ops.Empty(carry.type))
                for number, carry in enumerate(region.inputs[1 : 1 + carried])
            ]
            linearised = linearise(inner, region, [trip, *state, *invariants], [False, *active])
            seeds = [None] * (1 + carried) + sums[carried:]
            found = pull_back(inner, linearised, sums[:carried], totals=seeds, has_gaps=True)[1:]
            return [*(state[number] for number in needs.undone), *or_zeros(inner, active, found, region.inputs[1:])]

        starts = needs.starts(graph, region.inputs[1:], cotangents, totals)
        return needs.finished(graph, history.backwards(graph, count, [*finals, *starts], body)[len(finals) :], totals)


class _InSegments:
    """Keeps only the first carries, and the number of trips."""

    def __init__(self, needs: _Needs, graph: Graph, inputs: Sequence[Node]) -> None:
        self.needs, self.op, self.region = needs, needs.op, without_effects(needs.op.body)
        self.length, self.slots = needs.segments()
        counted = History(graph, needs.op, inputs, (), ())
        self.results, self.values = counted.results, [counted.count, *inputs]

    def _run(
        self, graph: Graph, operands: Sequence[Node], first: Term, count: Term, most: int
    ) -> tuple[Loop, list[Node]]:
        """A loop of some of the trips, and its operands."""

        def body(inner: Graph, given: list[Node]) -> list[Node]:
            step, *own, start, _ = given
            return self.region.inline(inner, [build.apply(inner, "add", start, step), *own])

        operands = [*operands, first.node, count.node]
        region = region_of([self.region.inputs[0], *operands], body)
        return Loop(region, self.op.carried, count=len(operands) - 1 - self.op.carried, most=most), operands

    def _checkpoint(self, graph: Graph, held: list[Node], target: Node, invariants: Sequence[Node]) -> list[Node]:
        """Adds checkpoints until the last is that segment's. `held` is its slot, their segments and carries."""

        def is_short(inner: Graph, top: Node, segments: Node) -> Node:
            return build.apply(inner, "less", row_of(inner, segments, top), target)

        def body(inner: Graph, _: Node, own: list[Node]) -> list[Node]:
            _, top, segments, *stacks = own
            here = Term(inner, row_of(inner, segments, top))
            stride = _stride(Term(inner, target) - here, self.slots - 1 - Term(inner, top))
            operands = [*(row_of(inner, stack, top) for stack in stacks), *invariants]
            op, operands = self._run(inner, operands, here * self.length, stride * self.length, ENDLESS)
            rows, top = [(here + stride).node, *build.call(inner, op, *operands)], build.apply(inner, "add", top, 1)
            segments, *stacks = (with_row(inner, stack, top, row) for stack, row in zip(own[2:], rows))
            return [is_short(inner, top, segments), top, segments, *stacks]

        return building.loop(graph, None, [is_short(graph, *held[:2]), *held], body)[1:]

    def backward(self, graph: Graph, values: list[Any], cotangents: Tangents, totals: Tangents) -> Tangents:
        needs, carried, (count, *operands) = self.needs.reached_from(cotangents), self.op.carried, values
        invariants, zero = operands[carried:], build.scalar(graph, 0, I64)
        segments = (Term(graph, count) + (self.length - 1)).floor_divide(self.length).node
        stacks = [with_row(graph, stack_for(graph, self.slots, x.type), zero, x) for x in (zero, *operands[:carried])]

        def body(inner: Graph, step: Node, own: list[Node]) -> list[Node]:
            target, sums = Term(inner, segments) - 1 - step, unflagged(needs.active, own[1 + len(stacks) :])
            top, *held = self._checkpoint(inner, own[: 1 + len(stacks)], target.node, invariants)
            first, state = target * self.length, [row_of(inner, stack, top) for stack in held[1:]]
            trips = (Term(inner, count) - first).minimum(self.length)
            segment = _Whole(needs, inner, *self._run(inner, [*state, *invariants], first, trips, self.length))
            found = segment.backward(inner, segment.values, sums, [None] * carried + sums[carried:])
            return [build.apply(inner, "subtract", top, 1), *held, *flagged(needs.active, found)]

        starts = needs.starts(graph, operands, cotangents, totals)
        sums = building.loop(graph, segments, [zero, *stacks, *starts], body)[1 + len(stacks) :]
        return needs.finished(graph, sums, totals)


def _stride(gap: Term, free: Term) -> Term:
    """How many of the next `gap` segments to pass before using one of the `free` slots.

    With f slots, running each trip again up to r times serves about f**r / r! segments.
    """
    repeats = (2 * gap).less_equal(free * (free + 1)).where(gap * 0 + 2, 4)
    share = (gap * repeats + free + repeats - 1).floor_divide(free + repeats)
    return gap.less_equal(free).where(gap * 0 + 1, free.equal(1).where(gap, share))
