"""Inserts the copies that let every update, and every loop's carry, overwrite its operand.

Afterwards no node is used after something has overwritten it, each written input ends up in its own
memory, and each output has memory that is its alone. Values computed lazily from an overwritten
node are the business of `storage.py`.
"""

from __future__ import annotations

from fusee.ir import ops
from fusee.ir.control import Loop
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import contiguous


def overwritten(node: Node) -> range:
    """The positions of the operands whose memory `node` takes over."""
    if isinstance(node.op, Loop):
        return range(node.op.carried)
    return range(isinstance(node.op, ops.Update))


def predecessor(node: Node) -> tuple[Node, int] | None:
    """The node, and its operand's position, through which `node` inherits its memory."""
    if isinstance(node.op, ops.Result) and node.op.number in overwritten(node.inputs[0]):
        return node.inputs[0], node.op.number
    return (node, 0) if isinstance(node.op, ops.Update) else None


def origin(node: Node) -> tuple[Node, list[tuple[Node, int]]]:
    """The node that first held `node`'s memory, and the steps by which it was inherited."""
    chain = []
    while link := predecessor(node):
        chain.append(link)
        node = link[0].inputs[link[1]]
    return node, chain


def under_views(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        node = node.inputs[0]
    return node


def assign_ownership(graph: Graph) -> Graph:
    return _copy_shared(_write_back(_drop_idle_copies(graph)))


def _drop_idle_copies(graph: Graph) -> Graph:
    """A copy only matters if it, or what it copies, is overwritten."""
    changed = {node.inputs[position] for node in graph.nodes for position in overwritten(node)}
    changed.update(graph.inputs[position] for position in graph.writes)
    new = Graph()

    def visit(node: Node, inputs: list[Node]) -> Node:
        idle = isinstance(node.op, ops.Copy) and node not in changed and under_views(node.inputs[0]) not in changed
        return inputs[0] if idle and not isinstance(node.op, ops.Pack) else new.reuse(node, inputs)

    return graph.rebuild(new, visit)


def _write_back(graph: Graph) -> Graph:
    for position, final in graph.writes.items():
        target = graph.inputs[position]
        if origin(final)[0] is not target:
            graph.line = final.line
            graph.writes[position] = graph.add(ops.Update(contiguous(target.shape)), target, final)
    return graph


def _copy_shared(graph: Graph) -> Graph:
    # The chain that leads from a written input to its final value must stay in that input's memory.
    entitled = {link for final in graph.writes.values() for link in origin(final)[1]}
    reserved = {*graph.inputs, *(node.inputs[position] for node, position in entitled), *graph.writes.values()}
    last_user: dict[Node, Node | None] = {operand: node for node in graph.nodes for operand in node.inputs}
    last_user |= dict.fromkeys(graph.outputs)
    new, current = Graph(), {node: node for node in graph.inputs}
    new.inputs = [new.append(node) for node in graph.inputs]
    for node in graph.nodes:
        if node in current:
            continue
        new.line = node.line
        inputs = [current[operand] for operand in node.inputs]
        for position in overwritten(node):
            operand, taken = node.inputs[position], inputs[position]
            others = [n for n, other in enumerate(node.inputs) if other is operand and n != position]
            shared = last_user[operand] is not node or (others and isinstance(node.op, Loop))
            if (node, position) in entitled:
                if shared:
                    current[operand] = new.add(ops.Copy(), taken)
                    inputs = [current[operand] if n in others else x for n, x in enumerate(inputs)]
            elif shared or operand in reserved or isinstance(operand.op, (ops.Constant, ops.View)):
                inputs[position] = new.add(ops.Copy(), taken)
        current[node] = new.reuse(node, inputs)
    new.writes = {position: current[node] for position, node in graph.writes.items()}
    claimed: set[Node] = set()
    for node in graph.outputs:
        output, new.line = current[node], node.line
        source = under_views(output)
        if source is not output and not _is_free_view(output, source):
            source = output = new.add(ops.Copy(), output)
        first = origin(source)[0]
        if first in claimed or isinstance(first.op, (ops.Input, ops.Constant)):
            first = output = new.add(ops.Copy(), output)
        claimed.add(first)
        new.outputs.append(output)
    return new


def _is_free_view(view: Node, source: Node) -> bool:
    """Whether returning `view` as part of the memory of `source` beats computing just the view."""
    assert isinstance(view.op, ops.View)
    from_library = isinstance(source.op, (ops.Matmul, ops.Result, ops.Transfer))
    return view.inputs[0] is source and view.op.layout.is_contiguous and (from_library or view.size == source.size)
