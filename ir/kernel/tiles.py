"""How a kernel with matrix products lies in tiles.

A tile has rows and columns. Each product takes its first operand from the rows and its second from the columns.
A first operand, or a total, may hold another product: of the rows by a block of its own inner axis.
"""

from __future__ import annotations

from typing import NamedTuple

from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Dot, Expr, Inner, Load, varying_parts
from fusee.ir.kernel.kernel import Kernel, stride


class Sides(NamedTuple):
    outer: tuple[Axis, ...]  # a tile has one point of each
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]


def sides_of(kernel: Kernel) -> Sides:
    first = second = neither = 0
    for inner in kernel.inners:
        first |= inner.args[0].axes
        if inner.is_nested:
            neither |= inner.args[1].axes
        elif isinstance(inner, Dot):
            second |= inner.args[1].axes
    rows = tuple(axis for axis in kernel.axes if axis.bit & first & ~(second | neither))
    columns = tuple(axis for axis in kernel.axes if axis.bit & second & ~(first | neither))
    return Sides(tuple(axis for axis in kernel.axes if axis not in rows + columns), rows, columns)


def in_tile_order(a: Expr, b: Expr, around: Axis | None) -> tuple[Expr, Expr]:
    """The operands of a product that varies along the inner axis `around`, if along any."""
    is_turned = a.axes & around.bit if around else holds_product(b)
    return (b, a) if is_turned else (a, b)


def holds_product(operand: Expr) -> bool:
    return any(isinstance(expr, Inner) for expr in varying_parts([operand]))


def has_nested(kernel: Kernel) -> bool:
    return any(inner.is_nested for inner in kernel.inners)


def runs_along(operand: Expr, axis: Axis) -> bool:
    """Whether what it loads at each step is contiguous along that axis."""
    loads = [expr for expr in varying_parts([operand]) if isinstance(expr, Load) and expr.axes & axis.bit]
    return all(stride(load.address, axis) == 1 for load in loads)
