"""Functions that write into their first argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.assigning import assign, fitted
from fusee.functions.checks import check, checked_index
from fusee.functions.creation import array
from fusee.functions.grids import as_indices, unravel_index, wrapped_index
from fusee.functions.indexing import along_axis
from fusee.functions.joining import resize
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import implements, writable
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import common_type, operand
from fusee.tracing.tracer import Tracer, is_weak, layout_of


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target, source = writable(dst), operand(src)
    dtype = common_type(target, source) if is_weak(source) else source.dtype
    if not np.can_cast(dtype, target.dtype, casting):
        raise TypeError(f"Cannot cast array data from {dtype!r} to {target.dtype!r} according to the rule {casting!r}")
    if where is not True:
        source = np.where(shapes.broadcast_to(where, target.shape), fitted(source, target, target.shape), target)
    assign(target, source)


def _put_flat(x: Tracer, index: Tracer, values: Any) -> None:
    if layout_of(x).reshape((x.size,)):
        x.reshape(x.size)[index] = values
    else:
        x[unravel_index(checked_index(index, 0, x.size) % x.size, x.shape)] = values


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x = writable(a)
    if shapes.size(ind) and shapes.size(v):
        index = wrapped_index(as_indices(ind).ravel(), x.size, mode)
        _put_flat(x, index, resize(array(v, x.dtype), index.shape))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x, index = writable(arr), lift(indices)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if axis is not None:
        x[along_axis(x, index, shapes.axis_of(axis, x.ndim))] = values
    elif index.ndim == 1:
        _put_flat(x, index, values)
    else:
        raise ValueError("when axis=None, `indices` must have a single dimension.")


def _mask_for(x: Tracer, mask: Any) -> Tracer:
    if shapes.size(mask) != x.size:
        raise ShapeError("mask and data must be the same size")
    return converted(lift(mask), BOOL).reshape(x.shape)


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    x = writable(a)
    chosen = _mask_for(x, mask)
    if shapes.size(values):
        assign(x, np.where(chosen, resize(array(values, x.dtype), x.shape), x))


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    x = writable(arr)
    chosen, values = _mask_for(x, mask), array(vals, x.dtype).ravel()
    if values.size:
        assign(x, np.where(chosen, values[(np.cumsum(chosen).reshape(x.shape) - 1) % values.size], x))
    else:
        check(~chosen, "Cannot insert from an empty array!", ValueError)
