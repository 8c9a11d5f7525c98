"""Chooses how a kernel's loops meet the CPU: the vector axis, and the tile that each task runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusee.backends.c.copies import Rows, rows_to_copy
from fusee.backends.c.fission import needs_strips
from fusee.ir import sizes
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED, Reduce, Scan, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store, distance, is_contiguous, points, stride
from fusee.ir.targets.cpu import Cpu


class Tiling(NamedTuple):
    vector: Axis | None
    tiles: dict[Axis, int]  # of each parallel axis; one task is one tile
    point_cost: int
    chunk_work: int  # what a thread takes at a time, in additions

    def tasks(self, extents: Sequence[int]) -> tuple[int, int]:
        """The number of tasks for a launch with these extents, and how many a thread takes at a time."""
        tasks = math.prod(-(-extents[axis.number] // tile) for axis, tile in self.tiles.items())
        return tasks, sizes.largest(1, self.chunk_work * tasks // (self.point_cost * math.prod(extents)))


def choose_tiling(kernel: Kernel, cpu: Cpu) -> Tiling:
    tiling = _best_tiling(kernel, cpu)
    if kernel.thickest_slab:
        first = kernel.parallel[0]
        tiling.tiles[first] = sizes.smallest(tiling.tiles[first], kernel.thickest_slab)
    return tiling


def _best_tiling(kernel: Kernel, cpu: Cpu) -> Tiling:
    with sizes.tuning(not kernel.rounds_totals):
        vector = min(
            reversed(_vector_candidates(kernel, cpu)), key=lambda axis: _cost_along(kernel, axis, cpu), default=None
        )
    cost = max(1, kernel.point_cost + cpu.access_cost * len(kernel.addresses))
    if vector is None:
        return Tiling(None, _plain_tiles(kernel, None, cpu), cpu.scalar_factor * cost, cpu.chunk_work)
    if copied := rows_to_copy(kernel, vector, cpu):
        tiles = _tiles_for_copies(kernel, vector, copied, cpu)
        return Tiling(vector, tiles, cost + cpu.copy_cost * len(copied), cpu.chunk_work)
    return Tiling(vector, _plain_tiles(kernel, vector, cpu), cost, cpu.chunk_work)


def _vector_candidates(kernel: Kernel, cpu: Cpu) -> list[Axis]:
    # The last part of a split axis is shorter, and lanes can't take different numbers of steps.
    parallel = [axis for axis in kernel.parallel if not (kernel.split and axis == kernel.split.part)]
    if kernel.is_ordered:
        columns = [axis for axis in parallel if all(stride(store.address, axis) == 1 for store in kernel.stores)]
        is_costly = sum(expr.cost for expr in kernel.exprs if expr.axes & REDUCED) >= cpu.costly_scan
        return [kernel.reduced[-1]] if is_costly and not (columns or kernel.scatters) else columns
    return [*parallel, *kernel.reduced[-1:]]


def _cost_along(kernel: Kernel, axis: Axis, cpu: Cpu) -> int:
    """The kernel's cost with `axis` as the vector axis, apart from arithmetic in lanes that are in use."""
    if len(_vector_candidates(kernel, cpu)) == 1:
        return 0
    terms = points(kernel.reduced)
    copied = {index for rows in rows_to_copy(kernel, axis, cpu) for index in rows.indices}
    memory = 0  # of a row
    for access in kernel.accesses:
        is_copied = kernel.reduced and index_of(access.address) in copied
        each = cpu.copied_cost if is_copied else _load_cost(access, axis, cpu)
        if isinstance(access, Store):
            each *= cpu.store_factor
        memory += each * (terms if access.address.axes & REDUCED else 1)
    idling = (memory + kernel.point_cost * terms) * sizes.largest(cpu.lanes - axis.extent, 0)
    overhead = cpu.loop_cost * terms + (_fold_cost(kernel, axis, cpu) * axis.extent if axis.reduced else 0)
    loop = cpu.idle_discount * (memory * axis.extent + overhead) + idling
    return loop * points([other for other in kernel.axes if other != axis])


def _fold_cost(kernel: Kernel, axis: Axis, cpu: Cpu) -> int:
    totals = kernel.reductions
    cost = cpu.fold_cost + cpu.later_fold_cost * (len(totals) - 1)
    if any(total.combine in ("maximum", "minimum") and total.dtype.kind == "f" for total in totals):
        cost += cpu.extreme_fold_cost
    if axis.extent < cpu.lanes and axis.extent != cpu.fewest_total_lanes:
        cost += cpu.stall_cost * len(totals)
    return cost


def _load_cost(access: Access, axis: Axis, cpu: Cpu) -> int:
    step = stride(access.address, axis)
    if step is None:
        return cpu.gathered_cost
    if abs(step) > cpu.shuffled_stride:
        far = sum(abs(step) * access.buffer.dtype.itemsize >= each for each in cpu.far_strides)
        return cpu.gathered_cost + (cpu.far_cost * far if access.buffer.size > cpu.in_cache else 0)
    if abs(step) > 1:
        return cpu.shuffled_cost
    return cpu.contiguous_cost if step else 0


