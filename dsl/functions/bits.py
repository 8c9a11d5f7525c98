"""The ufuncs that work on a number's binary form. Their operands already have the dtypes of NumPy's loop."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusee.functions.slopes import with_slope_of
from fusee.functions.ufuncs import COMPOSED, reinterpret, where
from fusee.ir import dtypes
from fusee.ir.dtypes import F16, F64, I32, I64, U8, U32, U64
from fusee.tracing.operands import converted
from fusee.tracing.tracer import Tracer

_FRACTION_BITS, _BIAS = 52, 1023  # of float64, which holds every narrower float exactly
_EXPONENT_FIELD = 0x7FF << _FRACTION_BITS


def _frexp(x: Tracer) -> tuple[Any, Any]:
    wide = converted(x, F64)
    is_subnormal = abs(wide) < 2.0 ** (1 - _BIAS)
    bits = reinterpret(where(is_subnormal, wide * 2.0**64, wide), I64)
    exponent = ((bits & _EXPONENT_FIELD) >> _FRACTION_BITS) - where(is_subnormal, _BIAS + 63, _BIAS - 1)
    fraction = reinterpret(bits & ~_EXPONENT_FIELD | (_BIAS - 1) << _FRACTION_BITS, F64)
    is_plain = np.isfinite(wide) & (wide != 0)
    return converted(where(is_plain, fraction, wide), x.dtype)[()], converted(where(is_plain, exponent, 0), I32)[()]


def _ldexp(x: Tracer, shift: Tracer) -> Tracer:
    """In two steps, of which only the second can round."""
    fraction, exponent = _frexp(converted(x, F64))
    total = np.clip(exponent + np.clip(converted(shift, I64), -4096, 4096), -1100, 1100)
    for part in (total >> 1, total - (total >> 1)):
        fraction = fraction * reinterpret((part + _BIAS) << _FRACTION_BITS, F64)
    return converted(fraction, x.dtype)


def _smooth_ldexp(x: Tracer, shift: Tracer) -> Tracer:
    return with_slope_of(_ldexp(x, shift), lambda: x * _ldexp(np.ones_like(x), shift))


def _smooth_frexp(x: Tracer) -> tuple[Any, Any]:
    fraction, exponent = _frexp(x)
    return with_slope_of(fraction, lambda: _smooth_ldexp(x, -exponent)), exponent


def _spacing(x: Tracer) -> Any:
    """NumPy steps away from zero, except in float16, where it steps up."""
    towards = converted(math.inf, x.dtype)
    step = np.nextafter(x, towards if x.dtype == F16 else where(x < 0, -towards, towards)) - x
    return where(np.isinf(x), converted(math.nan, x.dtype), step)[()]


def _magnitude(x: Tracer) -> Any:
    return converted(abs(x), dtypes.unsigned(x.dtype))


def _lcm(a: Tracer, b: Tracer) -> Tracer:
    return converted(_magnitude(a) // np.gcd(_magnitude(a), _magnitude(b)) * _magnitude(b), a.dtype)


def _bitwise_count(x: Tracer) -> Tracer:
    """Adds neighbouring fields of 1, 2 and 4 bits, and then all the bytes at once."""
    counts = converted(_magnitude(x), U64 if x.itemsize == 8 else U32)
    ones = dtypes.limits(counts.dtype)[1]
    for width in (1, 2, 4):
        fields = ones // (2**width + 1)
        counts = (counts & fields) + (counts >> width & fields)
    return converted(counts * (ones // 255) >> 8 * (counts.itemsize - 1), U8)


COMPOSED.update(
    frexp=_smooth_frexp,
    ldexp=_smooth_ldexp,
    spacing=_spacing,
    gcd=lambda a, b: converted(np.gcd(_magnitude(a), _magnitude(b)), a.dtype),
    lcm=_lcm,
    bitwise_count=_bitwise_count,
)
