"""`fusee.Array` and its operations outside jit. On the CPU NumPy does them. On a GPU each is a small program.

Those pass all their sizes as launch parameters, so that a new shape compiles nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.arrays.reading import ReadableArray
from fusee.functions import grouping
from fusee.ir.errors import DataDependentError, DeviceError, TracedValueError
from fusee.ir.layout import Layout, NDArray
from fusee.ir.source import user_line
from fusee.programs.binding import Settings
from fusee.programs.dispatcher import Dispatcher
from fusee.runtime import pools
from fusee.runtime.foreign import is_foreign
from fusee.tracing import dispatch
from fusee.tracing.context import active_trace
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer
from fusee.values import trees
from fusee.values.array_base import adopt, is_regular, moved, wrap_numpy
from fusee.values.structures import Structure

MOST_FUNCTIONS = 256  # whose programs are kept
_WRITES_FIRST = {operator.setitem, np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis}


class Array(ReadableArray):
    """An array on the CPU or a GPU, with NumPy's operators, methods and protocols.

    GPU work is queued: reading an array on the host waits for it, and raises any check that failed on the way.
    Make one with `fusee.asarray`, `fusee.device_put` or a creation function.
    """

    __slots__ = ()
    __module__ = "fusee"
    __array_priority__ = 50

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(type(x) in (Tracer, Scalar) for x in inputs):
            return NotImplemented
        return run(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return NotImplemented if Tracer in types else run(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return run(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        run(operator.setitem, (self, key, value), {})

    def __reduce__(self) -> Any:
        return _unpickle, (np.array(self._numpy()), self.device)


def _unpickle(value: NDArray, device: str) -> Array:
    return from_numpy(value) if device == "cpu" else moved(from_numpy(value), device, False)


_unpickle.__module__ = "fusee.arrays"  # where stored pickles look for it


def from_numpy(x: NDArray) -> Array:
    return wrap_numpy(Array, x)


def traced(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`function` in the active trace, whether or not any argument is traced yet."""
    ufunc = function if isinstance(function, np.ufunc) else getattr(function, "__self__", None)
    if isinstance(ufunc, np.ufunc):
        return dispatch.call_ufunc(ufunc, "__call__" if ufunc is function else function.__name__, args, kwargs)
    if function in (operator.getitem, operator.setitem):
        return function(lift(args[0]) if function is operator.getitem else dispatch.writable(args[0]), *args[1:])
    return dispatch.call_function(function, args, kwargs)


@functools.lru_cache(MOST_FUNCTIONS)
def jitted(function: Callable[..., Any], device: str, backend: str | None = None) -> Dispatcher:
    settings = Settings(device, backend, (), (), (), fast_math=False, expects_changes=True)

    def operation(*args: Any, **kwargs: Any) -> Any:
        if function is np.bincount:  # jit takes a minlength for the length
            return grouping.bincount(*args, **kwargs)
        return traced(function, args, kwargs)

    operation.__name__ = function.__name__
    return Dispatcher(operation, settings, Array)


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if active_trace():
        return traced(function, args, kwargs)
    leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
    if len(places := sorted({x.device for x in leaves if type(x) is Array})) > 1 and function is not operator.setitem:
        error = DeviceError(
            f"mixed devices: operands are on {places[0]} and {places[1]}. Move one with fusee.device_put."
        )
        error.line = user_line()
        raise error
    target = args[0].device if function is operator.setitem else places[0] if places else "cpu"
    if target != "cpu":
        enabled = modes.changed(jit_disabled=False) if modes.current.get().jit_disabled else contextlib.nullcontext()
        with enabled, contextlib.suppress(DataDependentError, TracedValueError):
            return jitted(function, target)(*args, **kwargs)
    return _in_numpy(function, leaves, structure, target)


def _in_numpy(function: Callable[..., Any], leaves: Sequence[Any], structure: Structure, device: str) -> Any:
    """For a GPU, only a call that needs an array's value as a plain number or a shape comes here."""
    args, kwargs = trees.unflatten(structure, iter(leaves))
    writes = function in _WRITES_FIRST or getattr(function, "__name__", "") == "at"
    written = [x for x in trees.flatten([args[0] if writes else None, kwargs.get("out")])[0] if type(x) is Array]
    views = {id(x): x._numpy(any(x is y for y in written)) for x in leaves if type(x) is Array}
    args, kwargs = trees.unflatten(structure, (views.get(id(x), x) for x in leaves))
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    if function is np.unique_values:  # NumPy's are in no order, but libraries take them to be sorted
        result = np.sort(result)
    for x in written:
        if x.device != "cpu":
            x[...] = views[id(x)]
    owners = [(x, views[id(x)]) for x in leaves if type(x) is Array]
    return wrapped(result, device, owners)


def wrapped(result: Any, device: str, owners: Sequence[tuple[Array, NDArray]] = ()) -> Any:
    """NumPy's result with its arrays as ours. A view of one of `owners` shares that one's storage."""
    if isinstance(result, (list, tuple)):
        items = [wrapped(item, device, owners) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if not isinstance(result, (np.ndarray, np.number, np.bool_)) and type(result).__name__ != "bfloat16":
        return result
    result = np.asarray(result)
    for owner, view in owners:
        if result is view:
            return owner
        memory, size = owner._memory, result.itemsize
        if result.base is not None and device == "cpu" and result.size and is_regular(result):
            distance = pools.address_of(result) - memory.address
            if 0 <= distance < memory.nbytes and distance % size == 0:
                layout = Layout(result.shape, tuple(stride // size for stride in result.strides), distance // size)
                return Array(memory, layout, result.dtype, result.flags.writeable)
    array = from_numpy(result)
    return array if device == "cpu" else moved(array, device, False)


def as_array(value: Any) -> Array:
    """Anything that NumPy would make an array of, or any foreign array, without a copy if it has memory."""
    if type(value) is not Array and not isinstance(value, (np.ndarray, np.generic)):
        value = adopt(Array, value) if is_foreign(value) else np.asarray(value)
    return value if type(value) is Array else from_numpy(np.asanyarray(value))
