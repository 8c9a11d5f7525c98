"""A program's own entry point, written out as Python: straight-line checks of the arguments, then the run.

It saves the general path's walk and hash, which cost several times as much as a small kernel. A call
that it doesn't recognise goes to the next shortcut, and in the end to the general path.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusee.arrays import Array
from fusee.calling import arguments, trees
from fusee.calling.program import Program
from fusee.calling.trees import Static, Structure
from fusee.runtime.executable import GpuExecutable, HostExecutable

MISS = object()
MOST_LINES = 3000
Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class _TooGeneral(Exception):
    pass


def no_shortcut(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def make(program: Program, structure: Structure, described: tuple[Any, ...], bound: tuple[Any, ...]) -> Shortcut:
    writer = _Writer(iter(described))
    try:
        writer.match(structure[2][0], f"{writer.constant(bound)} + args" if bound else "args", known_type=True)
        writer.match(structure[2][1], "kwargs", known_type=True)
    except _TooGeneral:
        return no_shortcut
    writer.finish(program)
    exec("def shortcut(args, kwargs):\n" + "".join(f"    {line}\n" for line in writer.lines), writer.names)
    return writer.names["shortcut"]


class _Writer:
    """Values reach the generated code only as names bound to them, never as text."""

    def __init__(self, described: Iterator[Any]) -> None:
        self.described = described
        self.names: dict[str, Any] = {"__name__": __name__, "MISS": MISS, "Static": Static, "Array": Array}
        self.names |= {"ndarray": np.ndarray, "signature": arguments.signature}
        self.lines: list[str] = []
        self.leaves: list[str] = []
        self.containers: list[str] = []
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        name = f"k{next(self._numbers)}"
        self.names[name] = value
        return name

    def miss_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return MISS")
        if len(self.lines) > MOST_LINES:
            raise _TooGeneral

    def match(self, structure: Structure, x: str, known_type: bool = False) -> None:
        kind, detail, children = structure
        if kind == "leaf":
            self._leaf(x, next(self.described))
        elif kind == "static" and type(detail.value) not in (set, bytearray):
            self.miss_if(f"{x} is not {self.constant(detail.value)} and Static({x}) != {self.constant(detail)}")
        elif kind == "again":
            self.miss_if(f"{x} is not {self.containers[detail]}")
        elif kind in ("tuple", "list", "slice") or (kind in ("dict", "object") and _is_plain_mapping(kind, detail)):
            cls, names = (
                detail[0] if kind in ("dict", "object") else detail,
                [f"x{next(self._numbers)}" for _ in children],
            )
            wrong = [] if known_type else [f"type({x}) is not {self.constant(cls)}"]
            self.containers += [x] * (kind not in ("tuple", "slice"))
            if kind in ("dict", "object"):
                x = x if kind == "dict" else f"{x}.__dict__"
                self.miss_if(*wrong, f"tuple({x}) != {self.constant(detail[1])}" if children else x)
                x += ".values()"
            elif kind == "slice":
                self.miss_if(*wrong)
                x = f"{x}.start, {x}.stop, {x}.step"
            else:
                self.miss_if(*wrong, f"len({x}) != {len(children)}")
            self.lines += [f"{', '.join(names)}, = {x}"] * bool(children)
            for child, name in zip(children, names):
                self.match(child, name)
        else:
            raise _TooGeneral

    def _leaf(self, x: str, description: Any) -> None:
        self.leaves.append(x)
        if isinstance(description, type):
            self.miss_if(f"type({x}) is not {self.constant(description)}")
        elif isinstance(description, arguments.ArraySignature):
            self.miss_if(
                f"type({x}) is not Array", f"({x}._signature or signature({x})) != {self.constant(description)}"
            )
        else:
            shape, strides, dtype, aligned = map(self.constant, description)
            wrong = [f"{x}.shape != {shape}", f"{x}.strides != {strides}", f"{x}.flags.aligned is not {aligned}"]
            self.miss_if(f"type({x}) is not ndarray", *wrong, f"({x}.dtype is not {dtype} and {x}.dtype != {dtype})")

    def finish(self, program: Program) -> None:
        staged, executable = program.staged, program.executable
        leaves, containers = f"[{', '.join(self.leaves)}]", f"[{', '.join(self.containers)}]"
        if len(self.containers) > 2:  # one container in two places is another structure
            self.lines.append(f"if len(set(map(id, {containers}))) != {len(self.containers)}: return MISS")
        admitted = self.constant(((), ()))
        if program.watched or staged.scalars:
            self.lines += [f"admitted = {self.constant(program.admit)}({leaves})", "if admitted is None: return MISS"]
            admitted = "admitted"
        result = staged.structure[2][0]
        is_flat = result == trees.LEAF or (result[:2] == ("tuple", tuple) and all(c == trees.LEAF for c in result[2]))
        is_plain = all(o.source == "result" and o.layout is None for o in staged.outputs) and program.is_direct
        if type(executable) is GpuExecutable and executable.is_plain and is_flat and program.is_direct_on_gpu:
            self._run_on_gpu(program, f"{admitted}[1]", result == trees.LEAF)
        if not (type(executable) is HostExecutable and is_flat and is_plain):
            self.lines.append(f"return {self.constant(program.run)}({leaves}, {admitted}, {containers})")
            return
        # The commonest call, NumPy arrays in and out, is HostExecutable.run in a straight line.
        fresh = [f"out{number}" for number in range(len(executable.fresh))]
        for name, (allocate, *options) in zip(fresh, executable.fresh):
            self.lines.append(f"{name} = {self.constant(allocate)}({', '.join(map(self.constant, options))})")
        addresses = [f"id({name})" for name in [*(self.leaves[position] for position in program.firsts), *fresh]]
        words = [*map(str, executable.head), *addresses, *["*admitted[1]"] * bool(staged.scalars)]
        slots = f"[{', '.join(words)}]"
        if executable.is_one_call:
            self.lines.append(f"{self.constant(executable.run_table)}({self.constant(executable.code)}, {slots})")
        else:
            self.lines.append(f"{self.constant(executable.run_slots)}({slots})")
        values = [
            f"{self.constant(o.scalar)}(out{o.number}[()])" if o.scalar else f"out{o.number}" for o in staged.outputs
        ]
        self.lines.append(
            f"return {values[0]}" if result == trees.LEAF else f"return ({''.join(v + ', ' for v in values)})"
        )

    def _run_on_gpu(self, program: Program, parameters: str, returns_leaf: bool) -> None:
        arrays = [self.leaves[position] for position in program.firsts]
        memories = "".join(f"{x}._memory, " for x in arrays)
        addresses = ", ".join(f"{x}._memory.address + {x}._lowest" for x in arrays)
        values = [f"{self.constant(make)}(fresh, (), ())" for make in program.makers]
        self.lines.append(
            f"fresh = {self.constant(program.executable.run_plain)}(({memories}), [{addresses}], {parameters})"
        )
        self.lines.append(f"if fresh: return {values[0] if returns_leaf else '(' + ', '.join(values) + ',)'}")


def _is_plain_mapping(kind: str, detail: Any) -> bool:
    cls, keys = detail[:2]
    if kind == "object":
        return not trees.slots(cls) and hasattr(cls, "__dictoffset__") and bool(cls.__dictoffset__)
    return cls is dict and all(type(key) is str for key in keys)
