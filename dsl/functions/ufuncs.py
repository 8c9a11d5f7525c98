"""Ufuncs and the other elementwise functions."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusee.functions import callbacks, float_errors, indexing, reductions, versions
from fusee.functions.checks import check
from fusee.functions.slopes import with_slope_of
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F64, I64, U64, DType
from fusee.ir.errors import ShapeError, UnsupportedError
from fusee.ir.scalar import FUNCTIONS
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.methods import OWN_FUNCTIONS
from fusee.tracing.operands import broadcast_shape, converted, copied, elementwise, lift
from fusee.tracing.promotion import common_type, operand, promoted, promotion_type
from fusee.tracing.scalars import Scalar, answer
from fusee.tracing.tracer import (
    Tracer,
    as_read_only,
    as_scalar,
    bits_of,
    from_node,
    is_scalar,
    is_weak,
    is_writeable,
    node_of,
    order_of,
    part_of,
)

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

# Ufuncs that aren't in the IR's table, as functions of operands that have the loop's dtypes.
COMPOSED: dict[str, Callable[..., Any]] = {}


@functools.lru_cache(4096)
def _loop_types(ufunc: np.ufunc, types: tuple[Any, ...], dtype: Any, casting: str) -> tuple[DType, ...]:
    signature = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    return tuple(map(dtypes.supported, ufunc.resolve_dtypes(types, casting=casting, **signature)))


def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    casting: str = "same_kind",
    order: str = "K",
    dtype: Any = None,
    subok: bool = True,
) -> Any:
    if len(inputs) > ufunc.nin:
        inputs, out = inputs[: ufunc.nin], (*inputs[ufunc.nin :], *[None] * (ufunc.nargs - len(inputs)))
    name, operands = ufunc.__name__, list(map(operand, inputs))
    outs = [None] * ufunc.nout if out is None else list(out) if isinstance(out, tuple) else [out]
    if name in COMPARISONS:
        operands = _comparable(*operands)
    types = (*map(promotion_type, operands), *(None if x is None else dispatch.writable(x).dtype for x in outs))
    loop = _loop_types(ufunc, types, None if dtype is None else np.dtype(dtype), casting)
    if name == "power":
        operands[1] = _exponent(operands[1], loop[1])
    arrays = [converted(x, wanted) for x, wanted in zip(operands, loop)]
    if loop[0].kind == "c" and not hasattr(np, name):  # SciPy's are fused for real numbers alone
        return unfused(ufunc, "__call__", arrays, {} if out is None else {"out": tuple(outs)})
    results = list(_compute(name, arrays)) if ufunc.nout > 1 else [_compute(name, arrays)]
    if not all(map(is_weak, operands)):
        float_errors.check_call(name, arrays, results[0], where)
    for number, target in enumerate(outs):
        if target is not None:
            _store(target, results[number], where)
            results[number] = target
        elif order in ("C", "F") and results[number].ndim > 1:
            results[number] = np.copy(results[number], order)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _store(target: Tracer, result: Tracer, mask: Any) -> None:
    if broadcast_shape(target.shape, result.shape) != target.shape:
        raise ShapeError(
            f"non-broadcastable output operand with shape {target.shape} doesn't match the broadcast shape "
            f"{broadcast_shape(target.shape, result.shape)}. Assign the result to a new name instead."
        )
    result = converted(result, target.dtype)
    indexing.assign(target, result if mask is True else where(mask, result, target))


def _compute(name: str, operands: Sequence[Tracer]) -> Any:
    kind = dtypes.kind(operands[0].dtype)
    if name in COMPARISONS and operands[0].dtype != operands[1].dtype:
        return _compare_mixed_signs(name, *operands)
    if name in FUNCTIONS and kind in FUNCTIONS[name].kinds:
        return elementwise(name, *operands)
    if name in ("isnan", "isinf", "isfinite"):
        return np.full_like(operands[0], name == "isfinite", BOOL)[()]
    return _fresh(operands[0]) if name in ("floor", "ceil", "trunc", "conjugate") else COMPOSED[name](*operands)


def _fresh(x: Tracer) -> Tracer:
    return as_scalar(copied(x, order_of(x)), not x.ndim)


def _side_of_range(value: int, lowest: int, highest: int) -> int:
    return (value > highest) - (value < lowest)


def _comparable(a: Any, b: Any) -> list[Any]:
    """NumPy compares an integer array with any Python int, even one that its dtype can't hold."""
    if _is_integers_and_python_int(a, b):
        return _within_range(a, b)
    return _within_range(b, a)[::-1] if _is_integers_and_python_int(b, a) else [a, b]


