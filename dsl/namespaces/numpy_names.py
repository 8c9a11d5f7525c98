"""NumPy's functions under fusee's name. Each is traced under jit, and runs at once outside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.arrays import Array, eager
from fusee.arrays.placement import device_put
from fusee.functions import ufuncs
from fusee.runtime.foreign import is_foreign
from fusee.tracing import dispatch
from fusee.tracing.context import active_trace
from fusee.values import trees

# These give a fusee.Array even when they are given NumPy's.
_MAKERS = {np.array, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.full, np.linspace}
_MAKERS |= {np.zeros_like, np.ones_like, np.full_like}
_TAKE_DEVICE = {np.zeros, np.ones, np.full, np.arange, np.eye, np.linspace, np.astype}
_TAKE_DEVICE |= {np.zeros_like, np.ones_like, np.full_like, np.fft.fftfreq, np.fft.rfftfreq}


def _is_foreign(x: Any) -> bool:
    return type(x) is not Array and is_foreign(x)


def function(real: Any, name: str | None = None) -> Callable[..., Any]:
    """Outside jit, NumPy arrays give NumPy's result, and any other arrays give fusee's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.pop("device", None) if real in _TAKE_DEVICE else None
        result = eager.traced(real, args, kwargs) if active_trace() else _run(real, args, kwargs)
        return result if device is None or getattr(result, "device", None) == device else device_put(result, device)

    call.__name__ = call.__qualname__ = name or real.__name__
    module = str(getattr(real, "__module__", "")).split(".")[1:2]  # pickle finds it by these names
    call.__module__ = f"fusee.{module[0]}" if module in (["linalg"], ["fft"]) else "fusee"
    call.__doc__ = f"See numpy.{real.__name__}."
    call.__wrapped__ = real  # type: ignore[attr-defined]
    if isinstance(real, np.ufunc) and real.nin == 2 and not real.signature:
        for method in ("reduce", "accumulate", "outer", "at"):
            setattr(call, method, function(getattr(real, method)))
    return call


def _run(real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = trees.flatten((args, kwargs))
    if any(map(_is_foreign, leaves)):
        args, kwargs = trees.unflatten(structure, (eager.as_array(x) if _is_foreign(x) else x for x in leaves))
    elif real not in _MAKERS and Array not in (kinds := set(map(type, leaves))) and np.ndarray in kinds:
        return real(*args, **kwargs)
    return eager.run(real, args, kwargs)


def _is_implemented(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return ufuncs.ufunc_method(value, "__call__") is not None
    is_function = callable(value) and not isinstance(value, type) and value.__hash__ is not None
    return is_function and value in dispatch.IMPLEMENTATIONS


NAMES: dict[str, Any] = {
    name: function(value, name) for name, value in vars(np).items() if name[0] != "_" and _is_implemented(value)
}
NAMES |= {"erf": function(ufuncs.erf), "broadcast_shapes": np.broadcast_shapes}
NAMES |= {"e": np.e, "pi": np.pi, "inf": np.inf, "nan": np.nan, "newaxis": None}
NAMES |= {name: getattr(np, name) for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()}
NAMES |= {name: getattr(np, name) for name in "float16 float32 float64 complex64 complex128".split()}
