"""The checks that make traced numbers raise where Python would, or where an int would pass 64 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.ir import dtypes, integers, sizes
from fusee.ir.dtypes import F64, DType
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.proofs import form_of, integer, proves_at_most
from fusee.tracing.tracer import Tracer, check_holds, check_operands

# A checked result stays this far inside 64 bits, so adding a small number needs no check: 2**40 additions are too few.
LARGEST, SMALL = float(2**63 - 2**56), 2**16
_GROWING = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "lshift": lambda a, b: a * np.exp2(b),
}


def _range_of(x: Any) -> tuple[int, int]:
    form = form_of(integer(x))
    if sizes.always_at_most(sizes.largest(-form.lo, form.hi), SMALL):
        return form.lo, form.hi
    return -integers.greatest(form * -1), integers.greatest(form)


def _is_int(x: Any) -> bool:
    return x.dtype.kind == "i" if type(x) is Tracer else x.__class__ is int


def _may_overflow(name: str, a: Any, b: Any) -> bool:
    first, second = (sizes.largest(-low, high) for low, high in map(_range_of, (a, b)))
    if name in ("add", "sub"):
        return first + second > int(LARGEST) and min(first, second) > SMALL
    if name == "mul":
        return first * second > int(LARGEST)
    with np.errstate(over="ignore"):
        return bool(_GROWING[name](float(sizes.most(first)), float(sizes.most(second))) > LARGEST)


def check_fits(value: Any) -> None:
    check(
        lift(abs(value) <= LARGEST),
        "a Python int needs more than 64 bits. Use floats, or reduce it with %.",
        OverflowError,
    )


@dispatch.implements(check_operands)
def _check_operands(name: str, a: Any, b: Any) -> None:
    if name in ("truediv", "floordiv", "mod"):
        if type(b) is not Tracer and not b:
            raise ZeroDivisionError("division by zero")
        if type(b) is Tracer and not (_is_int(b) and not _range_of(b)[0] <= 0 <= _range_of(b)[1]):
            check(np.not_equal(b, 0), "division by zero", ZeroDivisionError)
    if name in ("lshift", "rshift") and _is_int(a) and _is_int(b) and _range_of(b)[0] < 0:
        check(lift(b >= 0), "negative shift count", ValueError)
    if name in _GROWING and _is_int(a) and _is_int(b):
        if _may_overflow(name, a, b):
            check_fits(_GROWING[name](converted(a, F64), converted(b, F64)))
    elif name == "pow" and not (np.iscomplexobj(a) or np.iscomplexobj(b)):
        _check_power(converted(a, F64), converted(b, F64), np.power(a, b))


def _check_power(base: Tracer, exponent: Tracer, result: Tracer) -> None:
    is_finite = np.isfinite(base) & np.isfinite(exponent)
    check((base != 0) | ~(exponent < 0) | ~is_finite, "zero to a negative power", ZeroDivisionError)
    message = "a negative Python number to a fractional power is complex. Write complex(x) ** y."
    check(~(base < 0) | (np.floor(exponent) == exponent) | ~is_finite, message, ValueError)
    check(~np.isinf(result) | ~is_finite, "the result of ** is out of range", OverflowError)


@dispatch.implements(check_holds)
def _check_holds(dtype: DType, number: Tracer) -> None:
    (lowest, highest), x = dtypes.limits(dtype), number[...]
    if dtypes.kind(x.dtype) == "f":
        check(~np.isnan(x), "cannot convert float NaN to integer", ValueError)
        whole = np.trunc(converted(x, F64))
        fits = (whole >= float(lowest)) & (whole < float(highest + 1))
    elif np.can_cast(x.dtype, dtype) or x.dtype.kind == "c" or _is_proved_within(x, lowest, highest):
        return
    else:
        fits = (x >= lowest) & (x <= highest)
    check(fits, f"Python integer out of bounds for {dtype}", OverflowError)


def _is_proved_within(x: Tracer, lowest: int, highest: int) -> bool:
    return x.dtype.kind == "i" and proves_at_most(lowest, integer(x)) and proves_at_most(integer(x), highest)
