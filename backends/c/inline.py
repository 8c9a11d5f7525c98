"""Prints a small kernel as plain loops, in the middle of a nest's function."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from fusee.backends.c import workarounds
from fusee.backends.c.spelling import c_type, combined, literal, suffix
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.text import Writer
from fusee.ir import dtypes
from fusee.ir.dtypes import F32, I64
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Affine, Apply, CallParameter, Const, Expr, LoopCounter, Parameter, Reduce, Scan
from fusee.ir.kernel.kernel import Check, Kernel
from fusee.ir.kernel.legalise import legalise
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.statements import Statement, Sweep, is_inline, is_shift, results_of
from fusee.ir.kernel.verifier import verify

# Ours are made for lanes. For one number, libm's tables and branches are quicker, and no less accurate.
_IN_LIBM = {"power": "pow", **{name: name for name in ("exp", "exp2", "log", "log2", "sin", "cos")}}


def scalar_name(source: CallParameter | LoopCounter) -> str:
    """Of the int64 that holds its bits."""
    return f"p{source.number}" if isinstance(source, CallParameter) else f"trip{source.loop}"


def prepared(kernel: Kernel) -> Kernel:
    kernel = workarounds.with_true_round_trips(legalise(kernel))
    return workarounds.without_strided_masks(workarounds.with_hidden_gathers(kernel), None)


def _counted_from_end(statement: Statement) -> tuple[Expr, int] | None:
    """The index and the extent, if it is `index + extent if index < 0 else index`."""
    match statement:
        case Apply(function="where", args=[Apply(function="less"), Apply(function="add", args=[a, Const() as n]), b]):
            return (a, int(n.value)) if a is b and a.dtype == I64 and n.value > 0 and not is_shift(a) else None
        case Apply(
            function="where", args=[Apply(function="less"), Apply(function="add", args=[a, Affine(args=[]) as size]), b]
        ):
            return (a, size.offset) if a is b and size.offset > 0 and not is_shift(a) else None
    return None


class InlinePrinter(StatementPrinter):
    def __init__(self, writer: Writer, pointers: Mapping[Buffer, str], kernel: Kernel, is_in_lanes: bool) -> None:
        """The kernel has been `prepared`."""
        super().__init__(writer, pointers)
        self.kernel, self.is_scalar = kernel, not (is_in_lanes or kernel.axes)

    def print_kernel(self, label: str) -> None:
        statements = schedule(self.kernel, I64)
        verify(statements)
        extents = {} if self.kernel.axes else dict(filter(None, map(_counted_from_end, statements)))
        if extents:
            self._with_plain_indices(statements, extents, label)
        with self._loops(self.kernel.parallel) if self.kernel.parallel else self.block(""):
            self.print_all(statements)
        if extents:
            self.writer.line(f"{label}_done:;")

    def _with_plain_indices(self, statements: Sequence[Statement], extents: dict[Expr, int], label: str) -> None:
        """A first copy, in which the compiler knows that no index is negative or too large, and drops their checks.

        If one is, the second copy starts again. Nothing has been stored by then.
        """

        def leave_unless_plain(index: Expr) -> None:
            self.writer.line(f"if (FZ_UNLIKELY((uint64_t){self.operand(index)} >= {extents[index]})) goto {label};")

        with self.block(""):
            for index in filter(is_inline, extents):
                leave_unless_plain(index)
            for statement in statements:
                self.print(statement)
                for index in (value for value in results_of(statement) if value in extents):
                    leave_unless_plain(index)
            self.writer.line(f"goto {label}_done;")
        self.writer.line(f"{label}:")

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                limit = self.kernel.limits.get(axis)
                end = f"{self.pointers[limit]}[0]" if isinstance(limit, Buffer) else axis.extent
                loops.enter_context(self.block(f"for (int64_t {axis} = 0; {axis} < {end}; {axis}++)"))
            yield

    def formula(self, expr: Expr) -> str:
        if self.is_scalar and isinstance(expr, Apply) and expr.function in _IN_LIBM and expr.dtype.kind == "f":
            name = _IN_LIBM[expr.function] + "f" * (expr.dtype == F32)
            return f"__builtin_{name}({', '.join(map(self.text, expr.args))})"
        if not isinstance(expr, Parameter):
            return super().formula(expr)
        name = scalar_name(expr.source)
        return name if expr.dtype == I64 else f"(fz_argument){{.i64 = {name}}}.{suffix(expr.dtype)}"

    def print(self, statement: Statement) -> None:
        match statement:
            case Sweep():
                self._sweep(statement)
            case Check():
                site, condition, report = map(self.text, statement)
                self.writer.line(f"if (FZ_UNLIKELY(!{condition})) FZ_FAIL_HERE({site}, {report});")
            case _:
                super().print(statement)

    def _sweep(self, sweep: Sweep) -> None:
        self.scans |= {each: self._total(each) for each in sweep.body if isinstance(each, Scan)}
        totals = {reduction: self._total(reduction) for reduction in sweep.reductions}
        with self._loops(self.kernel.reduced):
            self.print_all(sweep.body)
            for each, total in totals.items():
                self.writer.line(f"{total} = {combined(each.combine, each.dtype, total, self.operand(each.args[0]))};")
        for reduction, total in totals.items():
            self.names[reduction] = total

    def _total(self, total: Reduce | Scan) -> str:
        name, identity = self.fresh("total"), dtypes.identity if isinstance(total, Reduce) else dtypes.scan_identity
        self.writer.line(f"{c_type(total.dtype)} {name} = {literal(identity(total.combine, total.dtype))};")
        return name
