"""NumPy's functions on arrays with an axis of run-time length. Each works on the padded array, under a mask."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusee import modes
from fusee.functions import float_errors, selections
from fusee.functions.checks import check
from fusee.functions.ragged import (
    FUNCTIONS,
    Dimension,
    Ragged,
    as_array,
    broadcast_dimensions,
    capacities,
    dimensions_of,
    is_same,
    lined_up,
    live_mask,
    padded_of,
    steps_of,
    takes,
    with_dimensions,
    without_hazards,
)
from fusee.functions.reductions import axes_of
from fusee.functions.searching import entry_of
from fusee.functions.selections import selection_of, with_selection
from fusee.functions.slices import Run, prefix
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F32, F64
from fusee.ir.errors import ShapeError
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.proofs import proves_at_most
from fusee.tracing.tracer import Tracer, weak


def over_elements(function: Callable[..., Any], operands: Sequence[Any], is_checked: bool = False) -> Any:
    dimensions = broadcast_dimensions(*operands)
    lined = [lined_up(x, dimensions) for x in operands]
    is_checked = is_checked or bool(float_errors.watched(float_errors.current_settings()))
    safe = [without_hazards(y, dimensions, is_checked) if type(x) is Ragged else y for x, y in zip(operands, lined)]
    result = function(*safe)
    if isinstance(result, tuple):
        return tuple(with_dimensions(each, dimensions) for each in result)
    return with_selection(with_dimensions(result, dimensions), selections.mapped(function, operands))


def _into(out: Any, result: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    (out,) = out if isinstance(out, tuple) else (out,)
    if out is None:
        return result
    if not np.can_cast(result.dtype, dispatch.writable(out).dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc output from {result.dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    selected = selection_of(result) if where is True and selection_of(out) and out.dtype == result.dtype else None
    out[...] = result if where is True else np.where(where, result, out)
    return with_selection(out, selected)


@takes(np.ufunc)
def _ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    if method == "at":
        return dispatch.call_ufunc(ufunc, method, inputs, {})
    if method == "reduce":
        return _into(out, _reduce(ufunc, inputs[0], options.pop("axis", 0), **options), "unsafe")
    if method == "accumulate":
        return _into(out, _running(ufunc.accumulate, inputs[0], options.pop("axis", 0), **options), "unsafe")
    if method == "reduceat":
        return dispatch.call_ufunc(ufunc, method, inputs, {"out": out, **options})
    if method == "outer":
        a, b = map(as_array, inputs)
        return _into(out, ufunc(a[(..., *[None] * b.ndim)], b, **options))
    if ufunc in FUNCTIONS and not options:
        return _into(out, FUNCTIONS[ufunc](*inputs))
    if method != "__call__" or ufunc.signature or (out and ufunc.nout > 1):
        raise dispatch.unsupported(f"this use of np.{ufunc.__name__} on an array of run-time length")
    where = options.pop("where", True)
    result = over_elements(functools.partial(ufunc, **options), inputs, is_checked=ufunc is np.power)
    return _into(out, result, options.get("casting", "same_kind"), where)


def _of_first(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, *args: Any, **options: Any) -> Any:
        x = np.stack(x) if isinstance(x, (list, tuple)) else x
        if {"out", "shape", "ndmin"} & set(options) or any(map(np.ndim, args[:1] if function is np.full_like else ())):
            raise dispatch.unsupported(f"this use of np.{function.__name__} on an array of run-time length")
        return over_elements(lambda padded: dispatch.call_function(function, (padded, *args), options), [x])

    return apply


for _function in (np.astype, np.copy, np.array, np.zeros_like, np.ones_like, np.empty_like, np.full_like):
    FUNCTIONS[_function] = _of_first(_function)
for _function in (np.angle, np.round, np.around, np.fix, np.sinc, np.nan_to_num):
    FUNCTIONS[_function] = _of_first(_function)


def _of_one(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """For a function that treats one of its operands element by element."""

    def apply(*args: Any, **options: Any) -> Any:
        before, after = args[:position], args[position + 1 :]
        if len(args) <= position or Ragged in map(type, (*before, *after, *options.values())):
            return dispatch.call_function(function, args, options)
        return over_elements(
            lambda x: dispatch.call_function(function, (*before, x, *after), options), [args[position]]
        )

    return apply


for _function, _position in {np.interp: 0, np.digitize: 0, np.polyval: 1, np.searchsorted: 1}.items():
    FUNCTIONS[_function] = _of_one(_function, _position)
FUNCTIONS[np.isclose] = lambda a, b, *args, **options: over_elements(
    lambda *pair: np.isclose(*pair, *args, **options), [a, b]
)
FUNCTIONS[np.allclose] = lambda *args, **options: weak(np.all(np.isclose(*args, **options)))
for _function in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj):
    FUNCTIONS[_function] = lambda *args, _real=_function: _real(*(x.whole if type(x) is Ragged else x for x in args))

FUNCTIONS[np.ndim], FUNCTIONS[np.shape] = operator.attrgetter("ndim"), operator.attrgetter("shape")
FUNCTIONS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
FUNCTIONS[np.real] = lambda val: Ragged(val.whole.real, val.runs)
FUNCTIONS[np.imag] = lambda val: Ragged(val.whole.imag, val.runs)


@takes(np.asarray, np.asanyarray, np.ascontiguousarray)
def _asarray(a: Ragged, dtype: Any = None, order: Any = None) -> Any:
    return a if type(a) is Ragged and (dtype is None or a.dtype == dtype) else FUNCTIONS[np.array](a, dtype)


@takes(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    return over_elements(np.where, [condition, *choices]) if choices else np.nonzero(condition)


@takes(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = [a_min if min is None else min, a_max if max is None else max]
    return _into(out, over_elements(np.clip, [a, *bounds]))


@takes(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _into(dst, as_array(src) if np.ndim(src) else converted(src, np.result_type(dst.dtype, src)), casting, where)


@takes(np.transpose, np.permute_dims)
def _transpose(a: Ragged, axes: Any = None) -> Ragged:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return Ragged(np.transpose(a.whole, order), [a.runs[axis] for axis in order])


@takes(np.swapaxes)
def _swapaxes(a: Ragged, axis1: int, axis2: int) -> Ragged:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


FUNCTIONS[np.matrix_transpose] = lambda x: _swapaxes(x, -1, -2)


@takes(np.flip)
def _flip(m: Ragged, axis: Any = None) -> Any:
    flipped = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(m.ndim))]


@takes(np.diff)
def _diff(a: Ragged, n: int = 1, axis: int = -1) -> Any:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        later = a[(*before, slice(1, None))]
        earlier = a[(*before, slice(later.shape[axis]))]
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


# Reductions


def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = True,
    **initial: Any,
) -> Any:
    dimensions, axes = dimensions_of(a), axes_of(axis, np.ndim(a))
    if ufunc.identity is None and not initial:
        _check_not_empty(
            [dimensions[each] for each in axes],
            f"zero-size array to reduction operation {ufunc.__name__} which has no identity",
        )
        initial = {"initial": dtypes.identity("minimum" if "min" in ufunc.__name__ else "maximum", a.dtype)}
    if where is True and (total := selections.reduced(ufunc, a, axis, dtype, keepdims, initial)) is not None:
        return total
    mask = live_mask([each if number in axes else capacities([each])[0] for number, each in enumerate(dimensions)])
    if where is not True:
        mask = lined_up(where, dimensions) if mask is None else mask & lined_up(where, dimensions)
    options = {"where": True if mask is None else mask, "keepdims": keepdims, **initial}
    total = ufunc.reduce(lined_up(a, dimensions), axes, dtype, **options)
    kept = [1 if number in axes else each for number, each in enumerate(dimensions) if keepdims or number not in axes]
    return with_dimensions(total, kept)


def _check_not_empty(dimensions: Sequence[Dimension], message: str) -> None:
    for run in dimensions:
        if isinstance(run, Run) and not proves_at_most(1, run.length):
            check(lift(run.length > 0), message, ValueError)


def _with_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def reduction(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, **options: Any) -> Any:
        return _into(out, _reduce(ufunc, a, axis, dtype, **options), "unsafe")

    return reduction


def _without_dtype(ufunc: np.ufunc, dtype: Any = None) -> Callable[..., Any]:
    return lambda a, axis=None, out=None, **options: _with_dtype(ufunc)(a, axis, dtype, out, **options)


FUNCTIONS[np.sum], FUNCTIONS[np.prod] = _with_dtype(np.add), _with_dtype(np.multiply)
FUNCTIONS[np.max] = FUNCTIONS[np.amax] = _without_dtype(np.maximum)
FUNCTIONS[np.min] = FUNCTIONS[np.amin] = _without_dtype(np.minimum)
FUNCTIONS[np.any], FUNCTIONS[np.all] = _without_dtype(np.logical_or, BOOL), _without_dtype(np.logical_and, BOOL)
FUNCTIONS[np.count_nonzero] = lambda a, axis=None, **options: np.sum(a != 0, axis, **options)
FUNCTIONS[np.ptp] = lambda a, axis=None, **options: np.max(a, axis, **options) - np.min(a, axis, **options)
FUNCTIONS[np.nansum] = lambda a, *args, **options: np.sum(np.where(np.isnan(a), a.dtype.type(0), a), *args, **options)
FUNCTIONS[np.nanprod] = lambda a, *args, **options: np.prod(np.where(np.isnan(a), a.dtype.type(1), a), *args, **options)


def _with_where(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduction(a: Ragged, axis: Any = None, *args: Any, keepdims: bool = False, **options: Any) -> Any:
        axes, dimensions = axes_of(axis, a.ndim), a.dimensions
        padded = without_hazards(a.padded(), dimensions, False)
        mask = live_mask(dimensions) & lined_up(options.pop("where", True), dimensions)
        kept = [1 if n in axes else each for n, each in enumerate(dimensions) if keepdims or n not in axes]
        return with_dimensions(function(padded, axes, *args, keepdims=keepdims, where=mask, **options), kept)

    return reduction


FUNCTIONS.update({function: _with_where(function) for function in (np.nanmean, np.nanvar, np.nanstd)})


@takes(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    if weights is None and not returned:
        return np.mean(a, axis, keepdims=keepdims)
    a = as_array(a)
    weights = np.ones_like(a) if weights is None else as_array(weights)
    if weights.ndim != a.ndim:
        if weights.ndim != 1 or axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        weights = weights[(slice(None), *[None] * (a.ndim - 1 - normalize_axis_index(axis, a.ndim)))]
    dtype = np.result_type(a.dtype, weights.dtype, *([] if dtypes.is_inexact(a.dtype) else [F64]))
    weights = np.where(True, weights.astype(dtype), np.zeros_like(a, dtype))
    total = np.sum(weights, axis, keepdims=keepdims)
    check(np.all(total != 0), "Weights sum to zero, can't be normalized", ZeroDivisionError)
    average = np.sum(a * weights, axis, keepdims=keepdims) / total
    return (average, total) if returned else average


def _count(a: Ragged, axis: Any) -> Any:
    return math.prod(a.shape[each] for each in axes_of(axis, a.ndim))


def _averaged(a: Any, axis: Any, dtype: Any, count: Any, keepdims: bool) -> Any:
    result = np.dtype(dtype or (a.dtype if dtypes.is_inexact(a.dtype) else F64))
    total = np.sum(a, axis, F32 if dtypes.is_half(result) else result, keepdims=keepdims)
    return (total / count).astype(result)


@takes(np.mean)
def _mean(a: Ragged, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _averaged(a, axis, dtype, _count(a, axis), keepdims)


@takes(np.var)
def _var(a: Ragged, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    deviations = a - _mean(a, axis, dtype, keepdims=True)
    freedom = _count(a, axis) - ddof
    return _averaged(_squared(deviations), axis, dtype, freedom * (freedom > 0), keepdims)


FUNCTIONS[np.std] = lambda *args, **options: np.sqrt(_var(*args, **options))


def _squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


@takes(np.linalg.norm)
def _norm(x: Ragged, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(axes_of(axis, x.ndim)) == 1
    inexact = x if dtypes.is_inexact(x.dtype) else x.astype(F64)
    if ord is None or ord == (2 if is_vector else "fro"):
        return np.sqrt(np.sum(_squared(inexact), axis, keepdims=keepdims))
    if is_vector and ord in (1, np.inf):
        return _reduce(np.add if ord == 1 else np.maximum, abs(inexact), axis, keepdims=keepdims, initial=0)
    return np.linalg.norm(lift(x), ord, axis, keepdims)


def _position_of(extreme: np.ufunc, name: str) -> Callable[..., Any]:
    def position(a: Ragged, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        axes, dimensions = axes_of(axis, a.ndim), a.dimensions
        _check_not_empty([dimensions[each] for each in axes], f"attempt to get {name} of an empty sequence")
        best = _reduce(extreme, a, axes, keepdims=True, initial=dtypes.identity(extreme.__name__, a.dtype))
        flat: Any = 0
        for each in axes:
            flat = flat * a.shape[each] + steps_of(dimensions[each])[(..., *[None] * (a.ndim - 1 - each))]
        none = dtypes.identity("minimum", flat.dtype)
        found = _reduce(np.minimum, np.where((a == best) | (a != a), flat, none), axes, keepdims=keepdims, initial=none)
        return _into(out, found)

    return position


FUNCTIONS[np.argmax], FUNCTIONS[np.argmin] = _position_of(np.maximum, "argmax"), _position_of(np.minimum, "argmin")


def _running(function: Callable[..., Any], a: Ragged, axis: Any = None, dtype: Any = None) -> Any:
    """The padding comes last, so it changes nothing."""
    if axis is None and a.ndim > 1:
        return function(lift(a), dtype=dtype)
    return with_dimensions(function(without_hazards(a.padded(), a.dimensions, False), axis or 0, dtype), a.dimensions)


FUNCTIONS[np.cumsum], FUNCTIONS[np.cumprod] = (functools.partial(_running, each) for each in (np.cumsum, np.cumprod))


# Sorting


def _sorted_padding(function: Callable[..., Any], a: Ragged, axis: int, **options: Any) -> Any:
    """The padding is made to sort last."""
    dimensions = a.dimensions
    mask = live_mask([each if n == axis % a.ndim else capacities([each])[0] for n, each in enumerate(dimensions)])
    last = a.dtype.type(dtypes.sorts_last(a.dtype))
    return function(a.padded() if mask is None else np.where(mask, a.padded(), last), axis, **options)


def _sorting(function: Callable[..., Any], is_always_stable: bool) -> Callable[..., Any]:
    def sort(a: Ragged, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
        if axis is None and a.ndim > 1:
            return function(lift(a), None, kind, stable=stable)
        options = {"kind": "stable"} if is_always_stable else {"kind": kind, "stable": stable}
        return with_dimensions(_sorted_padding(function, a, axis or 0, **options), a.dimensions)

    return sort


@takes(np.isin)
def _isin(element: Any, test_elements: Any, *args: Any, **options: Any) -> Any:
    if type(test_elements) is not Ragged:
        return _of_one(np.isin, 0)(element, test_elements, *args, **options)
    candidates = np.ravel(test_elements)
    table, invert = _sorted_padding(np.sort, candidates, 0), args[1] if args[1:] else options.get("invert", False)

    def is_among(x: Any) -> Any:
        place = np.searchsorted(table, x)
        return ((place < candidates.size) & (entry_of(table, place) == x)) ^ bool(invert)

    return over_elements(is_among, [as_array(element)])


FUNCTIONS[np.sort], FUNCTIONS[np.argsort] = _sorting(np.sort, False), _sorting(np.argsort, True)


@takes(np.median)
def _median(a: Ragged, axis: Any = None) -> Any:
    if (axis is None and a.ndim > 1) or np.ndim(axis):
        return np.median(lift(a), axis)
    axis = normalize_axis_index(axis or 0, a.ndim)
    samples, count = np.moveaxis(_sorted_padding(np.sort, a, axis), axis, 0), a.shape[axis]
    dtype = a.dtype if dtypes.is_inexact(a.dtype) else F64
    ranks = ((count - 1) // 2, count // 2, count - 1)
    low, high, last = (converted(samples[np.maximum(rank, 0)], np.result_type(dtype, F32)) for rank in ranks)
    middle = np.where(np.isnan(last) | (count == 0), np.nan, np.where(count % 2 == 1, low, (low + high) / 2))
    kept = [each for n, each in enumerate(a.dimensions) if n != axis]

    def picked(value: Any) -> Any:
        """Its slope needs no second sort, and no array at full capacity."""
        rows = np.moveaxis(a, axis, 0)
        is_there = rows == with_dimensions(frozen(value), kept)
        return padded_of(np.sum(np.where(is_there, rows, 0), 0) / np.sum(is_there, 0))

    middle = with_slope_of(converted(middle, dtype)[()], lambda: (picked(low) + picked(high)) / 2)
    return with_dimensions(middle, kept)


# Products


def _summed_product(a: Any, b: Any, axis: int) -> Any:
    """Along an axis, counted from the end, on which their lengths must be equal."""
    first, second = dimensions_of(a)[axis], dimensions_of(b)[axis]
    if not isinstance(first, Run) and not isinstance(second, Run) and first != second:
        raise ShapeError(f"a product's operands have the lengths {first} and {second} along the axis that it sums.")
    if not is_same(first, second):
        b = _with_length(b, axis, first)
    dtype = np.result_type(a.dtype, b.dtype)
    wide = F32 if dtypes.is_half(dtype) else dtype
    return np.sum(np.multiply(a, b, dtype=wide), axis, wide).astype(dtype)


def _with_length(x: Any, axis: int, dimension: Dimension) -> Any:
    dimensions = dimensions_of(x)
    dimensions[axis] = prefix(dimension.length, dimension.capacity) if isinstance(dimension, Run) else dimension
    return with_dimensions(lined_up(x, dimensions, may_stretch=False), dimensions)


@takes(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        raise ShapeError("matmul: an operand has no dimensions. Use * for a scalar.")
    if b.ndim == 1:
        return _summed_product(a, b, -1)
    if a.ndim == 1:
        return _summed_product(a[:, None], b, -2)
    if a.ndim == b.ndim == 2 and _suits_library(a, b):
        return _library_product(a, b)
    return _summed_product(a[..., None], b[..., None, :, :], -2)


def _suits_library(a: Any, b: Any) -> bool:
    is_ragged = [isinstance(each, Run) for each in (dimensions_of(a)[0], dimensions_of(b)[1])]
    return not all(is_ragged) and not modes.current.get().exports


def _library_product(a: Any, b: Any) -> Any:
    """The planner gives the library the run-time length of the rows, and of the sums."""
    (rows, inner), (other, columns) = dimensions_of(a), dimensions_of(b)
    if isinstance(columns, Run):
        return _library_product(b.T, a.T).T
    if isinstance(inner, Run) or isinstance(other, Run):
        inner = inner if isinstance(inner, Run) else other
        a, b = _with_length(a, 1, inner), _with_length(b, 0, inner)
    dtype = np.result_type(a.dtype, b.dtype)
    left, right = (x.astype(dtype, copy=False) for x in (a, b))
    left, right = (without_hazards(x.padded(), x.dimensions, False) if type(x) is Ragged else x for x in (left, right))
    if isinstance(inner, Run):
        zero, live = dtype.type(0), live_mask([inner])
        left, right = np.where(live, left, zero), np.where(live[:, None], right, zero)
    return with_dimensions(left @ right, [rows, columns])


@takes(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if np.ndim(b) > 2:
        return np.dot(lift(a), lift(b), out)
    return _into(out, _matmul(a, b) if np.ndim(a) and np.ndim(b) else as_array(a) * as_array(b))


@takes(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return _dot(a, as_array(b).T) if np.ndim(b) <= 2 else np.inner(lift(a), lift(b))


FUNCTIONS[np.vdot] = lambda a, b: _matmul(np.conj(np.ravel(a)), np.ravel(b))
FUNCTIONS[np.vecdot] = FUNCTIONS[np.linalg.vecdot] = lambda a, b: _summed_product(np.conj(as_array(a)), as_array(b), -1)


@takes(np.outer, np.linalg.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Tracer | Ragged:
    return _into(out, np.ravel(as_array(a))[:, None] * np.ravel(as_array(b)))