def _is_integers_and_python_int(x: Any, number: Any) -> bool:
    return type(x) is Tracer and x.dtype.kind in "iu" and promotion_type(number) is int


def _within_range(x: Tracer, number: Any) -> list[Tracer]:
    if type(number) is Tracer:
        return [x, from_node(node_of(number))]
    if side := answer(_side_of_range, number, *dtypes.limits(x.dtype)):
        return [np.zeros_like(x, np.int8), lift(np.int8(side))]
    return [x, converted(number, x.dtype)]


def _compare_mixed_signs(name: str, a: Tracer, b: Tracer) -> Tracer:
    signed, negative_first = (a, True) if a.dtype == I64 else (b, False)
    if_negative = bool(getattr(np, name)(*([-1, 0] if negative_first else [0, -1])))
    return where(signed < 0, if_negative, elementwise(name, converted(a, U64), converted(b, U64)))[()]


def _special_exponent(exponent: Any) -> Any:
    return exponent if exponent in (-1, 0, 0.5, 1, 2) else None


def _exponent(exponent: Any, dtype: DType) -> Any:
    """Makes a constant of an exponent that NumPy treats specially, and checks an integer one."""
    if type(exponent) is Scalar and (special := answer(_special_exponent, exponent)) is not None:
        exponent = special
    if dtype.kind == "i":
        message = "Integers to negative integer powers are not allowed."
        if type(exponent) is not Tracer and exponent < 0:
            raise ValueError(f"{message} Use a float base or exponent.")
        if type(exponent) is Tracer:
            check(exponent >= 0, message, ValueError, exponent)
    return exponent


def _truth(x: Tracer) -> Tracer:
    return converted(x, BOOL)


def _reciprocal(x: Tracer) -> Tracer:
    if x.dtype.kind == "c":  # it differs from 1 / x in its zeros and NaNs
        is_wide = abs(x.imag) <= abs(x.real)
        large, small = where(is_wide, x.real, x.imag), where(is_wide, x.imag, x.real)
        ratio = small / large
        size = large + small * ratio
        real = where(is_wide, 1, ratio) / size
        if versions.RECIPROCAL_OF_ZERO_IS_INFINITE:
            real = where(x == 0, np.inf, real)
        return elementwise("complex", real, -where(is_wide, ratio, 1) / size)
    return np.divide(1, x) if dtypes.is_inexact(x.dtype) else converted(1.0 / converted(x, F64), x.dtype)


def _scaled(factor: float) -> Callable[[Tracer], Tracer]:
    return lambda x: elementwise("multiply", x, converted(factor, x.dtype))


COMPOSED.update(
    positive=_fresh,
    square=lambda x: elementwise("multiply", x, x),
    reciprocal=_reciprocal,
    fabs=lambda x: elementwise("absolute", x),
    float_power=lambda a, b: elementwise("power", a, b),
    logical_and=lambda a, b: _truth(a) & _truth(b),
    logical_or=lambda a, b: _truth(a) | _truth(b),
    logical_xor=lambda a, b: _truth(a) ^ _truth(b),
    logical_not=lambda x: ~_truth(x),
    deg2rad=_scaled(math.pi / 180),
    radians=_scaled(math.pi / 180),
    rad2deg=_scaled(180 / math.pi),
    degrees=_scaled(180 / math.pi),
    divmod=lambda a, b: (a // b, a % b),
    modf=lambda x: (
        with_slope_of(np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), lambda: x),
        np.trunc(x),
    ),
    heaviside=lambda x, middle: np.where(x == 0, middle, np.where(x < 0, 0, np.where(x > 0, 1, x)))[()],
    expit=lambda x: with_slope_of(1 / (1 + np.exp(-x)), lambda: np.exp(-np.logaddexp(0, -x))),
    logit=lambda x: np.log(x / (1 - x)),
)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = lift(a), lift(b)
    return call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


@functools.lru_cache(1024)
def ufunc_method(ufunc: np.ufunc, method: str) -> Callable[..., Any] | None:
    name = ufunc.__name__
    if ufunc in dispatch.IMPLEMENTATIONS:  # matmul and the other ufuncs with core dimensions
        return functools.partial(dispatch.call_with, ufunc) if method == "__call__" else None
    is_known = any(getattr(sys.modules.get(module), name, None) is ufunc for module in ("numpy", "scipy.special"))
    if not is_known or not (name in FUNCTIONS or name in COMPOSED):
        return None
    if method in ("reduce", "accumulate") and name not in reductions.COMBINERS:
        return None
    methods: dict[str, Callable[..., Any]] = {
        "__call__": call,
        "outer": _outer,
        "at": indexing.ufunc_at,
        "reduce": reductions.ufunc_reduce,
        "accumulate": reductions.ufunc_accumulate,
    }
    if method in ("reduce", "accumulate"):
        return float_errors.reporting(method, functools.partial(methods[method], ufunc), ufunc.__name__)
    return functools.partial(methods[method], ufunc) if method in methods else None


