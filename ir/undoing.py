"""Gets an array's earlier contents back by undoing its updates, which costs only what they wrote.

While a step runs, it records what it overwrites. A loop stacks the records of its trips.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from fusee.ir import build, ops, sizes
from fusee.ir.control import Cond, Loop, building
from fusee.ir.control.loop import ENDLESS
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Op
from fusee.ir.inheritance import link_of

SMALLEST_UNDONE = 64  # elements: an array this small is as quick to copy


class Record(NamedTuple):
    saved: list[Node]
    undo: Callable[[Graph, Node, list[Node]], Node]  # from the later array and what was saved, the earlier one


def nbytes(nodes: Sequence[Node]) -> int:
    return sum(sizes.hint(node.size) * node.dtype.itemsize for node in nodes)


def _changes(last: Node, first: Node) -> list[tuple[Node, int]] | None:
    """The steps that make `last` in the memory of `first`, in order, each with the number of that result."""
    found = []
    while last is not first:
        if link := link_of(last):
            found.append((link.heir, last.op.number if isinstance(last.op, ops.Result) else 0))
        elif type(last.op) is not ops.Copy:
            return None
        last = link.operand if link else last.inputs[0]
    return found[::-1]


def _ends(op: Cond | Loop, region: Graph, number: int) -> tuple[Node, Node]:
    position = op.inherits[number]
    return region.outputs[number], region.inputs[position + 1 if isinstance(op, Loop) else position - 1]


def bytes_between(last: Node, first: Node) -> float:
    """Of the record that turns `last` back into `first`."""
    changes = _changes(last, first)
    return math.inf if changes is None else sum(bytes_of(*change) for change in changes)


def bytes_of(step: Node, number: int) -> float:
    op = step.op
    if not isinstance(op, (Cond, Loop)):
        return nbytes(step.inputs[1:])
    inside = sum(bytes_between(*_ends(op, region, number)) for region in op.regions)
    if isinstance(op, Cond) or not inside:
        return inside
    return math.inf if sizes.example(op.most_trips) >= ENDLESS else inside * sizes.hint(op.most_trips)


def is_worth_it(array: Node, record_bytes: float) -> bool:
    return sizes.hint(array.size) > SMALLEST_UNDONE and 2 * record_bytes <= nbytes([array])


def _joined(records: Sequence[Record]) -> Record:
    def undo(graph: Graph, array: Node, saved: list[Node]) -> Node:
        for record in reversed(records):
            cut = len(saved) - len(record.saved)
            array, saved = record.undo(graph, array, saved[cut:]), saved[:cut]
        return array

    return Record([node for record in records for node in record.saved], undo)


def inline_recorded(
    into: Graph, op: Cond | Loop, region: Graph, arguments: Sequence[Node], numbers: Sequence[int]
) -> tuple[list[Node], list[Record]]:
    """The outputs of one of an op's regions, and a record of how it changes each of those results."""
    chains = [_changes(*_ends(op, region, number)) or [] for number in numbers]
    wanted: dict[Node, list[int]] = {}
    for step, number in (change for chain in chains for change in chain):
        wanted.setdefault(step, []).append(number)
    records, line = dict[Node, dict[int, Record]](), into.line

    def visit(node: Node, inputs: list[Any]) -> Any:
        if isinstance(node.op, ops.Result) and isinstance(inputs[0], list):
            return inputs[0][node.op.number]
        if node not in wanted:
            return into.add(node.op, *inputs)
        results, records[node] = recorded(into, node.op, inputs, wanted[node])
        return results if node.op.regions else results[0]

    new = region.replay(into, arguments, visit)
    into.line = line
    return [new[node] for node in region.outputs], [_joined([records[s][n] for s, n in chain]) for chain in chains]


def recorded(
    graph: Graph, op: Op, inputs: Sequence[Node], numbers: Collection[int]
) -> tuple[list[Node], dict[int, Record]]:
    """Adds an update, a branch or a loop. Gives its results, and a record for each of those `numbers`."""
    numbers = sorted(set(numbers))
    if isinstance(op, Cond):
        results, records = _recorded_branch(graph, op, inputs, numbers)
    elif isinstance(op, Loop):
        history = History(graph, *building.with_carries_only(graph, op, inputs), numbers, ())
        results, records = history.results, list(map(history.record_of, numbers))
    else:
        assert isinstance(op, ops.Update)
        restore = ops.Update(op.layout, unique=bool(inputs[2:]))  # repeats of an index have the same old value
        saved = [op.read(graph, inputs[0], inputs[2:]), *inputs[2:]]
        results, records = [graph.add(op, *inputs)], [Record(saved, lambda g, array, old: g.add(restore, array, *old))]
    return results, dict(zip(numbers, records))


