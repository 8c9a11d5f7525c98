"""Functions that make arrays. Under jit the result is traced, so traced values can be written into it."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee import modes
from fusee.functions import shapes
from fusee.functions.assigning import fitted
from fusee.functions.shapes import memory_axes, shape_of
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import F32, F64, I64
from fusee.ir.errors import ShapeError
from fusee.ir.graph import Type
from fusee.ir.layout import NDArray, Shape, steps_in
from fusee.tracing import context, dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import constant, contains_traced, converted, copied, lift
from fusee.tracing.scalars import Scalar, as_size, is_number, replayed
from fusee.tracing.tracer import Tracer, from_node, is_scalar, is_writeable

MOST_PARAMETERS = 64  # of one array: more of Python's numbers are handed to the program as an array


def placed(x: Tracer, device: Any) -> Tracer:
    return x if device is None or device == x.device else x.to_device(device)


def _new(shape: Shape, value: Any, dtype: Any, order: Shape | None, device: Any) -> Tracer:
    """Filled with `value`, or uninitialised if that is None."""
    dtype = dtypes.supported(F64 if dtype is None else dtype)
    if value is None:
        op = ops.Empty(Type(tuple(shape[axis] for axis in order) if order else shape, dtype), modes.current.get().fills)
        return placed(from_node(context.current().graph.add(op), order), device)
    return placed(copied(fitted(value, converted(False, dtype), shape), order), device)


def _fortran(shape: Shape, order: Any) -> Shape | None:
    return tuple(range(len(shape)))[::-1] if str(order).upper() == "F" else None


def _maker(value: Any) -> Callable[..., Tracer]:
    def make(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tracer:
        return _new(shape_of(shape), value, dtype, _fortran(shape_of(shape), order), device)

    return make


def _like_maker(value: Any) -> Callable[..., Tracer]:
    def make(
        prototype: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Tracer:
        return full_like(prototype, value, dtype, order, subok, shape, device=device)

    return make


empty = implements(np.empty, creates=True)(_maker(None))
implements(np.zeros, creates=True)(_maker(False))
implements(np.ones, creates=True)(_maker(True))
implements(np.empty_like, creates=True)(_like_maker(None))
implements(np.zeros_like, creates=True)(_like_maker(False))
implements(np.ones_like, creates=True)(_like_maker(True))


@implements(np.ndarray, creates=True)
def ndarray(shape: Any, dtype: Any = None, *, order: Any = "C") -> Tracer:
    return empty(shape, dtype, order)


@implements(np.full, creates=True)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    dtype = lift(fill_value).dtype if dtype is None else dtype
    return _new(shape_of(shape), fill_value, dtype, _fortran(shape_of(shape), order), device)


@implements(np.full_like, creates=True)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    # Only the prototype's form matters, so an untraced one isn't frozen into the program.
    x = _form_of(a) if type(a) is np.ndarray else lift(a)
    wanted = x.shape if shape is None else shape_of(shape)
    axes = memory_axes(x, order) if len(wanted) == x.ndim else _fortran(wanted, order)
    return _new(wanted, fill_value, x.dtype if dtype is None else dtype, axes, device or x.device)


def _form_of(a: Any) -> Tracer:
    return empty(a.shape, a.dtype, "F" if a.flags.f_contiguous and not a.flags.c_contiguous else "C")


def _flattened(value: Any) -> tuple[Shape, list[Any]]:
    """The shape and the items of nested lists of Python's numbers. No items for anything else."""
    shape: Shape = ()
    level = [value]
    while level and all(type(row) in (list, tuple) and len(row) == len(level[0]) for row in level):
        shape, level = (*shape, len(level[0])), [item for row in level for item in row]
    return shape, level if all(type(x) is not Tracer and is_number(x) for x in level) else []


def _packed(shape: Shape, dtype: Any, *numbers: Any) -> NDArray:
    return np.array(numbers, dtype).reshape(shape)


