"""The graphs that a loop's trip and a branch's arms are lowered from. Each leaves its results in its inputs' memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusee.ir import build, ops
from fusee.ir.control import Cond, Loop
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Type, users_of
from fusee.ir.inheritance import first_change, origin_through_copies
from fusee.ir.kernel.expr import LoopCounter
from fusee.ir.layout import contiguous
from fusee.ir.plan.windows import box_of
from fusee.ir.source import Line
from fusee.ir.targets.target import Target


class Trip(NamedTuple):
    """Its inputs are the loop's operands, its stacked outputs, and then `extras`."""

    graph: Graph
    extras: list[Type]  # spare arrays and, if only the running program knows it, the number of trips that have run
    homes: list[int]  # for each input, the one whose memory it ends the trip in

    @property
    def cycles(self) -> list[list[int]]:
        """Inputs that exchange their memory after each trip. Each gets that of the next."""
        found: list[list[int]] = []
        for first in range(len(self.homes)):
            cycle = [first]
            while self.homes[cycle[-1]] > first:
                cycle.append(self.homes[cycle[-1]])
            if len(cycle) > 1 and self.homes[cycle[-1]] == first:
                found.append(cycle)
        return found


def _taking(types: Sequence[Type], device: str, line: Line | None) -> Graph:
    graph = Graph()
    graph.line = line
    graph.inputs = [graph.add(ops.Input(each, device)) for each in types]
    return graph


def places_of(node: Node, op: Cond) -> list[int]:
    """Which input of an arm each result goes to: an operand, or one of the further inputs after them."""
    further = iter(range(len(node.inputs), len(node.inputs) + len(op.result_types())))
    return [(op.inherits.get(number) or next(further)) - 1 for number in range(len(op.result_types()))]


def arm(node: Node, op: Cond, region: Graph, device: str) -> Graph:
    fresh = [each for number, each in enumerate(op.result_types()) if number not in op.inherits]
    graph = _taking([*(x.type for x in node.inputs[1:]), *fresh], device, node.line)
    _write(graph, places_of(node, op), region.inline(graph, graph.inputs[: len(region.inputs)]))
    return graph


def _write(graph: Graph, places: Sequence[int], values: Sequence[Node]) -> None:
    for position, value in zip(places, values):
        while type(value.op) is ops.Copy and origin_through_copies(value) is graph.inputs[position]:
            value = value.inputs[0]
        if value is not graph.inputs[position]:
            graph.writes[position] = value
    graph.remove_dead_nodes()


def one_trip(node: Node, op: Loop, counter: LoopCounter, device: str, target: Target) -> Trip:
    """It updates the carries, and a row of each stack."""
    count, types = len(node.inputs), [*(x.type for x in node.inputs), *op.result_types()[op.carried :]]
    moves, spared = _moves(op, target) if _may_rotate(op.body) else ({}, [])
    extras = [types[number] for number in spared]
    homes = list(range(len(types) + len(extras)))
    for spare, number in enumerate(spared, len(types)):
        moves |= {number: spare, spare: number}
    if is_counted := bool(moves) and op.trips is None:
        extras.append(Type((), I64))
        homes.append(len(homes))
    homes = [moves.get(position, position) for position in homes]

    graph = _taking(types + extras, device, node.line)
    trip = graph.add(ops.Trip(counter.loop))
    row = trip if op.trips is None else graph.add(ops.InRange(op.trips), trip)
    carries, sequences, invariants = op.split(graph.inputs[:count])
    rows = [graph.add(ops.Gather(contiguous(sequence.shape)), sequence, row) for sequence in sequences]
    spares = {first_change(op.body.outputs[n]): graph.inputs[homes[n]] for n in spared if _sweeps_itself(op, n)}
    outputs = _inlined(graph, op.body, [trip, *carries, *rows, *invariants], spares)
    for position, (stack, value) in enumerate(zip(graph.inputs[count:], outputs[op.carried :]), count):
        graph.writes[position] = graph.add(ops.Update(contiguous(stack.shape)), stack, value, row)
    if is_counted:
        graph.writes[len(homes) - 1] = build.apply(graph, "add", trip, 1)
    _write(graph, homes[: op.carried], outputs[: op.carried])
    return Trip(graph, extras, homes)


