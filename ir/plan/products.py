"""Chooses how each matrix product runs: in the library as it stands, turned round, packed first, or in a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fusee.ir import build, ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.demand import outside_is
from fusee.ir.targets.target import Target


class Products:
    def __init__(self, graph: Graph, in_loop: bool, uses: Mapping[Node, int]) -> None:
        """`uses` counts those of each node in the graph that is being rewritten."""
        self.graph, self.in_loop, self.uses = graph, in_loop, uses
        self._stacks: dict[tuple[Node, Layout], Node] = {}

    def expand(self, product: Node, a: Node, b: Node, target: Target) -> Node:
        """The stand-in for `product`, whose operands have become `a` and `b`."""
        is_small = self.in_loop and product.size * a.shape[-1] <= target.largest_inline_product
        if is_small or _is_many_tiny_products(product, target) or a.shape[-1] > target.longest_library_sum:
            return self._by_elements(a, self._along_rows(b, target))
        if self._reads_a_computed_matrix_once(product):
            return self._by_elements(a, b)
        if target.needs_even_stacks and _is_scattered_stack(product, target):
            return self.graph.add(product.op, self._stacked(a), self._stacked(b))
        return self.graph.reuse(product, [a, b])

    def turned_round(self, product: Node) -> Node:
        a, b = (build.Term(self.graph, x) for x in product.inputs)
        return (b.mT @ a.mT).node

    def _reads_a_computed_matrix_once(self, product: Node) -> bool:
        """Beside a vector each element is used once, so storing it for the library would be most of the work."""
        (a, b), (rows, columns) = product.inputs, product.shape[-2:]
        if 1 not in (rows, columns) or len(a.shape) - 1 in outside_is(a, 0):  # the library stops at a run-time length
            return False
        matrix = source = a if columns == 1 else b
        while isinstance(source.op, ops.View) and self.uses[source] == 1:
            source = source.inputs[0]
        is_computed = isinstance(source.op, (ops.Elementwise, ops.Cast, ops.Gather))
        return is_computed and self.uses[source] == 1 and sizes.always_equal(source.size, matrix.size)

    def _along_rows(self, b: Node, target: Target) -> Node:
        """Packed so that vectors lie along its rows, if its columns don't hold whole vectors."""
        inner, columns = b.shape[-2:]
        is_ragged = inner > target.short_vector and inner % target.product_lanes and columns > 1
        is_across = is_ragged and isinstance(b.op, ops.View) and b.op.layout.strides[-1] != 1
        return self.graph.add(ops.Pack(), b) if is_across else b

    def _by_elements(self, a: Node, b: Node) -> Node:
        graph, inner, columns = self.graph, a.shape[-1], b.shape[-1]
        shape, last = (*a.shape[:-1], columns, inner), len(a.shape)
        batch = range(last - 2)
        left = build.spread(graph, a, shape, [*batch, last - 2, last])
        right = build.spread(graph, b, shape, [*batch, last, last - 1])
        return graph.add(ops.Reduce("add", (last,)), build.apply(graph, "multiply", left, right))

    def _stacked(self, x: Node) -> Node:
        """`x` as one stack in memory. Each matrix keeps its own order, so that its transpose shares the copy."""
        if not isinstance(x.op, ops.View) or _calls(x) == 1:
            return x
        layout, rank = x.op.layout, len(x.shape)
        axes = [*range(rank - 2), *sorted((rank - 2, rank - 1), key=lambda axis: -abs(layout.strides[axis]))]
        key = x.inputs[0], layout.transpose(axes)
        if key not in self._stacks:
            self._stacks[key] = self.graph.add(ops.Pack(), build.view(self.graph, *key))
        return build.transpose(self.graph, self._stacks[key], axes)


def is_transposed_product(x: Node, layout: Layout, target: Target) -> bool:
    """Whether `layout` shows the transpose of a product that the library could give that way round."""
    rank = len(x.shape)
    if not isinstance(x.op, ops.Matmul) or 1 in x.shape[-2:] or _is_many_tiny_products(x, target):
        return False
    return layout == contiguous(x.shape).transpose([*range(rank - 2), rank - 1, rank - 2]).canonical()


def _is_many_tiny_products(product: Node, target: Target) -> bool:
    """A library spends longer on starting such a product, or on each of its rows, than on the arithmetic."""
    (rows, columns), inner = product.shape[-2:], product.inputs[0].shape[-1]
    if not inner or product.size < target.many_results:
        return False
    if max(min(rows, columns), inner) <= target.tiny_axis:
        return True
    longest = max(rows, columns, inner)
    return longest <= target.small_matrix or (1 in (rows, columns) and longest <= target.short_vector)


def _is_scattered_stack(product: Node, target: Target) -> bool:
    """Whether it would take many calls, each too small to fill the machine, as for the heads of attention."""
    calls = max(map(_calls, product.inputs))
    return calls > target.few_calls and target.many_results <= product.size < calls * target.full_call


def _calls(x: Node) -> int:
    """How many evenly spaced stacks of matrices `x` is made of."""
    if not isinstance(x.op, ops.View):
        return 1
    stack = Layout(x.shape[:-2], x.op.layout.strides[:-2])
    cuts = range(len(stack.shape) + 1)
    even = next(n for n in cuts if Layout(stack.shape[n:], stack.strides[n:]).reshape((math.prod(stack.shape[n:]),)))
    return math.prod(stack.shape[:even])
