"""Lets a pickle carry the source of a function and its helpers, for a process that doesn't have their files."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from fusee.frontend import sources
from fusee.frontend.sources import Excerpt
from fusee.ir.source import is_library

_WRAPPED = ("__wrapped__", "__func__", "func", "py_func", "fget", "fset")
Source = tuple[str, int, int, tuple[str, ...]]  # the function's name and first line, and an excerpt


def with_sources(recipe: tuple[Any, ...], function: Any) -> tuple[Any, ...]:
    found = [
        (each.__code__.co_name, each.__code__.co_firstlineno, excerpt.first, tuple(excerpt.lines))
        for each in _functions(function)
        for _, excerpt in filter(None, [sources.definition_of(each)])
    ]
    make, arguments, *rest = recipe
    return received, (found, make, arguments), *rest


def received(found: Sequence[Source], make: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    for name, line, first, lines in found:
        known = sources.carried.setdefault((name, line), [])
        if (excerpt := Excerpt(first, lines)) not in known:
            known.insert(0, excerpt)
    return make(*arguments)


def _functions(root: Any) -> Iterator[FunctionType]:
    pending, seen = [root], {}
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen[id(thing)] = thing
        if type(thing) is FunctionType and not is_library(thing.__module__):
            yield thing
            pending += _used_by(thing)
        elif isinstance(thing, type):
            pending += [] if is_library(thing.__module__) else [*thing.__bases__, *vars(thing).values()]
        elif callable(thing) or isinstance(thing, (property, classmethod)):
            pending += [
                type(thing),
                getattr(thing, "__self__", None),
                *(getattr(thing, name, None) for name in _WRAPPED),
            ]
        else:
            pending.append(type(thing))


def _used_by(function: FunctionType) -> Iterator[Any]:
    for code in sources.codes_in(function.__code__):
        yield from (function.__globals__.get(name) for name in code.co_names)
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents
