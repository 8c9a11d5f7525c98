"""Chooses the block of points that one GPU program handles.

A block has one or two sides. Each side flattens some of the kernel's axes, the innermost last. The
second side holds the reduced axes or, for a transpose, the axis along which the stores are contiguous.
Axes that the block needn't span are outer: one program has one point of them, so they cost it scalars.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.text import power_of_two
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED
from fusee.ir.kernel.kernel import Kernel, points, stride
from fusee.ir.plan.splitting import is_single_pass, reduces_columns

PROGRAMS = 512  # enough to fill a large GPU


class Side(NamedTuple):
    axes: tuple[Axis, ...]
    block: int

    @property
    def is_reduced(self) -> bool:
        return bool(self.axes) and self.axes[0].reduced

    @property
    def trips(self) -> int:
        return -(-points(self.axes) // self.block)


class Blocks(NamedTuple):
    sides: tuple[Side, ...]
    warps: int
    outer: tuple[Axis, ...] = ()

    def programs(self, extents: Sequence[int]) -> int:
        parallel = [side for side in self.sides if not side.is_reduced]
        tiles = [-(-math.prod(extents[axis.number] for axis in side.axes) // side.block) for side in parallel]
        return math.prod(tiles) * math.prod(extents[axis.number] for axis in self.outer)


def choose_blocks(kernel: Kernel) -> Blocks:
    blocks = _choose_sides(kernel)
    (axes, block), *others = blocks.sides
    limited = {axis for axis, _ in kernel.limits}
    for count in range(1, len(axes)):
        length = points(axes[-count:])
        if limited.isdisjoint(axes[-count:]) and -length % block <= length // 16:  # few lanes are left idle
            return Blocks((Side(axes[-count:], block), *others), blocks.warps, axes[:-count])
    return blocks


def _choose_sides(kernel: Kernel) -> Blocks:
    widest = max((expr.dtype.itemsize for expr in kernel.exprs if expr.op != "index"), default=8)
    heavy = sum(expr.cost for expr in kernel.exprs if expr.axes) > 150
    each = 4 if widest == 8 or heavy else 16 if widest == 1 else 8  # points for each thread
    if kernel.reduced:
        return _reduction(kernel, each)
    if across := _transposed_axis(kernel):
        *others, last = kernel.axes
        width = min(64 if each > 4 else 32, power_of_two(last.extent))
        rows = (*(axis for axis in others if axis != across), across)
        return _with_warps(
            2 * each, Side(rows, min(512 * each // width, power_of_two(points(rows)))), Side((last,), width)
        )
    block = min(128 * each, max(128, power_of_two(kernel.size // PROGRAMS)), power_of_two(kernel.size))
    return Blocks((Side(kernel.axes, block),), min(4, max(1, block // 32)))


def _with_warps(each: int, *sides: Side) -> Blocks:
    return Blocks(sides, min(32, max(1, math.prod(side.block for side in sides) // (32 * each))))


def _transposed_axis(kernel: Kernel) -> Axis | None:
    for address in kernel.addresses if len(kernel.axes) > 1 else ():
        if abs(stride(address, kernel.axes[-1]) or 0) > 4:
            for axis in kernel.axes[:-1]:
                if stride(address, axis) in (1, -1):
                    return axis
    return None


def _reduction(kernel: Kernel, each: int) -> Blocks:
    rows, length = points(kernel.parallel), points(kernel.reduced)
    whole, one_pass = power_of_two(length), is_single_pass(kernel)
    parallel = sum(axis.bit for axis in kernel.parallel)
    if reduces_columns(kernel):
        tall = min(power_of_two(rows), max(32, min(256, power_of_two(rows // PROGRAMS))))
        width = kernel.parallel[-1].extent
        while tall > 32 and -width % tall > width // 16 and width >= 32:
            tall //= 2
        wide = min(whole, 2048 // tall)
        if whole <= 64 and not one_pass:
            tall, wide = min(tall, 4096 // whole), whole
        while one_pass and wide > 1 and -length % wide > length // 8:  # too many idle lanes in the last trip
            wide //= 2
        each = min(16, max(4, tall * wide // 128))
        if one_pass and length <= 64 and tall >= 128 and not kernel.is_ordered:
            wide, each = 1, 4  # each thread sums its own columns, with no exchange
    elif length > 256 and not any(a.axes & REDUCED and a.axes & parallel for a in kernel.addresses) and rows > 64:
        tall, wide = min(16, max(1, power_of_two(rows // (2 * PROGRAMS)))), 128  # all pairs: rows share their loads
    elif whole <= (2048 if one_pass else 32768 * each // 8):
        tall, wide = max(1, min(1024 // whole, power_of_two(rows // PROGRAMS))), whole
        each *= 1 if wide <= 1024 else 2
    else:
        tall, wide = 1, 256 * each
    return _with_warps(each, Side(kernel.parallel, tall), Side(kernel.reduced, wide))
