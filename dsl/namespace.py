"""NumPy's functions under fusee's name. Each is traced under jit, and runs at once outside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee import eager
from fusee.arrays import Array
from fusee.calling import trees
from fusee.functions import ufuncs
from fusee.runtime import devices
from fusee.tracing import dispatch
from fusee.tracing.context import active_trace


def function(real: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Outside jit, NumPy arrays give NumPy's result, and fusee's arrays give fusee's."""
    creates = real in dispatch.CREATORS

    def call(*args: Any, **kwargs: Any) -> Any:
        if active_trace():
            return eager.traced(real, args, kwargs)
        device = kwargs.pop("device", None) if creates else None
        leaves = trees.flatten((args, kwargs))[0]
        if any(type(x) is not Array and hasattr(x, "__cuda_array_interface__") for x in leaves):
            args = tuple(eager.as_array(x) if hasattr(x, "__cuda_array_interface__") else x for x in args)
        elif not creates and not any(type(x) is Array for x in leaves) and any(type(x) is np.ndarray for x in leaves):
            return real(*args, **kwargs)
        result = eager.run(real, args, kwargs)
        return result if device is None else result.to_device(devices.parse(device))

    call.__name__ = call.__qualname__ = name or real.__name__
    call.__module__, call.__doc__ = "fusee", f"See numpy.{real.__name__}."
    call.__wrapped__ = real  # type: ignore[attr-defined]
    return call


def _is_implemented(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return dispatch.ufunc_method(value, "__call__") is not None
    return (
        callable(value)
        and not isinstance(value, type)
        and value.__hash__ is not None
        and value in dispatch.IMPLEMENTATIONS
    )


NAMES: dict[str, Any] = {
    name: function(value, name) for name, value in vars(np).items() if name[0] != "_" and _is_implemented(value)
}
NAMES |= {"erf": function(ufuncs.erf), "e": np.e, "pi": np.pi, "inf": np.inf, "nan": np.nan, "newaxis": None}
NAMES |= {
    name: getattr(np, name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()
}
