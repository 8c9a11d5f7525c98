"""Making, reshaping and joining arrays that have a run-time length."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusee.functions import creation, grids, padding
from fusee.functions.checks import check
from fusee.functions.ragged import (
    FUNCTIONS,
    Dimension,
    Ragged,
    as_array,
    capacities,
    clamped,
    dimension_for,
    dimensions_of,
    is_same,
    lined_up,
    ragged,
    steps_of,
    takes,
    with_dimensions,
)
from fusee.functions.slices import Run
from fusee.ir.dtypes import F64, I64
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import IMPLEMENTATIONS
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import promoted
from fusee.tracing.proofs import proves_at_most, traced_integer
from fusee.tracing.scalars import as_size
from fusee.tracing.tracer import Tracer, as_read_only, integer_case, known_value


def is_unknown(value: Any) -> bool:
    """Whether it is, or has, a value that only the compiled program will know."""
    if isinstance(value, (list, tuple)):
        return any(map(is_unknown, value))
    return type(value) is Ragged or (type(value) is Tracer and known_value(value, at_any_cost=True) is None)


def unless_known(function: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Takes over from NumPy's function if an argument of those names is unknown. They are the first, but for any ""."""

    def register(general: Callable[..., Any]) -> None:
        plain = IMPLEMENTATIONS[function]

        @functools.wraps(plain)
        def either(*args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(names, args)), **kwargs}
            is_general = Ragged in map(type, args) or is_unknown([given.get(name) for name in names if name])
            return (general if is_general else plain)(*args, **kwargs)

        IMPLEMENTATIONS[function] = FUNCTIONS[function] = either

    return register


def _dimension(extent: Any) -> Dimension:
    extent = integer_case(extent, error := TypeError("a size must be an integer"))
    if not is_unknown(extent):
        return as_size(extent)
    if extent.dtype.kind not in "iu" or extent.ndim:
        raise error
    if not proves_at_most(0, length := traced_integer(extent)):
        check(length >= 0, "negative dimensions are not allowed", ValueError)
    return dimension_for(length)


def _of_shape(function: Any) -> None:
    plain = IMPLEMENTATIONS[function]

    @unless_known(function, "shape")
    def make(shape: Any, *args: Any, **kwargs: Any) -> Any:
        dimensions = list(map(_dimension, shape if isinstance(shape, (list, tuple)) or np.ndim(shape) else [shape]))
        if function is np.full:
            value = args[0] if args else kwargs.pop("fill_value")
            args = lined_up(value, dimensions), *args[1:]
        return with_dimensions(plain(capacities(dimensions), *args, **kwargs), dimensions)


for _function in (np.empty, np.zeros, np.ones, np.full):
    _of_shape(_function)


@unless_known(np.arange, "start", "stop", "step")
def _arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, **_: Any) -> Any:
    bounds = [0, start, 1 if step is None else step] if stop is None else [start, stop, 1 if step is None else step]
    natural = np.result_type(I64, *(lift(bound).dtype for bound in bounds))
    first, last, stride = (bound if type(bound) is int else converted(bound, natural) for bound in bounds)
    if type(stride) is not int or not stride:
        check(lift(stride != 0), "division by zero", ZeroDivisionError)
    if natural.kind == "f":
        count = np.ceil(converted(last - first, F64) / stride)
        check(~np.isnan(count), "arange: cannot compute length", ValueError)
        count, stride = np.clip(count, 0, 2.0**62).astype(I64), (first + stride) - first
    else:
        count = last - first if type(stride) is int and stride == 1 else -((first - last) // stride)
    return (steps_of(dimension_for(np.maximum(count, 0))) * stride + first).astype(dtype or natural, copy=False)


@unless_known(np.linspace, "", "", "num")
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *args: Any, **options: Any) -> Any:
    if args or options or np.ndim(start) or np.ndim(stop):
        return grids.linspace(start, stop, num, endpoint, *args, **options)
    (first, last, _), steps = promoted(start, stop, 1.0), steps_of(_dimension(num))
    intervals = np.maximum(num - bool(endpoint), 1)
    values = steps.astype(first.dtype) * ((last - first) / converted(intervals, first.dtype)) + first
    return np.where(steps == intervals, last, values)


@unless_known(np.pad, "", "pad_width")
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if mode != "constant" or isinstance(pad_width, dict) or options.keys() - {"constant_values"}:
        return padding.pad(array, pad_width, mode, **options)
    x = np.copy(as_array(array))
    borders = zip(padding.pairs(pad_width, x.ndim), padding.pairs(options.get("constant_values", 0), x.ndim))
    for axis, (widths, values) in enumerate(borders):
        shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
        before, after = (IMPLEMENTATIONS[np.full](shape, value, x.dtype) for shape, value in zip(shapes, values))
        x = concatenate([before, x, after], axis)
    return x


