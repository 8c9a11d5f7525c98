"""The attributes of the user's classes. A class has no mirror, since its identity must hold.

Python itself looks in a class, for `a + b` or a property. So until the trace ends, each member is replaced by a
redirect. That gives the trace the member's mirror, and any other code the member.
"""

from __future__ import annotations

import abc
import functools
import os
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from fusee.frontend.state.modules import is_dunder
from fusee.frontend.state.parts import Change, Importer
from fusee.frontend.state.reads import Source
from fusee.ir.source import package
from fusee.runtime import locks
from fusee.tracing.context import active_trace

RAISES_AS_PYTHON = True
NO_MEMBER = object()
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_METHODS = (FunctionType, staticmethod, classmethod, property, functools.cached_property, functools.partialmethod)
_METHODS += (type(functools.cache(len)), functools.singledispatchmethod)  # type: ignore[assignment]
_lock = locks.new_lock()
_threads: dict[type, list[int]] = {}  # of each trace that needs a class redirected
_installed: dict[type, dict[str, Any]] = {}  # all that it then holds


class _Redirect:
    def __init__(self, cls: type, name: str, member: Any) -> None:
        self.cls, self.name, self.member = cls, name, member

    def _target(self, owner: type) -> Any:
        trace = active_trace()
        classes: Classes | None = trace.shared.get(Classes) if trace else None
        return classes.member(self, owner) if classes and self.cls in classes.sources else self.member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = self._target(owner := owner or type(instance))
        return member.__get__(instance, owner) if hasattr(type(member), "__get__") else member

    def __reduce__(self) -> Any:
        return next, (iter([self.member]),)


class _PropertyRedirect(_Redirect):
    def __set__(self, instance: Any, value: Any) -> None:
        self._target(type(instance)).__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._target(type(instance)).__delete__(instance)


def own_member(cls: type, name: str) -> Any:
    member = vars(cls).get(name, NO_MEMBER)
    return member.member if issubclass(type(member), _Redirect) else member


def real_member(cls: type, name: str) -> Any:
    """Unguarded, so only to tell what kind of thing it is."""
    return next((own_member(base, name) for base in cls.__mro__ if name in vars(base)), NO_MEMBER)


class Classes:
    """Those of the user's that were there before the call."""

    def __init__(self, mirrors: Importer) -> None:
        self.mirrors, self.reads = mirrors, mirrors.reads
        self.sources: dict[type, Source] = {}
        self._members: dict[tuple[type, str], Any] = {}

    def add(self, cls: type) -> None:
        self.sources[cls] = self.reads.fixed(cls, cls.__name__)
        with _lock:
            _threads.setdefault(cls, []).append(threading.get_ident())
            if cls not in _installed:
                _install(cls)

    def member(self, redirect: _Redirect, owner: type) -> Any:
        """Its mirror, for a lookup that began at `owner`."""
        cls, name = key = redirect.cls, redirect.name
        self.guard_absent(owner, name)
        if key not in self._members:
            if type(redirect.member) is FunctionType or not hasattr(type(redirect.member), "__get__"):
                source = self.reads.attribute(self.sources[cls], name)
            else:
                source = self.reads.call(own_member, self.sources[cls], name)._replace(label=f"{cls.__name__}.{name}")
            self._members[key] = self.mirrors.imported(source, opens=True)
        return self._members[key]

    def guard_absent(self, owner: type, name: str) -> None:
        """From the classes that a lookup passes over."""
        for cls in owner.__mro__:
            if name in vars(cls):
                return
            if cls in self.sources and (cls, name) not in self._members:
                self._members[cls, name] = NO_MEMBER
                self.reads.miss_if(self.reads.fixed(vars(cls), f"{cls.__name__}.{name}"), "{1} in {0}", name)

    def changes(self) -> Iterator[Change]:
        for cls in self.sources:
            for name in _assigned(cls):
                operands = (cls, name, vars(cls)[name]) if name in vars(cls) else (cls, name)
                yield Change(cls.__name__, setattr if name in vars(cls) else delattr, operands)

    def close(self) -> None:
        with _lock:
            for cls in self.sources:
                for name in _assigned(cls):
                    _put(cls, name, _installed[cls].get(name, NO_MEMBER))
                _threads[cls].remove(threading.get_ident())
            _restore_unneeded()


def _assigned(cls: type) -> list[str]:
    """Python keeps notes of its own under special names."""
    before, now = _installed[cls], vars(cls)
    names = [name for name in {**before, **now} if before.get(name, NO_MEMBER) is not now.get(name, NO_MEMBER)]
    return [name for name in names if not is_dunder(name)]


def _put(cls: type, name: str, member: Any) -> None:
    type.__delattr__(cls, name) if member is NO_MEMBER else type.__setattr__(cls, name, member)


def _needs_redirect(cls: type, name: str, member: Any) -> bool:
    if type(member) in _METHODS or package(type(member).__module__) == "fusee":
        return name not in ("__del__", "__new__", "__annotate__", "__annotate_func__")
    has_own_data = type(cls) not in (type, abc.ABCMeta) or issubclass(cls, tuple)  # as an enumeration has
    return not (has_own_data and name.startswith("_") or _is_machinery(cls, name, member))


def _is_machinery(cls: type, name: str, member: Any) -> bool:
    return hasattr(type(member), "__get__") or is_dunder(name) or name == "_abc_impl" or type(member) is cls


def _install(cls: type) -> None:
    for name, member in list(vars(cls).items()):
        if _needs_redirect(cls, name, member):
            _put(cls, name, (_PropertyRedirect if type(member) is property else _Redirect)(cls, name, member))
    _installed[cls] = dict(vars(cls))


def _restore_unneeded() -> None:
    for cls in [cls for cls, threads in _threads.items() if not threads]:
        del _threads[cls]
        _installed.pop(cls, None)
        for name, member in list(vars(cls).items()):
            if issubclass(type(member), _Redirect):
                _put(cls, name, member.member)


def can_redirect(cls: type) -> bool:
    """A metaclass in C, such as that of ctypes, may keep the members elsewhere."""
    setters = (base for base in type(cls).__mro__ if type(vars(base).get("__setattr__")) is type(type.__setattr__))
    return next(setters) is type and not cls.__flags__ & _IMMUTABLE


def _forget_other_threads() -> None:
    for threads in _threads.values():
        threads[:] = [thread for thread in threads if thread == threading.get_ident()]
    _restore_unneeded()


os.register_at_fork(after_in_child=_forget_other_threads)
