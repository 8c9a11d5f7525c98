"""Fills each mirror as far as an expression needs it.

Rewritten code passes a mirror on as it is, and takes single attributes and items from it. Any other use opens it.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from fusee.frontend import unread
from fusee.frontend.conversion import hook
from fusee.frontend.state.classes import NO_MEMBER, own_member, real_member
from fusee.frontend.state.mirrors import Mirrors, active
from fusee.frontend.state.modules import Globals, Module, is_dunder, module_attribute
from fusee.frontend.state.parts import Attributes, Change, Elements, Items, Part, has_plain_lookup, is_plain
from fusee.frontend.untracing import known
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer

RAISES_AS_PYTHON = True
_WHOLE = frozenset([Tracer, Scalar, int, float, bool, str, type(None)])
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, Globals)
_INERT = (FunctionType, MemberDescriptorType, type(vars(Change)["label"]))  # the last is a named tuple's field


@hook
def used(value: Any) -> Any:
    return value if type(value) in _WHOLE or not (mirrors := active()) else mirrors.opened(value)


@hook
def opening(read: Callable[[], Any]) -> None:
    with contextlib.suppress(NameError):  # it may be another scope's
        used(read())


def directly(twin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rewritten function for a caller that can take a mirror that isn't open."""
    return twin(*args, **kwargs)


@hook
def leaving(result: Any) -> Any:
    caller = sys._getframe(1).f_back
    return result if caller and caller.f_code is directly.__code__ else used(result)


def _part(owner: Any, kind: type[Part]) -> Any:
    """The part of that kind, if it is a mirror that has more to read."""
    mirror = None if type(owner) in _WHOLE or not (mirrors := active()) else mirrors.of(owner)
    return next((x for x in mirror.parts if isinstance(x, kind) and not x.is_filled), None) if mirror else None


def elements(owner: Any) -> Elements | None:
    return _part(owner, Elements) if type(owner) in (list, collections.deque) else None


def with_key(owner: Any, key: Any) -> Any:
    """`owner`, ready for that key to be looked up in it."""
    part = _part(owner, Items) if type(owner) in _DICTS else None
    if not part or not is_plain(key := known(key)):
        return filled(owner)
    part.has(key)
    return owner


@hook
def filled(owner: Any) -> Any:
    """For taking its items, which may themselves be mirrors."""
    if type(owner) in (list, collections.deque, *_DICTS):
        if part := _part(owner, Part):
            part.fill()
        return owner
    return owner if type(owner) is tuple else used(owner)


@hook
def holder(owner: Any, name: str) -> Any:
    """What to take the attribute from."""
    if type(owner) is Tracer or not (mirrors := active()):
        return owner
    if issubclass(type(owner), ModuleType):
        owner = mirrors.known(unread.real_of(owner))
        if owner is os and name == "environ":
            return SimpleNamespace(environ=mirrors.imported(mirrors.reads.fixed(os.environ, "os.environ")))
        is_own = type(owner) is Module and not name.startswith("__")
        return SimpleNamespace(**{name: module_attribute(owner, name)}) if is_own else owner
    if name == "append" and elements(owner):
        return SimpleNamespace(append=mirrors.method(owner, name))
    if name == "get" and _part(owner, Items) and real_member(type(owner), name) is dict.get:
        return SimpleNamespace(get=lambda key, default=None: used(with_key(owner, key).get(key, default)))
    return with_attribute(mirrors, owner, name)


def with_attribute(mirrors: Mirrors, owner: Any, name: str) -> Any:
    """`owner`, ready for that attribute to be read."""
    kind: Any = type(owner)
    cls = owner.__self_class__ if kind is super else owner if issubclass(kind, type) else kind
    if not _is_lookup_known(mirrors, cls, name):
        return mirrors.opened(owner)
    part = _part(owner, Attributes)
    if part and name.startswith("__") and not is_dunder(name):  # Python will put a class's name before it
        part.fill()
    if not (part and part.has(name)) and real_member(cls, name) is NO_MEMBER:
        mirrors.classes.guard_absent(cls, name)
    return owner


def _is_lookup_known(mirrors: Mirrors, cls: type, name: str) -> bool:
    """Whether it runs no code that might read another attribute unseen."""
    if name == "__dict__" or not has_plain_lookup(cls):
        return name == "__class__"
    for base in (base for base in cls.__mro__ if name in vars(base)):
        member = own_member(base, name)
        is_redirected = vars(base)[name] is not member
        is_inert = type(member) in _INERT or not hasattr(type(member), "__get__")
        if not (is_inert or is_redirected or name == "__class__"):
            return False
    return True


def is_store_known(mirrors: Mirrors, cls: type, name: str) -> bool:
    is_hooked = any(type(real_member(cls, each)) is FunctionType for each in ("__setattr__", "__delattr__"))
    return not is_hooked and _is_lookup_known(mirrors, cls, name)


@hook
def module(name: str) -> ModuleType:
    """For `from name import ...`."""
    return importlib.import_module(name, sys._getframe(1).f_globals.get("__package__"))
