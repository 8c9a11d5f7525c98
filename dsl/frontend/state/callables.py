"""The mirror of a function is its twin, over mirrors of its globals and closure. Other callables hold functions."""

from __future__ import annotations

import functools
import inspect
import weakref
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from fusee.frontend.conversion import is_rewritten, twin_of
from fusee.frontend.state.mirrors import Mirrors, mirrors_of
from fusee.frontend.state.modules import names_in_class_bodies, real_globals
from fusee.frontend.state.parts import Attributes
from fusee.frontend.state.reads import Role, Source, untraced
from fusee.frontend.syntax.nodes import HOOKS
from fusee.frontend.untracing import known, python_type
from fusee.ir.source import package
from fusee.values import trees

RAISES_AS_PYTHON = True
_INNER = ("__wrapped__", "_rules", "py_func")  # where fusee's and Numba's wrappers keep the user's functions


@mirrors_of(FunctionType)
def _function(mirrors: Mirrors, source: Source) -> Any:
    function = source.value
    if source.role is not Role.STATE:
        mirrors.adopt_package(function)
    source = source._replace(role=Role.STATE)
    if hasattr(function, "dispatch") and hasattr(function, "registry"):
        return _dispatching(mirrors, source)
    return _twin(mirrors, source) if mirrors.is_users(function) else _installed(mirrors, source)


def _twin(mirrors: Mirrors, source: Source) -> FunctionType:
    function, reads = source.value, mirrors.reads
    reads.guard_type(source)
    reads.guard_identity(reads.attribute(source, "__code__")._replace(label=source.label))
    reads.guard_identity(reads.attribute(source, "__globals__", can_change=False)._replace(label=source.label))
    closure = reads.attribute(source, "__closure__", can_change=False) if function.__closure__ else source
    cells = {
        name: mirrors.cell(reads.item(closure, number, can_change=False)._replace(label=name))
        for number, name in enumerate(function.__code__.co_freevars)
        if name != HOOKS
    }
    names = mirrors.globals(real_globals(function))
    twin = twin_of(function, names, {name: cell.copy for name, cell in cells.items()})
    mirrors.add(source, twin, attributes := Attributes(mirrors, source, twin), is_open=True)
    is_read = is_rewritten(twin.__code__)
    for cell in cells.values():  # only now, since it may be in its own closure
        if cell.has("cell_contents") and not is_read:
            cell.show(mirrors.for_unread)
    if function.__defaults__:
        twin.__defaults__ = mirrors.imported(reads.attribute(source, "__defaults__"), opens=not is_read)
    if function.__kwdefaults__:
        twin.__kwdefaults__ = mirrors.imported(reads.attribute(source, "__kwdefaults__"), opens=True)
    if vars(function):
        attributes.fill()
        mirrors.opened(tuple(attributes.contents()))
    if not is_read:
        names.preload(names_in_class_bodies(function))
    return twin


def _installed(mirrors: Mirrors, source: Source) -> Any:
    """One that decorates a function of the user's, as `contextmanager` does, gets that one's mirror."""
    function, reads = source.value, mirrors.reads
    if package(function.__globals__.get("__name__")) == "fusee":
        return _wrapper(mirrors, source)
    reads.guard_identity(source)
    if not mirrors.is_users(inspect.unwrap(function)):
        return function
    inner = mirrors.imported(reads.attribute(source, "__wrapped__"))
    holders = [n for n, cell in enumerate(function.__closure__ or ()) if cell == type(cell)(function.__wrapped__)]
    return mirrors.add(source, trees.reclosed(function, dict.fromkeys(holders, inner)))


@mirrors_of("fusee", "numba")
def _wrapper(mirrors: Mirrors, source: Source) -> Any:
    """It stays itself. When it calls the function that it holds, `Mirrors.known` gives the mirror."""
    if hasattr(type(source.value), "__func__"):
        return _method(mirrors, source)
    mirrors.reads.guard_identity(source)
    for name in _INNER:
        if inspect.getattr_static(source.value, name, None) is not None:
            mirrors.imported(mirrors.reads.attribute(source, name, can_change=False)._replace(role=Role.STATE))
    return source.value


