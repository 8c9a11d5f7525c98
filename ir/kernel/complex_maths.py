"""Scalar functions of complex numbers, on pairs of real values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.kernel.compositions import Value


class Complex(NamedTuple):
    real: Value
    imag: Value


def choose(condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(condition.choose(a.real, b.real), condition.choose(a.imag, b.imag))


def _isnan(z: Complex) -> Value:
    return z.real.isnan() | z.imag.isnan()


def _equal(a: Complex, b: Complex) -> Value:
    return a.real.equal(b.real) & a.imag.equal(b.imag)


def _before(a: Complex, b: Complex, comparison: str) -> Value:
    """NumPy orders complex numbers by their real parts first."""
    decided = (a.real < b.real) & ~a.imag.isnan() & ~b.imag.isnan()
    return decided | (a.real.equal(b.real) & a.imag.call(comparison, a.imag, b.imag))


def _multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _divide(a: Complex, b: Complex) -> Complex:
    """Smith's method: dividing through by the larger part of `b` avoids overflow."""
    wide = abs(b.real) >= abs(b.imag)
    large, small = wide.choose(b.real, b.imag), wide.choose(b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = wide.choose(a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = wide.choose(a.imag - a.real * ratio, a.imag * ratio - a.real)
    by_zero = Complex(a.real / abs(b.real), a.imag / abs(b.imag))
    return choose(b.real.equal(0) & b.imag.equal(0), by_zero, Complex(real * scale, imag * scale))


def _scaled(z: Complex, factor: float) -> Complex:
    return Complex(z.real * factor, z.imag * factor)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _product(size: Value, factor: Value) -> Value:
    """`size * factor`, in which an exact zero stays zero against an infinity or a NaN."""
    return factor.equal(0).choose(factor * size.const(1).copysign(size), size.equal(0).choose(size, size * factor))


def _exp(z: Complex) -> Complex:
    size = z.real.exp()
    return Complex(_product(size, z.imag.cos()), _product(size, z.imag.sin()))


def _expm1(z: Complex) -> Complex:
    half = (z.imag * 0.5).sin()
    return Complex(z.real.expm1() * z.imag.cos() - 2 * half * half, z.real.exp() * z.imag.sin())


def _log(z: Complex) -> Complex:
    size = z.real.hypot(z.imag)
    large, small = abs(z.real).maximum(abs(z.imag)), abs(z.real).minimum(abs(z.imag))
    near_one = 0.5 * ((large - 1) * (large + 1) + small * small).log1p()
    return Complex(((size > 0.71) & (size < 1.73)).choose(near_one, size.log()), z.imag.arctan2(z.real))


def _sqrt(z: Complex) -> Complex:
    x, y = z
    huge = abs(x).maximum(abs(y)) > 1
    scale = huge.choose(x.const(0.25), x.const(16.0))
    root = (0.5 * (abs(x * scale) + (x * scale).hypot(y * scale))).sqrt() * huge.choose(x.const(2.0), x.const(0.25))
    other = root.equal(0).choose(0, abs(y) / (2 * root))
    result = choose(x >= 0, Complex(root, other.copysign(y)), Complex(other, root.copysign(y)))
    return choose(y.isinf(), Complex(x.const(np.inf), y), result)


def _sinh(z: Complex) -> Complex:
    return Complex(_product(z.real.sinh(), z.imag.cos()), _product(z.real.cosh(), z.imag.sin()))


def _cosh(z: Complex) -> Complex:
    return Complex(_product(z.real.cosh(), z.imag.cos()), _product(z.real.sinh(), z.imag.sin()))


def _tanh(z: Complex) -> Complex:
    x, y = z
    sinh, cos = x.sinh(), y.cos()
    below = sinh * sinh + cos * cos
    far = Complex(x.const(1).copysign(x), _product(4 * (-2 * abs(x)).exp(), y.sin() * cos))
    return choose(abs(x) > 20, far, Complex(sinh * x.cosh() / below, y.equal(0).choose(y, y.sin() * cos / below)))


def _arcsin(z: Complex) -> Complex:
    """Kahan's formulas, which keep the branch cuts' signed zeros."""
    below, above = _sqrt(Complex(1 - z.real, -z.imag)), _sqrt(Complex(1 + z.real, z.imag))
    real = z.real.arctan2(below.real * above.real - below.imag * above.imag)
    return Complex(real, (below.real * above.imag - below.imag * above.real).arcsinh())


def _arccos(z: Complex) -> Complex:
    below, above = _sqrt(Complex(1 - z.real, -z.imag)), _sqrt(Complex(1 + z.real, z.imag))
    return Complex(2 * below.real.arctan2(above.real), (above.real * below.imag - above.imag * below.real).arcsinh())


def _arccosh(z: Complex) -> Complex:
    below, above = _sqrt(Complex(z.real - 1, z.imag)), _sqrt(Complex(z.real + 1, z.imag))
    return Complex((below.real * above.real + below.imag * above.imag).arcsinh(), 2 * below.imag.arctan2(above.real))


def _arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    real = 0.25 * (4 * x / ((1 - x) * (1 - x) + y * y)).log1p()
    return Complex(real.copysign(z.real), 0.5 * (2 * y).arctan2((1 - x) * (1 + x) - y * y))


def _power(a: Complex, b: Complex) -> Complex:
    zero, one = a.real.const(0), a.real.const(1)
    of_zero = (b.real > 0).choose(zero, a.real.const(np.nan))
    result = choose(a.real.equal(0) & a.imag.equal(0), Complex(of_zero, of_zero), _exp(_multiply(b, _log(a))))
    for exponent, special in [(0, Complex(one, zero)), (1, a), (2, _multiply(a, a))]:
        result = choose(b.real.equal(exponent) & b.imag.equal(0), special, result)
    return result


def _sign(z: Complex) -> Complex:
    size = z.real.hypot(z.imag)
    return Complex(size.equal(0).choose(0, z.real / size), size.equal(0).choose(0, z.imag / size))


COMPLEX: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "negative": lambda z: Complex(-z.real, -z.imag),
    "conjugate": lambda z: Complex(z.real, -z.imag),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "absolute": lambda z: z.real.hypot(z.imag),
    "sign": _sign,
    "rint": lambda z: Complex(z.real.rint(), z.imag.rint()),
    "where": choose,
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "less": lambda a, b: _before(a, b, "less"),
    "less_equal": lambda a, b: _before(a, b, "less_equal"),
    "greater": lambda a, b: _before(b, a, "less"),
    "greater_equal": lambda a, b: _before(b, a, "less_equal"),
    "maximum": lambda a, b: choose(_isnan(a) | _before(b, a, "less_equal"), a, b),
    "minimum": lambda a, b: choose(_isnan(a) | _before(a, b, "less_equal"), a, b),
    "fmax": lambda a, b: choose(_isnan(b) | _before(b, a, "less_equal"), a, b),
    "fmin": lambda a, b: choose(_isnan(b) | _before(a, b, "less_equal"), a, b),
    "isnan": _isnan,
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "log1p": lambda z: _log(Complex(z.real + 1, z.imag)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": lambda z: _over_i(_arctanh(_times_i(z))),
    "arcsinh": lambda z: _times_i(_arcsin(_over_i(z))),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
