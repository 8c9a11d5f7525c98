"""Evenly spaced values, coordinate grids, and conversions between flat and multiple indices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.checks import check
from fusee.functions.creation import arange, array, iota, placed
from fusee.functions.ragged import Ragged, as_array, padded_of, takes, with_dimensions
from fusee.functions.shapes import makes, shape_of
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.errors import UnsupportedError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.promotion import common_type, operand, promoted
from fusee.tracing.scalars import answer, as_size, is_number
from fusee.tracing.tracer import Tracer


def along(x: Tracer, axis: int, ndim: int) -> Tracer:
    """A vector as an array of `ndim` axes that extends along `axis`."""
    return shapes.reshape(x, [x.size if each == axis else 1 for each in range(ndim)])


def _step_underflows(start: Any, stop: Any, intervals: int, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        span = dtype.type(stop) - dtype.type(start)
        return bool(span != 0 and span / intervals == 0)


@implements(np.linspace, creates=True)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    count = as_size(num)
    if count < 0:
        raise ValueError(f"Number of samples, {count}, must be non-negative.")
    first, last, _ = promoted(start, stop, 1.0)
    span, intervals = last - first, count - bool(endpoint)
    numbers = along(iota(count), 0, span.ndim + 1)
    counted, step = converted(numbers, span.dtype), span / intervals if intervals > 0 else math.nan
    # NumPy multiplies by the step, unless that is zero anywhere: then it divides first.
    if intervals <= 0:
        values = counted * span
    elif not (is_number(start) and is_number(stop)):
        values = np.where(np.any(step == 0), counted / intervals * span, counted * step)
    elif answer(_step_underflows, start, stop, intervals, span.dtype):
        values = counted / intervals * span
    else:
        values = counted * step
    values = np.where(numbers == count - 1, last, values + first) if endpoint and count > 1 else values + first
    if dtype is not None:
        values = converted(np.floor(values) if np.dtype(dtype).kind in "iu" else values, dtypes.supported(dtype))
    values = placed(shapes.moveaxis(values, 0, axis), device)
    return (values, step) if retstep else values


@implements(np.logspace, creates=True)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    exponents, base = linspace(start, stop, num, endpoint), operand(base)
    exponents = exponents[(slice(None), *[None] * (shapes.ndim(base) + 1 - exponents.ndim))]
    values = shapes.moveaxis(np.power(base, exponents), 0, axis)
    return values if dtype is None else converted(values, dtypes.supported(dtype))


@implements(np.geomspace, creates=True)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0) -> Any:
    first, last, *_ = promoted(lift(start), lift(stop), 1.0, np.zeros((), dtype))
    check((first != 0) & (last != 0), "Geometric sequence cannot include zero", ValueError)
    sign = np.sign(first)
    values = logspace(np.log10(first / sign), np.log10(last / sign), num, endpoint) * sign
    numbers = along(iota(values.shape[0]), 0, values.ndim)
    values = np.where(numbers == values.shape[0] - 1, last, values) if endpoint else values
    values = shapes.moveaxis(np.where(numbers == 0, first, values), 0, axis)
    return values if dtype is None else converted(values, dtypes.supported(dtype))


def _grid(vectors: Sequence[Tracer], sparse: Any) -> Any:
    lines = [along(x, axis, len(vectors)) for axis, x in enumerate(vectors)]
    return tuple(lines) if sparse else copied(shapes.stack(shapes.broadcast_arrays(*lines)))


@implements(np.indices, creates=True)
def indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    vectors = [converted(iota(extent), dtypes.supported(dtype)) for extent in shape_of(dimensions)]
    return _grid(vectors, sparse) if vectors or sparse else array([], dtype)


@implements(np.fromfunction, creates=True)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any) -> Any:
    return function(*map(copied, shapes.broadcast_arrays(*indices(shape, dtype, sparse=True))), **kwargs)


@makes(np.meshgrid)
def meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: str = "xy") -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = tuple(along(lift(x), axis, len(xi)) for x, axis in zip(xi, axes))
    grids = lines if sparse else shapes.broadcast_arrays(*lines)
    return tuple(map(copied, grids)) if copy else grids


def _bounds(key: slice) -> tuple[Any, Any, Any]:
    return 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step


def _is_count(step: Any) -> bool:
    return isinstance(step, (complex, np.complexfloating))


def _sliced_grid(key: Any, sparse: bool) -> Any:
    if isinstance(key, slice):
        return _sliced_grid((key,), True)[0] if _is_count(key.step) else arange(*_bounds(key))
    bounds = [_bounds(each) for each in key]
    dtype = common_type(0, *(operand(abs(x) if _is_count(x) else x) for three in bounds for x in three))
    vectors = []
    for start, stop, step in bounds:
        count = int(abs(step)) if _is_count(step) else operator.index(math.ceil((stop - start) / step))
        if _is_count(step):
            step = (stop - start) / (count - 1) if count != 1 else 1
        vectors.append(converted(converted(iota(max(count, 0)), dtype) * step + start, dtype))
    return _grid(vectors, sparse)


implements(type(np.mgrid))(functools.partial(_sliced_grid, sparse=False))
implements(type(np.ogrid))(functools.partial(_sliced_grid, sparse=True))


def _joined(key: Any, axis: int, ndmin: int, position: int) -> Any:
    """Each item is given `ndmin` axes, among which its own start at `position`."""
    items = list(key) if isinstance(key, tuple) else [key]
    if isinstance(items[0], str):
        if items[0] in ("r", "c"):
            raise UnsupportedError("np.matrix is not supported. Leave out the 'r' or 'c', and reshape the result.")
        given = [int(word) for word in items.pop(0).split(",")]
        axis, ndmin, position = (*given, *(axis, ndmin, position)[len(given) :])
    for number, item in enumerate(items):
        if isinstance(item, slice):
            start, stop, step = _bounds(item)
            items[number] = linspace(start, stop, int(abs(step))) if _is_count(step) else arange(start, stop, step)
    parts = []
    for item, x in zip(items, promoted(*map(padded_of, items))):
        added = max(ndmin - x.ndim, 0)
        before = min(position if position >= 0 else position + added + 1, added)
        part = with_dimensions(x, item.dimensions) if type(item) is Ragged else x
        parts.append(part[(*[None] * before, ..., *[None] * (added - before))])
    return np.concatenate(parts, axis)


implements(type(np.r_))(functools.partial(_joined, axis=0, ndmin=1, position=-1))
implements(type(np.c_))(functools.partial(_joined, axis=-1, ndmin=2, position=0))


@takes(np.ix_, tracers_too=True)
def ix_(*args: Any) -> Any:
    lines = []
    for axis, x in enumerate(map(as_array, args)):
        if x.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        x = as_array(np.nonzero(x)[0]) if x.dtype == BOOL else x if type(x) is Ragged or x.size else converted(x, I64)
        lines.append(x[(*[None] * axis, ..., *[None] * (len(args) - axis - 1))])
    return tuple(lines)


def as_indices(value: Any) -> Tracer:
    x = lift(value)
    if x.dtype.kind not in "biu":
        raise TypeError("only int indices permitted")
    return converted(x, I64)


def wrapped_index(index: Tracer, extent: int, mode: str) -> Any:
    """`index` under NumPy's `mode`. For "raise" the caller checks it."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    return index % extent if mode == "wrap" else np.clip(index, 0, extent - 1) if mode == "clip" else index


def _in_order(items: Sequence[Any], order: str) -> Sequence[Any]:
    if order not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return items if order == "C" else items[::-1]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tracer, ...]:
    flat, extents = as_indices(indices), _in_order(shape_of(shape), order)
    size = math.prod(extents)
    check((flat >= 0) & (flat < size), f"an index is out of bounds for array with size {size}", ValueError)
    return tuple(_in_order([flat // math.prod(extents[n + 1 :]) % extent for n, extent in enumerate(extents)], order))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    extents = shape_of(dims)
    modes = [mode] * len(extents) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(extents):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(extents)}")
    flat: Any = 0
    for value, extent, each in _in_order(list(zip(multi_index, extents, modes)), order):
        index = wrapped_index(as_indices(value), extent, each)
        if each == "raise":
            check((index >= 0) & (index < extent), "invalid entry in coordinates array", ValueError)
        flat = flat * extent + index
    return flat


def _of_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch.on_constants(function, f"np.{function.__name__}", args, kwargs)


# Tables that depend only on sizes. NumPy works them out while tracing.
for _name in "bartlett blackman hamming hanning kaiser diag_indices tril_indices triu_indices".split():
    implements(getattr(np, _name), creates=True)(_of_sizes(getattr(np, _name)))
