"""The values that a kernel's integers can take."""

from __future__ import annotations

from collections.abc import Sequence

from fusee.ir.dtypes import DType, limits
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Kernel

Range = tuple[int, int]  # both ends are included


def fits(values: Sequence[int], dtype: DType) -> bool:
    least, most = limits(dtype)
    return all(least <= value <= most for value in values)


def _reachable(expr: Expr, operands: list[Range]) -> list[int]:
    """The extremes of `expr` if it didn't wrap, or nothing if they aren't known."""
    match expr.op, operands:
        case "const", []:
            return [int(expr.value)]
        case "cast", [span]:
            return [*span]
        case "add", [a, b]:
            return [a[0] + b[0], a[1] + b[1]]
        case "subtract", [a, b]:
            return [a[0] - b[1], a[1] - b[0]]
        case "multiply", [a, b]:
            return [x * y for x in a for y in b]
        case "where" | "branch", [_, a, b]:
            return [*a, *b]
    return []


def ranges(kernel: Kernel) -> dict[Expr, Range]:
    found: dict[Expr, Range] = {}
    for expr in kernel.exprs:
        if expr.dtype.kind in "biu":
            is_known = all(arg in found for arg in expr.args)
            ends = _reachable(expr, [found[arg] for arg in expr.args]) if is_known else []
            found[expr] = (min(ends), max(ends)) if ends and fits(ends, expr.dtype) else limits(expr.dtype)
    return found
