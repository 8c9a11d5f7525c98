"""Decides how one zone's loops run: how many lanes at a time, what is kept between sweeps, and what to prefetch.

With a parallel vector axis, each lane is a column with totals of its own. With a reduced one, the lanes share a row
and are folded at the end of each sweep. The order of every sum is fixed here, whatever the machine's vector width or
the number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusee.backends.c import prefetch, workarounds
from fusee.backends.c.fission import needs_strips
from fusee.backends.c.prefetch import Prefetch, Stream
from fusee.backends.c.tiling import Tiling
from fusee.ir import sizes
from fusee.ir.dtypes import BOOL, F32, I32, I64
from fusee.ir.index import Atom, Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import REDUCED, Dynamic, Expr, IndexValue, Reduce, index_of
from fusee.ir.kernel.kernel import Kernel, Store, points
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.statements import Statement, Sweep
from fusee.ir.kernel.verifier import verify
from fusee.ir.scalar import DIVISION, TRANSCENDENTAL
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.cpu import Cpu


class ZonePlan:
    def __init__(self, kernel: Kernel, zone: Kernel, tiling: Tiling, cpu: Cpu) -> None:
        self.kernel, self.zone, self.tiling, self.cpu = kernel, zone, tiling, cpu
        along = [axis for axis in zone.axes if tiling.vector and axis.bit == tiling.vector.bit]
        self.vector = next((axis for axis in along if axis.extent > 1), None)
        self.scans_along_lanes = bool(self.vector and self.vector.reduced and zone.is_ordered)
        self.streams = prefetch.streams(zone, self.vector, cpu) if self.vector else []
        values = [expr for expr in zone.exprs if expr.axes and expr.dtype != BOOL and not isinstance(expr, IndexValue)]
        narrowest = min([I32.itemsize, *(value.dtype.itemsize for value in values)])  # truths wait as int32
        self.vector_lanes = cpu.line_bytes // narrowest  # that fill the widest vector of every type
        self.most_simd_lanes = self.vector and workarounds.most_simd_lanes(zone, self.vector, self.vector_lanes, cpu)
        rewritten = self._rewritten()
        self.uses_hidden_zero = workarounds.uses_hidden_zero(rewritten)
        self.statements = self._schedule(rewritten)
        verify(self.statements)

    def _rewritten(self) -> Kernel:
        zone = workarounds.without_strided_masks(self.zone, self.vector)
        if self.vector is None:
            return zone
        zone = prefetch.with_gathered_rows(zone, self.vector, self.cpu)
        return workarounds.with_hidden_strides(zone, self.vector, self.cpu)

    def _schedule(self, zone: Kernel) -> list[Statement]:
        vector = self.vector
        if vector is None:
            return schedule(zone, I64)
        kept_points = points(zone.reduced) * (1 if vector.reduced else sizes.most(self.tile(vector)))

        def is_kept(expr: Expr) -> bool:  # it waits in an array with an element for each lane
            return expr.cost >= DIVISION and bool(expr.axes & vector.bit) and kept_points <= self.cpu.kept_points

        statements = schedule(zone, I64, is_kept)
        point_bytes = sum(value.dtype.itemsize for sweep in _sweeps(statements) for value in sweep.kept)
        return statements if kept_points * point_bytes <= self.cpu.most_kept_bytes else schedule(zone, I64)

    def whole(self, axis: Axis) -> Axis:
        """The kernel's axis that the zone's is a part of."""
        return next(other for other in self.kernel.axes if other.bit == axis.bit)

    def tile(self, axis: Axis) -> int:
        return self.tiling.tiles[self.whole(axis)]

    def is_fixed(self, axis: Axis) -> bool:
        """Whether the axis has the same length in every launch and every task."""
        split = self.kernel.split
        return self.whole(axis) not in self.kernel.limits and not (split and axis == split.axis)

    def is_compensated(self, total: Expr, terms: int) -> bool:
        is_float_sum = isinstance(total, Reduce) and total.combine == "add" and total.dtype.kind == "f"
        return is_float_sum and terms > self.cpu.plain_sum

    def can_repeat(self, statements: Sequence[Statement]) -> bool:
        if self.scans_along_lanes:
            return False
        loaded = set(self.zone.loaded)
        stores = [each for each in statements if isinstance(each, Store) and not isinstance(each, Prefetch)]
        return not any(store.combine or store.scatters or store.buffer in loaded for store in stores)

    def _overlapping_step(self, shortest: int, statements: Sequence[Statement], most: int, full: int) -> int:
        """The width for a loop with no scalar tail: its last vector overlaps the one before.

        Overlapped elements run twice, so this is 0 if a store can't be repeated. A whole vector has `full` lanes.
        """
        if not self.can_repeat(statements):
            return 0
        step, narrowest = min(most, _power_of_two_within(sizes.hint(shortest))), self.cpu.narrowest_step
        if sizes.is_open(shortest) and step < full:  # a narrow step isn't worth a program of its own
            return 0
        return step if step >= narrowest and step * narrowest >= full and shortest >= step else 0

    def _is_ragged(self, axis: Axis) -> bool:
        return (
            not sizes.always_divides(self.vector_lanes, axis.extent) and sizes.hint(axis.extent) < self.cpu.short_loop
        )

    # With a parallel vector axis

    def _column_step(self, vector: Axis, most: int) -> int:
        if self.whole(vector) in self.kernel.limits or workarounds.ends_singly(self.zone, vector, self.cpu):
            return 0
        tile = self.tile(vector)
        shortest = sizes.smallest(vector.extent, tile - vector.lo % tile, vector.hi % tile + 1)
        return self._overlapping_step(shortest, self.zone.stores, most, self.vector_lanes)

    def columns_in_registers(self, vector: Axis) -> int:
        """How many columns to sweep at a time so that their totals stay in registers, or 0 to sweep the whole tile."""
        zone = self.zone
        if not zone.reduced or any(a.axes & vector.bit and self._walks_memory(a) for a in zone.addresses):
            return 0
        total_bytes = max([total.dtype.itemsize for total in zone.reductions], default=F32.itemsize)
        return self._column_step(vector, self.cpu.totals_bytes // total_bytes)

    @sizes.tuning()
    def _walks_memory(self, address: Expr) -> bool:
        """Whether a sweep moves `address` far, through more than the cache holds."""
        index = index_of(address)
        reach = sum(abs(scale) * (atom.hi - atom.lo) for atom, scale in index.terms if _is_reduced(atom))
        return reach > self.cpu.task_points and index.hi - index.lo > self.cpu.in_cache

    def tile_step(self, vector: Axis) -> int:
        """The step of a loop across the whole tile. It needs one to avoid a scalar tail, or to prefetch."""
        zone = self.zone
        # Arithmetic that is slower than memory gives the hardware's prefetcher time enough, if it is in the same loop.
        is_light = all(expr.cost < TRANSCENDENTAL for expr in zone.exprs)
        waits_for_memory = self.streams and (zone.reduced or is_light or needs_strips(zone))
        return self._column_step(vector, self.vector_lanes) if waits_for_memory or self._is_ragged(vector) else 0

    @sizes.tuning()
    def ahead_of_tile(self, vector: Axis) -> list[Stream]:
        """What each step across the tile asks for, outside any sweep."""
        if self.zone.reduced:
            return []
        outer = next((a for a in reversed(self.zone.parallel) if a != vector and self.tile(a) > 1), None)
        return [stream.ahead(self.tile(vector), outer, self.cpu) for stream in self.streams]

    def ahead_of_columns(self, sweep: Sweep, columns: int) -> list[Stream]:
        """What each step across the columns asks for in `sweep`."""
        written = {each.buffer for each in sweep.body if isinstance(each, Store)}
        used = [stream for stream in self.streams if not stream.is_written or stream.buffer in written]
        return [stream.ahead(columns, self.zone.reduced[-1], self.cpu) for stream in used]

    # With a reduced vector axis

    def strip_width(self, sweep: Sweep, vector: Axis) -> int:
        """How many points of a row `sweep` takes at a time."""
        if sweep.reductions:
            return self._total_lanes(sweep, vector)
        if needs_strips(self.zone) or self.scans_along_lanes:
            return self.cpu.strip
        return self.cpu.task_points if self.zone.has_checks else sizes.most(vector.extent)

    def _total_lanes(self, sweep: Sweep, vector: Axis) -> int:
        """A lane's two terms are added as the fold would add them. So in a lone row more lanes give the same bits."""
        cpu, extent = self.cpu, vector.extent
        most = cpu.totals_bytes // max(total.dtype.itemsize for total in sweep.reductions)
        if isinstance(self.kernel.limits.get(vector), Buffer):  # most launches are far short of the capacity
            most //= 2
        if sizes.is_open(extent) and len(self.zone.reduced) == 1 and extent > self.vector_lanes:
            roomy = power_of_two(sizes.hint(extent) * 5 // 4) // 2
            return roomy if roomy < most and extent <= 2 * roomy else most
        with sizes.tuning(not self.zone.rounds_totals):
            return int(min(most, max(cpu.fewest_total_lanes, power_of_two(extent) // 2)))

    def row_step(self, sweep: Sweep, vector: Axis) -> int:
        """The step of a loop over a row that is a single strip."""
        if sweep.reductions or not self.is_fixed(vector) or not self._is_ragged(vector):
            return 0
        return self._overlapping_step(vector.extent, sweep.body, self.vector_lanes, self.vector_lanes)

    def end_step(self, sweep: Sweep, vector: Axis, width: int) -> int:
        """The step of a loop over what is left of a row after its whole strips."""
        # A term's lane must not depend on what else the kernel does, nor on the types that it does it in.
        lanes = (
            self.cpu.line_bytes // I32.itemsize if sweep.reductions and self.zone.rounds_totals else self.vector_lanes
        )
        if (
            sweep.reductions and self.zone.reduced[1:] and width <= vector.extent
        ):  # a scalar end would stall the next row's first step
            lanes = min(lanes, width)
        if not self.is_fixed(vector) or width < lanes or sizes.always_divides(lanes, vector.extent):
            return 0
        return self._overlapping_step(vector.extent, () if sweep.reductions else sweep.body, lanes, lanes)

    @sizes.tuning()
    def ahead_of_row(self, sweep: Sweep, vector: Axis) -> list[Stream]:
        """Memory would idle while a later sweep works in cache: it fetches the next row, and this one's results."""
        zone, cpu, sweeps = self.zone, self.cpu, _sweeps(self.statements)
        if len(sweeps) == 1 or not zone.parallel or points(zone.reduced) > cpu.cached_row:
            return []
        if [each for each in sweeps if each.reductions][-1:] != [sweep]:
            return []
        rows, lanes = zone.parallel[-1], min(sizes.hint(vector.extent), cpu.strip)
        moving = [stream for stream in self.streams if stream.index.stride(rows)]
        return [stream if stream.is_written else stream.ahead(lanes, rows, cpu) for stream in moving]


def _sweeps(statements: Sequence[Statement]) -> list[Sweep]:
    return [statement for statement in statements if isinstance(statement, Sweep)]


def _power_of_two_within(count: int) -> int:
    return power_of_two(count + 1) // 2


def _is_reduced(atom: Atom) -> bool:
    if isinstance(atom, Dynamic):
        return bool(atom.expr.axes & REDUCED)
    return atom.reduced if isinstance(atom, Axis) else any(map(_is_reduced, atom.index.variables()))
