"""Chooses how a kernel's loops meet the CPU: the vector axis, the tiles, and the regions without masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.c.spelling import block_function, stays_scalar
from fusee.backends.c.staging import tiles_for
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED, Builder, Expr
from fusee.ir.kernel.kernel import Kernel, points, stride
from fusee.ir.scalar import TRANSCENDENTAL

TASK_POINTS = 4096  # a tile has about this many
BLOCK = 256  # lanes at a time, where values wait in arrays between loops
STAGED_BYTES = 12288  # of short rows in a task: they stay in the first-level cache
CHUNK_WORK = 400_000  # additions that are worth handing to another thread
MOST_REGIONS, MOST_REGION_EXPRESSIONS = 64, 3000


class Tiling(NamedTuple):
    vector: Axis | None
    tiles: dict[Axis, int]  # of each parallel axis; one task is one tile
    point_cost: int

    def tasks(self, extents: Sequence[int]) -> tuple[int, int]:
        """The number of tasks for a launch with these extents, and how many a thread takes at a time."""
        tasks = math.prod(-(-extents[axis.number] // tile) for axis, tile in self.tiles.items())
        return tasks, max(1, CHUNK_WORK * tasks // (self.point_cost * math.prod(extents)))


class Chain:
    """Follows the values of a loop that wait for a slow function."""

    def __init__(self) -> None:
        self.late: set[Expr] = set()

    def grows_long(self, expr: Expr) -> bool:
        """Whether `expr` is a slow function of another. The CPU can't look far enough ahead to overlap such trips."""
        is_slow, waits = expr.cost >= TRANSCENDENTAL and bool(expr.axes), not self.late.isdisjoint(expr.args)
        if is_slow and waits:
            self.late.clear()
        if is_slow or (waits and expr.op != "reduce"):
            self.late.add(expr)
        return is_slow and waits


def needs_blocks(kernel: Kernel) -> bool:
    """Whether its vector loop will be cut in several."""
    chain = Chain()
    return any(block_function(expr) or stays_scalar(expr) or chain.grows_long(expr) for expr in kernel.exprs)


