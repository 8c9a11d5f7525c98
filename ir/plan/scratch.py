"""Gives each trip of a loop its own copy of an outer array, if no trip reads what an earlier one left in it.

The proof follows how long a prefix of the array the trip has written, which each read must lie within. That covers
an array that is filled in order, by any loops, and recurrences that look back along it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from fusee.ir import build, integers, ops
from fusee.ir.control import Cond, Loop
from fusee.ir.control.regions import region_of
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, users_of
from fusee.ir.index import ZERO, Index
from fusee.ir.inheritance import first_change, origin
from fusee.ir.layout import Layout
from fusee.ir.plan.demand import Demand
from fusee.ir.plan.dependence import dependence_of
from fusee.ir.plan.options import Options
from fusee.ir.plan.unfolding import Inner, Unfolded, anywhere
from fusee.ir.prune import prune


def privatise_scratch(graph: Graph, options: Options) -> Graph:
    loops = {node: node.op for node in graph.nodes if isinstance(node.op, Loop)}
    users = users_of(graph.nodes) if loops else {}
    private = {node: found for node, op in loops.items() if (found := _private_carries(node, op, users[node]))}
    if not private:
        return graph
    new, results = Graph(), {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in private:
            run = _apart_from_last if any(private[node].values()) else _call_with_own
            results[node] = run(new, loops[node], inputs, private[node])
            return node
        if isinstance(node.op, ops.Result) and node.inputs[0] in results:
            return results[node.inputs[0]][node.op.number]
        return new.reuse(node, inputs)

    return prune(graph.rebuild(new, visit))


def _private_carries(node: Node, loop: Loop, results: Sequence[Node]) -> dict[int, bool]:
    """For each, whether what the last trip leaves in it is wanted."""
    wanted = {result.op.number for result in results if isinstance(result.op, ops.Result)}
    unfolded, dead, last = Unfolded(loop), {}, {}
    for number in range(loop.is_while, loop.carried):
        filling = _Filling(unfolded, node.inputs[number].size)
        try:
            filled = filling.follow(unfolded.body, unfolded.body.inputs[1 + number], ZERO, [number])[number]
        except _Exposed:
            continue
        if number not in wanted:
            dead[number] = False
        elif filling.is_whole(filled):
            last[number] = True
    can_peel = last and (loop.trips or 0) > 2 and not loop.scanned and len(loop.body.outputs) == loop.carried
    return dead | last if can_peel and _is_freed(node, loop, dead | last) else dead


def _is_freed(node: Node, loop: Loop, private: Collection[int]) -> bool:
    def others(graph: Graph, inputs: list[Node]) -> list[Node]:
        return [x for number, x in enumerate(_call_with_own(graph, loop, inputs, private)) if number not in private]

    left = [x.op for x in prune(region_of(node.inputs, others)).nodes if isinstance(x.op, Loop)]
    return bool(left) and not dependence_of(left[0])


def _call_with_own(graph: Graph, loop: Loop, operands: Sequence[Node], private: Collection[int]) -> list[Node]:
    def body(graph: Graph, inputs: list[Node]) -> list[Node]:
        for number in private:
            inputs[1 + number] = graph.add(
                ops.Empty(operands[number].type, pinned=origin(operands[number]).op.is_pinned)
            )
        return loop.body.inline(graph, inputs)

    return build.call(graph, replace(loop, body=region_of(loop.body.inputs, body)), *operands)


def _apart_from_last(graph: Graph, loop: Loop, operands: Sequence[Node], private: Collection[int]) -> list[Node]:
    """The last trip runs afterwards, on the arrays themselves."""
    assert loop.trips
    carries = _call_with_own(graph, replace(loop, trips=loop.trips - 1), operands, private)
    carries = [operands[number] if number in private else carry for number, carry in enumerate(carries)]
    outputs = loop.body.inline(graph, [build.scalar(graph, loop.trips - 1, I64), *carries, *operands[loop.carried :]])
    return [graph.add(ops.Copy(), output) for output in outputs]


class _Exposed(Exception):
    """The trip may read an element that it hasn't written."""


def _at_most(a: Index, b: Index) -> bool:
    return integers.greatest(a - b) <= 0


