"""Products that use one matrix twice."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import build, ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.demand import Demand
from fusee.ir.plan.options import Options
from fusee.ir.plan.windows import under_views
from fusee.ir.targets.target import Target


class _Pass(NamedTuple):
    """A product of a vector and a matrix whose rows are contiguous."""

    matrix: tuple[Node, Layout]
    vector: Node
    is_along_rows: bool  # it sums each row, rather than the rows


def share_matrices(graph: Graph, options: Options) -> Graph:
    products = [node for node in graph.nodes if isinstance(node.op, ops.Matmul)]
    if not products:
        return graph
    demand = Demand(graph)
    products = [x for x in products if len(x.shape) == 2 and not demand.of_operand(x, 0) and x.dtype.kind == "f"]
    symmetric = {x for x in products if _is_large_gram(x, options.target(x.device))}
    passes = {x: found for x in products if (found := _as_pass(x, options.target(x.device)))}
    if not symmetric and len(passes) < 2:
        return graph
    new, made = Graph(), {node: node for node in graph.inputs}
    walker = _TwoPasses(graph, new, passes, made, options.target().rows_read_together)

    def visit(node: Node, inputs: list[Node]) -> Node:
        if node in symmetric:
            made[node] = _from_upper_strips(new, inputs[0], inputs[1], options.target().gram_strips)
        else:
            made[node] = walker.replacement(node) or new.reuse(node, inputs)
        return made[node]

    return graph.rebuild(new, visit).remove_dead_nodes()


def _window(x: Node) -> tuple[Node, Layout]:
    return (x.inputs[0], x.op.layout) if isinstance(x.op, ops.View) else (x, contiguous(x.shape))


def _is_large_gram(product: Node, target: Target) -> bool:
    (a, left), (b, right) = map(_window, product.inputs)
    if a is not b or not sizes.always_same(left.transpose((1, 0)), right):
        return False
    side, terms = left.shape
    return side >= target.smallest_gram and side * side * terms >= target.least_gram_work


def _from_upper_strips(graph: Graph, a: Node, b: Node, count: int) -> Node:
    """Each strip of rows is multiplied only from the diagonal on."""
    side, strips = a.shape[0], []
    edges = [side * number // count // 16 * 16 for number in range(count)]
    for start, stop in itertools.pairwise([*edges, side]):
        rows, columns = build.narrow(graph, a, 0, start, stop - start), build.narrow(graph, b, 1, start, side - start)
        strip = graph.add(ops.Matmul(), rows, columns)
        strips.append(
            build.concatenate(graph, [build.full(graph, (stop - start, start), 0, a.dtype), strip], 1)
            if start
            else strip
        )
    upper = build.concatenate(graph, strips, 0)
    is_upper = build.apply(graph, "less_equal", *(build.positions(graph, upper.shape, axis) for axis in (0, 1)))
    return build.apply(graph, "where", is_upper, upper, build.transpose(graph, upper, (1, 0)))


def _as_pass(product: Node, target: Target) -> _Pass | None:
    if 1 not in product.shape or product.size == 1:
        return None
    vector = int(product.shape[1] == 1)
    source, layout = _window(product.inputs[1 - vector])
    is_turned = layout.strides[1] != 1
    layout = layout.transpose((1, 0)) if is_turned else layout
    rows, length = layout.shape
    if layout.strides[1] != 1 or layout.size * product.dtype.itemsize < target.least_read_once:
        return None
    if (
        not target.shortest_row_read_once <= length <= target.longest_row_read_once
        or rows < target.fewest_rows_read_once
    ):
        return None
    return _Pass((source, layout), product.inputs[vector], bool(vector) != is_turned)


class _TwoPasses:
    """Reads a matrix once for a sum along its rows and a sum of them, as in `(a @ x) @ a`.

    The rows are taken in small groups. Fusion makes one kernel of a group's sums and its share of the other product.
    """

    def __init__(self, old: Graph, new: Graph, passes: dict[Node, _Pass], made: dict[Node, Node], group: int) -> None:
        self.graph, self.passes, self.made, self.group = new, passes, made, group
        self._positions = {node: number for number, node in enumerate(old.nodes)}
        self._partners: dict[Node, Node] = {}  # for each product of a pair, the one along the rows
        self._sums: dict[Node, list[Node]] = {}
        for first, second in itertools.pairwise(passes):
            if first not in self._partners and self._can_pair(first, second):
                self._partners |= dict.fromkeys((first, second), first if passes[first].is_along_rows else second)

    def _can_pair(self, first: Node, second: Node) -> bool:
        one, other = self.passes[first], self.passes[second]
        if one.is_along_rows == other.is_along_rows or not sizes.always_same(one.matrix, other.matrix):
            return False
        if one.is_along_rows:
            return not self._needs_all_of(other.vector, first)
        return self._positions[under_views(other.vector)] < self._positions[first]

    def _needs_all_of(self, vector: Node, first: Node) -> bool:
        """Whether it depends on that product other than element by element."""
        pending, seen = [(vector, True)], set()
        while pending:
            node, is_in_step = state = pending.pop()
            if node is first and not is_in_step:
                return True
            if state not in seen and self._positions[node] > self._positions[first]:
                seen.add(state)
                pending += [(x, is_in_step and _is_in_step(node)) for x in node.inputs]
        return False

    def replacement(self, product: Node) -> Node | None:
        if not (along := self._partners.get(product)):
            return None
        if along not in self._sums:
            x = build.reshape(self.graph, self._early(self.passes[along].vector), (self.passes[along].vector.size,))
            self._sums[along] = [self._summed(self._scaled(rows, x, 1), 1) for rows in self._rows_of(along)]
        whole = self._interleaved(self._sums[along]) if product is along else self._sum_of_rows(product, along)
        return build.reshape(self.graph, whole, product.shape)

    def _early(self, x: Node) -> Node:
        return self.made.get(x) or self.graph.add(x.op, self._early(x.inputs[0]))

    def _scaled(self, rows: Node, vector: Node, axis: int) -> Node:
        return build.apply(self.graph, "multiply", rows, build.spread(self.graph, vector, rows.shape, [axis]))

    def _summed(self, terms: Node, axis: int) -> Node:
        return self.graph.add(ops.Reduce("add", (axis,)), terms)

    def _interleaved(self, parts: Sequence[Node]) -> Node:
        graph = self.graph
        groups = build.concatenate(graph, [build.reshape(graph, x, (x.size, 1)) for x in parts[: self.group]], 1)
        return build.concatenate(graph, [build.reshape(graph, groups, (groups.size,)), *parts[self.group :]], 0)

    def _sum_of_rows(self, product: Node, along: Node) -> Node:
        add, vector = functools.partial(build.apply, self.graph, "add"), self.passes[product].vector
        parts = enumerate(self._rows_of(product))
        terms = [self._scaled(rows, self._part(vector, along, number, {}), 0) for number, rows in parts]
        shares = [self.graph.add(ops.Pack(), functools.reduce(add, terms[: self.group])), *terms[self.group :]]
        return functools.reduce(add, [self._summed(share, 0) for share in shares])

    def _parts(self, layout: Layout) -> list[Layout]:
        """Along the first axis: each place in the groups, and then any rows that are left over."""
        groups, left = divmod(layout.shape[0], self.group)
        parts = [layout.narrow(0, place, groups, self.group) for place in range(self.group)]
        return [*parts, layout.narrow(0, groups * self.group, left)] if left else parts

    def _rows_of(self, product: Node) -> list[Node]:
        source, layout = self.passes[product].matrix
        return [build.view(self.graph, self.made[source], part) for part in self._parts(layout)]

    def _part(self, vector: Node, along: Node, number: int, known: dict[Node, Node]) -> Node:
        """One of its `_parts`, computed from that of the sums along the rows."""
        if vector is along:
            return self._sums[along][number]
        if not vector.shape:
            return self.made[vector]
        if vector not in known and _is_in_step(vector) and self._positions[vector] > self._positions[along]:
            inputs = [self._part(x, along, number, known) for x in vector.inputs]
            known[vector] = inputs[0] if vector.op.only_renames else self.graph.add(vector.op, *inputs)
        window = self._parts(contiguous((vector.size,)))[number]
        return known.get(vector) or build.view(self.graph, self.made[vector], window)


def _is_in_step(node: Node) -> bool:
    """Whether each element comes from those in the same place."""
    if isinstance(node.op, ops.View):
        return node.op.layout.is_whole(node.inputs[0].shape)
    return isinstance(node.op, (ops.Elementwise, ops.Cast)) or type(node.op) is ops.Copy
