"""Calls an installed library. If that draws from the generators that all code shares, the program makes the call."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.frontend.draws import step
from fusee.frontend.kinds import kind_of
from fusee.ir.errors import UnsupportedError
from fusee.tracing import context
from fusee.tracing.tracer import Tracer

RAISES_AS_PYTHON = True


def _shared_states() -> tuple[Any, Any]:
    is_imported = hasattr(sys.modules.get("numpy.random"), "rand")
    return random.getstate(), np.random.get_state(legacy=False) if is_imported else None


def called(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = _shared_states()
    result = function(*args, **kwargs)
    python, numpy = _shared_states()
    if python == before[0] and (before[1] is None or pickle.dumps(numpy) == pickle.dumps(before[1])):
        return result
    random.setstate(before[0])
    if before[1] is not None:
        np.random.set_state(before[1])
    if type(result) not in (int, float, np.ndarray, Tracer) and not isinstance(result, np.number):
        raise UnsupportedError("this call draws random numbers, and gives no number or array. Make it outside jit.")
    return step(context.current(), getattr(function, "__name__", "call"), function, args, kwargs, [kind_of(result)])[0]
