"""Chooses the tile of a kernel that has matrix products, and the blocks of their sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Dot, Load, index_of, varying_parts
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.tiles import has_nested, runs_along, sides_of
from fusee.ir.targets.cpu import Cpu


class Box(NamedTuple):
    """A part of some axes that counts as one. Only the outermost axis that it spans can be cut short."""

    tiles: dict[Axis, int]

    @property
    def size(self) -> int:
        """The most points that it can have."""
        return sizes.most(math.prod(self.tiles.values()))

    @property
    def spanned(self) -> list[Axis]:
        return [axis for axis, tile in self.tiles.items() if not sizes.always_equal(tile, 1)]

    @property
    def present(self) -> str:
        """The points that it has here."""
        return " * ".join(f"({axis}_end - {axis}_begin)" for axis in self.spanned) or "1"

    @property
    def is_whole(self) -> bool:
        return all(sizes.always_at_most(axis.extent, tile) for axis, tile in self.tiles.items())

    def comes_in(self, unit: int) -> bool:
        """Whether its count is always a multiple of `unit`."""
        first, *rest = self.spanned or [Axis(0, 1)]
        counts = first.extent, self.tiles.get(first, 1)
        return all(sizes.always_divides(unit, count * points(rest)) for count in counts)


class ProductTile(NamedTuple):
    """Vectors lie along one side of the tile, its lanes. The other side lies across them."""

    lanes: Box
    across: Box
    lane_operand: int  # the position, in each product, of the one that varies along the lanes
    panel_bytes: int
    terms: int  # in a block
    streams: bool  # the lanes' operand is used too few times to repay packing it


def box_of(axes: Sequence[Axis], most: int, unit: int = 1) -> Box:
    """Nearly even boxes of at most about `most` points, in whole units where that can be."""
    tiles, inside = dict.fromkeys(axes, 1), 1
    for axis in reversed(axes):
        room = most // inside
        if sizes.is_open(axis.extent):
            tiles[axis] = max(1, room)
            break
        if axis.extent > room:
            step = unit // math.gcd(unit, inside)
            even = -(-axis.extent // -(-axis.extent // max(1, room)))
            tiles[axis] = -(-even // step) * step if step <= room else even
            break
        tiles[axis], inside = axis.extent, inside * axis.extent
    return Box(tiles)


def choose_tile(kernel: Kernel, cpu: Cpu) -> ProductTile:
    outer, rows, columns = sides_of(kernel)
    dots = [inner for inner in kernel.inners if isinstance(inner, Dot)]
    size = max(dot.dtype.itemsize for dot in dots)
    if has_nested(kernel):  # with lanes along the rows, totals need no folding, and the walked operands no packing
        lanes, across = box_of(rows, cpu.panel_bytes // size), box_of(columns, cpu.widest_nested_side)
        return ProductTile(lanes, across, 0, cpu.panel_bytes, cpu.nested_terms, False)
    lane_operand = _lane_operand(dots[0], (rows, columns), cpu)
    along, other = (rows, columns) if lane_operand == 0 else (columns, rows)
    streams = points(other) <= cpu.few_rows
    with sizes.tuning():
        panel = _panel_bytes(sizes.hint(points(along)) * size, cpu)
        width, height = _shared_out((outer, along, other), cpu.tile_lane_bytes // size, panel // size, cpu)
    lanes, across = box_of(along, width, panel // size), box_of(other, height, cpu.panel_rows)
    terms = cpu.streamed_terms if streams else cpu.walked_terms if points(along) <= cpu.few_rows else cpu.block_terms
    return ProductTile(lanes, across, lane_operand, panel, terms, streams)


def _lane_operand(dot: Dot, sides: Sequence[Sequence[Axis]], cpu: Cpu) -> int:
    """The second, unless it would have to be transposed for few uses, or the first is windows that lie that way."""
    for short, long in ((0, 1), (1, 0)):
        if points(sides[short]) <= cpu.few_rows < points(sides[long]):
            return long if runs_along(dot.args[long], sides[long][-1]) else short
    first, rows = dot.args[0], sides[0]
    is_windows = any(isinstance(x, Load) and not index_of(x.address).is_affine for x in varying_parts([first]))
    return 0 if is_windows and rows and runs_along(first, rows[-1]) else 1


def _panel_bytes(lane_bytes: int, cpu: Cpu) -> int:
    """The widest, unless a narrower one wastes far less."""
    panel = cpu.panel_bytes
    while panel > cpu.line_bytes and 4 * (-lane_bytes % panel - -lane_bytes % (panel // 2)) > lane_bytes:
        panel //= 2
    return panel


def _shared_out(sides: Sequence[Sequence[Axis]], width: int, unit: int, cpu: Cpu) -> tuple[int, int]:
    (outer, lanes, across), height = [sizes.hint(points(side)) for side in sides], cpu.tile_rows
    while outer * -(-lanes // width) * -(-across // height) < cpu.fewest_product_tasks:
        if width > unit and lanes > width // 2:
            width //= 2
        elif height > cpu.smallest_tile:
            height //= 2
        else:
            break
    return width, height
