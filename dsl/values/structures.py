"""The hashable structure of a tree of containers: everything about it but its leaves.

The kinds of node are tuples, for speed. No two kinds can be equal, since each starts with a different sort of thing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Leaf(NamedTuple):
    """An array or a number."""


class Static:
    """A value that is part of the structure. 1, 1.0 and True differ, and what can't be hashed goes by identity."""

    __slots__ = ("value", "key")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, _static_key(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Again(NamedTuple):
    """A mutable container that was met before."""

    number: int


class TupleOf(NamedTuple):
    cls: type


class SliceOf(NamedTuple):
    cls: type = slice


class ListOf(NamedTuple):
    cls: type


class DequeOf(NamedTuple):
    cls: type
    maxlen: int | None


class DictOf(NamedTuple):
    cls: type
    keys: tuple[Any, ...]
    key_types: tuple[type, ...] = ()  # which tell 1 from True
    default_factory: Callable[[], Any] | None = None
    items_are_attributes: bool = False


class ObjectOf(NamedTuple):
    cls: type
    keys: tuple[str, ...]


class MethodOf(NamedTuple):
    """Its child is the object that it is bound to."""

    function: FunctionType


class ClosureOf(NamedTuple):
    """A function that closes over containers of the tree, as `self.source = lambda: self.time` does."""

    function: Any
    cells: tuple[int, ...]  # the positions of those that hold its children


class Registered(NamedTuple):
    spec: Any  # optree's, for this one level


Mutable: TypeAlias = ListOf | DequeOf | DictOf | ObjectOf
TreeNode: TypeAlias = Leaf | Static | Again | TupleOf | SliceOf | Mutable | MethodOf | ClosureOf | Registered


class Structure(NamedTuple):
    node: TreeNode
    children: tuple[Structure, ...] = ()


LEAF = Structure(Leaf())


def is_text(x: Any) -> bool:
    """Whether an array holds labels or dates."""
    return x.dtype.kind in "USMm"


def _static_key(value: Any) -> object:
    if isinstance(value, (float, complex, np.inexact)):
        return type(value), repr(value)
    if type(value) in (tuple, list):
        return type(value), *map(_static_key, value)
    if type(value) in (set, bytearray):
        return type(value), frozenset(value) if type(value) is set else bytes(value)
    if type(value) is np.ndarray and is_text(value):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except (TypeError, ValueError):  # a writable memoryview raises ValueError
        return id(value)
    return type(value), value


def steps(node: TreeNode, count: int) -> list[str]:
    """How Python reaches each child."""
    match node:
        case ObjectOf():
            return [f".{name}" for name in node.keys]
        case TupleOf() if hasattr(node.cls, "_fields"):
            return [f".{name}" for name in node.cls._fields]
        case DictOf():
            return [f"[{key!r}]" for key in node.keys]
    return [f"[{position}]" for position in range(count)]


def paths(structure: Structure, prefix: str) -> list[str]:
    """Where each leaf is, as Python would spell it."""
    if structure == LEAF:
        return [prefix]
    node, children = structure
    return [path for step, child in zip(steps(node, len(children)), children) for path in paths(child, prefix + step)]


def leaf_count(structure: Structure) -> int:
    return 1 if structure == LEAF else sum(map(leaf_count, structure.children))


def statics(structure: Structure) -> Iterator[Any]:
    """The static values in a structure."""
    if isinstance(structure.node, Static):
        yield structure.node.value
    for child in structure.children:
        yield from statics(child)


def difference(a: Structure, b: Structure, prefix: str) -> str | None:
    """The first place where two structures differ."""
    if a == b:
        return None
    if a.node != b.node or len(a.children) != len(b.children):
        return prefix
    places = (
        difference(x, y, prefix + step) for step, x, y in zip(steps(a.node, len(a.children)), a.children, b.children)
    )
    return next(filter(None, places))


def with_sorted_keys(structure: Structure) -> Structure:
    node, children = structure.node, [with_sorted_keys(child) for child in structure.children]
    if not isinstance(node, (DictOf, ObjectOf)):
        return Structure(node, tuple(children))
    items = sorted(zip(node.keys, children), key=lambda item: repr(item[0]))
    return Structure(type(node)(node.cls, tuple(key for key, _ in items)), tuple(child for _, child in items))
