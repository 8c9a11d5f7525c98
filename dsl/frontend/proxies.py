"""Makes `np.zeros(n)`, `np.float32(t)` and `math.sqrt(t)` traceable, although no protocol fires for them.

The user's code calls a proxy in their place, which acts as the real thing outside a trace. NumPy is never patched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from fusee.functions.ragged import Ragged
from fusee.tracing import dispatch
from fusee.tracing.context import active_trace
from fusee.tracing.operands import contains_traced, lift
from fusee.tracing.scalars import Scalar, replayed
from fusee.tracing.tracer import Tracer, is_scalar, is_weak

RESOLVERS: list[Callable[[Any], Any]] = []  # for a function, each gives another to call, or None
_SCALAR_TYPES = [np.dtype(code).type for code in "?bhilBHILefdFD"]


class _UfuncProxy:
    """A ufunc's protocol doesn't look into lists, as in `np.maximum.reduce([a, b, c])`."""

    __slots__ = ("real",)

    def __init__(self, real: Any) -> None:
        self.real = real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        count = getattr(self.real, "nin", 2 if self.real.__name__ == "outer" else 1)
        operands = [lift(x) if isinstance(x, (list, tuple)) and contains_traced(x) else x for x in args[:count]]
        return self.real(*operands, *args[count:], **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        return _UfuncProxy(found) if name in ("reduce", "accumulate", "outer") else found


class _ClassProxy(type):
    """The metaclass of a subclass that passes for its base."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = cls.__base__
        if real is np.ndarray and active_trace():
            return dispatch.call_function(real, args, kwargs)
        if not (active_trace() and contains_traced(args)):
            return real(*args, **kwargs)  # type: ignore[misc]
        if type(args[0]) is Scalar:
            return replayed(real, *args)  # type: ignore[arg-type]
        result = lift(args[0]).astype(real)
        return result if result.ndim else result[()]

    def __instancecheck__(cls, value: Any) -> bool:
        if type(value) is Tracer:
            return cls.__base__ is (value.dtype.type if is_scalar(value) else np.ndarray) and not is_weak(value)
        return isinstance(value, cls.__base__)  # type: ignore[arg-type]

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__base__)  # type: ignore[arg-type]

    def __eq__(cls, other: object) -> bool:
        return other is cls or cls.__base__ == other

    def __hash__(cls) -> int:
        return hash(cls.__base__)

    def __repr__(cls) -> str:
        return repr(cls.__base__)


class _IndexProxy:
    """For np.mgrid, np.r_ and their kin."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getitem__(self, key: Any) -> Any:
        return dispatch.IMPLEMENTATIONS[type(self.real)](key) if active_trace() else self.real[key]


def _function_proxy(real: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def proxy(*args: Any, **kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        rows = args[0] if args and type(args[0]) in (list, tuple) else args[:1]
        if (ragged := next((x for x in rows if type(x) is Ragged), None)) is not None:  # some creators have no protocol
            return ragged.__array_function__(real, (Ragged,), args, kwargs)
        if active_trace() and (real in dispatch.CREATORS or _hides_traced(operands)):
            return dispatch.call_function(real, args, kwargs)
        return real(*args, **kwargs)

    return proxy


def _hides_traced(operands: list[Any]) -> bool:
    """Whether there is a traced value that NumPy's own dispatch might not see."""
    first_is_seen = operands and type(operands[0]) in (Tracer, Scalar)
    return not first_is_seen and contains_traced(operands) and not any(hasattr(x, "_takes_over") for x in operands)


def _math_proxy(real: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(real)
    def proxy(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not any(type(x) in (Tracer, Scalar) for x in args):
            return real(*args, **kwargs)
        if not any(type(x) is Tracer for x in args) and name not in ("frexp", "modf"):
            return replayed(real, *args)
        traced = dispatch.IMPLEMENTATIONS.get(real)
        if traced is None:
            return real(*args)
        if any(np.ndim(x) for x in args):
            raise TypeError(f"math.{name} takes only scalars. Use NumPy's function for an array.")
        return traced(*args)

    return proxy


@functools.cache
def _proxies() -> dict[int, Any]:
    """By the identity of what each stands for."""
    proxies: dict[int, Any] = {}
    for real in (np.ndarray, *_SCALAR_TYPES):
        proxies[id(real)] = _ClassProxy(real.__name__, (real,), {"__module__": "numpy", "__slots__": ()})
    for real in dispatch.IMPLEMENTATIONS:
        if not isinstance(real, (type, np.ufunc)) and str(getattr(real, "__module__", "")).startswith("numpy"):
            proxies[id(real)] = _function_proxy(real)
    for real in (np.mgrid, np.ogrid, np.r_, np.c_):
        if type(real) in dispatch.IMPLEMENTATIONS:
            proxies[id(real)] = _IndexProxy(real)
    for name, real in vars(math).items():
        if callable(real) and not name.startswith("_"):
            proxies[id(real)] = _math_proxy(real, name)
    return proxies


@functools.cache
def _reals() -> dict[int, Any]:
    return {id(proxy): proxy.__wrapped__ for proxy in _proxies().values() if type(proxy) is FunctionType}  # type: ignore[attr-defined]


def proxy_of(function: Any) -> Any:
    """To call in its place."""
    if type(function) is np.ufunc:
        return _UfuncProxy(function)
    if type(function) is BuiltinMethodType and type(function.__self__) is np.ufunc:
        return getattr(_UfuncProxy(function.__self__), function.__name__)
    resolved = (proxy for resolve in RESOLVERS if (proxy := resolve(function)))
    return _proxies().get(id(function)) or next(resolved, function)


def real_of(value: Any) -> Any:
    """What a proxy stands for, so that none outlives a trace."""
    if type(value) is _ClassProxy:
        return value.__base__
    if type(value) is FunctionType:
        return _reals().get(id(value), value)
    return value.real if type(value) in (_UfuncProxy, _IndexProxy) else value
