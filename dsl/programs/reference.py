"""The "numpy" backend, which interprets the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusee.ir import ops
from fusee.ir.errors import located
from fusee.ir.interpreter import interpret
from fusee.ir.layout import NDArray
from fusee.programs.staging import Staged


class Reference:
    def __init__(self, staged: Staged) -> None:
        self.staged = staged
        for node in staged.graph.nodes:
            if isinstance(node.op, ops.Transfer) and node.op.device != "cpu":
                raise located(ValueError, 'backend="numpy" has no GPU to transfer to. Leave backend out.', node.line)
            if node.op.is_pinned:
                raise located(ValueError, 'backend="numpy" has no pinned memory. Leave backend out.', node.line)

    def run(self, inputs: Sequence[NDArray], parameters: Sequence[int]) -> list[NDArray]:
        graph, types = self.staged.graph, [dtype for _, dtype in self.staged.prologue.parameters]
        memories = [group.memory(x) for x, group in zip(inputs, self.staged.groups)]
        scalars = [np.array([word], np.int64).view(dtype)[0] for word, dtype in zip(parameters, types)]
        roots = [np.array(value, order="C") for value in interpret(graph, memories, scalars)]
        for position, final in zip(graph.writes, roots[len(graph.outputs) :]):
            memories[position][...] = final
        return roots
