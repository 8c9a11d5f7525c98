"""Lays several elementwise kernels on one grid, so that each takes from its neighbours what the last ones stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from fusee.ir import sizes
from fusee.ir.index import Axis, Index, flatten, linear, unflatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Apply, Branch, Const, Dynamic, Expr, Guard, Load, Shifted, in_order, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store
from fusee.ir.layout import Shape
from fusee.ir.sizes import example

Point: TypeAlias = Sequence[Index]
Ranges: TypeAlias = tuple[Axis, ...]  # a kernel's axes, narrowed to where some guards hold


class OffGrid(Exception):
    """A kernel doesn't lie on the grid, or needs a value from far away."""


class _Field(NamedTuple):
    """What a buffer holds, as a value at each point of the grid."""

    shape: Shape
    origin: Shape
    value: Expr


def is_plain(kernel: Kernel) -> bool:
    """Whether it stores one element at each point, and no data chooses what it loads."""
    if kernel.reduced or kernel.limits or kernel.inners or kernel.has_checks or kernel.effects[1:]:
        return False
    store, atoms = kernel.stores[0], [atom for index in kernel.indices for atom in index.variables()]
    is_chosen = any(isinstance(atom, Dynamic) and atom.expr.axes for atom in atoms)
    return not (store.mask or store.combine or store.scatters or is_chosen)


def grid_of(kernel: Kernel) -> Shape:
    """The shape of the largest array that it goes through in order, and nearly covers."""
    shapes = [shape for access in kernel.accesses if (shape := _shape_under(access, kernel.axes))]
    covered = [shape for shape in shapes if example(math.prod(shape)) < 2 * example(kernel.size)]
    return max(covered, key=lambda shape: example(math.prod(shape)), default=())


def _shape_under(access: Access, axes: Sequence[Axis]) -> Shape:
    strides = [access.buffer.size, *map(index_of(access.address).stride, axes)]
    if min(map(example, strides)) < 1 or not sizes.always_equal(strides[-1], 1):
        return ()
    pairs = list(zip(strides, strides[1:]))
    if not all(sizes.always_divides(inner, outer) for outer, inner in pairs):
        return ()
    shape = tuple(sizes.whole_times(outer, inner) for outer, inner in pairs)
    return shape if all(example(whole) >= example(axis.extent) for whole, axis in zip(shape, axes)) else ()


