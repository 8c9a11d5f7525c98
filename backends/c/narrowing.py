"""Rewrites that let a vector hold more lanes, or convert less often."""

from __future__ import annotations

from collections.abc import Sequence

from fusee.ir.dtypes import F16, F32, I32, I64, U64, DType, limits
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Apply, Branch, Cast, Const, Expr, Reduce
from fusee.ir.kernel.kernel import Kernel, points

Range = tuple[int, int]  # both ends are included


def fits(values: Sequence[int], dtype: DType) -> bool:
    least, most = limits(dtype)
    return all(least <= value <= most for value in values)


def with_narrow_sums(kernel: Kernel) -> Kernel:
    """NumPy sums every integer in 64 bits. Where no total can need more than 32, half as many vectors do."""
    sums = [total for total in kernel.reductions if total.combine == "add" and total.dtype in (I64, U64)]
    if not sums:
        return kernel
    ranges, terms = _ranges(kernel), points(kernel.reduced)

    def narrowed(builder: Builder, total: Expr) -> Expr:
        return builder.cast(builder.add(Reduce(I32, (builder.cast(total.args[0], I32),), "add")), total.dtype)

    small = [total for total in sums if fits([end * terms for end in ranges[total.args[0]]], I32)]
    return kernel.replacing(small, narrowed)


def without_half_round_trips(kernel: Kernel) -> Kernel:
    """A conversion cuts the vector loop, so a float16 that only passes between operations stays a float32."""

    def converts(expr: Expr, source: DType, target: DType) -> bool:
        return isinstance(expr, Cast) and (expr.args[0].dtype, expr.dtype) == (source, target)

    def rounded(builder: Builder, trip: Expr) -> Expr:
        return builder.add(Apply(F32, trip.args[0].args, "round_to_f16"))

    trips = [expr for expr in kernel.exprs if converts(expr, F16, F32) and converts(expr.args[0], F32, F16)]
    return kernel.replacing(trips, rounded)


def _ranges(kernel: Kernel) -> dict[Expr, Range]:
    """The values that each of the kernel's integers can take."""
    found: dict[Expr, Range] = {}
    for expr in kernel.exprs:
        if expr.dtype.kind in "biu":
            is_known = all(arg in found for arg in expr.args)
            ends = _extremes(expr, [found[arg] for arg in expr.args]) if is_known else []
            found[expr] = (min(ends), max(ends)) if ends and fits(ends, expr.dtype) else limits(expr.dtype)
    return found


def _extremes(expr: Expr, operands: list[Range]) -> list[int]:
    """Those of `expr` if it didn't wrap, or nothing if they aren't known."""
    match expr, operands:
        case Const(value=value), []:
            return [int(value)]
        case Cast(), [span]:
            return [*span]
        case Apply(function="add"), [a, b]:
            return [a[0] + b[0], a[1] + b[1]]
        case Apply(function="subtract"), [a, b]:
            return [a[0] - b[1], a[1] - b[0]]
        case Apply(function="multiply"), [a, b]:
            return [x * y for x in a for y in b]
        case Apply(function="where") | Branch(), [_, a, b]:
            return [*a, *b]
    return []
