"""Traces one call into a graph, with the Python that each call runs before the program and after it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusee import modes
from fusee.frontend import lists, raising
from fusee.frontend.calls import entered
from fusee.frontend.reader import current_reader
from fusee.frontend.state.classes import Classes
from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.parts import Change
from fusee.frontend.state.reads import Miss, Reads, Role
from fusee.frontend.state.script import Script
from fusee.functions import float_errors
from fusee.ir import dtypes, ops
from fusee.ir.errors import UnsupportedError, located
from fusee.ir.graph import Graph, Node
from fusee.ir.simplify import simplify
from fusee.ir.source import Line, failing_line
from fusee.ir.verifier import verify
from fusee.programs import progress, replay
from fusee.programs.arguments import Group, is_read_only
from fusee.programs.attempts import Attempt, History, Moved
from fusee.programs.binding import Binder, Settings
from fusee.programs.general import GeneralSizes
from fusee.programs.inputs import Inputs
from fusee.programs.outputs import Output, OutputFinder
from fusee.programs.rebuilding import Rebuilder
from fusee.runtime.executable import Header
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.prologue import Prologue
from fusee.values.array_base import ArrayBase

MOST_CORRECTIONS = 40


@dataclass
class Leaf:
    """An array or a number that each call reads."""

    name: str  # in the script
    label: str
    is_ours: bool  # a fusee.Array
    is_argument: bool
    is_donated: bool


@dataclass
class Staged:
    """It holds none of the traced call's arrays or objects."""

    graph: Graph
    device: str
    reads: Reads
    leaves: list[Leaf]
    headers: dict[int, tuple[Header, str]]  # see `Inputs`
    groups: list[Group]
    prologue: Prologue
    scalars: dict[int, int]  # the position of each of the prologue's arguments
    replay: replay.Replay
    general: GeneralSizes
    outputs: list[Output]
    output_labels: list[str]
    ending: list[str]  # the lines that make the changes and return the result
    changes: list[Change]  # with no operand but the name of what is rebound
    decisions: dict[Line, str]  # what became of each Python loop
    generators: list[Callable[[], Any]]  # each gives one that it draws from
    error: Exception | None  # that the function ended with. The result is then its arguments and attributes.


def stage(bind: Binder, settings: Settings, history: History, array_class: type[ArrayBase]) -> Staged:
    """If the function can't be traced with its state live, Python is given more and more of that state."""
    attempt, failures = _first_attempt(settings), list[Staged | Exception]()
    for _ in range(MOST_CORRECTIONS):
        stager = _Stager(attempt, settings, history, array_class)
        try:
            with progress.shown(stager.news):
                outcome: Attempt | Staged | Exception = stager.stage(bind)
        except Moved as moved:
            outcome = Attempt(moved.args[0], attempt.is_device_given, False, attempt.known)
        except lists.Lesson as lesson:
            outcome = attempt._replace(lists={**(attempt.lists or {}), lesson.site: lesson.form})
        except Exception as error:
            outcome = error
        if isinstance(outcome, Attempt):
            attempt = outcome
            continue
        if isinstance(outcome, Staged) and (not outcome.error or stager.is_error_raised_by_user):
            return outcome
        if (relations := stager.inputs.general.corrected()) or (
            stager.inputs.general.is_of_arrays and not attempt.why_exact
        ):
            attempt = attempt._replace(relations=relations) if relations else _exact(attempt, outcome)
            continue
        failures.append(outcome)
        if attempt.lists:  # unrolling may still work
            attempt = attempt._replace(lists=None)
            continue
        if not (further := [known for known in stager.inputs.could_know if known > attempt.known]):
            break
        attempt = Attempt(
            attempt.device, attempt.is_device_given, attempt.can_move, min(further), why_exact=attempt.why_exact
        )
    first = (
        failures[0] if failures else UnsupportedError("the function reads other arrays each time that it is traced.")
    )
    if isinstance(first, Exception):
        raise first
    return first


def _exact(attempt: Attempt, failure: Staged | Exception) -> Attempt:
    """An error must show this call's own numbers. Or it may be that some code can't take a size for an int."""
    error = failure.error if isinstance(failure, Staged) else failure
    assert error
    line = failing_line(error.__traceback__)[0]
    why = f"Each shape has its own program, because the line at {line} fails on a size that may change."
    return attempt._replace(relations={}, why_exact=why)


def _first_attempt(settings: Settings) -> Attempt:
    by_backend = "cuda:0" if settings.backend == "triton" else "cpu"
    is_given = bool(settings.device or settings.backend)
    is_any_gpu = settings.backend == "triton" and not settings.device
    return Attempt(settings.device or by_backend, is_given, can_move=is_any_gpu or not is_given)