class Grid:
    def __init__(self, shape: Shape, builder: Builder, widest_shift: int) -> None:
        self.shape, self.builder, self.widest_shift = shape, builder, widest_shift
        self.axes = tuple(Axis(number, extent) for number, extent in enumerate(shape))
        self.written: dict[Buffer, _Field] = {}

    def kernel(self, stored: Iterable[Buffer]) -> Kernel:
        """That stores what those buffers have come to hold."""
        return Kernel(self.axes, tuple(map(self._store, stored)))

    def _store(self, buffer: Buffer) -> Store:
        shape, origin, value = self.written[buffer]
        address = flatten([axis.index - start for axis, start in zip(self.axes, origin)], shape)
        inside = self._inside(origin, shape)
        return Store(buffer, self.builder.index(address), value, None if isinstance(inside, Const) else inside)

    def add(self, kernel: Kernel) -> None:
        """It must be plain. Nothing changes if this raises `OffGrid`."""
        (store,) = kernel.stores
        old = self.field_of(store.buffer)
        point = _point_of(store, old, kernel.axes) if old else self._place_of_new(kernel)
        if not self._holds(point, kernel):
            raise OffGrid
        origin, shape = tuple(index.lo for index in point), tuple(index.hi - index.lo + 1 for index in point)
        inside = self._inside(origin, shape)
        value = _Placed(self, kernel, point, inside).value
        if old:
            value = self.builder.branch(inside, value, self.near(store.buffer, (0,) * len(self.axes)))
        elif index_of(store.address) != flatten([index - index.lo for index in point], shape):
            raise OffGrid
        elif not sizes.always_equal(store.buffer.size, kernel.size):
            raise OffGrid
        self.written[store.buffer] = old._replace(value=value) if old else _Field(shape, origin, value)

    def field_of(self, buffer: Buffer) -> _Field | None:
        if buffer in self.written or not sizes.always_equal(buffer.size, math.prod(self.shape)):
            return self.written.get(buffer)
        loaded = self.builder.load(buffer, flatten([axis.index for axis in self.axes], self.shape))
        return _Field(self.shape, (0,) * len(self.axes), loaded)

    def near(self, buffer: Buffer, steps: tuple[int, ...]) -> Expr:
        """Even with no steps, a shift keeps a computed value from being computed again."""
        field = self.field_of(buffer)
        assert field
        if buffer not in self.written and not any(steps):
            return field.value
        return self.builder.add(Shifted(field.value.dtype, (field.value,), steps))

    def _holds(self, point: Point, kernel: Kernel) -> bool:
        """Whether it is a box in the grid, with each axis of the kernel along one of the grid's."""
        terms = [term for index in point for term in index.terms]
        if any(index.terms[1:] for index in point) or len(terms) != len(kernel.axes):
            return False
        if set(terms) != {(axis, 1) for axis in kernel.axes}:
            return False
        return all(0 <= index.lo and index.hi < extent for index, extent in zip(point, self.shape))

    def _place_of_new(self, kernel: Kernel) -> Point:
        """In the middle of what it loads, where it needs the fewest shifts."""
        points = [_point_of(x, field, kernel.axes) for x in kernel.loads if (field := self.field_of(x.buffer))]
        if points := [point for point in points if self._holds(point, kernel)]:
            return [sorted(column, key=lambda x: example(x.offset))[len(column) // 2] for column in zip(*points)]
        if len(kernel.axes) != len(self.axes):
            raise OffGrid
        return [axis.index for axis in kernel.axes]

    def _inside(self, origin: Shape, shape: Shape) -> Expr:
        guards = []
        for axis, start, extent in zip(self.axes, origin, shape):
            guards += [axis.index - start, linear([(axis.index, -1)], start + extent - 1)]
        return self.builder.all([self.builder.guard(each) for each in guards])

    def steps_between(self, here: Point, there: Point) -> tuple[int, ...] | None:
        """If they are few, perhaps by way of the other edge."""
        steps = []
        for start, end, extent in zip(here, there, self.shape):
            distance = end - start
            ways = [way for way in (distance.offset + turn * extent for turn in (0, -1, 1)) if not sizes.is_open(way)]
            if distance.terms or not ways or abs(step := min(ways, key=abs)) > self.widest_shift:
                return None
            steps.append(step)
        return tuple(steps)


def _within(index: Index, ranges: Ranges) -> Index:
    narrowed = {axis.number: axis.index for axis in ranges}
    return index.substitute(lambda atom: narrowed[atom.number] if isinstance(atom, Axis) else None)


def _point_of(access: Access, field: _Field, ranges: Ranges) -> Point:
    coordinates = unflatten(_within(index_of(access.address), ranges), field.shape)
    return [index + start for index, start in zip(coordinates, field.origin)]


class _Placed:
    """A kernel's value at the grid's points. Which neighbour a load means depends on the guards around it."""

    def __init__(self, grid: Grid, kernel: Kernel, point: Point, inside: Expr) -> None:
        self.grid, self.builder, self.point, self.inside = grid, grid.builder, point, inside
        moved = {atom: axis.index - index.offset for axis, index in zip(grid.axes, point) for atom, _ in index.terms}
        self._moved = {atom: index for atom, index in moved.items() if isinstance(atom, Axis)}
        self._rewriters: dict[Ranges, Rewriter] = {}
        self.value = self._under(kernel.stores[0].value, kernel.axes)

    def _under(self, root: Expr, ranges: Ranges) -> Expr:
        rewriter = self._rewriters.setdefault(ranges, Rewriter(self.builder, self._moved))

        def operands(expr: Expr) -> Sequence[Expr]:
            return () if expr in rewriter.new else expr.args[:1] if isinstance(expr, Branch) else expr.args

        for expr in in_order([root], operands):
            if expr in rewriter.new:
                continue
            if isinstance(expr, Branch):
                rewriter.new[expr] = self._branch(expr, rewriter.new[expr.args[0]], ranges)
            elif isinstance(expr, Load):
                rewriter.new[expr] = self._load(expr, rewriter.visit(expr), ranges)
            else:
                rewriter.visit(expr)
        return rewriter.new[root]

    def _branch(self, branch: Branch, condition: Expr, ranges: Ranges) -> Expr:
        guards = list(_guards(branch.args[0]))
        opposite = [] if guards[1:] else [linear([(guard, -1)], -1) for guard in guards]
        cases = zip(branch.args[1:], (_narrowed(ranges, guards), _narrowed(ranges, opposite)))
        arms = [self._under(arm, narrowed) for arm, narrowed in cases if narrowed is not None]
        return self.builder.branch(condition, arms[0], arms[-1])

    def _load(self, load: Load, moved: Expr, ranges: Ranges) -> Expr:
        if field := self.grid.field_of(load.buffer):
            here = [_within(index, ranges) for index in self.point]
            if (steps := self.grid.steps_between(here, _point_of(load, field, ranges))) is not None:
                return self.grid.near(load.buffer, steps)
        if load.buffer in self.grid.written:
            raise OffGrid
        return self.builder.branch(self.inside, moved, self.builder.const(0, load.dtype)) if load.axes else moved


def _guards(condition: Expr) -> Iterator[Index]:
    if isinstance(condition, Guard):
        yield index_of(condition.args[0])
    else:
        assert isinstance(condition, Apply) and condition.function == "bitwise_and", "a branch tests only guards"
        yield from (index for each in condition.args for index in _guards(each))


def _narrowed(ranges: Ranges, guards: Iterable[Index]) -> Ranges | None:
    """None if no point is left."""
    axes = {axis.number: axis for axis in ranges}
    for guard in guards:
        (atom, scale), *others = guard.terms
        if not others and isinstance(atom, Axis) and not sizes.is_open(scale) and abs(scale) == 1:
            old = axes[atom.number]
            lo, hi = (max(old.lo, -guard.offset), old.hi) if scale > 0 else (old.lo, min(old.hi, guard.offset))
            if hi < lo:
                return None
            axes[atom.number] = Axis(atom.number, hi - lo + 1, start=lo)
    return tuple(axes.values())
