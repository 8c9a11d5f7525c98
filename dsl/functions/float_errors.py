"""The checks that `np.errstate` asks for on the arithmetic that the user wrote.

Its default, "warn", asks for none: they would slow every program.
"""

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
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import I64, U32, U64
from fusee.ir.source import package_of
from fusee.tracing import context
from fusee.tracing.dispatch import Traced
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, is_weak, node_of

_DIVISIONS = ("divide", "floor_divide", "divmod", "remainder", "fmod", "reciprocal")
_WITH_POLES = ("log", "log2", "log10", "log1p", "arctanh")
_SHRINKING = ("multiply", "divide", "reciprocal", "square", "power", "exp", "exp2", "ldexp")
_WORDS = {"divide": "divide by zero", "over": "overflow", "under": "underflow", "invalid": "invalid value"}
_FLAGS = {"divide": 1, "over": 2, "under": 4, "invalid": 8}
_PASSING_ON = ("numpy", "fusee.tracing", "fusee.frontend.stores", "fusee.frontend.proxies")
_RELAYS = ("matrix_product", "_any_ufunc", "__array_function__")

# Functions whose arithmetic NumPy reports. Its einsum, convolve and bincount report nothing.
_REPORTING = """sum prod mean var std cumsum cumprod cumulative_sum cumulative_prod nansum nanprod nancumsum nancumprod
average cov ptp diff ediff1d gradient trapezoid polyval round around trace matmul matvec vecmat vecdot dot inner outer
tensordot kron cross linalg.norm linalg.vector_norm linalg.matrix_power linalg.multi_dot"""
_PRODUCTS = ("prod", "cumprod", "cumulative_prod", "nanprod", "nancumprod", "multiply")
_SCALED = """mean var std average cov matmul matvec vecmat vecdot dot inner outer tensordot kron cross norm vector_norm
matrix_power multi_dot""".split()  # a power of two passes through them exactly
REPORTING = [operator.attrgetter(name)(np) for name in _REPORTING.split() if hasattr(np, name.partition(".")[0])]


def _find_settings() -> Any:
    np.seterr()
    return next(iter(contextvars.copy_context()))


current_settings = contextvars.Context().run(_find_settings).get  # a token, much quicker to get than `np.geterr()`


@functools.lru_cache(64)
def watched(settings: object) -> dict[str, str]:
    """The kinds of error that the current settings look for, each with what to do about it."""
    return {kind: action for kind, action in np.geterr().items() if action not in ("ignore", "warn")}


def _report(kind: str, name: str, fails: Any, live: Tracer | None = None) -> None:
    action, message = watched(current_settings()).get(kind), f"{_WORDS[kind]} encountered in {name}"
    if action == "raise":
        check(~fails if type(fails) is Tracer else lift(~np.any(fails)), message, FloatingPointError, live=live)
    elif action:
        tell = functools.partial(_tell, action, kind, message, np.geterrcall())
        has_failed = lift(np.any(fails if live is None else fails & live))
        context.current().graph.add(ops.Print("errstate", (), (), tell), node_of(has_failed))


def _tell(action: str, kind: str, message: str, handler_when_traced: Any, has_failed: Any) -> None:
    """The caller's handler may change between calls. One that the function itself sets is gone by now."""
    if not has_failed:
        return
    handler: Any = handler_when_traced if np.geterrcall() is None else np.geterrcall()
    if action == "call":
        handler(_WORDS[kind], _FLAGS[kind])
    else:
        (handler if action == "log" else sys.stderr).write(f"Warning: {message}\n")


def check_call(name: str, operands: Sequence[Tracer], result: Tracer, mask: Any) -> None:
    if watched(current_settings()) and _is_users_own(2):
        for kind, fails in _failures(name, operands, result):
            _report(kind, name, fails, None if mask is True else lift(mask))


def check_cast(x: Tracer, result: Tracer) -> None:
    if not (watched(current_settings()) and dtypes.kind(x.dtype) == "f" and _is_users_own(2)):
        return
    if dtypes.is_inexact(result.dtype):
        _report("over", "cast", ~np.isfinite(result) & np.isfinite(x))
        _report("under", "cast", _is_tiny(result) & (result != x))
    elif result.dtype.kind in "iu":
        limit = 2.0 ** {U64: 64, I64: 63, U32: 63}.get(result.dtype, 31)  # of the instruction that converts it
        wide = x.astype(np.float64)
        _report("invalid", "cast", ~((wide >= -limit) & (wide < limit)))


def reporting(name: str, implementation: Callable[..., Any], operation: str = "") -> Callable[..., Any]:
    """Checks the result of a function of many elements. `operation` is the ufunc, if it is a method of one.

    Running it again on other numbers shows which results were bad, or zero, from the start.
    """
    operation = operation or name

    @functools.wraps(implementation)
    def checked(*args: Any, **options: Any) -> Any:
        kinds = watched(current_settings())
        if not (kinds and _is_users_own(1)):
            return implementation(*args, **options)

        def with_each_array(change: Callable[[Any], Any]) -> Sequence[Any]:
            new_args, new_options = map_nested(lambda x: change(x) if _is_inexact_array(x) else x, (args, options))
            return _listed(implementation(*new_args, **new_options))

        trials = {kind: change for kind, change in _trials(operation).items() if kind in kinds}
        others = {kind: with_each_array(change) for kind, change in trials.items()}
        results = implementation(*args, **options)
        for kind in trials:
            for result, other in zip(_listed(results), others[kind]):
                if dtypes.is_inexact(result.dtype):
                    _report(kind, name, _went_wrong(kind, result, other))
        return results

    return checked


def _trials(operation: str) -> dict[str, Callable[[Any], Any]]:
    """For each kind of error, a change to the operands after which that can't arise."""
    trials: dict[str, Callable[[Any], Any]] = {
        "over": lambda x: _ones_unless(~np.isfinite(x), x),
        "invalid": lambda x: _ones_unless(np.isnan(x), x),
    }
    if operation in _PRODUCTS:
        trials["under"] = lambda x: _ones_unless(x == 0, x)
    elif operation in _SCALED:
        trials["under"] = lambda x: x * 2.0 ** (dtypes.finfo(x.dtype).maxexp // 2)
    return trials


def _went_wrong(kind: str, result: Any, trial: Any) -> Any:
    if kind == "over":
        return np.isinf(result) & np.isfinite(trial)
    if kind == "invalid":
        return np.isnan(result) & ~np.isnan(trial)
    return _is_tiny(result) & (abs(trial) > 0)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (list, tuple)) else [results]


def _is_inexact_array(x: Any) -> bool:
    is_array = isinstance(x, (Traced, np.ndarray)) and not is_weak(x)
    return is_array and dtypes.is_inexact(x.dtype)


def _ones_unless(is_kept: Any, x: Any) -> Any:
    return np.where(is_kept, x, x.dtype.type(1))


def _is_tiny(x: Any) -> Any:
    return abs(x) < dtypes.finfo(x.dtype).tiny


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
        yield "under", _is_tiny(result) & each(lambda x: np.isfinite(x) & (x != 0))
    yield "invalid", np.isnan(result) & each(lambda x: ~np.isnan(x))
