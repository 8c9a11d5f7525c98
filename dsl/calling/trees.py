"""Pytrees: nested containers and plain objects, taken apart into leaves and a hashable structure.

Unlike optree's own traversal this one keeps identity, since an object that is reached twice, or
from itself, must be one object in the trace, and must be found again to write its attributes back.
optree supplies the registry, and the containers other than tuple, list and dict.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeAlias, cast

import numpy as np

from fusee.ir.errors import UnsupportedError
from fusee.ir.source import is_library, package
from fusee.tracing.proxies import for_tracing, real_of

# A structure is LEAF, or a kind, what distinguishes it, and its children's structures.
Structure: TypeAlias = tuple[Any, Any, tuple[Any, ...]]
LEAF: Structure = ("leaf", None, ())
MOST_DEPTH = 200

_NAMESPACE = "fusee"
_kinds: dict[type, str] = {tuple: "tuple", list: "list", dict: "dict", slice: "slice", MethodType: "method"}
_kinds |= {np.ndarray: "leaf", int: "leaf", float: "leaf", collections.deque: "deque"}
_registered: set[type] = set()
_MUTABLE = ("list", "deque", "dict", "object")


def register_pytree_node(
    cls: type, flatten: Callable[[Any], tuple[Any, Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Makes `cls` a container: `flatten(x)` gives (children, static data), and `unflatten(data, children)` an x."""
    import optree

    optree.register_pytree_node(cls, flatten, unflatten, namespace=_NAMESPACE)
    _registered.add(cls)
    _kinds.pop(cls, None)


def leaf_types(*types: type) -> None:
    _kinds.update(dict.fromkeys(types, "leaf"))


