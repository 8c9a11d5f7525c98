"""The densities and the tails of `scipy.stats`'s commonest distributions, in double precision."""

from __future__ import annotations

import functools
import inspect
import math
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from fusee.functions.creation import eye
from fusee.functions.decompositions import solve_lower
from fusee.functions.ragged import Ragged
from fusee.functions.ragged_functions import over_elements
from fusee.ir.dtypes import F64
from fusee.scientific.gamma import beta_tails, betaln, gamma_tails, gammaln
from fusee.scientific.normal import log_ndtr, ndtr, ndtri
from fusee.scientific.special import stdtr, xlog1py, xlogy
from fusee.scientific.tables import Function, call, require
from fusee.tracing import dispatch
from fusee.tracing.operands import converted
from fusee.tracing.scalars import for_user

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_METHODS = "pdf logpdf pmf logpmf cdf sf logcdf logsf ppf".split()


def _positive(*shapes: Any) -> Any:
    return functools.reduce(np.logical_and, (shape > 0 for shape in shapes), True)


class Family(NamedTuple):
    """At location 0 and scale 1. Each function takes a point and then the shape parameters."""

    log_density: Function
    tails: Function  # the probabilities up to the point, and past it
    support: Function = lambda *_: (0, np.inf)
    is_valid: Function = _positive
    is_open: bool = False  # its support leaves out its ends


def _line(*_: Any) -> tuple[float, float]:
    return -np.inf, np.inf


def _symmetric(lower: Function) -> Function:
    return lambda x, *shapes: (lower(x, *shapes), lower(-x, *shapes))


def _from_hazard(total: Any) -> tuple[Any, Any]:
    return -np.expm1(-total), np.exp(-total)


def _gamma(x: Any, a: Any) -> Any:
    return xlogy(a - 1, x) - x - gammaln(a)


def _student(x: Any, freedom: Any) -> Any:
    finite = -betaln(freedom / 2, 0.5) - 0.5 * np.log(freedom) - (freedom + 1) / 2 * np.log1p(x * x / freedom)
    return np.where(freedom == np.inf, -0.5 * x * x - LOG_ROOT_TWO_PI, finite)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    return xlogy(k, p) + xlog1py(n - k, -p) - np.log1p(n) - betaln(k + 1, n - k + 1)


