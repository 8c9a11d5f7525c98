"""Turns one stored node, with everything inlined into it, into a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from fusee.ir import dtypes, ops
from fusee.ir.dtypes import BOOL, I32, U64
from fusee.ir.graph import Node
from fusee.ir.index import FIRST_INNER, ZERO, Axis, Index, flatten, linear
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import (
    INNER,
    Apply,
    CallParameter,
    Const,
    Dot,
    Dynamic,
    Expr,
    IndexValue,
    Joined,
    LoopCounter,
    Parameter,
    Reduce,
    Scan,
    Total,
)
from fusee.ir.kernel.kernel import Check, Effect, Kernel, Store
from fusee.ir.kernel.loops import combined, steps_along, term_at
from fusee.ir.kernel.networks import sorted_positions, sorted_values
from fusee.ir.kernel.tiles import in_tile_order
from fusee.ir.layout import Layout, Shape
from fusee.ir.plan.demand import Demand, Lengths
from fusee.ir.plan.versions import Version
from fusee.ir.plan.windows import box_of, under_views
from fusee.ir.source import Line

Coordinates: TypeAlias = tuple[Index, ...]
Result = TypeVar("Result")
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


class Inliner:
    """`memory(node)` gives what holds a node already, or None if it is to be inlined."""

    def __init__(
        self, builder: Builder, memory: Callable[[Node], Version | None], demand: Demand, looped: Container[Node]
    ) -> None:
        """The reductions that are `looped` are inner loops, and the others are unrolled."""
        self.builder, self.memory, self.demand, self.looped = builder, memory, demand, looped
        self.lines: dict[Line | None, None] = {}
        self.read: dict[Version, None] = {}
        self._lengths: dict[Index, Node] = {}  # of the kernel's axes that stop at one
        self._limits: dict[Axis, int | Buffer] = {}
        self._known: dict[tuple[Node, Coordinates], Expr] = {}

    def _loop_over(
        self, shape: Shape, lengths: Lengths, reduced: Sequence[int] = ()
    ) -> tuple[tuple[Axis, ...], Coordinates]:
        axes, at = loop_over(shape, reduced)
        self._lengths = {at[position]: length for position, length in lengths.items() if shape[position] > 1}
        for axis in (axis for axis in axes if axis.index in self._lengths):
            version = self.memory(self._lengths[axis.index])
            assert version is not None
            self.read[version], self._limits[axis] = None, version.buffer
        return axes, at

    def _kernel(self, axes: tuple[Axis, ...], *effects: Effect) -> Kernel:
        return Kernel(axes, effects, limits=self._limits)

    def store(self, node: Node, buffer: Buffer) -> Kernel:
        self.lines[node.line] = None
        match node.op:
            case ops.Dot() | ops.Total():
                axes, at = loop_over(node.shape)
                value = self.element(node, at)
            case ops.Reduce(combine, along):
                axes, at = self._loop_over(node.inputs[0].shape, self.demand.of_operand(node, 0), along)
                value = self._total(Reduce, combine, self.element(node.inputs[0], at), axes)
                at = tuple(index for axis, index in enumerate(at) if axis not in along)
            case ops.Cumulative(combine, axis):
                axes, at = self._loop_over(node.shape, self.demand.of_value(node), [axis])
                value = self._total(Scan, combine, self.element(node.inputs[0], at), axes)
            case ops.Sorted() as op:
                return self._sorting(node, op, buffer)
            case _:
                axes, at = self._loop_over(node.shape, self.demand.of_value(node))
                value = self.element(node, at)
        return self._kernel(axes, Store(buffer, self.builder.index(flatten(at, node.shape)), value))

    def _sorting(self, node: Node, op: ops.Sorted, buffer: Buffer) -> Kernel:
        """Each point takes a whole row."""
        axes, at = loop_over((*node.shape[: op.axis], *node.shape[op.axis + 1 :]))
        row = [(*at[: op.axis], ZERO + step, *at[op.axis :]) for step in range(node.shape[op.axis])]
        sort = sorted_positions if op.gives_positions else sorted_values
        values = sort(self.builder, [self.element(node.inputs[0], place) for place in row])
        addresses = [self.builder.index(flatten(place, node.shape)) for place in row]
        return self._kernel(axes, *(Store(buffer, address, value) for address, value in zip(addresses, values)))

    def _total(self, kind: type[Reduce | Scan], combine: str, term: Expr, axes: Sequence[Axis]) -> Expr:
        return self.builder.add(kind(term.dtype, (term,), combine)) if any(axis.reduced for axis in axes) else term

    def update(self, node: Node, base: Version, in_order: bool) -> Kernel:
        """An update in place. With `in_order`, the axes along which indices may repeat are walked in order."""
        op, (_, source, *indices), builder = node.op, node.inputs, self.builder
        assert isinstance(op, ops.Update)
        self.lines[node.line] = None
        leading = len(indices[0].shape) if indices else 0
        ordered = range(leading) if in_order and not op.unique else ()
        axes, at = self._loop_over(source.shape, self.demand.of_operand(node, 1), ordered)
        picked, valid = self._run(self._pick(op.layout, indices, at[:leading]))
        is_slice = op.unique and valid is None and any(isinstance(under_views(x).op, ops.Span) for x in indices)
        scatters = bool(indices) and indices[0].size > 1 and not is_slice
        position = op.layout.position((*picked, *at[leading:]))
        value, combine = self.element(source, at), op.combine
        if combine and (op.unique or not scatters):
            value, combine = builder.call(combine, self._load(base, position), value), None
        return self._kernel(axes, Store(base.buffer, builder.index(position), value, valid, combine, scatters))

    def check(self, node: Node, site: int) -> Kernel:
        condition, *reported = node.inputs
        self.lines[node.line] = None
        axes, at = self._loop_over(condition.shape, self.demand.of_operand(node, 0))
        builder, holds = self.builder, self.element(condition, at)
        position = builder.index(flatten(at, condition.shape) + 1)
        reports = [self.element(value, at) for value in reported]
        if isinstance(node.op, ops.Raise):  # each site keeps its least report, so all must start with the position
            halves = [
                builder.call("bitwise_and", builder.call("right_shift", x, n), 2**32 - 1)
                for x in reports
                for n in (0, 32)
            ]
            reports = [position, *(builder.call("add", builder.call("left_shift", position, 32), x) for x in halves)]
        checks = [Check(builder.const(site + n, I32), holds, report) for n, report in enumerate(reports or [position])]
        return self._kernel(axes, *checks)

    def element(self, node: Node, at: Coordinates) -> Expr:
        return self._run(self._rule(node, at))

    def _run(self, rule: Generator[tuple[Node, Coordinates], Expr, Result]) -> Result:
        stack: list[tuple[Any, Any]] = [(None, rule)]
        answer: Any = None
        while stack:
            try:
                wanted = stack[-1][1].send(answer)
                answer = self._known.get(wanted)
                if answer is None:
                    stack.append((wanted, self._rule(*wanted)))
            except StopIteration as finished:
                answer = self._known[stack.pop()[0]] = finished.value
        return answer

    def _load(self, version: Version, position: Index) -> Expr:
        self.read[version] = None
        return self.builder.load(version.buffer, position)

    def _rule(self, node: Node, at: Coordinates) -> Rule:
        builder, inputs = self.builder, node.inputs
        if version := self.memory(node):
            return self._load(version, flatten(at, node.shape))
        if not inputs:
            return self._source(node, at)
        self.lines[node.line] = None
        match node.op:
            case ops.Elementwise(function):
                args = []
                for operand in inputs:
                    args.append((yield operand, at if operand.shape else ()))
                return builder.add(Apply(node.dtype, tuple(args), function.name))
            case ops.View(layout):
                return (yield from self._through(inputs[0], layout, at))
            case ops.Cast(dtype, bits):
                return (builder.bitcast if bits else builder.cast)((yield inputs[0], at), dtype)
            case ops.Copy() | ops.InRange() | ops.Trim():
                return (yield inputs[0], at)
            case ops.Live():
                return (yield from self._is_live(at[0], inputs[0]))
            case ops.Span(_, extent):
                start, step = (yield inputs[0], ()), (yield inputs[1], ())
                index = builder.call("add", start, builder.call("multiply", step, builder.index(at[0])))
                return builder.call("where", (yield from self._is_live(at[0], inputs[2])), index, extent)
            case ops.Gather(layout):
                return (yield from self._gather(node, layout, at))
            case ops.Concatenate(axis):
                return (yield from self._concatenate(inputs, axis, at))
            case ops.Update(layout):
                return (yield from self._select(node, layout, at))
            case ops.Dot():
                return (yield from self._dot(node, at))
            case ops.Join():
                return builder.add(
                    Joined(node.dtype, ((yield inputs[0], at), (yield inputs[1], at), (yield inputs[2], at)))
                )
            case ops.Reduce(combine, (along,)) if self._is_looped(node):
                return (yield from self._inner_total(inputs[0], combine, along, at))
            case ops.Reduce() as op:
                return (yield from self._unrolled(inputs[0], op, at))
        raise AssertionError(f"{node} can't be inlined")

    def _source(self, node: Node, at: Coordinates) -> Expr:
        match node.op:
            case ops.Constant() as op:
                return self.builder.add(Const(node.dtype, (), op.value.tobytes()))
            case ops.Parameter(_, number):
                return self.builder.add(Parameter(node.dtype, (), CallParameter(number)))
            case ops.Extent(size):
                return self.builder.index(ZERO + size)
            case ops.Trip(loop):
                return self.builder.add(Parameter(node.dtype, (), LoopCounter(loop)))
            case ops.Iota():
                return self.builder.index(at[0])
            case ops.Empty():
                return self.builder.const(dtypes.poison(node.dtype), node.dtype)
        raise AssertionError(f"{node} can't be inlined")

    def _through(self, base: Node, layout: Layout, at: Coordinates) -> Rule:
        if version := self.memory(base):
            return self._load(version, layout.position(at))
        return (yield base, layout.coordinates_in(base.shape, at))

    def _gather(self, node: Node, layout: Layout, at: Coordinates) -> Rule:
        leading = len(node.inputs[1].shape)
        picked, _ = yield from self._pick(layout, node.inputs[1:], at[:leading])
        return (yield from self._through(node.inputs[0], layout, (*picked, *at[leading:])))

    def _dot(self, node: Node, at: Coordinates) -> Rule:
        (a, b), (*batch, row, column) = node.inputs, at
        axis = _inner_axis(a.shape[-1], at)
        left = self._varying((yield a, (*batch, row, axis.index)), row + axis.index)
        right = self._varying((yield b, (*batch, axis.index, column)), column + axis.index)
        return self.builder.add(Dot(node.dtype, in_tile_order(left, right, _axis_around(at)), axis))

    def _varying(self, operand: Expr, position: Index) -> Expr:
        """A tile's sides are told from the axes that its operands vary with, so a broadcast one must seem to."""
        builder, index = self.builder, self.builder.index(position)
        if not index.axes & ~operand.axes:
            return operand
        never = builder.const(isinstance(operand, Const) and not operand.value, operand.dtype)
        return builder.call("where", builder.call("less", index, 0), never, operand)

    def _is_looped(self, reduction: Node) -> bool:
        return isinstance(reduction.op, ops.Total) or reduction in self.looped

    def _inner_total(self, terms: Node, combine: str, along: int, at: Coordinates) -> Rule:
        axis = _inner_axis(terms.shape[along], at)
        term = yield terms, (*at[:along], axis.index, *at[along:])
        return self.builder.add(Total(terms.dtype, (term,), axis, combine))

    def _unrolled(self, terms: Node, op: ops.Reduce, at: Coordinates) -> Rule:
        values = []
        extents = [terms.shape[axis] for axis in op.axes]
        for steps in itertools.product(*(enumerate(steps_along(extent)) for extent in extents)):
            fixed, kept = {axis: place for axis, (_, place) in zip(op.axes, steps)}, iter(at)
            full = [ZERO + fixed[axis] if axis in fixed else next(kept) for axis in range(len(terms.shape))]
            value = yield terms, tuple(full)
            for (step, _), extent in zip(steps, extents):
                value = term_at(self.builder, op.combine, value, step, extent)
            values.append(value)
        return combined(self.builder, op.combine, values)

    def _is_live(self, position: Index, length: Node) -> Rule:
        if self._lengths.get(position) is length:
            return self.builder.const(True, BOOL)
        return self.builder.call("less", self.builder.index(position), (yield length, ()))

    def _proved(
        self, index: Node, at: Coordinates, extent: int
    ) -> Generator[tuple[Node, Coordinates], Expr, Index | None]:
        """The coordinate, if the index is known to be in range."""
        while isinstance(view := index.op, ops.View) and not self.memory(index):
            index, at = index.inputs[0], view.layout.coordinates_in(index.inputs[0].shape, at)
        match index.op:
            case ops.InRange() as op if op.extent <= extent:
                return _in_range((yield index, at), extent)
            case ops.Span() as op if op.extent <= extent and self._lengths.get(at[0]) is index.inputs[2]:
                if self.memory(index):  # its operands have been overwritten
                    return None
                start, step = (yield index.inputs[0], ()), (yield index.inputs[1], ())
                if isinstance(step, Const):
                    return _in_range(start, extent) + at[0] * int(step.value)
                return _in_range((yield index, at), extent)
        return None

    def _pick(
        self, layout: Layout, indices: Sequence[Node], at: Coordinates
    ) -> Generator[tuple[Node, Coordinates], Expr, tuple[list[Index], Expr | None]]:
        """Coordinates that are always in range (zero for a bad index), and whether all the indices were good."""
        builder, coordinates, conditions = self.builder, [], []
        proved, values = [], []
        for node, extent in zip(indices, layout.shape):
            proved.append((yield from self._proved(node, at, extent)))
            values.append(None if proved[-1] else (yield node, at))
        for known, index, extent in zip(proved, values, layout.shape):
            if known or index is None:
                coordinates.append(known or ZERO)
                continue
            if isinstance(index, IndexValue) and not index.args and 0 <= index.index.lo and index.index.hi < extent:
                coordinates.append(index.index)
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
        if isinstance(inside, Const):
            return (yield (node.inputs[1], within) if inside.value else (node.inputs[0], at))
        return builder.branch(inside, (yield node.inputs[1], within), (yield node.inputs[0], at))


def _axis_around(at: Coordinates) -> Axis | None:
    """The innermost inner axis that moves the coordinates."""
    axes = [atom for index in at for atom in index.variables() if isinstance(atom, Axis) and atom.bit & INNER]
    return max(axes, key=lambda axis: axis.number, default=None)


def _inner_axis(extent: int, at: Coordinates) -> Axis:
    """Reductions at one depth have the same axis, so that they share their terms."""
    around = _axis_around(at)
    return Axis(around.number + 2 if around else FIRST_INNER, extent)


def _in_range(value: Expr, extent: int) -> Index:
    return ZERO + int(value.value) if isinstance(value, Const) else Dynamic(value, 0, extent - 1).index
