"""Python's arithmetic on scalar arguments, as C. It covers what gives a float64."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.backends.c.spelling import literal
from fusee.ir import dtypes
from fusee.tracing.prologue import Prologue
from fusee.tracing.scalars import passed_on

_TOTAL = {operator.add: "{} + {}", operator.sub: "{} - {}", operator.mul: "{} * {}"}
_TOTAL |= {operator.neg: "-{}", operator.pos: "{}", operator.abs: "__builtin_fabs({})"}  # type: ignore[dict-item]
# Python may raise for these.
_PARTIAL: dict[Any, str] = {operator.truediv: "{} / {}", operator.pow: "__builtin_pow({}, {})"}
_PARTIAL |= {getattr(math, name): f"__builtin_{name}({{}})" for name in "sqrt exp log sin cos tan tanh".split()}


class Arithmetic(NamedTuple):
    texts: dict[int, str]  # of each of the prologue's values that C can find
    lines: list[tuple[str, str | None]]  # each statement, and the condition under which Python would have raised
    refused: list[int]  # the arguments that something else is done with


def _raises(function: Any, result: str, operands: Sequence[str]) -> str:
    if function is operator.truediv:
        return f"{operands[1]} == 0"
    numbers, finite = (
        " && ".join(map(test.format, operands)) for test in ("!__builtin_isnan({})", "__builtin_isfinite({})")
    )
    return f"__builtin_isnan({result}) ? {numbers} : __builtin_isinf({result}) && {finite}"


def translate(prologue: Prologue, arguments: Mapping[int, str]) -> Arithmetic:
    texts, lines, refused = dict(arguments), list[tuple[str, str | None]](), set[int]()
    for number, value in enumerate(prologue.values):
        if (
            number not in prologue.arguments
            and number not in prologue.steps
            and type(value) in (int, float, np.float64)
        ):
            texts[number] = literal(np.float64(value))
    for number, (function, operands, _) in prologue.steps.items():
        value, known = prologue.values[number], [texts[n] for n in operands if n in texts]
        template = _TOTAL.get(function) or _PARTIAL.get(function) or ""
        if function is passed_on and known:
            texts[number] = known[0]
        elif type(value) in (float, np.float64) and template.count("{}") == len(known) == len(operands):
            name = texts[number] = f"s{number}"
            known = [f"(double){text}" for text in known]
            raises = _raises(function, name, known) if function in _PARTIAL and type(value) is float else None
            lines.append((f"const double {name} = {template.format(*known)};", raises))
        elif not (function is type and value in (float, np.float64)):  # a power that would be complex is a NaN here
            refused.add(number)
    return Arithmetic(texts, lines, prologue.arguments_behind(refused | _needing_other_conversions(prologue)))


def _needing_other_conversions(prologue: Prologue) -> set[int]:
    """The values whose parameters C's casts don't make as NumPy does."""
    numbers = set[int]()
    for number, dtype in prologue.parameters:
        is_truncated = np.dtype(type(prologue.values[number])).kind == "f" and dtype.kind in "iu"
        if dtypes.is_half(dtype) or is_truncated:
            numbers.add(number)
    return numbers
