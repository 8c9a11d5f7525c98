"""Python arithmetic on a call's numbers, recorded so that each call can replay it.

The replay yields the launch parameters, and tells whether the compiled program still applies. A guard
holds the answer that the trace asked for, such as `dt > 0`, rather than the number itself.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import sizes
from fusee.ir.dtypes import F64, DType
from fusee.tracing.length import Length

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
_OF_SIZES: dict[Any, Any] = {each: each for each in (operator.add, operator.sub, operator.mul, operator.neg)}
_OF_SIZES |= {each: each for each in (operator.floordiv, operator.mod)} | {min: sizes.smallest, max: sizes.largest}
_OF_SIZES |= {int: operator.pos, operator.index: operator.pos}
_RAISED = (ArithmeticError, ValueError, TypeError)


def _identity(value: Any) -> Any:
    return value


def _raises(function: Callable[..., Any], kind: type[Exception], *operands: Any) -> bool:
    try:
        function(*operands)
    except kind:
        return True
    return False


def to_word(value: Any, dtype: DType) -> int:
    """The bits of `value` as `dtype`, in the low bytes of an int64. Raises as NumPy would if it doesn't fit."""
    if dtype is F64:
        return int(_WORD.unpack(_DOUBLE.pack(value))[0])
    return int.from_bytes(np.array(value, dtype).tobytes(), "little", signed=True)


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]
    is_guard: bool


class Prologue:
    """Values are numbered. Each is an argument, a constant or the result of a step."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self.values: list[Any] = []  # as they are in the call being traced
        self.arguments: set[int] = set()
        self.steps: dict[int, Step] = {}
        self.parameters: list[tuple[int, DType]] = []
        self.changing: set[int] = set()  # the values that differed in an earlier call, or come from such
        self.sizes: dict[int, int] = {}  # the values that are sizes
        self._known: dict[Any, int] = {}

    def argument(self, value: Any) -> int:
        self.arguments.add(number := self._append(value))
        return number

    def constant(self, value: Any) -> int:
        key = (type(value), repr(value))
        if key not in self._known:
            self._known[key] = self._append(value)
        return self._known[key]

    def _append(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def apply(self, function: Callable[..., Any], *operands: int, guarded: bool = False) -> int:
        step = Step(function, operands, guarded)
        if step not in self._known:
            self._length.count_light_step()
            try:
                value = function(*(self.values[operand] for operand in operands))
            except _RAISED as error:  # the trace may go on, and then serves only calls that raise it too
                self.ask(_raises, self.constant(function), self.constant(type(error)), *operands)
                raise
            self._known[step] = self._append(value)
            self.steps[self._known[step]] = step
            if not self.changing.isdisjoint(operands):
                self.changing.add(self._known[step])
        return self._known[step]

    def as_size(self, number: int, of_other: Callable[[int], int | None]) -> int | None:
        """Sums, products and quotients keep their form. `of_other` gives the size for any other changing int."""
        if number in self.sizes or not isinstance(self.values[number], Integral):
            return self.sizes.get(number)
        step = self.steps.get(number)
        if not step and number not in self.arguments:
            return int(self.values[number])
        if step and step.function in _OF_SIZES and all(type(self.values[n]) is int for n in step.operands):
            operands = [self.as_size(operand, of_other) for operand in step.operands]
            size = None if any(each is None for each in operands) else _OF_SIZES[step.function](*operands)
        else:
            size = of_other(number)
        if size is not None:
            self.sizes[number] = size
        return size

    def ask(self, question: Callable[..., Any], *operands: int) -> Any:
        """The answer for this call. The program will serve only calls that give the same one."""
        return self.values[self.apply(question, *operands, guarded=True)]

    def specialise(self, number: int) -> Any:
        return self.ask(_identity, number)

    def parameter(self, number: int, dtype: DType) -> int:
        if (number, dtype) not in self._known:
            self._refuse_unfit(number, dtype)
            self._known[number, dtype] = len(self.parameters)
            self.parameters.append((number, dtype))
        return self._known[number, dtype]

    def _refuse_unfit(self, number: int, dtype: DType) -> None:
        try:
            to_word(self.values[number], dtype)
        except _RAISED:
            self.apply(to_word, number, self.constant(dtype))  # which raises it under a guard

    def source_of(self, parameter: int) -> int:
        return self.parameters[parameter][0]

    def specialise_parameter(self, parameter: int) -> Any:
        number, dtype = self.parameters[parameter]
        return np.array(self.specialise(number), dtype)

    def arguments_behind(self, numbers: Iterable[int]) -> list[int]:
        reached = set(numbers)
        for number, step in reversed(self.steps.items()):
            reached.update(step.operands if number in reached else ())
        return sorted(reached & self.arguments)

    def specialised_arguments(self) -> list[int]:
        """The arguments that Python has seen a whole value from, rather than the answer to a question."""
        return self.arguments_behind(number for number, step in self.steps.items() if step.function is _identity)
