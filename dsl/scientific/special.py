"""`scipy.special`. As in SciPy, its ufuncs work in double precision, and round the result."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fusee.frontend.proxies import proxy_of
from fusee.functions import ufuncs
from fusee.functions.checks import check
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir.dtypes import F64
from fusee.scientific import bessel, gamma, normal
from fusee.scientific.tables import Function, Table, inexact, require
from fusee.tracing import context, dispatch
from fusee.tracing.operands import converted
from fusee.tracing.promotion import common_type, operand, promotion_type
from fusee.tracing.tracer import Tracer
from fusee.transformations.derivatives import jvp

FUNCTIONS = Table("scipy.special")
MOST_DERIVATIVES = 3  # of digamma, for `polygamma`: the code doubles with each


def _times(x: Any, log: Any) -> Any:
    """x * log, but 0 wherever x is."""
    return np.where((x == 0) & ~np.isfinite(log), 0, x * log)


def xlogy(x: Any, y: Any) -> Any:
    return np.where(np.isnan(y), y, _times(x, np.log(y)))


def xlog1py(x: Any, y: Any) -> Any:
    return np.where(np.isnan(y), y, _times(x, np.log1p(y)))


def entr(x: Any) -> Any:
    return np.where(x < 0, -np.inf, 0 - _times(x, np.log(x)))


def rel_entr(x: Any, y: Any) -> Any:
    ratio = x / y
    log = np.where((ratio > 1e-300) & (ratio < 1e300), np.log(ratio), np.log(x) - np.log(y))
    inside = x * np.where(abs(ratio - 1) < 0.5, np.log1p((x - y) / y), log)
    return np.where((x < 0) | (y < 0), np.inf, np.where((x == 0) & (y >= 0), 0, inside))


def exprel(x: Any) -> Any:
    series = np.polyval([1 / math.factorial(k) for k in range(7, 0, -1)], x)
    return np.where(abs(x) < 0.01, series, np.where(x == np.inf, x, np.expm1(x) / x))


def _boxcox(log: Any, power: Any) -> Any:
    return np.where(np.isinf(log) & (power != 0), np.expm1(power * log) / power, log * exprel(_times(power, log)))


def huber(delta: Any, r: Any) -> Any:
    return np.where(delta < 0, np.inf, np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


def pseudo_huber(delta: Any, r: Any) -> Any:
    inside = np.where(delta == 0, 0, delta * delta * np.expm1(0.5 * np.log1p((r / delta) ** 2)))
    return np.where(delta < 0, np.inf, inside)


def stdtr(freedom: Any, t: Any) -> Any:
    total = freedom + t * t
    inner = gamma.beta_tails(freedom / 2, 0.5, freedom / total, np.where(np.isinf(t), 1, t * t / total))[0] / 2
    at_centre = 0.5 + t * np.exp(-gamma.betaln(freedom / 2, 0.5)) / np.sqrt(freedom)
    finite = np.where(t == 0, at_centre, np.where(t < 0, inner, 1 - inner))
    return np.where(freedom == np.inf, normal.ndtr(t), np.where(freedom > 0, finite, np.nan))


def _inverse(name: str, forward: Function) -> Function:
    """SciPy finds the root. Each of Newton's steps from there makes one more derivative right."""

    def inverse(*args: Any) -> Any:
        *parameters, level = np.broadcast_arrays(*args)
        root = ufuncs.unfused(_ufunc(name), "__call__", [*map(frozen, parameters), frozen(level)], {})

        def refined() -> Any:
            slope = jvp(lambda x: forward(*map(frozen, parameters), x), [root], [np.ones_like(root)])[1]
            x = root
            for _ in range(context.current().orders):
                x = x - (forward(*parameters, x) - level) / slope
            return x

        return with_slope_of(root, refined)

    return inverse


