"""Calls that only mark a region for differentiation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, body=regions[0])

    def infer(self, *inputs: Node) -> Type:
        self.require(types_of(self.body.inputs) == types_of(inputs), "operands don't fit")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return types_of(self.body.outputs)

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        def backward(graph: Graph, values: list[Any], cotangents: Tangents, totals: Tangents) -> Tangents:
            operands = [graph.add(ops.Barrier(), x) for x in values]
            return unflagged(tangents, recomputed(graph, self.body, operands, tangents, cotangents, totals))

        if not reverse:
            return derivatives.jvp(graph, self.body, inputs, tangents)
        results = build.call(graph, self, *inputs)
        return results, deferred(graph, results, inputs, tangents, backward)

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        results = build.call(
            graph, Checkpoint(batched_region(self.body, inputs, mapped, batch)), *inputs, *present([batch.live])
        )
        return results, [True] * len(results)


def _stacked(region: Graph, captured: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Graph:
    """With all its own inputs mapped. Its last are the `captured` values."""
    own = region.inputs[: len(region.inputs) - len(captured)]
    like = [Node(ops.Input(Type((batch.size, *x.shape), x.dtype), x.device), (), None) for x in own]
    return batched_region(region, [*like, *captured], [*[True] * len(own), *mapped], batch)


def _require_passed(what: str, captured: Tangents) -> None:
    if any(captured):
        raise UnsupportedError(f"a {what} function closes over a value that is being differentiated. Pass it in.")


@dataclass(frozen=True)
class CustomJvp(Checkpoint):
    """Runs a region that has its own forward rule. The operands are `arguments` and then captured values.

    `rule` takes the arguments, a tangent for each and the captured values, and gives the outputs and their tangents.
    """

    rule: Graph
    arguments: int

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        own, count = inputs[: self.arguments], len(self.body.outputs)
        _require_passed("custom_jvp", tangents[self.arguments :])
        found = self.rule.inline(graph, [*own, *or_zeros(graph, own, tangents, own), *inputs[self.arguments :]])
        return found[:count], [x if derivatives.is_differentiable(x) else None for x in found[count:]]

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        return _batched_with_rules(self, [self.body, self.rule], graph, inputs, mapped, batch)


def _batched_with_rules(
    op: Any, regions: Sequence[Graph], graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch
) -> Batched:
    count = op.arguments
    new = type(op)(*(_stacked(region, inputs[count:], mapped[count:], batch) for region in regions), count)
    arguments = [batch.spread(graph, x, flag) for x, flag in zip(inputs[:count], mapped)]
    results = build.call(graph, new, *arguments, *inputs[count:], *present([batch.live]))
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
        _require_passed("custom_vjp", tangents[self.arguments :])
        found, count = self.forward.inline(graph, inputs), len(self.body.outputs)
        results, captured = found[:count], len(inputs) - self.arguments

        def backward(graph: Graph, values: list[Any], cotangents: Tangents, totals: Tangents) -> Tangents:
            given, cut = or_zeros(graph, results, cotangents, results), len(values) - captured
            shares = self.backward.inline(graph, [*values[:cut], *given, *values[cut:]])
            return [build.apply(graph, "add", total, share) if total else share for total, share in zip(totals, shares)]

        return results, deferred(
            graph, results, [*found[count:], *inputs[self.arguments :]], tangents[: self.arguments], backward
        )

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        return _batched_with_rules(self, [self.body, self.forward, self.backward], graph, inputs, mapped, batch)
