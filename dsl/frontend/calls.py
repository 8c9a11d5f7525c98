"""Decides what a call in the user's code calls: a rewritten twin, a version for traced values, or the original."""

from __future__ import annotations

import abc
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from fusee.frontend import library, lists, messages, proxies, reaching, stores, third_party, unread
from fusee.frontend.conversion import hook, is_rewritten, twin_of
from fusee.frontend.reader import Reader, current_reader, made, reader, side_effect
from fusee.frontend.state.classes import real_member
from fusee.frontend.state.mirrors import Mirrors, active
from fusee.frontend.state.modules import is_mirrored
from fusee.frontend.untracing import known
from fusee.ir.source import is_library, package
from fusee.tracing import dispatch
from fusee.tracing.operands import contains_traced

RAISES_AS_PYTHON = True
REPLACEMENTS: dict[Any, Callable[..., Any]] = {print: messages.compiled_print}
TAKING_MIRRORS: set[Any] = set()  # replacements that read only what they need

# The standard library's modules whose functions pass a number on, or only compute with it.
_TAKING_STAND_INS = set("builtins math cmath operator itertools functools collections dataclasses copy".split())
_TAKING_STAND_INS |= set("typing types contextlib abc heapq bisect weakref logging random inspect pdb".split())
# Their functions change nothing but their arguments, or only write output, which may happen just while tracing.
_HARMLESS = set("builtins fusee numpy scipy math cmath operator _operator itertools functools _functools".split())
_HARMLESS |= set("collections dataclasses copy typing numbers fractions statistics enum warnings _warnings".split())
_HARMLESS |= set("logging optree ml_dtypes contextlib types abc None".split())
_HARMFUL = {next, setattr, delattr, open, input, exec}
_READING = {"copy", "count", "index", "get", "keys", "values", "items", "union", "intersection", "difference"}
_CHANGING = {"fill", "sort", "put", "partition", "resize"}  # of an array's methods
_SEEING_FRAME = {eval, exec, locals, vars}
_TAKING_FUNCTIONS = {map, filter, sorted, functools.reduce, functools.partial}


def entered(function: Any, opens: bool = True) -> Callable[..., Any]:
    """For a function that fusee was asked to trace. It counts as the user's, even if it is installed."""
    if not (mirrors := active()):
        return function
    mirrors.adopt_package(getattr(function, "__func__", function))
    given = reaching.used if opens else lambda result: result
    return lambda *args, **kwargs: given(call(function, *args, **kwargs)())


