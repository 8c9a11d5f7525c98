"""The parts of the Array API standard that differ from NumPy's functions, or that NumPy has no protocol for."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusee.arrays import Array, eager
from fusee.arrays.placement import device_put
from fusee.ir import dtypes
from fusee.ir.dtypes import C128, F64, I64, DType
from fusee.ir.layout import MOST_AXES
from fusee.namespaces.numpy_names import NAMES
from fusee.runtime import devices
from fusee.runtime.foreign import is_foreign
from fusee.tracing.context import active_trace
from fusee.tracing.scalars import Scalar, example
from fusee.tracing.tracer import Tracer, is_weak

_STANDARD_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128".split()


def asarray(
    obj: Any, /, dtype: Any = None, order: Any = None, *, device: str | None = None, copy: bool | None = None
) -> Any:
    """An array of `obj`: numbers, nested lists, a buffer, or an array of NumPy, CuPy or any DLPack library.

    It shares the memory of `obj` where it can. `copy=True` always copies, and `copy=False` raises rather than copy.
    """
    device = None if device is None else devices.parse(device)
    if active_trace():
        return eager.traced(np.asarray, (obj, dtype, order), {"device": device, "copy": copy})
    x, is_new = _as_it_is(obj, dtype, copy)
    is_converted = dtype is not None and x.dtype != dtypes.supported(dtype)
    is_moved, is_reordered = device not in (None, x.device), not _has_order(x, order)
    if copy is False and (is_new or is_converted or is_moved or is_reordered):
        raise ValueError("Unable to avoid copy while creating an array as requested. Pass copy=None to allow one.")
    if is_converted or is_reordered or (copy and not is_new and not is_moved):
        x = x.astype(x.dtype if dtype is None else dtype, order if is_reordered else "K")
    return x if device is None else device_put(x, device)


def _as_it_is(obj: Any, dtype: Any, copy: bool | None) -> tuple[Array, bool]:
    """An array of `obj` where it is, and whether that took new memory."""
    if is_foreign(obj):
        return eager.as_array(obj), False
    source = np.asanyarray(obj, dtype, copy=None if copy else copy)
    x = eager.as_array(source)
    return x, isinstance(obj, (list, tuple)) or (source.size > 0 and not np.may_share_memory(source, x._numpy()))


def _has_order(x: Array, order: Any) -> bool:
    return order not in ("C", "F") or x._is_contiguous(range(x.ndim)[:: 1 if order == "C" else -1])


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Any:
    """Another library's array as one of fusee's, without a copy unless `copy` or `device` calls for one."""
    if type(x) is not Tracer and not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__} has no __dlpack__. Use fusee.asarray.")
    return asarray(x if type(x) is Tracer else eager.as_array(x), device=device, copy=copy)


def expand_dims(x: Any, /, axis: Any = 0) -> Any:
    """A view with a new axis of length 1 at `axis`."""
    return NAMES["expand_dims"](x, axis)


def broadcast_arrays(*arrays: Any) -> list[Any]:
    """Read-only views of the arrays, all in the shape that they broadcast to."""
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return [NAMES["broadcast_to"](x, shape) for x in arrays]


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> list[Any]:
    """An array of coordinates for each vector. With `indexing="xy"` the first two axes are swapped."""
    return list(NAMES["meshgrid"](*arrays, indexing=indexing, sparse=sparse, copy=copy))


def clip(x: Any, /, min: Any = None, max: Any = None, out: Any = None) -> Any:
    """`x` limited to the range from `min` to `max`, either of which may be left out."""
    return NAMES["clip"](x, min, max, out=out)


def _flipped_sort(name: str, x: Any, axis: Any, options: dict[str, Any]) -> Any:
    """Sorting the reverse and reversing that keeps equal elements in their order."""
    flip, along = NAMES["flip"], -1 if axis is None else axis
    return flip(NAMES[name](flip(NAMES["ravel"](x) if axis is None else x, along), along, **options), along)


def _sort_options(kind: Any, stable: Any) -> dict[str, Any]:
    return {"stable": stable} if kind is None else {"kind": kind}


def sort(x: Any, /, axis: Any = -1, kind: Any = None, *, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy. NaN counts as the largest value."""
    options = _sort_options(kind, stable)
    return _flipped_sort("sort", x, axis, options).copy() if descending else NAMES["sort"](x, axis, **options)


def argsort(x: Any, /, axis: Any = -1, kind: Any = None, *, descending: bool = False, stable: bool = True) -> Any:
    """The indices that would sort `x`. NaN counts as the largest value."""
    options = _sort_options(kind, stable)
    if not descending:
        return NAMES["argsort"](x, axis, **options)
    from_end = _flipped_sort("argsort", x, axis, options)
    return from_end.shape[axis or 0] - 1 - from_end


def _dtype_of(value: Any) -> DType:
    return np.dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's, as Python numbers."""
    dtype = _dtype_of(type)
    info = dtypes.finfo(dtype)
    eps, largest, smallest = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, largest, -largest, smallest, smallest, info.dtype)


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or any in a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return bool(np.dtype(dtype) == kind)
    return np.isdtype(F64 if dtypes.is_bfloat16(np.dtype(dtype)) else dtype, kind)


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    """Whether promotion may turn the dtype of `from_` into `to`."""
    return np.can_cast(_dtype_of(from_), to, casting)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that promotion gives. Python scalars are weak."""

    def stand_in(x: Any) -> Any:
        if type(x) is Scalar:
            return example(x)
        if type(x) is Tracer and is_weak(x):
            return x.dtype.type(0).item()
        return x if type(x) in (bool, int, float, complex) else _dtype_of(x)

    return np.result_type(*map(stand_in, arrays_and_dtypes))


class NamespaceInfo:
    """What the namespace supports, as the standard's inspection functions report it."""

    def capabilities(self) -> dict[str, Any]:
        is_eager = active_trace() is None
        return {"boolean indexing": is_eager, "data-dependent shapes": is_eager, "max dimensions": MOST_AXES}

    def default_device(self) -> str:
        trace = active_trace()
        return trace.device if trace else "cpu"

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda:{number}" for number in range(devices.gpu_count()))]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        devices.parse(device or "cpu")
        return {"real floating": F64, "complex floating": C128, "integral": I64, "indexing": I64}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        devices.parse(device or "cpu")
        return {name: np.dtype(name) for name in _STANDARD_DTYPES if kind is None or isdtype(np.dtype(name), kind)}
