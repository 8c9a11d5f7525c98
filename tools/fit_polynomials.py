"""Derive the polynomial coefficients of the C maths headers and write them in place.

    python tools/fit_polynomials.py

Each fit minimises the largest error that the polynomial causes in the function that uses it. Coefficients are
rounded one at a time, lowest power first, and the rest are refitted to absorb that rounding. Needs mpmath.
"""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np
from numpy.typing import NDArray

INCLUDE = Path(__file__).resolve().parents[1] / "backends" / "c" / "include"
NODES = 240

Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A polynomial P that makes weight(x) * |P(x) - target(x)| small on an interval."""

    target: Function
    weight: Function
    interval: tuple[float, float]
    terms: dict[str, int]  # by the suffix of the table in the headers


def series(function: Function, leading: Function, factor: Function, limits: tuple[float, float], **terms: int) -> Fit:
    """Fit function(x) = leading(x) + factor(x) * P(x) for relative error."""
    return Fit(lambda x: (function(x) - leading(x)) / factor(x), lambda x: abs(factor(x) / function(x)), limits, terms)


def odd(function: Function, limit: float, leading: Function = lambda x: x, power: int = 3, **terms: int) -> Fit:
    """Fit function(x) = leading(x) + x**power * P(x**2) for relative error."""
    return series(
        lambda z: function(mp.sqrt(z)),
        lambda z: leading(mp.sqrt(z)),
        lambda z: mp.sqrt(z) ** power,
        (0, limit**2),
        **terms,
    )


def even(function: Function, limit: float, **terms: int) -> Fit:
    """Fit function(x) = 1 + x**2 * P(x**2) for relative error."""
    return odd(function, limit, lambda x: 1, 2, **terms)


def erf_tail(limit: float, tolerance: float, **terms: int) -> Fit:
    """Fit erfc(1 + t) = P(t)**8 for absolute error. The weight is a secant because erfc falls to the tolerance."""

    def root(t: mp.mpf, shift: float = 0) -> mp.mpf:
        return mp.root(mp.erfc(1 + t) + shift, 8)

    return Fit(root, lambda t: tolerance / (root(t, tolerance) - root(t)), (0, limit - 1), terms)


def log_ratio(s: mp.mpf) -> mp.mpf:
    return 2 * mp.atanh(s)


HALF_LN2 = 0.3467
MANTISSA = (-0.2929, 0.4143)  # [sqrt(1/2), sqrt(2)] - 1
RATIO = 0.1716  # the largest |m - 1| / (m + 1) there

FITS = [
    ("exp", series(mp.exp, lambda r: 1, lambda r: r, (-HALF_LN2, HALF_LN2), f32=5, f64=11)),
    ("exp2", series(lambda r: 2**r, lambda r: 1, lambda r: r, (-0.5, 0.5), f32=5, f64=11)),
    ("expm1", series(mp.expm1, lambda r: r, lambda r: r * r, (-HALF_LN2, HALF_LN2), f32=5, f64=11)),
    ("sinh", odd(mp.sinh, HALF_LN2, f32=3, f64=5)),
    ("cosh", even(mp.cosh, HALF_LN2, f32=3, f64=5)),
    ("tanh", odd(mp.tanh, HALF_LN2 / 2, f32=2, f64=6)),
    ("log", series(mp.log1p, lambda f: f, lambda f: f * f, MANTISSA, f32=8)),
    ("log", odd(log_ratio, RATIO, lambda s: 2 * s, f64=7)),
    ("pow_log2", odd(lambda s: log_ratio(s) / mp.ln2, RATIO, lambda s: 0, 1, f32=5)),
    ("pow_log", odd(log_ratio, RATIO, lambda s: 2 * s + 2 * s**3 / 3, 5, f64=7)),
    ("pow_exp2", series(lambda r: 2**r, lambda r: 1, lambda r: r, (-0.5, 0.5), f32=6)),
    ("cbrt", series(lambda f: mp.cbrt(1 + f), lambda f: 0, lambda f: 1, MANTISSA, f32=3, f64=6)),
    ("sin", odd(mp.sin, 0.81, f32=3)),  # past pi/4, since float32 picks the quadrant of a large angle loosely
    ("cos", even(mp.cos, 0.81, f32=3)),
    ("sin", odd(mp.sin, 0.7854, f64=6)),
    ("cos", even(mp.cos, 0.7854, f64=6)),
    ("asin", odd(mp.asin, 0.5, f32=5, f64=12)),
    ("atan", odd(mp.atan, 1, f32=8, f64=19)),
    ("erf", odd(mp.erf, 1, power=1, f32=6, f64=12)),
    ("erf_tail", erf_tail(4, 2**-25, f32=7)),
    ("erf_tail", erf_tail(6, 2**-54, f64=18)),
]


def minimax(basis: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lawson's iteration: least squares, reweighted towards the nodes with the largest errors."""
    emphasis = np.ones(len(values))
    for _ in range(300):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root)[0]
        emphasis *= np.abs(values - basis @ solution)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def solve(fit: Fit, terms: int, rounded: type[np.floating]) -> tuple[list[np.floating], float]:
    """Return the coefficients, lowest power first, and the largest weighted error."""
    low, high = fit.interval
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    weights = [fit.weight(x) for x in nodes]
    residual = mp.matrix([w * fit.target(x) for x, w in zip(nodes, weights, strict=True)])
    # Highest power first, so that the leading columns of q always span the powers that are still free.
    powers = mp.matrix([[w * x**k for k in reversed(range(terms))] for x, w in zip(nodes, weights, strict=True)])
    q, r = mp.qr(powers, mode="skinny")
    coefficients = []
    for last in reversed(range(terms)):
        free = q[:, : last + 1]
        projection = free.T * residual
        # What least squares leaves is as small as the final error, so float64 is enough from here on.
        step = minimax(np.array(free.tolist(), float), np.array(list(residual - free * projection), float))
        coefficients.append(rounded(float((projection[last] + step[last]) / r[last, last])))
        residual -= powers[:, last] * float(coefficients[-1])
    return coefficients, float(mp.norm(residual, mp.inf))


def main() -> None:
    mp.mp.dps = 60
    for name, fit in FITS:
        for suffix, terms in fit.terms.items():
            header = INCLUDE / f"fusee_math_{suffix}.h"
            text = header.read_text()
            table = re.search(rf"static const (float|double) fz_{name}_poly_{suffix}\[\] = \{{([^}}]*)\}}", text)
            if table is None:
                raise SystemExit(f"{header.name} has no table for {name}")
            single = table[1] == "float"
            coefficients, error = solve(fit, terms, np.float32 if single else np.float64)
            literals = " ".join(str(c) + ("f," if single else ",") for c in coefficients)
            body = textwrap.fill(literals, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
            header.write_text(f"{text[: table.start(2)]}\n{body}\n{text[table.end(2) :]}")
            print(f"{name}_{suffix}: {terms} terms, error 2**{np.log2(error):.1f}")


if __name__ == "__main__":
    main()
