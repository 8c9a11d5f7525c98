"""Norms of vectors and matrices. All but those of singular values are fused reductions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusee.functions.creation import eye
from fusee.functions.decompositions import inv, matrices, svdvals
from fusee.functions.reductions import axes_of, keeping
from fusee.functions.shapes import integers, moveaxis
from fusee.functions.slopes import flat_at_zero
from fusee.ir import dtypes
from fusee.ir.dtypes import F32, F64
from fusee.ir.layout import Shape
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer


def _inexact(value: Any) -> Tracer:
    x = lift(value)
    return x if dtypes.is_inexact(x.dtype) else converted(x, F64)


def _euclidean(x: Any, axes: Shape) -> Any:
    if dtypes.is_half(x.dtype):
        return converted(_euclidean(converted(x, F32), axes), x.dtype)
    return flat_at_zero(np.sqrt, np.sum(x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x, axes))


def _extreme(x: Any, axis: Any, largest: Any) -> Any:
    return np.max(x, axis, initial=0) if largest else np.min(x, axis)


def _of_vectors(x: Tracer, order: Any, axes: Shape) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order {order!r} for vectors")
    if order is None or order == 2:
        return _euclidean(x, axes)
    if order in (np.inf, -np.inf):
        return _extreme(abs(x), axes, order > 0)
    if order == 0:
        return np.sum(x != 0, axes, dtypes.real_part(x.dtype))
    if order == 1:
        return np.sum(abs(x), axes)
    power = converted(order, dtypes.real_part(x.dtype))
    return flat_at_zero(lambda total: total ** (1 / power), np.sum(abs(x) ** power, axes))


def _of_matrices(x: Tracer, order: Any, axes: Shape) -> Any:
    if order in (None, "fro", "f"):
        return _euclidean(x, axes)
    stack = moveaxis(x, axes, (-2, -1))
    if order == "nuc":
        return np.sum(svdvals(stack), axis=-1)
    if order in (2, -2):
        return _extreme(svdvals(stack), -1, order > 0)
    if order in (1, -1, np.inf, -np.inf):
        return _extreme(np.sum(abs(stack), axis=-2 if order in (1, -1) else -1), -1, order > 0)
    raise ValueError(f"Invalid norm order {order!r} for matrices. Use 'fro', 'nuc', or 1, 2 or inf of either sign.")


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array = _inexact(x)
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(integers(axis), array.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return keeping(_of_vectors(array, ord, axes), array.shape, axes, keepdims)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm. Give one axis or two, or use vector_norm.")
    return keeping(_of_matrices(array, ord, axes), array.shape, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    array = _inexact(x)
    axes = axes_of(axis, array.ndim)
    return keeping(_of_vectors(array, ord, axes), array.shape, axes, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    array = _inexact(matrices(x))
    if 0 in array.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        values = svdvals(array)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:  # a singular matrix has an infinite condition number, where inverting it would raise
        singular = np.linalg.slogdet(array).sign == 0
        inverse = inv(np.where(singular[..., None, None], eye(array.shape[-1], dtype=bool), array))
        ratio = np.where(singular, np.inf, matrix_norm(array, ord=p) * matrix_norm(inverse, ord=p))
    return np.where(np.isnan(ratio) & ~np.any(np.isnan(array), axis=(-2, -1)), np.inf, ratio)[()]
