"""The scalar functions: one record each, under NumPy's name for it.

A backend spells a function in its table, unless `kernel/compositions.py` builds it from others.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, DType

# Rough cost of one element, in additions.
CHEAP, DIVISION, TRANSCENDENTAL = 1, 6, 25


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    name: str
    arity: int
    kinds: str  # the dtype kinds that its operands may have
    reference: Callable[..., Any]
    cost: int = CHEAP
    result: Callable[[DType], DType] = lambda dtype: dtype
    # The derivative by each operand, as a formula of the operands and the result. None is zero.
    partials: tuple[Callable[..., Any] | None, ...] | None = None

    def __repr__(self) -> str:
        return self.name


FUNCTIONS: dict[str, ScalarFunction] = {}


def _define(name: str, arity: int, kinds: str, reference: Callable[..., Any], *rest: Any) -> None:
    FUNCTIONS[name] = ScalarFunction(name, arity, kinds, reference, *rest)


def _ufuncs(names: str, kinds: str, *rest: Any) -> None:
    for name in names.split():
        ufunc = getattr(np, name)
        _define(name, ufunc.nin, kinds, ufunc, *rest)


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def _power(base: Any, exponent: Any) -> Any:
    if exponent.ndim:  # NumPy takes a square root for a 0.5 that has no stride, and only a scalar should get that
        exponent = np.broadcast_arrays(base, exponent)[1].copy()
    # A separate assertion rejects negative integer exponents, and NumPy would raise before it.
    return np.power(base, np.maximum(exponent, 0) if exponent.dtype.kind == "i" else exponent)


def _in_math(name: str, x: Any) -> Any:
    """With C's answers where Python raises."""

    def one(value: float) -> float:
        try:
            return float(getattr(math, name)(value))
        except (OverflowError, ValueError):
            return (
                math.inf
                if name == "lgamma" or value > 0
                else math.copysign(math.inf, value)
                if abs(value) < 1
                else math.nan
            )

    return np.vectorize(one, otypes=[np.float64])(x).astype(x.dtype)


def _boolean(_: DType) -> DType:
    return BOOL


_ufuncs("add multiply maximum minimum fmax fmin", "biufc")
_ufuncs("subtract negative sign", "iufc")
_ufuncs("absolute", "biufc", CHEAP, dtypes.real_part)
_ufuncs("divide sqrt", "fc", DIVISION)
_ufuncs("floor_divide remainder fmod", "iuf", TRANSCENDENTAL)
_ufuncs("floor ceil trunc copysign nextafter", "f")
_ufuncs("rint", "fc")
_ufuncs("conjugate", "c")
_ufuncs("bitwise_and bitwise_or bitwise_xor invert", "biu")
_ufuncs("left_shift right_shift", "iu")
_ufuncs("gcd", "u", 2 * TRANSCENDENTAL)
_ufuncs("equal not_equal less less_equal greater greater_equal", "biufc", CHEAP, _boolean)
_ufuncs("isnan isinf isfinite", "fc", CHEAP, _boolean)
_ufuncs("signbit", "f", CHEAP, _boolean)
_ufuncs("exp exp2 expm1 log log2 log10 log1p", "fc", TRANSCENDENTAL)
_ufuncs("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", "fc", TRANSCENDENTAL)
_ufuncs("arctan2 hypot cbrt logaddexp logaddexp2", "f", TRANSCENDENTAL)
_define("power", 2, "iufc", _power, 2 * TRANSCENDENTAL)
_define("erf", 1, "f", _erf, TRANSCENDENTAL)
for _name in ("erfc", "gamma", "lgamma"):
    _define(_name, 1, "f", functools.partial(_in_math, _name), 2 * TRANSCENDENTAL)
_define("where", 3, "biufc", np.where)
_define("real", 1, "c", np.real, 0, dtypes.real_part)
_define("imag", 1, "c", np.imag, 0, dtypes.real_part)
_define("complex", 2, "f", _complex, 0, lambda dtype: np.result_type(dtype, np.complex64))


def _partials(name: str, *partials: Callable[..., Any] | None) -> None:
    FUNCTIONS[name] = replace(FUNCTIONS[name], partials=partials)


def _share(mine: Any, other: Any, out: Any) -> Any:
    """Of a maximum or a minimum. A tie is shared."""
    return mine.equal(out).weight(out) * (1 - 0.5 * other.equal(out).weight(out))


def _nonzero(x: Any) -> Any:
    return x.equal(0).where(1, x)


