"""Copies a transposed operand's tile into a local array before the tile's loops read it.

Rows that are a multiple of a large power of two apart share a few cache sets, so reading down a
column evicts each line before its next element is wanted. The local copy has an odd pitch.
"""

from __future__ import annotations

from typing import NamedTuple

from fusee.ir.dtypes import I64, DType
from fusee.ir.index import Axis, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr
from fusee.ir.kernel.kernel import Kernel, stride

MOST_TILES = 2
PITCH_BYTES = 512 + 64  # of a tile's row, which holds 512


class Tile(NamedTuple):
    """A local array, which stands where a pointer does."""

    name: str
    dtype: DType


def conflicting_loads(kernel: Kernel, vector: Axis, across: Axis) -> list[Expr]:
    if min(vector.extent, across.extent) < 64 or any(expr.op == "guard" for expr in kernel.exprs):
        return []
    loads = [load for load in kernel.loads if load.args[0].attr.is_affine and not load.args[0].args]
    loads = [load for load in loads if stride(load.args[0], across) == 1 and stride(load.args[0], vector)]
    return [load for load in loads if load.args[0].attr.stride(vector) * load.dtype.itemsize % 1024 == 0][:MOST_TILES]


def staged(kernel: Kernel, loads: list[Expr], vector: Axis, across: Axis) -> tuple[Kernel, dict[Tile, Expr]]:
    """The kernel with `loads` reading tiles, and the load that fills each tile."""
    builder, tiles = Builder(), {Tile(f"tile{n}", load.dtype): load for n, load in enumerate(loads)}
    by_address = {(load.attr, load.args[0].attr): tile for tile, load in tiles.items()}

    def within(axis: Axis) -> Index:
        return axis.index - Dynamic(builder.make("param", I64, (), f"{axis}_begin"), 0, axis.hi).index

    def redirect(expr: Expr) -> Expr:
        tile = by_address.get((expr.attr, expr.args[0].attr)) if expr.op == "load" else None
        return (
            builder.load(tile, within(vector) * (PITCH_BYTES // tile.dtype.itemsize) + within(across)) if tile else expr
        )

    return kernel.rewritten(builder, kernel.axes, {}, redirect), tiles
