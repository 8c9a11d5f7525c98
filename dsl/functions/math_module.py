"""Python's `math` on traced scalars. It raises where NumPy would give a NaN or an infinity."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.ir.dtypes import F64, I64
from fusee.ir.signs import is_never_negative
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, elementwise
from fusee.tracing.tracer import Tracer, node_of, weak

Test = Callable[..., Any]


def _is_pole(x: Tracer) -> Tracer:
    return (x <= 0) & (np.floor(x) == x)


def _has_no_power(x: Tracer, y: Tracer) -> Tracer:
    return (((x < 0) & (np.floor(y) != y)) | ((x == 0) & (y < 0))) & np.isfinite(x) & np.isfinite(y)


_OUT_OF_DOMAIN: dict[str, Test] = {
    "sqrt": lambda x: x < 0,
    "log1p": lambda x: x <= -1,
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    "fmod": lambda x, y: (np.isinf(x) & ~np.isnan(y)) | ((y == 0) & ~np.isnan(x)),
    "pow": _has_no_power,
    "gamma": _is_pole,
    "lgamma": lambda x: _is_pole(x) & np.isfinite(x),
    **dict.fromkeys(["log", "log2", "log10"], lambda x: x <= 0),
    **dict.fromkeys(["asin", "acos"], lambda x: abs(x) > 1),
    **dict.fromkeys(["sin", "cos", "tan"], np.isinf),
}
_OVERFLOWING = "exp exp2 expm1 sinh cosh pow gamma lgamma".split()
_TOTAL = (
    "tanh fabs cbrt copysign hypot isnan isinf isfinite degrees radians nextafter atan atan2 asinh erf erfc".split()
)


def _applied(name: str, *args: Any) -> Tracer:
    operands = [converted(x, F64)[...] for x in args]
    is_inside = name == "sqrt" and is_never_negative(node_of(operands[0]))  # a check would keep a loop out of lanes
    if not is_inside and (is_outside := _OUT_OF_DOMAIN.get(name)):
        check(~is_outside(*operands), "math domain error", ValueError)
    result = getattr(np, name, functools.partial(elementwise, name))(*operands)
    if name in _OVERFLOWING:
        check_range(result, operands)
    return weak(result)


def check_range(result: Tracer, operands: Sequence[Tracer]) -> None:
    is_blown = functools.reduce(operator.and_, map(np.isfinite, operands), np.isinf(result))
    check(~is_blown, "math range error", OverflowError)


@implements(math.log)
def _log(x: Any, *base: Any) -> Tracer:
    return _applied("log", x) / _applied("log", *base) if base else _applied("log", x)


for _name in {*_OUT_OF_DOMAIN, *_OVERFLOWING, *_TOTAL} - {"log"}:
    implements(getattr(math, _name))(functools.partial(_applied, _name))
for _rounding in (np.floor, np.ceil, np.trunc):
    implements(getattr(math, _rounding.__name__))(lambda x, rounded=_rounding: weak(converted(weak(rounded(x)), I64)))
