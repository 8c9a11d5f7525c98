"""`scipy.fft`, over NumPy's transforms."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusee.functions.creation import iota
from fusee.functions.shapes import integers
from fusee.ir.dtypes import C64, F32
from fusee.scientific.tables import Function, Table, inexact, require
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import for_user

FUNCTIONS = Table("scipy.fft")
_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


resolve = FUNCTIONS.resolve


def _floats(value: Any) -> Any:
    x = inexact(value)
    return x.astype(np.result_type(x.dtype, F32), copy=False)


def _along_axis(name: str) -> Function:
    def transform(
        x: Any, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: Any = False, workers: Any = None
    ) -> Any:
        return getattr(np.fft, name)(_floats(x), n, axis, norm)

    return transform


def _along_axes(name: str, usual: Any) -> Function:
    def transform(
        x: Any, s: Any = None, axes: Any = usual, norm: Any = None, overwrite_x: Any = False, workers: Any = None
    ) -> Any:
        s, axes = (each if each is None or np.ndim(each) else [each] for each in (s, axes))
        return getattr(np.fft, name)(_floats(x), s, axes, norm)

    return transform


FUNCTIONS |= {name: _along_axis(name) for name in "fft ifft rfft irfft hfft ihfft".split()}
for _name in "fft", "ifft", "rfft", "irfft":
    FUNCTIONS |= {f"{_name}2": _along_axes(f"{_name}2", (-2, -1)), f"{_name}n": _along_axes(f"{_name}n", None)}
FUNCTIONS |= {name: getattr(np.fft, name) for name in ("fftshift", "ifftshift")}
FUNCTIONS |= {name: dispatch.IMPLEMENTATIONS[getattr(np.fft, name)] for name in ("fftfreq", "rfftfreq")}


def _cosine(x: Any, kind: int, norm: Any) -> Any:
    """Type 2 or 3 along the last axis, by a real transform of twice the length."""
    n = x.shape[-1]
    turn = converted(np.exp(-0.5j * np.pi * iota(n) / for_user(n)), np.result_type(x.dtype, C64))
    first = converted(np.where(iota(n) == 0, 2**0.5 if norm == "ortho" else 1, 1), x.dtype)
    if kind == 2:
        return 2 * (np.fft.rfft(x, 2 * n, norm=norm)[..., :n] * turn).real / first
    return np.fft.irfft(x * first * turn.conj(), 2 * n, norm=_OPPOSITE[norm])[..., :n]


def _real_transform(
    is_sine: bool, is_inverse: bool, x: Any, type: Any = 2, n: Any = None, axis: Any = -1, norm: Any = None
) -> Any:
    rows = np.moveaxis(_floats(lift(x)), axis, -1)
    require(type in (2, 3) and rows.dtype.kind == "f", "a type other than 2 and 3, or complex numbers")
    if n is not None:
        rows = np.pad(rows[..., :n], [(0, 0)] * (rows.ndim - 1) + [(0, max(0, n - rows.shape[-1]))])
    kind, norm = (5 - type, _OPPOSITE[norm]) if is_inverse else (type, norm)
    signs = converted(1 - 2 * (iota(rows.shape[-1]) % 2), rows.dtype)
    if not is_sine:
        result = _cosine(rows, kind, norm)
    else:
        result = _cosine(rows * signs, 2, norm)[..., ::-1] if kind == 2 else _cosine(rows[..., ::-1], 3, norm) * signs
    return np.moveaxis(result, -1, axis).copy()


def _over_axes(transform: Function, x: Any, type: Any = 2, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    axes = (range(np.ndim(x)) if s is None else range(-len(s), 0)) if axes is None else integers(axes)
    for axis, n in zip(axes, s or [None] * len(axes)):
        x = transform(x, type, None if n == -1 else n, axis, norm)
    return x


for _name in "dct", "idct", "dst", "idst":
    FUNCTIONS[_name] = functools.partial(_real_transform, "s" in _name, _name[0] == "i")
    FUNCTIONS[f"{_name}n"] = functools.partial(_over_axes, FUNCTIONS[_name])