def _inlined(graph: Graph, body: Graph, arguments: Sequence[Node], spares: Mapping[Node | None, Node]) -> list[Node]:
    """Some updates leave their operand alone, and write all of their result to a spare array."""

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in spares:
            return graph.add(node.op, *inputs)
        whole = contiguous(node.shape)
        return graph.add(
            ops.Update(whole), spares[node], graph.add(node.op, graph.add(ops.View(whole), inputs[0]), inputs[1])
        )

    line, new = graph.line, body.replay(graph, arguments, visit)
    graph.line = line
    return [new[node] for node in body.outputs]


def _may_rotate(region: Graph) -> bool:
    """A transfer orders itself by the fences of the memory that it was planned for."""
    return all(
        not isinstance(node.op, ops.Transfer) and all(map(_may_rotate, node.op.regions)) for node in region.nodes
    )


def _moves(op: Loop, target: Target) -> tuple[dict[int, int], list[int]]:
    """The carries that end a trip in another's memory, and those that need a spare array to end it in."""
    before, after = op.body.inputs[1 : 1 + op.carried], op.body.outputs[: op.carried]
    large = [number for number, node in enumerate(before) if node.size > target.largest_copied_carry]
    homes: dict[int, int] = {}
    for number in sorted(large, key=lambda number: origin_through_copies(after[number]) is not before[number]):
        first = origin_through_copies(after[number])
        if first in before and before.index(first) not in homes.values():
            homes[number] = before.index(first)
    fresh = [number for number in large if number not in homes]
    staying = [number for number in fresh if number not in homes.values()]
    homes |= {number: number for number in staying}
    for number in (number for number in fresh if number not in staying):
        free = (n for n in large if n not in homes.values() and before[n].type == before[number].type)
        homes[number] = next(free)
    users = users_of(op.body.nodes)
    spared = [number for number in staying if _is_read_elsewhere(before[number], users)]
    spared += [number for number in large if _sweeps_itself(op, number) and homes[number] == number]
    return {number: home for number, home in homes.items() if home != number}, spared


def _sweeps_itself(op: Loop, number: int) -> bool:
    """Whether a carry's first update rewrites most of it from other parts of it, which in place takes two passes."""
    array, update = op.body.inputs[1 + number], first_change(op.body.outputs[number])
    if not update or origin_through_copies(update) is not array or not isinstance(update.op, ops.Update):
        return False
    layout = update.op.layout
    if update.inputs[2:] or 2 * layout.size <= array.size or not box_of(layout, array.shape):
        return False
    sources = {update.inputs[1]}
    for node in reversed(op.body.nodes):
        if node in sources and (node.op.is_pointwise or isinstance(node.op, (ops.View, ops.Concatenate))):
            sources.update(node.inputs)
    views = [x.op.layout for x in sources if isinstance(x.op, ops.View) and origin_through_copies(x.inputs[0]) is array]
    return any(view != layout and 2 * view.size > array.size for view in views)


def _is_read_elsewhere(array: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether an element's next value may need other elements, as in a stencil. It can't then be written in place."""
    pending, seen = [array], {array}
    while pending:
        for user in users[pending.pop()]:
            is_reshape = isinstance(user.op, ops.View) and user.op.layout.is_whole(user.inputs[0].shape)
            if (user.op.is_pointwise or is_reshape) and user not in seen:
                seen.add(user)
                pending.append(user)
            elif isinstance(user.op, (ops.View, ops.Gather, ops.Update)) and not is_reshape:
                return True
    return False
