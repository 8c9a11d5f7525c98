"""Sorting, which is a library step, and the order statistics that follow from it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusee.functions import library
from fusee.functions.checks import check
from fusee.functions.creation import iota
from fusee.functions.indexing import take_along_axis
from fusee.functions.reductions import axes_of
from fusee.functions.shapes import axis_of, integers, moveaxis
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F32, F64, I64, U8
from fusee.ir.errors import ShapeError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, copied, elementwise, lift
from fusee.tracing.scalars import for_user
from fusee.tracing.tracer import Tracer, is_weak, order_of


def _along(a: Any, axis: Any) -> tuple[Tracer, int]:
    x = lift(a) if axis is not None else lift(a).ravel()
    return x, axis_of(0 if axis is None else axis, x.ndim)


def _is_stable(kind: Any, stable: Any) -> bool:
    np.sort([0], kind=kind, stable=stable)  # NumPy's checks
    return bool(stable) or str(kind)[0].lower() in "sm"


def _with_positive_nans(x: Any) -> Any:
    """CuPy sorts by bits, which puts a NaN first if its sign is set."""
    if x.dtype.kind == "c":
        return elementwise("complex", _with_positive_nans(x.real), _with_positive_nans(x.imag))
    return np.where(np.isnan(x), x.dtype.type(np.nan), x)


def _arranged(path: str, x: Tracer, axis: int, **options: Any) -> Any:
    """A library's sort or partition, or the indices of one, on a dtype that has the same order and that CuPy takes."""
    gives_indices = path.startswith("arg")
    if x.size == 0 or x.shape[axis] == 1:
        return np.zeros_like(x, I64, "C") if gives_indices else np.copy(x)
    keys = converted(x, U8 if x.dtype == BOOL else F32 if dtypes.is_half(x.dtype) else x.dtype)
    if keys.dtype.kind in "fc" and not library.runs_in_numpy(x):
        keys = _with_positive_nans(keys)
    (result,) = library.call(path, [keys], [(x.shape, I64 if gives_indices else keys.dtype)], axis=axis, **options)
    if gives_indices:
        return result
    order = order_of(x)
    return copied(converted(result, x.dtype), order) if order else converted(result, x.dtype)


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Tracer:
    _refuse_fields(order)
    by_radix = _is_stable(kind, stable) or lift(a).itemsize == 1
    return _arranged("sort", *_along(a, axis), kind="stable" if by_radix else None)


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None) -> Tracer:
    _refuse_fields(order)
    kind = "stable" if _is_stable(kind, stable) else None
    return _arranged("argsort", *_along(a, axis if np.ndim(a) else None), kind=kind)


def _refuse_fields(order: Any) -> None:
    if order is not None:
        raise ValueError("Cannot specify order when the array has no fields.")


@implements(np.sort_complex)
def sort_complex(a: Any) -> Tracer:
    x = lift(a)
    return converted(sort(x), np.sort_complex(np.zeros(1, x.dtype)).dtype)


def _partitioned(prefix: str, a: Any, kth: Any, axis: Any) -> Tracer:
    (x, axis), places = _along(a, axis), integers(kth)
    for place in places if x.size else ():
        if not -x.shape[axis] <= place < x.shape[axis]:
            raise ValueError(f"kth(={place}) out of bounds ({x.shape[axis]})")
    if library.runs_in_numpy(x):
        return _arranged(f"{prefix}partition", x, axis, kth=places)
    return _arranged(f"{prefix}sort", x, axis, kind="stable")  # a partition for any `kth`, with NaNs in their place


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Tracer:
    return _partitioned("", a, kth, axis)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Tracer:
    return _partitioned("arg", a, kth, axis)


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Any:
    columns = [lift(key) for key in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    if any(key.shape != columns[0].shape for key in columns):
        raise ShapeError("all keys need to be the same shape")
    if not columns[0].ndim:
        return lift(np.int64(0))
    order: Any = argsort(columns[0], axis, stable=True)
    for key in columns[1:] if order.size else ():  # each stable sort keeps the earlier keys' order among its ties
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis, stable=True), axis)
    return order


def _sorted_samples(x: Tracer, axis: Any, keepdims: Any) -> Any:
    """`x` with the axes to reduce merged into a last one, and sorted along it."""
    axes = axes_of(axis if axis is None else integers(axis), x.ndim)
    rest = [1 if a in axes else extent for a, extent in enumerate(x.shape) if keepdims or a not in axes]
    moved = moveaxis(x, axes, range(-len(axes), 0))
    return sort(moved.reshape(*rest, math.prod(x.shape[a] for a in axes)))


