"""`scipy.ndimage`'s linear filters. As in SciPy, each pass works in double precision, and gives the input's dtype."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage

from fusee.frontend.untracing import known
from fusee.functions.shapes import axis_of, integers
from fusee.ir.dtypes import F64
from fusee.scientific.tables import Function, Table, require
from fusee.tracing import dispatch
from fusee.tracing.operands import contains_traced, converted, lift
from fusee.tracing.tracer import Tracer

FUNCTIONS = Table("scipy.ndimage")
resolve = FUNCTIONS.resolve
MOST_SHIFTS = 64  # weights: more are one sum over a window, whose code doesn't grow with them
_PADDINGS = {"reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge"}
_PADDINGS |= {"wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant"}


def weighted(padded: Any, weights: Any, skips_zeros: bool = False) -> Any:
    """The correlation, where the weights lie wholly inside. A weight that is skipped spreads no NaN."""
    seen = np.lib.stride_tricks.sliding_window_view(padded, weights.shape)
    is_used = abs(weights) > np.finfo(F64).eps if skips_zeros else None
    if weights.size > MOST_SHIFTS or type(is_used) is Tracer:
        seen = np.where(is_used | np.isfinite(seen), seen, 0) if skips_zeros else seen
        return np.sum(seen * weights, tuple(range(-weights.ndim, 0)), padded.dtype)
    start = [np.zeros_like(padded, shape=seen.shape[: padded.ndim])] if skips_zeros else []
    terms = [seen[(..., *at)] * weights[at] for at in np.ndindex(weights.shape) if is_used is None or is_used[at]]
    return functools.reduce(operator.add, start + terms)


def _padded(x: Any, shape: Sequence[int], origins: Sequence[int], mode: Any, cval: Any) -> Any:
    require(x.dtype.kind != "c", "complex numbers")
    if mode not in _PADDINGS:
        raise RuntimeError("boundary mode not supported")
    widths = [(n // 2 + origin, n - 1 - n // 2 - origin) for n, origin in zip(shape, origins)]
    if min(map(min, widths), default=0) < 0:
        raise ValueError("Invalid origin; origin must satisfy -(len(weights) // 2) <= origin <= (len(weights)-1) // 2")
    options = {"constant_values": cval} if _PADDINGS[mode] == "constant" else {}
    return np.pad(converted(x, F64), widths, _PADDINGS[mode], **options)


def _into(output: Any, x: Any, result: Any) -> Any:
    if type(output) is Tracer:
        return dispatch.into(output, converted(result, output.dtype))
    return converted(result, x.dtype if output is None else np.dtype(output))


def _for_each(value: Any, count: int) -> list[Any]:
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else list(value)
    if len(values) != count:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return values


def _weights(value: Any) -> Any:
    weights = known(value)
    require(not np.iscomplexobj(weights), "complex numbers")
    return converted(weights, F64) if contains_traced([weights]) else np.asarray(weights, F64)


@FUNCTIONS.add
def correlate(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    x, weights = lift(input), _weights(weights)
    if weights.ndim != x.ndim or not weights.size:
        raise RuntimeError("filter weights array has incorrect shape.")
    padded = _padded(x, weights.shape, _for_each(origin, x.ndim), mode, cval)
    return _into(output, x, weighted(padded, weights, skips_zeros=True))


def _flipped_origin(origin: int, length: int) -> int:
    return -origin - (1 - length % 2)


@FUNCTIONS.add
def convolve(
    input: Any, weights: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    weights = np.flip(_weights(weights))
    origins = list(map(_flipped_origin, _for_each(origin, weights.ndim), weights.shape))
    return correlate(input, weights, output, mode, cval, origins)


def _padded_along(x: Any, length: int, axis: int, mode: Any, cval: Any, origin: int) -> tuple[Any, list[int]]:
    shape = [length if each == axis_of(axis, x.ndim) else 1 for each in range(x.ndim)]
    return _padded(x, shape, [origin if each == axis % x.ndim else 0 for each in range(x.ndim)], mode, cval), shape


@FUNCTIONS.add
def correlate1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    x, weights = lift(input), _weights(weights)
    if weights.ndim != 1 or not weights.size:
        raise RuntimeError("no filter weights given")
    (padded, shape), half = _padded_along(x, len(weights), axis, mode, cval, origin), len(weights) // 2
    if type(weights) is Tracer or len(weights) % 2 == 0 or half > MOST_SHIFTS or (weights != weights[::-1]).any():
        return _into(output, x, weighted(padded, weights.reshape(shape)))
    seen = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis)
    pairs = ((seen[..., n] + seen[..., -1 - n]) * weights[n] for n in range(half))
    return _into(output, x, sum(pairs, seen[..., half] * weights[half]))  # in SciPy's order, so integers round alike


@FUNCTIONS.add
def convolve1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    return correlate1d(input, _weights(weights)[::-1], axis, output, mode, cval, _flipped_origin(origin, len(weights)))


@FUNCTIONS.add
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: Any = -1,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
) -> Any:
    sigma, order = known(sigma), int(order)
    require(
        type(sigma) is not Tracer or (radius is not None and not order), "a traced sigma, and an order or no radius"
    )
    reach = int(float(truncate) * float(sigma) + 0.5) if radius is None else operator.index(radius)
    steps = np.arange(-reach, reach + 1)
    if type(sigma) is Tracer:
        weights = np.exp(-0.5 * (steps / sigma) ** 2)
        return correlate1d(input, weights / weights.sum(), axis, output, mode, cval)
    response = scipy.ndimage.gaussian_filter1d(1.0 * (steps == 0), sigma, order=order, mode="constant", radius=reach)
    return correlate1d(input, response[::-1], axis, output, mode, cval)


@FUNCTIONS.add
def uniform_filter1d(
    input: Any, size: Any, axis: Any = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    x, size = lift(input), operator.index(size)
    padded, shape = _padded_along(x, size, axis, mode, cval, origin)
    return _into(output, x, weighted(padded, np.ones(shape)) / size)


def _axis_by_axis(input: Any, output: Any, axes: Any, one_pass: Function, *options: Any) -> Any:
    x = lift(input)
    axes, dtype = (
        range(x.ndim) if axes is None else integers(axes),
        getattr(output, "dtype", output) if type(output) is Tracer else output,
    )
    for axis, *own in zip(axes, *(_for_each(each, len(axes)) for each in options)):
        x = one_pass(x, axis, dtype, *own)
    return _into(output, x, x.copy())


@FUNCTIONS.add
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    def one_pass(x: Any, axis: int, dtype: Any, sigma: Any, order: Any, mode: Any, radius: Any) -> Any:
        if type(known(sigma)) is not Tracer and known(sigma) <= 1e-15:
            return x
        return gaussian_filter1d(x, sigma, axis, order, dtype, mode, cval, truncate, radius=radius)

    return _axis_by_axis(input, output, axes, one_pass, sigma, order, mode, radius)


@FUNCTIONS.add
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    def one_pass(x: Any, axis: int, dtype: Any, size: Any, mode: Any, origin: Any) -> Any:
        return uniform_filter1d(x, int(size), axis, dtype, mode, cval, origin) if size > 1 else x

    return _axis_by_axis(input, output, axes, one_pass, size, mode, origin)


@FUNCTIONS.add
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    x = lift(input)
    dtype = output.dtype if type(output) is Tracer else output
    passes = (correlate1d(x, [1, -2, 1], axis, dtype, own, cval) for axis, own in enumerate(_for_each(mode, x.ndim)))
    return _into(output, x, functools.reduce(operator.add, passes))
