"""Reading and writing by index. Basic indices make views; integer arrays gather and scatter."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.errors import ShapeError, TracedValueError, UnsupportedError
from fusee.ir.graph import Node
from fusee.ir.layout import MOST_AXES, Layout, Shape, inverse
from fusee.ir.scalar import REDUCTIONS
from fusee.methods import OWN_FUNCTIONS
from fusee.tracing import context, dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.scalars import Scalar, answer, replayed
from fusee.tracing.tracer import (
    Cell,
    Pick,
    Tracer,
    broadcast_shape,
    converted,
    copied,
    from_node,
    is_weak,
    lift,
    order_of,
)

_BAD_INDEX = "only integers, slices, `...`, None and integer or boolean arrays are valid indices"


class Located(NamedTuple):
    """What an index selects. Integer arrays pick along the leading axes of `view`."""

    view: Tracer
    indices: list[Node]
    position: int  # where the arrays' axes go in the result
    is_element: bool

    @property
    def axes(self) -> Shape:
        """The transpose from the order that a gather gives to NumPy's."""
        count, rest = len(self.indices[0].shape), self.view.ndim - len(self.indices)
        others = range(count, count + rest)
        return (*others[: self.position], *range(count), *others[self.position :])

    @property
    def shape(self) -> Shape:
        gathered = self.indices[0].shape + self.view.shape[len(self.indices) :]
        return tuple(gathered[axis] for axis in self.axes)


class TracedMask(Exception):
    """The index has a boolean array whose value isn't known, or positions that were selected by one."""


def check(condition: Tracer, message: str, error: type[Exception], value: Tracer | None = None) -> None:
    """Records an assertion. A failure reports `value`, which is not zero there, or else the position."""
    nodes = [condition._node()] + ([] if value is None else [converted(value, I64)._node()])
    graph = context.current().graph
    graph.add(ops.Assert(message, error, graph.line), *nodes)


def checked_index(index: Tracer, axis: int, extent: int) -> Tracer:
    index = converted(index, I64)
    if extent == 0 and index.size:
        raise IndexError(f"an index is out of bounds for axis {axis} with size 0")
    inside = (index >= -extent) & (index < extent)
    check(inside, f"index {{}} is out of bounds for axis {axis} with size {extent}", IndexError, index)
    return index


def _is_inside(index: int, extent: int) -> bool:
    return bool(-extent <= index < extent)


def _slice_form(start: Any, stop: Any, step: Any, extent: int) -> tuple[int, int]:
    chosen = range(*slice(start, stop, step).indices(extent))
    return len(chosen), chosen.step


def _slice_start(start: Any, step: Any, extent: int, shift: int) -> int:
    return slice(start, None, step).indices(extent)[0] - shift


