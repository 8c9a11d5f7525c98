"""Internal: SciPy's functions on traced arrays, written over NumPy's. Each module loads when it is first needed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from fusee.frontend.state.mirrors import Mirrors, mirrors_of
from fusee.frontend.state.reads import Source
from fusee.tracing import dispatch

SUBPACKAGES = "fft", "linalg", "ndimage", "signal", "sparse", "spatial", "special", "stats"


def _module(subpackage: str) -> Any:
    return importlib.import_module(f"fusee.scientific.{subpackage}")


def _subpackage_of(function: Any) -> str | None:
    own: Any = function.__self__ if type(function) is MethodType else function
    if type(plain := getattr(own, "__wrapped__", own) if type(own) is FunctionType else own) is np.ufunc:
        return "special" if hasattr(sys.modules.get("scipy.special"), plain.__name__) else None
    is_named = type(own) is FunctionType or isinstance(own, type) or type(own).__module__ == "uarray"  # as scipy.fft's
    module = own.__module__ if is_named else type(own).__module__
    package, subpackage, *_ = f"{module}.".split(".")
    return subpackage if package == "scipy" and subpackage in SUBPACKAGES else None


def _implementation(function: Any) -> Callable[..., Any] | None:
    subpackage = "scipy" in sys.modules and _subpackage_of(function)
    return _module(subpackage).resolve(function) if subpackage else None


@mirrors_of("scipy")
def _mirror(mirrors: Mirrors, source: Source) -> Any:
    stand_in = _module("sparse").imported(mirrors, source) if _subpackage_of(source.value) == "sparse" else None
    return mirrors.instance(source) if stand_in is None else stand_in


dispatch.FOREIGN.append(_implementation)
