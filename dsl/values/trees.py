"""Pytrees: nested containers and plain objects, taken apart into leaves and a structure, and put together again.

Unlike optree's own traversal this one keeps identity, since an object that is reached twice, or
from itself, must stay one object. optree supplies the registry.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, assert_never, cast

import numpy as np

from fusee.ir.errors import UnsupportedError
from fusee.values.containers import NAMESPACE, attributes, kind_of, put_attribute
from fusee.values.structures import (
    LEAF,
    Again,
    ClosureOf,
    DequeOf,
    DictOf,
    Leaf,
    ListOf,
    MethodOf,
    Mutable,
    ObjectOf,
    Registered,
    SliceOf,
    Static,
    Structure,
    TreeNode,
    TupleOf,
    difference,
    is_text,
    paths,
    with_sorted_keys,
)

MOST_DEPTH = 200
_WRAPPINGS = 2  # that a call puts around each argument
_PLAIN_TUPLE = TupleOf(tuple)
_MUTABLE = frozenset([ListOf, DequeOf, DictOf, ObjectOf])


def check_depth(depth: int) -> None:
    if depth >= MOST_DEPTH + _WRAPPINGS:
        raise UnsupportedError(f"containers nest more than {MOST_DEPTH} deep. Flatten them.")


class Flattener:
    """Collects `leaves`, and with `identity`, the mutable `containers` in the order that they are first met."""

    __slots__ = ("leaves", "containers", "_numbers", "_identity", "_is_leaf")

    def __init__(self, identity: bool = True, is_leaf: Callable[[Any], Any] | None = None) -> None:
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._identity, self._is_leaf = identity, is_leaf

    def flatten(self, value: Any, depth: int = 0) -> Structure:
        kind = Leaf if self._is_leaf and self._is_leaf(value) else kind_of(value)
        if kind is Leaf:
            if type(value) is np.ndarray and is_text(value):
                return Structure(Static(_frozen(value)))
            self.leaves.append(value)
            return LEAF
        if kind is Static:
            return self._static(value)
        check_depth(depth)
        if self._identity and kind in _MUTABLE:
            if id(value) in self._numbers:
                return Structure(Again(self._numbers[id(value)]))
            self._numbers[id(value)] = len(self.containers)
            self.containers.append(value)
        node, children = opened(kind, value)
        return Structure(node, tuple([self.flatten(child, depth + 1) for child in children]))

    def _static(self, value: Any) -> Structure:
        if type(value) is FunctionType and (cells := self._cells_of_containers(value)):
            return Structure(ClosureOf(value, tuple(cells)), tuple(Structure(Again(n)) for n in cells.values()))
        return Structure(value if type(value) is Static else Static(value))

    def _cells_of_containers(self, function: FunctionType) -> dict[int, int]:
        """The number of the container in each cell that holds one."""
        cells = {}
        for position, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError, KeyError):  # the cell is empty, or holds something else
                cells[position] = self._numbers[id(cell.cell_contents)]
        return cells


def _frozen(array: Any) -> Any:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def opened(kind: type[TreeNode], value: Any) -> tuple[TreeNode, Iterable[Any]]:
    """A container's node and its children."""
    cls = type(value)
    if kind is TupleOf:
        return _PLAIN_TUPLE if cls is tuple else TupleOf(cls), value
    if kind is DictOf:
        factory = value.default_factory if cls is collections.defaultdict else None
        is_own_attributes = cls is not dict and getattr(value, "__dict__", None) is value
        return DictOf(cls, tuple(value), tuple(map(type, value)), factory, is_own_attributes), value.values()
    if kind is ListOf:
        return ListOf(cls), value
    if kind is ObjectOf:
        items = attributes(value)
        return ObjectOf(cls, tuple(items)), items.values()
    if kind is DequeOf:
        return DequeOf(cls, value.maxlen), value
    if kind is SliceOf:
        return SliceOf(), (value.start, value.stop, value.step)
    if kind is MethodOf:
        return MethodOf(value.__func__), [value.__self__]
    import optree

    one_level = optree.tree_structure(value, lambda x: x is not value, none_is_leaf=True, namespace=NAMESPACE)
    return Registered(one_level), one_level.flatten_up_to(value)


def flatten(value: Any, is_leaf: Callable[[Any], Any] | None = None) -> tuple[list[Any], Structure]:
    flattener = Flattener(False, is_leaf)
    structure = flattener.flatten(value)
    return flattener.leaves, structure


def flatten_like(structure: Structure, value: Any, name: str) -> list[Any]:
    """The leaves of `value` in the order of `structure`, which it must have but for the order of dict keys."""
    leaves, own = flatten(value)
    if own == structure:
        return leaves
    if place := difference(with_sorted_keys(own), with_sorted_keys(structure), name):
        raise TypeError(f"{place} has another structure than expected. Return the same containers and keys.")
    by_path = dict(zip(paths(own, ""), leaves))
    return [by_path[path] for path in paths(structure, "")]


def unflatten(structure: Structure, leaves: Iterator[Any], containers: list[Any] | None = None) -> Any:
    """Builds a value. `containers` gains each mutable one, and supplies those that the structure meets again."""
    node, children = structure
    if structure is LEAF:
        return next(leaves)
    met = [] if containers is None else containers
    if isinstance(node, Mutable):  # it must exist before its children, which may refer to it
        met.append(container := empty(node))
        _fill(node, container, [unflatten(child, leaves, met) for child in children])
        return container
    values = [unflatten(child, leaves, met) for child in children]
    match node:
        case TupleOf():
            return tuple.__new__(node.cls, values)
        case Static():
            return node.value
        case Again():
            return met[node.number]
        case Leaf():
            return next(leaves)
        case SliceOf():
            return slice(*values)
        case MethodOf():
            return MethodType(node.function, *values)
        case ClosureOf():
            return reclosed(node.function, dict(zip(node.cells, values)))
        case Registered():
            return node.spec.unflatten(values)
        case _:
            assert_never(node)


def empty(node: Mutable) -> Any:
    cls: Any = node.cls
    container = cls.__new__(cls)
    match node:
        case DequeOf():
            collections.deque.__init__(container, (), node.maxlen)
        case DictOf() if node.default_factory is not None:
            container.default_factory = node.default_factory
        case DictOf() if node.items_are_attributes:
            object.__setattr__(container, "__dict__", container)
    return container


def _fill(node: Mutable, container: Any, values: Sequence[Any]) -> None:
    if isinstance(node, (ListOf, DequeOf)):
        container += values
        return
    put = operator.setitem if isinstance(node, DictOf) else put_attribute
    for key, value in zip(node.keys, values):
        put(container, key, value)


def reclosed(function: FunctionType, contents: dict[int, Any]) -> FunctionType:
    cells = [CellType(contents[n]) if n in contents else cell for n, cell in enumerate(function.__closure__ or ())]
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return cast(FunctionType, functools.update_wrapper(copy, function))
