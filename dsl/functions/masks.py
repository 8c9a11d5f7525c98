"""Indexing by a boolean mask whose value isn't known, and the functions that find where one is true."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.functions import ragged_indexing
from fusee.functions.assigning import assign, fitted
from fusee.functions.checks import check
from fusee.functions.locating import check_mask_shape
from fusee.functions.ragged import (
    Ragged,
    as_array,
    capacities,
    clamped,
    dimensions_of,
    is_same,
    length_node,
    live_mask,
    padded_of,
    steps_of,
    takes,
    with_dimensions,
)
from fusee.functions.ragged_indexing import Place
from fusee.functions.selections import Selection, with_selection
from fusee.functions.slices import Run, prefix
from fusee.ir import build, ops
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import ShapeError
from fusee.ir.ops.extents import by_counting
from fusee.tracing import context, dispatch
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.tracer import Tracer, from_node, known_value, layout_of, node_of


def _flat_positions(mask: Any) -> Any:
    """Counted through its capacities."""
    dimensions, count = dimensions_of(mask), np.sum(mask)
    padded = padded_of(mask)
    if (live := live_mask(dimensions[1:] and dimensions)) is not None:
        padded = padded & live
    flat, graph = node_of(padded.ravel()), context.current().graph
    first = dimensions[0] if mask.ndim == 1 else flat.size
    length = length_node(first if isinstance(first, Run) else prefix(first, first))
    if not flat.size:
        return lift(np.zeros(0, np.intp))
    if modes.current.get().exports:  # which can't call NumPy
        found = by_counting(graph, build.apply(graph, "bitwise_and", flat, graph.add(ops.Live(flat.size), length)))
    else:
        found = graph.add(ops.Positions(), flat, length)
    return with_dimensions(from_node(found), [clamped(count, flat.size)])


@takes(np.nonzero, tracers_too=True)
def nonzero(a: Any) -> Any:
    x = as_array(a)
    if type(x) is Tracer and (not x.ndim or known_value(x) is not None):
        return dispatch.on_constants(np.nonzero, "np.nonzero", [x], {})
    flat, extents = _flat_positions(x if x.dtype == BOOL else x != 0), capacities(dimensions_of(x))
    if x.ndim == 1 or not math.prod(extents):
        return (flat,) * x.ndim
    steps = [flat // math.prod(extents[axis + 1 :]) if axis + 1 < x.ndim else flat for axis in range(x.ndim)]
    return steps[0], *(step % extent for step, extent in zip(steps[1:], extents[1:]))


@takes(np.flatnonzero, tracers_too=True)
def flatnonzero(a: Any) -> Any:
    return nonzero(np.ravel(as_array(a)))[0]


@takes(np.argwhere, tracers_too=True)
def argwhere(a: Any) -> Any:
    x = as_array(a)
    return np.stack([as_array(each) for each in nonzero(x)], 1) if x.ndim else argwhere(x[None])[:, :0]


@takes(np.compress, tracers_too=True)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise ShapeError("condition must be a 1-d array")
    return np.take(as_array(a), as_array(flatnonzero(condition)), axis)


@takes(np.extract, tracers_too=True)
def extract(condition: Any, arr: Any) -> Any:
    return compress(np.ravel(as_array(condition)), arr)


@takes(np.trim_zeros, tracers_too=True)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    x, ends = as_array(filt), trim.lower()
    if ends not in ("fb", "bf", "f", "b"):
        raise ValueError(f"unexpected character(s) in `trim`: {ends!r}")
    key = [slice(None)] * x.ndim
    for along in range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim):
        is_used = np.any(x != 0, tuple(other for other in range(x.ndim) if other != along))
        extent, steps = x.shape[along], steps_of(dimensions_of(x)[along])
        stop = np.max(np.where(is_used, steps + 1, 0), initial=0)
        start = np.minimum(np.min(np.where(is_used, steps, extent), initial=2**62), stop)
        key[along] = slice(start if "f" in ends else 0, stop if "b" in ends else np.where(stop > 0, extent, 0)[()])
    return x[tuple(key)]


# Indexing


def _entries(key: Any) -> list[Any]:
    entries = key if isinstance(key, tuple) else (key,)
    return [lift(entry) if type(entry) is list and entry else entry for entry in entries]


def _is_mask(entry: Any) -> bool:
    return type(entry) is bool or getattr(entry, "dtype", None) == BOOL


def _keeps_axis(entry: Any) -> bool:
    return entry is None or type(entry) is slice


def _has_ellipsis(entries: Sequence[Any]) -> bool:
    return any(entry is Ellipsis for entry in entries)


def place_of(x: Any, key: Any) -> Place:
    """With each mask replaced by its positions, which need no check."""
    entries, own = _entries(key), dimensions_of(x)
    widths = [
        0 if entry is None or entry is Ellipsis else np.ndim(entry) if _is_mask(entry) else 1 for entry in entries
    ]
    if sum(widths) > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {sum(widths)} were indexed")
    new, axis, found = list[Any](), 0, list[Any]()
    for entry, width in zip(entries, widths):
        if not _is_mask(entry):
            new.append(entry)
        elif width:
            _check_fits(dimensions_of(entry), own[axis : axis + width], axis)
            found += (positions := list(map(as_array, nonzero(entry))))
            new += positions
        else:  # it picks along a new axis
            x, own = x[(*[slice(None)] * axis, None, ...)], [*own[:axis], 1, *own[axis:]]
            new.append(flatnonzero(lift(entry)))
            axis += 1
        axis += x.ndim - sum(widths) if entry is Ellipsis else width
    is_all_found = all(
        np.ndim(entry) == 0 or any(entry is each for each in found) for entry in new if not _keeps_axis(entry)
    )
    return ragged_indexing.place_of(x, tuple(new), is_trusted=is_all_found and sum(map(_is_mask, entries)) == 1)


def _check_fits(mask: Sequence[Any], axes: Sequence[Any], first: int) -> None:
    for number, pair in enumerate(zip(mask, axes), first):
        if not any(isinstance(each, Run) for each in pair):
            check_mask_shape(pair[:1], [(number, pair[1])])
        elif not is_same(*pair):
            own, wanted = (lift(each.length if isinstance(each, Run) else each) for each in pair)
            check(
                (own == wanted) | (own == 0),
                f"boolean index did not match indexed array along axis {number}",
                IndexError,
            )


def _selection(x: Any, key: Any) -> Selection | None:
    """A view of `x` with the key's other entries applied, and the mask, if that is the only array in it."""
    entries = _entries(key)
    places = [number for number, entry in enumerate(entries) if _is_mask(entry) or getattr(entry, "ndim", 0) > 0]
    if len(places) != 1 or Ragged in (type(x), type(entries[places[0]])):
        return None
    before, mask, after = entries[: places[0]], lift(entries[places[0]]), entries[places[0] + 1 :]
    rest = () if _has_ellipsis(entries) else (...,)
    view = x[(*before, *[slice(None)] * mask.ndim, *after, *rest)]
    axis = sum(map(_keeps_axis, before))
    if _has_ellipsis(before):
        axis = view.ndim - sum(map(_keeps_axis, after)) - mask.ndim
    if type(view) is Ragged or not mask.ndim or mask.shape != view.shape[axis : axis + mask.ndim]:
        return None
    advanced = [number for number, entry in enumerate(entries) if not (_keeps_axis(entry) or entry is Ellipsis)]
    if advanced[-1] - advanced[0] >= len(advanced):  # apart from an integer, the selected axis goes first
        view, axis = np.moveaxis(view, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return Selection(view, copied(converted(mask, BOOL)), axis)


def _merged(found: Selection) -> tuple[Tracer, Any] | None:
    """The view and a key for it, with the mask's axes as one. Positions along that need no division."""
    shape, axis, count = found.whole.shape, found.axis, found.mask.ndim
    merged = (*shape[:axis], found.mask.size, *shape[axis + count :])
    if layout_of(found.whole).reshape(merged) is None:
        return None
    return found.whole.reshape(merged), (*[slice(None)] * axis, found.mask.ravel())


def place_and_selection(x: Any, key: Any) -> tuple[Place, Selection | None]:
    found = _selection(x, key)
    return place_of(*((found and _merged(found)) or (x, key))), found


def select(x: Any, key: Any) -> Any:
    place, found = place_and_selection(x, key)
    return with_selection(ragged_indexing.read(place), found and found._replace(whole=np.copy(found.whole)))


def fills_much(place: Place, key: Any, value: Any) -> bool:
    """Whether one number goes to so much of a known mask that `where` moves fewer bytes than a scatter."""
    if place.is_ragged or not place.found.indices or isinstance(value, (list, tuple)) or np.ndim(value):
        return False
    arrays = [entry for entry in _entries(key) if getattr(entry, "ndim", 0)]
    if len(arrays) != 1 or not _is_mask(arrays[0]):
        return False
    mask = known_value(lift(arrays[0]))
    return mask is not None and 4 * np.count_nonzero(mask) >= mask.size


def assign_where(x: Any, key: Any, value: Any) -> None:
    place, found = place_and_selection(x, key)
    if found and found.is_cheap and (lined := found.lined_up(value)) is not None:
        target = found.whole
        assign(target, np.where(found.spread, fitted(lined, target, target.shape), target))
    else:
        ragged_indexing.assign(place, value)
