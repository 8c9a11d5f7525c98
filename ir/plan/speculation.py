"""Replaces a branch between two short pieces of scalar arithmetic by both, and a choice between their results."""

from __future__ import annotations

from fusee.ir import build, ops
from fusee.ir.control import Cond
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.options import Options


def speculate(graph: Graph, options: Options) -> Graph:
    most = options.target().most_speculated_arm
    cheap = {node for node in graph.nodes if isinstance(node.op, Cond) and _cost(node.op) <= most}
    if not cheap:
        return graph
    new, results = Graph(), dict[Node, list[Node]]()

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in cheap:
            results[node] = _both_arms(new, node, inputs, None)
            return node
        if isinstance(node.op, ops.Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.number]
        return new.reuse(node, inputs)

    return graph.rebuild(new, visit).remove_dead_nodes()


def _cost(branch: Cond) -> float:
    """Infinite if an arm does anything but compute and check scalars."""
    total = 0.0
    for region in branch.regions:
        if any(output.shape for output in region.outputs):
            return float("inf")
        for node in region.nodes:
            total += _cost_of(node)
    return total


def _cost_of(node: Node) -> float:
    match op := node.op:
        case Cond():
            return _cost(op)
        case ops.Input() | ops.Result() | ops.Constant() | ops.Parameter() | ops.Trip():
            return 0
        case ops.Assert() if not node.inputs[0].shape:
            return 1
        case ops.Elementwise() if not node.shape:
            return op.function.cost
        case ops.View() | ops.Gather() | ops.Cast() | ops.Copy() | ops.InRange() if not node.shape:
            return isinstance(op, ops.Gather)
    return float("inf")


def _both_arms(graph: Graph, branch: Node, inputs: list[Node], is_skipped: Node | None) -> list[Node]:
    predicate, *operands = inputs
    skips = [build.apply(graph, "invert", predicate), predicate]
    skips = [build.apply(graph, "bitwise_or", each, is_skipped) if is_skipped else each for each in skips]
    first, second = (_one_arm(graph, region, operands, skip) for region, skip in zip(branch.op.regions, skips))
    graph.line = branch.line
    return [build.apply(graph, "where", predicate, a, b) for a, b in zip(first, second)]


def _one_arm(graph: Graph, region: Graph, operands: list[Node], is_skipped: Node) -> list[Node]:
    results: dict[Node, list[Node]] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, Cond):
            results[node] = _both_arms(graph, node, inputs, is_skipped)
            return node
        if isinstance(node.op, ops.Result):
            return results[node.inputs[0]][node.op.number]
        if isinstance(node.op, ops.Assert):
            inputs[0] = build.apply(graph, "bitwise_or", inputs[0], is_skipped)
        return graph.add(node.op, *inputs)

    new = region.replay(graph, operands, visit)
    return [new[output] for output in region.outputs]
