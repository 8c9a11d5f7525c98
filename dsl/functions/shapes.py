"""Functions that rearrange elements. Each makes a view exactly where NumPy does."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusee.ir import dtypes, ops
from fusee.ir.errors import ShapeError
from fusee.ir.layout import Layout, Shape, contiguous
from fusee.tracing import context, dispatch
from fusee.tracing.dispatch import implements, into
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, broadcast_shape, converted, copied, from_node, lift, order_of

MOST_AXES = 64


def integers(value: Any) -> Shape:
    """A shape or some axes, from one integer or a sequence of them."""
    is_sequence = isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0
    return tuple(map(operator.index, value)) if is_sequence else (operator.index(value),)


def shape_of(value: Any) -> Shape:
    shape = integers(value)
    if any(extent < 0 for extent in shape):
        raise ValueError("negative dimensions are not allowed")
    if len(shape) > MOST_AXES:
        raise ValueError(f"maximum supported dimension for an ndarray is currently {MOST_AXES}, found {len(shape)}")
    return shape


def axis_of(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def memory_axes(x: Tracer, order: Any) -> Shape | None:
    """The axes from outermost to innermost that NumPy's `order` means for `x`, or None for C order."""
    order = str(order or "C").upper()
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if order == "K":
        return order_of([x._layout])
    is_fortran = order == "F" or (order == "A" and x.flags.f_contiguous and not x.flags.c_contiguous)
    return tuple(range(x.ndim))[::-1] if is_fortran else None


@implements(np.shape)
def shape(a: Any) -> Shape:
    return () if type(a) is Scalar else lift(a).shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(shape(a))


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    return math.prod(shape(a) if axis is None else [shape(a)[each] for each in integers(axis)])


def _stand_in(x: Any) -> Any:
    """Something untraced with the same type."""
    if type(x) is Tracer:
        return x.dtype.type(0).item() if x._is_weak else np.empty((), x.dtype)
    return x._value if type(x) is Scalar else x


for _function in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type):
    implements(_function)(lambda *args, _real=_function, **kwargs: _real(*map(_stand_in, args), **kwargs))
implements(np.isscalar)(lambda element: element._is_scalar if type(element) is Tracer else type(element) is Scalar)


@implements(np.copy, creates=True)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Tracer:
    x = lift(a)
    return copied(x, memory_axes(x, order))


