"""Turns whatever NumPy would take into traced arrays, converts them, and applies scalar functions to them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import DType
from fusee.ir.errors import ShapeError, UnsupportedError
from fusee.ir.layout import Layout, NDArray, Shape, memory_order
from fusee.ir.sizes import Size
from fusee.tracing import context, dispatch
from fusee.tracing.methods import Flat
from fusee.tracing.scalars import Scalar, answer, example, for_user, parameter_node
from fusee.tracing.tracer import (
    Tracer,
    as_scalar,
    by_case,
    check_holds,
    from_node,
    has_several_dtypes,
    is_scalar,
    is_weak,
    layout_of,
    node_at,
    node_of,
    order_of,
    order_of_layouts,
    viewed,
)

SMALL_CONSTANT = 64  # elements: copying one is quicker than finding out whether it was seen before


def constant(value: NDArray) -> Tracer:
    """A frozen copy of an untraced array."""
    trace, dtype = context.current(), dtypes.supported(value.dtype)
    if value.size <= SMALL_CONSTANT and value.flags.c_contiguous:
        return from_node(trace.graph.add(ops.Constant(np.array(value, dtype))))
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    order = memory_order([Layout(distinct.shape, distinct.strides)])
    ordered = np.asarray(distinct.transpose(order), dtype, order="C")
    key = (value.__array_interface__["data"][0], value.shape, value.strides, value.dtype)
    known = trace.constants.get(key)
    if known is None or not np.array_equal(known.value.view(np.uint8), ordered.view(np.uint8)):
        known = trace.constants[key] = ops.Constant(ordered.copy())
    result = from_node(trace.graph.add(known), order)
    return result if distinct.shape == value.shape else viewed(result, layout_of(result).broadcast(value.shape), False)


def lift(value: Any) -> Tracer:
    """Anything that NumPy would make an array of, as a traced array."""
    if type(value) is Tracer:
        return value
    kind = type(value := for_user(value))
    if kind is Scalar:
        result = converted(value, dtypes.supported(_default_dtype(value)))
    elif isinstance(value, (list, tuple)) and contains_traced(value):
        return dispatch.IMPLEMENTATIONS[np.array](value)
    elif kind is Flat:
        return value.copy()
    elif getattr(value, "_takes_over", False):
        return value.fixed()
    else:
        check_plain(value)
        is_cupys = hasattr(value, "__cupy_get_ndarray__") or kind.__module__ == "cupy"
        result = constant(np.asarray(value.get() if is_cupys else value))
    return as_scalar(result, isinstance(value, (int, float, complex, np.generic)))


def _default_dtype(x: Scalar) -> DType:
    """That of a Python int depends on its size. One that outgrows int64 fails to become a parameter."""
    dtype = np.result_type(example(x))
    return answer(np.result_type, x) if x.__class__ is int and dtype != dtypes.I64 else dtype


def check_plain(value: Any) -> None:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise UnsupportedError(
            f"{type(value).__name__} is not supported, since its operations differ from ndarray's. "
            "Pass np.asarray of it and, for a masked array, its mask as another argument."
        )


def contains_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(contains_traced, value))
    return type(value.base if type(value) is Flat else value) in (Tracer, Scalar, Size)


def converted(value: Any, dtype: DType) -> Tracer:
    """`value` as `dtype`, without a copy if it has it. A Python int that doesn't fit raises, as in NumPy."""
    if type(value := for_user(value)) is Scalar:
        if dtype.kind == "c":
            parts = [converted(part, dtypes.real_part(dtype)) for part in (value.real, value.imag)]
            return elementwise("complex", *parts)
        return from_node(parameter_node(value, dtype), scalar=True)
    if type(value) in (bool, int, float, complex):
        with np.errstate(all="ignore"):
            return from_node(context.current().graph.add(ops.Constant(np.array(value, dtype))), scalar=True)
    x = lift(value)
    if x.dtype == dtype:
        return x
    if has_several_dtypes(x) and dtypes.is_inexact(x.dtype):  # its promoted value may be rounded
        return by_case(lambda value: converted(value, dtype), x)
    if is_weak(x) and dtype.kind in "iu":
        check_holds(dtype, x)
    layout = layout_of(x)
    if 0 in layout.strides and x.size > 1:  # convert each distinct element once
        distinct = layout._replace(shape=tuple(n if stride else 1 for n, stride in zip(x.shape, layout.strides)))
        if distinct.shape != x.shape:
            result = converted(viewed(x, distinct), dtype)
            return viewed(result, layout_of(result).broadcast(x.shape), writeable=False)
    order = order_of(x)
    node = node_of(x, order)
    return from_node(context.current().graph.add(ops.Cast(dtypes.supported(dtype)), node), order, is_scalar(x))


def broadcast_shape(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    if all(shape == longest or not shape for shape in shapes):
        return longest
    try:
        return _broadcast_sizes(shapes) if Size in map(type, sum(shapes, ())) else np.broadcast_shapes(*shapes)
    except ValueError as error:
        if "mismatch" not in str(error):  # the result would be too large
            raise
        listed = " ".join(str(shape).replace(" ", "") for shape in shapes)
        raise ShapeError(
            f"operands could not be broadcast together with shapes {listed}. "
            "Counted from the end, their lengths must be equal or 1: reshape one, or add an axis with None."
        ) from None


def _broadcast_sizes(shapes: Sequence[Shape]) -> Shape:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if any(other != first for other in others):
            raise ValueError("shape mismatch")
        result.append(first)
    return tuple(reversed(result))


def elementwise(name: str, *operands: Tracer) -> Tracer:
    """A scalar function of operands that already have the dtypes that it takes."""
    layouts = list(map(layout_of, operands))
    shape = broadcast_shape(*[layout.shape for layout in layouts])
    layouts = [layout.broadcast(shape) if layout.shape else layout for layout in layouts]
    order = order_of_layouts([layout for layout in layouts if layout.shape]) if len(shape) > 1 else None
    if order:
        layouts = [layout.transpose(order) if layout.shape else layout for layout in layouts]
    nodes = list(map(node_at, operands, layouts))
    return from_node(context.current().graph.add(build.elementwise(name), *nodes), order, scalar=True)


def copied(x: Tracer, order: Sequence[int] | None = None) -> Tracer:
    """A copy whose axes lie in memory in `order`, by default C order."""
    node = node_of(x, order)
    return from_node(context.current().graph.add(ops.Copy(), node), order)
