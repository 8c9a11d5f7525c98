"""The Array API's `fft` extension and the rest of `numpy.fft`, inside and outside jit."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.namespaces.numpy_names import function

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

fft = function(np.fft.fft)
fft2 = function(np.fft.fft2)
fftn = function(np.fft.fftn)
fftshift = function(np.fft.fftshift)
hfft = function(np.fft.hfft)
ifft = function(np.fft.ifft)
ifft2 = function(np.fft.ifft2)
ifftn = function(np.fft.ifftn)
ifftshift = function(np.fft.ifftshift)
ihfft = function(np.fft.ihfft)
irfft = function(np.fft.irfft)
irfft2 = function(np.fft.irfft2)
irfftn = function(np.fft.irfftn)
rfft = function(np.fft.rfft)
rfft2 = function(np.fft.rfft2)
rfftn = function(np.fft.rfftn)

_fftfreq, _rfftfreq = map(function, (np.fft.fftfreq, np.fft.rfftfreq))


def _as_real(frequencies: Any, dtype: Any) -> Any:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"frequencies need a real floating-point dtype, not {np.dtype(dtype)}")
    return frequencies if dtype is None else frequencies.astype(dtype, copy=False)


def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Any:
    """The frequency of each element of `fft`'s result, for `n` samples that are `d` apart."""
    return _as_real(_fftfreq(n, d, device=device), dtype)


def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Any:
    """The frequency of each element of `rfft`'s result, for `n` samples that are `d` apart."""
    return _as_real(_rfftfreq(n, d, device=device), dtype)
