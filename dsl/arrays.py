"""`fusee.Array`: an array on a device. Its operations run at once, in `eager.py`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.calling import trees
from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import FuseeError, located
from fusee.ir.layout import Layout, NDArray, contiguous, inverse
from fusee.ir.source import user_line
from fusee.methods import ArrayMethods
from fusee.runtime import devices, dlpack, foreign, storage, streams, transfers
from fusee.runtime.storage import Storage
from fusee.runtime.transfers import Span
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, check_plain

run_eagerly: Callable[[Any, Any, Any], Any] = NotImplemented  # set by `eager.py`, which needs jit


class Array(ArrayMethods):
    """An array on the CPU or a GPU, with NumPy's operators, methods and protocols.

    GPU work is queued: reading an array on the host waits for it, and raises any check that failed on the way.
    Make one with `fusee.asarray`, `fusee.device_put` or a creation function.
    """

    __slots__ = ("_memory", "_layout", "dtype", "_writeable", "_signature", "_lowest", "__weakref__")
    __module__ = "fusee"
    __array_priority__ = 50

    def __init__(self, memory: Storage, layout: Layout, dtype: DType, writeable: bool = True) -> None:
        self._memory, self._layout, self.dtype, self._writeable = memory, layout, dtype, writeable
        self._signature: Any = None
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

    def is_ready(self) -> bool:
        """Whether the work that writes it has finished. It doesn't wait or raise."""
        return self._storage.is_ready()

    def block_until_ready(self) -> Array:
        """Waits for the work that writes it, and raises any check that failed on the way."""
        self._storage.wait()
        return self

    def _numpy(self, writing: bool = False) -> NDArray:
        """Its memory if that is on the host, or else a copy."""
        if self.device != "cpu":
            return moved(self, "cpu", False)._numpy()
        self._storage.wait(writing)
        view = self._storage.numpy(self._layout, self.dtype)
        if not self._writeable:
            view.flags.writeable = False
        return view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False and self.device != "cpu":
            raise ValueError(f"an array on {self.device} can't be read without a copy")
        return np.array(self._numpy(writing=not copy), dtype, copy=copy if self.device == "cpu" else None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(x) in (Tracer, Scalar) for x in inputs):
            return NotImplemented
        return run_eagerly(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return NotImplemented if Tracer in types else run_eagerly(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return run_eagerly(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        run_eagerly(operator.setitem, (self, key, value), {})

    def __bool__(self) -> bool:
        return bool(self._numpy())

    def __int__(self) -> int:
        return int(self._numpy())

    def __float__(self) -> float:
        return float(self._numpy())

    def __complex__(self) -> complex:
        return complex(self._numpy())

    def __index__(self) -> int:
        return operator.index(self._numpy())

    def item(self, *position: Any) -> Any:
        return self._numpy().item(*position)

    def tolist(self) -> Any:
        return self._numpy().tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        return bytes(self._numpy().tobytes(order))

    def _reshape_in_place(self, layout: Layout) -> None:
        self._layout, self._signature = layout, None

    def __str__(self) -> str:
        return str(self._numpy())

    def __repr__(self) -> str:
        try:
            text = "Array" + repr(self._numpy()).removeprefix("array")
        except FuseeError as error:
            if not self._memory.is_donated:
                raise
            return f"Array(<{error.args[0].partition('.')[0]}>)"
        return text if self.device == "cpu" else f"{text[:-1]}, device={self.device!r})"

    def __format__(self, specification: str) -> str:
        return format(self._numpy(), specification)

    def __reduce__(self) -> Any:
        return _unpickle, (np.array(self._numpy()), self.device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device == "cpu" else (dlpack.CUDA, devices.number(self.device))

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted not in (self.__dlpack_device__(), (dlpack.CPU, 0)):
            raise BufferError(f"an array on {self.device} can't be exported to DLPack's device {wanted}")
        is_moved = wanted != self.__dlpack_device__()
        # A consumer from before version 1 has no flag to tell it that an array is read-only.
        is_exposed = not self._writeable and (max_version is None or tuple(max_version) < dlpack.VERSION)
        if copy is False and (is_moved or is_exposed):
            reason = f"on {self.device}" if is_moved else "read-only"
            raise BufferError(f"this array is {reason}, so it can't be exported like that without a copy")
        exported = self
        if is_moved:
            exported, stream = moved(self, "cpu", False).block_until_ready(), None
        elif copy or is_exposed:
            exported = np.copy(self)
        flags = 0 if exported._writeable else dlpack.READ_ONLY
        flags |= 0 if exported is self else dlpack.IS_COPIED
        return dlpack.labelled(exported._capsule(stream, max_version), self.dtype, wanted, flags)

    def _capsule(self, stream: int | None, max_version: Any) -> Any:
        memory, dtype = self._storage, dlpack.carrier(self.dtype)
        if self.device == "cpu":  # the protocol has no streams here, so it must have arrived
            for fence in memory.fences:
                fence.wait()
            return memory.numpy(self._layout, dtype).__dlpack__(stream=stream, max_version=max_version)
        if stream == 0 or (stream is not None and stream < -1):
            raise ValueError(f"DLPack has no CUDA stream {stream}")
        with devices.using(self.device):
            if stream != -1:
                memory.lend(streams.foreign_queue(self.device, stream or streams.LEGACY))
            return memory.cupy(self._layout, dtype).__dlpack__(stream=-1, max_version=max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == "cpu":
            raise AttributeError("an array on the CPU has no __cuda_array_interface__")
        queue, memory = streams.current(self.device), self._storage
        with devices.using(self.device):
            memory.lend(queue)
        first = memory.address + self._layout.offset * self.itemsize
        typestr = self.dtype.name if self.dtype.kind == "V" else self.dtype.str  # bfloat16's code means raw bytes
        return {
            "shape": self.shape,
            "typestr": typestr,
            "descr": [("", typestr)],
            "data": (first if self.size else 0, not self._writeable),
            "strides": None if self._layout.is_contiguous else self.strides,
            "stream": queue.handle or streams.LEGACY,
            "version": 3,
        }


trees.leaf_types(Array, Tracer, Scalar)


def _unpickle(value: NDArray, device: str) -> Array:
    return from_numpy(value) if device == "cpu" else moved(from_numpy(value), device, False)


def is_regular(x: NDArray) -> bool:
    """Whether kernels can address it as it is."""
    return x.flags.aligned and x.dtype.isnative and not any(s % x.itemsize for s, n in zip(x.strides, x.shape) if n > 1)


def from_numpy(x: NDArray) -> Array:
    check_plain(x)
    dtype = dtypes.supported(x.dtype)
    memory, layout = storage.of_numpy(x if is_regular(x) else np.array(x, dtype))
    return Array(memory, layout, dtype, memory.writeable)


def adopted(value: Any) -> Array | NDArray:
    """Someone else's array, without a copy: as an Array if it is on a GPU, and otherwise as NumPy's."""
    found = foreign.adopt(value)
    if isinstance(found, np.ndarray):
        return found
    memory, layout, dtype = found
    return Array(memory, layout, dtype, memory.writeable)


def is_sparse(layout: Layout) -> bool:
    """Whether so much lies between its elements that it should be packed before it is copied."""
    lowest, highest = layout.bounds
    return highest - lowest >= 2 * layout.size


def moved(x: Array, device: str, non_blocking: bool) -> Array:
    """A copy on another device."""
    layout = x._layout
    if layout.size and layout.bounds[1] - layout.bounds[0] + 1 != layout.size or min(layout.strides, default=0) < 0:
        x = np.copy(x)
    order = x._layout.memory_order()
    dense = contiguous(tuple(x.shape[axis] for axis in order)).transpose(inverse(order))
    devices.require(device if device != "cpu" else x.device)
    return Array(transfers.transfer(x._span, x.nbytes, device, non_blocking), dense, x.dtype)
