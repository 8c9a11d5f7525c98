"""The checks that `np.errstate` asks for when it says "raise", on the arithmetic that the user wrote."""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.functions.fallback import map_nested
from fusee.ir import dtypes
from fusee.ir.dtypes import I64, U32, U64
from fusee.ir.source import package_of
from fusee.tracing.dispatch import Traced
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, is_weak

_DIVISIONS = ("divide", "floor_divide", "divmod", "remainder", "fmod", "reciprocal")
_WITH_POLES = ("log", "log2", "log10", "log1p", "arctanh")
_SHRINKING = ("multiply", "divide", "reciprocal", "square", "power", "exp", "exp2", "ldexp")
_WORDS = {"divide": "divide by zero", "over": "overflow", "under": "underflow", "invalid": "invalid value"}
_PASSING_ON = ("numpy", "fusee.tracing", "fusee.frontend.stores", "fusee.frontend.proxies")
_RELAYS = ("matrix_product", "_any_ufunc", "__array_function__")

# Functions whose arithmetic NumPy reports. Its einsum, convolve and bincount report nothing.
_REPORTING = """sum prod mean var std cumsum cumprod cumulative_sum cumulative_prod nansum nanprod nancumsum nancumprod
average cov ptp diff ediff1d gradient trapezoid polyval round around trace matmul matvec vecmat vecdot dot inner outer
tensordot kron cross linalg.norm linalg.vector_norm linalg.matrix_power linalg.multi_dot"""
REPORTING = [operator.attrgetter(name)(np) for name in _REPORTING.split() if hasattr(np, name.partition(".")[0])]


def _find_settings() -> Any:
    np.seterr()
    return next(iter(contextvars.copy_context()))


current_settings = contextvars.Context().run(_find_settings).get  # a token, much quicker to get than `np.geterr()`


@functools.lru_cache(64)
def raising(settings: object) -> frozenset[str]:
    """The kinds of error that raise under the current settings."""
    return frozenset(kind for kind, action in np.geterr().items() if action == "raise")


def check_call(name: str, operands: Sequence[Tracer], result: Tracer, mask: Any) -> None:
    if (kinds := raising(current_settings())) and _is_users_own(2):
        for kind, fails in _failures(name, operands, result):
            if kind in kinds:
                message = f"{_WORDS[kind]} encountered in {name}"
                check(~fails, message, FloatingPointError, live=None if mask is True else lift(mask))


def check_cast(x: Tracer, result: Tracer) -> None:
    if not ((kinds := raising(current_settings())) and dtypes.kind(x.dtype) == "f" and _is_users_own(2)):
        return
    if "over" in kinds and dtypes.is_inexact(result.dtype):
        check(np.isfinite(result) | ~np.isfinite(x), "overflow encountered in cast", FloatingPointError)
    if "invalid" in kinds and result.dtype.kind in "iu":
        limit = 2.0 ** {U64: 64, I64: 63, U32: 63}.get(result.dtype, 31)  # of the instruction that converts it
        wide = x.astype(np.float64)
        check((wide >= -limit) & (wide < limit), "invalid value encountered in cast", FloatingPointError)


def reporting(name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    """Checks the result of a function of many elements.

    Running it again on harmless numbers, with the bad ones left in, shows which results were bad from the start.
    """

    @functools.wraps(implementation)
    def checked(*args: Any, **options: Any) -> Any:
        kinds = raising(current_settings()) & {"over", "invalid"}
        if not (kinds and _is_users_own(1)):
            return implementation(*args, **options)
        tests = {kind: np.isnan if kind == "invalid" else _is_not_finite for kind in sorted(kinds, reverse=True)}
        excuses = {}
        for kind, test in tests.items():
            harmless_args, harmless_options = map_nested(functools.partial(_harmless, test), (args, options))
            excuses[kind] = _listed(implementation(*harmless_args, **harmless_options))
        results = implementation(*args, **options)
        for kind, test in tests.items():
            for result, excuse in zip(_listed(results), excuses[kind]):
                holds = ~(np.isnan if kind == "invalid" else np.isinf)(result) | test(excuse)
                message = f"{_WORDS[kind]} encountered in {name}"
                check(holds if type(holds) is Tracer else lift(np.all(holds)), message, FloatingPointError)
        return results

    return checked


def _is_not_finite(x: Any) -> Any:
    return ~np.isfinite(x)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (list, tuple)) else [results]


def _harmless(is_bad: Callable[[Any], Any], x: Any) -> Any:
    is_array = isinstance(x, (Traced, np.ndarray)) and not is_weak(x)
    if not (is_array and dtypes.is_inexact(x.dtype)):
        return x
    return np.where(is_bad(x), x, x.dtype.type(1))


def _is_users_own(depth: int) -> bool:
    """fusee's own formulas may divide by zero where they don't use the result. `depth` frames do this call."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1 + depth)))
    ours = itertools.takewhile(lambda frame: package_of(frame) in ("fusee", "numpy"), frames)
    return all(x.f_globals["__name__"].startswith(_PASSING_ON) or x.f_code.co_name in _RELAYS for x in ours)


def _failures(name: str, operands: Sequence[Tracer], result: Tracer) -> Iterator[tuple[str, Tracer]]:
    def each(test: Any) -> Tracer:
        return functools.reduce(operator.and_, map(test, operands))

    if not dtypes.is_inexact(result.dtype):
        yield from [("divide", operands[-1] == 0)] if name in _DIVISIONS else []
        return
    is_blown = np.isinf(result) & each(np.isfinite)
    is_pole = operands[-1] == 0 if name in _DIVISIONS else operands[0] == 0 if name == "power" else name in _WITH_POLES
    yield "divide", is_blown & is_pole
    yield "over", is_blown & np.logical_not(is_pole)
    if name in _SHRINKING:
        yield "under", (abs(result) < np.finfo(result.dtype).tiny) & each(lambda x: np.isfinite(x) & (x != 0))
    yield "invalid", np.isnan(result) & each(lambda x: ~np.isnan(x))