@implements(np.reshape)
def reshape(
    a: Any, /, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: bool | None = None
) -> Tracer:
    x, wanted = lift(a), integers(newshape if shape is None else shape)
    known = math.prod(extent for extent in wanted if extent >= 0)
    if sum(extent < 0 for extent in wanted) > 1:
        raise ValueError("can only specify one unknown dimension")
    new = shape_of([extent if extent >= 0 else x.size // max(known, 1) for extent in wanted])
    if math.prod(new) != x.size or (known == 0 and new != wanted):
        raise ShapeError(f"cannot reshape array of size {x.size} into shape {wanted}. The sizes must be equal.")
    if memory_axes(x, order):
        return reshape(x.T, new[::-1], copy=copy).T
    layout = None if copy else x._layout.reshape(new)
    if layout is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return x._viewed(layout) if layout else copied(x)._viewed(contiguous(new))


@implements(np.ravel)
def ravel(a: Any, order: Any = "C") -> Tracer:
    x = lift(a)
    x = transpose(x, memory_axes(x, order) or range(x.ndim))
    return reshape(x, x.size, copy=None if x._layout.is_contiguous else True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tracer:
    x = lift(a)
    order = tuple(range(x.ndim))[::-1] if axes is None else integers(axes)
    if len(order) != x.ndim:
        raise ShapeError("axes don't match array. Give each axis once.")
    return x if x._is_scalar else x._viewed(x._layout.transpose(normalize_axis_tuple(order, x.ndim)))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tracer:
    x = lift(a)
    order, first, second = list(range(x.ndim)), axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Tracer:
    if ndim(x) < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {ndim(x)}")
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tracer:
    x = lift(a)
    moved, places = (normalize_axis_tuple(integers(axes), x.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    others, chosen = iter(axis for axis in range(x.ndim) if axis not in moved), dict(zip(places, moved))
    return transpose(x, [chosen[place] if place in chosen else next(others) for place in range(x.ndim)])


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tracer:
    x, added = lift(a), integers(axis)
    new = normalize_axis_tuple(added, x.ndim + len(added))
    return x[(*(None if axis in new else slice(None) for axis in range(x.ndim + len(new))), ...)]


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = lift(a)
    ones = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = ones if axis is None else normalize_axis_tuple(integers(axis), x.ndim)
    if not set(dropped) <= set(ones):
        raise ShapeError("cannot select an axis to squeeze out which has size not equal to one")
    return x._viewed(x._layout.transpose([axis for axis in range(x.ndim) if axis not in dropped])) if x.ndim else x


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    x, wanted = lift(array), shape_of(shape)
    if broadcast_shape(x.shape, wanted) != wanted:
        raise ShapeError(f"cannot broadcast shape {x.shape} to {wanted}. Only axes of length 1 can grow.")
    return x._viewed(x._layout.broadcast(wanted), writeable=False)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tracer, ...]:
    arrays = list(map(lift, args))
    wanted = broadcast_shape((), *(x.shape for x in arrays))
    return tuple(x if x.shape == wanted else broadcast_to(x, wanted) for x in arrays)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tracer:
    x = lift(m)
    flipped = range(x.ndim) if axis is None else normalize_axis_tuple(integers(axis), x.ndim)
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim))]


def narrow(x: Tracer, axis: int, start: int, stop: int) -> Tracer:
    return x._viewed(x._layout.narrow(axis, start, stop - start))


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [lift(x) if axis is not None else ravel(x) for x in arrays]
    if not parts:
        raise ValueError("need at least one array to concatenate")
    first = parts[0]
    if not all(x.ndim for x in parts):
        raise ShapeError("zero-dimensional arrays cannot be concatenated. Use np.stack.")
    axis = axis_of(axis or 0, first.ndim)
    for x in parts:
        if x.ndim != first.ndim or x.shape[:axis] + x.shape[axis + 1 :] != first.shape[:axis] + first.shape[axis + 1 :]:
            raise ShapeError(
                f"cannot concatenate shapes {first.shape} and {x.shape} along axis {axis}. "
                "All the other axes must match exactly."
            )
    dtype = np.result_type(*{x.dtype for x in parts}) if dtype is None else dtypes.supported(dtype)
    parts = [x.astype(dtype, casting=casting, copy=False) for x in parts]
    order = order_of([x._layout for x in parts]) or tuple(range(first.ndim))
    nodes = [x._node(x._layout.transpose(order)) for x in parts]
    return into(out, from_node(context.current().graph.add(ops.Concatenate(order.index(axis)), *nodes), order))


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = list(map(lift, arrays))
    if len({x.shape for x in parts}) != 1:
        raise ShapeError("all input arrays must have the same shape" if parts else "need at least one array to stack")
    return concatenate([expand_dims(x, axis) for x in parts], axis, out, dtype=dtype, casting=casting)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tracer:
    x = lift(a)
    if axis is None:
        return roll(ravel(x), shift, 0).reshape(x.shape)
    shifts, axes = list(shift) if ndim(shift) else [shift], integers(axis)
    totals: dict[int, Any] = {}
    for number, each in zip(*np.broadcast_arrays(range(len(shifts)), axes)):
        totals[axis_of(each, x.ndim)] = totals.get(axis_of(each, x.ndim), 0) + shifts[number]
    result = copy(x)
    for along, distance in totals.items() if x.size else ():
        extent = x.shape[along]
        if type(distance) is Tracer and distance._known() is None:
            result = np.take(result, (dispatch.IMPLEMENTATIONS[np.arange](extent) - distance) % extent, along)
        elif cut := int(-distance % extent):
            result = concatenate([narrow(result, along, cut, extent), narrow(result, along, 0, cut)], along)
    return result


def _pairs(value: Any, count: int) -> list[Sequence[Any]]:
    """A (before, after) for each of `count` axes, from any form that `pad` takes."""
    if not ndim(value):
        return [(value, value)] * count
    rows = [row if ndim(row) else None for row in value]
    if any(row is None for row in rows):
        rows = [value]
    if len(rows) not in (1, count) or any(len(row) not in (1, 2) for row in rows):  # type: ignore[arg-type]
        raise ShapeError(f"cannot pad {count} axes with a value of shape {shape(value)}. Give a pair for each axis.")
    return [(row[0], row[-1]) for row in rows] * (count // len(rows) if rows else 0)  # type: ignore[index]


def _borders(x: Tracer, axis: int, widths: Shape, mode: str, values: Sequence[Any]) -> list[Tracer]:
    extent = x.shape[axis]

    def across(part: Any, width: int) -> Tracer:
        return broadcast_to(part, (*x.shape[:axis], width, *x.shape[axis + 1 :]))

    if mode in ("constant", "empty"):
        return [across(converted(lift(value), x.dtype), width) for value, width in zip(values, widths)]
    if extent == 0 and any(widths):
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
    if mode in ("maximum", "minimum", "mean"):
        statistic = {"maximum": np.max, "minimum": np.min, "mean": np.mean}[mode](x, axis, keepdims=True)  # type: ignore[operator]
        return [
            across(converted(np.round(statistic) if x.dtype.kind in "iu" else statistic, x.dtype), w) for w in widths
        ]
    if mode == "edge":
        return [across(narrow(x, axis, start, start + 1), width) for start, width in zip((0, extent - 1), widths)]
    skip, (before, after) = int(mode == "reflect"), widths
    if max(widths) > extent - skip:  # it wraps more than once
        places = np.pad(np.arange(extent), widths, mode)  # type: ignore[call-overload]
        return [np.take(x, places[:before], axis), np.take(x, places[before + extent :], axis)]
    if mode == "wrap":
        return [narrow(x, axis, extent - before, extent), narrow(x, axis, 0, after)]
    return [
        flip(narrow(x, axis, start, start + w), axis) for start, w in ((skip, before), (extent - skip - after, after))
    ]


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    x = lift(array)
    if mode not in ("constant", "empty", "edge", "wrap", "reflect", "symmetric", "maximum", "minimum", "mean"):
        return dispatch.on_constants(np.pad, f"np.pad with mode={mode!r}", (x, pad_width, mode), {})
    if isinstance(pad_width, dict):
        chosen = {axis_of(axis, x.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [chosen.get(axis, (0, 0)) for axis in range(x.ndim)]
    result = copy(x)
    for axis, (pair, values) in enumerate(zip(_pairs(pad_width, x.ndim), _pairs(constant_values, x.ndim))):
        widths = integers(pair)
        if min(widths) < 0:
            raise ValueError("index can't contain negative values")
        if any(widths):
            before, after = _borders(result, axis, widths, mode, values)
            result = concatenate([before, result, after], axis)
    return result


def strided(x: Tracer, shape: Sequence[int], strides: Sequence[int], writeable: bool = False) -> Tracer:
    """Another window from the same first element, with strides counted in elements."""
    return x._viewed(Layout(tuple(shape), tuple(strides), x._layout.offset), writeable)
