"""Undoes updates to get back an array that is needed after them, where a loop would otherwise copy it in every trip.

That is how reverse mode uses arrays: it wants each earlier version once it has finished with the later ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fusee.ir import ops, undoing
from fusee.ir.graph import Graph, Node
from fusee.ir.inheritance import origin
from fusee.ir.plan.options import Options
from fusee.ir.prune import prune
from fusee.ir.undoing import Record


class _Change(NamedTuple):
    record: Record
    heir: Node | None  # the next version, if the graph has a node for it
    result: Node  # the same in the new graph


def restore_arrays(graph: Graph, options: Options) -> Graph:
    if not (options.in_loop and options.is_sequential):
        return graph
    restorer = _Restorer(graph)
    return prune(restorer.run()) if restorer.wanted else graph


class _Restorer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.new, self.now = graph, Graph(), 0
        self.last_use = {operand: n for n, node in enumerate(graph.nodes) for operand in node.inputs}
        self.last_use |= dict.fromkeys(graph.roots, len(graph.nodes))
        self.results = {(x.inputs[0], x.op.number): x for x in graph.nodes if isinstance(x.op, ops.Result)}
        self.wanted = self._steps_to_record()
        self.current: dict[Any, Any] = {}
        self.changes: dict[Any, _Change | None] = {}  # of each version that is overwritten: None if for good

    def _heir(self, step: Node, number: int) -> Node | None:
        return self.results.get((step, number)) if step.op.regions else step

    def _steps_to_record(self) -> dict[Node, list[int]]:
        """Those that overwrite an array while it, or an earlier version, is still needed."""
        written = {self.graph.inputs[position] for position in self.graph.writes}
        wanted: dict[Node, list[int]] = {}
        needed_until: dict[Node | None, int] = {}
        for now, step in enumerate(self.graph.nodes):
            for number, position in step.op.inherits.items():
                array = step.inputs[position]
                until = max(self.last_use[array], needed_until.get(array, 0))
                if until <= now or origin(array) not in written or step.inputs.count(array) > 1:
                    continue
                if undoing.is_worth_it(array, undoing.bytes_of(step, number)):
                    wanted.setdefault(step, []).append(number)
                    needed_until[self._heir(step, number)] = until
        return wanted

    def run(self) -> Graph:
        graph, new = self.graph, self.new
        new.inputs = [new.append(node) for node in graph.inputs]
        self.current = dict(zip(graph.inputs, new.inputs))
        for now, node in enumerate(graph.nodes):
            self.now, new.line = now, node.line
            if node not in self.current:
                self.current[node] = self._visit(node, list(map(self._version, node.inputs)))
        self.now = len(graph.nodes)
        new.outputs = list(map(self._version, graph.outputs))
        new.writes = {position: self._version(node) for position, node in graph.writes.items()}
        return new.remove_dead_nodes()

    def _visit(self, node: Node, inputs: list[Any]) -> Any:
        if isinstance(node.op, ops.Result) and isinstance(inputs[0], list):
            return inputs[0][node.op.number]
        for position in node.op.overwrites:
            self.changes[node.inputs[position]] = None
        if node not in self.wanted:
            return self.new.reuse(node, inputs)
        results, records = undoing.recorded(self.new, node.op, inputs, self.wanted[node])
        for number, record in records.items():
            array = node.inputs[node.op.inherits[number]]
            self.changes[array] = _Change(record, self._heir(node, number), results[number])
        return results if node.op.regions else results[0]

    def _version(self, array: Node) -> Any:
        """It is restored if all later versions are finished with. Otherwise a later pass copies it."""
        chain: list[tuple[Node, _Change]] = []
        version: Any = array
        while version in self.changes:
            change = self.changes[version]
            if change is None or (change.heir and self.last_use.get(change.heir, -1) >= self.now):
                return self.current[array]
            chain.append((version, change))
            version = change.heir
        for version, (record, heir, result) in reversed(chain):
            self.current[version] = record.undo(self.new, self.current.get(heir, result), record.saved)
            del self.changes[version]
        return self.current[array]