@implements(dispatch.call_ufunc)
def _any_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if implementation := ufunc_method(ufunc, method):
        return implementation(*inputs, **options)
    if method == "reduceat":
        return dispatch.IMPLEMENTATIONS[np.ufunc.reduceat](ufunc, *inputs, **options)
    if method == "__call__" and (foreign := dispatch.foreign(ufunc)):
        return foreign(*inputs, **options)
    return unfused(ufunc, method, inputs, options)


def unfused(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    try:
        return dispatch.on_constants(getattr(ufunc, method), f"the ufunc {ufunc.__name__}", inputs, options)
    except UnsupportedError:
        return callbacks.call_ufunc(ufunc, method, inputs, options)


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(lift(condition))
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    result = elementwise("where", converted(lift(condition), BOOL), *promoted(*choices, wrap=versions.WHERE_WRAPS))
    return as_scalar(result, False)


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Any:
    result, bounds = lift(a), [min if a_min is None else a_min, max if a_max is None else a_max]
    for side, bound in enumerate(bounds):  # a Python int beyond an integer dtype's range clips nothing
        if result.dtype.kind in "iu" and type(bound) is not Tracer and bound.__class__ is int:
            bounds[side] = (
                None if answer(_side_of_range, bound, *dtypes.limits(result.dtype)) == 2 * side - 1 else bound
            )
    common = common_type(result, *(operand(bound) for bound in bounds if bound is not None))
    dtype = (
        common if dtype is None else _loop_types(np.maximum, (common, common, None), np.dtype(dtype), "same_kind")[0]
    )
    result = converted(result, dtype)
    for name, bound in zip(("maximum", "minimum"), bounds):
        result = result if bound is None else elementwise(name, result, converted(bound, dtype))
    return dispatch.into(out, result if any(bound is not None for bound in bounds) else _fresh(result))


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tracer:
    x, dtype = lift(x), dtypes.supported(dtype)
    result = converted(x, dtype)
    float_errors.check_cast(x, result)
    if (result is x and copy) or (result is not x and not is_writeable(result)):
        result = as_scalar(copied(result, order_of(result)), is_scalar(x))
    return result if device is None else result.to_device(device)


def _part(x: Tracer, part: str) -> Tracer:
    return elementwise(part, x) if is_scalar(x) else part_of(x, part)


@implements(np.real)
def real(val: Any) -> Tracer:
    x = lift(val)
    return _part(x, "real") if x.dtype.kind == "c" else x


@implements(np.imag)
def imag(val: Any) -> Tracer:
    x = lift(val)
    return _part(x, "imag") if x.dtype.kind == "c" else as_read_only(np.zeros_like(x))


@implements(OWN_FUNCTIONS["with_parts"])
def with_parts(like: Tracer, real: Any, imag: Any) -> Tracer:
    parts = [converted(part, dtypes.real_part(like.dtype)) for part in (real, imag)]
    return elementwise("complex", *parts) if like.dtype.kind == "c" else parts[0]


@implements(OWN_FUNCTIONS["reinterpret"])
def reinterpret(x: Tracer, dtype: DType) -> Tracer:
    dtype = dtypes.supported(dtype)
    if dtype.itemsize != x.itemsize or "c" in (dtype.kind, x.dtype.kind):
        return dispatch.on_constants(
            np.ndarray.view, "a view with a complex dtype or another item size", (x, dtype), {}
        )
    return bits_of(x[...], dtype)[()] if is_scalar(x) else bits_of(x, dtype)


@implements(np.round, np.around)
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x, decimals = lift(a), int(decimals)
    if x.dtype.kind == "c":
        return dispatch.into(out, elementwise("complex", round_(x.real, decimals), round_(x.imag, decimals)))
    if x.dtype.kind in "iu" and decimals >= 0:
        return dispatch.into(out, _fresh(x))
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(x) if not decimals else np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return dispatch.into(out, converted(rounded, x.dtype) if x.dtype.kind in "iu" else rounded)


def erf(x: Any) -> Any:
    """The error function."""
    return FUNCTIONS["erf"].reference(
        np.asarray(x, np.result_type(x, np.float32) if np.asarray(x).dtype.kind == "f" else F64)
    )[()]


@implements(erf)
def _traced_erf(x: Any) -> Tracer:
    x = lift(x)
    return elementwise("erf", converted(x, np.result_type(x.dtype, np.float32) if dtypes.kind(x.dtype) == "f" else F64))