@sizes.tuning()
def _tiles_for_copies(kernel: Kernel, vector: Axis, copied: Sequence[Rows], cpu: Cpu) -> dict[Axis, int]:
    tiles = dict.fromkeys(kernel.parallel, 1)
    if isinstance(across := copied[0].length, Axis):
        element_bytes = sum(rows.dtype.itemsize for rows in copied)
        tiles[across] = _even_tile(across, max(cpu.fewest_transposed_rows, cpu.transposed_bytes // element_bytes), cpu)
        tiles[vector] = _even_tile(vector, cpu.strip, cpu)
    else:
        lane_bytes = sum(rows.dtype.itemsize * rows.length for rows in copied if isinstance(rows.length, int))
        fitting = min(cpu.strip, cpu.copied_bytes // lane_bytes)
        tiles[vector] = _even_tile(vector, max(cpu.fewest_columns_a_task, fitting), cpu)
    uses = points([axis for axis in kernel.reduced if not any(axis in rows.spanned for rows in copied)])
    for axis in kernel.parallel:
        if any(axis in rows.spanned for rows in copied):
            tiles[axis] = axis.extent
        elif not any(rows.start.stride(axis) for rows in copied):
            tiles[axis] = sizes.smallest(axis.extent, -(-cpu.copy_reuses // sizes.hint(uses)))
    return tiles


@sizes.tuning()
def _plain_tiles(kernel: Kernel, vector: Axis | None, cpu: Cpu) -> dict[Axis, int]:
    settled = {}
    if vector and not vector.reduced:
        if across := _transposed_axis(kernel, vector, cpu):
            settled = {
                vector: _even_tile(vector, cpu.strip, cpu),
                across: sizes.smallest(across.extent, cpu.transposed_rows),
            }
        else:
            settled = {vector: _even_tile(vector, _widest_vector_tile(kernel, vector, cpu), cpu)}
            settled |= dict.fromkeys(_axes_across_tables(kernel, vector, cpu), 1)
    tiles = dict.fromkeys(kernel.parallel, 1) | settled
    for axis in reversed(kernel.parallel[-cpu.most_task_loops :]):
        room = cpu.task_points // sizes.hint(math.prod(tiles.values()) * points(kernel.reduced))
        if axis not in settled and room > 1:
            tiles[axis] = sizes.smallest(axis.extent, room)
    return tiles


def _axes_across_tables(kernel: Kernel, vector: Axis, cpu: Cpu) -> list[Axis]:
    """Those whose every step gathers from another large table. A task keeps to one, so that it stays in cache."""
    gathers = [load.address for load in kernel.loads if stride(load.address, vector) is None]
    return [axis for axis in kernel.parallel for each in gathers if distance(each, axis) > cpu.task_points]


def _widest_vector_tile(kernel: Kernel, vector: Axis, cpu: Cpu) -> int:
    widest = cpu.strip if needs_strips(kernel) else cpu.task_points
    if not kernel.reduced:
        return widest
    if any(address.axes & REDUCED and address.axes & vector.bit for address in kernel.addresses):
        arrays = 1 + sum(isinstance(expr, (Reduce, Scan)) for expr in kernel.exprs)
        widest = min(widest, max(cpu.fewest_columns_a_task, cpu.streamed_totals // arrays))
    else:
        widest = min(widest, cpu.cached_columns)
    if kernel.size > cpu.in_cache:
        widest = min(widest, max(cpu.fewest_columns_a_task, points(kernel.parallel) // cpu.fewest_tasks))
    return widest


def _even_tile(axis: Axis, widest: int, cpu: Cpu) -> int:
    """A whole number of vectors that cuts the axis into nearly equal tiles."""
    widest = sizes.hint(widest)
    if sizes.is_open(axis.extent) and sizes.most(axis.extent) <= widest:
        return axis.extent
    most = -(-widest // cpu.fewest_columns_a_task) * cpu.fewest_columns_a_task + cpu.tile_slack
    return sizes.computed(_even_tiler(widest, cpu), axis.extent, within=(1, most))


@functools.lru_cache(256)
def _even_tiler(widest: int, cpu: Cpu) -> Callable[[int], int]:
    def tile_for(extent: int) -> int:
        is_long = widest >= cpu.fewest_columns_a_task and extent >= cpu.long_axis
        unit = cpu.fewest_columns_a_task if is_long else cpu.lanes
        count = -(-extent // widest)
        even = min(extent, -(-extent // (count * unit)) * unit)
        # A last tile that can't fill a vector would keep every tile's loops from running in whole steps.
        for tile in range(even, min(even + cpu.tile_slack, extent + 1), unit):
            if not 0 < extent % tile < unit:
                return tile
        return even

    return tile_for


def _transposed_axis(kernel: Kernel, vector: Axis, cpu: Cpu) -> Axis | None:
    """Another axis along which something that strides along the vector axis is contiguous."""
    if kernel.reduced:
        return None
    strided = [address for address in kernel.addresses if distance(address, vector) > cpu.transposed_stride]
    return next((axis for address in strided for axis in kernel.parallel if is_contiguous(address, axis)), None)
