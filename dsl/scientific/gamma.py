"""The gamma and beta families, on float64 arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.functions.slopes import frozen
from fusee.ir import scalar
from fusee.ir.build import Term
from fusee.tracing import context
from fusee.tracing.operands import elementwise
from fusee.tracing.tracer import from_node, node_of
from fusee.transformations.flow import fori_loop

LARGE = 15  # from here on, Stirling's series reaches double precision
LARGEST_PARAMETER = 1e10  # of an incomplete function, which takes about ten times its root in steps
TERMS_A_TRIP = 4


def gammaln(x: Any) -> Any:
    return np.where(x == -np.inf, x, elementwise("lgamma", x))


def _is_pole(x: Any) -> Any:
    return (x < 0) & (x == np.floor(x))


def gammasgn(x: Any) -> Any:
    sign = np.where(x >= 0, np.copysign(1, x), 1 - 2 * (np.floor(x) % 2))
    return np.where(_is_pole(x), np.nan, sign)


def loggamma(x: Any) -> Any:
    return np.where(x < 0, np.nan, gammaln(x))


def rgamma(x: Any) -> Any:
    whole = np.rint(x)
    reflected = np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2)) * elementwise("gamma", 1 - x) / np.pi
    return np.where(x < 0.5, np.where(np.isnan(reflected), 0, reflected), 1 / elementwise("gamma", x))


def digamma(x: Any) -> Any:
    term = scalar.digamma(Term(context.current().graph, node_of(x)))
    return np.where(_is_pole(x), np.nan, from_node(term.node))


def _stirling_rest(x: Any) -> Any:
    """What log(gamma(x)) has beyond (x - 1/2) log(x) - x + log(2 pi) / 2, for a large x."""
    return np.polyval([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], 1 / (x * x)) / x


def _log_rise(x: Any, step: Any) -> Any:
    """log|gamma(x + step) / gamma(x)|, without the cancellation at a large x."""
    far = (x - 0.5) * np.log1p(step / x) + step * (np.log(x + step) - 1) + _stirling_rest(x + step) - _stirling_rest(x)
    return np.where((x >= LARGE) & (x + step >= LARGE), far, gammaln(x + step) - gammaln(x))


def betaln(a: Any, b: Any) -> Any:
    small, large = np.where(a < b, a, b), np.where(a < b, b, a)
    return np.where((large == np.inf) & (small > 0), -np.inf, gammaln(small) - _log_rise(large, small))


def _sign(x: Any) -> Any:
    return np.where(_is_pole(x), 1, gammasgn(x))


def beta(a: Any, b: Any) -> Any:
    return _sign(a) * _sign(b) * _sign(a + b) * np.exp(betaln(a, b))


def log_gamma_term(a: Any, x: Any) -> Any:
    """log(x**a exp(-x) / gamma(a))"""
    excess = (x - a) / a
    near = a * (np.log1p(excess) - excess) + 0.5 * np.log(a / (2 * math.pi)) - _stirling_rest(a)
    return np.where((a >= LARGE) & (abs(excess) < 0.5), near, a * np.log(x) - x - gammaln(a))


def _from_the_end(step: Callable[[Any, Any], Any], last: Any, parameter: Any, terms: Callable[[Any], Any]) -> Any:
    """Applies `step(k, value)` for k from `terms(largest parameter)` down to 1, which is stable for a fraction."""
    largest = np.max(np.where(np.isfinite(parameter), frozen(parameter), 0), initial=0)
    check(largest <= LARGEST_PARAMETER, f"under jit, its parameters can't exceed {LARGEST_PARAMETER:g}", ValueError)
    trips = (terms(np.minimum(largest, LARGEST_PARAMETER)) / TERMS_A_TRIP).astype(np.int64)

    def body(trip: Any, value: Any) -> Any:
        for done in range(TERMS_A_TRIP):
            value = step((trips - trip) * float(TERMS_A_TRIP) - done, value)
        return value

    return fori_loop(0, trips, body, last)


def gamma_tails(a: Any, x: Any) -> tuple[Any, Any]:
    """The regularised incomplete gamma function and its complement: a series below the peak, and a fraction above."""
    a, x = np.broadcast_arrays(a, x)
    is_low = x < a + 1.5

    def step(k: Any, value: Any) -> Any:
        ratio = np.where(is_low, x * value, k * (k - a)) / np.where(is_low, a + k, value)
        return np.where(is_low, 1 + ratio, x + (2 * k - 1) - a - ratio)

    value = _from_the_end(step, np.where(is_low, 1.0, np.inf), a, lambda largest: 64 + 9 * np.sqrt(largest))
    tail = np.exp(log_gamma_term(a, x)) * np.where(is_low, value / a, 1 / value)
    is_full, is_empty = (x == np.inf) | (a == 0), (x == 0) | (a == np.inf)
    tail = np.where((a < 0) | (x < 0) | (is_full & is_empty), np.nan, np.where(is_full | is_empty, 0, tail))
    tail, is_low = np.where(np.isnan(a + x), np.nan, tail), is_low & ~is_full
    return np.where(is_low, tail, 1 - tail), np.where(is_low, 1 - tail, tail)


def beta_tails(a: Any, b: Any, x: Any, rest: Any = None) -> tuple[Any, Any]:
    """The regularised incomplete beta function and its complement. `rest` is 1 - x, if that is known better."""
    a, b, x, rest = np.broadcast_arrays(a, b, x, 1 - x if rest is None else rest)
    is_low = x * (a + b + 2) < a + 1
    p, q, y, other = (np.where(is_low, one, two) for one, two in [(a, b), (b, a), (x, rest), (rest, x)])

    def step(k: Any, value: Any) -> Any:
        even = 1 + k * (q - k) * y / ((p + 2 * k - 1) * (p + 2 * k) * value)
        return 1 - (p + k - 1) * (p + q + k - 1) * y / ((p + 2 * k - 2) * (p + 2 * k - 1) * even)

    value = _from_the_end(step, np.ones_like(y), np.maximum(a, b), lambda largest: 80 + 2 * np.sqrt(largest))
    logs = [np.where(one < 0.5, np.log(one), np.log1p(-two)) for one, two in [(y, other), (other, y)]]
    tail = np.where(y == 0, 0, np.exp(p * logs[0] + q * logs[1] - betaln(p, q)) / (p * value))
    tail = np.where((a >= 0) & (b >= 0) & (x >= 0) & (rest >= 0), tail, np.nan)
    return np.where(is_low, tail, 1 - tail), np.where(is_low, 1 - tail, tail)
