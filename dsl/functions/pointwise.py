"""Functions of single elements that NumPy doesn't have as ufuncs: tests, choices and a few formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions import shapes, versions
from fusee.functions.checks import check
from fusee.functions.grids import as_indices, wrapped_index
from fusee.functions.slopes import with_slope_of
from fusee.functions.ufuncs import where, with_parts
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import operand, promoted
from fusee.tracing.tracer import Tracer, is_scalar, is_weak, weak


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    x, y = operand(a), operand(b)
    x = lift(x) if is_weak(x) and is_weak(y) else x
    y = y * 1.0 if is_weak(y) else promoted(y, 1.0)[0]
    close = (abs(x - y) <= operand(atol) + operand(rtol) * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return weak(np.all(isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    x, y = lift(a1), lift(a2)
    return x.shape == y.shape and weak(np.all((x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y))


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Any:
    x, y = lift(a1), lift(a2)
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1])) and weak(np.all(x == y))


def _is_infinity(infinity: float) -> Callable[..., Any]:
    def test(x: Any, out: Any = None) -> Any:
        x = lift(x)
        if x.dtype.kind == "c":
            raise TypeError(f"This operation is not supported for {x.dtype} values because it would be ambiguous.")
        return np.equal(x, infinity, out=out)

    return test


implements(np.isposinf)(_is_infinity(math.inf))
implements(np.isneginf)(_is_infinity(-math.inf))
implements(np.isreal)(lambda x: lift(x).imag == 0)
implements(np.iscomplex)(lambda x: lift(x).imag != 0)
implements(np.fix)(lambda x, out=None: np.trunc(lift(x), out=out))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = lift(x)

    def finite(part: Tracer) -> Any:
        largest = np.nextafter(part.dtype.type(np.inf), part.dtype.type(0))
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        result = where(np.isinf(part), where(part > 0, converted(high, part.dtype), converted(low, part.dtype)), part)
        return where(np.isnan(part), converted(nan, part.dtype), result)

    if x.dtype.kind == "c":
        result = with_parts(x, finite(x.real), finite(x.imag))
    else:
        result = finite(x) if dtypes.is_inexact(x.dtype) else shapes.copy(x)
    result = result if copy or is_scalar(x) else into(x, result)
    return result if result.ndim else result[()]


@implements(np.angle)
def angle(z: Any, deg: Any = False) -> Any:
    z = lift(z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.sinc)
def sinc(x: Any) -> Any:
    turn = math.pi * lift(x)
    ratio, series = np.sin(turn) / turn, [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))]
    value = where(turn == 0, 1, ratio)[()]
    return with_slope_of(value, lambda: where(abs(turn) < 0.3, np.polyval(series, turn * turn), ratio))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    *choices, result = promoted(*choicelist, default, wrap=True)
    for number, condition in reversed(list(enumerate(map(lift, condlist)))):
        if condition.dtype != BOOL:
            raise TypeError(f"invalid entry {number} in condlist: should be boolean ndarray")
        result = where(condition, choices[number], result)
    return result


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    if not len(choices):
        raise ValueError("0-length sequence.")
    options = promoted(*choices, wrap=versions.CHOOSE_AND_CONCATENATE_WRAP)
    index = wrapped_index(as_indices(a), len(options), mode)
    if mode == "raise":
        check((index >= 0) & (index < len(options)), "invalid entry in choice array", ValueError)
    result = options[-1]
    for number, option in enumerate(options):
        result = where(index == number, option, result)
    return into(out, result if result.ndim else result[()])


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = lift(x)
    is_single = not shapes.ndim(condlist) or (x.ndim and not shapes.ndim(condlist[0]))
    conditions = [converted(lift(condition), BOOL) for condition in ([condlist] if is_single else condlist)]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(shapes.stack(conditions), 0))
    if len(funclist) != len(conditions):
        raise ValueError(f"with {len(conditions)} condition(s), as many functions are expected, or one more")
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist):
        result[condition] = piece(x[condition], *args, **kw) if callable(piece) else piece
    return result
