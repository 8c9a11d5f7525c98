"""Makes `np.zeros(n)`, `np.float32(t)` and `math.sqrt(t)` traceable, although no protocol fires for them.

While anything is being traced, names in the user's modules and closures that refer to NumPy, to
`math` or to one of their functions refer to proxies instead. A proxy acts as the real thing in any
context that isn't tracing. NumPy itself is never patched.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.dtypes import F64
from fusee.ir.source import is_library, package
from fusee.runtime import locks
from fusee.tracing import dispatch, draws
from fusee.tracing.context import active_trace
from fusee.tracing.operands import contains_traced, converted, lift
from fusee.tracing.scalars import Scalar, replayed
from fusee.tracing.sealed import Sealed, must_seal
from fusee.tracing.tracer import Tracer, is_scalar, is_weak, weak

_SCALAR_TYPES = [np.dtype(code).type for code in "?bhilBHILefdFD"]

_lock = locks.new_lock()
_tracing: list[int] = []  # the thread of each trace in progress
_memoised: set[CodeType] = set()  # of the user's functions under functools.cache
_STAGER = "fusee.programs.staging"
_swapped: list[tuple[Any, Any, Any]] = []  # a namespace and a name, or a cell and None; and what was there


def _is_tracing() -> bool:
    """What a memoised function makes outlives the trace, so it must be real."""
    frame: FrameType | None = sys._getframe(1) if _memoised else None
    while frame is not None and frame.f_code not in _memoised and frame.f_globals.get("__name__") != _STAGER:
        frame = frame.f_back
    return active_trace() is not None and (frame is None or frame.f_code not in _memoised)


class _Loads(NamedTuple):
    """The offsets of some of a code object's attribute loads."""

    compared: set[int]  # a side of an `is`, as in `x.dtype.type is np.float32`, which no proxy could pass
    called: set[int]  # the start of a call, from which a proxy can't escape


