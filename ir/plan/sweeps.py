"""Puts several trips of a loop of stencils into one, so that a GPU can time-tile them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusee.ir import build, ops, sizes
from fusee.ir.control import Loop
from fusee.ir.control.regions import region_of
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.options import Options
from fusee.ir.targets.gpu import Gpu


def unroll_sweeps(graph: Graph, options: Options) -> Graph:
    def factor(node: Node) -> int:
        if isinstance(node.op, Loop) and isinstance(gpu := options.target(node.device), Gpu):
            return gpu.unrolled_sweeps if options.is_sequential and _sweeps(node.op, gpu) else 0
        return 0

    if not (chosen := {node: times for node in graph.nodes if (times := factor(node))}):
        return graph
    new, results = Graph(), dict[Node, list[Node]]()

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in chosen and isinstance(node.op, Loop):
            results[node] = _unrolled(new, node.op, inputs, chosen[node])
            return node
        if isinstance(node.op, ops.Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.number]
        return new.reuse(node, inputs)

    return graph.rebuild(new, visit).remove_dead_nodes()


def _sweeps(loop: Loop, gpu: Gpu) -> bool:
    """Whether all that it does to large arrays is arithmetic on parts of them."""
    body = loop.body
    if loop.is_while or loop.scanned or body.outputs[loop.carried :] or body.has_effects:
        return False
    large = {node for node in body.nodes if sizes.example(node.size) * node.dtype.itemsize >= gpu.least_tiled_bytes}
    if large.isdisjoint(body.outputs) or len(body.nodes) > gpu.most_sweep_nodes or sizes.example(loop.most_trips) < 2:
        return False
    steps = [node for node in body.nodes if not large.isdisjoint(node.inputs) or node.op.runs_alone]
    parts = [x for x in steps if isinstance(x.op, ops.View) and not sizes.always_equal(x.size, x.inputs[0].size)]
    return bool(parts) and all(map(_is_local, steps))


def _is_local(node: Node) -> bool:
    if isinstance(node.op, ops.Update):
        return not node.inputs[2:]
    return node.op.is_pointwise or isinstance(node.op, (ops.View, ops.Concatenate))


def _unrolled(graph: Graph, loop: Loop, operands: list[Node], times: int) -> list[Node]:
    """A loop of long trips, and then one of the trips that are left."""
    carries, _, invariants = loop.split(operands)
    given = build.scalar(graph, loop.trips, I64) if loop.count is None else invariants[loop.count]
    count = build.Term(graph, given).maximum(0)
    if loop.trips is None or sizes.is_open(loop.trips):
        long = rest = replace(loop, trips=None, count=len(invariants) + 1, most=loop.most_trips)
    else:
        times = min(times, loop.trips)
        long, rest = (replace(loop, trips=trips) for trips in divmod(loop.trips, times))
    left, zero = count.remainder(times), build.scalar(graph, 0, I64)
    carries = _several_at_a_time(graph, long, [*carries, *invariants, zero, count.floor_divide(times).node], times)
    if rest.trips == 0:
        return carries
    return _several_at_a_time(graph, rest, [*carries, *invariants, (count - left).node, left.node], 1)


def _several_at_a_time(graph: Graph, loop: Loop, operands: list[Node], times: int) -> list[Node]:
    """The last two operands are the number of the first trip, and a count."""

    def trips(inner: Graph, inputs: list[Any]) -> list[Node]:
        carries, invariants = inputs[1 : 1 + loop.carried], inputs[1 + loop.carried : -2]
        first = build.Term(inner, inputs[0]) * times + build.Term(inner, inputs[-2])
        for number in range(times):
            carries = loop.body.inline(inner, [(first + number).node, *carries, *invariants])
        return carries

    body = region_of([*loop.body.inputs, *operands[-2:]], trips)
    return build.call(graph, replace(loop, body=body), *operands)
