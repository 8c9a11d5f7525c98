"""Warns when a trace draws from one of NumPy's generators, since the program then keeps those values.

A draw shows as a change in the generator's state, however it was reached. Only then is the
bytecode searched for its line, so tracing pays for nothing but the comparison.
"""

from __future__ import annotations

import contextlib
import dis
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fusee.ir.source import Line, user_line

_is_watching = ContextVar("fusee_watching_draws", default=False)
_UNKNOWN, _SELF = object(), object()


@contextlib.contextmanager
def watched(roots: Sequence[Any], values: Iterable[Any]) -> Iterator[None]:
    """`roots` are the traced function and its static arguments. `values` are the globals and closures in reach."""
    module: Any = sys.modules.get("numpy.random")
    if _is_watching.get():
        yield
        return
    generators: dict[int, Any] = {}
    if hasattr(module, "rand"):  # it may be absent, or half imported by another thread
        kinds = (module.Generator, module.RandomState)
        candidates = [module.rand.__self__, *roots, *values]
        generators = {id(x): x for x in candidates if issubclass(type(x), kinds)}
    before = [_state(generator) for generator in generators.values()]
    token = _is_watching.set(True)
    try:
        yield
    finally:
        _is_watching.reset(token)
    drawn = [generator for generator, state in zip(generators.values(), before) if _state(generator) != state]
    imported: Any = sys.modules.get("numpy.random")
    if module is None and hasattr(imported, "rand"):
        # The trace itself imported it, so the only earlier state to compare with is a new generator's position.
        shared = imported.rand.__self__
        drawn = [shared] if shared.get_state()[2] != imported.RandomState().get_state()[2] else []
    if drawn:
        _warn(_Search(roots, drawn).line() or user_line())


def _state(generator: Any) -> bytes:
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _warn(line: Line | None) -> None:
    message = (
        "random values drawn from NumPy under jit are frozen when the function is traced, so every call gets the same "
        "ones. Pass in a key and draw with fusee.random, or draw outside the function and pass the values in."
    )
    warnings.warn_explicit(message, UserWarning, *(line or Line("<unknown>", 0)))


class _Search:
    """Reads the functions that a trace could have run, for the first line that draws from one of `generators`."""

    def __init__(self, roots: Sequence[Any], generators: Sequence[Any]) -> None:
        self.generators = generators
        self.classes = [root for root in roots if isinstance(root, type)]
        self.pending = list(roots)

    def line(self) -> Line | None:
        guess, seen = None, set()
        for value in self.pending:  # it grows as calls are found
            for function in _functions_in(value):
                if function not in seen:
                    seen.add(function)
                    for line, is_certain in self._draws(function.__code__, _scope(function)):
                        if is_certain:
                            return line
                        guess = guess or line
        return guess

    def _draws(self, code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[Line, bool]]:
        """Follows dotted names. A method of a local is only a guess, which goes by the method's name."""
        value = _UNKNOWN
        for step in dis.get_instructions(code):
            name, line = step.argval, Line(code.co_filename, step.positions and step.positions.lineno or 0)
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST") and name == "self":
                value = _SELF
            elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                value = scope.get(name, _UNKNOWN)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                is_method = step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr
                if value is _UNKNOWN and is_method and any(hasattr(x, name) for x in self.generators):
                    yield line, False
                value = self._attribute(value, name)
            elif step.opname != "EXTENDED_ARG":
                value = _UNKNOWN
                if isinstance(name, CodeType):
                    yield from self._draws(name, scope)
            if callable(value):
                self.pending.append(value)
                if any(getattr(value, "__self__", None) is generator for generator in self.generators):
                    yield line, True

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType):
            return vars(vars(owner).get("__wrapped__", owner)).get(name, _UNKNOWN)
        if any(owner is generator for generator in self.generators):
            return getattr(owner, name, _UNKNOWN)
        classes = self.classes if owner is _UNKNOWN or owner is _SELF else [type(owner)]
        self.pending += [vars(base)[name] for cls in classes for base in cls.__mro__ if name in vars(base)]
        return _UNKNOWN


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """The user's functions among `value` and what it wraps."""
    for _ in range(8):
        if type(value) is FunctionType and str(value.__globals__.get("__name__")).split(".")[0] not in (
            "fusee",
            "numpy",
        ):
            yield value
        own = getattr(value, "__dict__", {})
        value = value.__func__ if type(value).__name__ == "method" else own.get("__wrapped__")


def _scope(function: FunctionType) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            scope[name] = cell.cell_contents
    return scope
