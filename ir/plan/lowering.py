"""Turns one stored node, with everything inlined into it, into a kernel with one effect."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from fusee.ir import dtypes, ops
from fusee.ir.dtypes import I32, U64
from fusee.ir.graph import Node
from fusee.ir.index import ZERO, Axis, Index, flatten, linear
from fusee.ir.kernel.expr import Builder, Dynamic, Expr
from fusee.ir.kernel.kernel import Check, Kernel, Store
from fusee.ir.kernel.loops import combined
from fusee.ir.layout import Layout, Shape
from fusee.ir.plan.steps import Buffer
from fusee.ir.plan.storage import box_of
from fusee.ir.source import Line

Coordinates: TypeAlias = tuple[Index, ...]
# A rule yields the operand elements that it needs and is sent each back, so that nothing recurses.
Rule: TypeAlias = Generator[tuple[Node, Coordinates], Expr, Expr]


def loop_over(shape: Shape, reduced: Sequence[int] = ()) -> tuple[tuple[Axis, ...], Coordinates]:
    """An axis for each extent above one, and the coordinates that they give."""
    axes: list[Axis] = []
    coordinates = []
    for position, extent in enumerate(shape):
        if extent > 1:
            axes.append(Axis(len(axes), extent, position in reduced))
        coordinates.append(axes[-1].index if extent > 1 else ZERO)
    return tuple(axes), tuple(coordinates)


class Lowering:
    """`memory(node)` gives the buffer that holds a node already, or None if it is to be inlined."""

    def __init__(self, builder: Builder, memory: Callable[[Node], Buffer | None]) -> None:
        self.builder, self.memory = builder, memory
        self.lines: dict[Line | None, None] = {}
        self._known: dict[tuple[Node, Coordinates], Expr] = {}

    def store(self, node: Node, buffer: Buffer) -> Kernel:
        builder, op = self.builder, node.op
        self.lines[node.line] = None
        if isinstance(op, (ops.Reduce, ops.Cumulative)):
            along = op.axes if isinstance(op, ops.Reduce) else (op.axis,)
            axes, at = loop_over(node.inputs[0].shape, along)
            kind = "reduce" if isinstance(op, ops.Reduce) else "scan"
            value = self.element(node.inputs[0], at)
            if any(axis.reduced for axis in axes):
                value = builder.make(kind, node.dtype, (value,), op.combine)
            if isinstance(op, ops.Reduce):
                at = tuple(index for axis, index in enumerate(at) if axis not in along)
        else:
            axes, at = loop_over(node.shape)
            value = self.element(node, at)
        return Kernel(axes, (Store(buffer, builder.index(flatten(at, node.shape)), value),))

    def update(self, node: Node, buffer: Buffer, in_order: bool) -> Kernel:
        """An update in place. With `in_order`, the axes along which indices may repeat are walked in order."""
        op, (_, source, *indices), builder = node.op, node.inputs, self.builder
        assert isinstance(op, ops.Update)
        self.lines[node.line] = None
        leading = len(indices[0].shape) if indices else 0
        scatters = bool(indices) and indices[0].size > 1
        axes, at = loop_over(source.shape, range(leading) if in_order and not op.unique else ())
        picked, valid = self._pick(op.layout, [self.element(index, at[:leading]) for index in indices])
        position = op.layout.position((*picked, *at[leading:]))
        value, combine = self.element(source, at), op.combine
        if combine and (op.unique or not scatters):
            value, combine = builder.call(combine, builder.load(buffer, position), value), None
        return Kernel(axes, (Store(buffer, builder.index(position), value, valid, combine, scatters),))

    def check(self, node: Node, site: int) -> Kernel:
        condition, *reported = node.inputs
        self.lines[node.line] = None
        axes, at = loop_over(condition.shape)
        report = self.element(reported[0], at) if reported else self.builder.index(flatten(at, condition.shape) + 1)
        return Kernel(axes, (Check(self.builder.const(site, I32), self.element(condition, at), report),))

    def element(self, node: Node, at: Coordinates) -> Expr:
        stack = [((node, at), self._rule(node, at))]
        answer = None
        while stack:
            try:
                wanted = stack[-1][1].send(answer)  # type: ignore[arg-type]
                answer = self._known.get(wanted)
                if answer is None:
                    stack.append((wanted, self._rule(*wanted)))
            except StopIteration as finished:
                answer = self._known[stack.pop()[0]] = finished.value
        assert answer is not None
        return answer

    def _rule(self, node: Node, at: Coordinates) -> Rule:
        builder, inputs = self.builder, node.inputs
        if buffer := self.memory(node):
            return builder.load(buffer, flatten(at, node.shape))
        if inputs:
            self.lines[node.line] = None
        match node.op:
            case ops.Elementwise(function):
                args = []
                for operand in inputs:
                    args.append((yield operand, at if operand.shape else ()))
                return builder.make(function.name, node.dtype, tuple(args))
            case ops.View(layout):
                return (yield from self._through(inputs[0], layout, at))
            case ops.Constant() as op:
                return builder.make("const", node.dtype, (), op.value.tobytes())
            case ops.Cast(dtype, bits):
                return (builder.bitcast if bits else builder.cast)((yield inputs[0], at), dtype)
            case ops.Copy():
                return (yield inputs[0], at)
            case ops.Parameter(_, number):
                return builder.make("param", node.dtype, (), number)
            case ops.Iota():
                return builder.index(at[0])
            case ops.Empty():
                return builder.const(dtypes.poison(node.dtype), node.dtype)
            case ops.Gather(layout):
                leading, indices = len(inputs[1].shape), []
                for index in inputs[1:]:
                    indices.append((yield index, at[:leading]))
                return (yield from self._through(inputs[0], layout, (*self._pick(layout, indices)[0], *at[leading:])))
            case ops.Concatenate(axis):
                return (yield from self._concatenate(inputs, axis, at))
            case ops.Update(layout):
                return (yield from self._select(node, layout, at))
            case ops.Reduce(combine, axes):
                values = []
                for steps in itertools.product(*(range(inputs[0].shape[axis]) for axis in axes)):
                    fixed, kept = dict(zip(axes, steps)), iter(at)
                    full = [ZERO + fixed[axis] if axis in fixed else next(kept) for axis in range(len(inputs[0].shape))]
                    values.append((yield inputs[0], tuple(full)))
                return combined(builder, combine, values)
        raise AssertionError(f"{node} can't be inlined")

    def _through(self, base: Node, layout: Layout, at: Coordinates) -> Rule:
        if buffer := self.memory(base):
            return self.builder.load(buffer, layout.position(at))
        return (yield base, layout.coordinates_in(base.shape, at))

    def _pick(self, layout: Layout, indices: Sequence[Expr]) -> tuple[list[Index], Expr | None]:
        """Coordinates that are always in range, and whether they are the ones that `indices` ask for."""
        builder, coordinates, conditions = self.builder, [], []
        for index, extent in zip(indices, layout.shape):
            if index.op == "index" and 0 <= index.attr.lo and index.attr.hi < extent and not index.args:
                coordinates.append(index.attr)
                continue
            wrapped = builder.call("where", builder.call("less", index, 0), builder.call("add", index, extent), index)
            conditions.append(builder.call("less", builder.cast(wrapped, U64), extent))
            coordinates.append(Dynamic(builder.call("where", conditions[-1], wrapped, 0), 0, extent - 1).index)
        return coordinates, builder.all(conditions) if conditions else None

    def _concatenate(self, parts: Sequence[Node], axis: int, at: Coordinates) -> Rule:
        position, end = at[axis], sum(part.shape[axis] for part in parts)
        result = None
        for part in reversed(parts):
            start = end - part.shape[axis]
            if position.lo < end and start <= position.hi:
                within = ZERO if part.shape[axis] == 1 else position - start
                value = yield part, (*at[:axis], within, *at[axis + 1 :])
                before = self.builder.guard(linear([(position, -1)], end - 1))
                result = value if result is None else self.builder.branch(before, value, result)
            end = start
        # No part is reached only in a region that is itself never reached.
        return result or self.builder.const(0, parts[0].dtype)

    def _select(self, node: Node, layout: Layout, at: Coordinates) -> Rule:
        builder, box = self.builder, box_of(layout, node.shape)
        assert box is not None
        guards = []
        for index, start, extent, whole in zip(at, box.start, box.extents, node.shape):
            guards += [builder.guard(index - start)] if start else []
            guards += [builder.guard(linear([(index, -1)], start + extent - 1))] if start + extent < whole else []
        inside = builder.all(guards)
        within = tuple(ZERO if axis is None else at[axis] - box.start[axis] for axis in box.axes)
        if inside.op == "const":
            return (yield (node.inputs[1], within) if inside.value else (node.inputs[0], at))
        return builder.branch(inside, (yield node.inputs[1], within), (yield node.inputs[0], at))
