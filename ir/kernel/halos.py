"""The tiles in which a GPU runs several stencils at once, and what each costs.

A program computes a tile, but stores only the part that it owns: the halo around that lacked neighbours at some step.
The tile lies across its lanes, except along one axis that it may walk, keeping the last few rows in registers.
Costs are for one point, in the bytes that memory would move meanwhile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.kernel.expr import Expr, Shifted
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.targets.gpu import WARP, Gpu

WORD = 4  # bytes of a register


class Span(NamedTuple):
    """A tile along one axis."""

    before: int
    owned: int
    after: int

    @property
    def length(self) -> int:
        return sum(self)


class HaloTile(NamedTuple):
    spans: tuple[Span, ...]
    walked: int | None  # the axis's number
    lanes: int
    warps: int

    def counts(self, extents: Sequence[int]) -> list[int]:
        """Of tiles, along each axis."""
        return [-(-extent // span.owned) for extent, span in zip(extents, self.spans)]


def best_tile(kernel: Kernel, gpu: Gpu) -> HaloTile:
    return TileCosts(kernel, gpu).ranked()[0]


def _halos(kernel: Kernel) -> list[Span]:
    """How far its results reach each way."""
    none = (0,) * 2 * len(kernel.axes)
    reach: dict[Expr, tuple[int, ...]] = {}
    for expr in kernel.exprs:
        reach[expr] = own = tuple(map(max, none, none, *(reach[arg] for arg in expr.args)))
        if isinstance(expr, Shifted):
            steps = [signed for step in expr.steps for signed in (-step, step)]
            reach[expr] = tuple(max(0, far + step) for far, step in zip(own, steps))
    widest = tuple(map(max, none, *reach.values()))
    return [Span(before, 0, after) for before, after in zip(widest[::2], widest[1::2])]


def _words(expr: Expr) -> int:
    return -(-expr.dtype.itemsize // WORD)


class TileCosts:
    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self.kernel, self.gpu, self.halos = kernel, gpu, _halos(kernel)
        self.extents = [sizes.hint(axis.extent) for axis in kernel.axes]
        size = math.prod(self.extents)
        self.loaded, self.stored = (
            sum(min(sizes.hint(buffer.size) / size, 1) * buffer.dtype.itemsize for buffer in buffers)
            for buffers in (kernel.loaded, kernel.stored)
        )
        self._arithmetic = gpu.addition_bytes * sum(expr.cost * _words(expr) for expr in kernel.exprs if expr.axes)
        walks = [None, *(number for number, halo in enumerate(self.halos[:-1]) if halo.length)]
        self._traffic = {walked: self._exchanged_and_kept(walked) for walked in walks}

    def _exchanged_and_kept(self, walked: int | None) -> tuple[int, int]:
        """The words that a lane takes from others, and that it holds between rows."""
        rows: dict[tuple[Expr, tuple[int, ...]], list[int]] = {}
        for shift in self.kernel.shifts:
            across = tuple(0 if number == walked else step for number, step in enumerate(shift.steps))
            rows.setdefault((shift.args[0], across), []).append(0 if walked is None else shift.steps[walked])
        exchanged = sum(_words(value) for value, across in rows if any(across))
        return exchanged, sum(_words(value) * (max(steps) - min(steps)) for (value, _), steps in rows.items())

    def ranked(self) -> list[HaloTile]:
        tiles = [
            self._with_walk(HaloTile(spans, walked, lanes, warps))
            for walked in self._traffic
            for lanes, warps in self.gpu.halo_blocks
            for spans in self._fillings(len(self.extents) - 1, lanes, walked)
        ]
        return sorted(tiles, key=self.of)

    def _fillings(self, number: int, room: int, walked: int | None) -> Iterator[tuple[Span, ...]]:
        """The ways to share out some lanes among the axes up to this one."""
        if number < 0:
            yield ()
            return
        for span in [Span(0, 1, 0)] if number == walked else self._spans(number, room):
            yield from ((*outer, span) for outer in self._fillings(number - 1, room // span.length, walked))

    def _spans(self, number: int, room: int) -> Iterator[Span]:
        extent, halo = self.extents[number], self.halos[number]
        is_open = sizes.is_open(self.kernel.axes[number].extent)
        if extent <= room and not is_open:
            yield Span(0, extent, 0)  # it wraps round in the tile
        wanted = sum(bool(each.length) for each in self.halos[:number])
        for length in {room >> halvings for halvings in range(room.bit_length() if wanted else 1)}:
            if halo.length < length < extent + halo.length or (length > halo.length and is_open):
                yield halo._replace(owned=min(length - halo.length, extent))

    def _with_walk(self, tile: HaloTile) -> HaloTile:
        """As long a one as leaves enough programs."""
        if tile.walked is None:
            return tile
        halo, warps_of_rows = self.halos[tile.walked], math.prod(tile.counts(self.extents)) * tile.warps
        rows = max(warps_of_rows // self.gpu.halo_warps, halo.length)
        spans = list(tile.spans)
        spans[tile.walked] = halo._replace(owned=min(rows, self.extents[tile.walked], self.gpu.longest_walk))
        return tile._replace(spans=tuple(spans))

    def of(self, tile: HaloTile) -> float:
        gpu, (exchanged, kept) = self.gpu, self._traffic[tile.walked]
        programs, per_thread = math.prod(tile.counts(self.extents)), tile.lanes // (WARP * tile.warps)
        trips = 1 if tile.walked is None else tile.spans[tile.walked].length
        repeats = programs * trips * tile.lanes / math.prod(self.extents)
        work = repeats * (self._arithmetic + exchanged * gpu.exchange_bytes + gpu.addition_bytes * kept)
        memory = (self.stored + self.loaded * repeats**0.5) * (1 + gpu.narrowest_side / self._run(tile))
        crowding = max(1, kept * per_thread / gpu.most_kept_words)
        idling = max(1, gpu.programs / programs)
        return math.hypot(work, memory) * crowding**2 * idling

    def _run(self, tile: HaloTile) -> int:
        """The neighbouring points in memory that it owns."""
        run = 1
        for number in reversed(range(len(self.extents))):
            run *= 1 if number == tile.walked else tile.spans[number].owned
            if number == tile.walked or tile.spans[number].owned < self.extents[number]:
                break
        return run
