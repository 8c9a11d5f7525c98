"""Differences, integrals and polynomials of sampled values."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.grids import along
from fusee.functions.reductions import axes_of
from fusee.functions.shapes import axis_of, concatenate, integers
from fusee.functions.slopes import with_slope_of
from fusee.ir.dtypes import BOOL, F64
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import common_type, operand
from fusee.tracing.tracer import Tracer


def _cut(x: Tracer, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, times = lift(a), operator.index(n)
    if times < 0:
        raise ValueError(f"order must be non-negative but got {times}")
    if not times:
        return x
    if not x.ndim:
        raise ShapeError("diff requires input that is at least one dimensional")
    axis = axis_of(axis, x.ndim)
    parts, edge = [lift(p) for p in (prepend, x, append) if p is not None], (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if len(parts) > 1:
        x = concatenate([part if part.ndim else shapes.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(times):
        x = (operator.ne if x.dtype == BOOL else operator.sub)(_cut(x, axis, 1, None), _cut(x, axis, None, -1))
    return x


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = shapes.ravel(ary)
    return concatenate([part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None], None, dtype=x.dtype)


def _spacing(given: Any, f: Tracer, axis: int) -> Any:
    """One distance, or the distances between neighbours, lined up with `axis`."""
    if not shapes.ndim(given):
        return given
    positions = lift(given)
    if positions.shape != (f.shape[axis],):
        raise ShapeError("distances must be scalars, or 1d and as long as the corresponding dimension")
    return along(diff(converted(positions, F64) if positions.dtype.kind in "iu" else positions), axis, f.ndim)


def _derivative(f: Tracer, axis: int, h: Any, edge_order: int) -> Any:
    def at(start: int, count: int = 1) -> Any:
        return _cut(f, axis, start, start + count)

    def gap(start: int, count: int = 1) -> Any:
        return _cut(h, axis, start, start + count) if shapes.ndim(h) else h

    def one_sided(near: Any, far: Any, edge: Any, second: Any, third: Any) -> Any:
        """The slope at `edge` of the parabola through three samples."""
        if not shapes.ndim(h):
            return -1.5 / h * edge + 2.0 / h * second + -0.5 / h * third
        both = near + far
        return -(2.0 * near + far) / (near * both) * edge + both / (near * far) * second - near / (far * both) * third

    inner = f.shape[axis] - 2
    if shapes.ndim(h):
        left, right = gap(0, inner), gap(1, inner)
        middle = -right / (left * (left + right)) * at(0, inner) + (right - left) / (left * right) * at(1, inner)
        middle = middle + left / (right * (left + right)) * at(2, inner)
        # NumPy notices even spacing, and then leaves out the centre sample, which may be NaN.
        uneven, even = middle, (at(2, inner) - at(0, inner)) / (2.0 * gap(0))
        middle = with_slope_of(np.where(np.all(h == gap(0)), even, uneven), lambda: uneven)
    else:
        middle = (at(2, inner) - at(0, inner)) / (2.0 * h)
    if edge_order == 1:
        first, last = (at(1) - at(0)) / gap(0), (at(inner + 1) - at(inner)) / gap(inner)
    else:
        first = one_sided(gap(0), gap(1), at(0), at(1), at(2))
        last = one_sided(gap(inner), gap(inner - 1), -at(inner + 1), -at(inner), -at(inner - 1))
    return concatenate([first, middle, last], axis, dtype=f.dtype, casting="unsafe")


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = lift(f)
    x = converted(x, F64) if x.dtype.kind in "iu" else x
    axes = range(x.ndim) if axis is None else [axis_of(each, x.ndim) for each in integers(axis)]
    axes_of(tuple(axes), x.ndim)  # refuses a repeated axis
    if not varargs or (len(varargs) == 1 and not shapes.ndim(varargs[0])):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError("invalid number of arguments. Give one spacing, or one for each axis.")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    if any(x.shape[each] <= edge_order for each in axes):
        raise ShapeError("Shape of array too small for a numerical gradient: it needs edge_order + 1 elements.")
    slopes = [_derivative(x, each, _spacing(given, x, each), edge_order) for each, given in zip(axes, varargs)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = lift(y)
    index = axis_of(axis, y.ndim)
    widths = dx if x is None else along(diff(x), index, y.ndim) if shapes.ndim(x) == 1 else diff(x, axis=axis)
    return np.sum(widths * (_cut(y, index, 1, None) + _cut(y, index, None, -1)) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * math.pi) -> Any:
    x = lift(p)
    axis, steps = axis_of(axis, x.ndim), diff(x, axis=axis)
    dtype = common_type(steps, operand(period))
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    corrections = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    rest = _cut(x, axis, 1, None) + np.cumsum(corrections, axis)
    return concatenate([_cut(x, axis, None, 1), rest], axis, dtype=dtype, casting="unsafe")


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = lift(x)
    total = np.zeros_like(x)
    for coefficient in lift(p):
        total = total * x + coefficient
    return total
