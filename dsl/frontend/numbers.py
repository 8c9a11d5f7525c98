"""Python's built-in functions of numbers, and the rest of `math` and `cmath`, for traced scalars."""

from __future__ import annotations

import bisect
import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.frontend import branches, calls, library
from fusee.frontend.reader import made
from fusee.functions.checks import check
from fusee.functions.python_numbers import check_fits
from fusee.functions.ragged import Ragged, as_array
from fusee.ir.dtypes import C128, F64, I64
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, elementwise, lift
from fusee.tracing.scalars import Scalar, replayed
from fusee.tracing.tracer import Tracer, by_case, has_several_dtypes, is_python_number, known_value, weak


def _is_unknown(x: Any) -> bool:
    if type(x) in (list, tuple):
        return any(map(_is_unknown, x))
    return type(x) is Ragged or (type(x) is Tracer and known_value(x) is None)


def _replaces(*functions: Any) -> Callable[[Callable[..., Any]], None]:
    """For a call with a value that only the compiled program will know."""

    def register(traced: Callable[..., Any]) -> None:
        for function in functions:

            def call(*args: Any, _function: Any = function, **kwargs: Any) -> Any:
                if any(map(has_several_dtypes, args)):
                    return by_case(functools.partial(calls.REPLACEMENTS[_function], **kwargs), *args)
                if _is_unknown([*args, *kwargs.values()]):
                    return traced(*args, **kwargs)
                if _function is pow and Scalar in map(type, args) and len(args) == 3:
                    return replayed(pow, *args)
                return calls.as_it_is(_function)(*args, **kwargs)

            calls.REPLACEMENTS[function] = call

    return register


def _scalar(x: Any) -> Tracer:
    if lift(x).ndim:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    return lift(x)


def _whole(x: Any, rounded: Any = np.trunc) -> Tracer:
    x = _scalar(x)
    if x.dtype.kind == "c":
        raise TypeError("can't convert complex to int")
    if x.dtype.kind not in "biu":
        check(~np.isnan(x), "cannot convert float NaN to integer", ValueError)
        x = rounded(converted(x, F64))
    if x.dtype.kind == "f" or x.dtype == np.uint64:
        check_fits(converted(x, F64))
    return weak(converted(x, I64))


def _index(x: Any) -> Tracer:
    if _scalar(x).dtype.kind not in "biu":
        raise TypeError(f"'{lift(x).dtype}' object cannot be interpreted as an integer")
    return _whole(x)


def _float(x: Any) -> Tracer:
    if _scalar(x).dtype.kind == "c" and is_python_number(lift(x)):
        raise TypeError("float() argument must be a string or a real number, not 'complex'")
    return weak(converted(_scalar(x), F64))


def _complex(real: Any = 0, imag: Any = None) -> Tracer:
    if imag is None or np.iscomplexobj(real) or np.iscomplexobj(imag):
        return weak(converted(_scalar(real), C128) if imag is None else converted(_scalar(real), C128) + 1j * imag)
    return weak(elementwise("complex", _float(real), _float(imag)))


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _whole(number, np.rint)
    if not is_python_number(lift(number)):
        return np.round(number, ndigits)
    return (
        _library("round_float")(number, operator.index(ndigits))
        if number.dtype.kind == "f"
        else weak(np.round(number, ndigits))
    )


def _sorted(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    if type(items) is Tracer and items.ndim == 1 and key is None:
        return made(list(np.sort(items[::-1], stable=True)[::-1] if reverse else np.sort(items, stable=True)))
    return _library("sorted_items")(items, key=key, reverse=reverse)


def _library(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: calls.callee(getattr(library, name))(*args, **kwargs)


@dispatch.implements(np.ufunc.reduceat)
def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    rows, starts = np.moveaxis(as_array(array), axis, 0), as_array(indices).astype(I64, casting="same_kind")
    dtype = dtype or ufunc.reduce(np.ones(1, rows.dtype)).dtype
    return dispatch.into(out, np.moveaxis(_library("reduce_segments")(ufunc, rows, starts, dtype), 0, axis))


_replaces(int, math.trunc)(_whole)
_replaces(math.floor)(lambda x: _whole(x, np.floor))
_replaces(math.ceil)(lambda x: _whole(x, np.ceil))
_replaces(operator.index)(_index)
_replaces(float)(_float)
_replaces(complex)(_complex)
_replaces(bool)(branches.truth)
_replaces(round)(_round)
_replaces(divmod)(lambda a, b: (a // b, a % b))
_replaces(pow)(
    lambda base, exp, mod=None: base**exp if mod is None else _library("power_modulo")(*map(_index, (base, exp, mod)))
)

_replaces(bisect.bisect_left)(_library("bisect_left"))
_replaces(bisect.bisect_right)(_library("bisect_right"))
_replaces(sorted)(_sorted)

for _name in "gcd lcm factorial comb perm isqrt".split():
    _replaces(getattr(math, _name))(lambda *args, _name=_name: _library(_name)(*map(_index, args)))
for _name in "fsum prod dist sumprod hypot isclose remainder ulp modf frexp ldexp".split():
    if hasattr(math, _name):
        _replaces(getattr(math, _name))(_library(_name))
for _name in "exp log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh isnan isinf isfinite".split():
    _replaces(getattr(cmath, _name))(lambda z, _name=_name: weak(getattr(np, _name)(_complex(z))))
_replaces(cmath.log)(
    lambda z, *base: weak(np.log(_complex(z)) / np.log(_complex(*base)) if base else np.log(_complex(z)))
)
_replaces(cmath.phase)(lambda z: weak(np.angle(_complex(z))))
_replaces(cmath.polar)(lambda z: (abs(_complex(z)), weak(np.angle(_complex(z)))))
_replaces(cmath.rect)(lambda r, phi: _complex(r * np.cos(_float(phi)), r * np.sin(_float(phi))))
_replaces(cmath.isclose)(_library("isclose"))
