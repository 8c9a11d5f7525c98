"""Calls a function that fusee has no implementation of. That works if no argument depends on an array's data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusee.ir.errors import TracedValueError
from fusee.tracing import dispatch
from fusee.tracing.advice import Purpose
from fusee.tracing.dispatch import implements
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar, specialised
from fusee.tracing.tracer import Tracer, concrete


@implements(dispatch.on_constants)
def on_constants(function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        args, kwargs = map_nested(_untraced, (args, dict(kwargs)))
    except TracedValueError:
        raise dispatch.unsupported(name) from None
    return map_nested(_traced, function(*args, **kwargs))


@implements(getattr)
def array_attribute(value: Any, name: str) -> Any:
    """A NumPy scalar has an array's methods."""
    return getattr(lift(value), name)


def _untraced(value: Any) -> Any:
    if type(value) is Tracer:
        return concrete(value, Purpose.CALL)
    return specialised(value) if type(value) is Scalar else value


def _traced(value: Any) -> Any:
    return lift(value) if type(value) is np.ndarray and value.dtype.kind in "biufc" else value


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        items = [map_nested(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return {key: map_nested(function, item) for key, item in value.items()} if type(value) is dict else function(value)
