"""Look-ups in sorted arrays. A binary search is unrolled into gathers, so it fuses with what surrounds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.functions.slopes import with_slope_of
from fusee.functions.sorting import argsort, sort
from fusee.ir import dtypes, ops, sizes
from fusee.ir.dtypes import C128, F64, I64, U64
from fusee.ir.errors import ShapeError
from fusee.ir.layout import contiguous
from fusee.tracing import context
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, elementwise, lift
from fusee.tracing.scalars import for_user
from fusee.tracing.tracer import Tracer, from_node, node_of

MOST_COMPARED = 32  # up to this many, comparing with every candidate beats sorting them


def entry_of(table: Tracer, index: Any) -> Any:
    """`table[index]` for a vector, without a bounds check."""
    gather = ops.Gather(contiguous(table.shape))
    return from_node(context.current().graph.add(gather, node_of(table), node_of(converted(index, I64))), scalar=True)


def _within(table: Tracer, index: Any) -> Any:
    """The same, in one step less: a negative index gives the last entry."""
    clamped = elementwise("minimum", converted(index, U64), converted(for_user(table.shape[0] - 1), U64))
    proved = context.current().graph.add(ops.InRange(table.shape[0]), node_of(converted(clamped, I64)))
    return entry_of(table, from_node(proved, scalar=True))


def _sorts_before(a: Any, b: Any) -> Any:
    """Like `a < b`, in the order that sorting gives: NaNs come last."""
    if a.dtype.kind == "c":
        a_nans, b_nans = (2 * np.isnan(x.real) + np.isnan(x.imag) for x in (a, b))
        by_parts = (a.real < b.real) | (~(b.real < a.real) & (a.imag < b.imag))
        return (a_nans < b_nans) | ((a_nans == b_nans) & by_parts)
    return ~((a >= b) | np.isnan(a)) if dtypes.is_inexact(a.dtype) else a < b


def _leading(table: Tracer, holds: Callable[[Any], Any], like: Tracer) -> Any:
    """For each element of `like`, the length of the prefix of `table` that `holds` is true of."""
    count, remaining = np.zeros_like(like, I64, "C"), table.shape[0]
    for _ in range(_halvings(sizes.most(remaining)) if remaining else 0):
        step = sizes.smallest(remaining, sizes.largest(remaining // 2, 1))
        count = np.where(holds(_within(table, count + (step - 1))), count + step, count)
        remaining -= step
    return count[()]


def _halvings(length: int) -> int:
    """Steps after the last that a shorter table needs are of length 0."""
    return (length - 1).bit_length() + 1


def _vector(value: Any, what: str) -> Tracer:
    x = lift(value)
    if x.ndim != 1:
        raise ShapeError(f"{what} must have one dimension, but has shape {x.shape}. Use ravel.")
    return x


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    table, values = _vector(a, "the array to search"), lift(v)
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    if sorter is not None:
        if lift(sorter).shape != table.shape:
            raise ShapeError("sorter.size must equal a.size")
        table = table[lift(sorter)]
    dtype = np.result_type(table.dtype, values.dtype)
    values = converted(values, dtype)
    if side == "left":
        return _leading(table, lambda entry: _sorts_before(converted(entry, dtype), values), values)
    return _leading(table, lambda entry: ~_sorts_before(values, converted(entry, dtype)), values)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    values, edges = lift(x), _vector(bins, "bins")
    if values.dtype.kind == "c":
        raise TypeError("x may not be complex")
    side = "left" if right else "right"
    if edges.shape[0] < 2:
        return searchsorted(edges, values, side)
    rises = ~(edges[:-1] > edges[1:]).any()
    check(rises | ~(edges[:-1] < edges[1:]).any(), "bins must be monotonically increasing or decreasing", ValueError)
    found = searchsorted(np.where(rises, edges, edges[::-1]), values, side)
    return np.where(rises, found, edges.shape[0] - found)[()]


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False, *, kind: Any = None) -> Any:
    values, candidates = lift(element), lift(test_elements).ravel()
    dtype = np.result_type(values.dtype, candidates.dtype)
    loses_digits = dtype.kind == "f" and {values.dtype.kind, candidates.dtype.kind} == {"i", "u"}
    if candidates.size <= MOST_COMPARED or loses_digits:
        found = np.any(values[..., None] == candidates, axis=-1)
    else:
        table = sort(candidates)
        found = entry_of(table, np.minimum(searchsorted(table, values), table.shape[0] - 1)) == values
    return np.copy(~found if invert else found)


def _interpolated(x: Any, knots: Any, heights: Any, left: Any, right: Any) -> Any:
    inside = heights[0]
    if knots.shape[0] > 1:
        start = _leading(knots[1:-1], lambda knot: knot <= x, x)
        x0, x1, y0, y1 = (_within(table, start + shift) for table in (knots, heights) for shift in (0, 1))
        slope = (y1 - y0) / (x1 - x0)
        inside = line = slope * (x - x0) + y0
        # An infinite end makes a NaN of the line from it, but not of the line from the other end.
        inside = np.where(np.isnan(inside), slope * (x - x1) + y1, inside)
        inside = np.where(np.isnan(inside) & (y0 == y1), y0, inside)
        inside = np.where(np.isnan(x), x, np.where(x == x1, y1, np.where(x == x0, y0, inside)))
        inside = with_slope_of(inside, lambda: line)
    return np.where(x < knots[0], left, np.where(x > knots[-1], right, inside))[()]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    points: Any = lift(x).astype(F64, casting="safe", copy=False)
    knots: Any = _vector(xp, "xp").astype(F64, casting="safe", copy=False)
    heights: Any = _vector(fp, "fp")
    heights = converted(heights, C128 if heights.dtype.kind == "c" else F64)
    if knots.shape[0] != heights.shape[0]:
        raise ShapeError("fp and xp are not of the same length.")
    if not knots.shape[0]:
        raise ValueError("array of sample points is empty")
    if period is not None:
        period, left, right = abs(converted(period, F64)), None, None
        check(period != 0, "period must be a non-zero value", ValueError)
        points, order = points % period, argsort(knots % period)
        knots, heights = entry_of(knots % period, order), entry_of(heights, order)
        knots = np.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        heights = np.concatenate([heights[-1:], heights, heights[:1]])
    ends = [heights[place] if end is None else converted(end, heights.dtype) for place, end in ((0, left), (-1, right))]
    if heights.dtype == F64:
        return _interpolated(points, knots, heights, *ends)
    parts = [_interpolated(points, knots, *map(part, (heights, *ends))) for part in (np.real, np.imag)]
    parts[1] = np.where(np.isnan(points) & (knots.shape[0] > 1), 0.0, parts[1])
    return elementwise("complex", *parts)
