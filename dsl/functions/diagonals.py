"""Diagonals and triangles of matrices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.creation import full, iota
from fusee.functions.joining import resize
from fusee.functions.shapes import axis_of, makes, narrow, shape_of, strided
from fusee.functions.writing import put
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import ShapeError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer, layout_of


@implements(np.tri, creates=True)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, like: Any = None) -> Tracer:
    rows, columns = shape_of((N, N if M is None else M))
    return converted(iota(columns) - iota(rows)[:, None] <= k, dtypes.supported(dtype))


@makes(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    x = lift(m)
    return np.where(tri(*x.shape[-2:], k=k, dtype=BOOL), x, converted(False, x.dtype))  # type: ignore[misc]


@makes(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    x = lift(m)
    return np.where(tri(*x.shape[-2:], k=k - 1, dtype=BOOL), converted(False, x.dtype), x)  # type: ignore[misc]


def _indices_from(function: Any) -> Any:
    def indices(arr: Any, *args: Any, **kwargs: Any) -> Any:
        form = np.broadcast_to(False, shapes.shape(arr))
        return dispatch.on_constants(function, f"np.{function.__name__}", (form, *args), kwargs)

    return indices


for _function in (np.tril_indices_from, np.triu_indices_from, np.diag_indices_from):
    implements(_function)(_indices_from(_function))


def _diagonal(x: Tracer, offset: int, writeable: bool) -> Tracer:
    """Of the last two axes."""
    axis = x.ndim - 1 if offset >= 0 else x.ndim - 2
    x = narrow(x, axis, min(abs(offset), x.shape[axis]), x.shape[axis])
    strides = layout_of(x).strides
    return strided(x, (*x.shape[:-2], min(x.shape[-2:])), (*strides[:-2], sum(strides[-2:])), writeable)


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tracer:
    x = lift(a)
    if x.ndim < 2:
        raise ShapeError("diag requires an array of at least two dimensions")
    axes = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    if axes[0] == axes[1]:
        raise ValueError("axis1 and axis2 cannot be the same")
    return _diagonal(shapes.moveaxis(x, axes, (-2, -1)), operator.index(offset), writeable=False)


@implements(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


@makes(np.diag)
def diag(v: Any, k: Any = 0) -> Tracer:
    x, offset = lift(v), operator.index(k)
    if x.ndim not in (1, 2):
        raise ShapeError("Input must be 1- or 2-d.")
    if x.ndim == 2:
        return diagonal(x, offset)
    result = full((x.size + abs(offset),) * 2, False, x.dtype)
    _diagonal(result, offset, writeable=True)[...] = x
    return result


@makes(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Tracer:
    return diag(shapes.ravel(v), k)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: Any = False) -> None:
    x = dispatch.writable(a)
    if x.ndim < 2:
        raise ShapeError("array must be at least 2-d")
    if x.ndim > 2 and any(extent != x.shape[0] for extent in x.shape):
        raise ShapeError("All dimensions of input must be of equal length")
    if wrap and x.shape[0] > x.shape[1]:
        put(x, np.arange(0, x.size, x.shape[1] + 1), val)
    elif shapes.size(val):
        target = strided(x, [min(x.shape)], [sum(layout_of(x).strides)], writeable=True)
        target[...] = resize(val, target.shape) if shapes.ndim(val) else val


@makes(np.vander)
def vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    x = lift(x)
    if x.ndim != 1:
        raise ShapeError("x must be a one-dimensional array or sequence.")
    (count,) = shape_of(x.shape[0] if N is None else N)
    factors = np.where(iota(count) == 0, 1, converted(x, np.promote_types(x.dtype, int))[:, None])
    return np.cumprod(factors, 1) if increasing else np.cumprod(factors, 1)[:, ::-1].copy()
