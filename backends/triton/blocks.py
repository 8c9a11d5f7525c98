"""The block of points that one GPU program handles.

A block has one or two sides. Each side flattens some of the kernel's axes, the innermost last. The
second side holds the reduced axes or, for a transpose, those along which the stores are contiguous.
Axes that the block needn't span are outer: one program has one point of them, so they cost it scalars.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir.index import Axis
from fusee.ir.kernel.halos import HaloTile
from fusee.ir.kernel.kernel import points
from fusee.ir.targets.gpu import MOST_WARPS, WARP, Gpu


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
    terms: int = 0  # of a matrix product's sums, in each trip
    stages: int = 1  # trips whose loads are under way at once
    registers: int | None = None  # for each thread, at most
    halo_tile: HaloTile | None = None  # for time-tiled stencils
    last_rows_first: bool = False  # the order of the programs, since those rows take the longest

    @property
    def transposes(self) -> bool:
        return len(self.sides) == 2 and not (self.sides[-1].is_reduced or self.terms)

    def programs(self, extents: Sequence[int]) -> int:
        if self.halo_tile:
            return math.prod(self.halo_tile.counts(extents))
        parallel = [side for side in self.sides if not side.is_reduced]
        tiles = [-(-math.prod(extents[axis.number] for axis in side.axes) // side.block) for side in parallel]
        return math.prod(tiles) * math.prod(extents[axis.number] for axis in self.outer)

    def halved(self, gpu: Gpu) -> Blocks:
        """With half the points. The first side gives way first: a reduced side that is cut takes several trips."""
        if self.terms:
            return self._with_smaller_tile(gpu)
        first, *others = self.sides
        if first.block > gpu.narrowest_side or not others:
            sides = (first._replace(block=first.block // 2), *others)
        else:
            sides = (first, others[0]._replace(block=others[0].block // 2))
        return self._replace(sides=sides, warps=max(1, self.warps // 2))

    def _with_smaller_tile(self, gpu: Gpu) -> Blocks:
        rows, columns = self.sides
        if self.stages > 2:
            return self._replace(stages=2)
        if self.terms > gpu.narrowest_tile:
            return self._replace(terms=self.terms // 2)
        if columns.block > rows.block:
            return self._replace(sides=(rows, columns._replace(block=columns.block // 2)))
        rows = rows._replace(block=rows.block // 2)
        return self._replace(sides=(rows, columns), warps=max(1, self.warps // 2), stages=1)


def with_points_per_thread(per_thread: int, *sides: Side) -> Blocks:
    warps = math.prod(side.block for side in sides) // (WARP * per_thread)
    return Blocks(sides, min(MOST_WARPS, max(1, warps)))


def transposing_axes(
    axes: Sequence[Axis], across: tuple[Axis, ...], along: tuple[Axis, ...]
) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The two sides of a block whose operands are contiguous either `across` some axes or `along` others."""
    return (*(axis for axis in axes if axis not in across + along), *across), along
