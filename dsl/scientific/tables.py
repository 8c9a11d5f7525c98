"""Matches SciPy's functions with ours, and holds what those have in common."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.frontend.state.mirrors import current_mirrors
from fusee.functions import fallback
from fusee.functions.checks import check
from fusee.functions.ragged import Ragged, as_array
from fusee.ir import dtypes
from fusee.ir.dtypes import F64
from fusee.tracing.operands import contains_traced, lift

Function = Callable[..., Any]


class NotCompiled(Exception):
    """Raised for an option or a dtype that an implementation doesn't take, which it names."""


class Table(dict[str, Function]):
    """The implementations of one of SciPy's modules, by name."""

    def __init__(self, module: str) -> None:
        self.module = module

    def add(self, implementation: Function) -> Function:
        self[implementation.__name__.removesuffix("_")] = implementation
        return implementation

    def real(self, name: str) -> Any:
        return getattr(importlib.import_module(self.module), name)

    def resolve(self, function: Any) -> Function | None:
        name = getattr(function, "__name__", "")
        if name not in self or getattr(real := self.real(name), "__module__", None) != getattr(
            function, "__module__", None
        ):
            return None
        return functools.partial(call, f"{self.module}.{name}", real, self[name])


def call(name: str, real: Function, implementation: Function, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy itself takes what isn't traced, and what is known if the implementation can't."""
    current_mirrors().opened((*args, *kwargs.values()))
    if not contains_traced(given := [*args, *kwargs.values()]) and Ragged not in map(type, given):
        return real(*args, **kwargs)
    try:
        inspect.signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        return fallback.on_constants(real, f"{name} with these arguments ({error})", args, kwargs)
    try:
        return implementation(*args, **kwargs)
    except NotCompiled as error:
        return fallback.on_constants(real, f"{name} with {error}", args, kwargs)


def require(is_usual: Any, what: str) -> None:
    if not is_usual:
        raise NotCompiled(what)


def inexact(value: Any) -> Any:
    x = as_array(value)
    return x if dtypes.is_inexact(x.dtype) else x.astype(F64)


def finite(value: Any, is_checked: Any = True) -> Any:
    x = lift(value)
    if is_checked:
        check(np.isfinite(x), "array must not contain infs or NaNs", ValueError)
    return x
