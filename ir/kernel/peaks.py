"""Lets a sum that is weighted by exp(s - max s) share the walk that finds the maximum.

Call g exponential in s if g(s) = g(m) * exp(s - m) for any m. Then the sum of g(s) * w is g(max s) times the sum of
exp(s - max s) * w. That last sum can use the highest s so far, if it is rescaled whenever that rises.
So a softmax's division, a log-sum-exp, and the NaN of a row with no finite score all end up in g(max s).
"""

from __future__ import annotations

from fusee.ir import dtypes
from fusee.ir.dtypes import I32
from fusee.ir.kernel.builder import Builder, replaced
from fusee.ir.kernel.expr import (
    INNER,
    Apply,
    Cast,
    Const,
    Expr,
    Inner,
    Peak,
    Total,
    in_order,
    waits_for_loop,
)
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.score_masks import with_mask


def with_peaks(kernel: Kernel) -> Kernel:
    """Only a product's loop has a peak, and just one. So any other kernel is left to walk again."""
    if not kernel.multiplies or sum(map(_is_maximum, kernel.inners)) != 1:
        return kernel
    kernel = kernel.replacing([x for x in kernel.inners if x.combine == "add" and not x.is_nested], _sharing_walk)
    peaks = [expr for expr in kernel.exprs if isinstance(expr, Peak)]
    if all(x.is_nested or _is_maximum(x) or is_weight(_uncast(x.args[0])) for x in kernel.inners):
        return kernel.replacing(peaks, with_mask)
    return kernel


def _uncast(expr: Expr) -> Expr:
    while isinstance(expr, Cast):
        expr = expr.args[0]
    return expr


def is_weight(expr: Expr) -> bool:
    match expr:
        case Apply(function="exp", args=[Apply(function="subtract", args=[_, Peak()])]):
            return True
    return False


def _is_maximum(expr: Expr) -> bool:
    return isinstance(expr, Total) and expr.combine == "maximum" and dtypes.kind(expr.dtype) == "f"


def _sharing_walk(builder: Builder, total: Expr) -> Expr:
    assert isinstance(total, Inner)
    term, *others = total.args
    maximum = next(filter(_is_maximum, in_order([term])), None)
    if not isinstance(maximum, Total) or maximum.axis != total.axis or any(map(waits_for_loop, others)):
        return total
    (score,) = maximum.args
    if not (found := _exponential_factor(term, score)):
        return total
    weight, conditions = found
    so_far = builder.call("exp", builder.call("subtract", score, builder.add(Peak(score.dtype, (score,)))))
    term = replaced(builder, term, {weight: builder.cast(so_far, weight.dtype)})
    at_maximum = builder.cast(replaced(builder, weight, {score: maximum}), total.dtype)
    if conditions:  # a row that they leave out whole has no factor, which may be a NaN
        counted = builder.add(Total(I32, (builder.cast(builder.all(conditions), I32),), total.axis, "maximum"))
        at_maximum = builder.call("where", builder.call("not_equal", counted, 0), at_maximum, 1)
    return builder.call("multiply", at_maximum, builder.add(total.with_args((term, *others))))


def _passes_through(expr: Expr, functions: tuple[str, str]) -> list[tuple[Expr, list[Expr]]]:
    """The operands that it is linear in, or for sums a shift of, each with its other operands."""
    commutative, one_sided = functions
    match expr:
        case Cast(args=[x]) if dtypes.kind(x.dtype) == dtypes.kind(expr.dtype) == "f":
            return [(x, [])]
        case Apply(args=[a, b]) if expr.function == commutative:
            return [(a, [b]), (b, [a])]
        case Apply(args=[a, b]) if expr.function == one_sided:
            return [(a, [b])]
    return []


def _exponential_factor(term: Expr, score: Expr) -> tuple[Expr, list[Expr]] | None:
    """The part that is exponential in the score, if the term is that times what needn't wait.

    It comes with the conditions outside which the term is zero.
    """
    if _is_exponential(term, score):
        return term, []
    match term:
        case Apply(function="where", args=[condition, kept, Const(value=0)]):
            choices, conditions = [(kept, [condition])], [condition]
        case _:
            choices, conditions = _passes_through(term, ("multiply", "divide")), []
    for operand, rest in choices:
        if not any(map(waits_for_loop, rest)) and (found := _exponential_factor(operand, score)):
            return found[0], found[1] + conditions
    return None


def _beside_invariants(expr: Expr, functions: tuple[str, str]) -> list[Expr]:
    return [x for x, rest in _passes_through(expr, functions) if not any(other.axes & INNER for other in rest)]


def _is_exponential(expr: Expr, score: Expr) -> bool:
    if isinstance(expr, Apply) and expr.function == "exp":
        return _is_shift(expr.args[0], score)
    return any(_is_exponential(x, score) for x in _beside_invariants(expr, ("multiply", "divide")))


def _is_shift(expr: Expr, score: Expr) -> bool:
    return expr is score or any(_is_shift(x, score) for x in _beside_invariants(expr, ("add", "subtract")))
