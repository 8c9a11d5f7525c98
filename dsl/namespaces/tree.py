"""The functions of `fusee.tree`, with JAX's signatures."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fusee.frontend.calls import entered
from fusee.tracing.context import active_trace
from fusee.tracing.operands import lift
from fusee.transformations.shapes import ShapeDtypeStruct
from fusee.values import trees
from fusee.values.containers import kind_of
from fusee.values.fields import without_int_fields
from fusee.values.structures import LEAF, DictOf, Leaf, ObjectOf, Static, Structure, leaf_count, steps

IsLeaf = Callable[[Any], Any] | None


class TreeDef:
    """A tree without its leaves."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeDef) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    @property
    def num_leaves(self) -> int:
        return leaf_count(self._structure)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"the structure has {self.num_leaves} leaves, and {len(leaves)} were given")
        return trees.unflatten(self._structure, iter(leaves))

    def __repr__(self) -> str:
        return f"TreeDef({self.unflatten([...] * self.num_leaves)!r})".replace("Ellipsis", "*")


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """Its leaves, in order, and its structure."""
    test = is_leaf and entered(is_leaf)
    found, own = trees.flatten(tree, lambda x: type(x) in (complex, ShapeDtypeStruct) or (test and test(x)))
    return found, TreeDef(own)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Its arrays and numbers, in order."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> TreeDef:
    """All of it but its leaves."""
    return flatten(tree, is_leaf)[1]


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """Undoes `flatten`."""
    return treedef.unflatten(leaves)


def _matching(own: Structure, tree: Any, path: str) -> Iterator[Any]:
    """The parts of `tree` that stand where the structure has its leaves."""
    node, children = own
    kind = kind_of(tree)
    if own is LEAF:
        yield tree
    elif not isinstance(node, Static):
        other, values = (None, ()) if kind in (Leaf, Static) else trees.opened(kind, tree)
        if isinstance(node, (DictOf, ObjectOf)) and isinstance(other, type(node)) and {*node.keys} == {*other.keys}:
            by_key = dict(zip(other.keys, values))
            other, values = node, [by_key[key] for key in node.keys]
        if type(other) is not type(node) or other != node or len(values := list(values)) != len(children):
            raise ValueError(f"the trees differ in structure at {path}")
        for child, value, step in zip(children, values, steps(node, len(children))):
            yield from _matching(child, value, path + step)


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree`, of `f` at each leaf and at what the other trees have there.

    An int is kept as it is where another tree has None, as a gradient has for an int field.
    """
    own, treedef = flatten(tree, is_leaf)
    others = [list(_matching(treedef._structure, each, "tree")) for each in rest]

    def at(leaf: Any, *parts: Any) -> Any:
        is_passed_over = any(part is None for part in parts) and without_int_fields(leaf, everywhere=True)[0] is None
        return leaf if is_passed_over else entered(f)(leaf, *parts)

    return treedef.unflatten(itertools.starmap(at, zip(own, *others)))


def ravel(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """One vector of all its leaves but an object's int fields, and a function that makes a tree like it of a vector."""
    floats, restored = without_int_fields(tree)
    found, treedef = flatten(floats)
    arrays = [lift(x) if active_trace() else x if hasattr(x, "shape") else np.asarray(x) for x in found]
    forms = [(x.shape, x.dtype) for x in arrays]
    ends = [0, *itertools.accumulate(math.prod(shape) for shape, _ in forms)]
    is_uniform = len({dtype for _, dtype in forms}) == 1

    def unravel(vector: Any) -> Any:
        if vector.shape != (ends[-1],):
            raise ValueError(f"the tree needs a vector of shape ({ends[-1]},), not {vector.shape}")
        parts = [vector[start:end].reshape(shape) for (shape, _), start, end in zip(forms, ends, ends[1:])]
        parts = [x if dtype.kind == "c" or is_uniform else x.real for x, (_, dtype) in zip(parts, forms)]
        return restored(
            treedef.unflatten(x.astype(x.dtype if is_uniform else form[1])[()] for x, form in zip(parts, forms))
        )

    return np.concatenate([x.ravel() for x in arrays] or [np.zeros(0)]), unravel
