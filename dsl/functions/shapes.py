"""Functions that rearrange elements. Each makes a view exactly where NumPy does."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusee.functions import versions
from fusee.ir import dtypes, ops
from fusee.ir.errors import ShapeError, UnsupportedError
from fusee.ir.layout import MOST_AXES, Layout, Shape, contiguous
from fusee.tracing import context, dispatch
from fusee.tracing.dispatch import Function, implements, into
from fusee.tracing.operands import broadcast_shape, contains_traced, copied, lift
from fusee.tracing.promotion import promoted
from fusee.tracing.scalars import Scalar, as_size, example, for_user, is_changing
from fusee.tracing.tracer import (
    Tracer,
    from_node,
    is_part,
    is_scalar,
    is_weak,
    known_value,
    layout_of,
    node_of,
    order_of,
    stays_in_cell,
    viewed,
)


def makes(real: Callable[..., Any]) -> Callable[[Function], Function]:
    """Like `implements`, for a function whose result is a new array that traced values may be written into."""

    def register(implementation: Function) -> Function:
        @functools.wraps(implementation)
        def make(*args: Any, **kwargs: Any) -> Any:
            try:
                return implementation(*args, **kwargs)
            except UnsupportedError:
                given = [*args, *kwargs.values()]
                if contains_traced(given) or any(isinstance(x, dispatch.Traced) for x in given):
                    raise
                return real(*args, **kwargs)  # constant strings and the like, which never reach a kernel

        implements(real, creates=True)(make)
        return implementation

    return register


def integers(value: Any) -> Shape:
    """A shape or some axes, from one integer or a sequence of them."""
    is_sequence = isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0
    return tuple(map(as_size, value)) if is_sequence else (as_size(value),)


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
        return order_of(x)
    is_fortran = order == "F" or (order == "A" and x.flags.f_contiguous and not x.flags.c_contiguous)
    return tuple(range(x.ndim))[::-1] if is_fortran else None


implements(np.shape)(lambda a: for_user(shape(a)))
implements(np.size)(lambda a, axis=None: for_user(size(a, axis)))


def shape(a: Any) -> Shape:
    return () if type(a) is Scalar else lift(a).shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(shape(a))


def size(a: Any, axis: Any = None) -> int:
    return math.prod(shape(a) if axis is None else [shape(a)[each] for each in integers(axis)])


def _stand_in(x: Any) -> Any:
    """Something untraced with the same type."""
    if type(x) is Tracer:
        return x.dtype.type(0).item() if is_weak(x) else np.empty((), x.dtype)
    return example(x) if type(x) is Scalar else x


for _function in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type):
    implements(_function)(lambda *args, _real=_function, **kwargs: _real(*map(_stand_in, args), **kwargs))


@implements(np.isscalar, creates=True)  # NumPy has no protocol for it
def isscalar(element: Any) -> bool:
    return is_scalar(element) if type(element) is Tracer else np.isscalar(_stand_in(element))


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
    layout = None if copy else layout_of(x).reshape(new)
    if layout is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return viewed(x, layout) if layout else viewed(copied(x), contiguous(new))


@implements(np.ravel)
def ravel(a: Any, order: Any = "C") -> Tracer:
    x = lift(a)
    x = transpose(x, memory_axes(x, order) or range(x.ndim))
    return reshape(x, x.size, copy=None if x._is_contiguous() else True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tracer:
    x = lift(a)
    order = tuple(range(x.ndim))[::-1] if axes is None else integers(axes)
    if len(order) != x.ndim:
        raise ShapeError("axes don't match array. Give each axis once.")
    return x if is_scalar(x) else viewed(x, layout_of(x).transpose(normalize_axis_tuple(order, x.ndim)))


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
    return viewed(x, layout_of(x).transpose([axis for axis in range(x.ndim) if axis not in dropped])) if x.ndim else x


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    x, wanted = lift(array), shape_of(shape)
    if broadcast_shape(x.shape, wanted) != wanted:
        raise ShapeError(f"cannot broadcast shape {x.shape} to {wanted}. Only axes of length 1 can grow.")
    return viewed(x, layout_of(x).broadcast(wanted), writeable=False)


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


def _flip_along(axis: int) -> Callable[[Any], Tracer]:
    def flip_along(m: Any) -> Tracer:
        if ndim(m) <= axis:
            raise ValueError(f"Input must be >= {axis + 1}-d.")
        return flip(m, axis)

    return flip_along


implements(np.flipud)(_flip_along(0))
implements(np.fliplr)(_flip_along(1))


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Tracer:
    x, turns = lift(m), int(k % 4)
    if len(axes) != 2:
        raise ValueError("len(axes) must be 2.")
    first, second = normalize_axis_tuple(integers(axes), x.ndim)
    x = flip(x, [(), second, (first, second), first][turns])
    return swapaxes(x, first, second) if turns % 2 else x


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Tracer:
    x = lift(a)
    axis, before = axis_of(axis, x.ndim), x.ndim if start == x.ndim else axis_of(start, x.ndim)
    return moveaxis(x, axis, before - (axis < before))


def narrow(x: Tracer, axis: int, start: int, stop: int) -> Tracer:
    return viewed(x, layout_of(x).narrow(axis, start, stop - start))


@makes(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if axis is None and dtype is None and any(map(is_weak, arrays)):  # only here may a part be a Python scalar
        arrays = promoted(*arrays, wrap=versions.CHOOSE_AND_CONCATENATE_WRAP)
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
    order = order_of(*parts) or tuple(range(first.ndim))
    nodes = [node_of(x, order) for x in parts]
    return into(out, from_node(context.current().graph.add(ops.Concatenate(order.index(axis)), *nodes), order))


@makes(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = list(map(lift, arrays))
    if not parts or any(x.shape != parts[0].shape for x in parts):
        raise ShapeError("all input arrays must have the same shape" if parts else "need at least one array to stack")
    return concatenate([expand_dims(x, axis) for x in parts], axis, out, dtype=dtype, casting=casting)


@makes(np.roll)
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
        if type(distance) is Tracer and known_value(distance) is None:
            result = np.take(result, (dispatch.IMPLEMENTATIONS[np.arange](extent) - distance) % extent, along)
        elif cut := _cut_for(distance, extent):
            result = concatenate([narrow(result, along, cut, extent), narrow(result, along, 0, cut)], along)
    return result


def _cut_for(distance: Any, extent: int) -> int:
    shift = as_size(distance) if is_changing(distance) else int(distance)
    return extent - shift if 0 < shift <= extent else -shift if 0 <= -shift < extent else -shift % extent


def strided(x: Tracer, shape: Sequence[int], strides: Sequence[int], writeable: bool = False) -> Tracer:
    """Another window from the same first element, with strides counted in elements."""
    return viewed(x, Layout(tuple(shape), tuple(strides), layout_of(x).offset), writeable)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tracer:
    x, windows = lift(x), shape_of(window_shape)
    axes = range(x.ndim) if axis is None else [axis_of(each, x.ndim) for each in integers(axis)]
    if len(windows) != len(axes):
        raise ShapeError(f"window_shape has {len(windows)} lengths for {len(axes)} axes. Give one for each axis.")
    extents, strides = list(x.shape), layout_of(x).strides
    for along, window in zip(axes, windows):
        if window > extents[along]:
            raise ShapeError("window shape cannot be larger than input array shape")
        extents[along] -= window - 1
    return _window(x, (*extents, *windows), (*strides, *(strides[along] for along in axes)), writeable)


@implements(np.lib.stride_tricks.as_strided, creates=True)  # NumPy has no protocol for it
def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Any:
    if type(x) is not Tracer:
        return dispatch.on_constants(np.lib.stride_tricks.as_strided, "as_strided", (x, shape, strides), {})
    if is_part(x):
        raise UnsupportedError("as_strided can't take the real or imaginary part of an array. Pass a copy of it.")
    extents = x.shape if shape is None else shape_of(shape)
    if strides is None:
        return _window(
            x, extents, (contiguous(extents) if layout_of(x).is_contiguous else layout_of(x)).strides, writeable
        )
    if any(stride % x.itemsize for stride in integers(strides)):
        raise UnsupportedError(f"as_strided needs strides that are multiples of the item size, {x.itemsize}.")
    return _window(x, extents, [stride // x.itemsize for stride in integers(strides)], writeable)


def _window(x: Tracer, extents: Shape, strides: Sequence[int], writeable: bool) -> Tracer:
    """Read-only if it shows an element twice, since parallel writes to that would race."""
    if len(extents) != len(strides):
        raise ValueError("mismatch in length of strides and shape")
    view = strided(x, extents, strides, writeable and not Layout(extents, tuple(strides)).may_repeat)
    if not stays_in_cell(view):
        raise ShapeError("the strided window reaches outside the array. Pass the whole array that it reads.")
    return view
