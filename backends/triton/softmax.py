"""Gives a softmax of nested products, and its gradient, the hardware's quick exponential and division.

Their errors are as small as those of the scores.
"""

from __future__ import annotations

from dataclasses import replace

from fusee.ir.dtypes import F32
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import INNER, Apply, Cast, Expr, Inner, in_order
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.tiles import has_nested, holds_product

_CONTINUOUS = {"add", "subtract", "multiply", "divide", "negative", "where"}


def with_rough_weights(kernel: Kernel) -> Kernel:
    if not has_nested(kernel):
        return kernel
    calls = [expr for expr in kernel.exprs if isinstance(expr, Apply) and expr.dtype == F32 and expr.axes & INNER]
    weights = [call for call in calls if call.function == "exp" and holds_product(call)]
    if not weights:
        return kernel
    exact = set(in_order(arg for expr in kernel.exprs if _magnifies(expr) for arg in expr.args))
    return kernel.replacing([*weights, *(x for x in calls if x.function == "divide" and x not in exact)], _roughly)


def _magnifies(expr: Expr) -> bool:
    """Whether a rounding of its operands might show. Scores do, since kernels must agree on their maximum."""
    if not expr.axes & INNER:
        return isinstance(expr, Inner) and expr.combine != "add"
    if isinstance(expr, Apply):
        return expr.function not in _CONTINUOUS
    return isinstance(expr, Cast) and expr.dtype.kind in "biu"


def _roughly(builder: Builder, call: Expr) -> Expr:
    assert isinstance(call, Apply)
    return builder.add(replace(call, function=f"rough_{call.function}"))
