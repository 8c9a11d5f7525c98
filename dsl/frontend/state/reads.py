"""The Python that each call runs first. It fetches what the trace read, and checks that the program still applies."""

from __future__ import annotations

import enum
import functools
import keyword
import operator
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

from fusee import modes
from fusee.frontend.state.script import Script, tuple_of
from fusee.values.structures import Static

LONGEST_LABEL = 200
_LASTING = (type, ModuleType, BuiltinFunctionType, CodeType)
STATIC = "is static or a container, and keeps changing. Pass arrays or numbers."


class Role(enum.Enum):
    ARGUMENT = enum.auto()
    STATIC = enum.auto()  # an argument, or a key, whose numbers the function sees as they are
    STATE = enum.auto()  # reached through a function or a class


class Source(NamedTuple):
    """Where a call finds a value."""

    name: str  # in the script
    value: Any  # in the call being traced
    label: str  # as the user would spell it
    role: Role
    is_fixed: bool = False  # it is the same object in every call
    is_donated: bool = False
    is_typed: bool = False  # its type has been guarded

    @property
    def title(self) -> str:
        return self.label if self.role is Role.STATE else f"argument {self.label}"


class Miss(NamedTuple):
    """What the script returns for a call that the program doesn't apply to."""

    why: str


class Reads:
    def __init__(self, freezes_state: bool) -> None:
        """With `freezes_state`, only the arguments are read again."""
        self.script, self.freezes_state = Script("call", "args", "kwargs"), freezes_state
        self.referents: list[weakref.ref[Any]] = []  # once one has died, no call can match

    def fixed(self, value: Any, label: str, role: Role = Role.STATE) -> Source:
        return Source(self.script.constant(value), value, label, role, is_fixed=True)

    def is_frozen(self, source: Source) -> bool:
        return self.freezes_state and source.role is not Role.ARGUMENT

    def step(self, parent: Source, formula: str, value: Any, suffix: str = "", can_change: bool = True) -> Source:
        """`formula` gives `value` from the parent, which it calls {}."""
        label = (parent.label + suffix).removeprefix(".")[-LONGEST_LABEL:]
        if self.is_frozen(parent) or (parent.is_fixed and not can_change):
            return self.fixed(value, label, parent.role)
        name = self.script.define(formula.format(parent.name))
        return parent._replace(name=name, value=value, label=label, is_fixed=False, is_typed=False)

    def attribute(self, owner: Source, name: str, can_change: bool = True) -> Source:
        is_name = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        formula = f"{{}}.{name}" if is_name else f"getattr({{}}, {self.script.constant(name)})"
        return self.step(owner, formula, untraced(getattr, owner.value, name), f".{name}", can_change)

    def item(self, owner: Source, key: Any, can_change: bool = True) -> Source:
        return self.step(owner, f"{{}}[{self.script.constant(key)}]", owner.value[key], f"[{key!r:.60}]", can_change)

    def items(self, owner: Source) -> Callable[[int], Source]:
        """For a list whose length is guarded. If it holds only floats, two lines read them all."""
        values = owner.value
        if self.is_frozen(owner) or len(values) < 2 or {*map(type, values)} != {float}:
            return functools.partial(self.item, owner)
        self.miss_if(
            owner, "{1}(map(type, {0}), float) != {2}", operator.countOf, len(values), why="changes its types."
        )
        names, common = self.script.unpack(owner.name, len(values)), owner._replace(is_fixed=False, is_typed=True)
        return lambda n: common._replace(name=names[n], value=values[n], label=f"{owner.label}[{n}]"[-LONGEST_LABEL:])

    def call(self, function: Callable[..., Any], first: Source, *constants: Any) -> Source:
        formula = self.script.call(function, "{}", *map(self.script.constant, constants))
        return self.step(first, formula, untraced(function, first.value, *constants))

    def result_of(self, function: Source, *args: str, value: Any) -> Source:
        """Of a call with the values of those names."""
        return self.step(function, f"{{}}({', '.join(args)})", value, "()")._replace(role=Role.STATE)

    def miss_if(self, source: Source, condition: str, *constants: Any, why: str = STATIC) -> str:
        """Adds a line, and gives it. `condition` calls the source {0}, and the constants {1} and so on."""
        if self.is_frozen(source):
            return ""
        test = condition.format(source.name, *map(self.script.constant, constants))
        self.script.line(line := f"if {test}: return {self.script.constant(Miss(f'{source.title} {why}'))}")
        return line

    def guard_type(self, source: Source) -> None:
        if not (source.is_fixed or source.is_typed):
            self.miss_if(source, "type({0}) is not {1}", type(source.value), why="keeps changing its type.")

    def guard_identity(self, source: Source) -> None:
        value = source.value
        if source.is_fixed or self.is_frozen(source):
            return
        if type(value).__weakrefoffset__ and not issubclass(type(value), _LASTING):
            self.referents.append(weakref.ref(value))  # a program must not keep its caller's objects alive
            self.miss_if(source, "{0} is not {1}() or {0} is None", self.referents[-1])
        else:
            self.miss_if(source, "{0} is not {1}", value)

    def guard_value(self, source: Source, why: str = STATIC) -> None:
        """For what can't change in place."""
        value, kind = source.value, type(source.value)
        if kind is bool or untraced(_goes_by_identity, kind):
            self.guard_identity(source)
        elif not source.is_fixed:
            self.miss_if(source, "{0} is not {1} and {2}({0}) != {3}", value, Static, untraced(Static, value), why=why)

    def guard_values(self, source: Source, values: Sequence[Any]) -> None:
        """For a long sequence of what can't change in place."""
        self.miss_if(source, "not {1}({0}, {2})", _are_same, tuple(values))

    def are_identical(self, a: Source, b: Source) -> bool:
        """The answer for this call. The program will serve only calls that give the same one."""
        is_identical = a.value is b.value
        if not (a.is_fixed and b.is_fixed):
            why = f"is sometimes {b.label}, and sometimes another object."
            self.miss_if(a, f"{{0}} {'is not' if is_identical else 'is'} {b.name}", why=why)
        return is_identical

    def guard_distinct(self, sources: Sequence[Source]) -> None:
        if len(sources) == 2:
            self.are_identical(*sources)
        elif len(sources) > 2 and not all(source.is_fixed for source in sources):
            condition = f"len(set(map(id, {tuple_of(source.name for source in sources)}))) != {len(sources)}"
            self.miss_if(min(sources, key=self.is_frozen), condition, why="is sometimes reached in two ways.")

    def finish(self) -> None:
        """An attribute or a key that has gone is a miss too."""
        self.script.catch(Miss("something that it reads keeps coming and going, or arithmetic on its numbers raises."))


def untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with modes.changed(trace=None):
        return function(*args, **kwargs)


def _goes_by_identity(cls: type) -> bool:
    return cls.__eq__ is object.__eq__ or cls.__hash__ is None


def _are_same(values: Sequence[Any], before: Sequence[Any]) -> bool:
    if len(values) != len(before):
        return False
    return all(map(operator.is_, values, before)) or Static(tuple(values)) == Static(before)