def _recorded_branch(
    graph: Graph, op: Cond, inputs: Sequence[Node], numbers: Sequence[int]
) -> tuple[list[Node], list[Record]]:
    """Its further results are what either arm saves. The other arm leaves those unset."""
    predicate, *operands = inputs
    models = [inline_recorded(Graph(), op, region, operands, numbers)[1] for region in op.regions]

    def arm(side: int, inner: Graph) -> list[Node]:
        outputs, records = inline_recorded(inner, op, op.regions[side], operands, numbers)
        for own, pair in zip(records, zip(*models)):
            unset = [inner.add(ops.Empty(node.type)) for node in pair[1 - side].saved]
            outputs += unset + own.saved if side else own.saved + unset
        return outputs

    def either(first: Record, second: Record) -> Record:
        def undo(outer: Graph, array: Node, saved: list[Node]) -> Node:
            cut = 1 + len(first.saved)
            arms = [lambda g: [first.undo(g, array, saved[1:cut])], lambda g: [second.undo(g, array, saved[cut:])]]
            return building.branch(outer, saved[0], arms)[0]

        return Record([predicate, *(next(further) for _ in first.saved + second.saved)], undo)

    results = building.branch(graph, predicate, [lambda g: arm(0, g), lambda g: arm(1, g)])
    further = iter(results[len(op.result_types()) :])
    return results[: len(op.result_types())], list(map(either, *models))


class History:
    """Adds a loop of carries alone. Each trip stacks a record for those that are `undone`, and those `copied` whole."""

    def __init__(
        self, graph: Graph, op: Loop, inputs: Sequence[Node], undone: Sequence[int], copied: Sequence[int]
    ) -> None:
        self.op, (carries, _, invariants) = op, op.split(inputs)
        models = inline_recorded(Graph(), op, op.body, op.body.inputs, undone)[1]
        models += [Record([carries[number]], lambda _, __, saved: saved[0]) for number in copied]
        self.models = dict(zip([*undone, *copied], models))
        stacks = [building.stack_for(graph, op.most_trips, node.type) for model in models for node in model.saved]

        def body(inner: Graph, trip: Node, own: list[Node]) -> list[Node]:
            outputs, records = inline_recorded(inner, op, op.body, [trip, *own[: op.carried], *invariants], undone)
            rows = [*(node for record in records for node in record.saved), *(own[number] for number in copied)]
            filled = [building.with_row(inner, stack, trip, row) for stack, row in zip(own[op.carried :], rows)]
            return [*outputs, *filled, *([build.apply(inner, "add", trip, 1)] if op.is_while else [])]

        count = op.trips if op.count is None else invariants[op.count]
        counter = [build.scalar(graph, 0, I64)] if op.is_while else []
        results = building.loop(graph, count, [*carries, *stacks, *counter], body, op.most)
        self.results, filled = results[: op.carried], iter(results[op.carried :])
        self.stacks = {number: [next(filled) for _ in model.saved] for number, model in self.models.items()}
        self.count = next(filled, count if isinstance(count, Node) else build.scalar(graph, count or 0, I64))

    def backwards(self, graph: Graph, count: Node, carries: Sequence[Node], body: building.Body) -> list[Node]:
        """A loop whose body is given the trips' numbers from the last to the first."""
        trips, most = self.op.trips, self.op.most_trips

        def reversed_body(inner: Graph, step: Node, own: list[Node]) -> Sequence[Node]:
            last = build.apply(inner, "subtract", count, 1) if trips is None else trips - 1
            return body(inner, inner.add(ops.InRange(most), build.apply(inner, "subtract", last, step)), own)

        return building.loop(graph, count if trips is None else trips, carries, reversed_body, most)

    def before(self, graph: Graph, number: int, after: Node, stacks: Sequence[Node], trip: Node) -> Node:
        """What a carry was at the start of a trip."""
        return self.models[number].undo(graph, after, [building.row_of(graph, stack, trip) for stack in stacks])

    def record_of(self, number: int) -> Record:
        def undo(graph: Graph, array: Node, saved: list[Node]) -> Node:
            count, *stacks = saved
            return self.backwards(graph, count, [array], lambda g, t, x: [self.before(g, number, x[0], stacks, t)])[0]

        return Record([self.count, *self.stacks[number]], undo)