def _is_chance(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


FAMILIES = {
    "norm": Family(lambda x: -0.5 * x * x - LOG_ROOT_TWO_PI, _symmetric(ndtr), _line),
    "lognorm": Family(
        lambda x, s: -0.5 * (np.log(x) / s) ** 2 - np.log(s * x) - LOG_ROOT_TWO_PI,
        lambda x, s: _symmetric(ndtr)(np.log(x) / s),
        is_open=True,
    ),
    "uniform": Family(lambda x: 0 * x, lambda x: (x, 1 - x), lambda: (0, 1)),
    "expon": Family(lambda x: -x, _from_hazard),
    "gamma": Family(_gamma, lambda x, a: gamma_tails(a, x)),
    "invgamma": Family(
        lambda x, a: _gamma(1 / x, a) - 2 * np.log(x), lambda x, a: gamma_tails(a, 1 / x)[::-1], is_open=True
    ),
    "chi2": Family(lambda x, df: _gamma(x / 2, df / 2) - math.log(2), lambda x, df: gamma_tails(df / 2, x / 2)),
    "beta": Family(
        lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b),
        lambda x, a, b: beta_tails(a, b, x),
        lambda a, b: (0, 1),
    ),
    "t": Family(_student, _symmetric(lambda x, df: stdtr(df, x)), _line),
    "laplace": Family(
        lambda x: -abs(x) - math.log(2), _symmetric(lambda x: np.where(x > 0, 1 - np.exp(-x) / 2, np.exp(x) / 2)), _line
    ),
    "logistic": Family(
        lambda x: -np.logaddexp(0, x) - np.logaddexp(0, -x), _symmetric(lambda x: np.exp(-np.logaddexp(0, -x))), _line
    ),
    "cauchy": Family(
        lambda x: -math.log(math.pi) - 2 * np.log(np.hypot(1, x)),
        _symmetric(lambda x: np.arctan2(1, -x) / np.pi),
        _line,
    ),
    "weibull_min": Family(lambda x, c: np.log(c) + xlogy(c - 1, x) - x**c, lambda x, c: _from_hazard(x**c)),
    "poisson": Family(
        lambda k, mu: _gamma(mu, k + 1), lambda k, mu: gamma_tails(k + 1, mu)[::-1], is_valid=lambda mu: mu >= 0
    ),
    "bernoulli": Family(
        lambda k, p: np.where(k == 1, np.log(p), np.log1p(-p)), lambda k, p: (1 - p, p), lambda p: (0, 1), _is_chance
    ),
    "binom": Family(
        _binomial,
        lambda k, n, p: beta_tails(k + 1, n - k, p)[::-1],
        lambda n, p: (0, n),
        lambda n, p: (n >= 0) & (n == np.floor(n)) & _is_chance(p),
    ),
    "nbinom": Family(
        lambda k, n, p: n * np.log(p) + xlog1py(k, -p) - np.log(n + k) - betaln(k + 1, n),
        lambda k, n, p: beta_tails(n, k + 1, p),
        is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
}


def _parameters(distribution: Any, args: Any, kwargs: Any) -> list[Any]:
    """Its shapes, its location and its scale."""
    defaults: dict[str, Any] = dict.fromkeys(
        (distribution.shapes or "").replace(",", " ").split(), inspect.Parameter.empty
    )
    defaults |= {"loc": 0} if isinstance(distribution, scipy.stats.rv_discrete) else {"loc": 0, "scale": 1}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    bound = inspect.Signature([inspect.Parameter(name, kind, default=x) for name, x in defaults.items()]).bind(
        *args, **kwargs
    )
    bound.apply_defaults()
    return list({**bound.arguments, "scale": bound.arguments.get("scale", 1)}.values())


def _evaluated(distribution: Any, method: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    operands, function = [x, *_parameters(distribution, args, kwargs)], functools.partial(_at, distribution, method)
    return over_elements(function, operands) if Ragged in map(type, operands) else function(*operands)


def _at(distribution: Any, method: str, *operands: Any) -> Any:
    name, is_discrete = distribution.name, isinstance(distribution, scipy.stats.rv_discrete)
    family, (x, *shapes, location, scale) = FAMILIES[name], (converted(each, F64) for each in operands)
    point, (low, high) = (x - location) / scale, family.support(*shapes)
    if method == "ppf":
        require(name == "norm", "a distribution other than the normal")
        result = point = ndtri(x) * scale + location
    elif method.endswith(("pdf", "pmf")):
        is_inside = (point > low) & (point < high) if family.is_open else (point >= low) & (point <= high)
        is_inside = is_inside & np.isfinite(point) & (point == np.floor(point) if is_discrete else True)
        result = np.where(is_inside, family.log_density(point, *shapes) - np.log(scale), -np.inf)
        result = result if method.startswith("log") else np.exp(result)
    elif name == "norm" and method.startswith("log"):
        result = log_ndtr(point if method == "logcdf" else -point)
    else:
        side, is_below = int(method.endswith("sf")), point < low if is_discrete else point <= low
        tail = family.tails(np.floor(point) if is_discrete else point, *shapes)[side]
        result = np.where(point >= high, 1 - side, np.where(is_below, side, tail))
        result = np.log(result) if method.startswith("log") else result
    return np.where(family.is_valid(*shapes) & (scale > 0) & ~np.isnan(point), result, np.nan)[()]


def _multivariate_normal(_: Any, method: str, x: Any, mean: Any = None, cov: Any = 1) -> Any:
    require(method in ("pdf", "logpdf"), "a method other than pdf and logpdf")
    x, cov = converted(x, F64), converted(cov, F64)
    size = np.size(mean) if mean is not None else cov.shape[0] if cov.ndim else 1
    x = x[..., None] if size == 1 and x.ndim < 2 else x
    centred = x if mean is None else x - converted(mean, F64).ravel()
    factor = np.linalg.cholesky(cov if cov.ndim == 2 else eye(size) * cov)
    scaled = solve_lower(factor, centred.reshape(-1, size).T)
    log = -0.5 * np.sum(scaled * scaled, 0) - np.sum(np.log(np.diagonal(factor))) - for_user(size) * LOG_ROOT_TWO_PI
    return (log if method == "logpdf" else np.exp(log)).reshape(centred.shape[:-1]).squeeze()[()]


def _method(distribution: Any, method: str) -> Function:
    name = getattr(distribution, "name", "multivariate_normal")
    evaluate = _evaluated if name in FAMILIES else _multivariate_normal
    implementation = functools.partial(evaluate, distribution, method)
    return functools.partial(call, f"scipy.stats.{name}.{method}", getattr(distribution, method), implementation)


class Frozen:
    """A distribution with its parameters, some of which may be traced."""

    def __init__(self, distribution: Any, /, *args: Any, **kwargs: Any) -> None:
        self.dist, self.args, self.kwds = distribution, args, kwargs

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _METHODS:
            raise dispatch.unsupported(f"{name} of a distribution with traced parameters")
        return lambda x: _method(self.dist, name)(x, *self.args, **self.kwds)


def _is_known(distribution: Any) -> bool:
    usual = getattr(scipy.stats, name, None) if (name := getattr(distribution, "name", None)) in FAMILIES else None
    return type(distribution) in (type(usual), type(scipy.stats.multivariate_normal)) and distribution is not None


def resolve(function: Any) -> Function | None:
    if type(function) is not MethodType:
        freeze = functools.partial(Frozen, function)
        return functools.partial(call, "a distribution", function, freeze) if _is_known(function) else None
    owner: Any = function.__self__
    name = function.__name__
    if name not in _METHODS:
        return None
    if _is_known(getattr(owner, "dist", None)):
        return getattr(Frozen(owner.dist, *owner.args, **owner.kwds), name)
    if _is_known(getattr(owner, "_dist", None)) and not owner.allow_singular:
        return getattr(Frozen(owner._dist, owner.mean, owner.cov), name)
    return _method(owner, name) if _is_known(owner) else None
