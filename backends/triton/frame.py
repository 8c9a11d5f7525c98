"""The function that is being printed: its names, and the coordinates and masks of its block.

Along the first side the position is `x`, and along the second `y`. A loop over an inner axis adds two more sides
while it is open. Those with even numbers lie as the first does, and those with odd numbers as the second.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fusee.backends.text import Writer, affine, buffer_names
from fusee.backends.triton.blocks import Blocks, Side
from fusee.backends.triton.spelling import literal, triton_type
from fusee.ir import sizes
from fusee.ir.dtypes import I32, I64
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Affine, Argument, Const, Coordinate, Expr, IndexValue, Inner, Variable
from fusee.ir.kernel.kernel import Kernel, bits, points
from fusee.ir.kernel.statements import is_shift
from fusee.ir.targets.gpu import Gpu

Count: TypeAlias = int | str  # known now, or a formula of the launch's arguments

FIRST, SECOND = 0, 1  # sides
_SPREADS = "[:, None]", "[None, :]"
_OVERRUN = 2**20  # positions run up to a group of blocks past the last point


class Frame:
    def __init__(self, kernel: Kernel, name: str, blocks: Blocks, gpu: Gpu) -> None:
        self.kernel, self.name, self.blocks, self.gpu = kernel, name, blocks, gpu
        self.pointers = buffer_names(kernel.pointers)
        self.index_type = I32 if all(number < 2**31 - _OVERRUN for number in _reached(kernel)) else I64
        at_most = sizes.always_at_most if gpu.has_few_blocks else operator.le  # a loop serves every length
        self.in_one_trip = not blocks.sides[-1].is_reduced or at_most(blocks.sides[-1].trips, 1)
        self.sides = dict(enumerate(blocks.sides))
        self.inner_axes: dict[Axis, str] = {}  # their names
        self.writer = Writer(braces=False)
        self.line = self.writer.line
        self.names: dict[Expr, str] = {}
        self.helpers: dict[str, str] = {}  # functions of `a` and `b`, by name
        self.masks: dict[int, str] = {}  # for each side that has idle lanes, which lanes are live
        self._constants: dict[str, str] = {}
        self._numbers = itertools.count()
        self._widening = ".to(tl.int64)" if self.index_type == I64 else ""

    @property
    def body(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._constants.items()] + self.writer.lines

    def unused(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def fresh(self, stem: str, formula: str) -> str:
        name = self.unused(stem)
        self.line(f"{name} = {formula}")
        return name

    def constant(self, value: np.generic) -> str:
        return self._constants.setdefault(literal(value), f"c{len(self._constants)}")

    def operand(self, value: Expr) -> str:
        return f"({self.text(value)})" if is_shift(value) and value.args else self.text(value)

    def text(self, value: Expr) -> str:
        match value:
            case Const():
                return self.constant(value.value)
            case Argument():
                return f"p{value.number}"
            case Variable():
                return value.name
            case Coordinate():
                return self.inner_axes.get(value.axis) or str(value.axis)
            case Affine(args=[]) if sizes.is_open(value.offset):
                return f"{value.offset}.to({triton_type(value.dtype)})"
            case Affine(args=[]):
                return self.constant(value.dtype.type(value.offset))
            case Affine() if is_shift(value):
                return self.sum(value)
        return self.names[value]

    def bare(self, value: Expr) -> str:
        """Its text, but a constant is a Python number."""
        if isinstance(value, IndexValue):  # a size
            return str(value.index)
        return str(value.value) if isinstance(value, Const) else self.text(value)

    def sum(self, value: Affine) -> str:
        terms = list(zip(map(self.operand, value.args), value.scales))
        if self.blocks.transposes:
            for side, position in zip(self.blocks.sides, "xy"):
                terms = self._with_position(terms, side, position)
        return affine(terms, value.offset)

    def _with_position(self, terms: list[tuple[str, int]], side: Side, position: str) -> list[tuple[str, int]]:
        """In place of its digits. Triton lays threads along a side only if it sees that memory is contiguous there."""
        scales = dict(terms)
        digits = {str(axis): points(side.axes[number + 1 :]) for number, axis in enumerate(side.axes)}
        is_run = all(sizes.always_equal(scales.get(digit, 0), scale) for digit, scale in digits.items())
        if len(digits) < 2 or not is_run or not self.kernel.limits.keys().isdisjoint(side.axes):
            return terms
        return [*(term for term in terms if term[0] not in digits), (position, 1)]

    def walks_singly(self, side: Side) -> bool:
        return side.is_reduced and side.block == 1 and not self.kernel.is_ordered

    def sides_along(self, axes: int) -> set[int]:
        return {number for number, side in self.sides.items() if axes & bits(side.axes)}

    def shape(self, sides: set[int]) -> str:
        blocks = {number % 2: self.sides[number].block for number in sides}
        return str([blocks.get(number, 1) for number in range(len(self.blocks.sides))])

    def count(self, axes: Sequence[Axis]) -> Count:
        """The number of points on `axes`."""
        limits = self.kernel.limits
        fixed = math.prod(axis.extent for axis in axes if axis not in limits)
        factors: list[Count] = [
            f"{self._limit(limits[a])}.to({triton_type(self.index_type)})" for a in axes if a in limits
        ]
        return f"({' * '.join(_factors([*factors, fixed]))})" if factors else fixed

    def _limit(self, limit: int | Buffer) -> str:
        return f"{self.pointers[limit]}_value" if isinstance(limit, Buffer) else f"p{limit}"

    def _return_if(self, condition: str) -> None:
        with self.writer.block(f"if {condition}"):
            self.line("return")

    def begin(self) -> None:
        self.line(f"program = tl.program_id(0){self._widening}")
        for buffer in dict.fromkeys(self.kernel.controls):
            self.line(f"{self._limit(buffer)} = tl.load({self.pointers[buffer]})")
        if self.kernel.gate:
            self._return_if(f"{self._limit(self.kernel.gate)} == 0")

    def open_program(self) -> None:
        """Defines the outer axes, and each side that needs no loop."""
        outer, sides = self.blocks.outer, self.blocks.sides
        self.begin()
        counts = [self.count([axis]) for axis in outer] + [self._trips(side) for side in sides if not side.is_reduced]
        if any(isinstance(self.kernel.limits.get(axis), Buffer) for axis in self.kernel.parallel):
            self._return_if(f"program >= {' * '.join(_factors(counts))}")  # the launch is for the capacity
        digits = iter(_last_first(counts, len(outer)) if self.blocks.last_rows_first else digits_of("program", counts))
        for axis in outer:
            self.line(f"{axis} = {next(digits)}")
        for number, side in enumerate(sides):
            if not side.is_reduced:
                digit, is_whole = next(digits), not sizes.is_open(side.trips) and side.trips == 1
                self.open_side(number, "" if is_whole else f"{digit} * {side.block} + ")
            elif self.in_one_trip:
                self.open_side(number, "")

    def _trips(self, side: Side) -> Count:
        count = self.count(side.axes)
        return side.trips if isinstance(count, int) else f"tl.cdiv({count}, {side.block})"

    def open_side(self, number: int, start: str) -> None:
        """Defines the side's axes, and the mask of its live lanes."""
        side, position = self.blocks.sides[number], "xy"[number]
        if self.walks_singly(side):  # as a scalar, what varies only with it is loaded once for each thread
            self.line(f"{position} = start + {self.constant(self.index_type.type(0))}")
        else:
            spread = _SPREADS[number] if len(self.blocks.sides) == 2 else ""
            self.line(f"{position} = {start}tl.arange(0, {side.block}){spread}{self._widening}")
        for axis, digit in zip(side.axes, digits_of(position, [self.count([axis]) for axis in side.axes])):
            self.line(f"{axis} = {digit}")
        if tests := self._liveness(side, position):
            self.masks[number] = f"{position}_live"
            self.line(f"{position}_live = {' & '.join(tests)}")

    @contextlib.contextmanager
    def inner_sides(self, inner: Inner, start: str, block: int) -> Iterator[tuple[int, int]]:
        """Defines a block of its twin, which lies down, and of its axis, which lies across. Gives their numbers."""
        numbers = len(self.sides), len(self.sides) + 1
        for number, axis, spread in zip(numbers, (inner.twin, inner.axis), _SPREADS):
            self.sides[number] = Side((axis,), block)
            name = self.inner_axes[axis] = self.fresh("k", f"{start} + tl.arange(0, {block}){spread}{self._widening}")
            if not sizes.always_divides(block, axis.extent):
                self.masks[number] = self.fresh("live", f"{name} < {axis.extent}")
        yield numbers
        for number in numbers:
            del self.sides[number]
            self.masks.pop(number, None)

    def _liveness(self, side: Side, position: str) -> list[str]:
        count, split, tests = self.count(side.axes), self.kernel.split, []
        if not isinstance(count, int) or not sizes.always_divides(side.block, count):
            tests.append(f"({position} < {count})")
        if split and side.is_reduced:
            total = self._limit(split.length) if split.length else self.bare(split.total)
            tests.append(f"({split.part} * {self.count([split.axis])} + {split.axis} < {total})")
        return tests


