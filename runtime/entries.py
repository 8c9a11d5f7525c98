"""Finds NumPy's C functions for `ops.Entry`, through structures that its stable ABI fixes."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import ops
from fusee.ir.dtypes import DType
from fusee.ir.graph import Type
from fusee.ir.layout import contiguous
from fusee.ir.plan.steps import Call, LibraryCall
from fusee.runtime import support
from fusee.runtime.support import ffi

_GET_ARRAY_FUNCTIONS = 365  # in NumPy's table of C functions
_SORTS, _STABLE = {"sort": 33, "argsort": 36}, 2  # words into a dtype's PyArray_ArrFuncs
_UFUNC_LOOPS = 2  # words after the object's header, and then come their data


class _Loop(NamedTuple):
    """A function like a ufunc's inner loop."""

    address: int
    data: int
    core_axes: Sequence[Sequence[str]]  # the names of each argument's


def words_of(step: Call) -> list[int]:
    """For `fz_linked_entry`, or nothing if this NumPy has no C function for it."""
    if not (isinstance(step, LibraryCall) and isinstance(op := step.op, ops.Entry)):
        return []
    operands = [Type(layout.shape, buffer.dtype) for buffer, layout in step.inputs]
    types = [*operands, *op.types[op.in_place : -1]]
    loop = _sorting(op, types[0].dtype) if isinstance(op.function, str) else _of_ufunc(op.function, types)
    if loop is None:
        return []
    sizes: dict[str, int] = {}
    outer_steps, core_steps = [], []
    for (shape, dtype), names in zip(types, loop.core_axes):
        core = shape[len(shape) - len(names) :]
        sizes |= dict(zip(names, core))
        outer_steps.append(math.prod(core) * dtype.itemsize)
        core_steps += [math.prod(core[axis + 1 :]) * dtype.itemsize for axis in range(len(core))]
    nbytes = contiguous(types[0].shape).size * types[0].dtype.itemsize
    dimensions = [nbytes // outer_steps[0], *sizes.values()]
    counts = len(operands), len(operands) + len(op.types), len(dimensions)
    return [loop.address, loop.data, nbytes * op.in_place, *counts, *dimensions, *outer_steps, *core_steps]


def _words_at(address: int) -> Any:
    return ffi.cast("int64_t *", address)


def _of_ufunc(ufunc: np.ufunc, types: Sequence[Type]) -> _Loop | None:
    letters = "".join(dtype.char for _, dtype in types)
    choices = [each.replace("->", "") for each in ufunc.types]
    fields = _words_at(id(ufunc) + object.__basicsize__)
    if letters not in choices or not fields[_UFUNC_LOOPS]:
        return None
    number, (loops, data) = choices.index(letters), (fields[_UFUNC_LOOPS + n] for n in range(2))
    core_axes = [re.findall(r"\w+", each) for each in re.findall(r"\((.*?)\)", ufunc.signature or "")]
    return _Loop(_words_at(loops)[number], data and _words_at(data)[number], core_axes)


def _sorting(op: ops.Entry, dtype: DType) -> _Loop | None:
    if op.path == "flatnonzero":
        return _Loop(support.load().address("fz_positions"), 0, [["n"], [], ["n"]])
    function = _array_functions(dtype)[_SORTS[op.path] + _STABLE * (op.function == "stable")]
    return _Loop(support.load().address(f"fz_{op.path}_rows"), function, [["n"], [], ["n"]]) if function else None


def _array_functions(dtype: DType) -> Any:
    core: Any = np._core
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = _words_at(pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(core._multiarray_umath._ARRAY_API, None))
    return ffi.cast("int64_t *(*)(int64_t)", table[_GET_ARRAY_FUNCTIONS])(id(dtype))
