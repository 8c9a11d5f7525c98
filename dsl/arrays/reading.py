"""The ways in which Python, NumPy and other libraries read an array."""

from __future__ import annotations

import operator
from typing import Any, Self

import numpy as np

from fusee.ir.errors import FuseeError
from fusee.ir.layout import NDArray
from fusee.runtime import devices, dlpack, streams
from fusee.values.array_base import ArrayBase, moved


class ReadableArray(ArrayBase):
    __slots__ = ()

    def is_ready(self) -> bool:
        """Whether the work that writes it has finished. It doesn't wait or raise."""
        return self._storage.is_ready()

    def block_until_ready(self) -> Self:
        """Waits for the work that writes it, and raises any check that failed on the way."""
        self._storage.wait()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False and self.device != "cpu":
            raise ValueError(f"an array on {self.device} can't be read without a copy")
        return np.array(self._numpy(writing=not copy), dtype, copy=copy if self.device == "cpu" else None)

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
