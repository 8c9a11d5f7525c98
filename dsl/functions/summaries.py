"""Summaries that are built from the plain reductions: ranges, weighted means and covariances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.checks import check
from fusee.functions.joining import with_axes
from fusee.functions.reductions import axes_of
from fusee.functions.slopes import with_slope_of
from fusee.functions.ufuncs import with_parts
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F64
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.tracer import Tracer


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    x = lift(a)
    return np.subtract(np.max(x, axis, keepdims=keepdims), np.min(x, axis, keepdims=keepdims), out=out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(converted(lift(a), BOOL), axis, keepdims=keepdims)


def _lined_up(weights: Tracer, x: Tracer, axis: Any) -> Tracer:
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = [shapes.axis_of(each, x.ndim) for each in shapes.integers(axis)]
    if weights.shape != tuple(x.shape[each] for each in axes):
        raise ShapeError("Shape of weights must be consistent with shape of a along specified axis.")
    return shapes.moveaxis(with_axes(weights, x.ndim), range(-len(axes), 0), axes)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    x = lift(a)
    if weights is None:
        mean = np.mean(x, axis, keepdims=keepdims)
        total = converted(shapes.size(x, axes_of(axis, x.ndim)), mean.dtype)
    else:
        w = _lined_up(lift(weights), x, axis)
        dtype = np.result_type(x.dtype, w.dtype, *([] if dtypes.is_inexact(x.dtype) else [F64]))
        total = np.sum(w, axis, dtype, keepdims=keepdims)
        check(total != 0, "Weights sum to zero, can't be normalized", ZeroDivisionError)
        mean = np.sum(np.multiply(x, w, dtype=dtype), axis, keepdims=keepdims) / total
    return (mean, copied(shapes.broadcast_to(total, mean.shape))[()]) if returned else mean


def _weights(value: Any, name: str, samples: int) -> Tracer:
    weights = converted(lift(value), F64)
    if weights.shape != (samples,):
        raise RuntimeError(f"{name} must be a vector with one weight for each sample")
    if name == "fweights" and lift(value).dtype.kind == "f":
        check(weights == np.rint(weights), "fweights must be integer", TypeError)
    check(~(weights < 0), f"{name} cannot be negative", ValueError)
    return weights


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [lift(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ShapeError("np.cov takes arrays of at most 2 dimensions")
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    dtype = np.result_type(F64, *(x.dtype for x in given)) if dtype is None else dtype
    x = shapes.concatenate(_variables_in_rows(given, rowvar), dtype=dtype, casting="unsafe")
    ddof, samples = (0 if bias else 1) if ddof is None else ddof, x.shape[1]
    counts = None if fweights is None else _weights(fweights, "fweights", samples)
    trust = None if aweights is None else _weights(aweights, "aweights", samples)
    weights = trust if counts is None else counts if trust is None else counts * trust
    mean, total = average(x, 1, weights, returned=True, keepdims=True)
    total = converted(samples, F64) if weights is None else np.sum(weights)
    freedom = total - (ddof if trust is None else ddof * np.sum(weights * trust) / total)
    centred = converted(x - mean, x.dtype)
    products = centred @ (centred if weights is None else centred * weights).T.conj()
    return converted(products * (1 / np.maximum(freedom, 0)), products.dtype).squeeze()


def _variables_in_rows(given: Sequence[Tracer], rowvar: Any) -> list[Tracer]:
    matrices = [with_axes(x, 2) for x in given]
    has_columns = [given[0].ndim == 2, *(x.shape[0] != 1 for x in matrices[1:])]
    return [x.T if in_columns and not rowvar else x for x, in_columns in zip(matrices, has_columns)]


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return with_slope_of(with_parts(c, np.clip(c.real, -1, 1), np.clip(c.imag, -1, 1)), lambda: c)
