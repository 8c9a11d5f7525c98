"""Which of Python's objects are containers, leaves or static, and how an object's attributes are read and set."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from fusee.functions.ragged import Ragged
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import is_library, package
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer
from fusee.values.array_base import ArrayBase
from fusee.values.structures import (
    DequeOf,
    DictOf,
    Leaf,
    ListOf,
    MethodOf,
    ObjectOf,
    Registered,
    SliceOf,
    Static,
    TreeNode,
    TupleOf,
)

NAMESPACE = "fusee"  # in optree's registry

_kinds: dict[type, type[TreeNode]] = dict.fromkeys([np.ndarray, int, float, Tracer, Scalar, Ragged], Leaf)
_kinds |= {tuple: TupleOf, slice: SliceOf, MethodType: MethodOf, Static: Static}
_kinds |= {list: ListOf, collections.deque: DequeOf, dict: DictOf, collections.defaultdict: DictOf}


def register_pytree_node(
    cls: type, flatten: Callable[[Any], tuple[Any, Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Makes `cls` a container: `flatten(x)` gives (children, static data), and `unflatten(data, children)` an x."""
    import optree

    optree.register_pytree_node(cls, flatten, unflatten, namespace=NAMESPACE)
    _kinds[cls] = Registered


def kind_of(value: Any) -> type[TreeNode]:
    """The kind of node that stands for it. The first object of a class decides for the class."""
    return _kinds.get(type(value)) or _kinds.setdefault(type(value), _classify(value))


def _classify(value: Any) -> type[TreeNode]:
    cls = type(value)
    for base in (list, dict, collections.deque):
        if issubclass(cls, base):
            return _kinds[base] if _is_only_items(value) else Static
    if issubclass(cls, np.generic):
        return Leaf if np.dtype(cls).kind in "iufc" or cls.__name__ in ("bool", "bfloat16") else Static
    if issubclass(cls, np.ndarray) or hasattr(cls, "__dlpack__"):
        return Leaf
    if inspect.getattr_static(value, "__cuda_array_interface__", None) is not None:
        return Leaf
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return TupleOf
    return ObjectOf if _is_plain_object(value) else Static


def _is_only_items(value: Any) -> bool:
    """Whether an object of a container's subclass could be rebuilt from its items."""
    own = _own_dict(value)
    has_attributes = bool(slots(type(value))) or (bool(own) and own is not value)  # type: ignore[arg-type]
    return not has_attributes and not isinstance(value, collections.defaultdict)


def _is_plain_object(value: Any) -> bool:
    cls = type(value)
    if cls in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(cls):
        return True
    if cls.__new__ is not object.__new__ or cls is object or issubclass(cls, enum.Enum):
        return False
    if package(cls.__module__) == "fusee":
        return False
    # From a library: an installed model, but not a logger or a figure.
    return not is_library(cls.__module__) or any(map(_is_known_array, attributes(value).values()))


def _is_known_array(value: Any) -> bool:
    return isinstance(value, ArrayBase) or (_kinds.get(type(value)) is Leaf and hasattr(value, "shape"))


def refuse_array_like(value: Any) -> None:
    """A pandas Series or a Dask array would be static: its own library would do the work, once, while tracing."""
    cls = type(value)
    if not hasattr(cls, "__array__") or issubclass(cls, np.generic):
        return
    if hasattr(cls, "__dask_graph__") and value.__dask_graph__() is not None:
        raise UnsupportedError("a Dask collection can't be an argument. Give the function to its map_blocks.")
    if (_kinds.get(cls) or _classify(value)) is Static:
        raise UnsupportedError(
            f"{package(cls.__module__)}'s {cls.__name__} is not supported, since its operations differ from "
            "ndarray's. Pass np.asarray of it."
        )


@functools.cache
def slots(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(
        name for name, member in members if type(member).__name__ == "member_descriptor" and name != "__dict__"
    )


def _own_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def attributes(value: Any) -> dict[str, Any]:
    """Like the next two, it runs none of the class's code."""
    in_slots = {}
    for name in slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            in_slots[name] = object.__getattribute__(value, name)
    return _own_dict(value) | in_slots if in_slots else _own_dict(value)


def put_attribute(owner: Any, name: str, value: Any) -> None:
    if name in slots(type(owner)):  # type: ignore[arg-type]
        object.__setattr__(owner, name, value)
    else:
        _own_dict(owner)[name] = value


def remove_attribute(owner: Any, name: str) -> None:
    if name in slots(type(owner)):  # type: ignore[arg-type]
        object.__delattr__(owner, name)
    else:
        del _own_dict(owner)[name]
