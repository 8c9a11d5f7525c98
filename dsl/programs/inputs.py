"""Makes a stand-in for each array and number that a trace reads from outside, and guards its type."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.frontend.state.data import contents, guard_contents
from fusee.frontend.state.reads import Reads, Role, Source, untraced
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import DType
from fusee.ir.errors import DeviceError, UnsupportedError
from fusee.ir.graph import Node, Type
from fusee.ir.layout import NDArray, Shape, contiguous
from fusee.ir.source import Line, user_line
from fusee.programs import arguments, replay, resident
from fusee.programs.arguments import Group, device_of
from fusee.programs.attempts import Attempt, History, Known, Moved
from fusee.programs.general import GeneralSizes
from fusee.programs.rooms import Room
from fusee.runtime.executable import Header
from fusee.tracing.cells import Cell
from fusee.tracing.context import Trace
from fusee.tracing.scalars import Scalar, answer, example, prologue_number
from fusee.tracing.tracer import Tracer, argument
from fusee.values.array_base import ArrayBase, adopt
from fusee.values.structures import Static

SMALL_TABLE = 1024  # elements: comparing them on each call costs about as much as one more argument
_RESHAPED = "keeps changing its shape, strides or dtype."
_RETYPED = "keeps changing its dtype or its number of axes."
_OTHER_GENERAL = "type({0}) is not {1} or {0}.ndim != {2} or {0}.dtype != {3} or not {0}.flags.aligned"
_OTHER_NUMPY = "type({0}) is not {1} or {0}.shape != {2} or {0}.strides != {3} or {0}.flags.aligned is not {5}"
_OTHER_NUMPY += " or {0}.dtype is not {4} and {0}.dtype != {4}"


class _DeviceArrayType(NamedTuple):
    shape: Shape
    strides: Shape
    ndim: int
    dtype: DType
    device: str
    is_pinned: bool
    is_aligned: bool


def _type_of(x: ArrayBase) -> _DeviceArrayType:
    is_aligned = x.device == "cpu" or x._span.address % 16 == 0
    x._leaf_type = found = _DeviceArrayType(x.shape, x.strides, x.ndim, x.dtype, x.device, x.is_pinned, is_aligned)
    return found


def _is_python_or_numpy_scalar(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.generic)


def is_traceable(x: NDArray) -> bool:
    try:
        dtypes.supported(x.dtype)
    except UnsupportedError:
        return False
    return type(x) in (np.ndarray, np.memmap)


class Inputs:
    """Arrays and numbers have positions, in the order that they were first read."""

    def __init__(
        self, trace: Trace, reads: Reads, attempt: Attempt, history: History, array_class: type[ArrayBase]
    ) -> None:
        self.trace, self.reads, self.attempt, self.array_class = trace, reads, attempt, array_class
        self.sources: list[Source] = []  # a foreign array's is of what it is adopted as
        self.stand_ins: list[Any] = []
        self.scalars: dict[int, int] = {}  # the position of each of the prologue's arguments
        self.made: dict[int, Scalar] = {}  # by position: the arrays that the prologue makes
        self.headers: dict[int, tuple[Header, str]] = {}  # of the state's NumPy arrays, each with its guard's line
        self.groups: list[Group] = []
        self.cells: list[Cell] = []  # of each group
        self.could_know: set[Known] = set()  # the attempts that would differ from this one
        self._history, self._places = history, collections.Counter[str]()
        self._initial: list[Node] = []
        self._numbers: dict[Node | Cell, int] = {}  # of the groups
        self._originals: dict[int, Source] = {}  # by the identity of a stand-in
        self._tables: set[int] = set()  # the groups whose contents Python may have for the asking
        self.general = GeneralSizes(trace, reads, history.is_steady_size, attempt.relations, attempt.why_exact)
        self.general.add_number = self._add_number
        self._shared = {p: group for group in map(dataclasses.replace, attempt.shared) for p in group.positions}

    def stand_in(self, source: Source) -> Any:
        if _is_python_or_numpy_scalar(source.value):
            return self._number(source)
        if source.role is not Role.ARGUMENT and (self.reads.is_frozen(source) or self.attempt.known is Known.ALL):
            return None
        return self.array(source)

    def source_of(self, stand_in: Any) -> Source | None:
        return self._originals.get(id(stand_in))

    def is_steady(self, source: Source) -> bool:
        if source.role is not Role.STATE:
            return source.role is Role.STATIC
        return self._is_constant(source) or self._has_not_changed(source, Static(source.value))

    def _is_constant(self, source: Source) -> bool:
        return source.is_fixed or self.attempt.known is Known.ALL

    def _has_not_changed(self, source: Source, value: object) -> bool:
        self._places[source.label] += 1
        return self._history.is_steady((source.label, self._places[source.label]), value)

    def _number(self, source: Source) -> Any:
        """An int in the state is mostly a size or a count, which compiles better as a constant."""
        is_inexact = not isinstance(source.value, (int, np.integer, np.bool_))
        if self._is_constant(source) if is_inexact and source.role is Role.STATE else self.is_steady(source):
            self.reads.guard_value(source)
            return source.value
        self.reads.guard_type(source)
        if source.role is Role.STATE:
            self.could_know.add(Known.ALL)
        return self.live_number(source)

    def live_number(self, source: Source) -> Scalar:
        stand_in = self._add_number(source)
        is_changing = not self._has_not_changed(source, Static(source.value)) or source.role is Role.STATE
        if is_changing and not self.attempt.why_exact:
            self.trace.prologue.changing.add(stand_in._number)
        return stand_in

    def size_of(self, number: int) -> int:
        titles = [self.sources[self.scalars[each]].label for each in self.trace.prologue.arguments_behind([number])]
        return self.general.of_number(number, titles[0] if number in self.scalars else f"a size from {titles[0]}")

    def room(self, place: object, least: int) -> tuple[int, Callable[[Sequence[int]], Exception]]:
        room = self._history.rooms.setdefault(place, Room())
        room.size = room.size if room in self.general.rooms else max(room.size, least)
        return self.general.of_room(room, user_line()), room.outgrown

    def scalar_of(self, size: int) -> Any:
        return self.general.scalar_of(size)

    def _add_number(self, source: Source) -> Scalar:
        number = self.trace.prologue.argument(source.value)
        self.scalars[number] = len(self.sources)
        self.sources.append(source)
        self.stand_ins.append(stand_in := Scalar(self.trace, number))
        return stand_in

    def array(self, original: Source, scalar: type | None = None) -> Tracer | None:
        """With `scalar`, a 0-d array stands for a number of that type."""
        if isinstance(original.value, np.ndarray) and not is_traceable(original.value):
            return None
        if original.role is not Role.ARGUMENT:
            self.could_know.add(Known.ALL)
        if not self._is_within_reach(source := self._adopted(original)):
            return None
        position = len(self.sources)
        group = self._shared.get(position) or self._lone_group(source, position)
        may_change = not (self.attempt.why_exact or group.copy or position in self._shared)
        if form := self.general.of_array(source, may_change and not self.reads.is_frozen(source)):
            group = arguments.general_group(source.value, position, *form)
        self._guard_type(source, is_general=bool(form))
        self._originals[id(stand_in := self._add_array(source, group, scalar))] = original
        return stand_in

    def handed_in(self, array: Scalar) -> Tracer:
        dtypes.supported(answer(operator.attrgetter("dtype"), array))
        self.made[len(self.sources)] = array
        source = Source(self.reads.script.fresh(), example(array), "a list of numbers", Role.ARGUMENT)
        return self._add_array(source, self._lone_group(source, len(self.sources)))

    def _add_array(self, source: Source, group: Group, scalar: type | None = None) -> Tracer:
        position = len(self.sources)
        self.sources.append(source)
        met = (n for n, each in enumerate(self.groups) if each is group) if position in self._shared else iter(())
        cell = self.cells[number] if (number := next(met, None)) is not None else self._add_input(group, source)
        self.stand_ins.append(stand_in := argument(cell, dict(group.members)[position], scalar))
        return stand_in

    def _adopted(self, source: Source) -> Source:
        if type(source.value) in (np.ndarray, self.array_class):
            return source
        self.reads.guard_type(source)
        is_subclass = isinstance(source.value, np.ndarray)
        return self.reads.call(np.asarray if is_subclass else functools.partial(adopt, self.array_class), source)

    def _is_within_reach(self, source: Source) -> bool:
        own, device = device_of(source.value), self.attempt.device
        if own in ("cpu", device):
            return True
        if self.attempt.can_move:
            raise Moved(own)
        if source.role is Role.ARGUMENT:
            raise DeviceError(
                f"mixed devices: the call runs on {device}, but an argument is on {own}. "
                f"Move it with fusee.device_put(x, {device!r})."
            )
        return False

    def _guard_type(self, source: Source, is_general: bool) -> None:
        x, reads, reshaped = source.value, self.reads, f"{_RESHAPED} {self.attempt.why_exact}".strip()
        if is_general and type(x) is np.ndarray:
            reads.miss_if(source, _OTHER_GENERAL, np.ndarray, x.ndim, x.dtype, why=_RETYPED)
        elif is_general:
            is_other = "type({0}) is not {1} or ({0}._leaf_type or {2}({0}))[2:] != {3}"
            reads.miss_if(source, is_other, type(x), _type_of, _type_of(x)[2:], why=_RETYPED)
        elif type(x) is np.ndarray:
            header = Header(x.shape, x.strides, x.dtype)
            line = reads.miss_if(source, _OTHER_NUMPY, np.ndarray, *header, x.flags.aligned, why=reshaped)
            if source.role is Role.STATE and x.flags.aligned:
                self.headers[len(self.sources)] = header, line
        else:
            is_other = "type({0}) is not {1} or ({0}._leaf_type or {2}({0})) != {3}"
            reads.miss_if(source, is_other, type(x), _type_of, _type_of(x), why=reshaped)
        if source.is_donated:
            self._guard_writeable(source)

    def _guard_writeable(self, source: Source) -> bool:
        is_read_only = arguments.is_read_only(source.value)
        why = "is sometimes read-only."
        self.reads.miss_if(source, "{1}({0}) is not {2}", arguments.is_read_only, is_read_only, why=why)
        return not is_read_only

    def _lone_group(self, source: Source, position: int) -> Group:
        x, device, is_written_copy = source.value, self.attempt.device, position in self.attempt.written_copies
        if device == "cpu" or source.role is Role.ARGUMENT or type(x) is not np.ndarray or is_written_copy:
            return untraced(arguments.lone_group, x, position, device_of(x) != device, is_written_copy)
        if resident.is_too_large(x):
            _warn_of_uploads(source.label, user_line())
        copy = functools.partial(resident.copy_on, device, self.array_class)
        return dataclasses.replace(arguments.copied_group(x, position, arguments.packed), copy=copy, is_resident=True)

    def _add_input(self, group: Group, source: Source) -> Cell:
        trace, x, number = self.trace, source.value, len(self.groups)
        is_ours, device = isinstance(x, ArrayBase), trace.device if group.is_resident else device_of(x)
        is_pinned = is_ours and x.is_pinned
        aligned = group.is_resident or (device != "cpu" and x._span.address % 16 == 0)
        line, trace.graph.line = trace.graph.line, None
        node = given = trace.input(Type(group.shape, group.dtype), device, source.label, aligned)
        stays = is_ours and source.role is Role.ARGUMENT and not (is_pinned or self.attempt.is_device_given)
        if device != trace.device and not stays:
            node = trace.graph.add(ops.Transfer(trace.device), node)
        trace.graph.line = line
        self.groups.append(group)
        self.cells.append(cell := Cell(trace, node, is_argument=True, is_pinned=is_pinned))
        self._initial.append(node)
        self._numbers |= {given: number, cell: number}
        if source.role is not Role.ARGUMENT and group.dtype.kind in "biu" and self._is_table(source):
            self._tables.add(number)
        return cell

    def _is_table(self, source: Source) -> bool:
        x = source.value
        is_small = x.size <= SMALL_TABLE and type(x) is np.ndarray
        if self.attempt.known is Known.INTEGERS or (is_small and self._has_not_changed(source, contents(x))):
            return True
        self.could_know.add(Known.INTEGERS)
        return False

    def _members(self, number: int) -> list[Source]:
        return [self.sources[p] for p in self.groups[number].positions if p < len(self.sources)]

    def can_tell(self, node: Node, at_any_cost: bool) -> bool:
        if (number := self._numbers.get(node)) is None or not (at_any_cost or number in self._tables):
            return False
        first, *others = self.groups[number].positions
        return not others and (first in self.made or self.sources[first].role is not Role.ARGUMENT)

    def contents(self, node: Node) -> NDArray:
        group = self.groups[self._numbers[node]]
        source, memory = self.sources[group.first.position], np.zeros(group.shape, group.dtype)
        made = self.made.get(group.first.position)
        guard_contents(self.reads, source) if made is None else answer(contents, made)
        group.first.layout.of(memory)[...] = untraced(np.asarray, source.value)
        return memory

    def is_writeable(self, cell: Cell) -> bool:
        answers = set(map(self._guard_writeable, self._members(self._numbers[cell]) if cell in self._numbers else ()))
        if len(answers) > 1:
            raise UnsupportedError("this array shares memory with a written one, and only one is read-only. Copy it.")
        return all(answers)

    def record_writes(self) -> None:
        graph = self.trace.graph
        for number, (group, cell) in enumerate(zip(self.groups, self.cells)):
            if cell.node is not self._initial[number]:
                group.is_written, final, target = True, cell.node, graph.inputs[number]
                if final.device != target.device:
                    graph.line = final.line
                    downloaded = graph.add(ops.Transfer("cpu"), final)
                    final = graph.add(ops.Update(contiguous(target.shape)), target, downloaded)
                graph.writes[number] = final

    @property
    def array_positions(self) -> list[int]:
        return [position for position, x in enumerate(self.stand_ins) if type(x) is Tracer]

    @property
    def watched(self) -> set[int]:
        """Whose overlaps the program depends on. Sharing can make a write idle, as in `a[:] = b` where a is b."""
        written = {position for group in self.groups if group.is_written for position in group.positions}
        return written | {position for found in self.attempt.overlaps for position, _ in found}

    def corrected(self) -> Attempt | None:
        """What should have been assumed, if that differs. Overlaps matter only once it is known what is written."""
        attempt, leaves = self.attempt, [source.value for source in self.sources]
        if relations := self.general.corrected():
            return attempt._replace(relations=relations)
        found = arguments.overlaps(leaves, self.array_positions, self.watched)
        copies = [group for group in self.groups if group.is_written and group.copy]
        written = attempt.written_copies | {group.first.position for group in copies}
        if (found, written) == (attempt.overlaps, attempt.written_copies):
            return None
        shared = untraced(arguments.shared_groups, leaves, found, attempt.device != "cpu")
        return attempt._replace(overlaps=found, shared=shared, written_copies=written)

    def write_prologue(self) -> replay.Replay:
        script, made = self.reads.script, {position: prologue_number(x) for position, x in self.made.items()}
        replayed = replay.write(script, self.trace.prologue, {n: self.sources[p] for n, p in self.scalars.items()})
        self.general.write_given(replayed.values)
        for position, number in made.items():
            script.line(f"{self.sources[position].name} = {replayed.values[number]}")
        return replayed

    def guard_overlaps(self) -> None:
        if watched := self.watched:
            names = ", ".join(source.name for source in self.sources)
            condition = f"{{1}}([{names}], {{2}}, {{3}}) != {{4}}"
            constants = arguments.overlaps, self.array_positions, watched, self.attempt.overlaps
            self.reads.miss_if(
                self.sources[min(watched)], condition, *constants, why="keeps changing what it overlaps."
            )

    def close(self) -> None:
        self.general.close()
        for table in (self.sources, self.stand_ins, self._originals):
            table.clear()


@functools.cache
def _warn_of_uploads(label: str, line: Line | None) -> None:
    message = (
        f"{label} is a writeable host array of over 1 MB, so each call uploads it to the GPU. "
        "Move it there with fusee.device_put, or make it read-only."
    )
    warnings.warn_explicit(message, UserWarning, *(line or Line("<unknown>", 0)))
