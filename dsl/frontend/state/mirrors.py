"""Gives the function, for each value from outside, the stand-in or the mirror that it works on."""

from __future__ import annotations

import collections
import functools
import io
import queue
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, Protocol

from fusee.frontend import unread
from fusee.frontend.conversion import is_rewritten
from fusee.frontend.reader import current_reader
from fusee.frontend.state import objects
from fusee.frontend.state.classes import Classes, can_redirect
from fusee.frontend.state.data import Snapshot, is_data
from fusee.frontend.state.modules import Globals, Module, Names, is_mirrored
from fusee.frontend.state.parts import CellContents, Change, Elements, Part, is_plain, is_table
from fusee.frontend.state.reads import Reads, Role, Source, untraced
from fusee.frontend.untracing import is_stand_in
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import is_library, package
from fusee.tracing import context
from fusee.values import trees
from fusee.values.containers import attributes, kind_of
from fusee.values.structures import Leaf, Registered

Maker = Callable[["Mirrors", Source], Any]
_MAKERS: dict[type | str, Maker] = {}


def mirrors_of(*kinds: type | str) -> Callable[[Maker], Maker]:
    """Registers how to import the objects of those classes, or of the classes of those packages."""

    def register(make: Maker) -> Maker:
        _MAKERS.update(dict.fromkeys(kinds, make))
        return make

    return register


class Leaves(Protocol):
    def stand_in(self, source: Source) -> Any:
        """For an array or a number. None if the function must compute with a copy."""

    def source_of(self, stand_in: Any) -> Source | None: ...

    def is_steady(self, source: Source) -> bool:
        """Whether the program may be specialised on it, since it hasn't been seen to change."""


@dataclass(eq=False)
class Mirror:
    source: Source
    copy: Any
    parts: tuple[Part, ...]
    is_open: bool


