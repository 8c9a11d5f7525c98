"""Prints time-tiled stencils. `ir/kernel/halos.py` describes their tiles.

A shift across lanes is a gather. Along the walked axis, each value is computed as many rows ahead as its users need,
and those that need an earlier row take it from a window of registers.
"""

from __future__ import annotations

import collections
import math
from dataclasses import replace

from fusee.backends.triton.blocks import Blocks, Side
from fusee.backends.triton.frame import Frame, digits_of
from fusee.backends.triton.spelling import triton_type
from fusee.backends.triton.statements import StatementPrinter
from fusee.ir.dtypes import BOOL, I32, DType
from fusee.ir.index import ZERO, Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Coordinate, Expr, Load, Shifted, Variable
from fusee.ir.kernel.halos import HaloTile
from fusee.ir.kernel.kernel import Kernel, Store, bits, operands
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.statements import Statement, results_of
from fusee.ir.kernel.verifier import verify


def blocks_for(kernel: Kernel, tile: HaloTile) -> Blocks:
    across = [axis for axis, span in zip(kernel.axes, tile.spans) if axis.number != tile.walked and span.length > 1]
    return Blocks((Side(tuple(across), tile.lanes),), tile.warps, vectors=False, halo_tile=tile)


def print_kernel(frame: Frame, fast_math: bool) -> None:
    assert frame.blocks.halo_tile
    _Printer(frame, frame.blocks.halo_tile, fast_math).print()


class _Rows:
    """The kernel with no shifts left, for one trip of the walk. A lead is a number of rows ahead of the stores."""

    def __init__(self, kernel: Kernel, walked: int | None, across: tuple[Axis, ...], early: int) -> None:
        """What is loaded for several rows comes `early` rows before it is needed."""
        self.builder, self.walked, self.across, self.early = Builder(), walked, across, early
        self.source = kernel.replacing(kernel.shifts, self._one_way_at_a_time)
        self.axes: dict[int, Axis] = {}  # for each lead
        self.gathers: dict[tuple[int, ...], str] = {}  # the name of the lanes to take from, for some steps
        self.windows: dict[Buffer, int] = {}  # their depths
        self._rewriters: dict[int, Rewriter] = {}
        self._kept: list[Store] = []
        self._held = {shift.args[0] for shift in self.source.shifts}
        wanted = self._wanted_leads()
        for expr in self.source.exprs:
            self._rewrite(expr, wanted[expr])
        stores = [self._owned(store.rebuilt(self._at(0).new)) for store in self.source.stores]
        self.kernel = replace(kernel, effects=(*self._kept, *stores))

    def _rows_of(self, expr: Expr) -> int:
        return expr.steps[self.walked] if isinstance(expr, Shifted) and self.walked is not None else 0

    def _lanes_of(self, shift: Shifted) -> tuple[int, ...]:
        moves = shift.axes & bits(self.across)
        return tuple(step if moves & Axis(number, 2).bit else 0 for number, step in enumerate(shift.steps))

    def _one_way_at_a_time(self, builder: Builder, shift: Expr) -> Expr:
        """Across first, so that the rows of a window share one gather."""
        if not (isinstance(shift, Shifted) and self._rows_of(shift) and any(lanes := self._lanes_of(shift))):
            return shift
        rows = tuple(step if number == self.walked else 0 for number, step in enumerate(shift.steps))
        return builder.add(Shifted(shift.dtype, (builder.add(Shifted(shift.dtype, shift.args, lanes)),), rows))

    def _wanted_leads(self) -> dict[Expr, set[int]]:
        wanted = collections.defaultdict(set, {root: {0} for root in operands(self.source.effects)})
        for expr in reversed(self.source.exprs):
            if expr in self._held and isinstance(expr, Load):
                wanted[expr].add(max(wanted[expr]) + self.early)
            leads = [max(wanted[expr])] if expr in self._held else wanted[expr]
            for arg in expr.args:
                wanted[arg].update(lead + self._rows_of(expr) for lead in leads)
        return wanted

    def _at(self, lead: int) -> Rewriter:
        if lead not in self._rewriters:
            moved = {}
            if self.walked is not None:
                axis = self.source.axes[self.walked]
                self.axes[lead] = Axis(len(self.source.axes) + len(self.axes), axis.extent)
                moved[axis] = self.axes[lead].index
            self._rewriters[lead] = Rewriter(self.builder, moved)
        return self._rewriters[lead]

    def _variable(self, dtype: DType, name: str, lead: int | None = None) -> Expr:
        axes = [*self.across, *([self.axes[lead]] if lead in self.axes else [])]
        return self.builder.add(Variable(dtype, tuple(self.builder.add(Coordinate(I32, (), x)) for x in axes), name))

    def _rewrite(self, expr: Expr, leads: set[int]) -> None:
        for lead in [max(leads)] if expr in self._held else leads:
            if isinstance(expr, Shifted):
                self._at(lead).new[expr] = self._shifted(expr, self._at(lead + self._rows_of(expr)).new[expr.args[0]])
            else:
                self._at(lead).visit(expr)
        if expr in self._held:
            self._hold(expr, leads)

    def _shifted(self, shift: Shifted, value: Expr) -> Expr:
        if not any(steps := self._lanes_of(shift)):
            return value
        name = self.gathers.setdefault(steps, f"neighbour{len(self.gathers)}")
        return self.builder.call("gather", self._variable(I32, name), value)

    def _hold(self, expr: Expr, leads: set[int]) -> None:
        """As an effect, it is computed in every lane, even if only one arm of a branch uses it."""
        newest, window = max(leads), Buffer(expr.dtype, 1, "", "local", f"window{len(self.windows)}")
        self.windows[window] = newest - min(leads)
        self._kept.append(Store(window, self.builder.index(ZERO), self._at(newest).new[expr]))
        for lead in leads - {newest}:
            self._at(lead).new[expr] = self._variable(expr.dtype, f"{window.label}_{newest - lead}", newest)

    def _owned(self, store: Store) -> Store:
        owned = self._variable(BOOL, "owned", 0)
        return store._replace(mask=self.builder.call("bitwise_and", owned, store.mask) if store.mask else owned)


