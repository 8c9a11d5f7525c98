"""Device names, and the one place where CuPy is imported."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from fusee.ir.errors import DeviceError
from fusee.ir.targets.gpu import ABSENT_CARD, Card
from fusee.runtime.slots import CUBLAS_FAILED, CUFFT_FAILED
from fusee.runtime.support import Library, ffi

_WAY_OUT = 'Use device="cpu". To try the GPU code without a GPU, use backend="triton-interpreter" or .lower().'
_SHARED_BYTES_ATTRIBUTE = 97  # cudaDevAttrMaxSharedMemoryPerBlockOptin
_FAILURES = ("cuFFT", CUFFT_FAILED), ("cuBLAS", CUBLAS_FAILED), ("CUDA", 0)


class _Thread(threading.local):
    gpus = 0  # counted when it gets its CUDA context


_thread = _Thread()


def parse(device: object) -> str:
    """The canonical name: "cpu" or "cuda:N"."""
    found = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device) if isinstance(device, str) else None
    if not found:
        raise DeviceError(f'unknown device {device!r}. Use "cpu", "cuda" or "cuda:N".')
    return "cpu" if device == "cpu" else f"cuda:{int(found[1] or 0)}"


def number(device: str) -> int:
    return int(device.partition(":")[2])


@functools.cache
def _probe() -> tuple[int, str]:
    """The number of GPUs, and why there are none."""
    try:
        import cupy
    except ImportError as error:
        return 0, f"CuPy can't be imported ({error}); with an NVIDIA GPU, install fusee's cuda12 or cuda13 extra"
    try:
        return cupy.cuda.runtime.getDeviceCount(), "CUDA found no GPU"
    except Exception as error:
        return 0, f"CUDA found no GPU ({error})"


def gpu_count() -> int:
    return _probe()[0]


def is_started() -> bool:
    """Whether anything has used a GPU yet."""
    return bool(_probe.cache_info().currsize and gpu_count())


def require(device: str = "cuda:0") -> Any:
    """CuPy, if `device` is there."""
    count, reason = _probe()
    if not count:
        raise DeviceError(f"no GPU is available: {reason}. {_WAY_OUT}")
    if number(device) >= count:
        raise DeviceError(f"there is no {device}: this machine has {count} GPU(s). Use a lower number.")
    return sys.modules["cupy"]


@functools.cache
def cuda() -> Any:
    """CuPy's bindings of the CUDA runtime."""
    return require().cuda.runtime


@functools.cache
def driver() -> Library:
    require()
    return Library("libcuda.so.1")


def loaded_library(name: str) -> Library:
    """The copy that CuPy has found."""
    with open("/proc/self/maps") as maps:
        paths = [line.split(maxsplit=5)[5].strip() for line in maps if f"/lib{name.lower()}.so" in line]
    if not paths:
        raise DeviceError(f"{name} was not found. Install it with CuPy's ctk extra.")
    return Library(paths[0])


def is_current(index: int) -> bool:
    """Whether this thread's CUDA calls go to GPU `index`. Driver calls need it to have been set once."""
    if not _thread.gpus:
        cuda().setDevice(cuda().getDevice())
        cuda().free(0)
        _thread.gpus = gpu_count()
    return _thread.gpus == 1 or bool(cuda().getDevice() == index)


@contextlib.contextmanager
def using(device: str) -> Iterator[None]:
    cupy = require(device)
    with contextlib.nullcontext() if is_current(number(device)) else cupy.cuda.Device(number(device)):
        yield


@functools.cache
def card(device: str) -> Card:
    if number(device) >= gpu_count():
        return ABSENT_CARD
    gpu = require(device).cuda.Device(number(device))
    shared_bytes = cuda().deviceGetAttribute(_SHARED_BYTES_ATTRIBUTE, gpu.id)
    return Card(int(gpu.compute_capability), shared_bytes, cuda().driverGetVersion() // 1000)


class GpuFunction:
    """A kernel loaded from a cubin."""

    def __init__(self, device: str, cubin: bytes, name: str, shared_bytes: int) -> None:
        with using(device):
            self._module = require().cuda.function.Module()
            self._module.load(cubin)
            self.handle = int(self._module.get_function(name).ptr)
            if shared_bytes > 48 << 10:  # more must be asked for
                allow = driver().function("cuFuncSetAttribute", "int (*)(void *, int, int)")
                check(allow(ffi.cast("void *", self.handle), 8, shared_bytes))


def check(status: int) -> None:
    """Raises for a status of the driver, of cuBLAS or of cuFFT."""
    if status in (2, CUBLAS_FAILED + 3, CUFFT_FAILED + 2):
        raise MemoryError("the GPU is out of memory")
    if status:
        name, base = next(each for each in _FAILURES if status >= each[1])
        raise DeviceError(f'{name} failed with error {status - base}. Use device="cpu" to run without the GPU.')