def _overload(mirrors: Mirrors, find: Source, first: Any) -> Any:
    cls, reads = python_type(first), mirrors.reads
    return mirrors.imported(reads.result_of(find, reads.script.constant(cls), value=find.value(cls)))


def _dispatching(mirrors: Mirrors, source: Source) -> Any:
    find = mirrors.reads.attribute(source, "dispatch")

    def dispatch(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _overload(mirrors, find, first)(first, *args, **kwargs)

    return mirrors.add(source, functools.update_wrapper(dispatch, source.value, updated=()))


@mirrors_of(type(functools.cache(len)))
def _memoised(mirrors: Mirrors, source: Source) -> Any:
    """What it keeps outlives the trace, so each call asks the real one, with real arguments."""
    reads = mirrors.reads

    def real(value: Any) -> Source:
        return mirrors.source_of(value) or reads.fixed(known(value, must_know=True), "")

    def memoised(*args: Any, **kwargs: Any) -> Any:
        positional, named = list(map(real, args)), {name: real(value) for name, value in kwargs.items()}
        value = untraced(source.value, *(x.value for x in positional), **{k: x.value for k, x in named.items()})
        keywords = [f"**dict([({reads.script.constant(name)}, {x.name})])" for name, x in named.items()]
        return mirrors.imported(reads.result_of(source, *(x.name for x in positional), *keywords, value=value), True)

    reads.guard_identity(source)
    vars(memoised).update(cache_info=source.value.cache_info, cache_clear=source.value.cache_clear)
    return mirrors.add(source, functools.update_wrapper(memoised, source.value, updated=()))


@mirrors_of(MethodType, BuiltinMethodType)
def _method(mirrors: Mirrors, source: Source) -> Any:
    value, reads = source.value, mirrors.reads
    if type(value) is BuiltinMethodType and isinstance(value.__self__, (ModuleType, type, type(None))):
        reads.guard_value(source)
        return value
    reads.guard_type(source)
    owner = mirrors.imported(reads.attribute(source, "__self__", can_change=False)._replace(label=source.label))
    if type(owner) is type(value.__self__) and type(value) is not BuiltinMethodType:
        function = mirrors.imported(reads.attribute(source, "__func__", can_change=False))
        return mirrors.add(source, type(value)(function, owner))
    reads.guard_value(reads.attribute(source, "__name__", can_change=False))
    return mirrors.add(source, mirrors.method(owner, value.__name__))


def _parts(mirrors: Mirrors, source: Source, *names: str) -> list[Any]:
    mirrors.reads.guard_type(source)
    return [mirrors.imported(mirrors.reads.attribute(source, name, can_change=False)) for name in names]


@mirrors_of(functools.partial, functools.partialmethod)
def _partial(mirrors: Mirrors, source: Source) -> Any:
    function, args, keywords = _parts(mirrors, source, "func", "args", "keywords")
    return mirrors.add(source, type(source.value)(function, *args, **mirrors.opened(keywords)))


@mirrors_of(staticmethod, classmethod)
def _of_class(mirrors: Mirrors, source: Source) -> Any:
    return type(source.value)(*_parts(mirrors, source, "__func__"))


@mirrors_of(property)
def _property(mirrors: Mirrors, source: Source) -> Any:
    return property(*(each and mirrors.given_mirrors(each) for each in _parts(mirrors, source, "fget", "fset", "fdel")))


@mirrors_of(functools.cached_property)
def _cached_property(mirrors: Mirrors, source: Source) -> Any:
    copy = functools.cached_property(mirrors.given_mirrors(*_parts(mirrors, source, "func")))
    copy.attrname = source.value.attrname
    return copy


@mirrors_of(functools.singledispatchmethod)
def _dispatching_method(mirrors: Mirrors, source: Source) -> Any:
    find = mirrors.reads.attribute(mirrors.reads.attribute(source, "dispatcher"), "dispatch")

    def dispatch(owner: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _overload(mirrors, find, first).__get__(owner, type(owner))(first, *args, **kwargs)

    return dispatch


@mirrors_of(weakref.ref)
def _reference(mirrors: Mirrors, source: Source) -> Any:
    mirrors.reads.guard_type(source)
    return mirrors.add(source, lambda: mirrors.imported(mirrors.reads.result_of(source, value=source.value()), True))
