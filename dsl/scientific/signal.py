"""`scipy.signal`'s convolutions and `lfilter`."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft

from fusee.functions.checks import check
from fusee.functions.shapes import integers
from fusee.ir import dtypes
from fusee.ir.errors import ShapeError
from fusee.scientific.ndimage import weighted
from fusee.scientific.tables import Table, inexact, require
from fusee.tracing.operands import converted, lift
from fusee.transformations.flow import scan

FUNCTIONS = Table("scipy.signal")
resolve = FUNCTIONS.resolve
MOST_DIRECT = 512  # weights: with more, Fourier transforms are quicker
_PADDINGS = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "symmetric",
    "symmetric": "symmetric",
}


def _pair(in1: Any, in2: Any, mode: Any) -> list[Any]:
    a, b = lift(in1), lift(in2)
    if mode not in ("full", "same", "valid"):
        raise ValueError("Acceptable mode flags are 'valid', 'same', or 'full'.")
    if a.ndim != b.ndim:
        raise ShapeError("in1 and in2 should have the same dimensionality")
    return [x.astype(np.result_type(a.dtype, b.dtype), copy=False) for x in (a, b)]


def _larger_first(a: Any, b: Any, axes: Any) -> tuple[Any, Any]:
    for first, second in (a, b), (b, a):
        if all(first.shape[axis] >= second.shape[axis] for axis in axes):
            return first, second
    raise ShapeError("For 'valid' mode, one must be at least as large as the other in every dimension")


def _direct(a: Any, b: Any, mode: str, leans: int = 0, padding: str = "constant", fill: Any = 0) -> Any:
    """Where "same" can't be centred, it starts `leans` elements later."""
    if mode == "valid":
        a, b = _larger_first(a, b, range(a.ndim))
    widths = [
        {"full": (n - 1, n - 1), "same": ((n - leans) // 2, (n - 1 + leans) // 2), "valid": (0, 0)}[mode]
        for n in b.shape
    ]
    return weighted(
        np.pad(a, widths, padding, **({"constant_values": fill} if padding == "constant" else {})), np.flip(b)
    )


@FUNCTIONS.add
def fftconvolve(in1: Any, in2: Any, mode: Any = "full", axes: Any = None) -> Any:
    a, b = map(inexact, _pair(in1, in2, mode))
    axes = [axis % a.ndim for axis in (range(a.ndim) if axes is None else integers(axes))]
    axes = [axis for axis in axes if a.shape[axis] != 1 and b.shape[axis] != 1]
    a, b = _larger_first(a, b, axes) if mode == "valid" else (a, b)
    lengths = [a.shape[axis] + b.shape[axis] - 1 for axis in axes]
    quick = [scipy.fft.next_fast_len(int(n), real=True) for n in lengths]
    forward, back = (np.fft.fftn, np.fft.ifftn) if a.dtype.kind == "c" else (np.fft.rfftn, np.fft.irfftn)
    full = back(forward(a, quick, axes) * forward(b, quick, axes), quick, axes) if axes else a * b
    window = []
    for axis, extent in enumerate(full.shape):
        length = lengths[axes.index(axis)] if axis in axes else extent
        valid = a.shape[axis] - b.shape[axis] + 1 if axis in axes else length
        wanted = {"full": length, "same": a.shape[axis], "valid": valid}[mode]
        window.append(slice((length - wanted) // 2, (length + wanted) // 2))
    return full[tuple(window)].copy()


@FUNCTIONS.add
def convolve(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    a, b = _pair(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if dtypes.is_inexact(a.dtype) and (method == "fft" or (method == "auto" and min(a.size, b.size) > MOST_DIRECT)):
        return converted(fftconvolve(a, b, mode), a.dtype)
    if a.ndim == 1 and (mode != "same" or len(a) >= len(b)):
        return np.convolve(a, b, mode)
    return _direct(a, b, mode)


@FUNCTIONS.add
def correlate(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    return convolve(in1, np.flip(lift(in2)).conj(), mode, method)


def _in_two_dimensions(in1: Any, in2: Any, mode: Any, boundary: Any, fill: Any, leans: int) -> Any:
    a, b = _pair(in1, in2, mode)
    if a.ndim != 2 or boundary not in _PADDINGS:
        raise ValueError("the inputs must both be 2-D arrays, and the boundary 'fill', 'wrap' or 'symm'")
    return _direct(a, b, mode, leans, _PADDINGS[boundary], fill)


@FUNCTIONS.add
def convolve2d(in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0) -> Any:
    return _in_two_dimensions(in1, in2, mode, boundary, fillvalue, 0)


@FUNCTIONS.add
def correlate2d(in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0) -> Any:
    return _in_two_dimensions(in1, np.flip(lift(in2)).conj(), mode, boundary, fillvalue, 1)


@FUNCTIONS.add
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    """In the transposed direct form, as SciPy."""
    given = [np.atleast_1d(lift(each)) for each in (b, a, x, zi) if each is not None]
    dtype = np.result_type(*(each.dtype for each in given))
    b, a, x, *state = (each.astype(dtype if dtypes.is_inexact(dtype) else np.float64) for each in given)
    require(b.ndim == a.ndim == 1, "coefficients that aren't vectors")
    check(a[0] != 0, "the filter's coefficient a[0] must not be zero", ValueError)
    order, samples = max(len(a), len(b)) - 1, np.moveaxis(x, axis, 0)
    b, a = (np.pad(each / a[0], (0, order + 1 - len(each))) for each in (b, a))
    shape = order, *samples.shape[1:]
    start = np.broadcast_to(np.moveaxis(state[0], axis, 0), shape) if state else np.zeros_like(x, shape=shape)

    def step(delays: Any, sample: Any) -> Any:
        result = delays[0] + b[0] * sample if order else b[0] * sample
        later = np.concatenate([delays[1:], np.zeros_like(delays[:1])])
        return later + np.multiply.outer(b[1:], sample) - np.multiply.outer(a[1:], result), result

    end, results = scan(step, start, samples)
    results = np.moveaxis(results, 0, axis).copy()
    return (results, np.moveaxis(end, 0, axis)) if state else results
