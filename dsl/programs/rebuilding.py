"""The Python that ends each call. It makes anew what the function returned or stored, around the program's outputs."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fusee import modes
from fusee.frontend import unread
from fusee.frontend.conversion import HOOKS
from fusee.frontend.joins import conflict
from fusee.frontend.kinds import actual_case
from fusee.frontend.lists import TracedList
from fusee.frontend.messages import Template, has_tokens
from fusee.frontend.reader import current_reader
from fusee.frontend.slots import Maybe
from fusee.frontend.state import objects
from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.modules import is_mirrored, real_globals
from fusee.frontend.state.parts import Change, cell_items
from fusee.frontend.state.reads import untraced
from fusee.frontend.state.script import tuple_of
from fusee.frontend.syntax.nodes import RESULT
from fusee.frontend.untracing import is_stand_in, known
from fusee.functions.ragged import Ragged
from fusee.ir.errors import UnsupportedError
from fusee.programs.inputs import is_traceable
from fusee.tracing import dispatch
from fusee.tracing.tracer import cases_of, cell_of, has_several_dtypes, origin_line
from fusee.values import trees
from fusee.values.array_base import ArrayBase
from fusee.values.containers import kind_of, put_attribute
from fusee.values.structures import (
    DequeOf,
    DictOf,
    Leaf,
    ListOf,
    Mutable,
    ObjectOf,
    Registered,
    SliceOf,
    Static,
    TupleOf,
    steps,
)

_LITERALS: dict[type, str] = {list: "[]", dict: "{}"}
SEARCHED_DEPTH, MOST_SEARCHED = 4, 10_000  # of a library's object, for stand-ins


class Rebuilder:
    """Its lines call the program's outputs `out0`, `out1`, and so on."""

    def __init__(self, mirrors: Mirrors) -> None:
        self.mirrors, self.script = mirrors, mirrors.reads.script
        self.lines: list[str] = []
        self.leaves: list[Any] = []
        self.labels: list[str] = []  # of each leaf
        self._names = {id(source.value): (source.name, source.value) for source in mirrors.opaque}
        self._objects: list[Any] = []
        self._depth = 0

    def finish(self, result: Any, changes: Iterable[Change]) -> None:
        name = self.name_of(result, "result")
        for label, make, operands in changes:
            self.lines.append(self.script.call(make, *(self.name_of(operand, label) for operand in operands)))
        self.lines.append(f"return {name}")
        for source in self.mirrors.opaque:
            if self._holds_stand_in(source.value):
                raise UnsupportedError(
                    f"the function leaves a traced value in {source.title}, which a compiled program can't do. "
                    "Return the value, or keep it in a list, a dict or an object of your own."
                )
        for each in self._objects:
            objects.disarm(each)

    def name_of(self, value: Any, label: str) -> str:
        value = unread.real_of(value)
        if source := self.mirrors.source_of(value):
            return source.name
        if type(value) is Ragged:
            return (
                self._names[id(value)][0] if id(value) in self._names else self._note(value, self._ragged(value, label))
            )
        if has_several_dtypes(value) and not modes.current.get().exports:
            return self._call(actual_case, label, tuple(map(tuple, cases_of(value))))
        if kind_of(value) is Leaf and (not issubclass(type(value), np.ndarray) or is_traceable(value)):
            self.leaves.append(value)
            self.labels.append(label)
            return self._note(value, f"out{len(self.leaves) - 1}")
        if id(value) in self._names and kind_of(value) is not TupleOf:
            return self._names[id(value)][0]
        trees.check_depth(self._depth)
        self._depth += 1
        name = self._other(value, label) if kind_of(value) in (Static, Leaf) else self._container(value, label)
        self._depth -= 1
        return self._note(value, name)

    def _ragged(self, x: Ragged, label: str) -> str:
        """A part of an array that the function has all of is a view of it."""
        if modes.current.get().exports:
            raise dispatch.data_dependent("the exported function")
        if not cell_of(x.whole).is_padded:
            return self._call(_part_of, label, x.whole, tuple(run and run[:3] for run in x.runs), False)
        return self._call(_part_of, label, x.trimmed(), tuple(run and (0, 1, run.length) for run in x.runs), True)

    def _note(self, value: Any, name: str) -> str:
        """What is met twice stays one object."""
        return self._names.setdefault(id(value), (name, value))[0]

    def _define(self, formula: str) -> str:
        self.lines.append(f"{(name := self.script.fresh())} = {formula}")
        return name

    def _call(self, function: Any, label: str, *operands: Any) -> str:
        return self._define(self.script.call(function, *(self.name_of(operand, label) for operand in operands)))

    def _container(self, value: Any, label: str) -> str:
        if type(value) is MethodType:
            return self._call(MethodType, label, value.__func__, value.__self__)
        if type(value) is Maybe:
            refusal = conflict(RESULT if label == "result" else label, "None", "a value")
            refusal.line = origin_line(value.is_there)
            raise refusal
        node, children = trees.opened(kind_of(value), value)
        children = list(children)
        names = map(self.name_of, children, [label + step for step in steps(node, len(children))])
        match node:
            case TupleOf() if node.cls is tuple:
                return self._define(tuple_of([*names]))
            case TupleOf():
                return self._define(f"tuple.__new__({self.script.constant(node.cls)}, {tuple_of(names)})")
            case SliceOf():
                return self._define(f"slice{tuple_of(names)}")
            case Registered():
                return self._define(self.script.call(node.spec.unflatten, tuple_of(names)))
        assert isinstance(node, Mutable)
        return self._filled(value, node, names, label)

    def _filled(self, value: Any, node: Mutable, children: Iterator[str], label: str) -> str:
        """It must exist before its children, which may refer to it."""
        script = self.script
        blank = node._replace(keys=(), default_factory=None) if isinstance(node, DictOf) else node
        name = self._note(value, self._define(_LITERALS.get(node.cls) or self._empty(blank)))
        match node:
            case ListOf() | DequeOf():
                self.lines.append(f"{name} += {tuple_of([*children])}")
            case DictOf():
                for key, child in zip(node.keys, children):
                    self.lines.append(f"{name}[{self._key(key, label)}] = {child}")
                if node.default_factory:
                    self.lines.append(f"{name}.default_factory = {self.name_of(node.default_factory, label)}")
            case ObjectOf():
                self._objects.append(value)
                for key, child in zip(node.keys, children):
                    self.lines.append(script.call(put_attribute, name, script.constant(key), child))
        return name

    def _empty(self, node: Mutable) -> str:
        return self.script.call(trees.empty, self.script.constant(node))

    def _key(self, key: Any, label: str) -> str:
        """Python has hashed it, so it knows any number in it."""
        if type(key) is tuple:
            return tuple_of(self._key(part, label) for part in key)
        return self.script.constant(known(key, True)) if kind_of(key) is Leaf else self.name_of(key, label)

    def _other(self, value: Any, label: str) -> str:
        kind = type(value)
        if kind is TracedList:
            return self._call(value.restorer(), label, *value.columns())
        if has_tokens(value):
            template = Template(value)
            return self._call(functools.partial(_text, template.filler()), label, *template.arrays)
        if kind in (set, frozenset):
            return self._define(self.script.call(kind, tuple_of(self._key(member, label) for member in value)))
        if kind is functools.partial:
            return self._call(_partial, label, value.func, value.args, value.keywords)
        if kind is FunctionType and is_mirrored(value):
            return self._function(value, label)
        return self._opaque(value, label)

    def _function(self, function: FunctionType, label: str) -> str:
        """Its cells are filled last, since it may be in one."""
        script, cells = self.script, function.__closure__ or ()
        own = [cell for cell in cells if id(cell) not in self._names and not self.mirrors.of(cell)]
        for cell in own:
            self._note(cell, self._define(script.call(CellType)))
        constants = map(script.constant, (function.__code__, real_globals(function), function.__name__, None))
        closure = tuple_of(self.name_of(cell, label) for cell in cells)
        name = self._note(function, self._define(script.call(FunctionType, *constants, closure)))
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__doc__"):
            self.lines.append(f"{name}.{attribute} = {self.name_of(getattr(function, attribute), label)}")
        for cell in own:
            for contents in cell_items(cell).values():
                held = script.constant(HOOKS) if contents is HOOKS else self.name_of(contents, label)
                self.lines.append(f"{self.name_of(cell, label)}.cell_contents = {held}")
        return name

    def _opaque(self, value: Any, label: str) -> str:
        """If it can change, each call gets a copy of its own."""
        is_made = current_reader().age_of(value) not in (None, -1)
        can_change = is_made or type(value).__hash__ is None or issubclass(type(value), Iterator)
        if self._holds_stand_in(value) or (can_change and not _can_copy(value)):
            raise UnsupportedError(
                f"{label} is a {type(value).__name__} that a compiled program can't make anew on each call. "
                "Use a list, a tuple, a dict or an object of your own."
            )
        constant = self.script.constant(value)
        return self._define(self.script.call(copy.deepcopy, constant)) if can_change else constant

    def _holds_stand_in(self, value: Any) -> bool:
        level = [value]
        for _ in range(SEARCHED_DEPTH):
            level = [each for holder in level for each in _held_by(holder)][:MOST_SEARCHED]
            if any(is_stand_in(each) or self.mirrors.of(each) for each in level):
                return True
        return False


