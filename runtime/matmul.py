"""Finds BLAS, and lays out a matmul step as `native/matmul.c` reads it."""

from __future__ import annotations

import functools
import platform
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.ops.products import blas_order
from fusee.ir.plan.steps import Call
from fusee.runtime.support import Library

LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
LARGEST_INT = 2**31 - 1
# A BLAS's thread count, to get and to set.
_THREAD_CONTROLS = [
    ("scipy_openblas_get_num_threads64_", "scipy_openblas_set_num_threads64_"),
    ("openblas_get_num_threads64_", "openblas_set_num_threads64_"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
]
_WIDE_NAMES = ["scipy_{}64_", "{}64_", "{}$NEWLAPACK$ILP64", "{}_64"]  # of functions that take 64-bit sizes


def blas_functions(dtype: DType, largest: int = 0) -> list[int] | None:
    """gemm, gemv and any thread controls of the BLAS that NumPy has loaded, if it takes sizes up to `largest`."""
    products = _products(dtype, _WIDE_NAMES)
    # An int argument takes a whole word, and so can be passed as 64 bits, everywhere but on Apple's Arm.
    if not products and largest <= LARGEST_INT and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        products = _products(dtype, ["{}"])
    return products and products + (_first_found(_THREAD_CONTROLS) or [0, 0])


def blas_function(dtype: DType, name: str) -> int | None:
    found = _first_found([[pattern.format(f"cblas_{LETTERS[dtype.char]}{name}")] for pattern in _WIDE_NAMES])
    return found[0] if found else None


def _products(dtype: DType, patterns: Sequence[str]) -> list[int] | None:
    letter = LETTERS[dtype.char]
    return _first_found([(p.format(f"cblas_{letter}gemm"), p.format(f"cblas_{letter}gemv")) for p in patterns])


def _first_found(choices: Sequence[Sequence[str]]) -> list[int] | None:
    return next(filter(all, (list(map(_in_numpy, names)) for names in choices)), None)


@functools.cache
def _in_numpy(name: str) -> int:
    core: Any = np._core
    return Library(core._multiarray_umath.__file__).address(name)


def dimensions(step: Call, joins_rows: bool = True) -> list[int]:
    """From `m` on, the fields of a `product`."""
    a, b = (place.layout for place in step.inputs)
    orders = blas_order(a), blas_order(b)
    assert orders[0] and orders[1]
    (a_transposed, lda), (b_transposed, ldb) = orders[0], orders[1]
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch: list[tuple[int, int, int]] = []
    for extent, a_step, b_step in zip(a.shape[:-2], a.strides, b.strides):
        if batch and batch[-1][1:] == (a_step * extent, b_step * extent):
            batch[-1] = batch[-1][0] * extent, a_step, b_step
        elif extent > 1:
            batch.append((extent, a_step, b_step))
    # One matrix against a stack is one taller product.
    if joins_rows and batch and batch[-1][2] == 0 and not a_transposed:
        extent, a_step, _ = batch[-1]
        if a_step == m * lda or (m == 1 and k <= a_step):
            lda, m, batch = lda if m > 1 else a_step, m * extent, batch[:-1]
    batch = batch or [(1, 0, 0)]
    return [m, n, k, a_transposed, lda, b_transposed, ldb, len(batch), *(n for axis in batch for n in axis)]
