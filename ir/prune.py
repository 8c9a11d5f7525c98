"""Dead-code removal through loops and branches: unused results, carries and operands go."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusee.ir import build, ops
from fusee.ir.control import Cond, Loop
from fusee.ir.control.regions import flagged, region_of
from fusee.ir.graph import Graph, Node


class _Needs(NamedTuple):
    """The positions of what a loop or a branch keeps."""

    operands: list[int]
    results: list[int]


class _Liveness(NamedTuple):
    nodes: set[Node]
    needs: dict[Node, _Needs]


def prune(graph: Graph) -> Graph:
    if not any(node.op.regions for node in graph.nodes):
        return graph
    pruner = _Pruner()
    return pruner.rebuilt(graph, pruner.liveness(graph, graph.roots))


def one_result(node: Node, number: int) -> tuple[Graph, list[Node]]:
    """A graph that computes just that result of a loop or a branch, with no checks, and the operands that it takes."""
    alone = region_of(node.inputs, lambda graph, inputs: [build.call(graph, node.op, *inputs)[number]])
    pruner = _Pruner(keeps_effects=False)
    liveness = pruner.liveness(alone, alone.outputs)
    graph, used = pruner.rebuilt(alone, liveness), [x in liveness.nodes for x in alone.inputs]
    graph.inputs = flagged(used, graph.inputs)
    return graph.remove_dead_nodes(), flagged(used, node.inputs)


def needed_for(graph: Graph, roots: Sequence[Node]) -> set[Node]:
    return _Pruner(keeps_effects=False).liveness(graph, roots).nodes


class _Pruner:
    def __init__(self, keeps_effects: bool = True) -> None:
        self._keeps_effects = keeps_effects
        self._known: dict[tuple[Graph, tuple[Node, ...]], _Liveness] = {}  # or nested loops would take exponential time

    def liveness(self, graph: Graph, roots: Sequence[Node]) -> _Liveness:
        if found := self._known.get((graph, tuple(roots))):
            return found
        found = self._known[graph, tuple(roots)] = _Liveness({*roots}, {})
        wanted: dict[Node, set[int]] = {}
        for node in reversed(graph.nodes):
            if node in found.nodes or (self._keeps_effects and node.op.has_effects):
                operands: Sequence[Node] = node.inputs
                if isinstance(node.op, ops.Result):
                    wanted.setdefault(node.inputs[0], set()).add(node.op.number)
                elif isinstance(node.op, (Cond, Loop)):
                    needs = found.needs[node] = self._needs(node.op, wanted.get(node, set()))
                    operands = [node.inputs[position] for position in needs.operands]
                found.nodes.update([node, *operands])
        return found

    def _giving(self, region: Graph, results: Iterable[int]) -> _Liveness:
        return self.liveness(region, [region.outputs[position] for position in sorted(results)])

    def _read(self, region: Graph, results: Iterable[int]) -> set[int]:
        live = self._giving(region, results).nodes
        return {position for position, node in enumerate(region.inputs) if node in live}

    def _needs(self, op: Cond | Loop, wanted: set[int]) -> _Needs:
        if isinstance(op, Cond):
            read = self._read(op.if_true, wanted) | self._read(op.if_false, wanted)
            return _Needs([0, *(1 + position for position in sorted(read))], sorted(wanted))
        results = wanted | ({0} if op.is_while else set())
        while True:  # a carry that the body reads must be kept up to date
            read = {position - 1 for position in self._read(op.body, results) if position}
            if (carries := {position for position in read if position < op.carried}) <= results:
                break
            results |= carries
        read |= {position for position in results if position < op.carried}
        return _Needs(sorted(read if op.count is None else read | {op.count_position}), sorted(results))

    def rebuilt(self, graph: Graph, liveness: _Liveness) -> Graph:
        new = Graph()

        def visit(node: Node, inputs: list[Node]) -> Node:
            if node not in liveness.nodes:
                return node
            if isinstance(node.op, (Cond, Loop)):
                needs = liveness.needs[node]
                return new.add(self._pruned(node.op, needs), *(inputs[position] for position in needs.operands))
            if isinstance(node.op, ops.Result) and (kept := liveness.needs.get(node.inputs[0])):
                return new.add(ops.Result(kept.results.index(node.op.number)), *inputs)
            return new.reuse(node, inputs)

        return graph.rebuild(new, visit)

    def _region(self, region: Graph, inputs: Iterable[int], results: Sequence[int]) -> Graph:
        graph = self.rebuilt(region, self._giving(region, results))
        graph.inputs = [graph.inputs[position] for position in inputs]
        graph.outputs = [graph.outputs[position] for position in results]
        return graph.remove_dead_nodes()

    def _pruned(self, op: Cond | Loop, needs: _Needs) -> Cond | Loop:
        if isinstance(op, Cond):
            return Cond(
                *(self._region(each, [n - 1 for n in needs.operands[1:]], needs.results) for each in op.regions)
            )
        carried, scanned, _ = map(sum, op.split([n in needs.operands for n in range(len(op.body.inputs) - 1)]))
        count = None if op.count is None else needs.operands.index(op.count_position) - carried - scanned
        body = self._region(op.body, [0, *(1 + position for position in needs.operands)], needs.results)
        return replace(op, body=body, carried=carried, scanned=scanned, count=count)
