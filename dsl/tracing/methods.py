"""The operators and methods of ndarray, for any class that implements NumPy's protocols."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusee.ir.dtypes import DType
from fusee.ir.layout import Layout, NDArray, Shape
from fusee.tracing.at import At

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = function.__name__, f"See numpy.{function.__name__}."
    return method


class ArrayMethods(NDArrayOperatorsMixin):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    _layout: Layout
    dtype: DType

    if TYPE_CHECKING:  # the mixin's operators: otherwise `x < 0` would pass for int's reflected comparison
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _method(...)
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __and__ = __or__ = _method(...)
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _method(...)

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        layout = self._layout.reshape(np.broadcast_to(False, self.shape).reshape(shape).shape)
        if layout is None:
            raise AttributeError("Incompatible shape for in-place modification. Use .reshape() to make a copy.")
        self._reshape_in_place(layout)

    def _reshape_in_place(self, layout: Layout) -> None:
        raise NotImplementedError

    def _is_contiguous(self, axes: Sequence[int] | None = None) -> bool:
        """Whether it lies without gaps in C order, or with its axes in the order of `axes`."""
        return (self._layout if axes is None else self._layout.transpose(axes)).is_contiguous

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return math.prod(self._layout.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self._layout.strides)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.matrix_transpose(self)

    @property
    def real(self) -> Any:
        return np.real(self)

    @real.setter
    def real(self, value: Any) -> None:
        self[...] = _call("with_parts", self, value, self.imag)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self[...] = _call("with_parts", self, self.real, value)

    @property
    def at(self) -> At:
        """`x.at[index].set(value)` is a changed copy of `x`. There are also add, multiply, min and max."""
        return At(self, None, functools.partial(_call, "updated"))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[position] for position in range(self.shape[0]))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __round__(self, ndigits: int | None = None) -> Any:
        return np.round(self, ndigits) if ndigits is not None else np.rint(self).astype(np.int64)

    def __copy__(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return np.copy(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"Array API version {api_version!r} is not supported")
        return importlib.import_module("fusee")

    def to_device(self, device: str, /, *, stream: None = None) -> Any:
        if stream is not None:
            raise ValueError("to_device takes no stream: use `with fusee.Stream():`")
        return self.__array_namespace__().device_put(self, device)

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(
                f"Cannot cast array data from {self.dtype!r} to {np.dtype(dtype)!r} according to the rule {casting!r}"
            )
        converted = np.astype(self, dtype, copy=copy)
        return converted if order == "K" else np.copy(converted, order)

    def copy(self, order: Any = "C") -> Any:
        return np.copy(self, order)

    def flatten(self, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, out=out, **options)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return np.compress(condition, self, *args, **kwargs)

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def view(self, dtype: Any = None) -> Any:
        return self[...] if dtype is None or dtype == self.dtype else _call("reinterpret", self, np.dtype(dtype))

    conj = conjugate
    all, any, sum, prod, max, min = map(_method, (np.all, np.any, np.sum, np.prod, np.max, np.min))
    mean, var, std, argmax, argmin = map(_method, (np.mean, np.var, np.std, np.argmax, np.argmin))
    cumsum, cumprod, argsort, searchsorted = map(_method, (np.cumsum, np.cumprod, np.argsort, np.searchsorted))
    ravel, squeeze, swapaxes, repeat, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take))
    dot, trace, diagonal, round, nonzero = map(_method, (np.dot, np.trace, np.diagonal, np.round, np.nonzero))
    choose, put, argpartition = map(_method, (np.choose, np.put, np.argpartition))


class Flat(NDArrayOperatorsMixin):
    """`x.flat`. Reading gives a copy, and writing goes through to `x`."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def copy(self) -> Any:
        return self.base.flatten()

    def _read_only(self) -> Any:
        return np.broadcast_to(self.copy(), len(self))

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        picked = self.base.ravel()[key]
        return picked.copy() if picked.ndim else picked

    def __setitem__(self, key: Any, value: Any) -> None:
        flat = self.base.ravel()
        if np.ndim(value) and not hasattr(value, "_takes_over") and (shape := flat[key].shape):
            if not np.size(value):
                return
            value = np.resize(value, shape)  # NumPy repeats or cuts the values to fit
        flat[key] = value
        if not self.base._is_contiguous():
            self.base[...] = flat.reshape(self.base.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        return np.array(self.copy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def unwrapped(x: Any) -> Any:
            return type(x)(map(unwrapped, x)) if type(x) in (list, tuple) else x._read_only() if type(x) is Flat else x

        return function(*unwrapped(args), **{name: unwrapped(value) for name, value in kwargs.items()})


def _call(name: str, *args: Any) -> Any:
    """One of the few functions that NumPy has no protocol for."""
    return args[0].__array_function__(OWN_FUNCTIONS[name], (type(args[0]),), args, {})


def _with_parts(like: Any, real: Any, imag: Any) -> Any:
    result = np.empty_like(like)
    result.real = real
    if like.dtype.kind == "c":
        result.imag = imag
    return result


def _updated(x: Any, key: Any, value: Any, combine: str | None) -> Any:
    result = np.copy(x)
    if combine:
        getattr(np, combine).at(result, key, value)
    else:
        result[key] = value
    return result


# Their meaning on NumPy arrays. Each has an implementation for traced arrays too.
OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "with_parts": _with_parts,
    "reinterpret": lambda x, dtype: x.view(dtype),
    "updated": _updated,
}
