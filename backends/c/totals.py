"""Prints the running totals of a reduction or a scan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from fusee.backends.c.spelling import c_type, combined, literal, selected, suffix
from fusee.backends.c.statements import LaneArray, StatementPrinter
from fusee.backends.text import Writer
from fusee.ir import dtypes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Inner, Reduce, Scan
from fusee.ir.kernel.statements import InnerLoop
from fusee.ir.targets.cpu import Cpu


class Total:
    """One running total in each of `width` lanes, of which `used` are in use.

    A compensated sum moves its total into a second array every few terms, and keeps the rounding errors in a third.
    """

    def __init__(
        self, printer: StatementPrinter, expr: Reduce | Scan | Inner, width: int, used: str, is_compensated: bool
    ) -> None:
        self.printer, self.width, self.used, self.is_compensated = printer, width, used, is_compensated
        self.dtype, self.combine = expr.dtype, expr.combine
        self.name = printer.array("total", expr.dtype, width)
        extras = [printer.array(stem, expr.dtype, width) for stem in ("carried", "lost") if is_compensated]
        self.parts = [f"{name}[lane]" for name in (*extras, self.name)]
        identity = dtypes.scan_identity if isinstance(expr, Scan) else dtypes.identity
        self.start = literal(identity(expr.combine, expr.dtype))
        printer.each_lane(used, *(f"{part} = {self.start};" for part in self.parts))

    def add(self, lane: str, repeated: str | None, term: str) -> str:
        """The line that takes in `term`. The lanes below `repeated` hold terms that it has had."""
        if repeated and self.combine not in ("maximum", "minimum"):
            integer = "int64_t" if self.dtype.itemsize == 8 else "int32_t"
            is_repeat = f"({integer})lane < ({integer})({repeated})"
            term = selected(self.dtype, is_repeat, self.start, term)  # gcc would split the loop at a plain choice
        total = f"{self.name}[{lane}]"
        return f"{total} = {combined(self.combine, self.dtype, total, term)};"

    @property
    def carry(self) -> str:
        return f"fz_carry_{suffix(self.dtype)}({', '.join('&' + part for part in self.parts)});"

    @property
    def is_decided(self) -> str:
        """For `any` or `all`, whose lanes hold 0, 1 or what they started with."""
        return f"fz_any_byte({self.name}, {self.width}, {int(self.combine == 'minimum')})"

    def by_column(self) -> LaneArray:
        self._settle()
        return LaneArray(self.name)

    def folded(self) -> str:
        """The name of all the lanes combined."""
        self._settle()
        half = self.width
        while half := half // 2:
            self.printer.each_lane(str(half), self.add("lane", None, f"{self.name}[lane + {half}]"))
        name = self.printer.fresh("v")
        self.printer.writer.line(f"const {c_type(self.dtype)} {name} = {self.name}[0];")
        return name

    def _settle(self) -> None:
        if self.is_compensated:
            settled = f"fz_settle_{suffix(self.dtype)}({', '.join(self.parts)})"
            self.printer.each_lane(self.used, f"{self.name}[lane] = {settled};")


@contextlib.contextmanager
def walking(
    printer: StatementPrinter, loop: InnerLoop, width: int, used: str, cpu: Cpu
) -> Iterator[dict[Inner, Total]]:
    """Opens an inner loop, with its totals in that many lanes."""
    axis, is_long = loop.axis, loop.axis.extent > cpu.plain_sum
    totals = {
        x: Total(printer, x, width, used, is_long and x.combine == "add" and x.dtype.kind == "f") for x in loop.inners
    }
    with printer.block(f"for (int64_t {axis} = 0; {axis} < {axis.extent}; {axis}++)"):
        yield totals
        if carries := [total.carry for total in totals.values() if total.is_compensated]:
            with printer.block(f"if (({axis} + 1) % {cpu.carry_every} == 0)"):
                printer.each_lane(used, *carries)


class LoopingPrinter(StatementPrinter):
    """It also prints the inner loops that no vector loop takes."""

    def __init__(self, writer: Writer, pointers: Mapping[Buffer, str], cpu: Cpu) -> None:
        super().__init__(writer, pointers)
        self.cpu = cpu

    def print_inner_loop(self, loop: InnerLoop) -> None:
        with walking(self, loop, 1, "1", self.cpu) as totals:
            self.print_all(loop.body)
            for inner, total in totals.items():
                self.writer.line(total.add("0", None, self.operand(inner.args[0])))
        self.names.update({inner: total.folded() for inner, total in totals.items()})