UFUNCS: dict[str, Function] = {
    **{name: getattr(gamma, name) for name in "gammaln gammasgn loggamma rgamma beta betaln".split()},
    **{name: getattr(normal, name) for name in "erfcx erfinv erfcinv ndtr log_ndtr ndtri ndtri_exp".split()},
    **{each.__name__: each for each in (xlogy, xlog1py, entr, rel_entr, exprel, huber, pseudo_huber, stdtr)},
    **{f"j{order}": functools.partial(bessel.j, order) for order in (0, 1)},
    **{f"i{order}{end}": functools.partial(bessel.i, order, bool(end)) for order in (0, 1) for end in ("", "e")},
    "psi": gamma.digamma,
    "gammainc": lambda a, x: gamma.gamma_tails(a, x)[0],
    "gammaincc": lambda a, x: gamma.gamma_tails(a, x)[1],
    "chdtr": lambda freedom, x: gamma.gamma_tails(freedom / 2, x / 2)[0],
    "chdtrc": lambda freedom, x: gamma.gamma_tails(freedom / 2, x / 2)[1],
    "betainc": lambda a, b, x: gamma.beta_tails(a, b, x)[0],
    "betaincc": lambda a, b, x: gamma.beta_tails(a, b, x)[1],
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "kl_div": lambda x, y: np.where((x < 0) | (y < 0), np.inf, rel_entr(x, y) - x + y),
    "boxcox": lambda x, power: _boxcox(np.log(x), power),
    "boxcox1p": lambda x, power: _boxcox(np.log1p(x), power),
    "exp10": lambda x: 10.0**x,
    "cosm1": lambda x: -2 * np.sin(x / 2) ** 2,
}
UFUNCS |= {f"{name}inv": _inverse(f"{name}inv", UFUNCS[name]) for name in "gammainc gammaincc betainc betaincc".split()}


def _ufunc(name: str) -> Any:
    real = FUNCTIONS.real(name)
    return getattr(real, "__wrapped__", real)  # SCIPY_ARRAY_API wraps some in functions


def resolve(function: Any) -> Function | None:
    plain = getattr(function, "__wrapped__", function)
    if type(plain) is not np.ufunc:
        return FUNCTIONS.resolve(function)
    if plain is not function:
        return proxy_of(plain)
    return functools.partial(_call, plain) if plain.__name__ in UFUNCS and plain is _ufunc(plain.__name__) else None


def _call(ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
    operands = list(map(operand, inputs))
    dtype = ufunc.resolve_dtypes((*map(promotion_type, operands), None))[-1]
    if dtype.kind != "f" or options.keys() - {"out"}:
        return ufuncs.unfused(ufunc, "__call__", inputs, options)
    result = UFUNCS[ufunc.__name__](*(converted(x, F64) for x in operands))
    return dispatch.into(options.get("out"), converted(result, dtype)[()])


def _peak(x: Any, axis: Any) -> Any:
    top = np.max(x.real, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(top), frozen(top) if type(top) is Tracer else top, 0)


@FUNCTIONS.add
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False) -> Any:
    x = np.atleast_1d(inexact(a))
    if b is not None:
        dtype = common_type(x, operand(b))
        x, b = np.broadcast_arrays(x.astype(dtype), converted(b, dtype))
    top = _peak(x if b is None else np.where(b == 0, -np.inf, x), axis)
    terms = np.exp(x - top)
    total = np.sum(
        terms if b is None else np.where((b == 0) & ~np.isfinite(terms), 0, b * terms), axis, keepdims=keepdims
    )
    result = np.log(abs(total) if return_sign else total) + (top if keepdims else np.sum(top, axis))
    return (result[()], np.sign(total)) if return_sign else result[()]


@FUNCTIONS.add
def softmax(x: Any, axis: Any = None) -> Any:
    x = inexact(x)
    weights = np.exp(x - _peak(x, axis))
    return weights / np.sum(weights, axis, keepdims=True)


@FUNCTIONS.add
def log_softmax(x: Any, axis: Any = None) -> Any:
    x = inexact(x)
    shifted = x - _peak(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@FUNCTIONS.add
def softplus(x: Any) -> Any:
    return np.logaddexp(0, inexact(x))


@FUNCTIONS.add
def multigammaln(a: Any, d: Any) -> Any:
    x, d = converted(a, F64), operator.index(d)
    check(~(x <= (d - 1) / 2), "condition a > 0.5 * (d-1) not met", ValueError)
    return d * (d - 1) / 4 * math.log(math.pi) + sum(gamma.gammaln(x - j / 2) for j in range(d))


@FUNCTIONS.add
def polygamma(n: Any, x: Any) -> Any:
    require(
        type(n) is not Tracer and not np.ndim(n) and 0 <= int(n) <= MOST_DERIVATIVES, f"an n past {MOST_DERIVATIVES}"
    )

    def derivative(order: int, z: Any) -> Any:
        return jvp(functools.partial(derivative, order - 1), [z], [np.ones_like(z)])[1] if order else gamma.digamma(z)

    return derivative(int(n), converted(x, F64))[...]
