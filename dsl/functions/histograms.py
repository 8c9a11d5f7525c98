"""Counting into a fixed number of bins, as one scatter-add."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.functions.creation import iota
from fusee.functions.searching import entry_of, searchsorted
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, C128, F64, I64, U8, DType
from fusee.ir.errors import ShapeError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import common_type, operand
from fusee.tracing.scalars import as_size
from fusee.tracing.tracer import Tracer, known_value, node_of, write


def _tally(slots: Tracer, length: int, weights: Tracer | None, dtype: DType) -> Any:
    """The total weight in each slot. Slots from `length` on are left out."""
    totals: Any = np.zeros_like(slots, dtype, shape=length)
    if slots.size and length:
        add_into(totals, slots, 1 if weights is None else weights)
    return totals


def add_into(totals: Tracer, slots: Any, amounts: Any) -> None:
    """Slots past the end are left out."""
    spread: Any = np.broadcast_to(converted(amounts, totals.dtype), slots.shape)
    write(totals, node_of(spread), [node_of(converted(slots, I64))], "add")


def counted_values(values: Any, weights: Any, minlength: Any) -> Any:
    if values.ndim != 1 or (weights is not None and np.ndim(weights) != 1):
        raise ShapeError("bincount takes one vector, and weights of the same length. Use ravel.")
    if values.dtype.kind not in "biu":
        raise TypeError(f"Cannot cast array data from {values.dtype!r} to dtype('int64') according to the rule 'safe'")
    if type(minlength) is not Tracer and minlength < 0:
        raise ValueError("'minlength' must not be negative")
    return values.astype(I64, copy=False)


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    values, length = counted_values(lift(x), weights, minlength), as_size(minlength)
    if weights is not None and lift(weights).shape != values.shape:
        raise ShapeError("The weights and list don't have the same length.")
    if (known := known_value(values)) is not None:
        length = max(length, int(known.max(initial=-1)) + 1)
    check(values >= 0, "np.bincount can't count the negative value {}", ValueError, values)
    message = f"np.bincount met the value {{}}, but under jit its length is minlength, {length}. Pass a larger one."
    check(values < length, message, ValueError, values)
    if weights is None or not values.size:
        return _tally(values, length, None, I64)
    return _tally(values, length, lift(weights).astype(F64, casting="safe", copy=False), F64)


def _span(x: Tracer, limits: Any) -> tuple[Any, Any]:
    """The outer edges. Python numbers stay weak, which decides how the edges are rounded."""
    first, last = map(operand, limits) if limits is not None else (np.min(x), np.max(x)) if x.size else (0, 1)
    low, high = converted(first, F64), converted(last, F64)
    check((abs(low) < np.inf) & (abs(high) < np.inf), "the range of a histogram must be finite", ValueError)
    check(low <= high, "max must be larger than min in range parameter.", ValueError)
    return first, last


def _even_edges(x: Tracer, count: int, limits: Any) -> Any:
    if count < 1:
        raise ValueError("`bins` must be positive, when an integer")
    first, last = _span(x, limits)
    working, dtype = common_type(first, last, 1.0), common_type(first, last, x, 1.0)
    first, last = converted(first, working), converted(last, working)
    first, last = np.where(first == last, first - 0.5, first), np.where(first == last, last + 0.5, last)
    steps = iota(count + 1)
    edges: Any = np.where(steps == count, last, converted(steps, working) * ((last - first) / count) + first)
    edges = converted(edges, dtype)
    check((edges[:-1] < edges[1:]).all(), f"Too many bins for data range. Cannot create {count} bins.", ValueError)
    return edges


def _edges(x: Tracer, bins: Any, limits: Any) -> Any:
    if isinstance(bins, str):
        raise dispatch.data_dependent(f"a histogram with bins={bins!r}")
    edges = lift(bins)
    if edges.ndim == 0:
        return _even_edges(x, operator.index(bins), limits)
    if edges.ndim > 1:
        raise ValueError("`bins` must be 1d, when an array")
    check(~(edges[:-1] > edges[1:]).any(), "`bins` must increase monotonically, when an array", ValueError)
    return edges


def _slots(x: Any, edges: Any, is_even: bool) -> Any:
    """The bin of each value, or the number of bins if it is in none. The last bin holds its right edge too."""
    count = len(edges) - 1
    if is_even:  # arithmetic finds the bin or its neighbour, and the edges decide
        x = converted(x, edges.dtype)
        wide, first, last = (converted(value, F64) for value in (x, edges[0], edges[-1]))
        guess = converted(np.fmin(np.fmax((wide - first) / (last - first) * count, 0), count - 1), I64)
        slots = guess - (x < entry_of(edges, guess)) + ((x >= entry_of(edges, guess + 1)) & (guess < count - 1))
    else:
        slots = searchsorted(edges[1:-1], x, "right")
    return np.where((x >= edges[0]) & (x <= edges[-1]), slots, count)


def _flat(a: Any, weights: Any) -> tuple[Tracer, Any]:
    x = lift(a)
    if weights is not None and lift(weights).shape != x.shape:
        raise ShapeError("weights should have the same shape as a.")
    return converted(x, U8 if x.dtype == BOOL else x.dtype).ravel(), None if weights is None else lift(weights).ravel()


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _edges(_flat(a, weights)[0], bins, range)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x, weights = _flat(a, weights)
    edges = _edges(x, bins, range)
    dtype = I64 if weights is None else weights.dtype
    wide = {"f": F64, "c": C128}.get(dtypes.kind(dtype), I64)
    counts: Any = converted(_tally(_slots(x, edges, not np.ndim(bins)), len(edges) - 1, weights, wide), dtype)
    return counts / converted(edges[1:] - edges[:-1], F64) / np.sum(counts) if density else counts, edges


@implements(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    points = lift(x), lift(y)
    if points[0].ndim != 1 or points[0].shape != points[1].shape:
        raise ShapeError("x and y must be vectors of the same length.")
    dtype, weights = common_type(*points), _flat(x, weights)[1]
    is_pair = (isinstance(bins, (list, tuple)) or np.ndim(bins) > 0) and len(bins) == 2
    edges, slots = [], []
    for values, choice, limits in zip(
        points, bins if is_pair else (bins, bins), (None, None) if range is None else range
    ):
        # Unlike np.histogram's, these edges don't take the data's dtype where a range is given.
        source: Any = converted(values, dtype) if limits is None else np.zeros_like(values, U8)
        edges.append(_edges(source, choice, limits))
        slots.append(_slots(converted(values, dtype), edges[-1], is_even=False))
    rows, columns = shape = [len(each) - 1 for each in edges]
    cells: Any = np.where(slots[1] < columns, slots[0] * columns + slots[1], rows * columns)
    counts = _tally(cells, math.prod(shape), weights, I64 if weights is None else F64).astype(F64).reshape(shape)
    if density:
        heights, widths = (each[1:] - each[:-1] for each in edges)
        counts = counts / heights[:, None] / widths / np.sum(counts)
    return counts, *edges