def _held_by(holder: Any) -> Sequence[Any]:
    if issubclass(type(holder), (type, ModuleType, FrameType)):
        return ()
    if type(holder) is FunctionType:
        return [*(x for cell in holder.__closure__ or () for x in cell_items(cell).values()), holder.__defaults__]
    if issubclass(type(holder), np.ndarray):
        return holder.ravel().tolist() if holder.dtype == object else ()
    return gc.get_referents(holder)


def _can_copy(value: Any) -> bool:
    try:
        untraced(copy.deepcopy, value)
    except (TypeError, copy.Error):
        return False
    return True


def _part_of(whole: Any, runs: Sequence[Any], is_own: bool) -> Any:
    """Of its own memory, a short part is copied so that the rest can be freed."""
    layout = whole._layout if isinstance(whole, ArrayBase) else None
    if layout is None:
        part = whole[tuple(_slice_of(*map(int, run)) if run else slice(None) for run in runs)]
    else:  # slicing one of ours would be a call of its own
        for axis, (start, step, length) in ((axis, map(int, run)) for axis, run in enumerate(runs) if run):
            layout = layout.narrow(axis, start, length, step)
        part = type(whole)(whole._memory, layout, whole.dtype, whole._writeable)
    is_wasteful = is_own and (4 * part.size < whole.size or any(runs[1:]))
    return part.copy() if is_wasteful else part


def _slice_of(start: int, step: int, length: int) -> slice:
    stop = start + step * length
    return slice(start, stop if stop >= 0 else None, step) if length else slice(0)


def _text(fill: Any, *arrays: Any) -> Any:
    return fill(map(np.asarray, arrays))


def _partial(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)
