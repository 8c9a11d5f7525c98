"""cuFFT's functions and plans, for `native/gpu_libraries.c`.

A call brings its own work area, so a plan serves any stream. It is set just before each use, so a plan is one thread's.
"""

from __future__ import annotations

import functools
import importlib
import math
import threading
import weakref
from collections.abc import Sequence

from fusee.ir import ops
from fusee.ir.dtypes import F32, real_part
from fusee.runtime import devices, storage
from fusee.runtime.slots import CUFFT_FAILED, Operand, Slot
from fusee.runtime.streams import Queue
from fusee.runtime.support import Library, ffi

MOST_PLANS = 256
_SINGLE_TYPES, _DOUBLE = {"fft": 0x29, "ifft": 0x29, "rfft": 0x2A, "irfft": 0x2C}, 0x40  # cufftType
_MAKE_PLAN = f"int, int64_t *, {'int64_t, ' * 6}int, int64_t, size_t *"


@functools.cache
def _library() -> Library:
    importlib.import_module("cupy.cuda.cufft").getVersion()
    return devices.loaded_library("cuFFT")


def _call(name: str, parameters: str, *arguments: object) -> None:
    status = _library().function(name, f"int (*)({parameters})")(*arguments)
    devices.check(status and CUFFT_FAILED + status)


def words_of(op: ops.Fourier, number: int) -> list[Operand | int]:
    """The fields of a `transform`, up to its pointers."""
    functions = [_library().address(f"cufft{name}") for name in ("SetStream", "SetWorkArea", "XtExec")]
    copy, (shape, dtype) = devices.driver().address("cuMemcpyDtoDAsync_v2"), op.types[1]
    direction, nbytes = 1 if op.name.startswith("i") else -1, math.prod(shape) * dtype.itemsize
    return [*functions, copy, (Slot.CUFFT, 0), (Slot.STREAM, 0), number, direction, op.name == "irfft", nbytes]


class _Plan:
    def __init__(self, op: ops.Fourier) -> None:
        handle, work_bytes, (shape, dtype) = ffi.new("int *"), ffi.new("size_t *"), op.types[0]
        _call("cufftCreate", "int *", handle)
        self.handle, rank = handle[0], len(op.lengths)
        weakref.finalize(self, _call, "cufftDestroy", "int", self.handle).atexit = False
        _call("cufftSetAutoAllocation", "int, int", self.handle, 0)
        kind, packed = _SINGLE_TYPES[op.name] + _DOUBLE * (real_part(dtype) != F32), (0, 1, 0)
        problem = rank, op.lengths, *packed, *packed, kind, math.prod(shape[:-rank])
        _call("cufftMakePlanMany64", f"int, {_MAKE_PLAN}", self.handle, *problem, work_bytes)
        self.work_bytes = work_bytes[0]


@functools.lru_cache(MOST_PLANS)
def _plan(op: ops.Fourier, device: str, thread: int) -> _Plan:
    return _Plan(op)


class Plans:
    """What one call needs for its transforms. It may be dropped once they are queued."""

    def __init__(self, transforms: Sequence[ops.Fourier], queue: Queue) -> None:
        self._plans = [_plan(op, queue.device, threading.get_ident()) for op in transforms]
        self._work_area = storage.on_gpu(queue, max(plan.work_bytes for plan in self._plans))
        self._words = ffi.new("int64_t[]", [self._work_area.address, *(plan.handle for plan in self._plans)])
        self.address = int(ffi.cast("intptr_t", self._words))
