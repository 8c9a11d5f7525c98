"""`np.fft`. Transforms are library steps, and their helpers are compositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.functions import library
from fusee.functions.creation import iota
from fusee.functions.shapes import axis_of, integers, roll
from fusee.ir import dtypes
from fusee.ir.dtypes import C64, F32, F64
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import as_size
from fusee.tracing.tracer import Tracer

Lengths = Sequence[tuple[int, int]]  # each axis to transform, with the number of points along it
_OPPOSITE: dict[str, Any] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _scaling(norm: Any) -> str:
    if norm is not None and norm not in _OPPOSITE:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return str(norm or "backward")


def _step(name: str, x: Tracer, lengths: Lengths, norm: str) -> Any:
    """One call, for "fft", "ifft", "rfft" or "irfft". The real transform is along the last axis listed."""
    precise = np.result_type(x.dtype, F32) if dtypes.is_inexact(x.dtype) else F64
    real, complex_ = dtypes.real_part(precise), np.result_type(precise, C64)
    shape, (axes, sizes) = list(x.shape), zip(*lengths)
    for axis, size in lengths:
        shape[axis] = size
    if name == "rfft":
        shape[axes[-1]] = sizes[-1] // 2 + 1
    dtype = real if name == "irfft" else complex_
    if not x.size:
        return np.zeros_like(x, dtype, shape=shape)
    options = {"s": sizes, "axes": axes} if axes[1:] else {"n": sizes[0], "axis": axes[0]}
    operand = converted(x, real if name == "rfft" else complex_)
    return library.call(f"fft.{name}{'n' * (len(axes) > 1)}", [operand], [(tuple(shape), dtype)], norm=norm, **options)[
        0
    ]


def _transform(name: str, x: Tracer, lengths: Lengths, norm: str) -> Any:
    axes = [axis for axis, _ in lengths]
    if not axes:
        return x
    if axes == sorted(set(axes)):
        return _step(name, x, lengths, norm)
    # The libraries differ over axes that repeat or are out of order, so those go one at a time.
    if name == "irfft":
        for each in lengths[:-1]:
            x = _step("ifft", x, [each], norm)
        return _step(name, x, lengths[-1:], norm)
    return _transform(name.removeprefix("r"), _step(name, x, lengths[-1:], norm), lengths[:-1], norm)


def _several(name: str, a: Any, s: Any, axes: Any, norm: Any) -> Any:
    x = lift(a)
    if name == "rfft" and x.dtype.kind == "c":
        raise TypeError("a real transform can't take complex numbers. Use np.fft.fft, or pass the real part.")
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    axes = [axis_of(axis, x.ndim) for axis in integers(axes)]
    result = _transform(name, x, _lengths(name, x, axes, s), _scaling(norm))
    return converted(result, x.dtype) if name == "irfft" and x.dtype == dtypes.F16 and not axes[1:] else result


def _lengths(name: str, x: Tracer, axes: list[int], s: Any) -> list[tuple[int, int]]:
    """Each axis, and its number of points."""
    sizes: list[Any] = [None] * len(axes) if s is None else list(s)
    if len(sizes) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    if not axes and name in ("rfft", "irfft"):
        raise IndexError("a real transform needs at least one axis")
    if name == "irfft" and sizes[-1] is None:
        sizes[-1] = 2 * (x.shape[axes[-1]] - 1)
    elif name == "irfft":
        _check_points(x.shape[axes[-1]])
    lengths = [(axis, x.shape[axis] if n is None or n == -1 else as_size(n)) for axis, n in zip(axes, sizes)]
    for _, size in lengths:
        _check_points(size)
    return lengths


def _check_points(n: Any) -> None:
    if n is not None and n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")


def _along_one_axis(name: str) -> Callable[..., Any]:
    def transform(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        _check_points(n)
        return into(out, _several(name, a, [n], [axis], norm))

    return transform


def _along_axes(name: str, default_axes: Any) -> Callable[..., Any]:
    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Any = None) -> Any:
        return into(out, _several(name, a, s, axes, norm))

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, _name))(_along_one_axis(_name))
    implements(getattr(np.fft, f"{_name}2"))(_along_axes(_name, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_along_axes(_name, None))


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
    return into(out, np.fft.irfft(lift(a).conj(), n, axis, _OPPOSITE[_scaling(norm)]))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
    return into(out, np.fft.rfft(lift(a), n, axis, _OPPOSITE[_scaling(norm)]).conj())


def _shift(direction: int) -> Callable[..., Any]:
    def shift(x: Any, axes: Any = None) -> Tracer:
        array = lift(x)
        chosen = range(array.ndim) if axes is None else integers(axes)
        return roll(array, [direction * (array.shape[axis] // 2) for axis in chosen], chosen)

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))


def _in_cycles(counts: Any, n: int, spacing: Any, device: Any) -> Any:
    frequencies = counts * (1.0 / (n * spacing))
    return frequencies if device is None else frequencies.to_device(device)


def _window_length(n: Any) -> int:
    if not isinstance(n, (int, np.integer)) or n < 0:
        raise ValueError("n should be an integer, and not negative")
    return as_size(n)


@implements(np.fft.fftfreq, creates=True)
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    n = _window_length(n)
    return _in_cycles(np.where(2 * iota(n) < n, iota(n), iota(n) - n), n, d, device)


@implements(np.fft.rfftfreq, creates=True)
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    n = _window_length(n)
    return _in_cycles(iota(n // 2 + 1), n, d, device)
