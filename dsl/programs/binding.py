"""A function as `jit` was given it, and how a call's arguments reach it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.reads import Miss, Role, Source, untraced
from fusee.frontend.untracing import is_stand_in
from fusee.ir import dtypes
from fusee.programs.inputs import Inputs
from fusee.tracing import context
from fusee.tracing.operands import check_plain
from fusee.tracing.tracer import Tracer, origin_line
from fusee.values.containers import kind_of, refuse_array_like
from fusee.values.structures import ObjectOf

MOST_NAMED = 256  # positional arguments that static_argnames and static_argnums can stand in for each other on
_OTHER_ARGUMENTS = Miss("the arguments that it is given keep changing.")

# Gives the mirrors of a function, its positional arguments and its named ones.
Binder: TypeAlias = Callable[[Mirrors, Inputs], tuple[Any, Sequence[Any], Mapping[str, Any]]]


class Settings(NamedTuple):
    device: str | None
    backend: str | None
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    fast_math: bool
    expects_changes: bool = False  # for eager operations: even the first call's sizes are taken to change
    freezes_state: bool = False  # only the arguments are read again


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _argument_names(signature: inspect.Signature | None, count: int) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{number}]" for number in range(len(names), count))][:count]


class Callee:
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        # The object of a bound method, or a callable object, is an argument like any other.
        self.function, self.bound, self._donated = function, tuple[Any, ...](), settings.donate_argnums
        if type(function) is MethodType:
            self.function, self.bound = function.__func__, (function.__self__,)
        elif kind_of(function) is ObjectOf:
            self.function, self.bound = type(function).__call__, (function,)
        self.signature = signature_of(function)
        names = dict(enumerate(_argument_names(self.signature, MOST_NAMED)))
        self._static_numbers = {*settings.static_argnums, *(n for n in names if names[n] in settings.static_argnames)}
        self._static_names = {*settings.static_argnames, *(names[n] for n in settings.static_argnums if n in names)}

    def positional(self, args: Sequence[Any]) -> list[Source]:
        """With any bound object first, and with no names in a script yet."""
        labels = _argument_names(signature_of(self.function), len(self.bound) + len(args))
        sources = [Source("", value, label, Role.ARGUMENT) for value, label in zip(self.bound, labels)]
        for number, (value, label) in enumerate(zip(args, labels[len(self.bound) :])):
            places = {number, number - len(args)}
            role = Role.STATIC if places & self._static_numbers else Role.ARGUMENT
            sources.append(_checked(Source("", value, label, role, is_donated=not places.isdisjoint(self._donated))))
        return sources

    def _named(self, name: str, value: Any) -> Source:
        return _checked(Source("", value, name, Role.STATIC if name in self._static_names else Role.ARGUMENT))

    def mirror(self, mirrors: Mirrors) -> Any:
        mirrors.adopt_package(inspect.unwrap(self.function))
        return mirrors.imported(mirrors.reads.fixed(self.function, getattr(self.function, "__name__", "the function")))

    def binder(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binder:
        sources = [*self.positional(args), *(self._named(name, value) for name, value in kwargs.items())]
        count = len(sources) - len(kwargs)

        def bind(mirrors: Mirrors, _: Inputs) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
            script = mirrors.reads.script
            has_other_names = f"tuple(kwargs) != {script.constant(tuple(kwargs))}" if kwargs else "kwargs"
            script.line(f"if len(args) != {len(args)} or {has_other_names}: return {script.constant(_OTHER_ARGUMENTS)}")
            names = [*map(script.constant, self.bound), *script.unpack("args", len(args))]
            names += script.unpack("kwargs.values()", len(kwargs))
            values = [mirrors.imported(source._replace(name=name)) for source, name in zip(sources, names)]
            return self.mirror(mirrors), values[:count], dict(zip(kwargs, values[count:]))

        return bind


def _checked(source: Source) -> Source:
    """Data that has no stand-in would be compiled into the program, once for each content."""
    value = source.value
    if is_stand_in(value):
        raise context.escaped(origin_line(value) if type(value) is Tracer else None)
    if source.role is Role.STATIC:
        _require_hashable(value)
    elif isinstance(value, np.ndarray):
        check_plain(value)
        dtypes.supported(value.dtype)
    else:
        untraced(refuse_array_like, value)
    return source


def _require_hashable(value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"a static argument must be hashable, and {type(value).__name__} isn't. Pass a tuple instead."
        ) from None
