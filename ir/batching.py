"""Runs a graph on a stack of inputs at once, by each op's `batch` rule. The new axis is always the first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusee.ir import build, ops
from fusee.ir.graph import NOTHING, Graph, Node


class Batch(NamedTuple):
    size: int
    live: Node | None = None  # which elements really take this path. The others must fire no assertion.
    is_differentiated: bool = False  # later

    def spread(self, graph: Graph, x: Node, is_mapped: bool) -> Node:
        return x if is_mapped else build.mapped(graph, x, self.size)

    def narrowed(self, graph: Graph, condition: Node) -> Batch:
        return self._replace(live=build.apply(graph, "bitwise_and", self.live, condition) if self.live else condition)


def choose(graph: Graph, condition: Node, a: Node, b: Node) -> Node:
    """For each element of the batch, all of `a` or all of `b`."""
    return build.apply(graph, "where", build.spread(graph, condition, a.shape, [0]), a, b)


def batched(
    into: Graph, region: Graph, arguments: Sequence[Node], mapped: Sequence[bool], batch: Batch
) -> tuple[list[Node], list[bool]]:
    """Adds `region` to `into`, and gives its outputs and which of them have the new axis."""
    flags: dict[Node, Any] = dict(zip(region.inputs, mapped))
    line = into.line

    def visit(node: Node, inputs: list[Any]) -> Any:
        op, given = node.op, [flags.get(operand, False) for operand in node.inputs]
        if isinstance(op, ops.Result) and isinstance(inputs[0], list):
            flags[node] = flags[node.inputs[0]][op.number]
            return inputs[0][op.number]
        if not any(given) and not (batch.live and (op.has_effects or op.regions)):
            return into.add(op, *inputs)
        if op.regions:
            results, flags[node] = op.batch_regions(into, inputs, given, batch)  # type: ignore[attr-defined]
            return results
        inputs = [batch.spread(into, x, flag) for x, flag in zip(inputs, given)]
        if isinstance(op, ops.Assert) and batch.live:
            inputs[0] = choose(into, batch.live, inputs[0], build.full(into, inputs[0].shape, True, inputs[0].dtype))
        if op.may_raise and batch.live and not isinstance(op, ops.Callback):  # nor may they be singular
            rank = len(inputs[0].shape)
            diagonal = build.apply(into, "equal", *(build.positions(into, inputs[0].shape, rank - n) for n in (1, 2)))
            inputs[0] = choose(into, batch.live, inputs[0], build.cast(into, diagonal, inputs[0].dtype))
        result = op.batch(into, inputs, given)
        flags[node] = [True] * len(result) if isinstance(result, list) else node.dtype != NOTHING.dtype
        return result

    new = region.replay(into, arguments, visit)
    into.line = line
    return [new[node] for node in region.outputs], [flags.get(node, False) for node in region.outputs]
