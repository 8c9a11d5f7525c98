"""`unique`, the set functions, and the others whose results have a length that counts or positions decide."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib._arraysetops_impl import UniqueAllResult, UniqueCountsResult, UniqueInverseResult
from numpy.lib.array_utils import normalize_axis_index

from fusee.functions import creation, histograms, joining  # noqa: F401, as it takes over from some of its functions
from fusee.functions.checks import check
from fusee.functions.masks import flatnonzero
from fusee.functions.ragged import (
    Ragged,
    as_array,
    dimension_for,
    dimensions_of,
    lined_up,
    live_mask,
    padded_of,
    steps_of,
    takes,
    with_dimensions,
)
from fusee.functions.ragged_shapes import concatenate, is_unknown, unless_known
from fusee.functions.searching import entry_of
from fusee.ir.dtypes import BOOL, F64, I64
from fusee.ir.errors import ShapeError
from fusee.tracing import dispatch
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, known_value


def _filled(dimensions: Any, value: Any, dtype: Any) -> Any:
    shape = [getattr(each, "capacity", each) for each in dimensions]
    return with_dimensions(creation.full(shape, value, dtype), dimensions)


def _is_first(rows: Any, equal_nan: bool) -> Any:
    """Of each run of equal items."""
    padded = padded_of(rows)
    later, earlier = padded[1:], padded[:-1]
    differs = later != earlier
    if equal_nan and rows.ndim == 1 and rows.dtype.kind in "fc":
        differs &= ~(np.isnan(later) & np.isnan(earlier))
    flags = np.concatenate([creation.full(1, True), np.any(differs, tuple(range(1, rows.ndim)))])
    return with_dimensions(flags[: padded.shape[0]], dimensions_of(rows)[:1])


def _next_starts(starts: Any, end: Any) -> Any:
    steps = steps_of(dimensions_of(starts)[0])
    following = with_dimensions(entry_of(padded_of(starts), padded_of(steps) + 1), dimensions_of(starts))
    return np.where(steps + 1 < starts.shape[0], following, end)


@takes(np.unique, tracers_too=True)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x, wanted = as_array(ar), (return_index, return_inverse, return_counts)
    if type(x) is Tracer and (known := known_value(x) if x.size else np.empty(x.shape, x.dtype)) is not None:
        return dispatch.on_constants(np.unique, "np.unique", (known, *wanted, axis), {"equal_nan": equal_nan})
    items = np.ravel(x) if axis is None else np.moveaxis(x, axis, 0)
    if items.ndim > 1:
        order = np.lexsort(lift(items).reshape(items.shape[0], -1).T[::-1])
    else:
        order = np.argsort(items, stable=return_index or None) if return_index or return_inverse else None
    ordered = np.sort(items) if order is None else items[order]
    is_first = _is_first(ordered, equal_nan)
    values, starts = ordered[is_first], flatnonzero(is_first)
    results = [values if axis is None else np.moveaxis(values, 0, axis)]
    if return_index:
        results.append(order[is_first])
    if return_inverse:
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_first) - 1
        results.append(inverse.reshape(x.shape) if axis is None and x.ndim != 1 else inverse)
    if return_counts:
        results.append(_next_starts(starts, items.shape[0]) - starts)
    return tuple(results) if any(wanted) else results[0]


takes(np.unique_values, tracers_too=True)(lambda x: unique(x, equal_nan=False))
takes(np.unique_all, tracers_too=True)(lambda x: UniqueAllResult(*unique(x, True, True, True, equal_nan=False)))
takes(np.unique_counts, tracers_too=True)(lambda x: UniqueCountsResult(*unique(x, False, False, True, equal_nan=False)))
takes(np.unique_inverse, tracers_too=True)(lambda x: UniqueInverseResult(*unique(x, False, True, equal_nan=False)))


def _distinct(x: Any, is_so_already: bool) -> Any:
    return np.ravel(as_array(x)) if is_so_already else as_array(unique(x))


@takes(np.union1d, tracers_too=True)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(np.concatenate([as_array(ar1), as_array(ar2)], None))


@takes(np.setdiff1d, tracers_too=True)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    own = _distinct(ar1, assume_unique)
    return own[np.isin(own, as_array(ar2), invert=True)]


def _pooled(ar1: Any, ar2: Any, assume_unique: bool) -> tuple[Any, Any]:
    """Both in order, and whether each equals the one before it."""
    both = np.sort(np.concatenate([_distinct(ar1, assume_unique), _distinct(ar2, assume_unique)]))
    return both, ~_is_first(both, equal_nan=False)


@takes(np.intersect1d, tracers_too=True)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    both, is_repeat = _pooled(ar1, ar2, assume_unique)
    common = both[is_repeat]
    if not return_indices:
        return common
    pairs = [unique(x, return_index=True) for x in (ar1, ar2)]
    return common, *(as_array(firsts)[np.isin(as_array(values), common)] for values, firsts in pairs)


@takes(np.setxor1d, tracers_too=True)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    both, is_repeat = _pooled(ar1, ar2, assume_unique)
    return both[~(is_repeat | _next_starts(is_repeat, False))]


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """Of whatever length the values need."""
    values = histograms.counted_values(as_array(x), weights, minlength)
    slots = dimension_for(np.maximum(np.max(values, initial=-1) + 1, minlength))
    return _tallied(values, weights, slots)


def _tallied(values: Any, weights: Any, slots: Any) -> Any:
    check(np.all(values >= 0), "np.bincount can't count a negative value", ValueError)
    totals = _filled([slots], 0, I64 if weights is None else F64)
    dimensions = dimensions_of(values)
    amounts: Any = 1 if weights is None else with_dimensions(lined_up(as_array(weights), dimensions, False), dimensions)
    np.add.at(totals, values, amounts if weights is None else amounts.astype(F64, casting="safe"))
    return totals


@takes(np.bincount, tracers_too=True)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """A fixed `minlength` is taken for the length, which then stays fixed."""
    if is_unknown(minlength) or (not minlength and is_unknown(x)):
        return bincount(x, weights, minlength)
    if Ragged not in (type(x), type(weights)):
        return histograms.bincount(x, weights, minlength)
    values = histograms.counted_values(as_array(x), weights, minlength)
    check(
        np.all(values < minlength), "np.bincount met a value past minlength, which is its length under jit", ValueError
    )
    return _tallied(values, weights, dimension_for(minlength))


def _with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    return (np.ravel(as_array(a)), 0) if axis is None else (as_array(a), normalize_axis_index(axis, np.ndim(a)))


def _owners(counts: Any) -> Any:
    """For runs of those lengths, laid end to end, the run that each element is in."""
    ends, total = np.cumsum(counts), dimension_for(np.maximum(np.sum(counts), 0))
    passed = _filled([total], 0, I64)
    last = np.maximum(passed.shape[0] - 1, 0)
    whole, dimensions = getattr(passed, "whole", passed), dimensions_of(ends)
    live = live_mask(dimensions)
    places = np.where((padded_of(ends) <= last) & (True if live is None else live), padded_of(ends), whole.shape[0])
    histograms.add_into(whole, places, 1)
    return np.cumsum(passed)


@unless_known(np.repeat, "", "repeats")
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (x, axis), counts = _with_axis(a, axis), as_array(repeats)
    if counts.dtype.kind not in "biu" or counts.ndim > 1:
        raise (ShapeError if counts.ndim > 1 else TypeError)("repeats must be an integer, or a vector of them")
    check(np.all(counts >= 0), "repeats may not contain negative values.", ValueError)
    along = dimensions_of(x)[axis]
    if not counts.ndim:
        steps = steps_of(dimension_for(lift(x.shape[axis] * np.maximum(counts.astype(I64), 0))))
        return np.take(x, steps // np.maximum(counts.astype(I64), 1), axis)
    each = _filled([along], 0, I64)
    each[...] = np.maximum(counts, 0)
    return np.take(x, _owners(each), axis)


@unless_known(np.delete, "", "obj")
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(arr, axis)
    is_kept = _filled([dimensions_of(x)[axis]], True, BOOL)
    is_kept[obj] = False
    if not np.ndim(obj) and not isinstance(obj, slice) and type(x) is Tracer:  # one fewer, whichever it is
        steps = creation.iota(x.shape[axis] - 1)
        return np.take(x, steps + (steps >= obj % x.shape[axis]), axis)
    return x[(*[slice(None)] * axis, is_kept)]


@unless_known(np.insert, "", "obj")
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(arr, axis)
    if np.ndim(obj) or isinstance(obj, slice) or x.ndim > 1:
        raise dispatch.unsupported("np.insert at several traced positions")
    check(lift((obj >= -x.shape[0]) & (obj <= x.shape[0])), "an index to insert at is out of bounds", IndexError)
    joined = concatenate([x[:obj], np.ravel(as_array(values)).astype(x.dtype), x[obj:]])
    return joined if Ragged in (type(x), type(values)) else joined.whole[: x.shape[0] + np.size(values)]


@takes(np.array_split, np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    cuts = [0, *indices_or_sections, None] if np.ndim(indices_or_sections) else [lift(ary)]
    return [ary[(*[slice(None)] * normalize_axis_index(axis, ary.ndim), slice(*pair))] for pair in zip(cuts, cuts[1:])]
