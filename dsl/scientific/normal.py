"""The error and normal families, on float64 arrays. Inverses take Newton's steps, whose derivatives converge too."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusee.functions.slopes import frozen
from fusee.tracing.operands import elementwise

ROOT_PI, ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)
FAR = 25  # from here on the asymptotic series reaches double precision, and erfc soon underflows


def erfc(x: Any) -> Any:
    return elementwise("erfc", x)


def erfcx(x: Any) -> Any:
    far = np.polyval([10395, -945, 105, -15, 3, -1, 1], 0.5 / (x * x)) / (ROOT_PI * x)
    high = np.rint(x * 2**16) / 2**16  # its square is exact
    near = np.exp(high * high) * np.exp((x - high) * (x + high)) * erfc(x)
    return np.where(x > FAR, far, np.where(x < -30, np.inf, near))


def ndtr(x: Any) -> Any:
    return 0.5 * erfc(-x / ROOT_TWO)


def log_ndtr(x: Any) -> Any:
    return np.where(x < -1, np.log(0.5 * erfcx(-x / ROOT_TWO)) - 0.5 * x * x, np.log1p(-ndtr(-x)))


def _small_erfinv(y: Any) -> Any:
    """For |y| up to a half."""
    z = frozen(y) * (ROOT_PI / 2)
    x = z * np.polyval([127 / 630, 7 / 30, 1 / 3, 1], z * z)
    for _ in range(3):
        x = x - (elementwise("erf", x) - y) * (ROOT_PI / 2) * np.exp(x * x)
    return x


def _small_erfcinv(log: Any) -> Any:
    """Where log(erfc(x)) is that, for up to log(1/2). It starts from Abramowitz and Stegun's formula 26.2.23."""
    t = ROOT_TWO * np.sqrt(math.log(2) - frozen(log))
    shift = np.polyval([0.010328, 0.802853, 2.515517], t) / np.polyval([0.001308, 0.189269, 1.432788, 1], t)
    x = (t - np.where(t < 1e10, shift, 0)) / ROOT_TWO
    for _ in range(3):
        scaled = erfcx(x)
        x = x + (np.log(scaled) - log - x * x) * scaled * (ROOT_PI / 2)
    return np.where(log == -np.inf, np.inf, x)


def _inverse(y: Any, log_of_tail: Any) -> Any:
    """erfinv(y), given log(1 - |y|) too."""
    return np.where(abs(y) <= 0.5, _small_erfinv(y), np.sign(y) * _small_erfcinv(log_of_tail))


def erfinv(y: Any) -> Any:
    return _inverse(y, np.log1p(-abs(y)))


def erfcinv(y: Any) -> Any:
    return _inverse(1 - y, np.log(np.minimum(y, 2 - y)))


def ndtri(p: Any) -> Any:
    return 0 - ROOT_TWO * erfcinv(2 * p)


def ndtri_exp(log: Any) -> Any:
    tail = math.log(2) + np.where(log < -math.log(2), log, np.log(-np.expm1(log)))
    return ROOT_TWO * _inverse(np.expm1(log + math.log(2)), tail)
