"""Finds BLAS and cuBLAS, and lays out a matmul step as `native/matmul.c` reads it."""

from __future__ import annotations

import functools
import platform
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.errors import DeviceError
from fusee.ir.layout import Layout
from fusee.ir.ops.products import blas_order
from fusee.runtime import devices
from fusee.runtime.support import Library, ffi

_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
LARGEST_INT = 2**31 - 1
# A BLAS's thread count, to get and to set.
_THREAD_CONTROLS = [
    ("scipy_openblas_get_num_threads64_", "scipy_openblas_set_num_threads64_"),
    ("openblas_get_num_threads64_", "openblas_set_num_threads64_"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
]
_WIDE_NAMES = ["scipy_{}64_", "{}64_", "{}$NEWLAPACK$ILP64", "{}_64"]  # of functions that take 64-bit sizes
_threads = threading.local()
_idle_handles: defaultdict[str, list[int]] = defaultdict(list)


def blas_functions(dtype: DType, largest: int = 0) -> list[int] | None:
    """gemm, gemv and any thread controls of the BLAS that NumPy has loaded, if it takes sizes up to `largest`."""
    products = _products(dtype, _WIDE_NAMES)
    # An int argument takes a whole word, and so can be passed as 64 bits, everywhere but on Apple's Arm.
    if not products and largest <= LARGEST_INT and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        products = _products(dtype, ["{}"])
    return products and products + (_first_found(_THREAD_CONTROLS) or [0, 0])


def blas_function(dtype: DType, name: str) -> int | None:
    found = _first_found([[pattern.format(f"cblas_{_LETTERS[dtype.char]}{name}")] for pattern in _WIDE_NAMES])
    return found[0] if found else None


def _products(dtype: DType, patterns: Sequence[str]) -> list[int] | None:
    letter = _LETTERS[dtype.char]
    return _first_found([(p.format(f"cblas_{letter}gemm"), p.format(f"cblas_{letter}gemv")) for p in patterns])


def _first_found(choices: Sequence[Sequence[str]]) -> list[int] | None:
    return next(filter(all, (list(map(_in_numpy, names)) for names in choices)), None)


@functools.cache
def _in_numpy(name: str) -> int:
    core: Any = np._core
    return Library(core._multiarray_umath.__file__).address(name)


@functools.cache
def _cublas() -> Library:
    """The copy that CuPy has found."""
    devices.require().cuda.device.get_cublas_handle()
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[5].strip() for line in maps if "/libcublas.so" in line]
    if not paths:
        raise DeviceError("cuBLAS was not found. Install it with CuPy's ctk extra.")
    return Library(paths[0])


def cublas_functions(dtype: DType) -> list[int]:
    names = (f"cublas{_LETTERS[dtype.char].upper()}gemmStridedBatched_64", "cublasSetStream_v2")
    return [_cublas().address(name) for name in names]


class _Handle:
    """Goes to the next thread when its own ends. Destroying it would wait for the whole GPU."""

    def __init__(self, device: str) -> None:
        idle = _idle_handles[device]
        try:
            self.address = idle.pop()
        except IndexError:
            handle = ffi.new("intptr_t *")
            status = _cublas().function("cublasCreate_v2", "int (*)(intptr_t *)")(handle)
            devices.check(status and 10000 + status)
            self.address = int(handle[0])
        weakref.finalize(self, idle.append, self.address)


def cublas_handle(device: str) -> int:
    """This thread's own, so that nobody else's settings, such as TF32, apply to it."""
    handles = _threads.__dict__
    if device not in handles:
        handles[device] = _Handle(device)
    return int(handles[device].address)


def dimensions(a: Layout, b: Layout) -> list[int]:
    """From `m` on, the fields of a `product`."""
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
    if batch and batch[-1][2] == 0 and not a_transposed:  # one matrix against a stack is one taller product
        extent, step, _ = batch[-1]
        if step == m * lda or (m == 1 and k <= step):
            lda, m, batch = lda if m > 1 else step, m * extent, batch[:-1]
    batch = batch or [(1, 0, 0)]
    return [m, n, k, a_transposed, lda, b_transposed, ldb, len(batch), *(n for axis in batch for n in axis)]
