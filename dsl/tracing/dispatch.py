"""Routes Python's and NumPy's protocols to `fusee.functions`, whose implementations register here.

The key is NumPy's function, Python's for an operator, or one of this module's that stands for many.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fusee.ir.errors import DataDependentError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
CREATORS: set[Any] = set()  # functions that must make a traced array even when they are given none
FOREIGN: list[Callable[[Any], Any]] = []  # each gives an implementation of another package's function, or None


class Traced:
    """The base of the stand-in for an array."""

    __slots__ = ()


def implements(*functions: Any, creates: bool = False) -> Callable[[Function], Function]:
    """Registers a function under NumPy's. If NumPy's takes `out` and it doesn't, `out` is handled here."""

    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        CREATORS.update(functions if creates else ())
        return implementation

    return register


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}"
    implementation = IMPLEMENTATIONS.get(function)
    if implementation is None:
        return on_constants(function, name, args, kwargs)
    options = {key: value for key, value in kwargs.items() if value is not np._NoValue}
    accepted = _keywords(implementation) if options else None
    out = options.pop("out", None) if accepted is not None and "out" not in accepted else None
    if accepted is not None and (unknown := [key for key in options if key not in accepted]):
        return on_constants(function, f"{name} with {unknown[0]}=", args, kwargs)
    return into(out, implementation(*args, **options))


def foreign(function: Any) -> Callable[..., Any] | None:
    return next(filter(None, (resolve(function) for resolve in FOREIGN)), None)


def call_with(function: Any, *args: Any, **kwargs: Any) -> Any:
    return call_function(function, args, kwargs)


def takes(implementation: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    accepted = _keywords(implementation) if options else None
    return accepted is None or accepted.issuperset(options)


@functools.cache
def _keywords(implementation: Callable[..., Any]) -> frozenset[str] | None:
    parameters = inspect.signature(implementation).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return IMPLEMENTATIONS[call_ufunc](ufunc, method, inputs, options)


def on_constants(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls what fusee has no implementation of, which works if no argument depends on an array's data."""
    return IMPLEMENTATIONS[on_constants](function, name, args, kwargs)


def into(out: Any, result: Any) -> Any:
    """`result`, or `out` with the result written into it."""
    out = out[0] if isinstance(out, tuple) else out
    if out is None:
        return result
    if writable(out).shape != result.shape:
        raise ValueError(f"output has shape {out.shape}, but the result has shape {result.shape}")
    out[...] = result
    return out


def writable(target: Any) -> Any:
    if not isinstance(target, Traced):
        raise UnsupportedError(
            f"a traced value can't be written into an untraced {type(target).__name__}, such as one that a library "
            "has made. Write into np.array of it."
        )
    return target


def unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is not supported under jit. Call it outside the jitted function or through fusee.pure_callback, "
        "or write it with the functions that docs/numpy.md lists."
    )


def data_dependent(name: str) -> DataDependentError:
    return DataDependentError(
        f"the shape of the result of {name} depends on the data, which jit can't compile. "
        "Call it outside the jitted function."
    )
