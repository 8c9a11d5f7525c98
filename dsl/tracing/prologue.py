"""Python arithmetic on a call's scalar arguments, recorded so that each call can replay it.

The replay yields the launch parameters, and tells whether the compiled program still applies. A guard
holds the answer that the trace asked for, such as `dt > 0`, rather than the argument itself.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusee.ir.dtypes import F64, DType
from fusee.tracing.length import Length

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")
_RAISED = (ArithmeticError, ValueError, TypeError)
_FREE = object()  # in place of the answer of a step that isn't a guard


def _same(a: Any, b: Any) -> bool:
    """Tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN equal to itself."""
    return type(a) is type(b) and (a == b != 0 or repr(a) == repr(b))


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


class Prologue:
    """Values are numbered: the arguments come first."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self.values: list[Any] = []  # as they are in the call being traced
        self.sources: list[frozenset[int]] = []  # the arguments that each value depends on
        self.arguments = 0
        self.parameters: dict[tuple[int, DType], int] = {}
        self.steps: list[tuple[int, Callable[..., Any], tuple[int, ...], Any]] = []
        self._known: dict[Any, int] = {}

    def argument(self, value: Any) -> int:
        self.arguments += 1
        return self._append(value, frozenset([len(self.values)]))

    def constant(self, value: Any) -> int:
        key = (type(value), repr(value))
        if key not in self._known:
            self._known[key] = self._append(value, frozenset())
        return self._known[key]

    def _append(self, value: Any, sources: frozenset[int]) -> int:
        self.values.append(value)
        self.sources.append(sources)
        return len(self.values) - 1

    def apply(self, function: Callable[..., Any], *operands: int, guarded: bool = False) -> int:
        key = (function, operands, guarded)
        if key not in self._known:
            self._length.count_light_step()
            try:
                value = function(*(self.values[operand] for operand in operands))
            except _RAISED as error:  # the trace may go on, and then serves only calls that raise it too
                self.ask(_raises, self.constant(function), self.constant(type(error)), *operands)
                raise
            self._known[key] = self._append(value, frozenset().union(*(self.sources[n] for n in operands)))
            self.steps.append((self._known[key], function, operands, value if guarded else _FREE))
        return self._known[key]

    def ask(self, question: Callable[..., Any], *operands: int) -> Any:
        """The answer for this call. The program will serve only calls that give the same one."""
        return self.values[self.apply(question, *operands, guarded=True)]

    def specialise(self, number: int) -> Any:
        return self.ask(_identity, number)

    def parameter(self, number: int, dtype: DType) -> int:
        to_word(self.values[number], dtype)
        return self.parameters.setdefault((number, dtype), len(self.parameters))

    def source_of(self, parameter: int) -> int:
        return list(self.parameters)[parameter][0]

    def specialise_parameter(self, parameter: int) -> Any:
        number, dtype = list(self.parameters)[parameter]
        return np.array(self.specialise(number), dtype)

    def replay(self, arguments: Sequence[Any]) -> tuple[list[Any], list[int]] | None:
        """All the values and the launch parameters, or None if a guard fails or Python raises."""
        values = self.values.copy()
        values[: self.arguments] = arguments
        try:
            for number, function, operands, answer in self.steps:
                values[number] = value = function(*[values[operand] for operand in operands])
                if answer is not _FREE and not _same(value, answer):
                    return None
            return values, [to_word(values[number], dtype) for number, dtype in self.parameters]
        except _RAISED:  # tracing again raises it, from the user's line
            return None

    def specialised_arguments(self) -> list[int]:
        """The arguments that Python has seen a whole value from, rather than the answer to a question."""
        return sorted({source for n, function, *_ in self.steps if function is _identity for source in self.sources[n]})

    def guarded_arguments(self) -> set[int]:
        return {source for number, _, _, answer in self.steps if answer is not _FREE for source in self.sources[number]}
