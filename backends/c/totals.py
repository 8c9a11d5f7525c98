"""Prints the running totals of a reduction or a scan."""

from __future__ import annotations

from fusee.backends.c.spelling import c_type, combined, literal, suffix
from fusee.backends.c.statements import LaneArray, StatementPrinter
from fusee.ir import dtypes
from fusee.ir.kernel.expr import Reduce, Scan


class Total:
    """One running total in each of `width` lanes, of which `used` are in use.

    A compensated sum moves its total into a second array every few terms, and keeps the rounding errors in a third.
    """

    def __init__(
        self, printer: StatementPrinter, expr: Reduce | Scan, width: int, used: str, is_compensated: bool
    ) -> None:
        self.printer, self.width, self.used, self.is_compensated = printer, width, used, is_compensated
        self.dtype, self.combine = expr.dtype, expr.combine
        self.name = printer.array("total", expr.dtype, width)
        extras = [printer.array(stem, expr.dtype, width) for stem in ("carried", "lost") if is_compensated]
        self.parts = [f"{name}[lane]" for name in (*extras, self.name)]
        identity = dtypes.identity if isinstance(expr, Reduce) else dtypes.scan_identity
        self.start = literal(identity(expr.combine, expr.dtype))
        printer.each_lane(used, *(f"{part} = {self.start};" for part in self.parts))

    def add(self, lane: str, repeated: str | None, term: str) -> str:
        """The line that takes in `term`. The lanes below `repeated` hold terms that it has had."""
        if repeated and self.combine not in ("maximum", "minimum"):
            term = f"((int32_t)lane < (int32_t)({repeated}) ? {self.start} : {term})"
        total = f"{self.name}[{lane}]"
        return f"{total} = {combined(self.combine, self.dtype, total, term)};"

    @property
    def carry(self) -> str:
        return f"fz_carry_{suffix(self.dtype)}({', '.join('&' + part for part in self.parts)});"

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