@takes(np.expand_dims)
def _expand_dims(a: Ragged, axis: Any) -> Any:
    rank = a.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, rank)
    return a[tuple(None if each in added else slice(None) for each in range(rank))]


@takes(np.moveaxis)
def _moveaxis(a: Ragged, source: Any, destination: Any) -> Any:
    return np.transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


FUNCTIONS[np.atleast_1d] = lambda *arrays: arrays[0] if len(arrays) == 1 else tuple(map(np.atleast_1d, arrays))
FUNCTIONS[np.ravel] = lambda a, order="C": a if a.ndim == 1 else np.reshape(a, -1, order)


@takes(np.reshape)
def _reshape(a: Ragged, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Any:
    """Only the first axis may have a run-time length, before and after."""
    first, *rest = shape if isinstance(shape, (list, tuple)) else [shape]
    if type(first) is int and first == 1 and rest:
        return _reshape(a, rest, order, copy=copy)[None]
    (run, *others), is_first_open = a.runs, is_unknown(first) or first < 0
    if not run or any(others) or (order != "C" and (a.ndim > 1 or rest)) or is_unknown(rest):
        return np.reshape(lift(a), shape, order)
    inner, size = math.prod(a.whole.shape[1:]), a.size
    if -1 in rest and is_unknown(first) and is_same(run, clamped(first, run.capacity)):
        check(lift(first > 0), "cannot reshape an array of size 0 with an unknown dimension", ValueError)
        rest = list(np.empty(a.whole.shape[1:], bool).reshape(rest).shape)
    row = math.prod(rest := list(map(as_size, rest)))
    if row <= 0 or not is_first_open:
        return np.reshape(lift(a), shape, order)
    rows, capacity = size // row, run.capacity * inner // row
    check(
        lift((size % row == 0) & ((first < 0) | (first == rows))), "cannot reshape an array to another size", ValueError
    )
    padded = a.padded()
    flat = padded.reshape(-1, copy=copy)[: capacity * row].reshape(capacity, *rest)
    is_copy_of_view = not run.is_prefix and not copy
    return Ragged(as_read_only(flat) if is_copy_of_view else flat, [clamped(rows, capacity), *[None] * len(rest)])


@takes(np.concatenate)
def concatenate(arrays: Sequence[Any], /, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [np.ravel(as_array(x)) if axis is None else as_array(x) for x in arrays]
    if any(x.ndim != parts[0].ndim or not x.ndim for x in parts):
        raise ShapeError("all the input arrays must have same number of dimensions, and not zero")
    axis, dtype = normalize_axis_index(axis or 0, parts[0].ndim), dtype or np.result_type(*(x.dtype for x in parts))
    along, dimensions = [dimensions_of(x)[axis] for x in parts], dimensions_of(parts[0])
    lengths = [each.length if isinstance(each, Run) else each for each in along]
    capacity, is_ragged = sum(capacities(along)), any(isinstance(each, Run) for each in along)
    is_usually_full = all(each.is_usually_full for each in along if isinstance(each, Run))
    dimensions[axis] = (
        clamped(sum(lengths), capacity)._replace(is_usually_full=is_usually_full) if is_ragged else capacity
    )
    whole, start = creation.empty(capacities(dimensions), dtype), 0
    for x, own, length in zip(parts, along, lengths):
        wanted = [*dimensions[:axis], own, *dimensions[axis + 1 :]]
        runs = [each if isinstance(each, Run) else None for each in dimensions_of(with_dimensions(whole, wanted))]
        runs[axis] = Run(lift(start), 1, lift(length), capacities([own])[0])
        ragged(whole, runs)[...] = with_dimensions(lined_up(x, wanted, may_stretch=False), wanted)
        start = start + length
    return with_dimensions(whole, dimensions)


def _with_axes(x: Any, rank: int) -> Any:
    return as_array(x)[(None,) * (rank - np.ndim(x))] if np.ndim(x) < rank else as_array(x)


FUNCTIONS[np.stack] = lambda arrays, axis=0, dtype=None: concatenate(
    [np.expand_dims(as_array(x), axis) for x in arrays], axis, dtype=dtype
)
FUNCTIONS[np.vstack] = lambda tup: concatenate([_with_axes(x, 2) for x in tup])
FUNCTIONS[np.hstack] = lambda tup: concatenate([_with_axes(x, 1) for x in tup], 1 if np.ndim(tup[0]) > 1 else 0)
FUNCTIONS[np.column_stack] = lambda tup: concatenate([x if np.ndim(x) > 1 else _with_axes(x, 2).T for x in tup], 1)
FUNCTIONS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)
