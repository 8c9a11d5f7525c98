"""A loop's body with all the regions inside it, such that their integers can be compared with each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.control.regions import region_of
from fusee.ir.graph import Graph, Node
from fusee.ir.index import ZERO, Index
from fusee.ir.integers import MOST, Bounds, Integers, Symbol
from fusee.ir.plan.windows import under_views


class Inner(NamedTuple):
    region: Graph
    inputs: dict[int, Node]  # for each operand's position
    counter: Symbol | None
    trips: Index | None  # where their number is known before the first


def anywhere(extent: int, length: Index | None = None) -> Index:
    """Some position in range(extent), and before `length`."""
    if extent <= 1:
        return ZERO
    position = Symbol(0, extent - 1)
    position.upper = Bounds([] if length is None else [length - 1])
    return position.index


def _fresh(region: Graph) -> Graph:
    """Regions may share nodes, which here must each have one meaning."""
    return region_of(region.inputs, region.inline)


class Unfolded:
    def __init__(self, loop: Loop) -> None:
        self.body = _fresh(loop.body)
        self._origins: dict[Node, Node] = {}
        self._inner: dict[Node, list[Inner]] = {}
        self.integers = Integers(self._origins)
        self.counter = self.integers.declare_counter(self.body.inputs[0], loop.most_trips)
        self.varying: set[Node] = set()  # what may differ between two of its trips
        self._mark_varying(self.body, self.body.inputs[: 1 + loop.carried + loop.scanned])

    def _mark_varying(self, region: Graph, inputs: Sequence[Node]) -> None:
        self.varying.update(inputs)
        for node in region.nodes:
            is_garbage = isinstance(node.op, ops.Empty)
            if is_garbage or not self.varying.isdisjoint(node.inputs):
                self.varying.add(node)

    def inside(self, node: Node, op: Loop | Cond) -> list[Inner]:
        if node not in self._inner:
            self._inner[node] = [self._bind(node, op, _fresh(region)) for region in op.regions]
        return self._inner[node]

    def _bind(self, node: Node, op: Loop | Cond, region: Graph) -> Inner:
        """The inputs that don't change in the region are taken for the operands themselves."""
        changing = op.carried + op.scanned if isinstance(op, Loop) else 0
        inputs = dict(enumerate(region.inputs[1:])) if isinstance(op, Loop) else dict(enumerate(region.inputs, 1))
        same = {inner: node.inputs[position] for position, inner in inputs.items() if position >= changing}
        self._origins |= same
        self._mark_varying(region, [x for x in region.inputs if x not in same or same[x] in self.varying])
        if isinstance(op, Cond):
            return Inner(region, inputs, None, None)
        count = None if op.trips is None else ZERO + op.trips
        if op.count is not None:
            count = self.integers.comparable(node.inputs[op.count_position])
        return Inner(region, inputs, self.integers.declare_counter(region.inputs[0], op.most_trips, count), count)

    def index(self, index: Node) -> Index | None:
        """Where an index leads, if it is in bounds. A negative one would count from the end."""
        source = under_views(index)
        if isinstance(source.op, ops.Span):
            start, step = (self.integers.form(x) for x in source.inputs[:2])
            position = anywhere(source.op.capacity, self.integers.comparable(source.inputs[2]))
            return None if step.terms else start + position * step.offset
        if source.size != 1:
            return None
        form = self.integers.form(source)
        return form if isinstance(source.op, ops.InRange) or 0 <= form.lo <= form.hi <= MOST else None