class _Filling:
    def __init__(self, unfolded: Unfolded, size: int) -> None:
        self.unfolded, self.whole = unfolded, ZERO + size

    def is_whole(self, filled: Index) -> bool:
        return _at_most(self.whole, filled)

    def follow(self, region: Graph, array: Node, filled: Index, heirs: Collection[int]) -> dict[int, Index]:
        """Gives the prefix of each of the outputs that may take over the array."""
        partial, demand = {array: filled}, Demand(region)
        results: dict[tuple[Node, int], Index] = {}
        for node in region.nodes:
            positions = [position for position, operand in enumerate(node.inputs) if operand in partial]
            if isinstance(node.op, ops.Result) and (node.inputs[0], node.op.number) in results:
                partial[node] = results[node.inputs[0], node.op.number]
            elif len(positions) == 1 and isinstance(node.op, (Loop, Cond)):
                found = self._enter(node, node.op, positions[0], partial[node.inputs[positions[0]]])
                results |= {(node, number): prefix for number, prefix in found.items()}
            elif positions == [0]:
                partial |= self._access(node, partial[node.inputs[0]], demand)
            elif positions:
                raise _Exposed
            if node in partial and self.is_whole(partial[node]):
                del partial[node]
        if any(output in partial for number, output in enumerate(region.outputs) if number not in heirs):
            raise _Exposed
        return {number: partial.get(region.outputs[number], self.whole) for number in heirs}

    def _access(self, node: Node, filled: Index, demand: Demand) -> dict[Node, Index]:
        match node.op:
            case ops.Copy():
                return {node: filled}
            case ops.Update(combine=None) as op:
                start, size = self._run_written(node, op) or (filled, ZERO)
                return {node: start + size if _at_most(start, filled) and _at_most(filled, start + size) else filled}
            case ops.View(layout) | ops.Gather(layout) if _at_most(self._read(node, layout, demand) + 1, filled):
                return {}
        raise _Exposed

    def _read(self, node: Node, layout: Layout, demand: Demand) -> Index:
        """Where it reads, apart from padding."""
        along, lengths = [*map(self.unfolded.index, node.inputs[1:])], demand.of_value(node, at_once=False)
        for axis in range(len(along), len(layout.shape)):
            length = lengths.get(axis) if isinstance(node.op, ops.View) else None
            along.append(anywhere(layout.shape[axis], self.unfolded.integers.comparable(length) if length else None))
        return layout.position([anywhere(n) if x is None else x for x, n in zip(along, layout.shape)])

    def _run_written(self, node: Node, op: ops.Update) -> tuple[Index, Index] | None:
        """Its start and its length, if the update writes one run of elements."""
        indices = node.inputs[2:]
        if len(indices) == 1 and isinstance(indices[0].op, ops.Span) and op.layout.strides == (1,):
            start, step, length = map(self.unfolded.integers.comparable, indices[0].inputs)
            return (start + op.layout.offset, length) if step == ZERO + 1 else None
        along = [x for index in indices if not index.shape and (x := self.unfolded.index(index)) is not None]
        rest = Layout(op.layout.shape[len(indices) :], op.layout.strides[len(indices) :])
        if len(along) < len(indices) or not rest.is_contiguous:
            return None
        return op.layout.position([*along, *[ZERO] * len(rest.shape)]), ZERO + rest.size

    def _enter(self, node: Node, op: Loop | Cond, position: int, filled: Index) -> dict[int, Index]:
        heirs = [number for number, inherited in op.inherits.items() if inherited == position]
        inners = self.unfolded.inside(node, op)
        if position not in inners[0].inputs:  # it is the predicate
            raise _Exposed
        if isinstance(op, Cond):
            first, second = (self.follow(arm.region, arm.inputs[position], filled, heirs) for arm in inners)
            return {number: _shorter(first[number], second[number]) for number in heirs}
        if op.carried <= position < op.carried + op.scanned:
            raise _Exposed
        (inner,) = inners
        assert inner.counter
        step = self._growth(inner, position, filled) if heirs and inner.trips is not None else 0
        before = filled + inner.counter.index * step
        found = self.follow(inner.region, inner.inputs[position], before, heirs)
        if not all(self.is_whole(after) or _at_most(before + step, after) for after in found.values()):
            raise _Exposed
        return dict.fromkeys(heirs, filled if inner.trips is None else filled + inner.trips * step)

    def _growth(self, inner: Inner, position: int, filled: Index) -> int:
        """A guess at how much each trip adds to the prefix, from the first write that it makes."""
        assert inner.counter
        counters, value, start = [inner.counter], inner.region.outputs[position], None
        while first := first_change(value):
            if isinstance(first.op, ops.Update):
                start = (self._run_written(first, first.op) or (None,))[0]
            if not isinstance(first.op, ops.Result) or not isinstance(loop := first.inputs[0].op, Loop):
                break
            (nested,) = self.unfolded.inside(first.inputs[0], loop)
            assert nested.counter
            counters.append(nested.counter)
            value = nested.region.outputs[first.op.number]
        if (
            start is None
            or Index(tuple(term for term in start.terms if term[0] not in counters), start.offset) != filled
        ):
            return 0
        return max(start.stride(inner.counter), 0)


def _shorter(a: Index, b: Index) -> Index:
    return a if _at_most(a, b) else b if _at_most(b, a) else ZERO
