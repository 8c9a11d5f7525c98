"""Makes the empty mirror of an object or a container, without running any of its class's code."""

from __future__ import annotations

import argparse
import collections
import ctypes
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, SimpleNamespace, WrapperDescriptorType
from typing import Any

from fusee.frontend.state.parts import Attributes, Change, Elements, Importer, Items, Members, Part
from fusee.frontend.state.reads import Source
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import package
from fusee.values.containers import attributes, kind_of, remove_attribute, slots
from fusee.values.structures import ObjectOf

# The classes in C whose contents a mirror can hold, each with the part that does.
_BASES: dict[type, type[Part] | None] = {object: None, SimpleNamespace: None, set: Members, dict: Items}
_BASES |= {collections.OrderedDict: Items, collections.defaultdict: Items, list: Elements, collections.deque: Elements}
_HOLDERS = (SimpleNamespace, argparse.Namespace, Mapping, collections.UserList)


def _base_in_c(cls: type) -> type:
    return next(base for base in cls.__mro__ if base is object or _is_in_c(base))


def _is_in_c(cls: type) -> bool:
    own = vars(cls)
    return getattr(own.get("__new__"), "__self__", None) is cls or type(own.get("__init__")) is WrapperDescriptorType


def can_mirror(value: Any, is_users: Callable[[Any], bool]) -> bool:
    """Of an installed library's objects, a model has a mirror, but not a logger or a figure."""
    cls = type(value)
    if (
        cls is object
        or package(cls.__module__) == "fusee"
        or issubclass(cls, enum.Enum)
        or (base := _base_in_c(cls)) not in _BASES
    ):
        return False
    is_holder = bool(_BASES[base]) or issubclass(cls, _HOLDERS) or dataclasses.is_dataclass(cls)
    return is_users(cls) or is_holder or kind_of(value) is ObjectOf or any(map(is_users, _functions_of(value)))


def _functions_of(value: Any) -> list[FunctionType]:
    return [each for each in attributes(value).values() if type(each) is FunctionType]


def blank(mirrors: Importer, source: Source) -> tuple[Any, list[Part]]:
    real, reads = source.value, mirrors.reads
    cls, base = type(real), _base_in_c(type(real))
    copy = base.__new__(cls)  # type: ignore[call-overload]
    parts = [part(mirrors, source, copy) for part in [_BASES[base]] if part]
    if base is collections.deque:
        reads.guard_value(reads.attribute(source, "maxlen"))
        collections.deque.__init__(copy, (), real.maxlen)
    if base is collections.defaultdict:
        copy.default_factory = mirrors.imported(reads.attribute(source, "default_factory"))
    if cls.__dictoffset__ and object.__getattribute__(real, "__dict__") is real:
        object.__setattr__(copy, "__dict__", copy)
    elif cls is not base and (cls.__dictoffset__ or slots(cls)) or cls is SimpleNamespace:  # type: ignore[arg-type]
        parts.append(Attributes(mirrors, source, copy))
    return copy, parts


class Unchanging(Part):
    """Of a registered pytree node."""

    def __init__(self, mirrors: Importer, source: Source, copy: Any) -> None:
        super().__init__(mirrors, source, copy)
        self.loaded, self.is_filled = dict(attributes(copy)), True

    def changes(self) -> Iterator[Change]:
        for name in (
            name for name, value in attributes(self.copy).items() if self.loaded.get(name, value) is not value
        ):
            raise UnsupportedError(
                f"the function rebinds {name!r} of a {type(self.copy).__name__}, which is a registered pytree node. "
                "Write it in place with [...] =, return the new value, or leave the class unregistered."
            )
        return iter(())


def disarm(copy: Any) -> None:
    """A finaliser must not run on a mirror, which shares the real object's files. So it is emptied, and never freed."""
    if type(getattr(type(copy), "__del__", None)) is FunctionType:
        for name in list(attributes(copy)):
            remove_attribute(copy, name)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
