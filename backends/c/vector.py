"""Prints statements as a row of simple loops over some lanes, which the C compiler vectorises.

What doesn't vary with the lane is computed before the loops. The loop is cut at each pass, at
each function that can't sit in a vector loop and between two slow ones. Values that cross a cut wait in arrays.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusee.backends.c.spelling import block_function, c_type, stays_scalar
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.c.tiling import BLOCK, Chain
from fusee.ir.dtypes import BOOL, DType
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Check
from fusee.ir.kernel.schedule import Branch, Pass, Statement, named, operands_of, results_of

# Recomputed in each loop rather than kept in an array, so that the compiler sees the strides.
_INDEX_OPS = ("affine", "divide_index", "modulo_index")


class Lanes(NamedTuple):
    """`count` points of `axis`, from `first` on. `most` bounds the count.

    With a `step` they run that many at a time. The last step goes back over points that are done, with lanes of its
    own, so that no scalar loop is left over. `requests` are lines that start each step.
    """

    axis: Axis
    first: str
    count: str  # type: ignore[assignment]  # it hides tuple's method
    most: int
    step: int = 0
    requests: Sequence[str] = ()

    @property
    def room(self) -> int:
        """The length of an array with an element for each lane."""
        return -(-self.most // self.step) * self.step if self.step else self.most

    @property
    def used(self) -> str:
        """How much of such an array is in use."""
        return f"({self.count} + {self.step - 1}) / {self.step} * {self.step}" if self.step else self.count


@dataclass
class _Loop:
    statements: list[Statement] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    simd: bool = True


class VectorPrinter:
    def __init__(
        self, printer: StatementPrinter, print_pass: Callable[[Pass, Lanes], None], written: set[object], simd: str
    ) -> None:
        self.printer, self.print_pass, self.written = printer, print_pass, written
        self.varying: set[Expr] = set()
        self.simd = simd  # the pragma of the loops that run the statements

    def array(self, stem: str, dtype: DType, length: int) -> str:
        name = self.printer.fresh(stem)
        self.printer.writer.line(f"{'int32_t' if dtype == BOOL else c_type(dtype)} {name}[{length}] FZ_ALIGNED;")
        return name

    def each_lane(self, count: str | int, *assignments: str) -> None:
        self.printer.writer.line("#pragma omp simd")
        with self.printer.block(f"for (int64_t lane = 0; lane < {count}; lane++)"):
            for assignment in assignments:
                self.printer.writer.line(assignment)

    def print(self, statements: Sequence[Statement], lanes: Lanes, finish: Sequence[tuple[str, Expr]] = ()) -> None:
        """`finish` ends each lane: a line with a `{}` for each of some values."""
        parts = self._cut(statements, lanes)
        last = parts[-1]
        assert isinstance(last, _Loop)
        inputs = [self._inputs(part) for part in parts]
        inputs[-1] += self._through_indices(named(value for _, value in finish))
        for number, part in enumerate(parts):
            later = {value for needs in inputs[number + 1 :] for value in needs}
            if isinstance(part, _Loop):
                own = (lanes, finish) if part is last else (lanes._replace(requests=()), ())
                self._loop(part, own[0], inputs[number], later, own[1])
            elif isinstance(part, Pass):
                self.print_pass(part, lanes)
            elif isinstance(part, Expr) and part in self.varying:
                self._blockwise(part, lanes)
            else:
                self.printer.print(part)

    def _varies(self, statement: Statement, axis: Axis) -> bool:
        if isinstance(statement, Pass) or (isinstance(statement, Expr) and statement.op == "scan"):
            return True
        direct = results_of(statement) if isinstance(statement, (Expr, Branch)) else statement.operands
        return any(value.axes & axis.bit for value in direct) or not self.varying.isdisjoint(operands_of(statement))

    def _cut(self, statements: Sequence[Statement], lanes: Lanes) -> list[Statement | _Loop]:
        parts: list[Statement | _Loop] = []
        loop, chain, is_block = _Loop(), Chain(), 32 < lanes.most <= 2 * BLOCK
        for statement in statements:
            if not self._varies(statement, lanes.axis):
                parts.append(statement)
                continue
            self.varying.update(results_of(statement))
            if isinstance(statement, Check):
                loop.checks.append(statement)
            elif isinstance(statement, Pass):
                parts += [loop, statement]
                loop = _Loop()
            elif isinstance(statement, Expr) and block_function(statement):
                parts += [loop, statement]
                loop = _Loop()
            elif isinstance(statement, Expr) and stays_scalar(statement):
                parts += [loop, _Loop([statement], simd=False)]
                loop = _Loop()
            elif is_block and isinstance(statement, Expr) and chain.grows_long(statement):
                parts.append(loop)
                loop = _Loop([statement])
            else:
                loop.statements.append(statement)
        return [*parts, loop]

    def _inputs(self, part: Statement | _Loop) -> list[Expr]:
        statements = [*part.statements, *part.checks] if isinstance(part, _Loop) else [part]
        return self._through_indices(value for statement in statements for value in operands_of(statement))

    def _through_indices(self, values: Iterable[Expr]) -> list[Expr]:
        """`values` and, before each index among them that is recomputed, what it is computed from."""
        found: list[Expr] = []
        for value in values:
            if self._is_recomputed(value):
                found += self._through_indices(named(value.args))
            found.append(value)
        return found

    def _is_recomputed(self, value: Expr) -> bool:
        return value.op in _INDEX_OPS and value in self.varying

    @contextlib.contextmanager
    def _over(self, lanes: Lanes, inputs: Sequence[Expr], own: Sequence[Expr] = (), pragma: str = "") -> Iterator[None]:
        block, line = self.printer.block, self.printer.writer.line
        with contextlib.ExitStack() as loops:
            begin, end, place = "0", lanes.count, f"{lanes.first} + lane"
            if lanes.step:
                loops.enter_context(block(f"for (int64_t done = 0; done < {lanes.count}; done += {lanes.step})"))
                line(f"const int64_t here = {lanes.first} + fz_min(done, {lanes.count} - {lanes.step});")
                begin, end, place = "done", f"done + {lanes.step}", "here + (lane - done)"
            for text in filter(None, [*lanes.requests, pragma]):
                line(text)
            loops.enter_context(block(f"for (int64_t lane = {begin}; lane < {end}; lane++)"))
            line(f"const int64_t {lanes.axis} = {place};")
            for value in inputs:
                if self._is_recomputed(value) and value not in own and value not in self.printer.names:
                    self.printer.print(value)
            yield

    def _loop(
        self, loop: _Loop, lanes: Lanes, inputs: list[Expr], later: set[Expr], finish: Sequence[tuple[str, Expr]]
    ) -> None:
        printer, line = self.printer, self.printer.writer.line
        own = [value for statement in loop.statements for value in results_of(statement)]
        # Finding which lane failed is rare, so it computes again whatever still can be, and the rest waits.
        again: list[Statement] = list(loop.checks)
        reported = {value for check in loop.checks for value in operands_of(check)}
        for statement in reversed(loop.statements) if loop.checks else ():
            if not reported.isdisjoint(results_of(statement)) and self._can_repeat(statement):
                again.insert(0, statement)
                reported = reported.difference(results_of(statement)).union(operands_of(statement))
        waiting = [value for value in own if (value in later or value in reported) and not self._is_recomputed(value)]
        if not (waiting or finish or loop.checks or len(own) < len(loop.statements)):
            return
        arrays = {value: self.array("a", value.dtype, lanes.room) + "[lane]" for value in waiting}
        failed = printer.fresh("failed") if loop.checks else None
        flag, pragma = failed, self.simd
        if failed and lanes.step:  # a flag for each lane, or every step would end by folding a vector
            line(f"int32_t {failed}[{lanes.step}] FZ_ALIGNED = {{0}};")
            flag, failed = f"{failed}[lane - done]", f"fz_any({failed}, {lanes.step})"
        elif failed:
            line(f"int32_t {failed} = 0;")
            pragma += f" reduction(| : {failed})"
        with self._over(lanes, inputs, own, pragma if loop.simd else ""):
            printer.print_all(loop.statements)
            for check in loop.checks:
                line(f"{flag} |= !{printer.text(check.condition)};")
            for template, value in [*((f"{place} = {{}};", value) for value, place in arrays.items()), *finish]:
                line(template.replace("{}", printer.operand(value)))
        printer.names.update({v: f"(_Bool){place}" if v.dtype == BOOL else place for v, place in arrays.items()})
        if failed:
            with printer.block(f"if ({failed})"), self._over(lanes._replace(requests=()), inputs, own):
                printer.print_all(again)

    def _can_repeat(self, statement: Statement) -> bool:
        if isinstance(statement, Branch):
            return all(map(self._can_repeat, statement.inside + statement.outside))
        return isinstance(statement, Expr) and statement.op != "scan" and statement.attr not in self.written

    def _blockwise(self, expr: Expr, lanes: Lanes) -> None:
        result, operand = self.array("a", expr.dtype, lanes.room), self.printer.text(expr.args[0])
        if not operand.endswith("[lane]"):  # it was kept by an earlier pass, in an array over the whole row
            copy = self.array("a", expr.args[0].dtype, lanes.room)
            with self._over(lanes._replace(requests=()), ()):
                self.printer.writer.line(f"{copy}[lane] = {operand};")
            operand = copy
        self.printer.writer.line(f"{block_function(expr)}({result}, {operand.removesuffix('[lane]')}, {lanes.used});")
        self.printer.names[expr] = f"{result}[lane]"