@functools.lru_cache(1024)
def _loads(code: CodeType) -> _Loads:
    steps = [(step, step.positions) for step in dis.get_instructions(code) if step.positions]
    is_rewritten = not all(map(str.isidentifier, code.co_freevars))  # then each call asks for its own proxy
    calls = {(at.lineno, at.col_offset) for step, at in steps if step.opname.startswith("CALL") and not is_rewritten}
    starts = {(at.lineno, at.col_offset) for step, at in steps if step.opname == "IS_OP"} - calls
    ends = {(at.end_lineno, at.end_col_offset) for step, at in steps if step.opname == "IS_OP"}
    loads = [(step.offset, at) for step, at in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    return _Loads(
        {n for n, at in loads if (at.lineno, at.col_offset) in starts or (at.end_lineno, at.end_col_offset) in ends},
        {n for n, at in loads if (at.lineno, at.col_offset) in calls},
    )


class _ModuleProxy(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self.__dict__["__wrapped__"] = module

    def __getattr__(self, name: str) -> Any:
        real = getattr(self.__wrapped__, name)
        proxy, frame = _proxies().get(id(real)), sys._getframe(1)
        if type(real) is np.ufunc:
            return _UfuncProxy(real) if active_trace() and frame.f_lasti in _loads(frame.f_code).called else real
        if proxy is None or not _is_tracing():
            return real
        return real if type(proxy) is _ClassProxy and frame.f_lasti in _loads(frame.f_code).compared else proxy

    def __reduce__(self) -> Any:
        return __import__, (self.__name__, None, None, ["_"])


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
        if args and hasattr(type(args[0]), "_takes_over"):  # some creators have no protocol of their own
            return args[0].__array_function__(real, (type(args[0]),), args, kwargs)
        if _is_tracing() and (real in dispatch.CREATORS or _hides_traced(operands)):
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
        return weak(traced(*(converted(x, F64) for x in args)))

    return proxy


@functools.cache
def _proxies() -> dict[int, Any]:
    """By the identity of what each stands for."""
    modules = (math, np, np.fft, np.linalg, np.lib, np.lib.stride_tricks)
    proxies: dict[int, Any] = {id(module): _ModuleProxy(module) for module in modules}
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
    return _proxies().get(id(function), function)


def for_tracing(value: Any) -> Any:
    """What the function sees of a static argument. A module, as `self.xp` may be, is proxied like a global."""
    if not active_trace():
        return value
    if type(value) is ModuleType:
        return _proxies().get(id(value), value)
    return Sealed(value) if must_seal(value) else value


def real_of(value: Any) -> Any:
    """What a proxy stands for, so that none outlives a trace."""
    if type(value) is _ClassProxy:
        return value.__base__
    if type(value) is FunctionType:
        return _reals().get(id(value), value)
    return value.__wrapped__ if type(value) in (_ModuleProxy, Sealed) else value


def _holders(functions: Iterable[Any]) -> Iterator[dict[str, Any] | CellType]:
    """The namespaces and closure cells of the user's modules, of `functions`, and of what those can reach."""
    roots = [root for root in functions if not must_seal(root)]
    packages = {package(getattr(root, "__module__", "")) for root in roots} - {"fusee", "numpy"}
    packages -= sys.stdlib_module_names

    def is_users(module: Any) -> bool:
        return not is_library(module) or package(module) in packages

    pending = roots + [module for name, module in list(sys.modules.items()) if is_users(name)]
    seen: dict[int, Any] = {}
    while pending:
        item = pending.pop()
        if seen.setdefault(id(item), pending) is not pending:
            continue
        seen[id(item)] = item
        if type(item) is dict or (type(item) is CellType and _is_filled(item)):
            yield item
        elif type(item) is type(_proxies) and type(item.__wrapped__) is FunctionType and is_users(item.__module__):
            _memoised.add(item.__wrapped__.__code__)
        pending += _reached_from(item, is_users)


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _reached_from(item: Any, is_users: Callable[[Any], bool]) -> list[Any]:
    """A dict is reached only as a namespace: one that is a variable's value is data."""
    kind = type(item)
    if kind is dict:
        return _without_dicts(item.values())
    if kind is CellType:
        return _without_dicts([item.cell_contents]) if _is_filled(item) else []
    if kind is ModuleType:
        return [item.__dict__] if is_users(item.__name__) else []
    if kind is FunctionType and is_users(item.__globals__.get("__name__")):
        return [item.__globals__, *(item.__closure__ or ())]
    if kind in (type, _ABC):
        return [*item.__bases__, *_without_dicts(vars(item).values())] if is_users(item.__module__) else []
    if kind is functools.partial:
        return [item.func]
    if kind.__name__ in ("Jitted", "Transformed", "function", "staticmethod", "classmethod", "method"):
        return [getattr(item, "__func__", None) or getattr(item, "__wrapped__", None)]
    return []


def _without_dicts(values: Iterable[Any]) -> list[Any]:
    return [value for value in list(values) if type(value) is not dict]


_ABC = type(Iterable)


def _contents(holders: Iterable[dict[str, Any] | CellType]) -> Iterator[Any]:
    for holder in holders:
        yield from [holder.cell_contents] if isinstance(holder, CellType) else list(holder.values())


@contextlib.contextmanager
def installed(*functions: Any) -> Iterator[None]:
    proxies = _proxies()
    try:
        with _lock:
            _tracing.append(threading.get_ident())
            holders = list(_holders(functions))
            for holder in holders:
                if isinstance(holder, CellType):
                    if id(real := holder.cell_contents) in proxies:
                        _swapped.append((holder, None, real))
                        holder.cell_contents = proxies[id(real)]
                    continue
                for name, real in [item for item in list(holder.items()) if id(item[1]) in proxies]:
                    _swapped.append((holder, name, real))
                    holder[name] = proxies[id(real)]
        with draws.watched(functions, _contents(holders)):
            yield
    finally:
        with _lock:
            with contextlib.suppress(ValueError):  # Ctrl-C came before it was added
                _tracing.remove(threading.get_ident())
            if not _tracing:
                _restore()


def _restore() -> None:
    _memoised.clear()
    while _swapped:
        holder, name, real = _swapped.pop()
        if name is None and holder.cell_contents is _proxies()[id(real)]:
            holder.cell_contents = real
        elif name is not None and holder.get(name) is _proxies()[id(real)]:
            holder[name] = real


def _forget_other_threads() -> None:
    _tracing[:] = [thread for thread in _tracing if thread == threading.get_ident()]
    if not _tracing:
        _restore()


os.register_at_fork(after_in_child=_forget_other_threads)
