"""What a function with no source sees in place of NumPy, `math` and `random`, since no hook sees what it calls."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fusee.frontend import proxies
from fusee.tracing.context import active_trace

_MODULES = {"math", "random", "numpy", *(f"numpy.{name}" for name in "fft linalg lib lib.stride_tricks random".split())}


class _Loads(NamedTuple):
    """The offsets of some of a code object's attribute loads."""

    compared: set[int]  # a side of an `is`, as in `x.dtype.type is np.float32`, which no proxy could pass
    called: set[int]  # the start of a call, from which a proxy can't escape


@functools.lru_cache(1024)
def _loads(code: CodeType) -> _Loads:
    steps = [(step, step.positions) for step in dis.get_instructions(code) if step.positions]
    calls = {(at.lineno, at.col_offset) for step, at in steps if step.opname.startswith("CALL")}
    starts = {(at.lineno, at.col_offset) for step, at in steps if step.opname == "IS_OP"} - calls
    ends = {(at.end_lineno, at.end_col_offset) for step, at in steps if step.opname == "IS_OP"}
    loads = [(step.offset, at) for step, at in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    return _Loads(
        {n for n, at in loads if (at.lineno, at.col_offset) in starts or (at.end_lineno, at.end_col_offset) in ends},
        {n for n, at in loads if (at.lineno, at.col_offset) in calls},
    )


class _ModuleProxy(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self.__dict__["__wrapped__"] = module

    def __getattr__(self, name: str) -> Any:
        real, frame = getattr(self.__wrapped__, name), sys._getframe(1)
        loads = _loads(frame.f_code)
        if not active_trace() or frame.f_lasti in loads.compared:
            return real
        return proxies.proxy_of(real) if type(real) is np.ufunc and frame.f_lasti in loads.called else view(real)


_module_proxy = functools.cache(_ModuleProxy)


def view(value: Any) -> Any:
    if type(value) is ModuleType:
        return _module_proxy(value) if value.__name__ in _MODULES else value
    return value if type(value) is np.ufunc else proxies.proxy_of(value)


def real_of(value: Any) -> Any:
    return value.__wrapped__ if type(value) is _ModuleProxy else proxies.real_of(value)