class Static:
    """A value that is part of the structure. 1, 1.0 and True differ, and what can't be hashed goes by identity."""

    __slots__ = ("value", "key")

    def __init__(self, value: Any) -> None:
        self.value = value = real_of(value)
        self.key = _static_key(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def _static_key(value: Any) -> Any:
    if isinstance(value, (float, complex, np.inexact)):
        return type(value), repr(value)
    if type(value) in (tuple, list):
        return type(value), *map(_static_key, value)
    if type(value) in (set, bytearray):
        return type(value), frozenset(value) if type(value) is set else bytes(value)
    if type(value) is np.ndarray and _is_text(value):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except (TypeError, ValueError):  # a writable memoryview raises ValueError
        return id(value)
    return type(value), value


def _is_text(x: Any) -> bool:
    return x.dtype.kind in "USMm"


def _classify(value: Any) -> str:
    cls = type(value)
    if cls is Static:
        return "wrapped"
    if cls in _registered:
        return "custom"
    if issubclass(cls, (list, dict, collections.deque)) and cls is not collections.defaultdict:
        own = getattr(value, "__dict__", None)
        if issubclass(cls, collections.defaultdict) or slots(cls) or (own and own is not value):
            return "static"  # it couldn't be rebuilt from its items
        return "list" if issubclass(cls, list) else "dict" if issubclass(cls, dict) else "deque"
    if issubclass(cls, np.generic):
        return "leaf" if np.dtype(cls).kind in "iufc" or cls.__name__ in ("bool", "bfloat16") else "static"
    if issubclass(cls, np.ndarray) or hasattr(cls, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return "leaf"
    if cls is collections.defaultdict:
        return "dict"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "tuple"
    if cls in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(cls):
        return "object"
    is_plain = cls.__new__ is object.__new__ and cls is not object and not issubclass(cls, enum.Enum)
    if is_plain and is_library(cls.__module__):  # an installed model, but not a logger or a figure
        is_plain = any(_kinds.get(type(x)) == "leaf" and hasattr(x, "shape") for x in attributes(value).values())
    return "object" if is_plain and package(cls.__module__) != "fusee" else "static"


def refuse_array_like(value: Any) -> None:
    """A pandas Series or a Dask array would be static: its own library would do the work, once, while tracing."""
    cls = type(value)
    if hasattr(cls, "__array__") and not issubclass(cls, np.generic):
        kind = _kinds.get(cls) or _classify(value)
        if hasattr(cls, "__dask_graph__") and value.__dask_graph__() is not None:
            raise UnsupportedError("a Dask collection can't be an argument. Give the function to its map_blocks.")
        if kind == "static":
            raise UnsupportedError(
                f"{package(cls.__module__)}'s {cls.__name__} is not supported, since its operations differ from "
                "ndarray's. Pass np.asarray of it."
            )


@functools.cache
def slots(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return tuple(
        name for name, member in members if type(member).__name__ == "member_descriptor" and name != "__dict__"
    )


def attributes(value: Any) -> dict[str, Any]:
    own, names = getattr(value, "__dict__", {}), slots(type(value))  # type: ignore[arg-type]
    return own | {name: getattr(value, name) for name in names if hasattr(value, name)} if names else own


def items_of(container: Any) -> dict[Any, Any]:
    """What a mutable container holds, by key, position or attribute name."""
    kind = _kinds[type(container)]
    if kind in ("list", "deque"):
        return dict(enumerate(container))
    return dict(container if kind == "dict" else attributes(container))


def put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (list, dict, collections.deque)):
        container[key] = value
    elif key in slots(type(container)):  # type: ignore[arg-type]
        object.__setattr__(container, key, value)
    else:
        container.__dict__[key] = value


class Flattener:
    """Collects `leaves`, and with `identity`, the mutable `containers` in the order that they are first met."""

    __slots__ = ("leaves", "containers", "registered", "_numbers", "_identity")

    def __init__(self, identity: bool = True, containers: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.containers = list(containers)
        self.registered: list[Any] = []
        self._numbers = {id(container): number for number, container in enumerate(containers)}
        self._identity = identity

    def flatten(self, value: Any, depth: int = 0) -> Structure:
        cls = type(value)
        kind = _kinds.get(cls) or _kinds.setdefault(cls, _classify(value))
        if kind == "leaf":
            if cls is np.ndarray and _is_text(value) and (depth > 2 or not value.flags.writeable):  # labels, dates
                frozen = value.copy()
                frozen.flags.writeable = False
                return "static", Static(frozen), ()
            self.leaves.append(value)
            return LEAF
        if cls is FunctionType and (cells := self._cells_of_containers(value)):
            return "closure", (value, tuple(cells)), tuple(("again", number, ()) for number in cells.values())
        if kind in ("static", "wrapped"):
            return "static", value if kind == "wrapped" else Static(value), ()
        if depth > MOST_DEPTH + 1:  # a call wraps each argument twice
            raise UnsupportedError(f"containers nest more than {MOST_DEPTH} deep. Flatten them.")
        if self._identity and kind in _MUTABLE:
            if id(value) in self._numbers:
                return "again", self._numbers[id(value)], ()
            self._numbers[id(value)] = len(self.containers)
            self.containers.append(value)
        detail: Any = cls
        if kind in ("dict", "object"):
            items = value if kind == "dict" else attributes(value)
            keys, value = tuple(items), items.values()
            kinds = None if kind == "object" else tuple(map(type, keys))
            detail = cls, keys, kinds, _extra(items)
        elif kind == "deque":
            detail = cls, value.maxlen
        elif kind == "slice":
            value = value.start, value.stop, value.step
        elif kind == "method":
            detail, value = value.__func__, (value.__self__,)
        elif kind == "custom":
            import optree

            self.registered.append(value)
            one_level = optree.tree_structure(value, lambda x: x is not value, none_is_leaf=True, namespace=_NAMESPACE)
            detail, value = one_level, one_level.flatten_up_to(value)
        return kind, detail, tuple([self.flatten(child, depth + 1) for child in value])

    def _cells_of_containers(self, function: FunctionType) -> dict[int, int]:
        """Which containers a function closes over, as `self.source = lambda: self.time` does."""
        cells = {}
        for position, cell in enumerate(function.__closure__ or () if self._numbers else ()):
            with contextlib.suppress(ValueError, KeyError):  # the cell is empty, or holds something else
                cells[position] = self._numbers[id(cell.cell_contents)]
        return cells


def _extra(mapping: Any) -> Any:
    """What else it takes to rebuild a dict: its default factory, or True if its items are its attributes."""
    if type(mapping) is collections.defaultdict:
        return mapping.default_factory
    return (type(mapping) is not dict and getattr(mapping, "__dict__", None) is mapping) or None


def _reclosed(function: FunctionType, contents: dict[int, Any]) -> FunctionType:
    cells = [CellType(contents[n]) if n in contents else cell for n, cell in enumerate(function.__closure__ or ())]
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return cast(FunctionType, functools.update_wrapper(copy, function))


def flatten(value: Any) -> tuple[list[Any], Structure]:
    flattener = Flattener(identity=False)
    structure = flattener.flatten(value)
    return flattener.leaves, structure


def unflatten(structure: Structure, leaves: Iterator[Any], containers: list[Any] | None = None) -> Any:
    """Builds a value. `containers` gains each mutable one, and supplies those that the structure meets again."""
    kind, detail, children = structure
    if kind == "leaf":
        return next(leaves)
    if kind in ("static", "again"):
        return for_tracing(detail.value) if kind == "static" else (containers or [])[detail]
    if kind in _MUTABLE:
        container = _empty(kind, detail)
        if containers is not None:
            containers.append(container)
        values = [unflatten(child, leaves, containers) for child in children]
        if kind in ("list", "deque"):
            container += values
        else:
            for key, value in zip(detail[1], values):
                put(container, key, value)
        return container
    values = [unflatten(child, leaves, containers) for child in children]
    if kind == "tuple":
        return tuple(values) if detail is tuple else tuple.__new__(detail, values)
    if kind == "closure":
        return _reclosed(detail[0], dict(zip(detail[1], values)))
    if kind == "slice":
        return slice(*values)
    return MethodType(detail, *values) if kind == "method" else detail.unflatten(values)


def _empty(kind: str, detail: Any) -> Any:
    cls = detail if kind == "list" else detail[0]
    container = cls.__new__(cls)
    if kind == "deque":
        collections.deque.__init__(container, (), detail[1])
    elif cls is collections.defaultdict:
        container.default_factory = detail[3]
    elif kind == "dict" and detail[3]:
        object.__setattr__(container, "__dict__", container)
    return container


def _steps(structure: Structure) -> list[str]:
    kind, detail, children = structure
    names = detail[1] if kind == "object" else getattr(detail, "_fields", None) if kind == "tuple" else None
    if names is not None:
        return [f".{name}" for name in names]
    return [f"[{key!r}]" for key in (detail[1] if kind == "dict" else range(len(children)))]


def paths(structure: Structure, prefix: str) -> list[str]:
    """Where each leaf is, as Python would spell it."""
    if structure is LEAF or structure == LEAF:
        return [prefix]
    return [path for step, child in zip(_steps(structure), structure[2]) for path in paths(child, prefix + step)]


def statics(structure: Structure) -> Iterator[Any]:
    """The static values and the classes in a structure."""
    kind, detail, children = structure
    if kind in ("static", "object", "closure", "method"):
        yield detail.value if kind == "static" else detail if kind == "method" else detail[0]
    for child in children:
        yield from statics(child)


def difference(a: Structure, b: Structure, prefix: str) -> str | None:
    """The first place where two structures differ."""
    if a == b:
        return None
    if a[:2] == b[:2] and len(a[2]) == len(b[2]):
        return next(filter(None, (difference(x, y, prefix + step) for step, x, y in zip(_steps(a), a[2], b[2]))))
    return prefix


def flatten_like(structure: Structure, value: Any, name: str) -> list[Any]:
    """The leaves of `value` in the order of `structure`, which it must have but for the order of dict keys."""
    leaves, own = flatten(value)
    if own != structure:
        if place := difference(_sorted(own), _sorted(structure), name):
            raise TypeError(f"{place} has another structure than expected. Return the same containers and keys.")
        by_path = dict(zip(paths(own, ""), leaves))
        leaves = [by_path[path] for path in paths(structure, "")]
    return leaves


def _sorted(structure: Structure) -> Structure:
    kind, detail, children = structure
    if kind in ("dict", "object"):
        order = sorted(range(len(children)), key=lambda position: repr(detail[1][position]))
        detail, children = (detail[0], tuple(detail[1][n] for n in order)), tuple(children[n] for n in order)
    return kind, detail, tuple(map(_sorted, children))
