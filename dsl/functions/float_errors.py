"""The checks that `np.errstate` asks for when it says "raise", on the ufuncs and operators that the user wrote."""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.ir import dtypes
from fusee.ir.source import package_of
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer

_DIVISIONS = ("divide", "floor_divide", "divmod", "remainder", "fmod", "reciprocal")
_WITH_POLES = ("log", "log2", "log10", "log1p", "arctanh")
_SHRINKING = ("multiply", "divide", "reciprocal", "square", "power", "exp", "exp2", "ldexp")
_WORDS = {"divide": "divide by zero", "over": "overflow", "under": "underflow", "invalid": "invalid value"}
_PASSING_ON = ("numpy", "fusee.tracing", "fusee.frontend.stores", "fusee.frontend.proxies")


def _find_settings() -> Any:
    np.seterr()
    return next(iter(contextvars.copy_context()))


current_settings = contextvars.Context().run(_find_settings).get  # a token, much quicker to get than `np.geterr()`


@functools.lru_cache(64)
def raising(settings: object) -> frozenset[str]:
    """The kinds of error that raise under the current settings."""
    return frozenset(kind for kind, action in np.geterr().items() if action == "raise")


def check_call(name: str, operands: Sequence[Tracer], result: Tracer, mask: Any) -> None:
    if (kinds := raising(current_settings())) and _is_users_own():
        for kind, fails in _failures(name, operands, result):
            if kind in kinds:
                message = f"{_WORDS[kind]} encountered in {name}"
                check(~fails, message, FloatingPointError, live=None if mask is True else lift(mask))


def _is_users_own() -> bool:
    """fusee's own formulas may divide by zero where they don't use the result."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(4)))
    ours = itertools.takewhile(lambda frame: package_of(frame) in ("fusee", "numpy"), frames)
    return all(frame.f_globals["__name__"].startswith(_PASSING_ON) for frame in ours)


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
