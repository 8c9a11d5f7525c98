"""Dead-code removal through loops and branches: unused results, carries and operands go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.graph import Graph, Node, Op


class _Pruned(NamedTuple):
    op: Op
    operands: list[int]  # the positions that are kept
    results: list[int]


def prune(graph: Graph) -> Graph:
    if not any(node.op.regions for node in graph.nodes):
        return graph
    live, used, pruned = {*graph.roots}, dict[Node, set[int]](), dict[Node, _Pruned]()
    for node in reversed(graph.nodes):
        if node in live or node.op.has_effects:
            operands: Sequence[Node] = node.inputs
            if isinstance(node.op, ops.Result):
                used.setdefault(node.inputs[0], set()).add(node.op.number)
            elif isinstance(node.op, (Cond, Loop)):
                wanted = used.get(node, set())
                pruned[node] = _cond(node.op, wanted) if isinstance(node.op, Cond) else _loop(node.op, wanted)
                operands = [node.inputs[position] for position in pruned[node].operands]
            live.update([node, *operands])
    new = Graph()

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in live:
            return node
        if node in pruned:
            return new.add(pruned[node].op, *(inputs[position] for position in pruned[node].operands))
        if isinstance(node.op, ops.Result) and node.inputs[0] in pruned:
            return new.add(ops.Result(pruned[node.inputs[0]].results.index(node.op.number)), *inputs)
        return new.reuse(node, inputs)

    return graph.rebuild(new, visit)


def _giving(region: Graph, outputs: Sequence[int]) -> tuple[Graph, set[int]]:
    """The region with just those outputs, and the positions of the inputs that it then uses."""
    graph = region.rebuild(Graph())
    graph.outputs = [graph.outputs[position] for position in outputs]
    graph = prune(graph.remove_dead_nodes())
    read = {*graph.outputs, *(operand for node in graph.nodes for operand in node.inputs)}
    return graph, {position for position, node in enumerate(graph.inputs) if node in read}


def _taking(region: Graph, inputs: Sequence[int]) -> Graph:
    region.inputs = [region.inputs[position] for position in inputs]
    return region.remove_dead_nodes()


def _cond(op: Cond, wanted: set[int]) -> _Pruned:
    regions, reads = zip(*(_giving(region, sorted(wanted)) for region in op.regions))
    kept = sorted(set.union(*reads))
    return _Pruned(Cond(*(_taking(region, kept) for region in regions)), [0, *(1 + n for n in kept)], sorted(wanted))


def _loop(op: Loop, wanted: set[int]) -> _Pruned:
    results = wanted | ({0} if op.trips is None else set())
    while True:  # a carry that the body reads must be kept up to date
        body, read = _giving(op.body, sorted(results))
        carries = {position - 1 for position in read if 1 <= position <= op.carried}
        if carries <= results:
            break
        results |= carries
    kept = sorted({n for n in results if n < op.carried} | {position - 1 for position in read if position})
    carried, scanned, _ = op.split([position in kept for position in range(len(op.body.inputs) - 1)])
    return _Pruned(
        Loop(_taking(body, [0, *(1 + n for n in kept)]), sum(carried), sum(scanned), op.trips), kept, sorted(results)
    )
