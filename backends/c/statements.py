"""Prints scheduled statements as scalar C."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, assert_never

from fusee.backends.c.prefetch import Prefetch, Stream
from fusee.backends.c.spelling import c_type, combined, literal, spell
from fusee.backends.text import Writer, affine
from fusee.ir.dtypes import BOOL, DType
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import (
    Affine,
    Apply,
    Argument,
    Bitcast,
    Branch,
    Cast,
    Const,
    Coordinate,
    Division,
    Expr,
    Guard,
    IndexValue,
    Inner,
    Joined,
    Load,
    Parameter,
    Peak,
    Reduce,
    Scan,
    Shifted,
    Variable,
)
from fusee.ir.kernel.kernel import Check, Store
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, is_inline, is_shift


class LaneArray(NamedTuple):
    """A local array with an element for each lane."""

    name: str

    @property
    def element(self) -> str:
        return f"{self.name}[lane]"


class Ending(NamedTuple):
    """A line at the end of a loop's body, made from the text of a value."""

    value: Expr
    line: Callable[[str], str]

    @staticmethod
    def into(place: str, value: Expr) -> Ending:
        return Ending(value, lambda text: f"{place} = {text};")


class StatementPrinter:
    def __init__(self, writer: Writer, pointers: Mapping[Buffer, str]) -> None:
        self.writer, self.pointers = writer, pointers
        self.names: ChainMap[Expr, str | LaneArray] = ChainMap()  # one map for each open C block
        self.scans: dict[Expr, str] = {}  # where each keeps its running total
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.names = self.names.new_child()
        with self.writer.block(header):
            yield
        self.names = self.names.parents

    def array(self, stem: str, dtype: DType, length: int) -> str:
        """Declares a local array, and gives its name. Truths wait as int32, the width that comparisons give."""
        name = self.fresh(stem)
        self.writer.line(f"{'int32_t' if dtype == BOOL else c_type(dtype)} {name}[{length}] FZ_ALIGNED;")
        return name

    def from_array(self, element: str, dtype: DType) -> str:
        return f"(_Bool){element}" if dtype == BOOL else element

    def each_lane(self, count: str, *lines: str) -> None:
        self.writer.line("#pragma omp simd")
        with self.block(f"for (int64_t lane = 0; lane < {count}; lane++)"):
            for line in lines:
                self.writer.line(line)

    def prefetch(self, stream: Stream, vector: Axis, first: str, count: int) -> None:
        """Asks for `count` elements, from where the stream is at `first` on the vector axis."""
        terms = [(first if axis == vector else str(axis), scale) for axis, scale in stream.index.terms]
        start = affine(terms, stream.index.offset)
        self.writer.line(f"FZ_PREFETCH({self.pointers[stream.buffer]}, {start}, {count}, {int(stream.is_written)});")

    def operand(self, value: Expr) -> str:
        return f"({self.text(value)})" if is_shift(value) and value.args else self.text(value)

    def text(self, value: Expr) -> str:
        if is_inline(value):
            return self.formula(value)
        name = self.names[value]
        return self.from_array(name.element, value.dtype) if isinstance(name, LaneArray) else name

    def formula(self, expr: Expr) -> str:
        match expr:
            case Const():
                return literal(expr.value)
            case Argument():
                return f"p{expr.number}"
            case Variable():
                return expr.name
            case Coordinate():
                return str(expr.axis)
            case Load():
                return f"{self.pointers[expr.buffer]}[{self.text(expr.address)}]"
            case Guard():
                return f"{self.text(expr.args[0])} >= 0"
            case Affine():
                return affine(list(zip(map(self.operand, expr.args), expr.scales)), expr.offset)
            case Division():
                return f"(uint64_t){self.operand(expr.args[0])} {'%' if expr.is_remainder else '/'} {expr.divisor}"
            case Scan():
                total = self.scans[expr]
                return f"{total} = {combined(expr.combine, expr.dtype, total, self.operand(expr.args[0]))}"
            case Cast() | Bitcast() | Apply():
                return spell(expr, [self.operand(arg) for arg in expr.args])
            case Parameter() | IndexValue() | Branch() | Reduce() | Inner() | Peak() | Joined() | Shifted():
                raise AssertionError(f"{expr} is not a statement of a shared and scheduled kernel")
            case _:
                assert_never(expr)

    def print(self, statement: Statement) -> None:
        line = self.writer.line
        match statement:
            case If():
                self._if(statement)
            case Prefetch():
                start, count = self.text(statement.address), self.text(statement.value)
                line(f"FZ_PREFETCH({self.pointers[statement.buffer]}, {start}, {count}, 0);")
            case Store():
                self._store(statement)
            case Check():
                site, condition, report = map(self.text, statement)
                line(f"if (!{condition}) fz_fail(errors, {site}, {report});")
            case InnerLoop():
                self.print_inner_loop(statement)
            case Sweep():
                raise AssertionError("a sweep is printed by its zone")
            case _:
                name = self.fresh("v")
                line(f"const {c_type(statement.dtype)} {name} = {self.formula(statement)};")
                self.names[statement] = name

    def print_inner_loop(self, loop: InnerLoop) -> None:
        raise AssertionError("a kernel with an inner loop is not a part of a nest")

    def print_all(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.print(statement)

    def end_with(self, endings: Sequence[Ending]) -> None:
        for value, line in endings:
            self.writer.line(line(self.operand(value)))

    def _store(self, store: Store) -> None:
        place, value = f"{self.pointers[store.buffer]}[{self.text(store.address)}]", self.operand(store.value)
        if store.combine:
            value = combined(store.combine, store.value.dtype, place, value)
        condition = f"if ({self.text(store.mask)}) " if store.mask else ""
        self.writer.line(f"{condition}{place} = {value};")

    def _if(self, statement: If) -> None:
        name = self.fresh("v")
        self.writer.line(f"{c_type(statement.result.dtype)} {name};")
        for header, (arm, value) in zip((f"if ({self.text(statement.condition)})", "else"), statement.arms):
            with self.block(header):
                self.print_all(arm)
                self.writer.line(f"{name} = {self.text(value)};")
        self.names[statement.result] = name
