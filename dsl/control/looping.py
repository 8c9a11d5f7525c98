"""Traces a loop's body into a `Loop`. The arrays from outside that it writes become carries too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusee.control.regions import captured_by, closed, leaves_of, loans_of, stand_in, written_cells
from fusee.ir import build, integers, ops, sizes
from fusee.ir.control import Loop
from fusee.ir.control.loop import ENDLESS
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.graph import Node, Type
from fusee.ir.index import Index
from fusee.tracing import context
from fusee.tracing.cells import Cell
from fusee.tracing.context import Trace
from fusee.tracing.operands import converted, lift
from fusee.tracing.promotion import common_type
from fusee.tracing.proofs import form_of, integer, traced_integer
from fusee.tracing.scalars import Scalar, as_size, is_size
from fusee.tracing.tracer import Tracer, cell_of, from_node, is_weak, known_value, node_of, weak
from fusee.values import trees
from fusee.values.structures import Structure, paths

Retyped = dict[int, tuple[DType, bool]]  # for some carries, another dtype and whether it is a Python scalar's


class Count(NamedTuple):
    """A number of trips that is known only when the program runs."""

    value: Tracer
    form: Index
    known: Scalar | Tracer  # the same, or less if there are none


class _Trip(NamedTuple):
    region: Trace
    starts: list[Node]
    outputs: list[Node]  # any flag, the carries, and then what is stacked
    stacked: Structure


class _Settled(NamedTuple):
    retyped: Retyped
    context: list[Type]  # what the body read from outside


def predicate_of(value: Any, what: str) -> Node:
    x = lift(value)
    if x.size != 1:
        raise TypeError(f"{what} must be a scalar, not of shape {x.shape}. Use np.where, .any() or .all().")
    return node_of(converted(x, BOOL).reshape(()))


def trips_between(lower: Any, upper: Any) -> int | Count:
    """A fixed count lets reverse mode save every trip, and spares a GPU from waiting for the count."""
    trace, count = (
        context.current(),
        weak(np.subtract(upper, lower)) if Tracer in (type(lower), type(upper)) else upper - lower,
    )
    stays_open = type(count) is Scalar and not is_size(count) and trace.device == "cpu" and not trace.orders
    if not stays_open and (type(count) is not Tracer or known_value(count) is not None):
        return max(as_size(count), 0)
    lower, upper = integer(lower), integer(upper)
    form = form_of(upper) - form_of(lower)
    if not form.terms:
        return max(form.offset, 0)
    return Count(traced_integer(count if form.lo >= integers.LEAST else np.where(upper > lower, count, 0)), form, count)


@dataclass
class LoopTracer:
    """`step(number, carry, rows)` gives the next carry and outputs.

    A while loop has `proceed(carry)`, and any `trips` are the most that it can make. With `last_starts` the outputs
    aren't stacked: the last are kept, and it gives their values for a loop with no trips.
    """

    step: Callable[[Tracer, Any, list[Tracer]], tuple[Any, Any]]
    sequences: Sequence[Tracer] = ()
    trips: int | Count | None = None
    proceed: Callable[[Any], Any] | None = None
    last_starts: Callable[[], list[Node]] | None = None

    def run(self, init: Any) -> tuple[Any, Any]:
        """The last carry, and the stacked outputs."""
        given, self.structure = leaves_of(init)
        flag = self._condition([node_of(lift(x)) for x in given], given)
        self.changing: set[Cell] = set()
        region, starts, outputs, stacked = self._settle(given)
        context.current().regions_begun += 1

        own = len(flag) + len(starts)
        for start in self.last_starts() if self.last_starts else ():
            region.graph.inputs.append(
                region.graph.add(ops.Input(start.type, start.device or outputs[len(flag) + len(starts)].device))
            )
            starts.append(start)
        written = written_cells(region)
        loans, carried = loans_of(region, written), len(flag) + len(starts)
        region.graph.inputs[1 + carried : 1 + carried] = [loan.inner for loan in loans]
        outputs[carried:carried] = [loan.final for loan in loans]
        captured, count = captured_by(region, written=written), None
        if isinstance(self.trips, Count) and not self.proceed:
            captured = list(dict.fromkeys([*captured, node := node_of(self.trips.value)]))
            count = captured.index(node)
        trips = self.trips if isinstance(self.trips, int) and not self.proceed else None
        body = closed(region, outputs, captured)
        op = Loop(body, carried + len(loans), len(self.sequences), trips, count, self._most_trips())
        operands = [*flag, *starts, *(loan.outer for loan in loans), *map(node_of, self.sequences), *captured]
        results = build.call(context.current().graph, op, *operands)
        for cell, final in zip(written, results[carried:]):
            cell.node = final
        carry = trees.unflatten(self.structure, map(stand_in, results[len(flag) :], self.carries))
        return carry, trees.unflatten(
            stacked, map(from_node, results[own:carried] if self.last_starts else results[op.carried :])
        )

    def _most_trips(self) -> int:
        if isinstance(self.trips, Count):
            return sizes.largest(0, sizes.smallest(integers.greatest(self.trips.form), ENDLESS))
        return ENDLESS if self.trips is None else self.trips

    def _settle(self, given: list[Any]) -> _Trip:
        """Traces the body until its carries keep their types.

        When a loop around this one is traced again, it starts from the types that it found before, or the time would
        double with each level. They hold if the body reads the same types from outside.
        """
        trace = context.current()
        key = trace.path, trace.regions_begun, *((lift(x).dtype, is_weak(x)) for x in given)
        if earlier := trace.shared.get(key):
            trip = self._trace(given, earlier.retyped, is_guess=True)
            if isinstance(trip, _Trip) and _context_of(trip.region) == earlier.context:
                return trip
        retyped: Retyped = {}
        while not isinstance(trip := self._trace(given, retyped, is_guess=False), _Trip):
            retyped |= trip
        if retyped:
            trace.shared[key] = _Settled(retyped, _context_of(trip.region))
        return trip

    def _trace(self, given: list[Any], retyped: Retyped, is_guess: bool) -> _Trip | Retyped:
        """One trip, or else what must change before it is traced again."""
        self.carries = [_converted(x, *retyped[n]) if n in retyped else x for n, x in enumerate(given)]
        starts, region = [node_of(lift(x)) for x in self.carries], context.current().region()
        region.loans, region.changing, region.is_in_loop = {}, frozenset(self.changing), True
        with region.active():
            number, old, rows = self._inputs(region, starts)
            carry, stepped = self.step(number, trees.unflatten(self.structure, iter(old)), rows)
            new = leaves_of(carry, self.structure, "carry")[0]
            if changes := _retyped(old, new):
                return changes
            if is_guess and any(lift(new[n]).dtype != dtype for n, (dtype, _) in retyped.items()):
                return {}
            new = list(map(_same_type, new, starts, paths(self.structure, "carry")))
            ys, stacked = leaves_of(stepped)
            outputs = [node_of(x) for x in [*new, *map(lift, ys)]]
            outputs[:0] = self._condition(outputs, old)
        # What Python was told about such an array holds only for the first trip.
        # So do the rows of a sequence that the body writes.
        scanned = {cell_of(x).holder for x in self.sequences} - self.changing
        if stale := {
            cell for cell in written_cells(region) if region.loans[cell].inner in region.peeked or cell in scanned
        }:
            self.changing |= stale
            return {}
        return _Trip(region, starts, outputs, stacked)

    def _inputs(self, region: Trace, starts: Sequence[Node]) -> tuple[Tracer, list[Tracer], list[Tracer]]:
        """The trip's number, the carries, and a row of each sequence."""
        device = next((node.device for node in starts if node.device), None) or region.device
        counter = region.input(Type((), I64), None)
        region.integers.declare_counter(
            counter, self._most_trips(), self.trips.form if isinstance(self.trips, Count) else None
        )
        if self.proceed:
            region.input(Type((), BOOL), device)
        carries = [stand_in(region.input(node.type, node.device or device), x) for node, x in zip(starts, self.carries)]
        rows = [from_node(region.input(Type(x.shape[1:], x.dtype), x.device), scalar=True) for x in self.sequences]
        number = weak(from_node(counter))
        rows = [x[number].copy() if cell_of(x).holder in self.changing else row for x, row in zip(self.sequences, rows)]
        return number, carries, rows

    def _condition(self, nodes: Sequence[Node], like: Sequence[Any]) -> list[Node]:
        """A while loop's first carry, which says whether to go on from `nodes`."""
        if self.proceed is None:
            return []
        carry = trees.unflatten(self.structure, iter(list(map(stand_in, nodes, like))))
        return [predicate_of(self.proceed(carry), "while_loop's condition")]


