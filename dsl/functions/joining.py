"""Joining, splitting and repeating arrays, and adding or removing slices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions import shapes
from fusee.functions.assigning import fitted
from fusee.functions.creation import array, full
from fusee.functions.shapes import axis_of, broadcast_to, concatenate, makes, narrow, ravel, shape_of
from fusee.ir.errors import ShapeError
from fusee.ir.layout import NDArray
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import copied, lift
from fusee.tracing.tracer import Tracer, known_value

_MOST_RUNS = 8  # with more pieces than this, a gather beats a concatenation


def with_axes(value: Any, ndim: int) -> Tracer:
    """With axes of length 1 added in front, until it has `ndim`."""
    x = lift(value)
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def _with_depth(value: Any) -> Tracer:
    x = with_axes(value, 2)
    return x[..., None] if x.ndim == 2 else x


def _as_column(value: Any) -> Tracer:
    return with_axes(value, 2).T if shapes.ndim(value) < 2 else lift(value)


def _on_each(function: Callable[[Any], Tracer]) -> Callable[..., Any]:
    return lambda *arrays: function(arrays[0]) if len(arrays) == 1 else tuple(map(function, arrays))


implements(np.atleast_1d)(_on_each(lambda x: with_axes(x, 1)))
implements(np.atleast_2d)(_on_each(lambda x: with_axes(x, 2)))
implements(np.atleast_3d)(_on_each(_with_depth))
makes(np.dstack)(lambda tup: concatenate(list(map(_with_depth, tup)), 2))
makes(np.column_stack)(lambda tup: concatenate(list(map(_as_column, tup)), 1))


@makes(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([with_axes(x, 2) for x in tup], 0, dtype=dtype, casting=casting)


@makes(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [with_axes(x, 1) for x in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype, casting=casting)


@makes(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([lift(arr), lift(values)], axis)


def _depth(nested: Any) -> int:
    if isinstance(nested, tuple):
        raise TypeError("np.block arranges its blocks in lists, not in tuples.")
    if not isinstance(nested, list):
        return 0
    depths = set(map(_depth, nested))
    if len(depths) != 1:
        raise ValueError("List depths are mismatched." if depths else "A list of blocks cannot be empty.")
    return depths.pop() + 1


def _most_axes(nested: Any) -> int:
    return max(map(_most_axes, nested)) if isinstance(nested, list) else shapes.ndim(nested)


@makes(np.block)
def block(arrays: Any) -> Any:
    depth = _depth(arrays)
    ndim = max(depth, _most_axes(arrays))

    def join(nested: Any, level: int) -> Tracer:
        return concatenate([join(item, level - 1) for item in nested], -level) if level else with_axes(nested, ndim)

    return join(arrays, depth) if depth else shapes.copy(arrays)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    x = lift(ary)
    extent = x.shape[axis]
    if shapes.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, extent]
    elif (count := int(indices_or_sections)) > 0:
        cuts = [number * (extent // count) + min(number, extent % count) for number in range(count + 1)]
    else:
        raise ValueError("number sections must be larger than 0.")
    return [x[(*[slice(None)] * axis_of(axis, x.ndim), slice(*pair))] for pair in zip(cuts, cuts[1:])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    if not shapes.ndim(indices_or_sections) and shapes.shape(ary)[axis] % int(indices_or_sections):
        raise ShapeError("array split does not result in an equal division. Use np.array_split.")
    return array_split(ary, indices_or_sections, axis)


def _split_along(name: str, axis: int, fewest_axes: int) -> Callable[..., list[Tracer]]:
    def split_along(ary: Any, indices_or_sections: Any) -> list[Tracer]:
        if shapes.ndim(ary) < fewest_axes:
            raise ShapeError(f"{name} only works on arrays of {fewest_axes} or more dimensions")
        return split(ary, indices_or_sections, min(axis, shapes.ndim(ary) - 1))

    return split_along


implements(np.vsplit)(_split_along("vsplit", 0, 2))
implements(np.hsplit)(_split_along("hsplit", 1, 1))
implements(np.dsplit)(_split_along("dsplit", 2, 3))


@implements(np.unstack)
def unstack(x: Any, /, *, axis: Any = 0) -> tuple[Tracer, ...]:
    if not shapes.ndim(x):
        raise ShapeError("Input array must be at least 1-d.")
    return tuple(shapes.moveaxis(x, axis, 0))


@makes(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    counts = shape_of(reps)
    x = with_axes(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    spread = broadcast_to(shapes.expand_dims(x, range(0, 2 * x.ndim, 2)), [n for pair in pairs for n in pair])
    return shapes.reshape(spread, [count * extent for count, extent in pairs], copy=True)


@makes(np.resize)
def resize(a: Any, new_shape: Any) -> Tracer:
    x, wanted = ravel(a), shape_of(new_shape)
    if not x.size:
        return full(wanted, False, x.dtype)
    return tile(x, -(-math.prod(wanted) // x.size))[: math.prod(wanted)].reshape(wanted)


def _with_axis(value: Any, axis: Any) -> tuple[Tracer, int]:
    x = ravel(value) if axis is None else with_axes(value, 1)
    return x, axis_of(axis or 0, x.ndim)


def _static(value: Any, name: str) -> Any:
    """An argument that decides the result's shape, as plain Python or NumPy."""
    if isinstance(value, slice):
        return slice(*(None if x is None else operator.index(x) for x in (value.start, value.stop, value.step)))
    known = known_value(lift(value))
    if known is None:
        raise dispatch.data_dependent(name)
    return known.astype(np.intp) if not known.size else known[()]


