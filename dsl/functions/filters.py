"""Convolution and correlation, as fused sums over a sliding window."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fusee.functions.creation import iota
from fusee.functions.products import sum_of_products
from fusee.functions.shapes import strided
from fusee.ir.errors import ShapeError
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer, layout_of

LONG_OVERHANG = 1024  # windows: with fewer, the work saved wouldn't repay more kernels
END_PARTS = 4  # they do five eighths of the work


def _windows(x: Tracer, width: int) -> Tracer:
    return strided(x, (x.shape[0] - width + 1, width), layout_of(x).strides * 2)


def _overhanging(signal: Tracer, taps: Tracer, start: int, stop: int) -> Any:
    """The sums for windows that begin at `start` to `stop` and stick out of the signal."""
    places = iota(stop - start + taps.shape[0] - 1) + start
    inside = _windows((places >= 0) & (places < signal.shape[0]), taps.shape[0])
    values = _windows(signal[np.clip(places, 0, signal.shape[0] - 1)], taps.shape[0])
    return sum_of_products(np.where(inside, values, False), np.where(inside, taps, False), -1)  # 0 * inf is NaN


def _at_end(signal: Tracer, taps: Tracer, start: int, stop: int) -> list[Any]:
    """The same in parts. If there are many windows, each part leaves out the taps that stick out in all of its own."""
    if stop - start < LONG_OVERHANG:
        return [_overhanging(signal, taps, start, stop)]
    parts = []
    for low, high in itertools.pairwise(start + (stop - start) * n // END_PARTS for n in range(END_PARTS + 1)):
        first, last = max(0, 1 - high), min(taps.shape[0], signal.shape[0] - low)
        parts.append(_overhanging(signal, taps[first:last], low + first, high + first))
    return parts


def _convolved(a: Tracer, v: Tracer, mode: Any, leans_right: bool) -> Any:
    """Where mode "same" can't be centred, it starts one element later if `leans_right`."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    dtype = np.result_type(a.dtype, v.dtype)
    signal, taps = (converted(x, dtype) for x in ((a, v) if a.shape[0] >= v.shape[0] else (v, a)))
    taps, reach = taps[::-1], taps.shape[0] - 1
    before = {"full": reach, "same": (reach + (not leans_right)) // 2, "valid": 0}[mode]
    after, count = reach - before if mode == "same" else before, signal.shape[0] - reach
    parts = _at_end(signal, taps, -before, 0) if before else []
    parts.append(sum_of_products(_windows(signal, taps.shape[0]), taps, -1))
    parts += _at_end(signal, taps, count, count + after) if after else []
    return np.concatenate(parts)


def _signal(value: Any) -> Tracer:
    x = lift(value)
    if x.ndim != 1 or not x.size:
        raise ShapeError(f"cannot convolve an array of shape {x.shape}. Both must be vectors, and not empty.")
    return x


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    first, second = (_signal(x if x.ndim else x[None]) for x in map(lift, (a, v)))
    return _convolved(first, second, mode, leans_right=False)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    first, second = _signal(a), _signal(v)
    return _convolved(first, second.conj()[::-1], mode, leans_right=second.shape[0] > first.shape[0])
