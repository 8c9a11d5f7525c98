"""What the hooks know during one trace: the blocks that are being compiled, and which objects are older than those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fusee.frontend.conversion import hook
from fusee.frontend.slots import Slot, Variable
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import Line
from fusee.tracing import context

Made = TypeVar("Made")


@dataclass(eq=False)
class Block:
    """An arm of a branch or a trip of a loop, as it is traced. That happens for any data, and maybe several times."""

    began: int  # how many objects had been made
    can_unroll: bool
    before: dict[Slot, Any] = field(default_factory=dict)  # what it has rebound
    is_short: bool = False  # unrolling it would be quick
    is_explicit: bool = False  # it is a function that was given to `cond`, `fori_loop` or their kin


class Reader:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.loops = 0  # of Python's that are running, compiled or not
        self.is_in_message = False
        self.last_raised: Any = None  # by a `raise` of the user's
        self.refusal: BaseException | None = None  # on its way out of a `with`
        self.decisions: dict[Line, str] = {}  # for each loop
        self.lessons: dict[object, Any] = {}  # by the site of a loop
        self.generators: dict[Callable[[], Any], None] = {}  # each gives one that the program draws from
        self.lists: Any = None  # see `lists.py`
        self.shown: list[Any] = []  # the traced values that strings refer to
        self.uncertain: dict[int, tuple[Any, str]] = {}  # by identity: objects that may be copies of each other
        self._made: dict[int, tuple[int, list[Block], Any]] = {}

    def note_made(self, thing: Any) -> None:
        self._made.setdefault(id(thing), (len(self._made), self.blocks[-1:], thing))

    def note_mirror(self, thing: Any) -> None:
        """It stands for something that is older than every block."""
        self._made.setdefault(id(thing), (-1, [], thing))

    @property
    def made_so_far(self) -> int:
        return len(self._made)

    def is_shared(self, slot: Slot) -> bool:
        """Whether it may be read after the function that is running has returned."""
        return type(slot) is not Variable or self.age_of(slot.owner) is not None

    def age_of(self, thing: Any) -> int | None:
        """How many objects had been made before it. None if nothing is known of it."""
        return self._made.get(id(thing), (None,))[0]

    def is_current(self, thing: Any) -> bool:
        """Whether it wasn't made in a block that has ended."""
        return all(block in self.blocks for block in self._made[id(thing)][1])

    def blocks_since(self, thing: Any) -> list[Block]:
        age = self.age_of(thing)
        return [block for block in self.blocks if age is None or age < block.began]

    @property
    def can_unroll(self) -> bool:
        return any(block.can_unroll for block in self.blocks)

    @contextlib.contextmanager
    def block(self, slots: Sequence[Slot], can_unroll: bool = False, is_short: bool = False) -> Iterator[Block]:
        """Whatever is rebound inside it is put back."""
        self.blocks.append(block := Block(len(self._made), can_unroll, {slot: slot.get() for slot in slots}, is_short))
        try:
            yield block
        finally:
            self.blocks.pop()
            for slot, value in block.before.items():
                slot.set(value)

    @contextlib.contextmanager
    def explicit_block(self) -> Iterator[None]:
        with self.block([]) as block:
            block.is_explicit = True
            yield
            for slot in (slot for slot, value in block.before.items() if slot.get() is not value):
                raise UnsupportedError(
                    f"a function given to cond, scan or a loop rebinds {slot.label}, which is from outside it. "
                    "Return the new value, or write the loop or the branch in plain Python."
                )

    def before_rebinding(self, slot: Slot) -> None:
        owner = slot.owner
        if self.age_of(owner) is None:
            self.before_changing(owner, f"rebinds {slot.label}, which outlives the call")
        for block in self.blocks_since(owner):
            block.before.setdefault(slot, slot.get())

    def before_changing(self, thing: Any, change: str) -> None:
        """For a change that can't be put back, or be made by the compiled program."""
        if blocks := self.blocks_since(thing):
            if not any(block.is_explicit for block in blocks) and not all(block.is_short for block in blocks):
                self.trace_if_list(thing)
            raise side_effect(change)

    def trace_if_list(self, thing: Any) -> None:
        if self.lists and (lesson := self.lists.lesson_for(thing)):
            raise lesson


def side_effect(change: str) -> UnsupportedError:
    return UnsupportedError(
        f"this line {change}, in a loop or a branch that is compiled. "
        "Keep what changes in an array or a local variable, or do it outside."
    )


def reader() -> Reader | None:
    trace = context.active_trace()
    return (trace.shared.get(Reader) or trace.shared.setdefault(Reader, Reader())) if trace else None


def current_reader() -> Reader:
    found = reader()
    assert found
    return found


@hook
def made(thing: Made) -> Made:
    if found := reader():
        found.note_made(thing)
        if type(thing) is list and found.lists:
            return found.lists.made(thing)
    return thing