def _context_of(region: Trace) -> list[Type]:
    return [node.type for node in region.graph.nodes if not node.inputs]


def _converted(x: Any, dtype: DType, stays_weak: bool) -> Tracer:
    return weak(converted(x, dtype)) if stays_weak else from_node(node_of(converted(lift(x), dtype)), scalar=True)


def _retyped(old: Sequence[Tracer], new: Sequence[Any]) -> Retyped:
    """For each Python scalar whose type a trip changes, the new dtype and whether it is still a Python scalar."""
    found = {}
    for position, (before, after) in enumerate(zip(old, new)):
        dtype = common_type(before, after if is_weak(after) else lift(after))
        if is_weak(before) and (not is_weak(after) or dtype != before.dtype):
            found[position] = dtype, is_weak(after)
    return found


def _same_type(value: Any, start: Node, path: str) -> Tracer:
    is_absorbed = is_weak(value) and np.result_type(start.dtype, lift(value).dtype.type(0).item()) == start.dtype
    x = converted(value, start.dtype) if is_absorbed else lift(value)
    if Type(x.shape, x.dtype) != start.type:
        raise TypeError(
            f"the loop's body changes {path} from {start.type} to {Type(x.shape, x.dtype)}. "
            "A carry must keep its shape and dtype: start it with the new ones, or convert it back."
        )
    return x
