"""The scalar functions: one record each, under NumPy's name for it.

A backend spells a function in its table, unless `kernel/compositions.py` builds it from others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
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
_ufuncs("equal not_equal less less_equal greater greater_equal", "biufc", CHEAP, _boolean)
_ufuncs("isnan isinf isfinite", "fc", CHEAP, _boolean)
_ufuncs("signbit", "f", CHEAP, _boolean)
_ufuncs("exp exp2 expm1 log log2 log10 log1p", "fc", TRANSCENDENTAL)
_ufuncs("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh", "fc", TRANSCENDENTAL)
_ufuncs("arctan2 hypot cbrt logaddexp logaddexp2", "f", TRANSCENDENTAL)
_define("power", 2, "iufc", _power, 2 * TRANSCENDENTAL)
_define("erf", 1, "f", _erf, TRANSCENDENTAL)
_define("where", 3, "biufc", np.where)
_define("real", 1, "c", np.real, 0, dtypes.real_part)
_define("imag", 1, "c", np.imag, 0, dtypes.real_part)
_define("complex", 2, "f", _complex, 0, lambda dtype: np.result_type(dtype, np.complex64))

REDUCTIONS = ("add", "multiply", "maximum", "minimum")
