"""Builds loops and branches from functions, for passes and rules. A body may use any node from around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusee.ir import build, ops
from fusee.ir.control.cond import Cond
from fusee.ir.control.loop import ENDLESS, Loop
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Op, Type
from fusee.ir.layout import contiguous

Body = Callable[[Graph, Node, list[Node]], Sequence[Node]]  # from a trip's number and the carries, the next carries


class _Inner(Graph):
    """It gains an input for each outer node that is used in it."""

    def __init__(self, outer: Graph) -> None:
        super().__init__()
        self.line, self.captured, self._own = outer.line, dict[Node, Node](), set[Node]()

    def add(self, op: Op, *inputs: Node) -> Node:
        node = super().add(op, *map(self.within, inputs))
        self._own.add(node)
        return node

    def within(self, node: Node) -> Node:
        if node in self._own:
            return node
        if isinstance(node.op, (ops.Constant, ops.Extent)):
            return self.add(node.op)
        if node not in self.captured:
            self.captured[node] = self.add(ops.Input(node.type, node.device))
        return self.captured[node]

    def closed(self, own: Sequence[Node], outputs: Sequence[Node], captured: Sequence[Node]) -> Graph:
        self.inputs = [*own, *(self.captured.get(x) or self.add(ops.Input(x.type, x.device)) for x in captured)]
        self.outputs = list(outputs)
        return self.remove_dead_nodes().rebuild(Graph())


def loop(
    graph: Graph, count: Node | int | None, carries: Sequence[Node], body: Body, most: int = ENDLESS
) -> list[Node]:
    """With no `count`, it runs while the first carry is true."""
    inner = _Inner(graph)
    trip, *own = [inner.add(ops.Input(Type((), I64))), *(inner.add(ops.Input(x.type, x.device)) for x in carries)]
    outputs = list(map(inner.within, body(inner, trip, own)))
    captured = list(dict.fromkeys([*inner.captured, *([count] if isinstance(count, Node) else [])]))
    region = inner.closed([trip, *own], outputs, captured)
    if isinstance(count, Node):
        op = Loop(region, len(carries), count=captured.index(count), most=most)
    else:
        op = Loop(region, len(carries), trips=count, most=most)
    return build.call(graph, op, *carries, *captured)


def branch(graph: Graph, predicate: Node, arms: Sequence[Callable[[Graph], Sequence[Node]]]) -> list[Node]:
    inners = [_Inner(graph) for _ in arms]
    outputs = [list(map(inner.within, arm(inner))) for inner, arm in zip(inners, arms)]
    captured = list(dict.fromkeys(node for inner in inners for node in inner.captured))
    op = Cond(*(inner.closed([], each, captured) for inner, each in zip(inners, outputs)))
    return build.call(graph, op, predicate, *captured)


def stack_for(graph: Graph, rows: int, like: Type) -> Node:
    return graph.add(ops.Empty(Type((rows, *like.shape), like.dtype)))


def row_of(graph: Graph, stack: Node, number: Node) -> Node:
    """The number must be in range, as for the next function."""
    return graph.add(ops.Gather(contiguous(stack.shape)), stack, graph.add(ops.InRange(stack.shape[0]), number))


def with_row(graph: Graph, stack: Node, number: Node, row: Node) -> Node:
    return graph.add(ops.Update(contiguous(stack.shape)), stack, row, graph.add(ops.InRange(stack.shape[0]), number))


def with_carries_only(graph: Graph, op: Loop, inputs: Sequence[Node]) -> tuple[Loop, list[Node]]:
    """The same loop and its operands, with each stacked output as a carry, and each sequence as an invariant."""
    if not op.scanned and len(op.body.outputs) == op.carried:
        return op, list(inputs)
    carries, sequences, invariants = op.split(inputs)
    stacks = [graph.add(ops.Empty(each)) for each in op.result_types()[op.carried :]]
    operands = [*carries, *stacks, *sequences, *invariants]
    body, carried = Graph(), op.carried + len(stacks)
    body.line = graph.line
    trip, *own = body.inputs = [
        body.add(op.body.inputs[0].op),
        *(body.add(ops.Input(x.type, x.device)) for x in operands),
    ]
    rows = [row_of(body, sequence, trip) for sequence in own[carried : carried + op.scanned]]
    outputs = op.body.inline(body, [trip, *own[: op.carried], *rows, *own[carried + op.scanned :]])
    filled = [with_row(body, stack, trip, row) for stack, row in zip(own[op.carried : carried], outputs[op.carried :])]
    body.outputs = [*outputs[: op.carried], *filled]
    return Loop(body, carried, trips=op.trips), operands
