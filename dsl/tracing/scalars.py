"""The stand-in for an int, a float or a NumPy scalar that comes from outside the function."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.ir import build, ops
from fusee.ir.dtypes import DType
from fusee.ir.graph import Node, Type
from fusee.ir.sizes import Size
from fusee.tracing import context, dispatch
from fusee.tracing.context import Trace

NUMBERS = (int, float, complex, np.number, np.bool_)
_OWN_NUMBERS = ("fractions", "decimal", "datetime")  # modules whose arithmetic takes only real numbers


class Scalar:
    """Arithmetic with other numbers stays Python and is replayed on each call. With arrays it is a parameter.

    It is not a subclass of int or float, since C code would read the value out of one unseen.
    """

    __slots__ = ("_trace", "_number")
    __array_priority__ = 100

    def __init__(self, trace: Trace, number: int) -> None:
        self._trace, self._number = trace, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(example(self))  # what isinstance sees

    def _ask(self, question: Callable[..., Any], *others: Any) -> Any:
        return self._trace.prologue.ask(question, *_numbers(self._trace, (self, *others)))

    def __bool__(self) -> bool:
        return bool(self._ask(bool))

    def __int__(self) -> int:
        return int(self._ask(int))

    def __index__(self) -> int:
        return operator.index(as_size(self)) if is_size(self) else int(self._ask(operator.index))

    def __float__(self) -> float:
        return float(specialised(self))

    def __complex__(self) -> complex:
        return complex(specialised(self))

    def __hash__(self) -> int:
        return hash(specialised(self))

    def __repr__(self) -> str:
        return repr(specialised(self) if context.active_trace() else example(self))

    def __str__(self) -> str:
        return str(specialised(self))

    def __format__(self, specification: str) -> str:
        return format(specialised(self), specification)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(specialised(self), dtype)

    def __copy__(self) -> Scalar:
        return self

    def __deepcopy__(self, memo: Any) -> Scalar:
        return self

    def __round__(self, *digits: Any) -> Any:
        return replayed(round, self, *digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (hasattr(example(self), name) or name == "at"):
            raise AttributeError(f"{type(example(self)).__name__!r} object has no attribute {name!r}")
        if name in ("real", "imag", "numerator", "denominator"):
            return replayed(getattr, self, name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize", "nbytes"):
            return getattr(example(self), name)
        if name in ("item", "astype", "conjugate", "is_integer", "bit_length"):
            return functools.partial(replayed, getattr(type(example(self)), name), self)
        if isinstance(example(self), np.generic):
            return dispatch.IMPLEMENTATIONS[getattr](self, name)
        return getattr(specialised(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(is_number, inputs)):
            return replayed(_quiet(ufunc), *inputs)
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _OF_SCALARS and not kwargs and all(map(is_number, args)):
            return replayed(function, *args)
        return dispatch.call_function(function, args, kwargs)


_OF_SCALARS = {np.clip, np.round, np.around, np.isclose, np.real, np.imag, np.sinc, np.fix}


@functools.cache
def _quiet(ufunc: np.ufunc) -> Callable[..., Any]:
    return np.errstate(all="ignore")(lambda *operands: ufunc(*operands))


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS)


def _numbers(trace: Trace, operands: tuple[Any, ...]) -> list[int]:
    active, prologue = context.active_trace(), trace.prologue
    if active is None or any(type(x) is Scalar and x._trace.prologue is not active.prologue for x in operands):
        raise context.escaped(None)
    return [x._number if type(x) is Scalar else prologue.constant(x) for x in map(for_user, operands)]


def example(x: Scalar) -> Any:
    """Its value in the call being traced. That is for its type only: the program must not depend on it."""
    return x._trace.prologue.values[x._number]


def specialised(x: Scalar) -> Any:
    """Its value. The program will serve only calls in which it is the same."""
    if is_size(x):  # so that `explain` can name the line
        operator.index(as_size(x))
    return x._trace.prologue.specialise(*_numbers(x._trace, (x,)))


def is_same_number(a: Scalar, b: Scalar) -> bool:
    return a._number == b._number


def prologue_number(x: Scalar) -> int:
    """Where a replay leaves its value."""
    return x._trace.prologue.apply(passed_on, *_numbers(x._trace, (x,)))


def passed_on(value: Any) -> Any:
    return value


def parameter_node(x: Scalar, dtype: DType) -> Node:
    trace = context.current()
    if dtype.itemsize == 8 or dtype.kind == "f":
        if (size := trace.prologue.as_size(_numbers(trace, (x,))[0], lambda _: None)) is not None:
            return build.scalar(trace.graph, size, dtype)
    return trace.graph.add(ops.Parameter(Type((), dtype), trace.prologue.parameter(prologue_number(x), dtype)))


def is_size(x: Any) -> bool:
    """Whether it is made from the sizes of arrays."""
    return type(x) is Scalar and x._trace.prologue.as_size(x._number, lambda _: None) is not None


def is_changing(x: Any) -> bool:
    return type(x) is Size or (type(x) is Scalar and x._number in x._trace.prologue.changing)


def as_size(x: Any) -> int:
    """`operator.index` for a length or a bound. It stays open if it has been seen to change."""
    if type(x) is Size:
        return x
    if not is_changing(x) or not isinstance(example(x), (int, np.integer)):
        return operator.index(x)
    prologue, outside = x._trace.prologue, x._trace.outside

    def of_other(number: int) -> int:
        return outside.size_of(number) if number in prologue.changing else operator.index(prologue.specialise(number))

    size: int = prologue.as_size(*_numbers(x._trace, (x,)), of_other)
    return size


def for_user(x: Any) -> Any:
    """A size, or a tuple of them, as something that does all that an int does."""
    if type(x) is tuple and Size in map(type, x):
        return tuple(map(for_user, x))
    if type(x) is not Size:
        return x
    outside = context.current().outside
    assert outside
    return outside.scalar_of(x)


def replayed(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of some numbers, computed again on each call if any of them comes from an argument."""
    trace = _trace_of(operands)
    if trace is None:
        return function(*operands)
    result = Scalar(trace, trace.prologue.apply(function, *_numbers(trace, operands)))
    if function is operator.pow:  # 2 ** -1 is a float, and (-1) ** 0.5 is complex
        result._ask(type)
    return result


def answer(question: Callable[..., Any], *operands: Any) -> Any:
    """`question` of some numbers, as a plain value that the program may depend on."""
    trace = _trace_of(operands)
    return question(*operands) if trace is None else trace.prologue.ask(question, *_numbers(trace, operands))


def _trace_of(operands: tuple[Any, ...]) -> Trace | None:
    return next((x._trace for x in map(for_user, operands) if type(x) is Scalar), None)


def _binary(function: Callable[[Any, Any], Any], flipped: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if is_number(other):
            return replayed(function, other, self) if flipped else replayed(function, self, other)
        if isinstance(other, (list, tuple, str, bytes)) or type(other).__module__ in _OWN_NUMBERS:
            return function(other, specialised(self)) if flipped else function(specialised(self), other)
        return NotImplemented

    return method


def _unary(function: Callable[[Any], Any]) -> Callable[[Scalar], Any]:
    return lambda self: replayed(function, self)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Scalar, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), flipped=True))
for _name in "lt le gt ge eq ne".split():
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in "neg pos abs invert floor ceil trunc".split():
    setattr(Scalar, f"__{_name}__", _unary(getattr(operator, _name, None) or getattr(math, _name)))