def _valid_count(samples: Any, skips_nan: bool) -> Any:
    """How many of each row count: an int, unless NaNs are left out."""
    if skips_nan and dtypes.is_inexact(samples.dtype):
        return np.sum(~np.isnan(samples), axis=-1)
    return samples.shape[-1]


def _at_rank(samples: Any, rank: Any) -> Any:
    """From each row, the element at `rank`, which broadcasts against the other axes."""
    rows = [iota(n)[(..., *[None] * (samples.ndim - 2 - axis))] for axis, n in enumerate(samples.shape[:-1])]
    return samples[(*rows, rank)] if type(rank) is not int else samples[..., rank]


def _or_nan(result: Any, samples: Any, skips_nan: bool) -> Any:
    """NaNs sort last, so a row has one if its last element is one, and has nothing else if its first is."""
    if not dtypes.is_inexact(samples.dtype):
        return np.copy(result)[()]
    telling = samples[..., 0 if skips_nan else -1]
    return np.where(np.isnan(telling), telling, result)[()]


def _median(skips_nan: bool) -> Any:
    def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False) -> Any:
        samples = _sorted_samples(lift(a), axis, keepdims)
        if not samples.size:
            return into(out, np.mean(samples, axis=-1))
        count = _valid_count(samples, skips_nan)
        dtype = samples.dtype if dtypes.is_inexact(samples.dtype) else F64
        working = F32 if dtypes.is_half(dtype) else dtype
        low, high = (converted(_at_rank(samples, rank), working) for rank in ((count - 1) // 2, count // 2))
        middle = converted(np.where(count % 2 == 1, low, (low + high) / 2), dtype)
        return into(out, _or_nan(middle, samples, skips_nan))

    return median


_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _between(samples: Any, position: Any, fraction_type: Any, method: str) -> Any:
    if method in _ROUNDINGS:
        return _at_rank(samples, converted(_ROUNDINGS[method](position), I64))
    below, above = np.floor(position), np.ceil(position)
    low, high = (_at_rank(samples, converted(rank, I64)) for rank in (below, above))
    fraction = converted(position - below if method == "linear" else (above - below) / 2, fraction_type)
    step = high - low
    return np.where(fraction < 0.5, low + step * fraction, high - step * (1 - fraction))  # exact at both ends


def _quantile(real: Any, whole: int, skips_nan: bool) -> Any:
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: str = "linear",
        keepdims: Any = False,
    ) -> Any:
        x = lift(a)
        if method not in ("linear", "midpoint", *_ROUNDINGS):
            options = {"axis": axis, "method": method, "keepdims": keepdims}
            return into(out, dispatch.on_constants(real, f"np.{real.__name__} with method={method!r}", (x, q), options))
        levels = lift(q)
        # The result's dtype differs between NumPy's releases, so ask this one. It refuses complex numbers too.
        probe = levels.dtype.type(0).item() if is_weak(q) else np.zeros((1,) * levels.ndim, levels.dtype)
        dtype = real(np.zeros(2, x.dtype), probe, method=method).dtype
        message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
        check((levels >= 0) & (levels <= whole), message, ValueError)
        samples = _sorted_samples(x, axis, keepdims)
        if not samples.size:
            if not (skips_nan or samples.shape[-1]):
                raise IndexError("an empty array has no quantiles")
            return into(out, np.full_like(x, np.nan, dtype, shape=levels.shape + samples.shape[:-1])[()])
        levels = (converted(levels, F64) / whole)[(..., *[None] * (samples.ndim - 1))]
        position = levels * np.maximum(for_user(_valid_count(samples, skips_nan)) - 1, 0)
        is_exact = (
            method == "linear" and lift(q).dtype.kind in "biu" and whole == 1
        )  # only 0 and 1: nothing to interpolate
        result = _between(samples, position, dtype, "lower" if is_exact else method)
        return into(out, converted(_or_nan(result, samples, skips_nan), dtype))

    return quantile


implements(np.median)(_median(skips_nan=False))
implements(np.nanmedian)(_median(skips_nan=True))
implements(np.quantile)(_quantile(np.quantile, 1, skips_nan=False))
implements(np.nanquantile)(_quantile(np.nanquantile, 1, skips_nan=True))
implements(np.percentile)(_quantile(np.percentile, 100, skips_nan=False))
implements(np.nanpercentile)(_quantile(np.nanpercentile, 100, skips_nan=True))
