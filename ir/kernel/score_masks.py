"""Finds a mask in a softmax's scores, so that the blocks which it rules out can be skipped.

However a mask is spelt, it is a condition under which the score is very low. So each condition in the score is tried
both ways. What is left must be monotonic in one product, and then it is highest at one end of that product's range.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import BOOL, F32
from fusee.ir.kernel.builder import Builder, replaced
from fusee.ir.kernel.expr import INNER, Apply, Cast, Const, Dot, Expr, Inner, Peak, in_order
from fusee.ir.scalar import FUNCTIONS

_MONOTONIC = ("add", "subtract", "multiply", "divide", "negative", "tanh", "maximum", "minimum")
_BOUNDS = [2.0**exponent for exponent in (60, 24, 15, 12)]  # on a product. 2 ** 15 is finite as a float16.
_VANISHING = -1000  # an added mask that isn't this low leaves weights that count
_MOST_CONDITIONS = 3


def with_mask(builder: Builder, peak: Expr) -> Expr:
    assert isinstance(peak, Peak)
    (score,) = peak.args
    conditions = [expr for expr in _arithmetic(score) if _is_condition(expr)][:_MOST_CONDITIONS]
    conditions.sort(key=lambda condition: -condition.axes.bit_count())  # one that differs by row rules out the most
    for condition, dropped in itertools.product(conditions, (False, True)):
        masked = replaced(builder, score, {condition: builder.const(dropped, BOOL)})
        if ceiling := _ceiling(builder, masked):
            kept = builder.call("invert", condition) if dropped else condition
            return builder.add(peak.with_args((score, kept, *ceiling)))
    return peak


def _is_condition(expr: Expr) -> bool:
    return expr.dtype == BOOL and not any(isinstance(part, Inner) for part in in_order([expr]))


def _arithmetic(score: Expr) -> list[Expr]:
    """Its parts that vary from term to term, down to conditions, loads and products."""

    def operands(expr: Expr) -> list[Expr]:
        is_arithmetic = isinstance(expr, (Apply, Cast)) and expr.dtype != BOOL
        return [arg for arg in expr.args if arg.axes & INNER] if is_arithmetic else []

    return in_order([score] if score.axes & INNER else [], operands)


def _ceiling(builder: Builder, masked: Expr) -> tuple[Expr, ...] | None:
    """What the score can't exceed. If that depends on a product, the limit on its operands follows."""
    parts = _arithmetic(masked)
    conditions = list(filter(_is_condition, parts))
    cases = [replaced(builder, masked, case) for case in _cases(builder, conditions)]
    if not cases or not all(map(_is_monotonic, cases)):
        return None
    dots = [part for part in parts if isinstance(part, Dot)]
    if not dots:
        return (_highest(builder, cases),)
    if len(dots) > 1:
        return None
    for bound in _BOUNDS:
        ends = [builder.const(end, dots[0].dtype) for end in (bound, -bound)]
        highest = _highest(builder, [replaced(builder, case, {dots[0]: end}) for case in cases for end in ends])
        if _guess(highest) < _VANISHING:
            limit = 0.99 * math.sqrt(bound / sizes.most(dots[0].axis.extent))  # with room for rounding
            return highest, builder.const(limit, F32)
    return None


def _cases(builder: Builder, conditions: list[Expr]) -> Iterator[Mapping[Expr, Expr]]:
    if len(conditions) < _MOST_CONDITIONS:
        for truths in itertools.product((False, True), repeat=len(conditions)):
            yield {condition: builder.const(truth, BOOL) for condition, truth in zip(conditions, truths)}


def _is_monotonic(score: Expr) -> bool:
    """Whether it is a constant, or only rises or only falls with one product."""
    if not score.axes & INNER or isinstance(score, Dot):
        return True
    varying = [arg for arg in score.args if arg.axes & INNER]
    if len(varying) != 1 or dtypes.kind(score.dtype) != "f":
        return False
    if isinstance(score, Apply):
        is_divisor = score.function == "divide" and varying[0] is score.args[1]
        return score.function in _MONOTONIC and not is_divisor and _is_monotonic(varying[0])
    return isinstance(score, Cast) and _is_monotonic(varying[0])


def _highest(builder: Builder, values: list[Expr]) -> Expr:
    highest, *others = dict.fromkeys(values)
    for value in others:
        highest = builder.call("maximum", highest, value)
    return highest


def _guess(root: Expr) -> Any:
    """Its value if all that isn't known yet is one. Only speed depends on this."""
    values: dict[Expr, Any] = {}
    for expr in in_order([root]):
        args = [values[arg] for arg in expr.args]
        with np.errstate(all="ignore"):
            if isinstance(expr, Apply) and expr.function in FUNCTIONS:
                value = FUNCTIONS[expr.function].reference(*args)
            else:
                value = expr.value if isinstance(expr, Const) else args[0] if isinstance(expr, Cast) else 1
            values[expr] = np.asarray(value).astype(expr.dtype)
    return values[root]