class _Printer:
    def __init__(self, frame: Frame, tile: HaloTile, fast_math: bool) -> None:
        self.frame, self.tile, self.line, self.across = frame, tile, frame.line, frame.blocks.sides[0].axes
        self.rows = _Rows(frame.kernel, tile.walked, self.across, 0 if tile.walked is None else frame.gpu.early_rows)
        self.printer = StatementPrinter(frame, {}, fast_math)

    def print(self) -> None:
        statements = schedule(self.rows.kernel, self.frame.index_type)
        verify(statements)
        self._open_tile()
        if self.tile.walked is None:
            self.line("owned = lane_owned")
            self._print_trip(statements)
            return
        moving = bits(list(self.rows.axes.values()))
        fixed = [each for each in statements if (found := results_of(each)) and not found[0].axes & moving]
        self.printer.print(fixed, None)
        self._walk(self.frame.kernel.axes[self.tile.walked], [each for each in statements if each not in fixed])

    def _open_tile(self) -> None:
        axes, spans, line = self.frame.kernel.axes, self.tile.spans, self.line
        self.frame.begin()
        for axis, span, digit in zip(axes, spans, digits_of("program", self.tile.counts([x.extent for x in axes]))):
            name = f"{axis}_first" if axis in self.across or axis.number == self.tile.walked else axis
            line(f"{name} = {digit} * {span.owned}")
        lengths = [spans[axis.number].length for axis in self.across]
        line(f"lane = tl.arange(0, {self.tile.lanes})")
        tests = [f"(lane < {math.prod(lengths)})"]
        for axis, digit, length in zip(self.across, digits_of("lane", lengths), lengths):
            before, owned, _ = spans[axis.number]
            line(f"{axis}_lane = {digit} % {length}")
            line(f"{axis} = {axis}_first + {axis}_lane - {before}")
            tests += [f"({axis}_lane >= {before})", f"({axis}_lane < {before + owned})"]
            tests.append(self.frame.fresh("inside", f"{axis} < {axis.extent}"))
            self._wrap(axis)
        line(f"lane_owned = {' & '.join(tests)}")
        for steps, name in self.rows.gathers.items():
            terms = [
                f"({axis}_lane + {steps[axis.number] % length}) % {length} * {math.prod(lengths[position + 1 :])}"
                for position, (axis, length) in enumerate(zip(self.across, lengths))
            ]
            line(f"{name} = {' + '.join(terms)}")

    def _wrap(self, axis: Axis) -> None:
        self.line(f"{axis} %= {axis.extent}")
        self.line(f"{axis} = tl.where({axis} < 0, {axis} + {axis.extent}, {axis})")

    def _walk(self, axis: Axis, statements: list[Statement]) -> None:
        line, (before, owned, after), lanes = self.line, self.tile.spans[axis.number], self.tile.lanes
        first = -before - after - self.rows.early
        for lead, row in self.rows.axes.items():
            line(f"{row} = {axis}_first + {first + lead}")
            self._wrap(row)
        for window, depth in self.rows.windows.items():
            for age in range(1, depth + 1):
                line(f"{window.label}_{age} = tl.zeros([{lanes}], {triton_type(window.dtype)})")
        last = f"tl.minimum({owned}, {axis.extent} - {axis}_first)"
        with self.frame.writer.block(f"for row in range({first}, {last})"):
            line("owned = lane_owned & (row >= 0)")
            self._print_trip(statements)
            for row in self.rows.axes.values():
                line(f"{row} = tl.where({row} + 1 == {row.extent}, 0, {row} + 1)")

    def _print_trip(self, statements: list[Statement]) -> None:
        kept = [each for each in statements if isinstance(each, Store) and each.buffer in self.rows.windows]
        self.printer.print([each for each in statements if each not in kept], None)
        newest = {
            store.buffer: self.frame.fresh("v", f"tl.broadcast_to({self.frame.text(store.value)}, [{self.tile.lanes}])")
            for store in kept
            if self.rows.windows[store.buffer]
        }
        for window, name in newest.items():
            for age in range(self.rows.windows[window], 0, -1):
                self.line(f"{window.label}_{age} = {f'{window.label}_{age - 1}' if age > 1 else name}")
