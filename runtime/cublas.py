"""cuBLAS's functions and handles, for `native/gpu_libraries.c`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict

from fusee.ir.dtypes import DType
from fusee.runtime import devices
from fusee.runtime.matmul import LETTERS
from fusee.runtime.slots import CUBLAS_FAILED, Operand, Slot
from fusee.runtime.support import Library, ffi

_threads = threading.local()
_idle_handles: defaultdict[str, list[int]] = defaultdict(list)


@functools.cache
def _library() -> Library:
    devices.require().cuda.device.get_cublas_handle()
    return devices.loaded_library("cuBLAS")


def function(name: str, dtype: DType) -> int:
    return _library().address(f"cublas{LETTERS[dtype.char].upper()}{name}_64")


def first_words(name: str, dtype: DType) -> list[Operand | int]:
    """The fields of a `product`, up to its pointers."""
    queue = _library().address("cublasSetStream_v2"), (Slot.CUBLAS, 0), (Slot.STREAM, 0)
    return [function(name, dtype), *queue, dtype.itemsize, dtype.kind == "c"]


class _Handle:
    """Goes to the next thread when its own ends. Destroying it would wait for the whole GPU."""

    def __init__(self, device: str) -> None:
        idle = _idle_handles[device]
        try:
            self.address = idle.pop()
        except IndexError:
            created = ffi.new("intptr_t *")
            status = _library().function("cublasCreate_v2", "int (*)(intptr_t *)")(created)
            devices.check(status and CUBLAS_FAILED + status)
            self.address = int(created[0])
        weakref.finalize(self, idle.append, self.address)


def handle(device: str) -> int:
    """This thread's own, so that nobody else's settings, such as TF32, apply to it."""
    handles = _threads.__dict__
    if device not in handles:
        handles[device] = _Handle(device)
    return int(handles[device].address)
