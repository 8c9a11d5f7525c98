"""Scalar functions of complex numbers, on pairs of real values. Infinities, NaN and zeros follow C99."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.kernel.compositions import Value
from fusee.ir.kernel.expr import Const

_MULTIPLIED_OUT = 100  # NumPy's limit on a whole exponent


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


def _near_overflow(x: Value) -> Value:
    """Whether e**x may overflow although its product with a sine doesn't. It is then taken as two factors."""
    return x > math.log(np.finfo(x.dtype).max) - 1


def _exp(z: Complex) -> Complex:
    x, y = z
    is_split = _near_overflow(x)
    size = is_split.choose(0.5 * x, x).exp()
    rest = is_split.choose(size, 1)
    result = Complex(size * y.cos() * rest, y.equal(0).choose(y, size * y.sin() * rest))
    no_angle = Complex(size, (x < 0).choose(size.copysign(y), np.nan))
    return choose(x.isinf() & ~y.isfinite(), no_angle, result)


def _expm1(z: Complex) -> Complex:
    half = (z.imag * 0.5).sin()
    return Complex(z.real.expm1() * z.imag.cos() - 2 * half * half, z.real.exp() * z.imag.sin())


def _log_size(z: Complex) -> Value:
    """log |z|, even where |z| overflows or is subnormal."""
    large, limits = abs(z.real).maximum(abs(z.imag)), np.finfo(z.real.dtype)
    is_huge, is_tiny, const = large > limits.max / 2, large < limits.tiny, large.const
    scale = is_huge.choose(0.5, is_tiny.choose(const(2.0**64), 1))
    correction = is_huge.choose(math.log(2), is_tiny.choose(const(-64 * math.log(2)), 0))
    return (z.real * scale).hypot(z.imag * scale).log() + correction


def _log(z: Complex) -> Complex:
    large, small = abs(z.real).maximum(abs(z.imag)), abs(z.real).minimum(abs(z.imag))
    excess = (large - 1) * (large + 1) + small * small
    size = ((excess > -0.5) & (excess < 2)).choose(0.5 * excess.log1p(), _log_size(z))
    return Complex(size, z.imag.arctan2(z.real))


def _sqrt(z: Complex) -> Complex:
    x, y = z
    huge = abs(x).fmax(abs(y)) > 1
    scale = huge.choose(x.const(0.25), x.const(16.0))
    root = (0.5 * (abs(x * scale) + (x * scale).hypot(y * scale))).sqrt() * huge.choose(x.const(2.0), x.const(0.25))
    other = root.equal(0).choose(0, abs(y) / (2 * root))
    result = choose(x >= 0, Complex(root, other.copysign(y)), Complex(other, root.copysign(y)))
    return choose(y.isinf(), Complex(x.const(np.inf), y), result)


def _hyperbolic(x: Value) -> tuple[Value, Value, Value]:
    """sinh(x) and cosh(x), each short of a common factor, which is the third."""
    is_split = _near_overflow(abs(x))
    part = is_split.choose(0.5 * x, x)
    return part.sinh(), part.cosh(), is_split.choose(2 * part.cosh(), 1)


def _sinh(z: Complex) -> Complex:
    (x, y), (sinh, cosh, rest) = z, _hyperbolic(z.real)
    real = ((x.equal(0) | x.isinf()) & ~y.isfinite()).choose(x, sinh * y.cos() * rest)
    return Complex(real, y.equal(0).choose(y, cosh * y.sin() * rest))


def _cosh(z: Complex) -> Complex:
    (x, y), (sinh, cosh, rest) = z, _hyperbolic(z.real)
    imag = y.equal(0).choose((x < 0).choose(-y, x.equal(0).choose(x * y, y)), sinh * y.sin() * rest)
    has_no_angle = ~y.isfinite()
    real = (x.isinf() & has_no_angle).choose(np.inf, cosh * y.cos() * rest)
    return Complex(real, (x.equal(0) & has_no_angle).choose(0, imag))


def _tanh(z: Complex) -> Complex:
    x, y = z
    sinh, cos, one = x.sinh(), y.cos(), x.const(1).copysign(x)
    below, turn = sinh * sinh + cos * cos, y.sin() * cos
    near = Complex(x.equal(0).choose(x, sinh * x.cosh() / below), y.equal(0).choose(y, turn / below))
    result = choose((abs(x) > 20) & y.isfinite(), Complex(one, 4 * turn * (-2 * abs(x)).exp()), near)
    return choose(x.isinf() & ~y.isfinite(), Complex(one, x.const(0).copysign(y)), result)


