"""The branch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusee.ir import build, derivatives, ops
from fusee.ir.batching import Batch, batched, choose
from fusee.ir.control.regions import (
    Batched,
    batched_region,
    or_zeros,
    present,
    recomputed,
    region_of,
    types_of,
    unflagged,
)
from fusee.ir.derivatives import deferred, reaches
from fusee.ir.dtypes import BOOL
from fusee.ir.graph import NOTHING, Differentiated, Graph, Node, Op, Tangents, Type
from fusee.ir.inheritance import origin_through_copies


@dataclass(frozen=True)
class Cond(Op):
    """cond(predicate, *operands) runs one of two regions on the operands."""

    if_true: Graph
    if_false: Graph
    runs_alone = True

    @cached_property
    def inherits(self) -> Mapping[int, int]:
        """A result takes over an array that an arm updates or passes on, unless the other arm gives another."""
        positions = {node: position for region in self.regions for position, node in enumerate(region.inputs, 1)}
        found: dict[int, int] = {}
        for number, outputs in enumerate(zip(self.if_true.outputs, self.if_false.outputs)):
            sources = {positions[first] for first in map(origin_through_copies, outputs) if first in positions}
            if outputs[0].size > 1 and len(sources) == 1 and sources.isdisjoint(found.values()):
                (found[number],) = sources
        return found

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.if_true, self.if_false

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return Cond(*regions)

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].type == ((), BOOL), "the predicate must be a boolean scalar")
        self.require(all(types_of(r.inputs) == types_of(inputs[1:]) for r in self.regions), "operands don't fit")
        self.require(types_of(self.if_true.outputs) == types_of(self.if_false.outputs), "the branches differ in type")
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return types_of(self.if_true.outputs)

    def interpret(self, run: Any, predicate: Any, *operands: Any) -> Any:
        return run(self.if_true if predicate else self.if_false, operands)

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        operands, changes, count = inputs[1:], tangents[1:], len(inputs) - 1

        def backward(graph: Graph, values: list[Any], cotangents: Tangents, totals: Tangents) -> Tangents:
            def arm(region: Graph, inner: Graph, given: list[Any]) -> list[Node]:
                return recomputed(inner, region, given[:count], changes, given[2 * count :], given[count : 2 * count])

            like = [*operands, *totals, *cotangents]
            op = Cond(*(region_of(like, functools.partial(arm, region)) for region in self.regions))
            return unflagged(changes, build.call(graph, op, *values, *present(like[count:])))

        if reverse:
            results = build.call(graph, self, *inputs)
            return results, deferred(graph, results, inputs, changes, backward)
        varying = [
            a or b for a, b in zip(*(reaches(region, list(map(bool, changes)), True) for region in self.regions))
        ]

        def forward(region: Graph, graph: Graph, given: list[Any]) -> list[Node]:
            outputs, found = derivatives.jvp(graph, region, given[:count], given[count:])
            return [*outputs, *or_zeros(graph, varying, found, outputs)]

        regions = [region_of([*operands, *changes], functools.partial(forward, region)) for region in self.regions]
        results = build.call(graph, Cond(*regions), *inputs, *present(changes))
        return results[: len(varying)], unflagged(varying, results[len(varying) :])

    def batch_regions(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool], batch: Batch) -> Batched:
        predicate, *operands = inputs
        if not mapped[0]:
            op = Cond(*(batched_region(region, operands, mapped[1:], batch) for region in self.regions))
            results = build.call(graph, op, *inputs, *present([batch.live]))
        else:  # both sides run, each with its assertions confined to its own elements
            sides = []
            for region, taken in zip(self.regions, (predicate, build.apply(graph, "invert", predicate))):
                given, flags = list(operands), list(mapped[1:])
                for n, x in enumerate(operands):  # nor may an untaken side's NaN reach a derivative
                    if batch.is_differentiated and derivatives.is_differentiable(x):
                        x, flags[n] = batch.spread(graph, x, flags[n]), True
                        given[n] = choose(graph, taken, x, graph.add(ops.StopGradient(), x))
                outputs, flags = batched(graph, region, given, flags, batch.narrowed(graph, taken))
                sides.append([batch.spread(graph, x, flag) for x, flag in zip(outputs, flags)])
            results = [choose(graph, predicate, a, b) for a, b in zip(*sides)]
        return results, [True] * len(results)