def _nested(value: Any, dtype: Any) -> Tracer:
    if not (isinstance(value, (list, tuple)) and contains_traced(value)):
        is_python = isinstance(value, (list, tuple, range, int, float)) and type(value) is not Scalar
        return (
            constant(np.array(value, dtype)) if is_python else lift(value) if dtype is None else converted(value, dtype)
        )
    outside, (shape, numbers) = context.current().outside, _flattened(value)
    if len(numbers) > MOST_PARAMETERS and outside and not modes.current.get().exports:
        return copied(outside.handed_in(replayed(functools.partial(_packed, shape, dtype), *numbers)))
    rows = [_nested(row, dtype) for row in value]
    if any(row.shape != rows[0].shape for row in rows):
        raise ShapeError("setting an array element with a sequence: the rows have different shapes.")
    return copied(shapes.stack(rows))


@implements(np.array, creates=True)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
    is_ours = contains_traced(object) or hasattr(object, "_takes_over") or hasattr(object, "__cuda_array_interface__")
    if not is_ours:
        return _untraced_array(np.array(object, dtype, copy=None, order=order, ndmin=ndmin), copy)
    if isinstance(copy, enum.Enum):  # array-api-compat passes NumPy's own enumeration
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    x = _nested(object, None if dtype is None else dtypes.supported(dtype))
    wanted = memory_axes(x, order or "K")
    is_ordered = str(order or "K").upper() in "KA" or x._is_contiguous(wanted or None)
    if copy is False and (x is not object or not is_ordered):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if copy or not is_ordered or is_scalar(x) or (x is not object and not is_writeable(x)):
        x = copied(x, wanted)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def _untraced_array(value: NDArray, copy: bool | None) -> Any:
    if value.dtype.kind in "OSUMm" or value.dtype.names:  # strings and the like never reach a kernel
        return np.array(value, copy=copy)
    return copied(constant(value)) if 0 in value.strides else constant(value)


@implements(np.asarray, creates=True)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None, like: Any = None
) -> Any:
    result = array(a, dtype, copy=copy, order=order or "K")
    return placed(result, device) if type(result) is Tracer else result


@implements(np.asanyarray, creates=True)
def asanyarray(a: Any, *args: Any, **kwargs: Any) -> Any:
    is_subclass = issubclass(type(a), np.ndarray) and type(a) not in (np.ndarray, np.memmap)
    return (np.asanyarray if is_subclass else asarray)(a, *args, **kwargs)


implements(np.ascontiguousarray, creates=True)(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
implements(np.asfortranarray, creates=True)(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))


def iota(length: int) -> Tracer:
    return from_node(context.current().graph.add(ops.Iota(length)))


@implements(np.arange, creates=True)
def arange(
    start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Any:
    bounds = [0, start, step] if stop is None else [start, stop, step]
    if all(isinstance(bound, int) or bound is None for bound in bounds):
        first, last, stride = as_size(bounds[0]), as_size(bounds[1]), 1 if step is None else operator.index(step)
        is_exact = dtype is None or np.dtype(dtype).kind in "iu" or np.dtype(dtype) == F64
        largest = 2**53 if is_exact else 2**24 if np.dtype(dtype) == F32 else 2**11
        if stride and all(-largest < bound < largest for bound in (first, last)):
            if dtype is not None:  # for NumPy's checks
                np.arange(first, first + stride * min(2, steps_in(first, last, stride)), stride, dtype=dtype)
            counted = iota(steps_in(first, last, stride)) * stride + first
            return placed(converted(counted, I64 if dtype is None else dtypes.supported(dtype)), device)
    return placed(dispatch.on_constants(np.arange, "np.arange of a traced bound", bounds, {"dtype": dtype}), device)


@implements(np.eye, creates=True)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    rows, columns = shape_of((N, N if M is None else M))
    diagonal = iota(rows)[:, None] + k == iota(columns)
    return placed(diagonal.astype(F64 if dtype is None else dtype, order), device)


implements(np.identity, creates=True)(lambda n, dtype=None: eye(n, dtype=dtype))
