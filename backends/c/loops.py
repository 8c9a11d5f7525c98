"""Prints one zone: its loops over the parallel axes, and its sweeps over the reduced ones."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusee.backends.c import shortcuts
from fusee.backends.c.lanes import ZonePlan
from fusee.backends.c.statements import Ending, StatementPrinter
from fusee.backends.c.totals import Total
from fusee.backends.c.vector import Lanes, VectorPrinter
from fusee.backends.text import affine
from fusee.ir import sizes
from fusee.ir.index import Axis, c_strides
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Expr, IndexValue, Scan
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.statements import Sweep, needed_for


def extent_of(kernel: Kernel, axis: Axis, pointers: Mapping[Buffer, str]) -> str:
    limit = kernel.limits.get(axis)
    if isinstance(limit, Buffer):
        return f"{pointers[limit]}[0]"
    return str(axis.extent) if limit is None else f"p{limit}"


class ZonePrinter:
    """Prints the part of a task's tile that lies in one zone."""

    def __init__(self, plan: ZonePlan, printer: StatementPrinter) -> None:
        self.plan, self.printer, self.line = plan, printer, printer.writer.line

    @functools.cached_property
    def vectors(self) -> VectorPrinter:
        return VectorPrinter(self.plan, self.printer, self._sweep)

    def print(self) -> None:
        plan, vector = self.plan, self.plan.vector
        with contextlib.ExitStack() as loops:
            for axis in plan.zone.parallel:
                if axis != vector:
                    if axis == plan.whole(axis) and sizes.always_equal(plan.tile(axis), 1):
                        self.line(f"const int64_t {axis} = {axis}_begin;")
                    else:
                        loops.enter_context(self._loop(axis, *self._bounds(axis)))
            if vector and not vector.reduced:
                self.vectors.print(plan.statements, loops.enter_context(self._columns(vector)))
                return
            for statement in plan.statements:
                if isinstance(statement, Sweep):
                    self._sweep(statement, None)
                else:
                    self.printer.print(statement)

    def _loop(self, axis: Axis, begin: str, end: str) -> contextlib.AbstractContextManager[None]:
        return self.printer.block(f"for (int64_t {axis} = {begin}; {axis} < {end}; {axis}++)")

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        begin = f"fz_max({axis}_begin, {axis.lo})" if axis.lo else f"{axis}_begin"
        return begin, f"fz_min({axis}_end, {axis.hi + 1})" if axis.hi < self.plan.whole(axis).hi else f"{axis}_end"

    def _length(self, axis: Axis) -> str:
        split, extent = self.plan.kernel.split, extent_of(self.plan.kernel, axis, self.printer.pointers)
        if split and axis == split.axis:
            total = split.total.index if isinstance(split.total, IndexValue) else self.printer.text(split.total)
            return f"fz_min({extent}, {total} - {split.part} * {extent})"
        return extent

    @contextlib.contextmanager
    def _columns(self, vector: Axis) -> Iterator[Lanes]:
        plan, (begin, end) = self.plan, self._bounds(vector)
        self.line(f"const int64_t first = {begin}, count = {end} - first;")
        with self.printer.block("if (count > 0)") if vector != plan.whole(vector) else contextlib.nullcontext():
            if width := plan.columns_in_registers(vector):
                with self.printer.block(f"for (int64_t done = 0; done < count; done += {width})"):
                    self.line(f"const int64_t here = first + fz_min(done, count - {width});")
                    yield Lanes(vector, "here", str(width), width)
            else:
                yield Lanes(
                    vector,
                    "first",
                    "count",
                    sizes.most(plan.tile(vector)),
                    plan.tile_step(vector),
                    plan.ahead_of_tile(vector),
                )

    def _sweep(self, sweep: Sweep, columns: Lanes | None) -> None:
        """Without `columns` the lanes, if there are any, lie along the last reduced axis."""
        plan, printer = self.plan, self.printer
        along = None if columns else plan.vector
        totals = self._totals(sweep, columns, along)
        kept = self._kept(sweep, columns)
        counter = printer.fresh("pending")
        compensated = [total for total in totals.values() if total.is_compensated]
        may_stop = along is not None and shortcuts.can_stop_early(sweep)
        if may_stop:
            self.line(f"{{ __label__ {counter}_end;")
        if compensated or may_stop:
            self.line(f"unsigned {counter} = 0;")
        for lanes, repeated in self._steps(sweep, columns, along):
            lane = "lane" if lanes else "0"
            endings = [
                Ending(each.args[0], functools.partial(totals[each].add, lane, repeated)) for each in sweep.reductions
            ]
            endings += [Ending.into(element, value) for value, element in kept.items()]
            is_strip = along is not None and repeated is None
            if lanes:
                with self._unless_masked(sweep, lanes) if is_strip else contextlib.nullcontext():
                    self.vectors.print(sweep.body, lanes, endings)
            else:
                printer.print_all(sweep.body)
                printer.end_with(endings)
            if compensated and repeated is None:
                with printer.block(f"if (++{counter} % {plan.cpu.carry_every} == 0)"):
                    printer.each_lane(compensated[0].used, *(total.carry for total in compensated))
            if is_strip and may_stop:
                decided = " && ".join(totals[each].is_decided for each in sweep.reductions)
                self.line(f"if (++{counter} % {plan.cpu.strips_between_looks} == 0 && {decided}) goto {counter}_end;")
        if may_stop:
            self.line(f"{counter}_end:; }}")
        for value, element in kept.items():
            printer.names[value] = printer.from_array(element, value.dtype)
        for reduction in sweep.reductions:
            printer.names[reduction] = totals[reduction].by_column() if columns else totals[reduction].folded()

    @contextlib.contextmanager
    def _unless_masked(self, sweep: Sweep, lanes: Lanes) -> Iterator[None]:
        if not (mask := shortcuts.mask_of(sweep)):
            yield
            return
        printer, kept = self.printer, self.printer.fresh("kept")
        self.line(f"uint8_t {kept}[{lanes.most}] FZ_ALIGNED;")
        with printer.block(""):
            self.vectors.print(needed_for([mask], sweep.body), lanes, [Ending.into(f"{kept}[lane]", mask)])
        with printer.block(f"if (fz_any_byte({kept}, {lanes.most}, 0))"):
            yield

    def _totals(self, sweep: Sweep, columns: Lanes | None, along: Axis | None) -> dict[Expr, Total]:
        terms = points(self.plan.zone.reduced)
        if columns:
            width, used = columns.room, columns.used
        else:
            width = self.plan.strip_width(sweep, along) if along else 1
            used, terms = str(width), terms // width
        totals: dict[Expr, Total] = {
            each: Total(self.printer, each, width, used, self.plan.is_compensated(each, terms))
            for each in sweep.reductions
        }
        for scan in (statement for statement in sweep.body if isinstance(statement, Scan)):
            self._start_scan(scan, columns)
        return totals

    def _start_scan(self, scan: Scan, columns: Lanes | None) -> None:
        width, used, lane = (columns.room, columns.used, "lane") if columns else (1, "1", "0")
        total = Total(self.printer, scan, width, used, is_compensated=False)
        self.printer.scans[scan] = f"{total.name}[{lane}]"

    def _kept(self, sweep: Sweep, columns: Lanes | None) -> Mapping[Expr, str]:
        """Declares an array for each value that later sweeps use, and gives its element."""
        extents = {str(axis): axis.extent for axis in self.plan.zone.reduced}
        if columns:
            extents["lane"] = columns.room
        place = affine(list(zip(extents, c_strides([*extents.values()]))), 0)
        length = sizes.most(math.prod(extents.values()))
        return {value: f"{self.printer.array('kept', value.dtype, length)}[{place}]" for value in sweep.kept}

    def _steps(
        self, sweep: Sweep, columns: Lanes | None, along: Axis | None
    ) -> Iterator[tuple[Lanes | None, str | None]]:
        """Opens the sweep's loops. At each place for its body, gives the lanes.

        At the end of a row it also gives a formula for the lane below which a step's lanes are repeats, if any are.
        """
        with contextlib.ExitStack() as loops:
            for axis in self.plan.zone.reduced:
                if axis != along:
                    loops.enter_context(self._loop(axis, "0", self._length(axis)))
            if columns:
                yield replace(columns, ahead=self.plan.ahead_of_columns(sweep, columns.most)), None
            elif along is None:
                yield None, None
            else:
                for lanes, repeated in self._strips(sweep, along):
                    for stream in self.plan.ahead_of_row(sweep, along):
                        self.printer.prefetch(stream, along, lanes.first, lanes.most)
                    yield lanes, repeated

    def _strips(self, sweep: Sweep, axis: Axis) -> Iterator[tuple[Lanes, str | None]]:
        """Opens a loop over the whole strips of a row, and then a block for what is left."""
        plan, block = self.plan, self.printer.block
        length, width = self._length(axis), plan.strip_width(sweep, axis)
        if sizes.always_at_most(axis.extent, width) and (
            not sweep.reductions or width < plan.vector_lanes or not plan.is_fixed(axis)
        ):
            with block(""):
                yield Lanes(axis, "0", length, width, plan.row_step(sweep, axis)), ""
            return
        is_fixed = plan.is_fixed(axis)
        whole = str(axis.extent // width * width) if is_fixed else f"{length} / {width} * {width}"
        with block(f"for (int64_t start = 0; start < {whole}; start += {width})"):
            yield Lanes(axis, "start", str(width), width), None
        if not (is_fixed and sizes.always_divides(width, axis.extent)):
            rest, step = (
                str(axis.extent % width) if is_fixed else f"{length} % {width}",
                plan.end_step(sweep, axis, width),
            )
            with block(""):
                lanes = Lanes(axis, whole, rest, width, step, overlaps=plan.can_repeat(sweep.body))
                yield lanes, lanes.first_new if step and lanes.overlaps else ""
