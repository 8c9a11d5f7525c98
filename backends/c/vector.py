"""Prints statements as loops over some lanes. Values that cross from one loop to a later one wait in arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from fusee.backends.c.fission import Cutter, Invariant, LaneLoop, Part, StripCall
from fusee.backends.c.lanes import ZonePlan
from fusee.backends.c.prefetch import Stream
from fusee.backends.c.spelling import strip_function
from fusee.backends.c.statements import Ending, LaneArray, StatementPrinter
from fusee.backends.c.totals import walking
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Affine, Division, Expr, Expression, Load, Scan
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, named, operands_of, results_of


@dataclass(frozen=True)
class Lanes:
    """`count` points of `axis`, from `first` on. `most` bounds the count.

    With a `step` they run that many at a time. The last step overlaps the one before, with lanes of its own, so that
    no scalar loop is left over. Each step starts by prefetching the streams in `ahead`.
    """

    axis: Axis
    first: str
    count: str
    most: int
    step: int = 0
    ahead: Sequence[Stream] = ()
    overlaps: bool = True  # otherwise the last step leaves out the lanes that the one before has had

    @property
    def room(self) -> int:
        """The length of an array with an element for each lane."""
        return -(-self.most // self.step) * self.step if self.step else self.most

    @property
    def first_new(self) -> str:
        """In a step, the lanes below this are repeats."""
        return f"2 * done + {self.step} - {self.count}"

    @property
    def used(self) -> str:
        """How much of such an array is in use."""
        return f"({self.count} + {self.step - 1}) / {self.step} * {self.step}" if self.step else self.count


class VectorPrinter:
    def __init__(self, plan: ZonePlan, printer: StatementPrinter, print_sweep: Callable[[Sweep, Lanes], None]) -> None:
        assert plan.vector
        self.printer, self.line, self.print_sweep = printer, printer.writer.line, print_sweep
        self.cpu, self.written, self.cutter = plan.cpu, set(plan.zone.stored), Cutter(plan.vector)
        self.pragma = "#pragma omp simd" + (f" simdlen({plan.most_simd_lanes})" if plan.most_simd_lanes else "")

    def print(self, statements: Sequence[Statement], lanes: Lanes, endings: Sequence[Ending] = ()) -> None:
        is_strip = self.cpu.shortest_cut_loop < lanes.most <= self.cpu.strip + self.cpu.tile_slack
        parts, last = self.cutter.cut(statements, cuts_chains=is_strip)
        inputs = [self._inputs(part) for part in parts]
        last_inputs = self._inputs(last) + self._through_indices(named(ending.value for ending in endings))
        earlier_lanes = replace(lanes, ahead=())
        for number, part in enumerate(parts):
            match part:
                case LaneLoop():
                    later = set(last_inputs).union(*inputs[number + 1 :])
                    self._loop(part, earlier_lanes, inputs[number], later, ())
                case Sweep():
                    self.print_sweep(part, lanes)
                case InnerLoop():
                    self._inner_loop(part, earlier_lanes)
                case StripCall():
                    self._strip_call(part.result, earlier_lanes)
                case Invariant():
                    self.printer.print(part.statement)
                case _:
                    assert_never(part)
        self._loop(last, lanes, last_inputs, set(), endings)

    def _inner_loop(self, loop: InnerLoop, lanes: Lanes) -> None:
        with walking(self.printer, loop, lanes.room, lanes.used, self.cpu) as totals:
            endings = [Ending(x.args[0], functools.partial(total.add, "lane", None)) for x, total in totals.items()]
            self.print(loop.body, lanes, endings)
        self.printer.names.update({inner: total.by_column() for inner, total in totals.items()})

    def _inputs(self, part: Part) -> list[Expr]:
        statements: Sequence[Statement]
        match part:
            case LaneLoop():
                statements = [*part.statements, *part.checks]
            case StripCall(statement) | Invariant(statement) | ((Sweep() | InnerLoop()) as statement):
                statements = [statement]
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
        """An index is worked out in each loop rather than kept in an array, so that the compiler sees the strides."""
        return isinstance(value, (Affine, Division)) and value in self.cutter.varying

    @contextlib.contextmanager
    def _over(self, lanes: Lanes, inputs: Sequence[Expr], own: Sequence[Expr] = (), pragma: str = "") -> Iterator[None]:
        printer = self.printer
        with contextlib.ExitStack() as loops:
            begin, end, place = "0", lanes.count, f"{lanes.first} + lane"
            if step := lanes.step:
                loops.enter_context(printer.block(f"for (int64_t done = 0; done < {lanes.count}; done += {step})"))
                self.line(f"const int64_t here = {lanes.first} + fz_min(done, {lanes.count} - {step});")
                for stream in lanes.ahead:
                    printer.prefetch(stream, lanes.axis, "here", step)
                begin, end, place = "done", f"done + {step}", "here + (lane - done)"
                begin = begin if lanes.overlaps else f"fz_max(done, {lanes.first_new})"
            if pragma:
                self.line(pragma)
            loops.enter_context(printer.block(f"for (int64_t lane = {begin}; lane < {end}; lane++)"))
            self.line(f"const int64_t {lanes.axis} = {place};")
            for value in inputs:
                if self._is_recomputed(value) and value not in own and value not in printer.names:
                    printer.print(value)
            yield

    def _loop(
        self, loop: LaneLoop, lanes: Lanes, inputs: list[Expr], later: set[Expr], endings: Sequence[Ending]
    ) -> None:
        printer, own = self.printer, loop.results
        search, searched = self._search_for_failure(loop)
        waiting = [value for value in own if (value in later or value in searched) and not self._is_recomputed(value)]
        has_effects = loop.checks or len(own) < len(loop.statements)
        if not (waiting or endings or has_effects):
            return
        arrays = {value: LaneArray(printer.array("a", value.dtype, lanes.room)) for value in waiting}
        flag, has_failed, clause = self._failure_flag(lanes) if loop.checks else ("", "", "")
        with self._over(lanes, inputs, own, self.pragma + clause if loop.is_simd else ""):
            printer.print_all(loop.statements)
            for check in loop.checks:
                self.line(f"{flag} |= !{printer.text(check.condition)};")
            printer.end_with([*(Ending.into(array.element, value) for value, array in arrays.items()), *endings])
        printer.names.update(arrays)
        if loop.checks:
            with printer.block(f"if ({has_failed})"), self._over(replace(lanes, ahead=()), inputs, own):
                printer.print_all(search)

    def _failure_flag(self, lanes: Lanes) -> tuple[str, str, str]:
        """Declares it. Gives what a lane sets, whether any lane has, and the clause that the loop's pragma needs."""
        name = self.printer.fresh("failed")
        if lanes.step:  # a flag for each lane, or every step would end by folding a vector
            self.line(f"int32_t {name}[{lanes.step}] FZ_ALIGNED = {{0}};")
            return f"{name}[lane - done]", f"fz_any({name}, {lanes.step})", ""
        self.line(f"int32_t {name} = 0;")
        return name, name, f" reduction(| : {name})"

    def _search_for_failure(self, loop: LaneLoop) -> tuple[list[Statement], set[Expr]]:
        """The statements that find which lane failed a check, and the values that must wait for them.

        That is rare, so it computes again whatever still can be.
        """
        search: list[Statement] = list(loop.checks)
        needed = {value for check in loop.checks for value in operands_of(check)}
        for statement in reversed(loop.statements):
            if not needed.isdisjoint(results_of(statement)) and self._can_repeat(statement):
                search.insert(0, statement)
                needed = needed.difference(results_of(statement)).union(operands_of(statement))
        return search, needed

    def _can_repeat(self, statement: Statement) -> bool:
        if isinstance(statement, If):
            return all(map(self._can_repeat, statement.if_true + statement.if_false))
        if isinstance(statement, Load):
            return statement.buffer not in self.written
        return isinstance(statement, Expression) and not isinstance(statement, Scan)

    def _strip_call(self, expr: Expr, lanes: Lanes) -> None:
        result = self.printer.array("a", expr.dtype, lanes.room)
        operands = ", ".join(self._in_array(operand, lanes).name for operand in expr.args)
        self.line(f"{strip_function(expr)}({result}, {operands}, {lanes.used});")
        self.printer.names[expr] = LaneArray(result)

    def _in_array(self, value: Expr, lanes: Lanes) -> LaneArray:
        """It has none yet if it doesn't vary, or if an earlier sweep kept it in an array over the whole row."""
        printer = self.printer
        if isinstance(array := printer.names.get(value), LaneArray):
            return array
        array = LaneArray(printer.array("a", value.dtype, lanes.room))
        with self._over(lanes, ()):
            self.line(f"{array.element} = {printer.text(value)};")
        return array
