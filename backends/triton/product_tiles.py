"""Chooses the block of a kernel that has matrix products."""

from __future__ import annotations

from fusee.backends.triton.blocks import Blocks, Side
from fusee.backends.triton.products import Method, method_of
from fusee.backends.triton.score_masks import has_masked_scores
from fusee.ir import sizes
from fusee.ir.kernel.expr import INNER, Dot, Joined
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.tiles import has_nested, sides_of
from fusee.ir.targets.gpu import WARP, Gpu, Tile


def choose_tile(kernel: Kernel, gpu: Gpu) -> Blocks:
    outer, rows, columns = sides_of(kernel)
    tile = _usual_tile(kernel, gpu)
    if points(columns) <= gpu.few_rows < points(rows) and not has_nested(kernel):
        tile = tile._replace(rows=max(tile[:2]), columns=min(tile[:2]))
    height, width = fitted(tile.rows, points(rows), gpu), fitted(tile.columns, points(columns), gpu)
    terms = max(fitted(tile.terms, inner.axis.extent, gpu) for inner in kernel.inners if not inner.is_nested)
    if not any(isinstance(inner, Dot) and not inner.is_nested for inner in kernel.inners):
        width = 1
    warp_rows = tile.warp_rows
    if has_nested(kernel):
        nested = sum(inner.is_nested for inner in kernel.inners)
        most_sums = gpu.most_held_sums
        if warp_rows > gpu.narrowest_tile and height * (width + 2 * nested * terms) > most_sums:
            warp_rows, most_sums = warp_rows // 2, 2 * most_sums
        while terms > gpu.narrowest_tile and height * (width + 2 * nested * terms) > most_sums:
            terms //= 2
    while points(outer) * points(rows) * max(width, points(columns)) < gpu.fewest_tiles * height * width:
        if width > max(height, gpu.smallest_tile) and not has_nested(kernel):
            width //= 2
        elif height > gpu.smallest_tile:
            height //= 2
        else:
            break
    warps = max(gpu.threads // WARP, height // warp_rows)
    blocks = Blocks((Side(rows, height), Side(columns, width)), warps, outer, terms=terms, stages=tile.stages)
    has_few_tiles = sizes.example(points(outer) * points(rows)) <= gpu.most_reordered_tiles * height
    return blocks._replace(registers=tile.registers, last_rows_first=has_few_tiles and has_masked_scores(kernel))


def fitted(block: int, extent: int, gpu: Gpu) -> int:
    while block > gpu.narrowest_tile and extent <= block // 2:
        block //= 2
    return block


def _usual_tile(kernel: Kernel, gpu: Gpu) -> Tile:
    dots = [inner for inner in kernel.inners if isinstance(inner, Dot)]
    methods, (_, rows, columns) = {method_of(dot, kernel, gpu) for dot in dots}, sides_of(kernel)
    if has_nested(kernel):
        if Method.PLAIN in methods:
            return gpu.plain_tile._replace(columns=gpu.nested_tile.columns)
        return gpu.nested_tile if Method.IN_PARTS in methods else gpu.nested_half_tile
    if points(rows) <= gpu.few_rows or points(columns) <= gpu.few_rows:
        return gpu.streaming_tile
    if Method.PLAIN in methods:
        return gpu.plain_tile
    if Method.IN_PARTS not in methods:
        has_light_loop = sum(expr.cost for expr in kernel.exprs if expr.axes & INNER) < gpu.costly
        return gpu.half_tile if has_light_loop else gpu.half_tile._replace(registers=None)
    must_split = dots[0].args[1].dtype == dots[0].dtype and not isinstance(dots[0].args[1], Joined)
    return gpu.splitting_tile if must_split and points(columns) > gpu.smallest_tile else gpu.presplit_tile