class _Stager:
    def __init__(self, attempt: Attempt, settings: Settings, history: History, array_class: type[ArrayBase]) -> None:
        self.trace, self.reads, self.fast_math = (
            Trace(attempt.device),
            Reads(settings.freezes_state),
            settings.fast_math,
        )
        self.inputs = self.trace.outside = Inputs(self.trace, self.reads, attempt, history, array_class)
        self.is_error_raised_by_user = False
        self._reported = 0

    def news(self) -> str:
        """Empty while the trace hardly grows, since the user's code may be at a debugger's prompt."""
        length = self.trace.length
        before, self._reported = self._reported, length.operations + length.light_steps
        if not self.trace.is_open:
            return f"simplifying {length.operations:,} operations"
        is_growing = self._reported - before > 100
        return f"unrolled {length.operations:,} operations" if is_growing else ""

    def stage(self, bind: Binder) -> Staged | Attempt:
        trace, mirrors = self.trace, Mirrors(self.reads, self.inputs)
        trace.shared |= {Mirrors: mirrors, Classes: mirrors.classes}
        try:
            with context.locating_errors(), trace.active():
                staged = self._trace(bind, mirrors)
            return staged if isinstance(staged, Attempt) else self._simplified(staged)
        finally:  # the trace is in cycles, which would keep the caller's data for a while
            mirrors.close()
            self.inputs.close()
            trace.shared.clear()

    def _trace(self, bind: Binder, mirrors: Mirrors) -> Staged | Attempt:
        trace, inputs = self.trace, self.inputs
        if inputs.attempt.lists is not None and not modes.current.get().exports:
            current_reader().lists = lists.Lists(inputs.attempt.lists)
        result, error = self._called(bind, mirrors)
        changes, rebuilder = mirrors.changes(), Rebuilder(mirrors)
        rebuilder.finish(result, changes)
        inputs.record_writes()
        donated = {p for p, source in enumerate(inputs.sources) if source.is_donated and not is_read_only(source.value)}
        outputs = OutputFinder(trace, inputs.groups, inputs.cells, inputs.stand_ins, donated).outputs(rebuilder.leaves)
        if corrected := inputs.corrected():
            return corrected
        replayed = inputs.write_prologue()
        inputs.guard_overlaps()
        _guard_errstate(self.reads.script)
        self.reads.finish()
        leaves = [
            Leaf(x.name, x.label, type(x.value) is inputs.array_class, x.role is Role.ARGUMENT, position in donated)
            for position, x in enumerate(inputs.sources)
        ]
        return Staged(
            trace.graph, trace.device, self.reads, leaves, inputs.headers, inputs.groups, trace.prologue,
            inputs.scalars, replayed, inputs.general, outputs, rebuilder.labels, rebuilder.lines,
            list(map(_described, changes)), current_reader().decisions, [*current_reader().generators], error,
        )  # fmt: skip

    def _called(self, bind: Binder, mirrors: Mirrors) -> tuple[Any, Exception | None]:
        """What the function did before it raised must still be done."""
        function, args, kwargs = bind(mirrors, self.inputs)
        try:
            with context.locating_errors():
                return entered(function, opens=False)(*args, **kwargs), None
        except raising.REFUSALS:
            raise
        except Exception as error:
            self.is_error_raised_by_user = error is current_reader().last_raised
            if isinstance(error, (RecursionError, MemoryError)):
                raise
            return (error.args, vars(error)) if self.is_error_raised_by_user else None, error

    def _simplified(self, staged: Staged) -> Staged:
        graph = _with_known_values(staged.graph.remove_dead_nodes(), self.trace.known)
        staged.graph = simplify(graph, self.fast_math)
        _refuse_undefined(staged.graph)
        verify(staged.graph)
        return staged


def _guard_errstate(script: Script) -> None:
    now, before = script.call(float_errors.current_settings), float_errors.current_settings()
    differs = f"{script.call(float_errors.watched, now)} != {script.constant(float_errors.watched(before))}"
    miss = script.constant(Miss("the errors that np.errstate looks for keep changing."))
    script.line(f"if {now} is not {script.constant(before)} and {differs}: return {miss}")


def _described(change: Change) -> Change:
    return change._replace(operands=tuple(x for x in change.operands[1:2] if type(x) is str))


def _with_known_values(graph: Graph, known: dict[Node, Any]) -> Graph:
    """Where Python was given a value, the program uses that one. Its own might round otherwise, and disagree."""
    new = Graph()

    def visit(node: Node, operands: list[Node]) -> Node:
        is_moved = node.op.inherits or node.op.only_renames or isinstance(node.op, (ops.Result, ops.Transfer, ops.Copy))
        if node in known and operands and not is_moved and dtypes.is_inexact(node.dtype):
            return new.add(ops.Constant(np.array(known[node], node.dtype, order="C")))
        return new.reuse(node, operands)

    return graph.rebuild(new, visit).remove_dead_nodes()


def _refuse_undefined(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, ops.Undefined):
            raise located(UnsupportedError, node.op.reason, node.line)
        for region in node.op.regions:
            _refuse_undefined(region)
