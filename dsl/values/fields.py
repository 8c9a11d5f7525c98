"""What derivatives pass over in an object, such as an int field that counts its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusee.values import trees
from fusee.values.structures import LEAF, ObjectOf, Registered, Static, Structure, TupleOf


def _is_object(node: Any) -> bool:
    return isinstance(node, (ObjectOf, Registered)) or (isinstance(node, TupleOf) and node.cls is not tuple)


def refuse_other_arrays(structure: Structure) -> None:
    """Floats that aren't a leaf, such as a sparse matrix, would come back as their own gradient."""
    node, children = structure
    if isinstance(node, Static) and getattr(getattr(node.value, "dtype", None), "kind", None) in ("f", "c"):
        name = node.value.__class__.__name__
        raise TypeError(f"a {name} can't be differentiated. Pass its data, and build it in the function.")
    for child in () if _is_object(node) else children:
        refuse_other_arrays(child)


def _in_objects(structure: Structure, is_inside: bool = False) -> Iterator[bool]:
    node, children = structure
    if structure is LEAF:
        yield is_inside
    for child in children:
        yield from _in_objects(child, is_inside or _is_object(node))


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
