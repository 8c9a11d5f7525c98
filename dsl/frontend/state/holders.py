"""The mirrors of the standard library's objects that hold others where no attribute or item shows them."""

from __future__ import annotations

import collections
import contextvars
import threading
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

from fusee.frontend.state.mirrors import Mirrors, mirrors_of
from fusee.frontend.state.parts import Change, Part
from fusee.frontend.state.reads import Source

_UNSET = object()
_VIEWS = {
    type(getattr(kind(), name)()): name
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}


@mirrors_of(slice)
def _slice(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    bounds = (mirrors.reads.attribute(source, name, can_change=False) for name in ("start", "stop", "step"))
    return slice(*(mirrors.imported(bound, opens=True) for bound in bounds))


@mirrors_of(MappingProxyType)
def _mapping_proxy(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    return mirrors.add(source, MappingProxyType(mirrors.imported(mirrors.reads.call(dict, source), opens=True)))


@mirrors_of(*_VIEWS)
def _view(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    mapping = _mapping_proxy(mirrors, mirrors.reads.attribute(source, "mapping"))
    return mirrors.add(source, getattr(mapping, _VIEWS[type(source.value)])())


class _Local:
    pass


@mirrors_of(threading.local)
def _thread_local(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    copy = _Local()
    copy.__dict__ = mirrors.imported(mirrors.reads.call(vars, source), opens=True)
    return mirrors.add(source, copy)


class _Setting(Part):
    """Of a context variable."""

    def __init__(self, mirrors: Mirrors, source: Source) -> None:
        self.before = mirrors.imported(mirrors.reads.call(_setting, source), opens=True)
        default = {} if self.before is _UNSET else {"default": self.before}
        super().__init__(mirrors, source, contextvars.ContextVar(source.value.name, **default))
        self.is_filled = True

    def contents(self) -> Iterable[Any]:
        return ()

    def changes(self) -> Iterator[Change]:
        if (now := _setting(self.copy)) is not self.before:
            yield self._change(contextvars.ContextVar.set, now)


def _setting(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return _UNSET


@mirrors_of(contextvars.ContextVar)
def _context_variable(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    return mirrors.add(source, (part := _Setting(mirrors, source)).copy, part, is_open=True)
