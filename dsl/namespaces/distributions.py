"""The distributions of `fusee.random` that need special functions, or trials until one is accepted.

Each trial draws with a key of its own, so an element doesn't depend on how many trials the others need.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from fusee import modes
from fusee.calling.jitted import jit
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir.dtypes import F64, I64
from fusee.ir.errors import ShapeError
from fusee.ir.layout import Shape
from fusee.namespaces.random import ShapeLike, centred_unit, chosen_dtype, covering, fold_in, normal, split
from fusee.scientific import gamma as gammas
from fusee.scientific.normal import log_ndtr, ndtri_exp
from fusee.tracing.context import active_trace
from fusee.tracing.operands import converted
from fusee.transformations.derivatives import jvp
from fusee.transformations.flow import while_loop
from fusee.transformations.rules import custom_jvp

__all__ = ["beta", "dirichlet", "gamma", "multivariate_normal", "poisson", "truncated_normal"]

Arguments = ParamSpec("Arguments")
SMALL_MEAN = 10  # below this, a Poisson draw adds up its probabilities
SMALL_TERMS = 64  # which leave out less than 1e-28


def _compiled(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    compiled = jit(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with modes.changed(jit_disabled=False):
            return (function if active_trace() else compiled)(*args, **kwargs)

    return call


def _first_accepted(key: Any, shape: Shape, trial: Callable[[Any, Any], tuple[Any, Any]], is_needed: Any) -> Any:
    """`trial` takes two keys, and gives values and which of them it accepts. What isn't needed is NaN."""

    def step(state: Any) -> Any:
        number, values, is_open = state
        drawn, is_accepted = trial(*split(fold_in(key, number)))
        return number + 1, np.where(is_open, drawn, values), is_open & ~is_accepted

    is_open = np.broadcast_to(is_needed, shape)
    return while_loop(lambda state: state[2].any(), step, (0, np.full_like(is_open, np.nan, F64), is_open))[1]


@custom_jvp
def _log_gamma(key: Any, a: Any) -> Any:
    """Marsaglia and Tsang's method. A shape below 1 is raised by 1, and the draw scaled down."""
    own, scaling = split(key)
    d = np.where(a < 1, a + 1, a) - 1 / 3

    def trial(first: Any, second: Any) -> tuple[Any, Any]:
        x = normal(first, a.shape)
        log_v = 3 * np.log1p(x / np.sqrt(9 * d))
        return log_v, np.log(centred_unit(second, a.shape)) < 0.5 * x * x + d * (log_v - np.expm1(log_v))

    log = np.log(d) + _first_accepted(own, a.shape, trial, (a >= 0) & (a < np.inf))
    return np.where(a < 1, log + np.log(centred_unit(scaling, a.shape)) / a, log)


@_log_gamma.defjvp
def _(primals: Any, tangents: Any) -> Any:
    """A draw moves with its shape so that its quantile stays the same."""
    log, a = _log_gamma(*primals), primals[1]
    x, floor = np.exp(np.maximum(log, -300)), np.minimum(log + 300, 0)
    by_shape = jvp(lambda shape: gammas.gamma_tails(shape, x)[0], [a], [np.ones_like(a)])[1]
    return log, (-by_shape / np.exp(gammas.log_gamma_term(a, x)) - floor / a) * tangents[1]


def _parameter(value: Any, shape: Shape) -> Any:
    return np.broadcast_to(converted(value, F64), shape)


@_compiled
def gamma(key: Any, a: Any, shape: ShapeLike | None = None, dtype: Any = None) -> Any:
    """Gamma values of shape parameter `a` and scale 1."""
    whole = covering(shape, a=np.shape(a))
    return np.exp(_log_gamma(key, _parameter(a, whole))).astype(chosen_dtype(dtype, F64, "f"))


@_compiled
def beta(key: Any, a: Any, b: Any, shape: ShapeLike | None = None, dtype: Any = None) -> Any:
    """Beta values."""
    whole = covering(shape, a=np.shape(a), b=np.shape(b))
    first, second = (_log_gamma(own, _parameter(x, whole)) for own, x in zip(split(key), (a, b)))
    return np.exp(-np.logaddexp(0, second - first)).astype(chosen_dtype(dtype, F64, "f"))


