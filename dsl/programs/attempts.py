"""What a trace assumes before it begins. If that proves wrong, the function is traced again."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusee.frontend.lists import Lessons
from fusee.programs.arguments import Group, Overlaps
from fusee.programs.general import Place, Relation
from fusee.programs.rooms import Room


class Known(enum.IntEnum):
    """How much of the state Python computes with while it traces. Each call then compares that much."""

    LITTLE = enum.auto()  # ints and small tables of them, until they are seen to change
    INTEGERS = enum.auto()  # also all arrays of ints and bools, which may be masks or sizes
    ALL = enum.auto()  # the function gets the real numbers, and copies of the arrays


class Attempt(NamedTuple):
    device: str
    is_device_given: bool
    can_move: bool  # to the GPU of the first array that is on one
    known: Known = Known.LITTLE
    overlaps: Overlaps = ()
    shared: Sequence[Group] = ()  # of the arrays that overlap
    written_copies: frozenset[int] = frozenset()  # the positions of written arrays that the program sees a copy of
    why_exact: str = ""  # otherwise the sizes that have changed are symbols
    relations: Mapping[Place, Relation] = {}
    lists: Lessons | None = {}  # None once tracing them has failed


class Moved(BaseException):
    """The function has read an array on this GPU, so the call runs there."""


class History:
    """The first value that a function's traces saw in each place, as a hash."""

    def __init__(self, expects_changes: bool = False) -> None:
        self._expects_changes = expects_changes
        self.rooms: dict[object, Room] = {}
        self._first: dict[object, int | None] = {}

    def is_steady_size(self, place: object, size: object) -> bool:
        return self.is_steady(place, size) and not self._expects_changes

    def is_steady(self, place: object, value: object) -> bool:
        if self._first.setdefault(place, hash(value)) != hash(value):
            self._first[place] = None
        return self._first[place] is not None