def _reached(kernel: Kernel) -> list[int]:
    """The largest numbers that index arithmetic can meet."""
    indices = [part for index in kernel.indices for part in index.nested()]
    sums = [
        sizes.largest(i.offset, -i.offset)
        + sum(abs(scale) * sizes.largest(-atom.lo, atom.hi) for atom, scale in i.terms)
        for i in indices
    ]
    return [points(kernel.parallel), points(kernel.reduced), *(inner.axis.extent for inner in kernel.inners), *sums]


def _factors(counts: Sequence[Count]) -> list[str]:
    """The formulas among `counts`, and then the product of the numbers unless it is 1."""
    formulas = [count for count in counts if isinstance(count, str)]
    product = math.prod(count for count in counts if isinstance(count, int))
    return formulas if sizes.always_equal(product, 1) else [*formulas, str(product)]


def _last_first(counts: Sequence[Count], position: int) -> list[str]:
    """The program's digits, such that the one at `position` changes the slowest, and counts down."""
    slowest, *others = digits_of("program", [counts[position], *counts[:position], *counts[position + 1 :]])
    return [*others[:position], f"({counts[position]} - 1 - {slowest})", *others[position:]]


def digits_of(number: str, bases: Sequence[Count]) -> list[str]:
    """`number` in a mixed radix, most significant digit first."""
    quotients = [" // ".join([number, *_factors(bases[position + 1 :])]) for position in range(len(bases))]
    return quotients[:1] + [f"{quotient} % {base}" for quotient, base in zip(quotients[1:], bases[1:])]