@_compiled
def dirichlet(key: Any, alpha: Any, shape: ShapeLike | None = None, dtype: Any = None) -> Any:
    """Vectors that sum to 1, along a last axis like that of `alpha`. `shape` leaves that axis out."""
    alpha = converted(alpha, F64)
    if not alpha.ndim:
        raise ShapeError("dirichlet needs a vector of concentrations")
    logs = _log_gamma(key, _parameter(alpha, (*covering(shape, alpha=alpha.shape[:-1]), alpha.shape[-1])))
    weights = np.exp(logs - logs.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(chosen_dtype(dtype, F64, "f"))


@_compiled
def poisson(key: Any, lam: Any, shape: ShapeLike | None = None, dtype: Any = None) -> Any:
    """Counts of mean `lam`, by default int64, and -1 where that is negative or not finite."""
    whole = covering(shape, lam=np.shape(lam))
    mean, (for_small, for_large) = frozen(_parameter(lam, whole)), split(key)
    left, term, small = centred_unit(for_small, whole), np.exp(-mean), np.zeros_like(mean)
    for count in range(1, SMALL_TERMS):
        left, term = left - term, term * mean * (1 / count)
        small += left > 0

    def trial(first: Any, second: Any) -> tuple[Any, Any]:
        """Hörmann's transformed rejection."""
        b = 0.931 + 2.53 * np.sqrt(mean)
        a, u, v = -0.059 + 0.02483 * b, centred_unit(first, whole) - 0.5, centred_unit(second, whole)
        edge = 0.5 - abs(u)
        count = np.floor((2 * a / edge + b) * u + mean + 0.43)
        height = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
        return count, (count >= 0) & (height <= gammas.log_gamma_term(count + 1, mean) - np.log(mean))

    is_valid = (mean >= 0) & (mean < np.inf)
    counts = np.where(
        mean < SMALL_MEAN, small, _first_accepted(for_large, whole, trial, is_valid & (mean >= SMALL_MEAN))
    )
    return np.where(is_valid, counts, -1).astype(chosen_dtype(dtype, I64, "iu"))[()]


@_compiled
def truncated_normal(key: Any, lower: Any, upper: Any, shape: ShapeLike | None = None, dtype: Any = None) -> Any:
    """Standard normal values that lie strictly between the bounds, however far out those are."""
    whole, dtype = covering(shape, lower=np.shape(lower), upper=np.shape(upper)), chosen_dtype(dtype, F64, "f")
    low, high, u = converted(lower, F64), converted(upper, F64), centred_unit(key, whole)
    is_mirrored = low > -high  # small probabilities are the accurate ones
    near, far = (log_ndtr(np.where(is_mirrored, -a, b)) for a, b in [(low, high), (high, low)])
    share = np.where(is_mirrored, 1 - u, u)
    x = ndtri_exp(near + np.log(share + (1 - share) * np.exp(far - near)))
    x, low, high = (each.astype(dtype) for each in (np.where(is_mirrored, -x, x), low, high))
    return with_slope_of(np.clip(x, np.nextafter(low, high), np.nextafter(high, low))[()], lambda: x)


@_compiled
def multivariate_normal(
    key: Any, mean: Any, cov: Any, shape: ShapeLike | None = None, dtype: Any = None, method: str = "cholesky"
) -> Any:
    """Normal vectors along a last axis, which `shape` leaves out. A singular `cov` needs "eigh" or "svd"."""
    mean, cov = converted(mean, F64), converted(cov, F64)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(f"a mean of shape {mean.shape} doesn't suit a covariance of shape {cov.shape}")
    if method == "cholesky":
        factor = np.linalg.cholesky(cov)
    elif method in ("eigh", "svd"):
        values, vectors = np.linalg.eigh(cov)
        factor = vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
    else:
        raise ValueError(f'method must be "cholesky", "eigh" or "svd", not {method!r}')
    draws = normal(key, (*covering(shape, mean=mean.shape[:-1], cov=cov.shape[:-2]), mean.shape[-1]))
    return (mean + np.einsum("...ij,...j->...i", factor, draws)).astype(chosen_dtype(dtype, F64, "f"))
