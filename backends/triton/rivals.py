"""Other blocks for a kernel, which might be quicker and can't change a bit of its results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusee.backends.triton import stencils
from fusee.backends.triton.blocks import Blocks
from fusee.ir.dtypes import BOOL, is_inexact
from fusee.ir.kernel.expr import Expr, Reduce, Scan, in_order
from fusee.ir.kernel.halos import TileCosts
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.gpu import MOST_WARPS, WARP, Gpu

STEP = 4  # a side's factor: half as much seldom matters


def rivals_of(kernel: Kernel, blocks: Blocks, gpu: Gpu) -> list[Blocks]:
    if kernel.multiplies or kernel.scatters or kernel.limits:
        return []
    if blocks.halo_tile:
        tiles = [tile for tile in TileCosts(kernel, gpu).ranked() if tile != blocks.halo_tile]
        return [stencils.blocks_for(kernel, tile) for tile in tiles[: gpu.rival_tiles]]
    keeps_order = _order_shows(kernel)
    if keeps_order and blocks.sides[-1].block > 1:
        return []
    free = range(len(blocks.sides) - keeps_order)
    return [each for each in _neighbours(blocks, free) if _is_sensible(each, gpu)]


def _order_shows(kernel: Kernel) -> bool:
    """A float's sum rounds by it. So does an extreme's choice of zero or NaN, unless that is only compared."""

    def uncompared(expr: Expr) -> Sequence[Expr]:
        return () if expr.dtype == BOOL else expr.args

    reaching = in_order([store.value for store in kernel.stores], uncompared)
    totals = [expr for expr in kernel.exprs if isinstance(expr, (Reduce, Scan)) and is_inexact(expr.dtype)]
    return any(total in reaching or total.combine in ("add", "multiply") for total in totals)


def _neighbours(blocks: Blocks, free: Sequence[int]) -> Iterator[Blocks]:
    """With other shares for each thread, and with each free side longer and shorter."""
    yield from (blocks._replace(warps=warps) for warps in (2 * blocks.warps, blocks.warps // 2))
    for number in free:
        side, sides = blocks.sides[number], list(blocks.sides)
        for length in sorted({min(side.block * STEP, power_of_two(points(side.axes))), max(1, side.block // STEP)}):
            if length != side.block:
                sides[number], warps = side._replace(block=length), blocks.warps * length // side.block
                yield blocks._replace(sides=tuple(sides), warps=min(MOST_WARPS, max(1, warps)))


def _is_sensible(blocks: Blocks, gpu: Gpu) -> bool:
    lanes, threads = math.prod(side.block for side in blocks.sides), blocks.warps * WARP
    return 1 <= blocks.warps <= MOST_WARPS and threads <= lanes <= threads * gpu.most_per_thread
