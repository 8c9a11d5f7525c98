"""The mirror of a module, and of the globals that its functions read."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from fusee.frontend.conversion import is_rewritten
from fusee.frontend.sources import codes_in
from fusee.frontend.state.parts import Change, Importer, Items, Keyed
from fusee.frontend.state.reads import Source

RAISES_AS_PYTHON = True


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Globals(dict[str, Any]):
    """Python reads a function's globals through `__getitem__` if they are a subclass of dict, source or no source."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in list(real.items()) if is_dunder(name)})
        self.real = real
        self.part: Names | None = None  # while the trace lasts

    def __getitem__(self, name: str) -> Any:
        if not self.part:
            return self.real[name]
        self.part.has(name)
        frame, value = sys._getframe(1), super().__getitem__(name)
        return self.part.for_unread(value) if frame.f_globals is self and not is_rewritten(frame.f_code) else value

    def preload(self, names: Iterable[str]) -> None:
        """For a class's body and for `eval`, which don't call `__getitem__`."""
        for name in names:
            if self.part and self.part.has(name):
                self.part.for_unread(super().__getitem__(name))

    def close(self) -> None:
        """A function that the trace made may outlive it."""
        self.part = None
        for name in [name for name in self if not is_dunder(name)]:
            del self[name]


class Names(Items):
    def __init__(self, mirrors: Importer, source: Source, copy: Globals, for_unread: Callable[[Any], Any]) -> None:
        """`for_unread` gives what code that wasn't rewritten must see in place of a value."""
        super().__init__(mirrors, source, copy)
        self.for_unread, copy.part = for_unread, self

    @staticmethod
    def held(thing: Any) -> Any:
        return thing

    def _source_of(self, key: Any) -> Source:
        return super()._source_of(key)._replace(label=key)

    def contents(self) -> Iterable[Any]:
        return [value for name, value in self.copy.items() if not is_dunder(name)]

    def changes(self) -> Iterator[Change]:
        return (change for change in Keyed.changes(self) if not is_dunder(change.operands[1]))


class Module(ModuleType):
    """The mirror of one of the user's modules."""

    def __init__(self, names: Globals) -> None:
        super().__init__(names.real["__name__"])
        vars(self).update({name: value for name, value in names.items() if is_dunder(name)}, __names__=names)

    def __getattr__(self, name: str) -> Any:
        value, part = module_attribute(self, name), self.__names__.part
        return part.for_unread(value) if part else value

    def __setattr__(self, name: str, value: Any) -> None:
        self.__names__[name] = value


def module_attribute(module: Module, name: str) -> Any:
    with contextlib.suppress(KeyError):
        return module.__names__[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def is_mirrored(function: FunctionType) -> bool:
    """Whether it is a mirror, or was made by one."""
    return getattr(function.__globals__, "part", None) is not None


def real_globals(function: FunctionType) -> dict[str, Any]:
    return getattr(function.__globals__, "real", function.__globals__)


def names_in_class_bodies(function: FunctionType) -> list[str]:
    bodies = [code for code in codes_in(function.__code__) if not code.co_flags & inspect.CO_OPTIMIZED]
    return [name for code in bodies for name in code.co_names]
