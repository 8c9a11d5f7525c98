"""NumPy's type promotion, in which a Python scalar takes the dtype of the arrays that it meets."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import for_user
from fusee.tracing.tracer import Tracer, is_weak

_WEAK_KINDS = {"i": int, "f": float, "c": complex}


def operand(value: Any) -> Any:
    """A traced array, or a Python scalar, which stays one until its dtype is known."""
    return for_user(value) if type(value) is Tracer or is_weak(value) else lift(value)


def promotion_type(value: Any) -> Any:
    """Of an `operand`: its dtype, or int, float or complex."""
    if type(value) is Tracer:
        return _WEAK_KINDS[value.dtype.kind] if is_weak(value) else value.dtype
    return value.__class__


def common_type(*operands: Any) -> DType:
    kinds = map(promotion_type, operands)
    return dtypes.supported(np.result_type(*(kind(0) if isinstance(kind, type) else kind for kind in kinds)))


def promoted(*values: Any, wrap: bool = False) -> list[Tracer]:
    """A Python int that doesn't fit raises, as it does in ufuncs, unless `wrap`."""
    operands = list(map(operand, values))
    dtype = common_type(*operands)
    if wrap and dtype.kind in "iu":
        operands = [lift(x)[...] if promotion_type(x) is int else x for x in operands]
    return [converted(x, dtype) for x in operands]
