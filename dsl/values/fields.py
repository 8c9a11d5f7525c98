"""An object's int fields, such as a count of layers, which derivatives pass over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusee.values import trees
from fusee.values.structures import LEAF, ObjectOf, Registered, Structure, TupleOf


def _in_objects(structure: Structure, is_inside: bool = False) -> Iterator[bool]:
    node, children = structure
    if structure is LEAF:
        yield is_inside
    is_object = isinstance(node, (ObjectOf, Registered)) or (isinstance(node, TupleOf) and node.cls is not tuple)
    for child in children:
        yield from _in_objects(child, is_inside or is_object)


def _is_integer(leaf: Any) -> bool:
    return isinstance(leaf, int) or np.dtype(getattr(leaf, "dtype", float)).kind in "biu"


def without_int_fields(tree: Any, everywhere: bool = False) -> tuple[Any, Callable[[Any], Any]]:
    """The tree with None for each, and a function that puts them back into one like it."""
    leaves, structure = trees.flatten(tree)
    is_int = [inside and _is_integer(leaf) for leaf, inside in zip(leaves, _in_objects(structure, everywhere))]
    if not any(is_int):
        return tree, lambda same: same

    def restored(other: Any) -> Any:
        given = iter(trees.flatten(other)[0])
        return trees.unflatten(structure, (leaf if flag else next(given) for leaf, flag in zip(leaves, is_int)))

    return trees.unflatten(structure, (None if flag else leaf for leaf, flag in zip(leaves, is_int))), restored
