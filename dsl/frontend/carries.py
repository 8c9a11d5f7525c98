"""Traces a Python loop's trip as a compiled loop, and finds what it must carry.

Each slot that a trip reads and rebinds is taken apart. A leaf that stays the same object stays outside the loop, so an
array that is only updated in place keeps its identity. When a trace shows that another leaf moves, it starts again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusee.control.looping import Count, LoopTracer
from fusee.frontend import aliases, raising, swaps
from fusee.frontend.joins import (
    ANYTHING,
    Conflict,
    Join,
    Parts,
    common_kind,
    is_same,
    lined_up,
    note_copied,
    padded_kind,
    parts_of,
)
from fusee.frontend.kinds import Kind, Sort, holder_of, kind_of
from fusee.frontend.reader import current_reader
from fusee.frontend.slots import DROPPED, UNSET, Slot
from fusee.frontend.syntax.nodes import EXIT, NOTHING
from fusee.functions.ragged import Ragged, room_for
from fusee.ir import sizes
from fusee.ir.graph import Node
from fusee.ir.source import user_line
from fusee.tracing import context
from fusee.tracing.cells import Cell, written_in_list
from fusee.tracing.context import Trace
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, cell_of, from_node, node_of, weak

SHORT = 64  # trips: a loop of no more is unrolled if it appends to a list, or changes a length


class Variables(NamedTuple):
    """Those that a loop's body assigns."""

    carried: Sequence[Slot]  # a trip may read, or hand on, what was there before it
    last: Sequence[Slot]  # only what the last trip leaves is wanted
    dead: Sequence[Slot]
    replaced: Sequence[Slot]  # by something other than `+=` and its kin


class FirstTripDiffers(Conflict):
    """The loop may compile once Python has run a trip."""


class _Again(BaseException):
    """The trace has shown that the loop carries more than it was traced with."""


@dataclass(eq=False)
class _Carry:
    slot: Slot
    position: int  # among the slot's leaves
    start: Any
    kind: Kind
    sources: set[Cell] = field(default_factory=set)  # the outer memory that a trip may leave in it


@dataclass
class Lessons:
    """From earlier traces of one loop. Finding them out again whenever a loop around it is retraced is exponential."""

    members: dict[Slot, None] = field(default_factory=dict)  # that it rebinds, besides its own variables
    fixed: set[tuple[str, int]] = field(default_factory=set)  # arrays that it assigns, but always to themselves
    unrolled: dict[int | None, str] = field(default_factory=dict)  # why, for a number of trips


