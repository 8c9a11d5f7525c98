"""The element types that fusee compiles."""

import sys
from typing import Any, TypeAlias

import numpy as np

from fusee.ir.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
I32, I64 = np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
C64, C128 = np.dtype(np.complex64), np.dtype(np.complex128)

_NATIVE = {np.dtype(code): np.dtype(np.dtype(code).str) for code in "?bhilqBHILQefdFD"}


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted as a float."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and kind(dtype) == "f"


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def real_part(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def supported(dtype: Any) -> DType:
    """`dtype` in native byte order, or an error if it can't be compiled."""
    dtype = np.dtype(dtype)
    native = _NATIVE.get(dtype if dtype.isnative else dtype.newbyteorder())
    if native is not None:
        return native
    if is_bfloat16(dtype):
        return dtype
    raise UnsupportedError(
        f"dtype {dtype} is not supported. Convert with astype to bool, an integer type, "
        "float16, bfloat16, float32, float64, complex64 or complex128."
    )


def identity(reduction: str, dtype: DType) -> Any:
    """The value that `reduction` (add, multiply, maximum or minimum) leaves others unchanged by."""
    if reduction in ("add", "multiply"):
        return dtype.type(reduction == "multiply")
    lowest, highest = limits(dtype)
    return dtype.type(lowest if reduction == "maximum" else highest)


def scan_identity(reduction: str, dtype: DType) -> Any:
    """Like `identity`, but a running sum starts from -0.0, which alone leaves -0.0 as it is."""
    return -dtype.type(0) if reduction == "add" and is_inexact(dtype) else identity(reduction, dtype)


def limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def poison(dtype: DType) -> Any:
    """What deterministic mode puts in uninitialised memory."""
    if dtype.kind == "c":
        return dtype.type(complex(np.nan, np.nan))
    return dtype.type(np.nan if kind(dtype) == "f" else limits(dtype)[1])


def sorts_last(dtype: DType) -> Any:
    return complex(np.nan, np.nan) if dtype.kind == "c" else np.nan if is_inexact(dtype) else identity("minimum", dtype)


def finfo(dtype: DType) -> Any:
    return (sys.modules["ml_dtypes"] if is_bfloat16(dtype) else np).finfo(dtype)
