"""Chooses how a kernel's loops meet the CPU: the vector axis, and the tile that each task runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.c.copies import Rows, rows_to_copy
from fusee.backends.c.fission import needs_strips
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED, Expr, Reduce, Scan, index_of
from fusee.ir.kernel.kernel import Kernel, distance, is_contiguous, points, stride
from fusee.ir.targets.cpu import Cpu


class Tiling(NamedTuple):
    vector: Axis | None
    tiles: dict[Axis, int]  # of each parallel axis; one task is one tile
    point_cost: int
    chunk_work: int  # what a thread takes at a time, in additions

    def tasks(self, extents: Sequence[int]) -> tuple[int, int]:
        """The number of tasks for a launch with these extents, and how many a thread takes at a time."""
        tasks = math.prod(-(-extents[axis.number] // tile) for axis, tile in self.tiles.items())
        return tasks, max(1, self.chunk_work * tasks // (self.point_cost * math.prod(extents)))


def choose_tiling(kernel: Kernel, cpu: Cpu) -> Tiling:
    vector = min(reversed(_vector_candidates(kernel)), key=lambda axis: _cost_along(kernel, axis, cpu), default=None)
    cost = max(1, kernel.point_cost + cpu.access_cost * len(kernel.addresses))
    if vector is None:
        return Tiling(None, _plain_tiles(kernel, None, cpu), cpu.scalar_factor * cost, cpu.chunk_work)
    if copied := rows_to_copy(kernel, vector, cpu):
        tiles = _tiles_for_copies(kernel, vector, copied, cpu)
        return Tiling(vector, tiles, cost + cpu.copy_cost * len(copied), cpu.chunk_work)
    return Tiling(vector, _plain_tiles(kernel, vector, cpu), cost, cpu.chunk_work)


def _vector_candidates(kernel: Kernel) -> list[Axis]:
    # The last part of a split axis is shorter, and lanes can't take different numbers of steps.
    parallel = [axis for axis in kernel.parallel if not (kernel.split and axis == kernel.split.part)]
    if kernel.is_ordered:
        return [axis for axis in parallel if all(stride(store.address, axis) == 1 for store in kernel.stores)]
    return [*parallel, *kernel.reduced[-1:]]


def _cost_along(kernel: Kernel, axis: Axis, cpu: Cpu) -> float:
    """The cost of each element with `axis` as the vector axis, apart from arithmetic in lanes that are in use."""
    stored = {store.address for store in kernel.stores}
    copied = {index for rows in rows_to_copy(kernel, axis, cpu) for index in rows.indices}
    memory = 0.0
    for address in kernel.addresses:
        each = cpu.shuffled_cost if kernel.reduced and index_of(address) in copied else _load_cost(address, axis, cpu)
        if address in stored:
            each *= cpu.store_factor
        memory += each if address.axes & REDUCED else each / points(kernel.reduced)
    idle_lanes = max(cpu.lanes / axis.extent, 1) - 1  # for each one in use
    overhead = cpu.fold_cost if axis.reduced else cpu.loop_cost
    return memory + (memory + kernel.point_cost) * idle_lanes + overhead / axis.extent


def _load_cost(address: Expr, axis: Axis, cpu: Cpu) -> float:
    step = stride(address, axis)
    if step is None or abs(step) > cpu.shuffled_stride:
        return cpu.gathered_cost
    if abs(step) > 1:
        return cpu.shuffled_cost
    return cpu.contiguous_cost if step else 0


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
    for axis in kernel.parallel:
        if any(axis in rows.spanned for rows in copied):
            tiles[axis] = axis.extent
        elif not any(rows.start.stride(axis) for rows in copied):
            tiles[axis] = min(axis.extent, cpu.copy_reuses)
    return tiles


def _plain_tiles(kernel: Kernel, vector: Axis | None, cpu: Cpu) -> dict[Axis, int]:
    settled = {}
    if vector and not vector.reduced:
        if across := _transposed_axis(kernel, vector, cpu):
            settled = {vector: _even_tile(vector, cpu.strip, cpu), across: min(across.extent, cpu.transposed_rows)}
        else:
            settled = {vector: _even_tile(vector, _widest_vector_tile(kernel, vector, cpu), cpu)}
    tiles = dict.fromkeys(kernel.parallel, 1) | settled
    for axis in reversed(kernel.parallel):
        room = cpu.task_points // (math.prod(tiles.values()) * points(kernel.reduced))
        if axis not in settled and room > 1:
            tiles[axis] = min(axis.extent, room)
    return tiles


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
    is_long = widest >= cpu.fewest_columns_a_task and axis.extent >= cpu.long_axis
    unit = cpu.fewest_columns_a_task if is_long else cpu.lanes
    count = -(-axis.extent // widest)
    even = min(axis.extent, -(-axis.extent // (count * unit)) * unit)
    # A last tile that can't fill a vector would keep every tile's loops from running in whole steps.
    for tile in range(even, min(even + cpu.tile_slack, axis.extent + 1), unit):
        if not 0 < axis.extent % tile < unit:
            return tile
    return even


def _transposed_axis(kernel: Kernel, vector: Axis, cpu: Cpu) -> Axis | None:
    """Another axis along which something that strides along the vector axis is contiguous."""
    if kernel.reduced:
        return None
    strided = [address for address in kernel.addresses if distance(address, vector) > cpu.transposed_stride]
    return next((axis for address in strided for axis in kernel.parallel if is_contiguous(address, axis)), None)
