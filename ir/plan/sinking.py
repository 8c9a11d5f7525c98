"""Makes an index again inside each loop or branch that uses it, so that its kernels see how it follows the counters."""

from __future__ import annotations

from collections.abc import Mapping

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.control.regions import region_of
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.options import Options
from fusee.ir.prune import prune

MOST_DEPTH = 6  # of the arithmetic that is repeated


def sink_indices(graph: Graph, options: Options) -> Graph:
    sunk = {node: found for node in graph.nodes if isinstance(node.op, (Loop, Cond)) and (found := _indices(node))}
    if not sunk:
        return graph
    new = Graph()

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node not in sunk:
            return new.reuse(node, inputs)
        return new.add(node.op.with_regions([_with_own(region, sunk[node]) for region in node.op.regions]), *inputs)

    return prune(graph.rebuild(new, visit))


def _indices(node: Node) -> dict[int, Node]:
    """By the position of the regions' input."""
    first, shift = (node.op.carried + node.op.scanned, 1) if isinstance(node.op, Loop) else (1, -1)
    operands = enumerate(node.inputs[first:], first + shift)
    return {position: operand for position, operand in operands if _is_from_counters(operand, MOST_DEPTH)}


def _is_from_counters(node: Node, depth: int) -> bool:
    is_sum = isinstance(node.op, ops.Elementwise) and node.op.function.name in ("add", "subtract", "multiply")
    is_plain = is_sum or type(node.op) in (ops.Trip, ops.Constant, ops.Parameter, ops.InRange, ops.Copy)
    return (
        is_plain and depth >= 0 and node.type == ((), I64) and all(_is_from_counters(x, depth - 1) for x in node.inputs)
    )


def _with_own(region: Graph, indices: Mapping[int, Node]) -> Graph:
    def body(graph: Graph, inputs: list[Node]) -> list[Node]:
        return region.inline(graph, [_remade(graph, indices[n]) if n in indices else x for n, x in enumerate(inputs)])

    return region_of(region.inputs, body)


def _remade(graph: Graph, node: Node) -> Node:
    graph.line = node.line
    return graph.add(node.op, *(_remade(graph, operand) for operand in node.inputs))
