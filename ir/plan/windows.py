"""What the planner asks about views."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import NamedTuple

from fusee.ir import ops, sizes
from fusee.ir.graph import Node
from fusee.ir.layout import Layout, Shape, axes_of, coordinate_map


class Box(NamedTuple):
    """A window that is a rectangular part of its base: the corner, the extents, and each window axis's base axis."""

    start: Shape
    extents: Shape
    axes: tuple[int | None, ...]


@functools.lru_cache(1024)
@sizes.tuning(False)
def box_of(layout: Layout, shape: Shape) -> Box | None:
    coordinates = coordinate_map(layout, shape)
    moving = {axis: index for axis, index in enumerate(coordinates) if index.terms}
    if not all(index.is_affine and [scale for _, scale in index.terms] == [1] for index in moving.values()):
        return None
    base_axes = {index.terms[0][0]: axis for axis, index in moving.items()}
    if len(base_axes) < len(moving):  # a diagonal
        return None
    extents = tuple(index.hi - index.lo + 1 for index in coordinates)
    return Box(tuple(index.lo for index in coordinates), extents, tuple(map(base_axes.get, axes_of(layout.shape))))


def flat_view(node: Node, stored: Container[Node]) -> tuple[Node, Layout] | None:
    """`node` as one window onto the first node under it that is stored or isn't a view, if it is one."""
    layout = None
    while node not in stored and isinstance(node.op, ops.View):
        layout = node.op.layout if layout is None else layout.within(node.op.layout)
        if layout is None:
            return None
        node = node.inputs[0]
    return (node, layout) if layout else None


def is_reshape(node: Node) -> bool:
    return isinstance(node.op, ops.View) and node.op.layout.is_whole(node.inputs[0].shape)


def under_views(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        node = node.inputs[0]
    return node


def overlaps_itself(node: Node) -> bool:
    """Whether it shows an element in several places, as sliding windows do, other than by broadcasting."""
    while isinstance(node.op, ops.View):
        if without_broadcasts(node.op.layout).may_repeat:
            return True
        node = node.inputs[0]
    return False


def without_broadcasts(layout: Layout) -> Layout:
    return layout.transpose([axis for axis, stride in enumerate(layout.strides) if stride])
