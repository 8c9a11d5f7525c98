"""The checks that make arithmetic on traced Python numbers raise where Python would, or would pass 64 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.ir import integers
from fusee.ir.dtypes import F64
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.proofs import form_of, integer
from fusee.tracing.tracer import Tracer, check_operands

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
    if max(-form.lo, form.hi) <= SMALL:
        return form.lo, form.hi
    return -integers.greatest(form * -1), integers.greatest(form)


def _is_int(x: Any) -> bool:
    return x.dtype.kind == "i" if type(x) is Tracer else x.__class__ is int


def _may_overflow(name: str, a: Any, b: Any) -> bool:
    first, second = (max(map(abs, _range_of(x))) for x in (a, b))
    if name in ("add", "sub"):
        return min(first, second) > SMALL and first + second > LARGEST
    with np.errstate(over="ignore"):
        return bool(_GROWING[name](float(first), float(second)) > LARGEST)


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
        if type(b) is Tracer and not (_is_int(b) and 0 not in range(_range_of(b)[0], _range_of(b)[1] + 1)):
            check(np.not_equal(b, 0), "division by zero", ZeroDivisionError)
    elif name in _GROWING and _is_int(a) and _is_int(b) and _may_overflow(name, a, b):
        check_fits(_GROWING[name](converted(a, F64), converted(b, F64)))
