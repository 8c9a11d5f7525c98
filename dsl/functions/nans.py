"""The reductions that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions import reductions
from fusee.functions.checks import check
from fusee.ir import dtypes
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer


def _filled(x: Tracer, value: Any) -> Any:
    return np.where(np.isnan(x), converted(value, x.dtype), x) if dtypes.is_inexact(x.dtype) else x


def _present(x: Tracer, where: Any) -> Any:
    return ~np.isnan(x) & where if dtypes.is_inexact(x.dtype) else where


def _filling(function: Callable[..., Any], value: int) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: function(_filled(lift(a), value), *args, **kwargs)


implements(np.nansum)(_filling(np.sum, 0))
implements(np.nanprod)(_filling(np.prod, 1))
implements(np.nancumsum)(_filling(np.cumsum, 0))
implements(np.nancumprod)(_filling(np.cumprod, 1))


def _extreme(ufunc: np.ufunc, skipping: np.ufunc, loser: float) -> Callable[..., Any]:
    def find(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Any:
        x = lift(a)
        if dtypes.kind(x.dtype) != "f":
            exact = skipping if x.dtype.kind == "c" else ufunc
            return reductions.ufunc_reduce(exact, x, axis, None, out, keepdims, initial, where)
        start = None if initial is None else converted(initial, x.dtype)
        result = reductions.ufunc_reduce(
            ufunc, _filled(x, loser), axis, None, None, keepdims, None if start is None else loser, where
        )
        result = np.where(np.any(_present(x, where), axis, keepdims=keepdims), result, converted(np.nan, x.dtype))[()]
        return into(out, result if start is None else skipping(result, start))

    return find


implements(np.nanmax)(_extreme(np.maximum, np.fmax, -np.inf))
implements(np.nanmin)(_extreme(np.minimum, np.fmin, np.inf))


def _position(function: Callable[..., Any], loser: float) -> Callable[..., Any]:
    def find(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        x = lift(a)
        if dtypes.is_inexact(x.dtype) and x.size:
            check(lift(np.any(~np.isnan(x), axis)), "All-NaN slice encountered", ValueError)
        return function(_filled(x, loser), axis, out, keepdims=keepdims)

    return find


implements(np.nanargmax)(_position(np.argmax, -np.inf))
implements(np.nanargmin)(_position(np.argmin, np.inf))


@implements(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    x = lift(a)
    return reductions.mean(x, axis, dtype, out, keepdims, where=_present(x, where))


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    x = lift(a)
    present, ddof = _present(x, where), ddof if correction is None else correction
    variance = reductions.var(x, axis, dtype, None, ddof, keepdims, where=present, mean=mean)
    if dtypes.is_inexact(x.dtype):  # where np.var gives an infinity
        count = np.sum(present, axis, keepdims=keepdims)
        variance = np.where(count > ddof, variance, converted(np.nan, variance.dtype))[()]
    return into(out, variance)


@implements(np.nanstd)
def nanstd(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False, **options: Any
) -> Any:
    return into(out, np.sqrt(nanvar(a, axis, dtype, None, ddof, keepdims, **options)))
