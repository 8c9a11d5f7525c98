"""Decides what a call in the user's code calls: a rewritten twin, a version for traced values, or the original."""

from __future__ import annotations

import abc
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from fusee.frontend import messages, stores
from fusee.frontend.conversion import converted, hook
from fusee.frontend.reader import Reader, made, reader, side_effect
from fusee.ir.source import is_library, package
from fusee.tracing import dispatch, proxies
from fusee.tracing.operands import contains_traced

REPLACEMENTS: dict[Any, Callable[..., Any]] = {print: messages.compiled_print}
RESOLVERS: list[Callable[[Any], Any]] = []  # each gives another function to call, or None

# Their functions change nothing but their arguments, or only write output, which may happen just while tracing.
_HARMLESS = {"builtins", "fusee", "numpy", "scipy", "math", "cmath", "operator", "_operator", "itertools", "functools"}
_HARMLESS |= {
    "_functools",
    "collections",
    "dataclasses",
    "copy",
    "typing",
    "numbers",
    "fractions",
    "statistics",
    "enum",
}
_HARMLESS |= {"warnings", "_warnings", "logging", "optree", "ml_dtypes", "contextlib", "types", "abc", "None"}
_HARMFUL = {
    next,
    setattr,
    delattr,
    open,
    input,
    exec,
}
_READING = {"copy", "count", "index", "get", "keys", "values", "items", "union", "intersection", "difference"}
_CHANGING = {"fill", "sort", "put", "partition", "resize"}  # of an array's methods
_TAKING_FUNCTIONS = {map, filter, sorted, functools.reduce, functools.partial}


def entered(function: Any) -> Any:
    """For a function that fusee was asked to trace. It counts as the user's, even if it is installed."""
    inner = getattr(function, "__func__", function)
    if type(inner) is FunctionType and (found := reader()):
        found.own_packages.add(package(inner.__globals__.get("__name__")))
    return callee(function)


@hook
def callee(function: Any, is_in_message: bool = False) -> Any:
    if not (found := reader()):
        return function
    function = proxies.real_of(function)
    if twin := _twin_of(function, found):
        return twin
    is_plain = isinstance(function, (type, BuiltinMethodType, FunctionType))
    if is_plain and (replacement := REPLACEMENTS.get(function)):
        return replacement
    if (proxy := proxies.proxy_of(function)) is not function:
        return proxy
    for resolve in RESOLVERS:
        if replacement := resolve(function):
            return replacement
    if is_plain and (function in (str, repr, format) or getattr(function, "__qualname__", "") == "str.format"):
        return functools.partial(_formatted, function, is_in_message)
    if is_plain and function in _TAKING_FUNCTIONS:
        return functools.partial(_with_twins, function)
    if type(function) in (type, abc.ABCMeta) and function not in (type, super):
        return functools.partial(_constructed, function)
    return _guarded(proxy, found)


def _is_users(function: FunctionType, found: Reader) -> bool:
    module = function.__globals__.get("__name__")
    if module == "fusee.frontend.library":
        return True
    return package(module) not in ("fusee", "numpy") and (
        not is_library(module) or package(module) in found.own_packages
    )


def _twin_of(function: Any, found: Reader) -> Any:
    kind = type(function)
    if kind is FunctionType:
        twin = converted(function) if _is_users(function, found) else None
        return (
            (lambda *args, **kwargs: made(twin(*args, **kwargs)))
            if twin and inspect.isgeneratorfunction(twin)
            else twin
        )
    if kind is MethodType:
        return (twin := _twin_of(function.__func__, found)) and MethodType(twin, function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if package(kind.__module__) == "numba":
        return (plain := getattr(function, "py_func", None)) and entered(plain)
    return type(own := inspect.getattr_static(kind, "__call__", None)) is FunctionType and _twin_of(
        MethodType(own, function), found
    )


def _formatted(function: Callable[..., str], is_in_message: bool, *args: Any, **kwargs: Any) -> str:
    named = {name: messages.shown(x, is_in_message) for name, x in kwargs.items()}
    return function(*(messages.shown(x, is_in_message) for x in args), **named)


def _with_twins(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = [callee(x) if callable(x) else x for x in args[:1]]
    return made(function(*first, *args[1:], **kwargs))


def _constructed(cls: type, *args: Any, **kwargs: Any) -> Any:
    found = reader()
    if not (found and (initialise := _twin_of(inspect.getattr_static(cls, "__init__"), found))):
        _before_consuming(args)
        return made(cls(*args, **kwargs))
    new: Any = cls.__new__
    thing = made(new(cls) if new is object.__new__ else new(cls, *args, **kwargs))
    if isinstance(thing, cls):
        initialise(thing, *args, **kwargs)
    return thing


def _before_consuming(args: tuple[Any, ...]) -> None:
    if (found := reader()) and found.blocks:
        for each in (x for x in args if isinstance(x, Iterator)):
            found.before_changing(each, "takes items from an iterator")


def _guarded(function: Any, found: Reader) -> Any:
    """What can't be read must not change anything from outside a compiled block."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    if type(function) is BuiltinMethodType and isinstance(owner, (*stores.MUTABLE, Iterator)):
        if name in _CHANGING if isinstance(owner, np.ndarray) else name not in _READING:
            stores.before_changing(found, owner, f"calls {type(owner).__name__}.{name}")
        return (lambda: made(function())) if name == "copy" and not isinstance(owner, np.ndarray) else function
    if not found.blocks_since(owner) or isinstance(owner, dispatch.Traced):
        return function
    module = str(getattr(function, "__module__", None) or type(owner).__module__)
    is_harmless = (
        package(module) in _HARMLESS or type(function) is np.ufunc or package(type(function).__module__) == "fusee"
    )
    if is_harmless and not any(proxies.real_of(function) is each for each in _HARMFUL):
        return function
    if not is_library(module) and module in sys.modules and not found.can_unroll:
        return function  # the user's own, with no source
    return functools.partial(_if_pure, function, name, is_library(module))


def _if_pure(function: Callable[..., Any], name: str, is_installed: bool, *args: Any, **kwargs: Any) -> Any:
    """A library that is given traced values is taken to compute with them."""
    found = reader()
    is_own = bool(found and args and not found.blocks_since(args[0]))
    if is_installed and (is_own or (contains_traced([*args, *kwargs.values()]) and function is not setattr)):
        return function(*args, **kwargs)
    raise side_effect(f"calls {name}, which may have side effects and can't be read")
