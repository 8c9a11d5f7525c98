"""The "numpy" backend, which interprets the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusee.ir import ops
from fusee.ir.errors import located
from fusee.ir.graph import Graph
from fusee.ir.interpreter import interpret
from fusee.ir.layout import NDArray
from fusee.ir.sizes.resolving import Resolve
from fusee.programs.staging import Staged


class Reference:
    def __init__(self, staged: Staged) -> None:
        self.staged = staged
        for node in staged.graph.nodes:
            if isinstance(node.op, ops.Transfer) and node.op.device != "cpu":
                raise located(ValueError, 'backend="numpy" has no GPU to transfer to. Leave backend out.', node.line)
            if node.op.is_pinned:
                raise located(ValueError, 'backend="numpy" has no pinned memory. Leave backend out.', node.line)

    def run(self, inputs: Sequence[NDArray], parameters: Sequence[int], at: Resolve) -> list[NDArray]:
        graph, types = (
            _resolved(self.staged.graph, at) if self.staged.general.given else self.staged.graph,
            [dtype for _, dtype in self.staged.prologue.parameters],
        )
        memories = [at(group).memory(x) for x, group in zip(inputs, self.staged.groups)]
        scalars = [np.array([word], np.int64).view(dtype)[0] for word, dtype in zip(parameters, types)]
        roots = [np.array(value, order="C") for value in interpret(graph, memories, scalars)]
        for position, final in zip(graph.writes, roots[len(graph.outputs) :]):
            memories[position][...] = final
        return roots


def _resolved(graph: Graph, at: Resolve) -> Graph:
    new = Graph()
    new.inputs = [new.add(at(node.op)) for node in graph.inputs]
    nodes = graph.replay(
        new,
        new.inputs,
        lambda node, inputs: new.add(
            at(node.op).with_regions([_resolved(each, at) for each in node.op.regions]), *inputs
        ),
    )
    new.outputs = [nodes[node] for node in graph.outputs]
    new.writes = {position: nodes[node] for position, node in graph.writes.items()}
    return new
