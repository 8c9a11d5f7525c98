"""Bessel functions of orders 0 and 1, on float64 arrays. Polynomials are fitted to SciPy's values on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

NEAR = 8  # up to here a function is a polynomial in x**2, and beyond in 1 / x


@functools.cache
def _fitted(function: Callable[[Any, int], Any], order: int, degree: int) -> list[Any]:
    return chebyshev.chebinterpolate(lambda t: function((t + 1) / 2, order), degree).tolist()


def _at(coefficients: list[Any], u: Any) -> Any:
    """Clenshaw's recurrence, for u from 0 to 1."""
    t, last, before = 4 * u - 2, 0, 0
    for coefficient in coefficients[:0:-1]:
        last, before = t * last - before + coefficient, last
    return 0.5 * t * last - before + coefficients[0]


def _near_j(u: Any, order: int) -> Any:
    x = NEAR * np.sqrt(u)
    return special.jv(order, x) / x**order


def _far_j(u: Any, order: int) -> Any:
    return special.hankel1e(order, NEAR / u) * np.sqrt(NEAR / u)


def _far_i(u: Any, order: int) -> Any:
    return (special.i1e if order else special.i0e)(NEAR / u) * np.sqrt(NEAR / u)


def _with_parity(order: int, x: Any, of_size: Any) -> Any:
    return of_size * np.sign(x) if order else of_size


def j(order: int, x: Any) -> Any:
    size, wave = abs(x), _fitted(_far_j, order, 15)
    real, imag = (_at([getattr(each, part) for each in wave], NEAR / size) for part in ("real", "imag"))
    far = _with_parity(order, x, (real * np.cos(size) - imag * np.sin(size)) / np.sqrt(size))
    return np.where(size <= NEAR, _at(_fitted(_near_j, order, 16), x * x / NEAR**2) * x**order, far)


def i(order: int, is_scaled: bool, x: Any) -> Any:
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in reversed(range(22))]
    size, near = abs(x), np.polyval(terms, x * x / 4) * (x / 2) ** order
    far = _with_parity(order, x, _at(_fitted(_far_i, order, 25), NEAR / size) / np.sqrt(size))
    return (
        np.where(size <= NEAR, near * np.exp(-size), far)
        if is_scaled
        else np.where(size <= NEAR, near, far * np.exp(size))
    )
