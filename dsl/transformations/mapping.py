"""`vmap`: a function of single elements, applied to stacks of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusee.calling import pickling
from fusee.frontend.calls import entered
from fusee.ir.batching import Batch, batched
from fusee.ir.errors import ShapeError
from fusee.ir.graph import Linear
from fusee.tracing import context
from fusee.tracing.operands import lift
from fusee.tracing.scalars import as_size
from fusee.tracing.tracer import from_node, node_of
from fusee.transformations.regions import copies, trace_region, transformed
from fusee.values import trees
from fusee.values.containers import attributes
from fusee.values.structures import LEAF, DictOf, ObjectOf, Structure, leaf_count, paths

P = ParamSpec("P")
T = TypeVar("T")


def _axis_of_each_leaf(axes: Any, structure: Structure, name: str) -> list[Any]:
    """`axes` is a tree like `structure`, in which an int or None may stand for a whole branch."""
    if axes is None or hasattr(axes, "__index__"):
        return [axes if axes is None else operator.index(axes)] * leaf_count(structure)
    node, children = structure
    if isinstance(node, (DictOf, ObjectOf)):
        items = axes if isinstance(axes, dict) else attributes(axes)
        branches = [items[key] for key in node.keys] if set(items) >= set(node.keys) else None
    else:
        branches = list(axes) if isinstance(axes, (tuple, list)) and structure != LEAF else None
    if branches is None or len(branches) != len(children):
        raise ValueError(f"vmap's {name} must be an int, None, or a tree of them like the values, but it has {axes!r}")
    return [axis for branch, child in zip(branches, children) for axis in _axis_of_each_leaf(branch, child, name)]


@pickling.transformation
def vmap(
    fun: Callable[P, T], in_axes: Any = 0, out_axes: Any = 0, axis_name: Any = None, axis_size: int | None = None
) -> Callable[P, T]:
    """Maps `fun` over an axis of its arguments, by batching each operation rather than by a loop.

    `in_axes` gives each positional argument's axis, or None if it is shared. Keyword arguments are
    mapped over axis 0. `out_axes` says where the axis goes in the results. `fun` works on copies.
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        axes = _axis_of_each_leaf((in_axes, 0), structure, "in_axes")
        places, stacks = paths(structure, ""), {}
        for position, axis in enumerate(axes):
            if axis is not None:
                x = lift(leaves[position])
                if not -x.ndim <= axis < x.ndim:
                    raise ShapeError(
                        f"vmap can't map argument {places[position][3:]}, of shape {x.shape}, over axis {axis}. "
                        "Give it None in in_axes."
                    )
                stacks[position] = node_of(np.moveaxis(x, axis, 0))
        sizes = [x.shape[0] for x in stacks.values()] + ([as_size(axis_size)] if axis_size is not None else [])
        if not sizes or any(each != sizes[0] for each in sizes):
            found = ", ".join(f"{x.shape[0]} for argument {places[position][3:]}" for position, x in stacks.items())
            raise ShapeError(f"vmap needs one size for the mapped axis, and got {found or 'none'}. Check in_axes.")
        batch = Batch(sizes[0], is_differentiated=context.current().orders > 0)

        def of_elements(elements: list[Any]) -> Any:
            given = dict(zip(stacks, elements))
            positional, named = trees.unflatten(
                structure, (given[n] if n in given else copies(x) for n, x in enumerate(leaves))
            )
            return entered(fun)(*positional, **named)

        elements = [Linear(x.shape[1:], x.dtype, x.device) for x in stacks.values()]
        traced = trace_region(of_elements, elements, [np.float64(0)] * len(stacks))  # type: ignore[arg-type]
        (region, captured), graph = traced.closed(), context.current().graph
        outputs, flags = batched(
            graph, region, [*stacks.values(), *captured], [True] * len(stacks) + [False] * len(captured), batch
        )
        results = []
        for node, flag, axis in zip(outputs, flags, _axis_of_each_leaf(out_axes, traced.structure, "out_axes")):
            if axis is None and flag:
                raise ValueError("vmap's out_axes is None for a result that depends on a mapped argument")
            stack = from_node(node if axis is None else batch.spread(graph, node, flag), scalar=True)
            results.append(stack if axis is None else np.moveaxis(stack, 0, axis))
        return trees.unflatten(traced.structure, iter(results))

    return transformed(fun, mapped)
