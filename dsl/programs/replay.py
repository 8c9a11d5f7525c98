"""Writes the prologue into the script that each call runs."""

from __future__ import annotations

import operator
import struct
from collections.abc import Mapping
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


class Replay(NamedTuple):
    """Names in the script."""

    values: list[str]  # of each of the prologue's
    words: str  # of the tuple of launch parameters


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
    return Replay(names, _words(script, prologue, names))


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


def _words(script: Script, prologue: Prologue, names: list[str]) -> str:
    """All at once, since each call of Python's costs as much as packing several."""
    if not prologue.parameters:
        return "()"
    codes, operands = zip(*(_word(script, names[n], prologue.values[n], dtype) for n, dtype in prologue.parameters))
    pack, unpack = struct.Struct("".join(codes)).pack, struct.Struct(f"{len(codes)}q").unpack
    return script.define(script.call(unpack, script.call(pack, *operands)))


def _word(script: Script, name: str, value: Any, dtype: DType) -> tuple[str, str]:
    """Its code for `struct`, and what to pack."""
    if dtype == F64:
        return "d", name
    if dtype == I64 and type(value) in (int, np.int64):
        return "q", name
    return "q", script.call(to_word, name, script.constant(dtype))
