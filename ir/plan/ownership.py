"""Three passes that let every update, and every loop's carry, overwrite its operand.

Afterwards no node is used after something has overwritten it, each written input ends up in its own
memory, and each output has memory that is its alone. Values computed lazily from an overwritten
node are the business of `materialise.py`.
"""

from __future__ import annotations

from fusee.ir import ops
from fusee.ir.graph import Graph, Node
from fusee.ir.inheritance import Link, inheritance, origin, origin_through_copies
from fusee.ir.layout import contiguous
from fusee.ir.plan.options import Options
from fusee.ir.plan.windows import under_views


def drop_idle_copies(graph: Graph, options: Options) -> Graph:
    """A copy only matters if it, or what it copies, is overwritten. The last use of a value may take its memory."""
    last_user = {operand: node for node in graph.nodes for operand in node.inputs} | dict.fromkeys(graph.roots)
    changed = {node.inputs[position] for node in graph.nodes for position in node.op.overwrites}
    changed.update(graph.inputs[position] for position in graph.writes)
    new = Graph()

    def visit(node: Node, inputs: list[Node]) -> Node:
        is_optional = isinstance(node.op, ops.Copy) and not node.op.is_always_stored
        if is_optional and node not in changed and under_views(node.inputs[0]) not in changed:
            return inputs[0]
        if is_optional and node in changed and last_user[node.inputs[0]] is node and _is_handed_on(node.inputs[0]):
            return inputs[0]
        return new.reuse(node, inputs)

    return graph.rebuild(new, visit)


def _is_handed_on(node: Node) -> bool:
    return isinstance(origin_through_copies(node).op, ops.Input) or origin(node) is not node


def write_back(graph: Graph, options: Options) -> Graph:
    """Puts each written input's final value in that input's memory, if it was made elsewhere."""
    for position, final in graph.writes.items():
        target = graph.inputs[position]
        if origin(final) is not target:
            graph.line = final.line
            graph.writes[position] = graph.add(ops.Update(contiguous(target.shape)), target, final)
    return graph


def copy_shared_values(graph: Graph, options: Options) -> Graph:
    """Copies a value that is overwritten while it is still needed, and an output whose memory isn't its own."""
    return _Copier(graph).run()


class _Copier:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.new = graph, Graph()
        self.current = {node: node for node in graph.inputs}  # each old node's value in the new graph
        # The chain that leads from a written input to its final value must stay in that input's memory.
        self.entitled = {link for final in graph.writes.values() for link in inheritance(final)}
        self.reserved = {*graph.inputs, *(link.operand for link in self.entitled), *graph.writes.values()}
        self.last_user: dict[Node, Node | None] = {operand: node for node in graph.nodes for operand in node.inputs}
        self.last_user |= dict.fromkeys(graph.outputs)
        self.claimed: set[Node] = set()  # the origins of the outputs so far

    def run(self) -> Graph:
        graph, new = self.graph, self.new
        new.inputs = [new.append(node) for node in graph.inputs]
        for node in graph.nodes:
            if node not in self.current:
                new.line = node.line
                inputs = [self.current[operand] for operand in node.inputs]
                for position in node.op.overwrites:
                    self._free(Link(node, position), inputs)
                self.current[node] = new.reuse(node, inputs)
        new.writes = {position: self.current[node] for position, node in graph.writes.items()}
        new.outputs = [self._output(node) for node in graph.outputs]
        return new

    def _copy(self, node: Node) -> Node:
        return self.new.add(ops.Copy(), node)

    def _free(self, link: Link, inputs: list[Node]) -> None:
        """Changes `inputs` so that nothing else needs the memory that the heir takes over."""
        heir, operand = link.heir, link.operand
        repeats = [n for n, other in enumerate(heir.inputs) if other is operand and n != link.position]
        # An update sees to its own overlap. A loop would read such an operand again on its next trip.
        is_shared = self.last_user[operand] is not heir or (repeats and heir.op.runs_alone)
        if link not in self.entitled:
            if is_shared or operand in self.reserved or isinstance(operand.op, (ops.Constant, ops.View)):
                inputs[link.position] = self._copy(inputs[link.position])
        elif is_shared:  # the heir keeps the memory, and the others get the copy
            self.current[operand] = self._copy(inputs[link.position])
            for position in (n for n in repeats if inputs[n] is inputs[link.position]):  # the rest have their own
                inputs[position] = self.current[operand]

    def _output(self, node: Node) -> Node:
        output, self.new.line = self.current[node], node.line
        source = under_views(output)
        if source is not output and not _is_free_view(output, source):
            source = output = self._copy(output)
        first = origin(source)
        if first in self.claimed or isinstance(first.op, (ops.Input, ops.Constant)):
            first = output = self._copy(output)
        self.claimed.add(first)
        return output


def _is_free_view(view: Node, source: Node) -> bool:
    """Whether returning `view` as part of the memory of `source` beats computing just the view."""
    assert isinstance(view.op, ops.View)
    is_run = view.inputs[0] is source and view.op.layout.is_contiguous
    return is_run and (source.op.is_made_whole or view.size == source.size)
