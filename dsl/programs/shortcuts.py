"""A quick way to a program that has been used twice: straight-line checks of the arguments, and then its run.

It saves the walk and the hash that make a key, which cost several times as much as a small kernel. A call
that it doesn't recognise goes to the next shortcut, and in the end has its key made.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fusee.programs.keys import DeviceArrayType, LeafType, NumpyType, type_of
from fusee.programs.program import Program
from fusee.programs.running import RunWriter
from fusee.programs.script import Script
from fusee.values.containers import slots
from fusee.values.structures import Again, DictOf, Leaf, ListOf, ObjectOf, SliceOf, Static, Structure, TupleOf

MISS = object()
MOST_LINES = 3000
Shortcut: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class _TooGeneral(Exception):
    pass


def no_shortcut(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def make(program: Program, bound: tuple[Any, ...]) -> Shortcut:
    script = Script("shortcut", "args", "kwargs")
    checker = _Checker(script, program)
    try:
        checker.match(program.key.positional, f"{script.constant(bound)} + args" if bound else "args", knows_type=True)
        checker.match(program.key.named, "kwargs", knows_type=True)
    except _TooGeneral:
        return no_shortcut
    containers = f"[{', '.join(checker.containers)}]"
    if len(checker.containers) > 2:  # beside kwargs: one container in two places is another structure
        script.line(f"if len(set(map(id, {containers}))) != {len(checker.containers)}: return {checker.miss}")
    if program.watched or program.staged.scalars:
        script.line(f"admitted = {script.constant(program.admit)}([{', '.join(checker.leaves)}])")
        script.line(f"if admitted is None: return {checker.miss}")
    RunWriter(script, checker.leaves, program.staged, program.convention, program.executable).write(containers)
    return script.function()


class _Checker:
    """Writes the checks that a value has a structure, and names its leaves and containers."""

    def __init__(self, script: Script, program: Program) -> None:
        self.script, self.constant, self.miss = script, script.constant, script.constant(MISS)
        self.leaf_types, self.array_class = iter(program.key.leaf_types), program.convention.array_class
        self.leaves: list[str] = []
        self.containers: list[str] = []

    def _miss_if(self, *conditions: str) -> None:
        self.script.line(f"if {' or '.join(conditions)}: return {self.miss}")
        if len(self.script.lines) > MOST_LINES:
            raise _TooGeneral

    def match(self, structure: Structure, x: str, knows_type: bool = False) -> None:
        match node := structure.node:
            case Leaf():
                self._leaf(x, next(self.leaf_types))
            case Static() if type(node.value) not in (set, bytearray):  # those may have changed in place
                is_other = f"{self.script.call(Static, x)} != {self.constant(node)}"
                self._miss_if(f"{x} is not {self.constant(node.value)} and {is_other}")
            case Again():
                self._miss_if(f"{x} is not {self.containers[node.number]}")
            case TupleOf() | ListOf() | SliceOf() | DictOf() | ObjectOf():
                if not knows_type:
                    self._miss_if(f"type({x}) is not {self.constant(node.cls)}")
                if not isinstance(node, (TupleOf, SliceOf)):
                    self.containers.append(x)
                names = self.script.unpack(self._children(structure, x), len(structure.children))
                for child, name in zip(structure.children, names):
                    self.match(child, name)
            case _:
                raise _TooGeneral

    def _children(self, structure: Structure, x: str) -> str:
        """Checks a container's keys or its length, and gives its children."""
        match node := structure.node:
            case TupleOf() | ListOf():
                self._miss_if(f"len({x}) != {len(structure.children)}")
                return x
            case SliceOf():
                return f"{x}.start, {x}.stop, {x}.step"
            case DictOf() if node.cls is dict and set(node.key_types) <= {str}:
                items = x
            case ObjectOf() if node.cls.__dictoffset__ and not slots(node.cls):
                items = f"{x}.__dict__"
            case _:
                raise _TooGeneral
        self._miss_if(f"tuple({items}) != {self.constant(node.keys)}" if node.keys else items)
        return f"{items}.values()"

    def _leaf(self, x: str, leaf_type: LeafType) -> None:
        self.leaves.append(x)
        match leaf_type:
            case NumpyType():
                shape, strides, dtype, is_aligned = map(self.constant, leaf_type)
                self._miss_if(
                    f"type({x}) is not {self.constant(np.ndarray)}",
                    f"{x}.shape != {shape}",
                    f"{x}.strides != {strides}",
                    f"{x}.flags.aligned is not {is_aligned}",
                    f"({x}.dtype is not {dtype} and {x}.dtype != {dtype})",
                )
            case DeviceArrayType():
                own = f"({x}._leaf_type or {self.script.call(type_of, x)})"
                self._miss_if(
                    f"type({x}) is not {self.constant(self.array_class)}", f"{own} != {self.constant(leaf_type)}"
                )
            case type():
                self._miss_if(f"type({x}) is not {self.constant(leaf_type)}")
