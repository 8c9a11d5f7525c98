"""What plain Python would have in place of a stand-in: its class and, where that can be known, its value."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from fusee.tracing.advice import Purpose
from fusee.tracing.methods import ArrayMethods, Flat
from fusee.tracing.scalars import Scalar, example, specialised
from fusee.tracing.tracer import Tracer, concrete, known_value, scalar_type
from fusee.values.array_base import ArrayBase


def is_stand_in(value: Any) -> bool:
    kind = type(value)
    return kind is Scalar or kind is Flat or (issubclass(kind, ArrayMethods) and not issubclass(kind, ArrayBase))


def python_type(value: Any) -> type:
    kind = type(value)
    if kind is Scalar:
        return type(example(value))
    if is_stand_in(value):
        return np.flatiter if kind is Flat else (kind is Tracer and scalar_type(value)) or np.ndarray
    if issubclass(kind, ModuleType) and kind.__module__.startswith("fusee."):
        return ModuleType
    return vars(kind).get("_stands_for_class", kind)


def known(value: Any, must_know: bool = False) -> Any:
    """With real numbers and arrays, in any lists, tuples and dicts. The program is specialised on them."""
    kind = type(value)
    if kind is Scalar:
        return specialised(value)
    if kind is Tracer:
        return concrete(value, Purpose.CALL) if must_know or known_value(value) is not None else value
    if kind in (list, tuple, dict):
        old = [x for pair in value.items() for x in pair] if kind is dict else value
        new = [known(x, must_know) for x in old]
        if any(a is not b for a, b in zip(old, new)):
            return dict(zip(new[::2], new[1::2])) if kind is dict else kind(new)
    return value
