"""What the rules of the control-flow ops use to build regions and to line up their operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusee.ir import build, ops
from fusee.ir.batching import Batch, batched
from fusee.ir.derivatives import linearise, pull_back
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Graph, Node, Tangents, Type

Batched = tuple[list[Node], list[bool]]


def types_of(nodes: Sequence[Node]) -> list[Type]:
    return [node.type for node in nodes]


def region_of(like: Sequence[Any], body: Callable[[Graph, list[Any]], Sequence[Node]]) -> Graph:
    """A graph with an input like each node in `like`. `body` is given them, and None for each None."""
    graph = Graph()
    inputs = [x and graph.add(ops.Input(x.type, x.device)) for x in like]
    graph.inputs, graph.outputs = present(inputs), list(body(graph, inputs))
    return graph.remove_dead_nodes()


def present(nodes: Sequence[Any]) -> list[Node]:
    return [node for node in nodes if node]


def flagged(flags: Sequence[Any], items: Sequence[Any]) -> list[Any]:
    return [item for item, flag in zip(items, flags) if flag]


def unflagged(flags: Sequence[Any], items: Iterable[Any]) -> list[Any]:
    """Undoes `flagged`."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def or_zeros(graph: Graph, flags: Sequence[Any], nodes: Tangents, like: Sequence[Node]) -> list[Node]:
    return [node or build.zeros_like(graph, x) for flag, node, x in zip(flags, nodes, like) if flag]


def without_effects(region: Graph) -> Graph:
    """For running it again: its checks have passed, and it has printed."""
    if not region.has_effects:
        return region
    new = Graph()

    def visit(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, ops.Draw):
            raise UnsupportedError("a derivative would draw again from NumPy's generator. Use fusee.random.")
        if isinstance(node.op, (ops.Assert, ops.Print)):
            return node
        return new.add(node.op.with_regions(list(map(without_effects, node.op.regions))), *inputs)

    return region.rebuild(new, visit).remove_dead_nodes()


def recomputed(
    graph: Graph, region: Graph, operands: Sequence[Node], active: Sequence[Any], cotangents: Tangents, totals: Tangents
) -> list[Node]:
    """The cotangents of a region's active inputs, added to any `totals`, by running it again."""
    linearised = linearise(graph, without_effects(region), operands, list(map(bool, active)))
    return or_zeros(graph, active, pull_back(graph, linearised, cotangents, totals=totals, has_gaps=True), operands)


def batched_region(region: Graph, like: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Graph:
    """The region with every output mapped. It takes the batch's live elements last, if it has any."""

    def body(graph: Graph, inputs: list[Any]) -> list[Node]:
        outputs, flags = batched(graph, region, inputs[:-1], mapped, batch._replace(live=inputs[-1]))
        return [batch.spread(graph, x, flag) for x, flag in zip(outputs, flags)]

    return region_of([*like, batch.live], body)
