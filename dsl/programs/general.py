"""Gives a symbol to each size that has differed between calls, and says where a call finds it."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusee.frontend.state.reads import Miss, Reads, Source
from fusee.frontend.state.script import Script
from fusee.ir import sizes
from fusee.ir.layout import Shape
from fusee.ir.sizes import Facts, Size
from fusee.ir.sizes.resolving import Values, evaluator
from fusee.ir.source import Line
from fusee.programs.rooms import FIRST_ROOM, Room
from fusee.tracing.context import Trace
from fusee.tracing.scalars import Scalar, prologue_number, replayed
from fusee.values.array_base import ArrayBase

Place: TypeAlias = tuple[str, int]  # what a symbol is, in words, and how many others have been called that
_TOO_SMALL = Miss("an axis keeps changing to and from a length of 0 or 1.")


class Relation(NamedTuple):
    """An earlier attempt found that a symbol must equal this size of its own."""

    value: int
    places: Mapping[int, Place]  # of that attempt's symbols
    line: Line | None


class GeneralSizes:
    def __init__(
        self,
        trace: Trace,
        reads: Reads,
        is_steady: Callable[[object, object], bool],
        known: Mapping[Place, Relation],
        why_exact: str,
    ) -> None:
        self.trace, self.reads, self.facts = trace, reads, Facts()
        self.given: list[tuple[str | int, Any]] = []  # a formula or the number of a prologue's value, and its sizes
        self.places: dict[int, Place] = {}  # of the symbols that are read
        self.relations, self._why_exact = dict(known), why_exact
        self._is_steady, self._counts = is_steady, collections.Counter[str]()
        self.rooms: dict[Room, int] = {}
        self._shareable: list[int] = []
        self._sizes: dict[Place, int] = {}
        self._numbers: dict[int, str | int] = {}  # where the prologue finds each symbol
        self.add_number: Callable[[Source], Scalar]

    def _place(self, title: str) -> Place:
        self._counts[title] += 1
        return title, self._counts[title]

    def _read(
        self, place: Place, value: int, least: int, source: str | int, may_share: bool = True
    ) -> tuple[Size, int]:
        """Its own symbol, and what the trace is to use for it."""
        own = self.facts.read(value, least)
        number = len(self.facts.symbols) - 1
        self.places[number], self._numbers[number] = place, source
        equal = next((x for x in self._shareable if sizes.example(x) == value > 1 and may_share), own)
        self._sizes[place] = own
        used = self._related(place, equal)
        self._sizes[place] = used
        self._shareable += [used] if may_share else []
        self.facts.is_natural(own - used)
        self.facts.is_natural(used - own)
        return own, used

    def _related(self, place: Place, otherwise: int) -> int:
        if not (relation := self.relations.get(place)) or type(relation.value) is not Size:
            return relation.value if relation else otherwise
        read = {number: self._sizes[each] for number, each in relation.places.items() if each in self._sizes}
        try:
            found: int = Values(relation.value.facts, read, _on_sizes)(relation.value)
        except KeyError:
            return otherwise
        return found

    def of_array(self, source: Source, may_change: bool) -> tuple[Shape, Shape] | None:
        """Its shape, and its strides in bytes. None if they are the same as in every earlier call."""
        x, (title, count) = source.value, self._place(source.label)
        steady = [self._is_steady((title, count, x.ndim, axis), extent) for axis, extent in enumerate(x.shape)]
        if not (may_change and x.size) or all(same or extent == 1 for same, extent in zip(steady, x.shape)):
            self._strides(source, count, x.shape, may_change=False)
            return None
        own, used = list(x.shape), list(x.shape)
        for axis in (axis for axis, same in enumerate(steady) if not same and x.shape[axis] > 1):
            formula = f"{_header(source)}.shape[{axis}]"
            own[axis], used[axis] = self._read((f"{title}.shape[{axis}]", count), x.shape[axis], 2, formula)
        self.given.append((f"{_header(source)}.shape", tuple(own)))
        return tuple(used), self._strides(source, count, tuple(used), may_change=True)

    def _strides(self, source: Source, count: int, shape: Shape, may_change: bool) -> Shape:
        """Each is the span of the axes within it, or else a multiple of that or of an element."""
        x = source.value
        own, used, span = list(x.strides), list(x.strides), x.itemsize
        for axis in sorted(range(x.ndim), key=lambda axis: (abs(x.strides[axis]), x.shape[axis] > 1)):
            stride, place = x.strides[axis], (f"{source.label}.strides[{axis}]", count)
            is_steady = self._is_steady((*place, x.ndim), stride)
            if abs(stride) == sizes.example(span):
                own[axis] = used[axis] = span if stride > 0 else -span
            elif may_change and not is_steady and stride:
                formula = f"abs({_header(source)}.strides[{axis}]) // {x.itemsize}"
                symbol, size = self._read(place, abs(stride) // x.itemsize, 1, formula)
                self.given.append((formula, symbol))
                own[axis] = used[axis] = size * (x.itemsize if stride > 0 else -x.itemsize)
            if stride and x.shape[axis] > 1:
                span = abs(used[axis]) * shape[axis]
        if may_change:
            self.given.append((f"{_header(source)}.strides", tuple(own)))
        return tuple(used)

    def of_number(self, number: int, title: str) -> int:
        """For one of the prologue's values."""
        value: Any = Scalar(self.trace, number)
        is_negative = bool(value < 0)
        magnitude = prologue_number(-value if is_negative else value)
        own, used = self._read(self._place(title), int(self.trace.prologue.values[magnitude]), 0, magnitude)
        self.given.append((magnitude, own))
        return -used if is_negative else used

    def of_room(self, room: Room, line: Line | None) -> int:
        if room not in self.rooms:
            name = self.reads.script.define(f"{self.reads.script.constant(room)}.size")
            place = self._place(f"the room for a length at {line}")
            own, self.rooms[room] = self._read(place, room.size, FIRST_ROOM, name, may_share=False)
            self.given.append((name, own))
        return self.rooms[room]

    def scalar_of(self, size: int) -> Any:
        prologue = self.trace.prologue
        read = {number: self._scalar(number) for number in self.facts.symbols_behind([size]) if number in self.places}
        scalar = Values(self.facts, read, replayed)(size)
        prologue.sizes[scalar._number] = size
        return scalar

    def _scalar(self, symbol: int) -> Any:
        source = self._numbers[symbol]
        if isinstance(source, str):
            name, (title, _) = self.reads.script.define(source), self.places[symbol]
            self.reads.script.line(f"if {name} < 1: return {self.reads.script.constant(_TOO_SMALL)}")
            scalar = self.add_number(self.reads.fixed(self.facts.symbols[symbol].example, title)._replace(name=name))
            self._numbers[symbol] = source = scalar._number
            self.trace.prologue.changing.add(source)
        return (
            replayed(int, Scalar(self.trace, source))
            if type(self.trace.prologue.values[source]) is not int
            else Scalar(self.trace, source)
        )

    def write_given(self, names: Sequence[str]) -> None:
        """`names` are those of the prologue's values."""
        self.given = [(names[source] if isinstance(source, int) else source, each) for source, each in self.given]

    def close(self) -> None:
        del self.trace, self.add_number

    def write_guard(self, script: Script, wanted: Sequence[Any] = (), finish: Callable[..., Any] = tuple) -> str:
        """Gives the name of what `finish` makes of the values of those `wanted`."""
        formulas, given = zip(*self.given)
        name = script.define(script.call(evaluator(self.facts, given, wanted, finish), *formulas))
        why = " ".join(self.forced()) or "its sizes keep reaching ranges that need other code."
        script.line(f"if {name} is None: return {script.constant(Miss(why))}")
        return name

    def corrected(self) -> dict[Place, Relation] | None:
        """If the trace has assumed that sizes of different forms are equal, how the next can give them one form."""
        found = dict(self.relations)
        for zero, line in self.facts.equations:
            for number in sorted(self.places, reverse=True):
                if self.places[number] not in found and (value := self._solved(zero, number)) is not None:
                    found[self.places[number]] = Relation(value, self.places, line)
                    break
        return found if len(found) > len(self.relations) else None

    def _solved(self, zero: Size, number: int) -> int | None:
        symbol, own = self.facts.symbol(number), [term for term in zero.terms if number in term[0]]
        if [monomial for monomial, _ in own] == [(number,)]:
            rest, scale = own[0][1] * symbol - zero, own[0][1]
            later = [n for n in self.facts.symbols_behind([rest]) if n in self.places and n > number]
            if not later and sizes.always_divides(abs(scale), rest):
                return rest // scale
        is_fixed = len(zero.terms) <= 2 and not zero.terms[-1][0] and len(zero.terms[0][0]) > 1
        return symbol.example if own and is_fixed else None

    @property
    def is_of_arrays(self) -> bool:
        """Whether any symbol is for more than a room."""
        return len(self.places) > len(self.rooms)

    def notes(self) -> list[str]:
        """For `explain`."""
        names = self.facts.names
        notes = [f"{names[number]} is {title}." for number, (title, _) in self.places.items()]
        return [*notes, *self.forced(), *filter(None, [self._why_exact])]

    def forced(self) -> list[str]:
        exact = [(place, each.line) for place, each in self.relations.items() if type(each.value) is int]
        for zero, line in self.facts.equations:
            symbols = self.facts.symbols_behind([zero])
            behind = [self.places[n] for n in symbols if n in self.places]
            is_range = any(self.facts.symbols[n].function is sizes.power_of_two for n in symbols)
            exact += [(behind[0], line)] if len(behind) == 1 and not is_range else []
        return [
            f"Each value of {title} has its own program, because of {f'the line at {line}' if line else 'a kernel'}."
            for (title, _), line in dict(reversed(exact)).items()
        ]


def _header(source: Source) -> str:
    """Our own array works out its strides when it is asked, but its type, which the call has tested, keeps them."""
    return f"{source.name}._leaf_type" if isinstance(source.value, ArrayBase) else source.name


def _on_sizes(function: Callable[..., int], *operands: int) -> int:
    return {operator.floordiv: operator.floordiv, min: sizes.smallest, max: sizes.largest}[function](*operands)