def _slope_of_power(base: Any, exponent: Any, _: Any) -> Any:
    is_flat = base.equal(0).bitwise_and(exponent.equal(0))
    return exponent * is_flat.where(1, base).power(exponent - 1)


def digamma(x: Any) -> Any:
    """By reflection, then ten steps of its recurrence, and then the asymptotic series."""
    is_negative = x.less(0)
    z, turn = is_negative.where(1 - x, x), math.pi * is_negative.where(x - x.rint(), 0.5)
    far = z + 10
    square, series = 1 / (far * far), 0
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * square
    result = far.log() - 0.5 / far - series - sum(1 / (z + step) for step in reversed(range(10)))
    return is_negative.where(result - math.pi / turn.tan(), result)


_LN2, _LN10 = math.log(2), math.log(10)
_partials("add", lambda a, b, y: 1, lambda a, b, y: 1)
_partials("subtract", lambda a, b, y: 1, lambda a, b, y: -1)
_partials("multiply", lambda a, b, y: b, lambda a, b, y: a)
_partials("divide", lambda a, b, y: 1 / b, lambda a, b, y: -y / b)
_partials("negative", lambda x, y: -1)
_partials("absolute", lambda x, y: x.sign())
_partials("sqrt", lambda x, y: 0.5 / y)
_partials("cbrt", lambda x, y: (1 / 3) / (y * y))
_partials("remainder", lambda a, b, y: 1, lambda a, b, y: -a.floor_divide(b))
_partials("fmod", lambda a, b, y: 1, lambda a, b, y: ((y - a) / b).rint())
_partials("copysign", lambda a, b, y: a.sign() * y.sign(), None)
_partials("nextafter", lambda a, b, y: 1, None)
_partials("exp", lambda x, y: y)
_partials("exp2", lambda x, y: y * _LN2)
_partials("expm1", lambda x, y: x.exp())
_partials("log", lambda x, y: 1 / x)
_partials("log2", lambda x, y: (1 / _LN2) / x)
_partials("log10", lambda x, y: (1 / _LN10) / x)
_partials("log1p", lambda x, y: 1 / (1 + x))
_partials("sin", lambda x, y: x.cos())
_partials("cos", lambda x, y: -x.sin())
_partials("tan", lambda x, y: 1 + y * y)
_partials("arcsin", lambda x, y: 1 / ((1 - x) * (1 + x)).sqrt())
_partials("arccos", lambda x, y: -1 / ((1 - x) * (1 + x)).sqrt())
_partials("arctan", lambda x, y: 1 / (1 + x * x))
_partials("sinh", lambda x, y: x.cosh())
_partials("cosh", lambda x, y: x.sinh())
_partials("tanh", lambda x, y: (1 - y) * (1 + y))
_partials("arcsinh", lambda x, y: 1 / y.cosh())
_partials("arccosh", lambda x, y: 1 / ((x - 1).sqrt() * (x + 1).sqrt()))
_partials("arctanh", lambda x, y: 1 / ((1 - x) * (1 + x)))
_partials("erf", lambda x, y: (2 / math.sqrt(math.pi)) * (-x * x).exp())
_partials("erfc", lambda x, y: (-2 / math.sqrt(math.pi)) * (-x * x).exp())
_partials("gamma", lambda x, y: y * digamma(x))
_partials("lgamma", lambda x, y: digamma(x))
_partials("arctan2", lambda a, b, y: b / _nonzero(a * a + b * b), lambda a, b, y: -a / _nonzero(a * a + b * b))
_partials("hypot", lambda a, b, y: a / _nonzero(y), lambda a, b, y: b / _nonzero(y))
_partials("logaddexp", lambda a, b, y: (a - y).exp(), lambda a, b, y: (b - y).exp())
_partials("logaddexp2", lambda a, b, y: (a - y).exp2(), lambda a, b, y: (b - y).exp2())
_partials("power", _slope_of_power, lambda a, b, y: y * _nonzero(a).log())
for _name in ("maximum", "minimum", "fmax", "fmin"):
    _partials(_name, _share, lambda a, b, y: _share(b, a, y))
for _name in ("sign", "floor", "ceil", "trunc", "rint", "floor_divide"):
    _partials(_name)

REDUCTIONS = ("add", "multiply", "maximum", "minimum")


def complex_cost(cost: int) -> int:
    """A complex function is several real ones, with their edge cases."""
    return cost if cost < DIVISION else 8 * cost