class CompiledLoop:
    def __init__(
        self, variables: Variables, lessons: Lessons, trip: Callable[[Tracer], Any], can_unroll: bool, can_peel: bool
    ) -> None:
        """`trip(number)` runs one, and if the loop may stop early, says whether to go on."""
        self.variables, self.trip, self.can_unroll, self.can_peel = variables, trip, can_unroll, can_peel
        self.starts: dict[Slot, Parts] = {}
        self.carries: dict[tuple[Slot, int], _Carry] = {}
        self.lessons, self.was_fixed = lessons, set[tuple[Slot, int]]()
        self.site, self.rooms = user_line(), dict[tuple[Slot, int], dict[int, int]]()  # of some carries' axes
        self.pairs: set[tuple[_Carry, _Carry]] = set()  # that a trip may leave one array in
        members = [slot for slot in lessons.members if current_reader().is_current(slot.owner)]
        lessons.members.clear()
        for slot in members:
            current_reader().before_rebinding(slot)
        for slot in dict.fromkeys([*variables.carried, *members]):
            self.starts[slot] = parts = parts_of(slot.get())
            for position, leaf in enumerate(parts.leaves):
                is_number = leaf is not None and kind_of(leaf).sort is not Sort.ARRAY
                is_replaced = slot in variables.replaced and (slot.label, position) not in lessons.fixed
                if type(leaf) is Ragged:  # it is taken apart once a trip is seen to replace it
                    continue
                if is_number or is_replaced if position else type(leaf) is Tracer:
                    self._move(slot, position, kind_of(leaf))

    def _move(self, slot: Slot, position: int, kind: Kind) -> None:
        self.carries[slot, position] = _Carry(slot, position, self.starts[slot].leaves[position], kind)

    def run(self, trips: int | Count | None, goes_on: Any, review: Callable[[Trace], None]) -> None:
        """`goes_on` is whether there is a first trip, or None if `trips` alone decides. `review` may raise."""
        self.trips, self.goes_on, self.review = trips, goes_on, review
        self.began = current_reader().made_so_far
        while True:
            try:
                return self._attempt()
            except _Again:
                continue

    @property
    def _has_trips(self) -> bool:
        return self.goes_on is True or (self.goes_on is None and isinstance(self.trips, int))

    @property
    def _is_short(self) -> bool:
        return self.can_unroll and (self.trips is None or (type(self.trips) is int and self.trips <= SHORT))

    def _attempt(self) -> None:
        carries = list(self.carries.values())
        for each in carries:
            self._check_rooms(each, each.start)
        starts = [each.kind.stand_in(each.kind.node(each.start)) for each in carries]
        contents = swaps.contents([each.start for each in carries])
        tracer = LoopTracer(self._step, trips=self.trips, last_starts=self._last_starts)
        if self.goes_on is not None:
            tracer.proceed = lambda state: state[0]
        (_, count, finals), lasts = tracer.run((lift(self.goes_on is None or self.goes_on), weak(lift(0)), starts))
        finals = self._as_kinds(carries, finals)
        lasts = [kind.stand_in(node_of(x)) for kind, x in zip(self._last_kinds(), lasts)]
        is_sure = self._has_trips
        for number in self.listed:
            cell_of(finals[number]).is_listed = True
        settled = swaps.put_back(
            self.cycles,
            [each.start for each in carries],
            finals,
            self.trips if self.goes_on is None else None,
            count,
            contents,
        )
        self._link(carries, finals, lasts, settled, is_sure)
        self._set(carries, [self.flags.get(each, x) if is_sure else x for each, x in zip(carries, finals)])
        for slot, parts in self.starts.items():
            note_copied(slot.label, [] if is_sure or slot.get() is self.before[slot] else parts.containers, slot.get())
        remaining = iter(lasts)
        for slot, join in self.lasts.items():
            slot.set(join.rebuilt(remaining, self.began))
        for slot in self.variables.dead:
            slot.set(DROPPED)

    def _as_kinds(self, carries: Sequence[_Carry], values: Sequence[Tracer]) -> list[Any]:
        """The tracer of loops takes Python's bools for NumPy's."""
        return [
            weak(x) if each.kind.sort is Sort.PYTHON_NUMBER and x.dtype == bool else x
            for each, x in zip(carries, values)
        ]

    def _set(self, carries: Sequence[_Carry], values: Sequence[Any]) -> None:
        moved = {(each.slot, each.position): value for each, value in zip(carries, values)}
        for slot, parts in self.starts.items():
            if any(key[0] == slot for key in moved):
                slot.set(parts.rebuilt([moved.get((slot, n), leaf) for n, leaf in enumerate(parts.leaves)]))

    def _pairs(self, carries: Sequence[_Carry]) -> set[tuple[int, int]]:
        return {(carries.index(a), carries.index(b)) for a, b in self.pairs if a in carries and b in carries}

    def _link(
        self, carries: Sequence[_Carry], finals: list[Any], lasts: list[Tracer], settled: set[int], is_sure: bool
    ) -> None:
        sources = [{*each.sources, *([] if is_sure else aliases.outer_cells(each.start))} for each in carries]
        sources += [{*aliases.outer_cells(a), *b} for a, b in zip(self._last_leaves(0), self.last_sources)]
        pairs = self.final_pairs | (
            set() if is_sure else aliases.overlapping_pairs([*(x.start for x in carries), *self._last_leaves(0)])
        )
        labels = [*(each.slot.label for each in carries), *(x.label for x in self.lasts.values() for _ in x.kinds)]
        open_ = [set() if number in settled else cells for number, cells in enumerate(sources)]
        aliases.link([*finals, *lasts], labels, open_, [pair for pair in pairs if not settled.issuperset(pair)])

    def _last_kinds(self) -> list[Kind]:
        return [kind for join in self.lasts.values() for kind in join.kinds.values()]

    def _last_leaves(self, side: int) -> list[Any]:
        return [leaf for join in self.lasts.values() for leaf in join.leaves(side)]

    def _last_starts(self) -> list[Node]:
        return [node for join in self.lasts.values() for node in join.nodes(0)]

    def _step(self, number: Tracer, state: Any, _: object) -> tuple[Any, list[Tracer]]:
        carries, region, variables = list(self.carries.values()), context.current(), self.variables
        values = self._as_kinds(carries, state[2])
        firsts = [cell_of(x).node for x in values]
        sources = [{*each.sources, *aliases.outer_cells(each.start)} for each in carries]
        pairs = self._pairs(carries) | aliases.overlapping_pairs([each.start for each in carries])
        aliases.link(values, [each.slot.label for each in carries], sources, pairs)
        with current_reader().block(
            [*self.starts, *variables.last, *variables.dead], self.can_unroll, self._is_short
        ) as block:
            self._set(carries, values)
            given = {slot: slot.get() for slot in self.starts}
            for slot in (*variables.last, *variables.dead):
                slot.set(NOTHING if slot.label == EXIT else UNSET)
            goes_on = self._run_trip(number)
            ends = {slot: slot.get() for slot in block.before if slot not in variables.dead}
        self.before = block.before
        new = self._new_values(
            carries, values, {slot: x for slot, x in ends.items() if slot not in variables.last}, given
        )
        self.flags = {each: x for each, x in zip(carries, new) if type(x) is bool and self._is_of_case(each)}
        self.cycles = swaps.cycles_of(values, new)
        is_written = [cell_of(x).node is not first for x, first in zip(values, firsts)]
        self.listed = [n for n, x in enumerate(new) if aliases.is_array(x) and cell_of(aliases.whole_of(x)).is_listed]
        if any(is_written[n] for n in self.listed):
            raise written_in_list()
        swapped = {number for cycle in self.cycles for number in cycle}
        if self.can_peel and any(
            written and n not in swapped and aliases.is_array(carries[n].start) for n, written in enumerate(is_written)
        ):
            raise FirstTripDiffers("the first trip writes into an array that later trips have replaced")
        self.review(region)
        self.lasts = {
            slot: Join(slot.label, (ANYTHING if self._has_trips else slot.get(), ends[slot]), (None, region))
            for slot in variables.last
            if ends[slot] is not UNSET
        }
        self._follow_aliases(carries, new, region)
        outputs = [self._output(each, old, value) for each, old, value in zip(carries, state[2], new)]
        lasts = [from_node(node) for join in self.lasts.values() for node in join.nodes(1)]
        return (lift(goes_on is None or goes_on), weak(lift(state[1]) + 1), outputs), lasts

    def _is_of_case(self, carry: _Carry) -> bool:
        return carry.position >= self.starts[carry.slot].own_count

    def _run_trip(self, number: Tracer) -> Any:
        try:
            return self.trip(number)
        except Exception as error:
            if self.can_unroll:
                raise
            raising.record(error)
            return None if self.goes_on is None else False

    def _new_values(
        self, carries: Sequence[_Carry], old: Sequence[Any], ends: dict[Slot, Any], given: dict[Slot, Any]
    ) -> list[Any]:
        before, new = (dict(self.carries), dict(self.starts)), dict[tuple[Slot, int], Any]()
        for slot, end in ends.items():
            if end is given.get(slot, self.before[slot]) and not any(each.slot == slot for each in carries):
                continue
            try:
                start, parts = lined_up(slot.label, self.starts.get(slot) or parts_of(self.before[slot]), parts_of(end))
            except Conflict as error:
                raise FirstTripDiffers(*error.args) from None
            if self.can_peel and start.otherwise is None and start.leaves[0] is False and parts.leaves[0] is True:
                raise FirstTripDiffers(f"{slot.label!r} is None only before the first trip")
            self.starts[slot] = start
            if slot not in self.variables.carried and end is not given.get(slot):
                self.lessons.members[slot] = None
            new |= dict(self._moved(slot, start, parts))
        for each, value in zip(carries, old):
            key = each.slot, each.position
            if (
                aliases.is_array(value)
                and new.get(key) is value
                and key not in self.was_fixed
                and each.start is not None
            ):
                self.was_fixed.add(key)
                self.lessons.fixed.add((each.slot.label, each.position))
                del self.carries[key]
        if self.carries != before[0] or _forms(self.starts) != _forms(before[1]):
            raise _Again
        return [new[each.slot, each.position] for each in carries]

    def _moved(self, slot: Slot, start: Parts, end: Parts) -> Iterator[tuple[tuple[Slot, int], Any]]:
        for position, (first, last) in enumerate(zip(start.leaves, end.leaves)):
            carry = self.carries.get((slot, position))
            if start.is_ragged(position):
                kind = self._ragged_kind(slot, position, carry, first, last)
                if not carry or carry.kind != kind:
                    self._move(slot, position, kind)
                else:
                    yield (slot, position), last
            elif start.is_mixed(position) and (kind := holder_of([first, last])) != (carry and carry.kind):
                self._move(slot, position, kind)
            elif carry:
                yield (slot, position), last
            elif (
                first is None
                and last is not None
                and not aliases.is_array(last)
                or not (last is None or is_same(first, last))
            ):
                self._move(slot, position, kind_of(last if first is None else first))

    def _ragged_kind(self, slot: Slot, position: int, carry: _Carry | None, first: Any, last: Any) -> Kind:
        """If each trace finds that a trip may lengthen it, it is given room instead."""
        if self._is_short and type(first) is not Ragged:  # unrolled, its lengths may all be known
            raise Conflict(f"{slot.label!r} changes its length")
        axes = [axis for own, axis in self.starts[slot].lengths if own == position]
        kind = padded_kind(slot.label, [first, last], axes)
        if not carry or len(carry.kind.shape) != len(kind.shape) or (slot, position) not in self.rooms:
            self.rooms[slot, position] = {}
            return kind
        rooms = self.rooms[slot, position]
        for axis in (
            a for a in axes if a not in rooms and not sizes.always_at_most(kind.shape[a], carry.kind.shape[a])
        ):
            rooms[axis] = room_for(
                0,
                (self.site, slot.label, position, axis),
                sizes.example(kind_of(first).shape[axis]) if first is not None else 0,
            )
        return carry.kind._replace(shape=tuple(rooms.get(axis, size) for axis, size in enumerate(carry.kind.shape)))

    def _check_rooms(self, carry: _Carry, value: Any) -> None:
        for axis in self.rooms.get((carry.slot, carry.position), ()) if value is not None else ():
            room_for(value.shape[axis], (self.site, carry.slot.label, carry.position, axis))

    def _output(self, carry: _Carry, old: Tracer, value: Any) -> Tracer:
        """The tracer of loops gives a Python number the type that the body does."""
        if self.starts[carry.slot].is_ragged(carry.position):
            self._check_rooms(carry, value)
            return carry.kind.stand_in(carry.kind.node(value))
        if self.starts[carry.slot].is_mixed(carry.position):
            common_kind(carry.slot.label, carry.kind, carry.kind if value is None else kind_of(value))
            return carry.kind.stand_in(carry.kind.node(value))
        before = kind_of(old)._replace(sort=carry.kind.sort) if old.dtype == bool else kind_of(old)
        try:
            kind = before if value is None else common_kind(carry.slot.label, before, kind_of(value))
        except Conflict as error:
            raise FirstTripDiffers(*error.args) from None
        if kind != before and (before.sort is not Sort.PYTHON_NUMBER or old.dtype == bool):
            if self.can_peel and before.dtype.kind in "fc" and kind.dtype != before.dtype:
                raise FirstTripDiffers(f"{carry.slot.label!r} changes from {before.dtype} to {kind.dtype}")
            carry.kind = kind
            raise _Again
        return kind.stand_in(kind.node(value))

    def _follow_aliases(self, carries: Sequence[_Carry], new: Sequence[Any], region: Trace) -> None:
        """What a trip leaves in a carry is what the next one may write through it."""
        self.final_pairs = aliases.overlapping_pairs([*new, *self._last_leaves(1)])
        self.last_sources = [aliases.outer_cells(leaf, region) for leaf in self._last_leaves(1)]
        pairs = {(carries[m], carries[n]) for m, n in self.final_pairs if n < len(carries)}
        sources = [set(aliases.outer_cells(value, region)) for value in new]
        is_news = not pairs <= self.pairs or any(not found <= each.sources for each, found in zip(carries, sources))
        self.pairs |= pairs
        for each, found in zip(carries, sources):
            each.sources |= found
        if is_news:
            raise _Again


def _forms(starts: dict[Slot, Parts]) -> list[object]:
    return [(parts.structure, parts.cases, parts.lengths) for parts in starts.values()]
