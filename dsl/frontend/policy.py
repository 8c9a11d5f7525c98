"""When a loop that could be compiled is unrolled instead. It is decided from a trace of one trip.

1. Its body computes with no data, and Python can run it quickly. Its results are then Python's own.
2. Its Python ints may outgrow 64 bits, and it is short enough.
3. It has no loop inside, and it is tiny, or it is short and works on large arrays: under a derivative, or in whole
   updates that then fuse.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusee.frontend.carries import Lessons, Variables
from fusee.ir import ops, sizes
from fusee.ir.control import Loop
from fusee.ir.dtypes import I64
from fusee.ir.errors import FuseeError, UnsupportedError
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.source import Line, failing_line
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.length import MOST_OPERATIONS, TooLong, too_long

MOST_PYTHON_TRIPS = 20_000  # some hundredths of a second
TINY_TRIPS, TINY_OPERATIONS = 4, 400  # such as the axes of space: their indices become constants
FEW_OPERATIONS = 48  # of any number of trips: a loop would be no less code
FUSED_OPERATIONS = 2000  # they compile in about half a second
EXACT_OPERATIONS = 20_000  # they compile in a few seconds, which is better than an OverflowError
LARGE_ARRAY = 4096  # elements: a pass over fewer stays in the first-level cache, so fusing gains little
MOST_GUARDED_TRIPS = 1000  # over an iterator, once data may have ended the loop
_MOVING = ops.View, ops.Copy, ops.Update
NO_DATA, SHORT = "it computes with no data", "it is short"


class Unroll(BaseException):
    """Says why."""


def reason_from(error: Exception) -> str:
    line = getattr(error, "line", None) if isinstance(error, FuseeError) else None
    line = line or failing_line(error.__traceback__)[0]
    text = str(error.args[0] if error.args else type(error).__name__).partition(". ")[0].partition(", in a loop or")[0]
    return f"{text} ({line})" if line else text


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in node.op.regions:
            yield from _all_nodes(region)


@dataclass
class Review:
    trips: int | None  # in this call, if Python could run them
    is_count_open: bool  # it comes from an argument, so unrolling would specialise on that
    variables: Variables
    lessons: Lessons
    is_count_changing: bool = False  # it has been seen to
    may_stay_python: bool = False  # for a `while`

    def __call__(self, region: Trace) -> None:
        if (self.trips is not None or self.may_stay_python) and (why := self._reason(region)):
            if why == SHORT:
                self.lessons.unrolled[self.trips] = why
            raise Unroll(why)

    def _reason(self, region: Trace) -> str | None:
        nodes = list(_all_nodes(region.graph))
        loops = [node.op for node in nodes if isinstance(node.op, Loop)]
        work = [node for node in nodes if node.inputs and not isinstance(node.op, (ops.View, ops.Copy, ops.InRange))]
        starts = [slot.get() for slot in self.variables.carried]
        operations = len(work) * (self.trips or 1)
        if (
            not self.is_count_open
            and not loops
            and (self.trips or 0) <= MOST_PYTHON_TRIPS
            and _has_no_data(region, nodes, starts)
        ):
            return NO_DATA
        if (
            self.trips
            and not (loops or self.is_count_changing)
            and operations <= EXACT_OPERATIONS
            and _checks_own_ints(region)
        ):
            return "its ints may outgrow 64 bits"
        if loops or self.trips is None or self.is_count_changing:
            return None
        if region.orders and operations <= FUSED_OPERATIONS and _is_dear_to_repeat(nodes):
            return "its derivative then recomputes nothing"
        is_tiny = operations <= (TINY_OPERATIONS if self.trips <= TINY_TRIPS else FEW_OPERATIONS)
        if is_tiny and not self.is_count_open:
            return SHORT
        return "its steps fuse" if operations <= FUSED_OPERATIONS and _updates_whole_arrays(nodes) else None


def _has_no_data(region: Trace, nodes: list[Node], starts: list[Any]) -> bool:
    is_plain = all(type(x) in (bool, int, float, complex) for x in starts)
    return is_plain and not (
        region.captures or region.loans or any(isinstance(x.op, (ops.Parameter, ops.Library)) for x in nodes)
    )


def _checks_own_ints(region: Trace) -> bool:
    """Whether it checks arithmetic that depends on no data, which Python would do with no limit."""
    from_data = {*region.captures.values(), *(loan.inner for loan in (region.loans or {}).values())}
    from_data |= {node for node in region.graph.inputs if node.type != Type((), I64)}
    for node in region.graph.nodes:
        if not from_data.isdisjoint(node.inputs) or isinstance(node.op, ops.Draw):
            from_data.add(node)
        elif type(node.op) is ops.Assert and node.op.error in (OverflowError, ValueError):
            return True
    return False


@sizes.tuning()
def _is_dear_to_repeat(nodes: list[Node]) -> bool:
    is_large = any(node.size >= LARGE_ARRAY and not isinstance(node.op, _MOVING) for node in nodes if node.inputs)
    has_draw = any(isinstance(node.op, ops.Draw) for node in nodes)  # which can't be repeated at all
    return has_draw or (is_large and not any(node.op.regions for node in nodes))


@sizes.tuning()
def _updates_whole_arrays(nodes: list[Node]) -> bool:
    is_picking = any(
        isinstance(node.op, ops.Update)
        and node.inputs[2:]
        and node.inputs[2].size < LARGE_ARRAY
        and node.inputs[1].size * 2 < node.size
        for node in nodes
    )
    is_large = any(
        node.op.is_pointwise and not isinstance(node.op, ops.Copy) and node.size >= LARGE_ARRAY for node in nodes
    )
    return is_large and not is_picking and not any(node.op.runs_alone for node in nodes)


class Unrolling:
    """Refuses a loop as soon as its trips so far show that it would pass the limit on a trace's length."""

    def __init__(self, count: int | None, why: str, line: Line | None) -> None:
        self.count, self.why, self.line, self.trips = count, why, line, 0
        self.length = trace.length if (trace := context.active_trace()) else None
        self.before = self.length.operations if self.length else 0

    def __enter__(self) -> Unrolling:
        return self

    def after_trip(self) -> None:
        self.trips += 1
        if self.length and self.count and self.trips > 1:
            # The first trips may be the longest, as in a triangle.
            if (self.length.operations - self.before) * self.count > 2 * MOST_OPERATIONS * self.trips:
                raise too_long(f"{MOST_OPERATIONS:,} operations")

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, TooLong) and self.why and not error.line:
            refusal = UnsupportedError(
                f"this loop is too long to unroll, and it can't be compiled: {self.why}. "
                "Keep what it changes in arrays of fixed shape, or jit its body and loop in Python."
            )
            error.args, error.line = refusal.args, self.line