def _entry(item: Any) -> Any:
    """None, Ellipsis, a slice, an integer, a traced integer array, or a boolean array (NumPy's if it is known)."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if hasattr(type(item), "_takes_over"):
        raise TracedMask
    if isinstance(item, (bool, np.bool_)):
        return np.array(bool(item))
    if isinstance(item, (int, np.integer)):
        return item if type(item) is Scalar else int(item)
    if isinstance(item, (float, str, np.generic)):
        raise IndexError(_BAD_INDEX)
    x = lift(np.zeros(0, I64) if isinstance(item, (list, tuple)) and not item else item)
    if x.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type. Convert with astype(int).")
    if x.dtype == BOOL and not x.size:
        return np.zeros(x.shape, BOOL)
    if x.dtype == BOOL or not x.ndim:
        known = x._known() if x.dtype == BOOL or not _has_parameters(x) else None
        if known is None and x.dtype == BOOL:
            raise TracedMask
        return x if known is None else known if x.dtype == BOOL else int(known)
    return x


def _has_parameters(x: Tracer) -> bool:
    """Whether asking for its value might specialise the program for no good reason."""
    return bool(x._cell.trace.prologue.parameters) and not isinstance(x._cell.node.op, ops.Constant)


def locate(x: Tracer, key: Any) -> Located:
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(e.ndim if type(e) is np.ndarray else 1 for e in entries if e is not None and e is not Ellipsis)
    ellipses = sum(entry is Ellipsis for entry in entries)
    if used > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    x = x._viewed(x._layout) if x._is_scalar else x
    source = iter(enumerate(zip(x.shape, x._layout.strides)))
    kept: list[tuple[int, int]] = []
    arrays: list[tuple[Tracer, int, int]] = []
    advanced: list[tuple[int, int]] = []  # each entry that counts as an array, and the axes kept before it
    offset, picks = x._layout.offset, list(x._picks)
    for number, entry in enumerate(entries):
        if entry is None or entry is Ellipsis:
            kept += [(1, 0)] if entry is None else [next(source)[1] for _ in range(x.ndim - used)]
            continue
        if type(entry) is not slice:
            advanced.append((number, len(kept)))
        if type(entry) is np.ndarray:
            arrays += _from_mask(entry, [next(source) for _ in range(entry.ndim)])
            continue
        axis, (extent, stride) = next(source)
        if type(entry) is slice:
            start, stop, step = (_bound(bound) for bound in (entry.start, entry.stop, entry.step))
            length, step = answer(_slice_form, start, stop, step, extent)
            kept.append((length, stride * step))
            reach = (length - 1) * abs(step)
            first = replayed(_slice_start, start, step, extent, reach * (step < 0)) if length else 0
            offset += reach * stride * (step < 0 and length > 0)
            entry, extent = first if extent - reach > 1 else 0, extent - reach
        elif type(entry) is Tracer:
            entry = checked_index(entry, axis, extent)
        elif not answer(_is_inside, entry, extent):
            raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {extent}")
        if type(entry) is int:
            offset += stride * (entry + extent if entry < 0 else entry)
        elif type(entry) is Tracer and entry.ndim:
            arrays.append((entry, extent, stride))
        else:
            picks.append(Pick(entry if type(entry) is Scalar else copied(entry), extent, stride))
    kept = [(extent, stride) for _, extent, stride in arrays] + kept + [sizes for _, sizes in source]
    if len(kept) > MOST_AXES:
        raise IndexError(
            f"number of dimensions must be within [0, {MOST_AXES}], indexing result would have {len(kept)}"
        )
    layout = Layout(tuple([extent for extent, _ in kept]), tuple([stride for _, stride in kept]), offset)
    view = Tracer(x._cell, layout, tuple(picks), x._writeable)
    if not arrays:
        return Located(view, [], 0, not kept and not ellipses)
    try:
        shape = broadcast_shape(*(index.shape for index, _, _ in arrays))
    except ShapeError:
        shapes = " ".join(str(index.shape) for index, _, _ in arrays)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    nodes = [index._node(index._layout.broadcast(shape)) for index, _, _ in arrays]
    return Located(view, nodes, advanced[0][1] if adjacent else 0, False)


def _bound(bound: Any) -> Any:
    if type(bound) is Tracer and bound._known() is None:
        raise TracedValueError(
            "a slice's bound depends on the data, so its length isn't known. "
            "Index with `start + np.arange(length)`, or mask with np.where."
        )
    return bound if bound is None or type(bound) is Scalar else operator.index(bound)


def _from_mask(mask: Any, axes: Sequence[tuple[int, tuple[int, int]]]) -> list[tuple[Tracer, int, int]]:
    check_mask_shape(mask.shape, [(axis, extent) for axis, (extent, _) in axes])
    if not axes:
        return [(lift(np.zeros(int(mask), I64)), 1, 0)]
    return [(lift(index), *sizes) for index, (_, sizes) in zip(np.nonzero(mask), axes)]


def check_mask_shape(shape: Shape, axes: Sequence[tuple[int, int]]) -> None:
    for length, (axis, extent) in zip(shape, axes):
        if length not in (extent, 0):  # NumPy lets an empty mask select nothing from any axis
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; "
                f"size of axis is {extent} but size of corresponding boolean axis is {length}"
            )


@implements(operator.getitem)
def getitem(x: Tracer, key: Any) -> Any:
    try:
        found = locate(x, key)
    except TracedMask:
        return dispatch.IMPLEMENTATIONS["select by mask"](x, key)
    view = found.view
    if found.is_element:  # a scalar doesn't see later writes
        node = view._node()
        return from_node(context.current().graph.add(ops.Copy(), node), scalar=True)
    if not found.indices:
        return view
    trace = context.current()
    window, picked = view._window(view._layout)
    picked = [build.broadcast(trace.graph, index, found.indices[0].shape) for index in picked]
    base = trace.adopt(view._cell.node, view._cell.trace)
    gathered = trace.graph.add(ops.Gather(window), base, *picked, *found.indices)
    return from_node(build.transpose(trace.graph, gathered, found.axes))


def fitted(value: Any, target: Tracer, shape: Shape) -> Tracer:
    """`value` with the target's dtype and broadcast to `shape`, as assignment does it."""
    is_untraced_list = isinstance(value, (list, tuple))
    x = dispatch.IMPLEMENTATIONS[np.array](value, target.dtype) if is_untraced_list else converted(value, target.dtype)
    layout, extra = x._layout, max(x.ndim - len(shape), 0)
    if any(n != 1 for n in x.shape[:extra]) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])):
        raise ShapeError(
            f"could not broadcast input array from shape {x.shape} into shape {shape}. "
            "Reshape the value, or index the target to match."
        )
    return x._viewed(Layout(layout.shape[extra:], layout.strides[extra:], layout.offset).broadcast(shape))


def assign(target: Tracer, value: Any) -> None:
    if type(value) is Tracer and value._cell is target._cell and value._layout == target._layout:
        same_picks = len(value._picks) == len(target._picks) and all(map(_is_same_pick, value._picks, target._picks))
        if same_picks and target._writeable:
            return  # `x[1:] += 1` ends by assigning the view to itself
    source, order = fitted(value, target, target.shape), order_of([target._layout]) or range(target.ndim)
    target._write(source._node(source._layout.transpose(order)), target._layout.transpose(order))


