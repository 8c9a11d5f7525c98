"""Multiplies a block of terms with `fusee_product.h`. An operand is read where it lies if it can be, or else packed."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

from fusee.backends.c.product_tiles import Box
from fusee.backends.c.spelling import c_type, suffix
from fusee.backends.c.stages import Local, Stages
from fusee.ir import sizes
from fusee.ir.index import Axis, c_strides
from fusee.ir.kernel.expr import Dot, Expr, Load
from fusee.ir.kernel.kernel import stride
from fusee.ir.kernel.tiles import runs_along


class _Matrix(NamedTuple):
    pointer: str
    down: int
    along: int
    runs: tuple[tuple[Axis, int], ...] = ()  # outer axes of its rows, with their steps, that need a call for each point


class Multiplier:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.tile, self.cpu, self.line = stages, stages.tile, stages.cpu, stages.writer.line
        self.functions: dict[str, str] = {}  # their definitions, by name
        self._packed: dict[Dot, _Matrix] = {}

    def pack_early(self, nested: Dot) -> None:
        """Its first operand is the same for each block of the loop around it."""
        with self.stages.walking(nested):
            self._packed[nested] = self._along_lanes(nested)

    def multiply(self, dot: Dot, sums: Local, shrink: Local | None) -> None:
        stages, across, walk = self.stages, sums.down, self.stages.walks[-1]
        b, operand = self._packed.get(dot) or self._along_lanes(dot), dot.args[1 - self.tile.lane_operand]
        a = self._across_lanes(operand, dot, across)
        if shrink and shrink.buffer.dtype != dot.dtype:
            shrink = stages.fill(
                stages.local("shrink", dot.dtype, along=sums.along, is_factor=True), stages.load(shrink)
            )
        rows = Box({axis: across.tiles[axis] for axis in across.spanned[len(a.runs) :]})
        source, target = [a.pointer], [str(sums)]
        with contextlib.ExitStack() as loops:
            for (axis, step), rows_apart in zip(a.runs, c_strides([across.tiles[axis] for axis in across.spanned])):
                loops.enter_context(
                    stages.writer.block(f"for (int64_t {axis} = 0; {axis} < {axis}_end - {axis}_begin; {axis}++)")
                )
                source.append(f"{axis} * {step}")
                target.append(f"{axis} * {rows_apart * sums.pitch}")
            counts = rows.present, sums.along.present, walk.box.present
            places = " + ".join(source), a.down, a.along, b.pointer, b.down, " + ".join(target), sums.pitch
            arguments = ", ".join(map(str, (*counts, *places, walk.has_begun, shrink or 0)))
            self.line(f"{self._function(dot, rows.size)}({arguments});")

    def _height(self, rows: int) -> int:
        """A narrow panel leaves registers for more rows."""
        return min(
            rows, self.cpu.panel_rows if self.tile.panel_bytes == self.cpu.panel_bytes else self.cpu.most_panel_rows
        )

    def _function(self, dot: Dot, rows: int) -> str:
        height, width = self._height(rows), self.tile.panel_bytes
        ahead = self.tile.terms if self.tile.streams else 0
        name = f"fz_multiply_{suffix(dot.dtype)}_{height}_{width}_{ahead}"
        self.functions[name] = f"FZ_MULTIPLY({name}, {c_type(dot.dtype)}, {height}, {width}, {ahead})"
        return name

    def _along_lanes(self, dot: Dot) -> _Matrix:
        stages, lanes, operand = self.stages, self.tile.lanes, dot.args[self.tile.lane_operand]
        terms, held = stages.walks[-1].box, stages.held.get(operand)
        if held and (held.down, held.buffer.dtype) == (terms, dot.dtype):
            return _Matrix(str(held), held.pitch, 1)
        steps = self._steps(operand, dot, terms, lanes)
        is_in_panels = lanes.comes_in(self.tile.panel_bytes // dot.dtype.itemsize)
        if steps and self.tile.streams and is_in_panels and steps[1] == 1:
            return _Matrix(self._pointer(operand, terms, lanes), steps[0], 1)
        if not steps or not sizes.always_equal(steps[0], 1):
            return self._computed(operand, dot, terms, lanes)
        packed, source = stages.local("packed", dot.dtype, terms, lanes, True), self._pointer(operand, terms, lanes)
        arguments = f"{packed}, {packed.pitch}, {source}, {steps[1]}, {lanes.present}, {terms.present}"
        self.line(f"fz_turn_{8 * dot.dtype.itemsize}(0, {arguments});")
        return _Matrix(str(packed), packed.pitch, 1)

    def _across_lanes(self, operand: Expr, dot: Dot, rows: Box) -> _Matrix:
        terms = self.stages.walks[-1].box
        matrix = self._in_place(operand, dot, rows, terms)
        is_reused = self.tile.lanes.size * dot.dtype.itemsize > self.tile.panel_bytes
        if matrix and not (is_reused and sizes.hint(abs(matrix.along)) * dot.dtype.itemsize > self.cpu.far_bytes):
            return matrix
        if rows.spanned and runs_along(operand, rows.spanned[-1]):
            turned = self._computed(operand, dot, terms, rows)
            return _Matrix(turned.pointer, 1, turned.down)
        return self._computed(operand, dot, rows, terms)

    def _computed(self, operand: Expr, dot: Dot, down: Box, along: Box) -> _Matrix:
        local = self.stages.fill(self.stages.local("packed", dot.dtype, down, along, along is self.tile.lanes), operand)
        return _Matrix(str(local), local.pitch, 1)

    def _in_place(self, operand: Expr, dot: Dot, rows: Box, terms: Box) -> _Matrix | None:
        """As one matrix, or as one for each run of rows, if the runs leave few of a panel's rows idle."""
        if steps := self._steps(operand, dot, rows, terms):
            return _Matrix(self._pointer(operand, rows, terms), steps[0], steps[1])
        boxes = [Box({axis: rows.tiles[axis]}) for axis in rows.spanned]
        if len(boxes) < 2 or -boxes[-1].size % self._height(boxes[-1].size) * self.cpu.idle_rows_share > boxes[-1].size:
            return None
        if boxes[-1].size < self.cpu.panel_rows or not (steps := self._steps(operand, dot, *boxes, terms)):
            return None
        return _Matrix(self._pointer(operand, rows, terms), steps[-2], steps[-1], tuple(zip(rows.spanned[:-1], steps)))

    def _steps(self, operand: Expr, dot: Dot, *boxes: Box) -> list[int]:
        """How far it lies apart for each point of each box. Nothing unless it is in memory, and evenly spaced."""
        if not isinstance(operand, Load) or operand.dtype != dot.dtype or operand in self.stages.held:
            return []
        address = self.stages.rewritten([operand.address])[operand.address]
        steps = [step for box in boxes if (step := _step(address, box)) is not None]
        return steps if len(steps) == len(boxes) else []

    def _pointer(self, load: Expr, *boxes: Box) -> str:
        assert isinstance(load, Load)
        address = self.stages.rewritten([load.address])[load.address]
        return f"{self.stages.pointers[load.buffer]} + {self.stages.at_corner(address, *boxes)}"


def _step(address: Expr, box: Box) -> int | None:
    steps = [stride(address, axis) for axis in box.spanned] or [0]
    for (outer, inner), axis in zip(itertools.pairwise(steps), box.spanned[1:]):
        if outer is None or inner is None or not sizes.always_equal(outer, inner * axis.extent):
            return None
    return steps[-1]