def _is_far(z: Complex) -> Value:
    """Whether 1 is lost beside z, so that the inverse functions have reached their asymptotes."""
    return abs(z.real).fmax(abs(z.imag)) > 1 / np.finfo(z.real.dtype).eps


def _arcsin(z: Complex) -> Complex:
    """Kahan's formulas, which keep the branch cuts' signed zeros."""
    x, y = z
    below, above = _sqrt(Complex(1 - x, -y)), _sqrt(Complex(1 + x, y))
    across = _is_far(z).choose(abs(y), below.real * above.real - below.imag * above.imag)
    imag = _stretch(z, below.real * above.imag - below.imag * above.real)
    return Complex(x.equal(0).choose(x, x.arctan2(across)), imag.copysign(y))


def _stretch(z: Complex, sinh: Value) -> Value:
    """The size of the hyperbolic part of an inverse sine or cosine of z, given its sinh."""
    return _is_far(z).choose(_log_size(z) + math.log(2), abs(sinh).arcsinh())


def _arccos(z: Complex) -> Complex:
    x, y = z
    below, above = _sqrt(Complex(1 - x, -y)), _sqrt(Complex(1 + x, y))
    real = _is_far(z).choose(abs(y).arctan2(x), 2 * below.real.arctan2(above.real))
    imag = _stretch(z, above.real * below.imag - above.imag * below.real)
    return Complex(x.equal(0).choose(math.pi / 2, real), imag.copysign(-y))


def _arccosh(z: Complex) -> Complex:
    turned = _arccos(z)
    return Complex(abs(turned.imag), turned.real.copysign(z.imag))


def _arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    real = 0.25 * (4 * x / ((1 - x) * (1 - x) + y * y)).log1p()
    at_pole = x.equal(1) & (abs(y) < np.finfo(x.dtype).eps)  # where y * y may underflow
    real = at_pole.choose(0.5 * (math.log(2) - abs(y).log()), real)
    near = Complex(x.equal(0).choose(x, real), 0.5 * (2 * y).arctan2((1 - x) * (1 + x) - y * y))
    half = (0.5 * x).hypot(0.5 * y)
    quarter_turn = (y.isnan() | (x.isnan() & y.isfinite())).choose(np.nan, x.const(math.pi / 2).copysign(y))
    result = choose(_is_far(z), Complex(half.isinf().choose(0, 0.25 * x / half / half), quarter_turn), near)
    return Complex(result.real.copysign(z.real), result.imag)


def _small_whole(z: Complex) -> int | None:
    """The exponent, if it is a constant that NumPy would multiply out."""
    real, imag = z.real.expr, z.imag.expr
    if not (isinstance(real, Const) and isinstance(imag, Const)) or imag.value != 0:
        return None
    return int(real.value) if abs(real.value) < _MULTIPLIED_OUT and real.value % 1 == 0 else None


def _whole_power(z: Complex, exponent: int) -> Complex:
    """By squaring, in NumPy's order. It starts from one, which makes a NaN of an infinity, except for two exponents."""
    result = one = Complex(z.real.const(1), z.real.const(0))
    if exponent == -1:
        return _divide(one, z)
    if exponent == 3:
        return _multiply(z, _multiply(z, z))
    for bit in reversed(f"{abs(exponent):b}"):
        result = _multiply(result, z) if bit == "1" else result
        z = _multiply(z, z)
    return result if exponent > 0 else _divide(one, result)


def _power(a: Complex, b: Complex) -> Complex:
    zero, one = a.real.const(0), a.real.const(1)
    of_zero = (b.real > 0).choose(zero, a.real.const(np.nan))
    usual = _whole_power(a, whole) if (whole := _small_whole(b)) else _exp(_multiply(b, _log(a)))
    result = choose(a.real.equal(0) & a.imag.equal(0), Complex(of_zero, of_zero), usual)
    for exponent, special in [(0, Complex(one, zero)), (1, a), (2, _multiply(a, a))]:
        result = choose(b.real.equal(exponent) & b.imag.equal(0), special, result)
    return result


def _sign(z: Complex) -> Complex:
    size = z.real.hypot(z.imag)

    def share(part: Value, other: Value) -> Value:
        if_infinite = part.isinf().choose(other.isinf().choose(np.nan, part.sign()), 0)
        return size.equal(0).choose(0, (part.isinf() | other.isinf()).choose(if_infinite, part / size))

    return Complex(share(z.real, z.imag), share(z.imag, z.real))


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