def choose_tiling(kernel: Kernel) -> Tiling:
    vector = _vector_axis(kernel)
    cost = max(1, sum(expr.cost for expr in kernel.exprs if expr.axes) + 6 * len(kernel.addresses))
    tiles = dict.fromkeys(kernel.parallel, 1)
    if vector and (staged := tiles_for(kernel, vector)):
        widest, along = sum(tile.dtype.itemsize for tile in staged), staged[0].length
        if isinstance(along, Axis):
            tiles[along] = _even_tile(along, max(32, 512 // widest))
            tiles[vector] = _even_tile(vector, 256)
        else:
            row = sum(tile.dtype.itemsize * tile.length for tile in staged if isinstance(tile.length, int))
            tiles[vector] = _even_tile(vector, max(64, min(256, STAGED_BYTES // row)))
        for axis in reversed(kernel.parallel):
            if any(axis in tile.spanned for tile in staged):
                tiles[axis] = axis.extent
            elif not any(tile.start.stride(axis) for tile in staged):  # it reuses the tiles
                tiles[axis] = min(axis.extent, 16)
        return Tiling(vector, tiles, cost + 2 * len(staged))
    across = None
    if vector in tiles:
        tiles[vector] = _vector_tile(kernel, vector)
        if across := _transposed_axis(kernel, vector):
            tiles[vector], tiles[across] = _even_tile(vector, 256), min(across.extent, 64)
    for axis in reversed(kernel.parallel):
        room = TASK_POINTS // (math.prod(tiles.values()) * points(kernel.reduced))
        if axis not in (vector, across) and room > 1:
            tiles[axis] = min(axis.extent, tiles[axis] * room)
    return Tiling(vector, tiles, cost if vector else 8 * cost)


def _vector_axis(kernel: Kernel) -> Axis | None:
    """The axis along which loads and stores are cheapest for each element."""
    inner = points(kernel.reduced)
    # The last part of a split axis is shorter, and lanes can't take different numbers of steps.
    candidates = [axis for axis in kernel.parallel if not (kernel.split and axis == kernel.split.part)]
    if kernel.is_ordered:
        candidates = [axis for axis in candidates if all(stride(s.address, axis) == 1 for s in kernel.stores)]
    elif kernel.reduced:
        candidates.append(kernel.reduced[-1])

    def cost(axis: Axis) -> float:
        total = 0.0
        stored = {store.address for store in kernel.stores}
        staged = {index for tile in tiles_for(kernel, axis) for index in tile.indices}
        for address in kernel.addresses:
            step = stride(address, axis)
            each = 0.0 if step == 0 else 1.0 if step in (1, -1) else 4.0 if step and abs(step) <= 4 else 12.0
            if kernel.reduced and address.attr in staged:
                each = 4.0
            total += each * (1.5 if address in stored else 1) / (1 if address.axes & REDUCED else inner)
        work = total + sum(expr.cost for expr in kernel.exprs if expr.axes)
        idle = work * (max(16 / axis.extent, 1) - 1)  # lanes that a short axis leaves unused
        return total + idle + (300 / axis.extent if axis.reduced else 20 / axis.extent)

    return min(reversed(candidates), key=cost, default=None)


def _vector_tile(kernel: Kernel, vector: Axis) -> int:
    widest = BLOCK if needs_blocks(kernel) else TASK_POINTS
    if kernel.reduced:
        # Accumulators stay in the first-level cache, and there are enough tiles to go round.
        arrays = 1 + sum(expr.op in ("reduce", "scan") for expr in kernel.exprs)
        streams = any(address.axes & REDUCED and address.axes & vector.bit for address in kernel.addresses)
        widest = min(widest, max(64, 2048 // arrays) if streams else 128)
        if kernel.size > 1 << 16:
            widest = min(widest, max(64, points(kernel.parallel) // 8))
    return _even_tile(vector, widest)


def _even_tile(axis: Axis, widest: int) -> int:
    """A whole number of vectors that cuts the axis into nearly equal tiles."""
    count, unit = -(-axis.extent // widest), 64 if widest >= 64 and axis.extent >= 512 else 16
    tile = min(axis.extent, -(-axis.extent // (count * unit)) * unit)
    # A last tile that can't fill a vector would keep every tile's loops from running in whole steps.
    return next((n for n in range(tile, tile + 256, unit) if not 0 < axis.extent % n < unit and n <= axis.extent), tile)


def _transposed_axis(kernel: Kernel, vector: Axis) -> Axis | None:
    """Another axis along which something that strides along the vector axis is contiguous."""
    for address in kernel.addresses if not kernel.reduced else ():
        if abs(stride(address, vector) or 0) > 8:
            for axis in kernel.parallel:
                if stride(address, axis) in (1, -1):
                    return axis
    return None


def regions(kernel: Kernel) -> list[Kernel]:
    """Cuts the parallel axes wherever a mask changes, so that each piece runs without it."""
    builder, done, pending = Builder(), list[Kernel](), [kernel]
    while pending:
        region = pending.pop(0)
        everything = [*done, region, *pending]
        room = len(everything) < MOST_REGIONS and sum(len(r.exprs) for r in everything) < MOST_REGION_EXPRESSIONS
        edge = min(_edges(region), key=lambda found: (found[0].number, found[1]), default=None)
        if edge is None or not room:
            done.append(region)
            continue
        axis, start = edge
        for piece in (
            Axis(axis.number, start - axis.lo, start=axis.lo),
            Axis(axis.number, axis.hi + 1 - start, start=start),
        ):
            axes = [piece if other == axis else other for other in region.axes]
            pending.append(region.rewritten(builder, axes, {axis: piece.index}))
    return sorted(done, key=lambda region: [axis.lo for axis in region.axes])


def _edges(kernel: Kernel) -> list[tuple[Axis, int]]:
    """For each guard on one parallel axis, the first coordinate at which its answer has changed."""
    edges = []
    for expr in kernel.exprs:
        if expr.op == "guard" and len((index := expr.args[0].attr).terms) == 1:
            axis, scale = index.terms[0]
            if axis in kernel.parallel:
                edges.append((axis, -(index.offset // scale) if scale > 0 else index.offset // -scale + 1))
    return edges
