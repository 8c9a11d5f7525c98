"""Finds the axes along which only a run-time length of a value is needed, so that its kernel can stop there.

It starts from what ignores the padding: a `where` on a `Live` mask, and a write through a `Span`.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from fusee.ir import dtypes, ops
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import axes_of, coordinate_map
from fusee.ir.simplify import uniform_value

Lengths: TypeAlias = dict[int, Node]  # by axis


class Demand:
    def __init__(self, graph: Graph) -> None:
        self._needed: dict[Node, Lengths] = {}
        if not any(isinstance(node.op, (ops.Live, ops.Span, ops.Length)) for node in graph.nodes):
            return
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._needed = {node: {} for node in graph.roots}
        for node in reversed(graph.nodes):
            for position, operand in enumerate(node.inputs):
                lengths = self._of_operand(node, position)
                self._needed[operand] = dict(lengths.items() & self._needed.get(operand, lengths).items())

    def of_value(self, node: Node, at_once: bool = True) -> Lengths:
        """With `at_once`, only the lengths that have been worked out by the time that it is."""
        lengths = self._of_operand(node, 0) if isinstance(node.op, ops.Trim) else self._needed.get(node, {})
        return self._known_by(node, lengths) if at_once else lengths

    def of_operand(self, node: Node, position: int) -> Lengths:
        """For a kernel that runs over an operand's elements, as those of a reduction, an update and a check do."""
        return self._known_by(node, self._of_operand(node, position)) if self._needed else {}

    def _known_by(self, node: Node, lengths: Lengths) -> Lengths:
        return {axis: length for axis, length in lengths.items() if self._positions[length] < self._positions[node]}

    def _of_operand(self, node: Node, position: int) -> Lengths:
        own, operand = self._needed.get(node, {}), node.inputs[position]
        match op := node.op:
            case ops.Assert():
                return outside_is(node.inputs[0], True) if operand.shape else {}
            case ops.Reduce():
                kept = [axis for axis in range(len(operand.shape)) if axis not in op.axes]
                ignored = outside_is(operand, dtypes.identity(op.combine, node.dtype))
                return {kept[axis]: length for axis, length in own.items()} | {
                    a: ignored[a] for a in op.axes if a in ignored
                }
            case ops.Update() if position and node.inputs[2:]:
                return _dropped(node, op)
            case ops.Update() if not position:
                return own
            case ops.Gather() if position:
                return {axis: length for axis, length in own.items() if axis < len(operand.shape)}
            case ops.View():
                return {base: own[axis] for base, axis in _same_axes(node, op).items() if axis in own}
            case ops.Elementwise() if op.function.name == "where" and position == 1 and operand.shape:
                return own | _live_part(node.inputs[0])
            case ops.Entry(function=str()) if position == 0 and isinstance(node.inputs[1].op, ops.Length):
                return {len(operand.shape) - 1: node.inputs[1]}
            case ops.Trim(axes) if not position:
                return own | dict(zip(axes, node.inputs[1:]))
            case ops.Matmul() if len(node.shape) == 2:
                terms = outside_is(node.inputs[0], 0).get(1)
                inner = {1 - position: terms} if terms and terms is outside_is(node.inputs[1], 0).get(0) else {}
                return inner if position or 0 not in self._known_by(node, own) else inner | {0: own[0]}
            case ops.Cumulative():
                return own
        return own if op.is_pointwise and operand.shape else {}


def _same_axes(view: Node, op: ops.View) -> dict[int, int]:
    """For each of its operand's axes that it shows from the start, its own axis."""
    own = {axis.index: axis.number for axis in axes_of(view.shape) if axis.extent > 1}
    coordinates = coordinate_map(op.layout, view.inputs[0].shape)
    return {base: own[index] for base, index in enumerate(coordinates) if index in own}


def _through_view(view: Node, op: ops.View, lengths: Lengths) -> Lengths:
    return {axis: lengths[base] for base, axis in _same_axes(view, op).items() if base in lengths}


def _live_part(mask: Node) -> Lengths:
    """Past these lengths the mask is false."""
    match op := mask.op:
        case ops.Live():
            return {0: mask.inputs[0]}
        case ops.View():
            return _through_view(mask, op, _live_part(mask.inputs[0]))
        case ops.Elementwise() if op.function.name == "bitwise_and":
            return _live_part(mask.inputs[0]) | _live_part(mask.inputs[1])
    return {}


def outside_is(node: Node, value: object) -> Lengths:
    """Past these lengths every element equals `value`."""
    match op := node.op:
        case ops.Span() if op.extent == value:
            return {0: node.inputs[2]}
        case ops.View():
            return _through_view(node, op, outside_is(node.inputs[0], value))
        case ops.Copy():
            return outside_is(node.inputs[0], value)
        case ops.Cast() if not op.bits and value in (0, 1):
            return outside_is(node.inputs[0], value)
        case ops.Elementwise() if op.function.name == "where" and _is_all(node.inputs[2], value):
            return _live_part(node.inputs[0])
    return {}


def _is_all(node: Node, value: object) -> bool:
    uniform = uniform_value(node)
    return uniform is not None and np.array_equal(uniform, value, equal_nan=True)


def _dropped(update: Node, op: ops.Update) -> Lengths:
    lengths: Lengths = {}
    for index, extent in zip(update.inputs[2:], op.layout.shape):
        lengths |= outside_is(index, extent)
    return lengths
