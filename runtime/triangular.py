"""Solves with a lower triangle, through the BLAS that NumPy has loaded."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.ir.layout import NDArray
from fusee.runtime import matmul, pools
from fusee.runtime.support import ffi

PATH = "linalg.solve_lower"
_ROW_MAJOR, _PLAIN, _UPPER, _LOWER, _NOT_UNIT, _LEFT = 101, 111, 121, 122, 131, 141  # CBLAS's numbers
_ALPHAS = {"f": "float", "d": "double"}


def on_host(op: ops.Library, a: NDArray, b: NDArray) -> Any:
    if not (address := matmul.blas_function(a.dtype, "trsm")):
        return op.call(np, a, b)
    alpha, one = _ALPHAS.get(a.dtype.char, "int64_t"), np.ones((), a.dtype)
    trsm = ffi.cast(f"void (*)({'int, ' * 5}int64_t, int64_t, {alpha}{', int64_t' * 4})", address)
    result, (rows, columns), transposed = np.array(b, order="C"), b.shape[-2:], dict(op.options)["transposed"]
    for index in np.ndindex(a.shape[:-2]):
        is_turned = not a[index].flags.c_contiguous and a[index].flags.f_contiguous
        matrix = np.ascontiguousarray(a[index].T if is_turned else a[index])
        form = _ROW_MAJOR, _LEFT, _UPPER if is_turned else _LOWER, _PLAIN + (transposed != is_turned), _NOT_UNIT
        scale = pools.address_of(one) if a.dtype.kind == "c" else 1
        trsm(*form, rows, columns, scale, pools.address_of(matrix), rows, pools.address_of(result[index]), columns)
    return (result,)
