"""Calls that only mark a region for differentiation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusee.ir import build, derivatives, ops
from fusee.ir.batching import Batch
from fusee.ir.control.regions import (
    Batched,
    batched_region,
    or_zeros,
    present,
    recomputed,
    types_of,
    unflagged,
)
from fusee.ir.derivatives import deferred
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import NOTHING, Differentiated, Graph, Node, Op, Tangents, Type


@dataclass(frozen=True)
class Checkpoint(Op):
    """Runs a region. Reverse mode runs it again rather than keep its values. `simplify` inlines it."""

    body: Graph

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def infer(self, *inputs: Node) -> Type:
        self.require(types_of(self.body.inputs) == types_of(inputs), "operands don't fit")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return types_of(self.body.outputs)

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        def backward(graph: Graph, values: list[Any], cotangents: Tangents) -> Tangents:
            operands = [graph.add(ops.Barrier(), x) for x in values]
            return unflagged(tangents, recomputed(graph, self.body, operands, tangents, cotangents))

        if not reverse:
            return derivatives.jvp(graph, self.body, inputs, tangents)
        results = build.call(graph, self, *inputs)
        return results, deferred(graph, results, inputs, tangents, backward)

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        results = build.call(
            graph, Checkpoint(batched_region(self.body, inputs, mapped, batch)), *inputs, *present([batch.live])
        )
        return results, [True] * len(results)


@dataclass(frozen=True)
class CustomVjp(Checkpoint):
    """Runs a region that has its own reverse rule. The operands are `arguments` and then captured values.

    `forward` gives the outputs and then residuals. `backward` takes the residuals, a cotangent for each
    output and the captured values, and gives a cotangent for each argument.
    """

    forward: Graph
    backward: Graph
    arguments: int

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        if not reverse:
            raise UnsupportedError("a custom_vjp function has no forward derivative. Use grad, vjp or jacrev.")
        if any(tangents[self.arguments :]):
            raise UnsupportedError(
                "a custom_vjp function closes over a value that is being differentiated. Pass it in."
            )
        found, count = self.forward.inline(graph, inputs), len(self.body.outputs)
        results, captured = found[:count], len(inputs) - self.arguments

        def backward(graph: Graph, values: list[Any], cotangents: Tangents) -> Tangents:
            given, cut = or_zeros(graph, results, cotangents, results), len(values) - captured
            return self.backward.inline(graph, [*values[:cut], *given, *values[cut:]])

        return results, deferred(
            graph, results, [*found[count:], *inputs[self.arguments :]], tangents[: self.arguments], backward
        )

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        captured = list(inputs[self.arguments :])

        def stacked(region: Graph) -> Graph:
            own = region.inputs[: len(region.inputs) - len(captured)]
            like = [Node(ops.Input(Type((batch.size, *x.shape), x.dtype), x.device), (), None) for x in own]
            return batched_region(region, like + captured, [*[True] * len(own), *mapped[self.arguments :]], batch)

        op = CustomVjp(stacked(self.body), stacked(self.forward), stacked(self.backward), self.arguments)
        arguments = [batch.spread(graph, x, flag) for x, flag in zip(inputs[: self.arguments], mapped)]
        results = build.call(graph, op, *arguments, *captured, *present([batch.live]))
        return results, [True] * len(results)
