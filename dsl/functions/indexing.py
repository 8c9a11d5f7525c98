"""Reading and writing by index."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusee.functions import masks, ragged_indexing
from fusee.functions.assigning import assign, check_stored, scatter
from fusee.functions.locating import TracedMask
from fusee.functions.ragged import Ragged, as_array, takes
from fusee.functions.ragged_indexing import Place
from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.scalar import REDUCTIONS
from fusee.tracing import context, dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.methods import OWN_FUNCTIONS
from fusee.tracing.operands import copied, lift
from fusee.tracing.tracer import Tracer, forked, from_node, gather, is_scalar, is_weak, node_of, refuse_scalar_target

_ON_TRUTHS = {"logical_or": "maximum", "bitwise_or": "maximum", "logical_and": "minimum", "bitwise_and": "minimum"}


@implements(operator.getitem)
def getitem(x: Any, key: Any) -> Any:
    if (place := _place(x, key := _without_traced_lists(key))) is None:
        return masks.select(x, key)
    found = place.found
    if place.is_ragged:
        return ragged_indexing.read(place)
    if found.is_element:  # a scalar doesn't see later writes
        node = node_of(found.view)
        return from_node(context.current().graph.add(ops.Copy(), node), scalar=True)
    if not found.indices:  # a 0-d array is an index array, and makes a copy
        entries = key if isinstance(key, tuple) else (key,)
        has_array = any(type(each) is np.ndarray or (type(each) is Tracer and not is_scalar(each)) for each in entries)
        return np.copy(found.view) if has_array else found.view
    gathered = gather(found.view, found.indices)
    return from_node(build.transpose(context.current().graph, gathered, found.axes))


@implements(operator.setitem)
def setitem(x: Any, key: Any, value: Any) -> None:
    refuse_scalar_target(x.whole if type(x) is Ragged else x)
    place = _place(x, key := _without_traced_lists(key))
    if place is None or masks.fills_much(place, key, value):
        masks.assign_where(x, key, value)
    else:
        _write(place, value, None)


def _without_traced_lists(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_without_traced_lists, key))
    return key.as_index() if hasattr(type(key), "as_index") else key


def _place(x: Any, key: Any) -> Place | None:
    """None if the index has a mask whose value isn't known."""
    try:
        return ragged_indexing.place_of(x, key)
    except TracedMask:
        return None


def _write(place: Place, value: Any, combine: str | None) -> None:
    if place.is_ragged or type(value) is Ragged:
        ragged_indexing.assign(place, value, combine)
    elif place.found.indices:
        scatter(place.found, value, combine)
    else:
        check_stored(value, place.found.view.dtype)
        assign(place.found.view, value)


def ufunc_at(ufunc: np.ufunc, target: Any, key: Any, *values: Any) -> None:
    x = dispatch.writable(target)
    if ufunc is np.subtract:
        value = as_array(values[0])
        ufunc, values = np.add, (np.negative(value.astype(np.result_type(x.dtype, value.dtype), copy=False)),)
    place = _place(x, key) or masks.place_of(x, key)
    wholes = [value.whole if type(value) is Ragged else value for value in values]
    if place.found.indices and not place.is_unique:
        combine = _combine(ufunc, x.dtype, *wholes)
        _write(place, values[0], combine)
    else:  # no element can be chosen twice
        x[key] = ufunc(x[key], *values)


def _combine(ufunc: np.ufunc, dtype: DType, *values: Any) -> str:
    """How a scatter does the ufunc."""
    name = _ON_TRUTHS.get(ufunc.__name__, ufunc.__name__) if dtype == BOOL else ufunc.__name__
    if name not in REDUCTIONS:
        raise dispatch.unsupported(f"np.{name}.at with an index array")
    _check_combines_alike(name, dtype, *values)
    return name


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
    fork = forked(x)
    result = copied(x) if fork is None else fork
    if combine:
        ufunc_at(getattr(np, combine), result, key, value)
    else:
        result[key] = value
    return result


@takes(np.take, tracers_too=True)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    x, index = as_array(a) if axis is not None else as_array(a).ravel(), as_array(indices)
    axis = normalize_axis_index(operator.index(axis or 0), x.ndim)
    if index.dtype.kind not in "biu" and (type(index) is Ragged or index.size):
        raise TypeError(f"Cannot cast array data from {index.dtype!r} to dtype('int64') according to the rule 'safe'")
    index, extent = index.astype(I64, copy=False), x.shape[axis]
    if mode != "raise":
        index = {"wrap": lambda: index % extent, "clip": lambda: np.clip(index, 0, extent - 1)}[mode]()
    taken = x[(slice(None),) * axis + (index,)]
    return dispatch.into(out, taken if index.ndim or not taken.ndim else np.copy(taken, "C"))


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
