"""Writes the prologue into the script that each call runs."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.frontend.state.reads import Miss, Source
from fusee.frontend.state.script import Script
from fusee.ir.dtypes import F64, I64, DType
from fusee.tracing.prologue import Prologue, to_word
from fusee.tracing.scalars import passed_on
from fusee.values.structures import Static

_OPERATORS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_OPERATORS |= {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}
MOST_NAMED = 5  # numbers in a warning


class Word(NamedTuple):
    code: str  # for `struct`
    formula: str


class Replay(NamedTuple):
    """Names in the script."""

    values: list[str]  # of each of the prologue's
    words: list[Word]  # of the launch parameters


def write(script: Script, prologue: Prologue, arguments: Mapping[int, Source]) -> Replay:
    guards = [number for number, step in prologue.steps.items() if step.is_guard]
    titles = [arguments[number].title for number in prologue.arguments_behind(guards)]
    miss = script.constant(
        Miss(
            f"Python needs the value of {', '.join(titles[:MOST_NAMED])}, which keeps changing. "
            "Keep it out of shapes, or make it a 0-d array, so that a branch on it is compiled."
        )
    )
    names: list[str] = []
    for number, value in enumerate(prologue.values):
        if not (step := prologue.steps.get(number)):
            names.append(arguments[number].name if number in arguments else script.constant(value))
            continue
        names.append(_applied(script, step.function, [names[operand] for operand in step.operands]))
        if step.is_guard:
            script.line(f"if {_differs(script, names[-1], value)}: return {miss}")
    return Replay(names, [_word(script, names[n], prologue.values[n], dtype) for n, dtype in prologue.parameters])


def _applied(script: Script, function: Any, operands: list[str]) -> str:
    if function is passed_on:
        return operands[0]
    symbol = _OPERATORS.get(function)
    return script.define(f" {symbol} ".join(operands) if symbol else script.call(function, *operands))


def _differs(script: Script, name: str, value: Any) -> str:
    if type(value) is bool:
        return f"{name} is not {value}"
    if type(value) is int:
        return f"type({name}) is not int or {name} != {script.constant(value)}"
    return f"{script.call(Static, name)} != {script.constant(Static(value))}"


def _word(script: Script, name: str, value: Any, dtype: DType) -> Word:
    """Whatever may raise is done now, and not as it is packed."""
    if dtype == F64:
        return Word("d", script.define(f"float({name})") if type(value) is int else name)
    if dtype == I64 and type(value) in (int, np.int64):
        script.line(f"if not {-(2**63)} <= {name} < {2**63}: raise OverflowError")
        return Word("q", name)
    return Word("q", script.define(script.call(to_word, name, script.constant(dtype))))


def packed(script: Script, words: Sequence[Word]) -> str:
    """All at once, since each call of Python's costs as much as packing several."""
    return script.call(struct.Struct("".join(word.code for word in words)).pack, *(word.formula for word in words))


def as_ints(script: Script, words: Sequence[Word]) -> str:
    return script.call(struct.Struct(f"{len(words)}q").unpack, packed(script, words)) if words else "()"