def _picked(x: Tracer, places: NDArray, axis: int) -> Any:
    """A copy of the slices at `places`."""
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1)[: _MOST_RUNS + 1] + 1)
    if len(runs) > _MOST_RUNS or not places.size:
        return np.take(x, places, axis)
    return concatenate([narrow(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)


@makes(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (x, axis), counts = _with_axis(a, axis), _static(repeats, "np.repeat with traced counts")
    if counts.size != 1:
        return _picked(x, np.repeat(np.arange(x.shape[axis]), counts), axis)
    before, extent, after, count = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :], int(counts.item())
    spread = broadcast_to(shapes.expand_dims(x, axis + 1), (*before, extent, count, *after))
    return shapes.reshape(spread, (*before, extent * count, *after), copy=True)


@makes(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(arr, axis)
    return _picked(x, np.delete(np.arange(x.shape[axis]), _static(obj, "np.delete at traced positions")), axis)


@makes(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    (x, axis), places = _with_axis(arr, axis), _static(obj, "np.insert at traced positions")
    new, extent = array(values, x.dtype, ndmin=x.ndim), x.shape[axis]
    if not isinstance(places, slice) and not places.ndim:
        new = shapes.moveaxis(new, 0, axis)
        if places.dtype.kind in "iu" and -extent <= (at := int(places)) <= extent:  # this needs no table of positions
            at = at + extent if at < 0 else at
            new = fitted(new, x, (*x.shape[:axis], new.shape[axis], *x.shape[axis + 1 :]))
            return concatenate([narrow(x, axis, 0, at), new, narrow(x, axis, at, extent)], axis)
    old = np.arange(extent)
    count = np.insert(old, places, 0).size - old.size
    count = new.shape[axis - x.ndim] if count == 1 else count  # one position takes any number of slices
    new = copied(fitted(new, x, (*x.shape[:axis], count, *x.shape[axis + 1 :])))
    return _picked(concatenate([x, new], axis), np.insert(old, places, old.size + np.arange(count)), axis)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Tracer:
    x = shapes.moveaxis(arr, axis, -1)
    axis, outer = axis_of(axis, x.ndim), x.shape[:-1]
    if 0 in outer:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    rows = [lift(func1d(x[place], *args, **kwargs)) for place in np.ndindex(outer)]
    first = rows[0]
    whole = shapes.stack([fitted(row, first, first.shape) for row in rows]).reshape(outer + first.shape)
    return shapes.moveaxis(whole, range(len(outer), whole.ndim), range(axis, axis + first.ndim))
