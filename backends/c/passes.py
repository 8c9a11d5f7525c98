"""The loops over one region of a tile, and its passes over the reduced axes.

With a parallel vector axis, each lane is a column with accumulators of its own. With a reduced one,
the lanes share a row and are folded at the end of each pass. The order of every sum is fixed here,
whatever the vector width or the number of threads.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from fusee.backends.c import prefetch
from fusee.backends.c.rewrites import without_long_shuffles, without_strided_masks
from fusee.backends.c.spelling import c_type, combiner, literal, suffix
from fusee.backends.c.staging import SHUFFLED
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.c.tiling import BLOCK, TASK_POINTS, Tiling, needs_blocks
from fusee.backends.c.vector import Lanes, VectorPrinter
from fusee.backends.text import affine, power_of_two
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.index import Atom, Axis, c_strides
from fusee.ir.kernel.expr import REDUCED, Dynamic, Expr
from fusee.ir.kernel.kernel import Kernel, Store, points, stride
from fusee.ir.kernel.schedule import Pass, Statement, schedule
from fusee.ir.kernel.verifier import verify
from fusee.ir.scalar import DIVISION, TRANSCENDENTAL

PLAIN_SUM = 32  # terms that one accumulator may add up on its own
CARRY_EVERY = 16  # terms, in a longer sum
KEPT_POINTS = 65536  # a costly value is kept for later passes if they cover no more
MOST_KEPT_BYTES = 1 << 19  # on the stack
TOTALS_BYTES = 256  # of a total's columns that fit in registers
IN_CACHE = 1 << 16  # elements
SHORT_LOOP = 2048  # lanes: in a longer loop, the scalar end doesn't matter
MOST_SINGLE_STORES = 256  # in one trip of a vector loop: gcc's time grows with their square


def extent_of(kernel: Kernel, axis: Axis) -> str:
    limit = dict(kernel.limits).get(axis)
    return f"p{limit.attr}" if limit else str(axis.extent)


def _walks_memory(address: Expr) -> bool:
    """Whether a pass moves `address` far, through more than the cache holds."""
    index = address.attr
    reach = sum(abs(scale) * (atom.hi - atom.lo) for atom, scale in index.terms if _is_reduced(atom))
    return reach > TASK_POINTS and index.hi - index.lo > IN_CACHE


def _is_reduced(atom: Atom) -> bool:
    if isinstance(atom, Dynamic):
        return bool(atom.expr.axes & REDUCED)
    return atom.reduced if isinstance(atom, Axis) else any(map(_is_reduced, atom.index.variables()))


class RegionPrinter:
    """Prints the part of one tile that lies in `region`."""

    def __init__(self, kernel: Kernel, region: Kernel, tiling: Tiling, printer: StatementPrinter) -> None:
        self.kernel, self.region, self.tiling, self.printer = kernel, region, tiling, printer
        self.line = printer.writer.line
        self.vector = next(
            (a for a in region.axes if tiling.vector and a.bit == tiling.vector.bit and a.extent > 1), None
        )
        self.streams = prefetch.streams(region, self.vector) if self.vector else []
        sizes = [e.dtype.itemsize for e in region.exprs if e.axes and e.dtype != BOOL and e.op != "index"]
        self.line_lanes = 64 // min([4, *sizes])  # that fill the widest vector of every type; truths wait as int32
        self.vectors = VectorPrinter(printer, self._pass, {store.buffer for store in region.stores}, self._simd())

    def _simd(self) -> str:
        apart = [s for s in self.region.stores if self.vector and abs(stride(s.address, self.vector) or 0) > SHUFFLED]
        is_crowded = len(apart) * self.line_lanes > MOST_SINGLE_STORES and self.line_lanes > 16
        return "#pragma omp simd" + " simdlen(16)" * is_crowded

    def print(self) -> None:
        region, vector = self.region, self.vector
        statements = self._schedule()
        verify(statements)
        self.passes = [each for each in statements if isinstance(each, Pass)]
        with contextlib.ExitStack() as loops:
            for axis in region.parallel:
                if axis != vector:
                    begin, end = self._bounds(axis)
                    loops.enter_context(self.printer.block(f"for (int64_t {axis} = {begin}; {axis} < {end}; {axis}++)"))
            if vector and not vector.reduced:
                begin, end = self._bounds(vector)
                self.line(f"const int64_t first = {begin}, count = {end} - first;")
                if vector not in self.kernel.axes:  # the region may miss this tile
                    loops.enter_context(self.printer.block("if (count > 0)"))
                self.vectors.print(statements, self._columns(vector, loops))
                return
            for statement in statements:
                if isinstance(statement, Pass):
                    self._pass(statement, None)
                else:
                    self.printer.print(statement)

    def _schedule(self) -> list[Statement]:
        region, vector = without_strided_masks(self.region, self.vector), self.vector
        if vector is None:
            return schedule(region, I64)
        kept = points(region.reduced) * (1 if vector.reduced else self._tile(vector))
        kernel = without_long_shuffles(prefetch.with_gathered_rows(region, vector), vector)

        def is_kept(expr: Expr) -> bool:  # it waits in an array with an element for each lane
            return kept <= KEPT_POINTS and expr.cost >= DIVISION and bool(expr.axes & vector.bit)

        statements = schedule(kernel, I64, is_kept)
        each = sum(value.dtype.itemsize for walk in statements if isinstance(walk, Pass) for value in walk.kept)
        return statements if kept * each <= MOST_KEPT_BYTES else schedule(kernel, I64)

    def _whole(self, axis: Axis) -> Axis:
        return next(other for other in self.kernel.axes if other.bit == axis.bit)

    def _tile(self, axis: Axis) -> int:
        return self.tiling.tiles[self._whole(axis)]

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        begin = f"fz_max({axis}_begin, {axis.lo})" if axis.lo else f"{axis}_begin"
        return begin, f"fz_min({axis}_end, {axis.hi + 1})" if axis.hi < self._whole(axis).hi else f"{axis}_end"

    def _length(self, axis: Axis) -> str:
        split, extent = self.kernel.split, extent_of(self.kernel, axis)
        if split and axis == split.axis:
            return f"fz_min({extent}, {self.printer.text(split.total)} - {split.part} * {extent})"
        return extent

    def _step(self, shortest: int, statements: Sequence[Statement], most: int = 0) -> int:
        """How many lanes may run at a time with the last step going back, or 0 if `statements` can't be repeated."""
        loaded = {load.attr for load in self.region.loads}
        stores = [each for each in statements if type(each) is Store]
        if any(store.combine or store.scatters or store.buffer in loaded for store in stores):
            return 0
        step = min(most or self.line_lanes, power_of_two(shortest + 1) // 2)
        return step if 4 * step >= self.line_lanes and step >= 4 else 0

    def _columns(self, vector: Axis, loops: contextlib.ExitStack) -> Lanes:
        tile = self._tile(vector)
        lanes = Lanes(vector, "first", "count", tile)
        if self._whole(vector) in dict(self.kernel.limits):
            return lanes
        shortest = min(vector.extent, tile - vector.lo % tile, vector.hi % tile + 1)
        walks = any(a.axes & vector.bit and _walks_memory(a) for a in self.region.addresses)
        fitting = TOTALS_BYTES // max([e.dtype.itemsize for e in self.region.exprs if e.op == "reduce"], default=4)
        if self.region.reduced and not walks and (step := self._step(shortest, self.region.stores, fitting)):
            # Few enough columns at a time that their totals stay in registers.
            loops.enter_context(self.printer.block(f"for (int64_t done = 0; done < count; done += {step})"))
            self.line(f"const int64_t here = first + fz_min(done, count - {step});")
            return Lanes(vector, "here", str(step), step)
        is_ragged = vector.extent % self.line_lanes and vector.extent < SHORT_LOOP
        # Arithmetic that is slower than memory gives the hardware's prefetcher time enough, if it is in the same loop.
        is_light = all(e.cost < TRANSCENDENTAL for e in self.region.exprs)
        waits = self.streams and (self.region.reduced or is_light or needs_blocks(self.region))
        lanes = lanes._replace(step=self._step(shortest, self.region.stores) if is_ragged or waits else 0)
        outer = [axis for axis in self.region.parallel if axis != vector and self._tile(axis) > 1]
        return lanes if self.region.reduced else self._fetching(lanes, outer[-1] if outer else None, self.streams)

    def _fetching(self, lanes: Lanes, outer: Axis | None, streams: Sequence[prefetch.Stream]) -> Lanes:
        pointers, axis = self.printer.pointers, lanes.axis
        leads = {stream: prefetch.lead(stream, lanes.most, outer) for stream in streams if lanes.step}
        requests = [prefetch.request(pointers, s, axis, "here", lanes.step, leads[s]) for s in leads]
        return lanes._replace(requests=requests)

    def _pass(self, walk: Pass, columns: Lanes | None) -> None:
        """Without `columns` the lanes, if there are any, lie along the last reduced axis."""
        reduced, printer = self.region.reduced, self.printer
        along = self.vector if columns is None else None
        if along:
            widest = 256 // max((expr.dtype.itemsize for expr in walk.reductions), default=1)
            width = min(widest, max(8, power_of_two(along.extent + 1) // 2 // (2 if along.extent < 256 else 1)))
            if not walk.reductions:
                width = BLOCK if needs_blocks(self.region) else TASK_POINTS if self.region.has_checks else along.extent
        else:
            width = columns.room if columns else 1
        count = columns.used if columns else str(width)
        steps = points(reduced) // (width if along else 1)
        scans = [s for s in walk.body if isinstance(s, Expr) and s.op == "scan"]
        totals = {expr: _Accumulator(self.vectors, expr, width, count, steps) for expr in walk.reductions + scans}
        printer.totals.update({expr: f"{totals[expr].name}[{'lane' if columns else 0}]" for expr in scans})
        extents = [axis.extent for axis in reduced] + [width] * bool(columns)
        place = affine(list(zip([*map(str, reduced), "lane"], c_strides(extents))), 0)
        kept = {value: f"{self.vectors.array('kept', value.dtype, math.prod(extents))}[{place}]" for value in walk.kept}
        carries = [total.carry for total in totals.values() if total.compensated]
        pending = printer.fresh("pending")
        if carries:
            self.line(f"int {pending} = 0;")
        if columns:
            written = {each.buffer for each in walk.body if isinstance(each, Store)}
            columns = self._fetching(
                columns, reduced[-1], [s for s in self.streams if not s.is_written or s.pointer in written]
            )

        def step(lanes: Lanes | None, repeated: int) -> None:
            finish = [(totals[e].update("lane" if lanes else "0", repeated), e.args[0]) for e in walk.reductions]
            finish += [(f"{element} = {{}};", value) for value, element in kept.items()]
            if lanes and along:
                self._fetch_next_row(walk, lanes)
            if lanes:
                self.vectors.print(walk.body, lanes, finish)
            else:
                printer.print_all(walk.body)
                for template, value in finish:
                    self.line(template.replace("{}", printer.operand(value)))
            if carries:
                with printer.block(f"if (++{pending} % {CARRY_EVERY} == 0)"):
                    self.vectors.each_lane(count, *carries)

        with contextlib.ExitStack() as loops:
            for axis in reduced[:-1] if along else reduced:
                loops.enter_context(printer.block(f"for (int64_t {axis} = 0; {axis} < {self._length(axis)}; {axis}++)"))
            for lanes, repeated in self._blocks(walk, along, width) if along else [(columns, 0)]:
                step(lanes, repeated)
        printer.names.update({v: f"(_Bool){element}" if v.dtype == BOOL else element for v, element in kept.items()})
        for expr in walk.reductions:
            printer.names[expr] = totals[expr].result(fold=columns is None)

    def _fetch_next_row(self, walk: Pass, lanes: Lanes) -> None:
        """Memory would idle while a pass works in cache: fetch the next row, and this one's results."""
        reducing, rows = [each for each in self.passes if each.reductions], self.region.parallel[-1:]
        if len(self.passes) > 1 and reducing[-1:] == [walk] and rows and points(self.region.reduced) <= IN_CACHE // 4:
            for stream in self.streams:
                if stream.index.stride(rows[0]):
                    shift = 0 if stream.is_written else prefetch.lead(stream, min(lanes.axis.extent, 256), rows[0])
                    self.line(
                        prefetch.request(self.printer.pointers, stream, lanes.axis, lanes.first, lanes.most, shift)
                    )

    def _blocks(self, walk: Pass, axis: Axis, width: int) -> Iterator[tuple[Lanes, int]]:
        """Opens a loop over whole blocks of lanes, and then the block that is left over.

        That one starts early enough to fill its vectors, and comes with the number of its lanes that are repeats.
        """
        length = self._length(axis)
        is_fixed = length.isdigit()
        step = self._step(min(width, axis.extent), walk.body) if is_fixed else 0
        if width >= axis.extent:
            with self.printer.block(""):
                is_ragged = not walk.reductions and axis.extent % self.line_lanes and axis.extent < SHORT_LOOP
                yield Lanes(axis, "0", length, width, step if is_ragged else 0), 0
            return
        whole = str(axis.extent // width * width) if is_fixed else f"{length} / {width} * {width}"
        with self.printer.block(f"for (int64_t start = 0; start < {whole}; start += {width})"):
            yield Lanes(axis, "start", str(width), width), 0
        if not is_fixed:
            with self.printer.block(""):
                yield Lanes(axis, whole, f"{length} % {width}", width), 0
        elif rest := axis.extent % width:
            repeated = -rest % (step or 1)
            with self.printer.block(""):
                yield Lanes(axis, str(axis.extent - rest - repeated), str(rest + repeated), rest + repeated), repeated


class _Accumulator:
    """One running total in each of `width` lanes, of which `count` are in use."""

    def __init__(self, vectors: VectorPrinter, expr: Expr, width: int, count: str, steps: int) -> None:
        self.vectors, self.dtype, self.width, self.count = vectors, expr.dtype, width, count
        self.template = combiner(expr.attr, expr.dtype)
        self.name = vectors.array("total", expr.dtype, width)
        self.compensated = expr.op == "reduce" and expr.attr == "add" and expr.dtype.kind == "f" and steps > PLAIN_SUM
        extras = [vectors.array(stem, expr.dtype, width) for stem in ("carried", "lost") if self.compensated]
        self.parts = [f"{name}[lane]" for name in (*extras, self.name)]
        start = (dtypes.identity if expr.op == "reduce" else dtypes.scan_identity)(expr.attr, expr.dtype)
        self.start, self.counts_repeats = literal(start), expr.attr not in ("maximum", "minimum")
        vectors.each_lane(count, *(f"{part} = {self.start};" for part in self.parts))

    def update(self, lane: str, repeated: int) -> str:
        """The first `repeated` lanes hold terms that it has had."""
        total, term = f"{self.name}[{lane}]", "{}"
        if repeated and self.counts_repeats:
            term = f"((int32_t)lane < {repeated} ? {self.start} : {{}})"
        return f"{total} = {self.template.format(total, term)};"

    @property
    def carry(self) -> str:
        return f"fz_carry_{suffix(self.dtype)}({', '.join('&' + part for part in self.parts)});"

    def result(self, fold: bool) -> str:
        total = f"{self.name}[lane]"
        if self.compensated:
            self.vectors.each_lane(self.count, f"{total} = fz_settle_{suffix(self.dtype)}({', '.join(self.parts)});")
        if not fold:
            return total
        half = self.width
        while half := half // 2:
            self.vectors.each_lane(half, f"{total} = {self.template.format(total, f'{self.name}[lane + {half}]')};")
        name = self.vectors.printer.fresh("v")
        self.vectors.printer.writer.line(f"const {c_type(self.dtype)} {name} = {self.name}[0];")
        return name