def _is_same_pick(a: Pick, b: Pick) -> bool:
    return a[1:] == b[1:] and type(a.place) is type(b.place) is Scalar and a.place._number == b.place._number


def scatter(found: Located, value: Any, combine: str | None = None) -> None:
    source = fitted(value, found.view, found.shape)
    found.view._write(
        source._node(source._layout.transpose(inverse(found.axes))), found.view._layout, found.indices, combine
    )


@implements(operator.setitem)
def setitem(x: Tracer, key: Any, value: Any) -> None:
    if x._is_scalar:
        raise TypeError(f"'numpy.{x.dtype.name}' object does not support item assignment")
    try:
        found = locate(x, key)
    except TracedMask:
        return dispatch.IMPLEMENTATIONS["assign by mask"](x, key, value)
    return scatter(found, value) if found.indices else assign(found.view, value)


def ufunc_at(ufunc: np.ufunc, target: Any, key: Any, *values: Any) -> None:
    x, name = dispatch.writable(target), ufunc.__name__
    if name == "subtract":
        value = values[0] if hasattr(values[0], "_takes_over") else lift(values[0])
        name, values = "add", (np.negative(value.astype(np.result_type(x.dtype, value.dtype), copy=False)),)
    elif x.dtype == BOOL:
        name = {
            "logical_or": "maximum",
            "bitwise_or": "maximum",
            "logical_and": "minimum",
            "bitwise_and": "minimum",
        }.get(name, name)
    try:
        found = locate(x, key)
    except TracedMask:
        found = None
    if not found and any(hasattr(type(entry), "_takes_over") for entry in (key if type(key) is tuple else [key])):
        if name not in REDUCTIONS:
            raise dispatch.unsupported(f"np.{name}.at with an index array")
        _check_combines_alike(name, x.dtype, getattr(values[0], "whole", values[0]))
        dispatch.IMPLEMENTATIONS["scatter by mask"](x, key, values[0], name)
    elif not (found and found.indices):  # no element can be chosen twice
        x[key] = ufunc(x[key], *values) if ufunc is not np.subtract else x[key] + values[0]
    elif name in REDUCTIONS:
        _check_combines_alike(name, x.dtype, values[0])
        scatter(found, values[0], name)
    else:
        raise dispatch.unsupported(f"np.{name}.at with an index array")


def _check_combines_alike(name: str, dtype: DType, value: Any) -> None:
    """NumPy converts after each step, and a scatter converts the values first."""
    given = lift(value).dtype
    common = np.result_type(dtype, given.type(0).item() if is_weak(value) else given)
    wraps = dtype.kind in "iu" and given.kind in "iu" and name in ("add", "multiply")
    if common != dtype and not wraps and not (dtypes.kind(dtype) == dtypes.kind(common) in "fc"):
        raise UnsupportedError(
            f"np.{name}.at of {given} values into a {dtype} array is not supported. "
            "Give the array and the values one dtype with astype."
        )


@implements(OWN_FUNCTIONS["updated"])
def updated(x: Tracer, key: Any, value: Any, combine: str | None) -> Tracer:
    # A second cell with the same node, so that the planner may update in place if `x` isn't used again.
    trace, layout = context.current(), x._layout
    if x._picks or layout.size != x._cell.node.size or layout.may_repeat:
        result = copied(x)
    else:
        result = Tracer(Cell(trace, trace.adopt(x._cell.node, x._cell.trace)), layout)
    if combine:
        ufunc_at(getattr(np, combine), result, key, value)
    else:
        result[key] = value
    return result


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    x, index = lift(a) if axis is not None else lift(a).ravel(), lift(indices)
    axis = normalize_axis_index(operator.index(axis or 0), x.ndim)
    if index.dtype.kind not in "biu" and index.size:
        raise TypeError(f"Cannot cast array data from {index.dtype!r} to dtype('int64') according to the rule 'safe'")
    index, extent = converted(index, I64), x.shape[axis]
    index = {"raise": lambda: index, "wrap": lambda: index % extent, "clip": lambda: np.clip(index, 0, extent - 1)}[
        mode
    ]()
    taken = x[(slice(None),) * axis + (index,)]
    return dispatch.into(out, taken if index.ndim or not taken.ndim else copied(taken))


def along_axis(x: Tracer, indices: Tracer, axis: int) -> tuple[Any, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    arange = dispatch.IMPLEMENTATIONS[np.arange]
    grids = [arange(n).reshape([-1 if d == a else 1 for d in range(x.ndim)]) for a, n in enumerate(x.shape)]
    return (*grids[:axis], indices, *grids[axis + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = lift(arr) if axis is not None else lift(arr).ravel()
    return x[along_axis(x, lift(indices), normalize_axis_index(operator.index(axis or 0), x.ndim))]
