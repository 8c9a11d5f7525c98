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
from fusee.backends.triton.accesses import are_vectors
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED
from fusee.ir.kernel.kernel import Kernel, points, stride
from fusee.ir.plan.splitting import is_single_pass, reduces_columns

PROGRAMS = 512  # enough to fill a large GPU
NARROWEST_SIDE = 8  # points: fewer neighbouring floats would not fill a 32-byte sector
HEAVY = 150  # the cost of a point, past which its values crowd the registers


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
    vectors: bool = True  # whether a thread should take neighbouring points

    def programs(self, extents: Sequence[int]) -> int:
        parallel = [side for side in self.sides if not side.is_reduced]
        tiles = [-(-math.prod(extents[axis.number] for axis in side.axes) // side.block) for side in parallel]
        return math.prod(tiles) * math.prod(extents[axis.number] for axis in self.outer)

    def halved(self) -> Blocks:
        """With half the points. The first side gives way first: a reduced side that is cut takes several trips."""
        first, *others = self.sides
        if first.block > NARROWEST_SIDE or not others:
            sides = (first._replace(block=first.block // 2), *others)
        else:
            sides = (first, others[0]._replace(block=others[0].block // 2))
        return self._replace(sides=sides, warps=max(1, self.warps // 2))


def choose_blocks(kernel: Kernel) -> Blocks:
    blocks = _choose_sides(kernel)
    (axes, block), *others = blocks.sides
    limited = {axis for axis, _ in kernel.limits}
    for count in range(1, len(axes)):
        length = points(axes[-count:])
        few_idle = -length % block <= length // 16 or power_of_two(length) == block < 32
        if limited.isdisjoint(axes[-count:]) and few_idle:
            return blocks._replace(sides=(Side(axes[-count:], block), *others), outer=axes[:-count])
    return blocks


def _choose_sides(kernel: Kernel) -> Blocks:
    widest = max((expr.dtype.itemsize for expr in kernel.exprs if expr.op != "index"), default=8)
    heavy = sum(expr.cost for expr in kernel.exprs if expr.axes) > HEAVY
    each = 4 if widest == 8 or heavy else 16 if widest == 1 else 8  # points for each thread
    if kernel.reduced:
        return _columns(kernel, min(each, 8)) if reduces_columns(kernel) else _rows(kernel, each, heavy)
    if across := _transposed_axis(kernel):
        *others, last = kernel.axes
        width = min(64 if each > 4 else 32, power_of_two(last.extent))
        rows = (*(axis for axis in others if axis != across), across)
        return _with_warps(
            2 * each, Side(rows, min(512 * each // width, power_of_two(points(rows)))), Side((last,), width)
        )
    vectors, varying = are_vectors(kernel), sum(bool(load.axes) for load in kernel.loads)
    if widest == 8 and (heavy or varying > 5):
        each = 2
    elif not vectors:  # each access takes an instruction and a mask, and only scalar loads gain from more points
        each = min(each, 8 if widest < 4 or len(kernel.loads) - varying >= 8 else 4)
    block = min(128 * each, max(128, power_of_two(kernel.size // PROGRAMS)), power_of_two(kernel.size))
    return Blocks((Side(kernel.axes, block),), min(4, max(1, block // 32)), vectors=vectors)


def _with_warps(each: int, *sides: Side) -> Blocks:
    return Blocks(sides, min(32, max(1, math.prod(side.block for side in sides) // (32 * each))))


def _transposed_axis(kernel: Kernel) -> Axis | None:
    for address in kernel.addresses if len(kernel.axes) > 1 else ():
        if abs(stride(address, kernel.axes[-1]) or 0) > 4:
            for axis in kernel.axes[:-1]:
                if stride(address, axis) in (1, -1):
                    return axis
    return None


def _reduction(kernel: Kernel, tall: int, wide: int, each: int) -> Blocks:
    rows, length = power_of_two(points(kernel.parallel)), power_of_two(points(kernel.reduced))
    return _with_warps(each, Side(kernel.parallel, min(tall, rows)), Side(kernel.reduced, min(wide, length)))


def _columns(kernel: Kernel, each: int) -> Blocks:
    """For a reduction whose memory is contiguous along the last parallel axis."""
    rows, length, width = points(kernel.parallel), points(kernel.reduced), kernel.parallel[-1].extent
    whole, one_pass = power_of_two(length), is_single_pass(kernel)
    tall = min(power_of_two(rows), max(32, min(256, power_of_two(rows // PROGRAMS))))
    while tall > 32 and -width % tall > width // 16 and width >= 32:
        tall //= 2
    if width <= 16 and length > 256:  # a few long columns: the block covers whole rows, which are contiguous
        tall = power_of_two(width)
        return _reduction(kernel, tall, 2048 // tall, 16 if kernel.is_ordered else 4)
    if whole <= 512 and not one_pass:  # the columns stay in registers between the passes
        tall = min(tall, max(64 if whole <= 128 else 32, 2048 // whole))
        return _reduction(kernel, tall, whole, min(32, max(4, tall * whole // 64)))
    if whole <= 256 * each and not one_pass:
        return _reduction(kernel, 16, whole, 4 * each)
    if kernel.is_ordered and length > 64:  # a scan is quickest within one warp
        return _reduction(kernel, 16, 32 if rows > 32 * PROGRAMS else 128, 16)
    if length > 256 and (rows <= 32 * PROGRAMS or not one_pass):  # few programs, or narrow ones that stay in cache
        return _reduction(kernel, 16, 512, 8)
    if length <= 64 and tall >= 128 and not kernel.is_ordered:
        return _reduction(kernel, tall, 1, 4)  # each thread sums its own columns, with no exchange
    wide = min(whole, (1024 if tall >= 128 else 2048) // tall)
    while wide > 1 and -length % wide > length // 8:  # too many idle lanes in the last trip
        wide //= 2
    return _reduction(kernel, tall, wide, min(8, max(4, tall * wide // 128)))


def _rows(kernel: Kernel, each: int, heavy: bool) -> Blocks:
    rows, length = points(kernel.parallel), points(kernel.reduced)
    whole, spare = power_of_two(length), power_of_two(rows // PROGRAMS)  # rows that a program can take
    parallel = sum(axis.bit for axis in kernel.parallel)
    if length > 256 and rows > 64 and not any(a.axes & REDUCED and a.axes & parallel for a in kernel.addresses):
        sums = sum(expr.op == "reduce" for expr in kernel.exprs)  # over all pairs: rows share their loads
        return _reduction(kernel, min(8, spare), 4096 // min(8, spare), each if sums == 1 else 4)
    if whole > (2048 if is_single_pass(kernel) else 4096 * each):
        # A GPU has too few registers for masks to overlap many masked loads in a thread, so it takes more threads.
        each = max(4, each // 2)
        threads = 1024 if rows < PROGRAMS else min(1024, max(128, whole // (8 * each)))
        return _reduction(kernel, 1, each * threads, each)
    if whole > 1024:
        return _reduction(kernel, 1, whole, 2 * each)
    if whole < 64 or spare == 1:
        return _reduction(kernel, min(1024 // whole, spare), whole, each)
    # The fewer warps a row spans, the less they exchange. But a GPU can't start very small programs fast enough.
    if whole <= 256 and not any(a.axes & REDUCED and a.axes & parallel == parallel for a in kernel.addresses):
        return _reduction(kernel, min(4096 // whole, spare), whole, 16 if heavy else 32)
    return _reduction(kernel, min(max(1, 128 * each // whole), spare), whole, 2 * each)
