"""Writes a value into a view, or into the elements that integer arrays pick."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.locating import Located
from fusee.ir.dtypes import DType
from fusee.ir.errors import ShapeError
from fusee.ir.layout import Layout, Shape, inverse
from fusee.tracing import context, dispatch
from fusee.tracing.cells import Pick
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import Scalar, is_same_number
from fusee.tracing.tracer import (
    Tracer,
    cell_of,
    check_holds,
    is_scalar,
    is_weak,
    is_writeable,
    layout_of,
    node_of,
    order_of,
    picks_of,
    viewed,
    write,
)


def fitted(value: Any, target: Tracer, shape: Shape) -> Tracer:
    """`value` with the target's dtype and broadcast to `shape`, as assignment does it."""
    is_untraced_list = isinstance(value, (list, tuple))
    x = dispatch.IMPLEMENTATIONS[np.array](value, target.dtype) if is_untraced_list else converted(value, target.dtype)
    layout, extra = layout_of(x), max(x.ndim - len(shape), 0)
    if any(n != 1 for n in x.shape[:extra]) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])):
        raise ShapeError(
            f"could not broadcast input array from shape {x.shape} into shape {shape}. "
            "Reshape the value, or index the target to match."
        )
    return viewed(x, Layout(layout.shape[extra:], layout.strides[extra:], layout.offset).broadcast(shape))


def check_stored(value: Any, dtype: DType) -> None:
    """NumPy stores one of its own scalars in a signed array by way of a Python int."""
    if dtype.kind != "i" or is_weak(value):
        return
    if type(value) is Scalar or (type(value) is Tracer and is_scalar(value)):
        check_holds(dtype, lift(value))
    elif isinstance(value, np.generic):
        np.zeros(1, dtype)[0] = value


def assign(target: Tracer, value: Any) -> None:
    if type(value) is Tracer and is_writeable(target) and is_same_view(value, target):
        return  # `x[1:] += 1` ends by assigning the view to itself
    source, order = fitted(value, target, target.shape), order_of(target)
    node = node_of(source, order)
    write(viewed(target, layout_of(target).transpose(order)) if order else target, node)


def is_same_view(a: Tracer, b: Tracer) -> bool:
    if cell_of(a) is not cell_of(b) or layout_of(a) != layout_of(b):
        return False
    return len(picks_of(a)) == len(picks_of(b)) and all(map(_is_same_pick, picks_of(a), picks_of(b)))


def _is_same_pick(a: Pick, b: Pick) -> bool:
    if (a.extent, a.stride) != (b.extent, b.stride):
        return False
    if isinstance(a.place, Scalar) or isinstance(b.place, Scalar):
        return isinstance(a.place, Scalar) and isinstance(b.place, Scalar) and is_same_number(a.place, b.place)
    integers = context.current().integers
    return context.current().is_in_loop and integers.form(a.node()) == integers.form(b.node())


def scatter(found: Located, value: Any, combine: str | None = None) -> None:
    source = fitted(value, found.view, found.shape)
    write(found.view, node_of(source, inverse(found.axes)), found.indices, combine)
