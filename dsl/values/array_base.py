"""An array's memory and layout, which is all that a program needs of it.

`fusee.Array` adds the operations. Those are programs themselves, so the class is handed down to whatever makes arrays.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import located
from fusee.ir.layout import Layout, NDArray, contiguous, inverse
from fusee.ir.source import user_line
from fusee.runtime import devices, foreign, storage, transfers
from fusee.runtime.storage import Storage
from fusee.runtime.transfers import Span
from fusee.tracing.methods import ArrayMethods
from fusee.tracing.operands import check_plain

Ours = TypeVar("Ours", bound="ArrayBase")


class ArrayBase(ArrayMethods):
    __slots__ = ("_memory", "_layout", "dtype", "_writeable", "_leaf_type", "_lowest", "__weakref__")

    def __init__(self, memory: Storage, layout: Layout, dtype: DType, writeable: bool = True) -> None:
        self._memory, self._layout, self.dtype, self._writeable = memory, layout, dtype, writeable
        self._leaf_type: Any = None
        self._lowest = layout.bounds[0] * dtype.itemsize if layout.offset else 0  # in bytes

    @property
    def _storage(self) -> Storage:
        if self._memory.is_donated:
            message = "this array was donated to a jitted function. Use the function's result, or donate a copy."
            raise located(RuntimeError, message, user_line())
        return self._memory

    @property
    def _span(self) -> Span:
        """From its lowest element."""
        return Span(self._storage, self._lowest)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._memory.device

    @property
    def is_pinned(self) -> bool:
        """Whether it is in page-locked host memory, which a GPU can copy from and to directly."""
        return self._memory.is_pinned

    def _numpy(self, writing: bool = False) -> NDArray:
        """Its memory if that is on the host, or else a copy."""
        if self.device != "cpu":
            return moved(self, "cpu", False)._numpy()
        self._storage.wait(writing)
        view = self._storage.numpy(self._layout, self.dtype)
        if not self._writeable:
            view.flags.writeable = False
        return view

    def _reinterpreted(self: Ours, dtype: DType, part: int) -> Ours:
        """A view of the same bits. If `dtype` is narrower, it shows one part of each element."""
        (shape, strides, offset), parts = self._layout, self.dtype.itemsize // dtype.itemsize
        layout = Layout(shape, tuple(stride * parts for stride in strides), offset * parts + part)
        return type(self)(self._storage, layout, dtype, self._writeable)

    def _reshape_in_place(self, layout: Layout) -> None:
        self._layout, self._leaf_type = layout, None


def is_regular(x: NDArray) -> bool:
    """Whether kernels can address it as it is."""
    return x.flags.aligned and x.dtype.isnative and not any(s % x.itemsize for s, n in zip(x.strides, x.shape) if n > 1)


def wrap_numpy(array_class: type[Ours], x: NDArray) -> Ours:
    check_plain(x)
    dtype = dtypes.supported(x.dtype)
    memory, layout = storage.of_numpy(x if is_regular(x) else np.array(x, dtype))
    return array_class(memory, layout, dtype, memory.writeable)


def adopt(array_class: type[Ours], value: Any) -> Ours | NDArray:
    """Someone else's array, without a copy: as ours if it is on a GPU, and otherwise as NumPy's."""
    found = foreign.adopt(value)
    if isinstance(found, np.ndarray):
        return found
    memory, layout, dtype = found
    return array_class(memory, layout, dtype, memory.writeable)


def is_sparse(layout: Layout) -> bool:
    """Whether so much lies between its elements that it should be packed before it is copied."""
    lowest, highest = layout.bounds
    return highest - lowest >= 2 * layout.size


def moved(x: Ours, device: str, non_blocking: bool) -> Ours:
    """A copy on another device."""
    layout = x._layout
    lowest, highest = layout.bounds
    has_gaps = layout.size and highest - lowest + 1 != layout.size
    if has_gaps or min(layout.strides, default=0) < 0:
        x = np.copy(x)
    order = x._layout.memory_order()
    dense = contiguous(tuple(x.shape[axis] for axis in order)).transpose(inverse(order))
    devices.require(device if device != "cpu" else x.device)
    return type(x)(transfers.transfer(x._span, x.nbytes, device, non_blocking), dense, x.dtype)