class Mirrors:
    def __init__(self, reads: Reads, leaves: Leaves) -> None:
        self.reads, self.leaves = reads, leaves
        self.classes = Classes(self)
        self.own_packages: set[str] = set()  # installed ones that count as the user's
        self.opaque: list[Source] = []  # what the function gets as it is
        self._by_real: dict[int, Mirror] = {}
        self._by_copy: dict[int, Mirror] = {}
        self._depth = 0  # in tuples

    def is_users(self, thing: Any) -> bool:
        """For a function, a class or a module."""
        name = _module_of(thing)
        return package(name) not in ("fusee", "numpy") and (not is_library(name) or package(name) in self.own_packages)

    def adopt_package(self, thing: Any) -> None:
        """What fusee is given to trace counts as the user's, even if it is installed."""
        if (name := package(_module_of(thing))) not in sys.stdlib_module_names:
            self.own_packages.add(name)

    def of(self, copy: Any) -> Mirror | None:
        return self._by_copy.get(id(copy))

    def source_of(self, copy: Any) -> Source | None:
        return mirror.source if (mirror := self.of(copy)) else None

    def known(self, value: Any) -> Any:
        """For what fusee or a library holds, and so wasn't imported on the way."""
        if mirror := self._by_real.get(id(value)):
            return mirror.copy
        is_code = type(value) is ModuleType or (type(value) is FunctionType and not is_mirrored(value))
        return self.imported(self.reads.fixed(value, value.__name__)) if is_code and self.is_users(value) else value

    def add(self, source: Source, copy: Any, *parts: Part, is_open: bool = False) -> Any:
        self._by_real[id(source.value)] = self._by_copy[id(copy)] = Mirror(source, copy, parts, is_open)
        current_reader().note_mirror(copy)
        return copy

    def imported(self, source: Source, opens: bool = False) -> Any:
        value = self._import(source)
        return self.opened(value) if opens else value

    def _import(self, source: Source) -> Any:
        value, kind = source.value, type(source.value)
        if is_stand_in(value):
            return value  # which refuses any use if it is another trace's
        if mirror := self._met_before(source):
            return mirror.copy
        if (node := untraced(kind_of, value)) is Leaf:
            stand_in = self.leaves.stand_in(source)
            return self._snapshot(source) if stand_in is None else stand_in
        if is_plain(value) and (kind is not tuple or self.leaves.is_steady(source) or is_table(source.role, value)):
            self.reads.guard_value(source)
            return value
        if make := _MAKERS.get(kind) or _MAKERS.get(package(kind.__module__)):
            return make(self, source)
        if issubclass(kind, (type, ModuleType)):
            return self._class(source) if issubclass(kind, type) else self._module(source)
        return self._registered(source) if node is Registered else self.instance(source)

    def _met_before(self, source: Source) -> Mirror | None:
        if mirror := self._by_real.get(id(source.value)):
            self.reads.are_identical(source, mirror.source)
        return mirror

    def instance(self, source: Source) -> Any:
        value, kind = source.value, type(source.value)
        is_tuple = issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_fields"))
        can_mirror = not is_tuple and untraced(objects.can_mirror, value, self.is_users)
        if can_mirror and source.role is Role.ARGUMENT:
            self.adopt_package(kind)
        self._add_class(kind)
        if is_tuple:
            return self._tuple(source)
        if can_mirror:
            self.reads.guard_type(source)
            copy, parts = objects.blank(self, source)
            self.add(source, copy, *parts)
            return self.opened(copy) if attributes(copy) is copy else copy  # its items are its attributes
        if is_data(value):
            return self._snapshot(source)
        self.reads.guard_value(source)
        if _is_stream(value):
            return self.add(source, _SealedStream(source.title, value))
        self.opaque.append(source)
        return value

    def _tuple(self, source: Source) -> Any:
        value, reads = source.value, self.reads
        trees.check_depth(self._depth)
        if not source.is_fixed:
            reads.miss_if(source, "type({0}) is not {1} or len({0}) != {2}", type(value), len(value))
        items = [reads.item(source, n, can_change=False) for n in range(len(value))]
        for number, name in enumerate(getattr(value, "_fields", ())):
            items[number] = items[number]._replace(label=f"{source.label}.{name}")
        self._depth += 1
        try:
            return tuple.__new__(type(value), map(self.imported, items))
        finally:
            self._depth -= 1

    def _snapshot(self, source: Source) -> Any:
        self.reads.guard_type(source)
        return self.add(source, (part := Snapshot(self, source)).copy, part, is_open=True)

    def _registered(self, source: Source) -> Any:
        """It is rebuilt by its own function, so nothing tells how to write its attributes back."""
        reads = self.reads
        reads.guard_type(source)
        opened = reads.call(functools.partial(trees.opened, Registered), source)
        reads.miss_if(opened, "{0}[0] != {1}", opened.value[0])
        self._add_class(type(source.value))
        children = reads.item(opened, 1)._replace(label=source.label)
        copy = opened.value[0].spec.unflatten(self.imported(children, opens=True))
        return self.add(source, copy, objects.Unchanging(self, source, copy), is_open=True)

    def _class(self, source: Source) -> type:
        self.reads.guard_identity(source)
        self._add_class(source.value)
        return source.value

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base not in self.classes.sources and self.is_users(base) and can_redirect(base):
                self.classes.add(base)
                current_reader().note_mirror(base)

    def _module(self, source: Source) -> Any:
        self.reads.guard_identity(source)
        if type(source.value) is not ModuleType or not self.is_users(source.value):
            return source.value
        return self.add(source, Module(self.globals(vars(source.value))), is_open=True)

    def globals(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self._by_real or type(self._by_real[id(real)].copy) is not Globals:
            source, copy = self.reads.fixed(real, "a global"), Globals(real)
            self.add(source, copy, Names(self, source, copy, self.for_unread))
        return self._by_real[id(real)].copy

    def cell(self, source: Source) -> CellContents:
        if not (mirror := self._met_before(source)):
            self.add(source, copy := CellType(), CellContents(self, source, copy))
            mirror = self._by_real[id(source.value)]
        return mirror.parts[0]  # type: ignore[return-value]

    def opened(self, value: Any) -> Any:
        """Reads all that it holds, for code that may look anywhere in it."""
        pending = [value]
        while pending:
            kind = type(thing := pending.pop())
            if (mirror := self.of(thing)) and not mirror.is_open:
                mirror.is_open = True
                for part in mirror.parts:
                    part.fill()
                    pending += part.contents()
            if issubclass(kind, tuple):
                pending += thing
            elif kind is MethodType or kind is super or hasattr(kind, "__func__") and hasattr(kind, "__self__"):
                pending.append(thing.__self__)
            elif kind is functools.partial:
                pending += [thing.func, *thing.args]
        return value

    def for_unread(self, value: Any) -> Any:
        return unread.view(self.opened(value))

    def given_mirrors(self, function: Any) -> Any:
        """For Python itself to call with a mirror that may not be open."""
        if type(function) is FunctionType and is_rewritten(function.__code__):
            return function
        return lambda *args: function(*self.opened(args))

    def method(self, owner: Any, name: str) -> Any:
        """One that is built in. Appending to a list reads nothing."""
        part = mirror.parts[0] if (mirror := self.of(owner)) and mirror.parts else None
        if name != "append" or type(part) is not Elements or type(owner) not in (list, collections.deque):
            return getattr(self.opened(owner), name)

        def append(value: Any) -> None:
            current_reader().before_changing(owner, f"calls {type(owner).__name__}.append")
            part.append(value)

        return append

    def changes(self) -> list[Change]:
        """What the function has done to the mirrors. All that those changes store has been read."""
        by_mirror = {each: [x for part in each.parts for x in part.changes()] for each in list(self._by_copy.values())}
        self._guard_distinct(any(found for mirror, found in by_mirror.items() if type(mirror.copy) is CellType))
        return [*(change for found in by_mirror.values() for change in found), *self.classes.changes()]

    def _guard_distinct(self, cells_too: bool) -> None:
        """Two mirrors stand for two objects."""
        alike: dict[object, list[Source]] = {}
        for mirror in self._by_copy.values():
            if mirror.parts and (cells_too or type(mirror.copy) is not CellType):
                kind = mirror.copy.__code__ if type(mirror.copy) is FunctionType else type(mirror.copy)
                alike.setdefault(kind, []).append(mirror.source)
        for sources in alike.values():
            self.reads.guard_distinct(sources)

    def close(self) -> None:
        self.classes.close()
        for mirror in self._by_copy.values():
            if type(mirror.copy) is Globals:
                mirror.copy.close()
            elif mirror.parts:
                objects.disarm(mirror.copy)
            for part in mirror.parts:  # they are in cycles, which would keep the caller's data for a while
                vars(part).clear()
        for table in (self._by_real, self._by_copy, self.opaque):
            table.clear()


def _module_of(thing: Any) -> Any:
    if type(thing) is FunctionType:
        return thing.__globals__.get("__name__")
    return thing.__name__ if type(thing) is ModuleType else thing.__module__ if isinstance(thing, type) else "fusee"


def _is_stream(value: Any) -> bool:
    """Whether reading it uses it up."""
    if isinstance(value, io.IOBase):
        return type(value).__module__ == "_io" and not value.closed and value.readable()
    return issubclass(type(value), (Iterator, queue.Queue, queue.SimpleQueue))


_WRITING = ("write", "writelines", "flush")


class _SealedStream:
    """It can only be written to."""

    def __init__(self, title: str, stream: Any) -> None:
        self._title = title
        vars(self).update({name: getattr(stream, name) for name in _WRITING if hasattr(stream, name)})

    def __iter__(self) -> _SealedStream:
        return self

    def __next__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self._title} is a file, a queue or an iterator from outside the function, which a compiled program "
            "can't advance. Take its items first, and pass those."
        )

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self.__next__


def active() -> Mirrors | None:
    trace = context.active_trace()
    return trace.shared.get(Mirrors) if trace else None


def current_mirrors() -> Mirrors:
    mirrors = active()
    assert mirrors
    return mirrors