@hook
def call(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Gives the call, for the user's own frame to make."""
    return _prepared(function, args, kwargs, False)


@hook
def call_in_message(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return _prepared(function, args, kwargs, True)


@hook
def matrix_product(a: Any, b: Any) -> Any:
    """`a @ b`. A library's matrix would turn a traced array into a real one, before that could take over."""
    for own, method, other in (a, "__matmul__", b), (b, "__rmatmul__", a):
        if isinstance(other, dispatch.Traced) and (
            implementation := dispatch.foreign(getattr(type(own), method, None))
        ):
            return implementation(own, other)
    return a @ b


def _prepared(function: Any, args: Any, kwargs: dict[str, Any], is_in_message: bool) -> Callable[[], Any]:
    if not (mirrors := active()):
        return functools.partial(operator.call, function, *args, **kwargs)
    target = callee(function, is_in_message)
    own = target.__func__ if type(target) is MethodType else target
    if type(own) is FunctionType and (is_rewritten(own.__code__) or own in TAKING_MIRRORS):
        if own.__code__.co_flags & inspect.CO_VARKEYWORDS:
            mirrors.opened(tuple(kwargs.values()))
        return functools.partial(reaching.directly, target, *args, **kwargs)
    mirrors.opened((function, target, *args, *kwargs.values()))
    if lists.TracedList in map(type, args) and package(_module_of(proxies.real_of(function))) == "numpy":
        target = functools.partial(lists.call_numpy, target)
    elif type(own) is FunctionType and is_mirrored(own):
        args, kwargs = map(unread.view, args), {name: unread.view(x) for name, x in kwargs.items()}
    elif type(function) is BuiltinMethodType and function in _SEEING_FRAME:
        _open_frame(mirrors, sys._getframe(2), args)
    elif _needs_real_numbers(function):
        args, kwargs = messages.as_plain_text(known((args, kwargs)))
    elif _is_third_party(function):
        target = functools.partial(third_party.called, target)
    return functools.partial(operator.call, target, *args, **kwargs)


def _open_frame(mirrors: Mirrors, frame: Any, args: tuple[Any, ...]) -> None:
    mirrors.opened(tuple(frame.f_locals.values()))
    if args and hasattr(frame.f_globals, "preload"):
        frame.f_globals.preload(
            re.findall(r"\w+", args[0]) if type(args[0]) is str else getattr(args[0], "co_names", ())
        )


def _module_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    own = getattr(function, "__module__", None)
    return str(own or (owner if isinstance(owner, type) else type(owner)).__module__)


def _needs_real_numbers(function: Any) -> bool:
    """The standard library tests types exactly, and much of it is in C."""
    name = package(_module_of(function)).lstrip("_")
    return name in sys.stdlib_module_names and name not in _TAKING_STAND_INS and is_library(name)


def _is_third_party(function: Any) -> bool:
    name = package(_module_of(function))
    return name not in ("numpy", "fusee", "numba") and name not in sys.stdlib_module_names and is_library(name)


def callee(function: Any, is_in_message: bool = False) -> Any:
    """What to call in its place, with arguments that are open."""
    if not (mirrors := active()):
        return function
    if type(function) is not np.ufunc and (implementation := dispatch.foreign(function)):
        return implementation
    function = mirrors.known(proxies.real_of(function))
    if twin := _twin_of(function, mirrors):
        return twin
    if _is_plain(function) and (replacement := REPLACEMENTS.get(function)):
        return replacement
    return as_it_is(function, is_in_message)


def as_it_is(function: Any, is_in_message: bool = False) -> Any:
    """For one that has no twin, or whose replacement isn't needed."""
    is_plain = _is_plain(function)
    if (proxy := proxies.proxy_of(function)) is not function:
        return proxy
    if is_plain and (function in (str, repr, format) or getattr(function, "__qualname__", "") == "str.format"):
        return functools.partial(_formatted, function, is_in_message)
    if is_plain and function in _TAKING_FUNCTIONS:
        return functools.partial(_with_twins, function)
    if type(function) in (type, abc.ABCMeta) and function not in (type, super):
        return functools.partial(_constructed, function)
    return _guarded(proxy, current_reader())


def _is_plain(function: Any) -> bool:
    return type(function) in (BuiltinMethodType, FunctionType) or issubclass(type(function), type)


def _twin_of(function: Any, mirrors: Mirrors) -> Any:
    kind = type(function)
    if kind is FunctionType:
        is_ours = function.__globals__ is vars(library) and not is_rewritten(function.__code__)
        twin = _in_library(function) if is_ours else mirrors.known(function)
        if not is_rewritten(twin.__code__):
            return None
        return (lambda *args, **kwargs: made(twin(*args, **kwargs))) if inspect.isgeneratorfunction(twin) else twin
    if kind is MethodType or (package(kind.__module__) == "fusee" and hasattr(kind, "__func__")):
        return (twin := _twin_of(function.__func__, mirrors)) and MethodType(twin, function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if package(kind.__module__) == "numba" and (plain := getattr(function, "py_func", None)):
        mirrors.adopt_package(plain)
        return callee(plain)
    if package(kind.__module__) == "fusee" and hasattr(kind, "cache_info"):  # jitted, and part of this program
        mirrors.adopt_package(function.__wrapped__)
        return _twin_of(mirrors.known(function.__wrapped__), mirrors)
    return type(real_member(kind, "__call__")) is FunctionType and _twin_of(
        MethodType(kind.__call__, function), mirrors
    )


@functools.cache
def _in_library(function: FunctionType) -> FunctionType:
    twin = twin_of(function, vars(library), {})
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return twin


def _formatted(function: Callable[..., str], is_in_message: bool, *args: Any, **kwargs: Any) -> str:
    named = {name: messages.shown(x, is_in_message) for name, x in kwargs.items()}
    return messages.text(function(*(messages.shown(x, is_in_message) for x in args), **named))


def _with_twins(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = [callee(x) if callable(x) else x for x in args[:1]]
    return made(function(*first, *args[1:], **kwargs))


def _constructed(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    mirrors = active()
    if not (mirrors and (initialise := _twin_of(cls.__init__, mirrors))):  # type: ignore[misc]
        _before_consuming(args)
        return made(cls(*args, **kwargs))
    new: Any = mirrors.known(cls.__new__)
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
    if all(block.is_explicit for block in found.blocks_since(owner)) or isinstance(owner, dispatch.Traced):
        return function
    module = _module_of(function)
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
