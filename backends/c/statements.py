"""Prints scheduled statements as scalar C."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from fusee.backends.c.prefetch import Prefetch
from fusee.backends.c.spelling import c_type, combiner, literal, spell
from fusee.backends.text import Writer, affine
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Check, Store
from fusee.ir.kernel.schedule import Branch, Statement, is_shift


class StatementPrinter:
    def __init__(self, writer: Writer, pointers: dict[Any, str]) -> None:
        self.writer, self.pointers = writer, pointers
        self.names: ChainMap[Expr, str] = ChainMap()  # one map for each open C block
        self.totals: dict[Expr, str] = {}  # where each scan keeps its running total
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.names = self.names.new_child()
        with self.writer.block(header):
            yield
        self.names = self.names.parents

    def operand(self, value: Expr) -> str:
        return f"({self.text(value)})" if is_shift(value) and value.args else self.text(value)

    def text(self, value: Expr) -> str:
        if value.op == "const":
            return literal(value.value)
        if value.op == "param":
            return value.attr if isinstance(value.attr, str) else f"p{value.attr}"
        if value.op == "axis":
            return repr(value.attr)
        return self._formula(value) if is_shift(value) else self.names[value]

    def _formula(self, expr: Expr) -> str:
        if expr.op == "load":
            return f"{self.pointers[expr.attr]}[{self.text(expr.args[0])}]"
        if expr.op == "guard":
            return f"{self.text(expr.args[0])} >= 0"
        operands = [self.operand(arg) for arg in expr.args]
        if expr.op == "affine":
            return affine(list(zip(operands, expr.attr[0])), expr.attr[1])
        if expr.op in ("divide_index", "modulo_index"):
            return f"(uint64_t){operands[0]} {'/' if expr.op == 'divide_index' else '%'} {expr.attr}"
        if expr.op == "scan":
            total = self.totals[expr]
            return f"{total} = {combiner(expr.attr, expr.dtype).format(total, operands[0])}"
        return spell(expr, operands)

    def print(self, statement: Statement) -> None:
        line = self.writer.line
        if isinstance(statement, Expr):
            name = self.fresh("v")
            line(f"const {c_type(statement.dtype)} {name} = {self._formula(statement)};")
            self.names[statement] = name
        elif isinstance(statement, Branch):
            self._branch(statement)
        elif isinstance(statement, Prefetch):
            line(f"FZ_PREFETCH({self.pointers[statement.buffer]}, {', '.join(map(self.text, statement.operands))}, 0);")
        elif isinstance(statement, Store):
            place, value = f"{self.pointers[statement.buffer]}[{self.text(statement.address)}]", statement.value
            new = self.operand(value)
            if statement.combine:
                new = combiner(statement.combine, value.dtype).format(place, new)
            line((f"if ({self.text(statement.mask)}) " if statement.mask else "") + f"{place} = {new};")
        else:
            assert isinstance(statement, Check)
            site, condition, report = map(self.text, statement)
            line(f"if (!{condition}) fz_fail(errors, {site}, {report});")

    def print_all(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.print(statement)

    def _branch(self, branch: Branch) -> None:
        name, (condition, *values) = self.fresh("v"), branch.result.args
        self.writer.line(f"{c_type(branch.result.dtype)} {name};")
        for header, side, value in zip(
            (f"if ({self.text(condition)})", "else"), (branch.inside, branch.outside), values
        ):
            with self.block(header):
                self.print_all(side)
                self.writer.line(f"{name} = {self.text(value)};")
        self.names[branch.result] = name
