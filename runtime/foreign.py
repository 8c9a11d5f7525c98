"""Takes in other libraries' arrays without a copy: CuPy's, DLPack's and those of the CUDA array interface."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.layout import Layout, NDArray, contiguous
from fusee.ir.source import package
from fusee.runtime import devices, dlpack, pools, storage, streams
from fusee.runtime.dlpack import Borrowed
from fusee.runtime.storage import Storage
from fusee.runtime.streams import Queue

OnGpu = tuple[Storage, Layout, DType]


def is_foreign(value: Any) -> bool:
    """Whether it is an array that isn't NumPy's. A class, such as `np.float32`, has the methods but is none."""
    has_protocol = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return has_protocol and not isinstance(value, (np.ndarray, np.generic, type))


def adopt(array: Any) -> NDArray | OnGpu:
    if package(type(array).__module__) == "cupy":
        device = f"cuda:{array.device.id}"
        borrowed = Borrowed(array.data.ptr, array.shape, array.strides, array.dtype, True, array)
        return _on_gpu(borrowed, device, streams.cupy_queue(device))
    return _through_dlpack(array) if hasattr(array, "__dlpack__") else _through_interface(array)


def _through_dlpack(array: Any) -> NDArray | OnGpu:
    kind, number = array.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.PINNED):
        return _on_host(dlpack.borrow(array, None))
    if kind not in (dlpack.CUDA, dlpack.MANAGED):
        raise UnsupportedError(f"{type(array).__name__} is on a device that fusee doesn't support. Copy it to the CPU.")
    home = streams.cupy_queue(f"cuda:{number}")
    return _on_gpu(dlpack.borrow(array, home.handle or streams.LEGACY), home.device, home)


def _through_interface(array: Any) -> OnGpu:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise UnsupportedError("a masked GPU array is not supported. Pass its values and its mask as two arrays.")
    (address, read_only), shape, dtype = interface["data"], tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or [step * dtype.itemsize for step in contiguous(shape).strides]
    device = f"cuda:{devices.cuda().pointerGetAttributes(address).device if address else 0}"
    home = streams.foreign_queue(device, interface["stream"]) if interface.get("stream") else None
    return _on_gpu(Borrowed(address, shape, tuple(strides), dtype, not read_only, array), device, home)


def _on_host(array: Borrowed) -> NDArray:
    size = array.dtype.itemsize
    layout, span = storage.layout_of(array.shape, array.strides, size)
    memory = pools.bytes_at(array.address - layout.offset * size, span * size, array.owner, array.writeable)
    return layout.of(memory.view(array.dtype))


def _on_gpu(array: Borrowed, device: str, home: Queue | None) -> OnGpu:
    dtype = dtypes.supported(array.dtype)
    if not array.dtype.isnative:
        raise UnsupportedError("a GPU array in another byte order is not supported. Swap its bytes first.")
    is_ragged = any(stride % dtype.itemsize for stride, extent in zip(array.strides, array.shape) if extent > 1)
    if (is_ragged or array.address % dtype.alignment) and all(array.shape):
        raise UnsupportedError(
            "a GPU array that is unaligned, or whose strides aren't whole elements, is not supported. Pass a copy."
        )
    layout, span = storage.layout_of(array.shape, array.strides, dtype.itemsize)
    memory = storage.borrow(device, array.address, layout, span, dtype.itemsize, array.owner)
    memory.home, memory.is_foreign, memory.writeable = home, True, array.writeable
    return memory, layout, dtype
