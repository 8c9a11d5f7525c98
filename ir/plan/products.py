"""Decides how each matrix product runs.

A tiny one, or one with a vector, becomes a plain sum of products. Of the rest, a kernel takes those that gain from
fusion or from tensor cores (`ops.Dot`), and the library keeps the others (`ops.Matmul`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from fusee.ir import build, ops, sizes
from fusee.ir.dtypes import F32
from fusee.ir.graph import Graph, Node, users_of
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.demand import Demand, outside_is
from fusee.ir.plan.nested_products import NestedProducts
from fusee.ir.plan.operands import Operands, narrow_source
from fusee.ir.plan.options import Options
from fusee.ir.plan.widening import Widener
from fusee.ir.plan.windows import overlaps_itself, under_views
from fusee.ir.targets.target import Target


def _has_products(graph: Graph) -> bool:
    return any(isinstance(node.op, ops.Matmul) for node in graph.nodes)


def expand_thin_products(graph: Graph, options: Options) -> Graph:
    if not _has_products(graph):
        return graph
    new, uses = Graph(), graph.count_uses()

    def visit(node: Node, inputs: list[Node]) -> Node:
        target = options.target(node.device)
        if isinstance(node.op, ops.Matmul):
            a, b = inputs
            is_small = options.in_loop and node.size * a.shape[-1] <= target.largest_inline_product
            if is_small or _is_many_tiny_products(node, target) or a.shape[-1] > target.longest_library_sum:
                return _by_elements(new, a, _along_rows(new, b, target))
            if _streams_a_matrix(node, uses, target):
                return _by_elements(new, a, b)
        if _is_transpose(node) and isinstance(inputs[0].op, ops.Matmul) and uses[node.inputs[0]] == 1:
            left, right = (build.Term(new, x) for x in inputs[0].inputs)
            return (right.mT @ left.mT).node
        return new.reuse(node, inputs)

    return graph.rebuild(new, visit).remove_dead_nodes()


def _is_transpose(node: Node) -> bool:
    if not isinstance(node.op, ops.View) or len(shape := node.inputs[0].shape) < 2 or 1 in shape[-2:]:
        return False
    rank = len(shape)
    return node.op.layout == contiguous(shape).transpose([*range(rank - 2), rank - 1, rank - 2]).canonical()


def _is_many_tiny_products(product: Node, target: Target) -> bool:
    """A library spends longer on starting such a product, or on each of its rows, than on the arithmetic."""
    (rows, columns), inner = product.shape[-2:], product.inputs[0].shape[-1]
    if not inner or product.size < target.many_results:
        return False
    if max(min(rows, columns), inner) <= target.tiny_axis:
        return True
    longest = max(rows, columns, inner)
    return longest <= target.small_matrix or (1 in (rows, columns) and longest <= target.short_vector)


def _streams_a_matrix(product: Node, uses: Mapping[Node, int], target: Target) -> bool:
    """Beside a vector each element is used once, so storing it for the library would be most of the work."""
    (a, b), (rows, columns) = product.inputs, product.shape[-2:]
    if 1 not in (rows, columns) or len(a.shape) - 1 in outside_is(a, 0):  # the library stops at a run-time length
        return False
    matrix = source = a if columns == 1 else b
    if math.prod(product.shape[:-2]) > target.few_calls and matrix.size >= target.least_streamed_stack:
        return True
    while isinstance(source.op, ops.View) and uses[source] == 1:
        source = source.inputs[0]
    is_computed = isinstance(source.op, (ops.Elementwise, ops.Cast, ops.Gather))
    return is_computed and uses[source] == 1 and sizes.always_equal(source.size, matrix.size)


def _along_rows(graph: Graph, b: Node, target: Target) -> Node:
    """Packed so that vectors lie along its rows, if its columns don't hold whole vectors."""
    inner, columns = b.shape[-2:]
    is_ragged = inner > target.short_vector and inner % target.product_lanes and columns > 1
    is_across = is_ragged and isinstance(b.op, ops.View) and b.op.layout.strides[-1] != 1
    return graph.add(ops.Pack(), b) if is_across else b


def _by_elements(graph: Graph, a: Node, b: Node) -> Node:
    inner, columns = a.shape[-1], b.shape[-1]
    shape, last = (*a.shape[:-1], columns, inner), len(a.shape)
    batch = range(last - 2)
    left = build.spread(graph, a, shape, [*batch, last - 2, last])
    right = build.spread(graph, b, shape, [*batch, last, last - 1])
    return graph.add(ops.Reduce("add", (last,)), build.apply(graph, "multiply", left, right))


def choose_kernels(graph: Graph, options: Options) -> Graph:
    if not _has_products(graph):
        return graph
    demand, users, new = Demand(graph), users_of(graph.nodes), Graph()
    possible = [node for node in graph.nodes if _fits_tiles(node, demand, options.target(node.device))]
    nested = NestedProducts(graph, possible, options, demand)
    operands, widener = Operands(new), Widener(graph, new, nested)
    chosen = {node for node in possible if node in nested.consumers or _gains(node, users, options.target(node.device))}

    def visit(node: Node, inputs: list[Node]) -> Node:
        target = options.target(node.device)
        if node in nested.products:
            rows = nested.products[node]
            return new.add(ops.NestedDot(node.dtype), *operands.of(inputs, target, left_whole=rows))
        if node in chosen:
            whole = {position for position, x in enumerate(node.inputs) if x in nested.values}
            a, b = operands.of(inputs, target, left_whole=whole)
            return _in_parts(new, node, a, b, 1 if whole else _parts_of_sum(node, target), target)
        if isinstance(node.op, ops.Reduce) and node in nested.consumers:
            total = _total_first(new, node.op, widener.wide(inputs[0]), nested.consumers[node])
            return widener.rounded(total, node)
        return widener.add(node, inputs)

    return graph.rebuild(new, visit).remove_dead_nodes()


def _fits_tiles(node: Node, demand: Demand, target: Target) -> bool:
    if not isinstance(node.op, ops.Matmul) or node.dtype.kind != "f" or 1 in node.shape[-2:]:
        return False
    if demand.of_operand(node, 0) or demand.of_value(node):  # the library stops at a run-time length
        return False
    return node.size * node.inputs[0].shape[-1] >= target.least_tiled_work


def _gains(product: Node, users: Mapping[Node, Sequence[Node]], target: Target) -> bool:
    """Whether a kernel beats the library by enough to repay compiling it."""
    (a, b), (rows, columns) = product.inputs, product.shape[-2:]
    terms, work = a.shape[-1], product.size * a.shape[-1]
    if any(narrow_source(x) or overlaps_itself(x) for x in (a, b)):
        return True
    is_thin = sizes.smallest(rows, columns) <= target.few_rows
    if is_thin and isinstance(under_views(a if columns < rows else b).op, (ops.Elementwise, ops.Gather)):
        return True
    if target.needs_even_stacks and _is_scattered_stack(product, target):
        return True
    if _is_starved(product, target) and _parts_of_sum(product, target) == 1:
        return False
    if is_thin:
        return work >= target.least_streamed_work * sizes.smallest(rows, columns)
    shorter = sizes.smallest(rows, columns)
    if 2 * shorter > target.product_tile and shorter * terms * product.dtype.itemsize > target.most_fused_bytes:
        return False
    if work < target.least_fused_work:
        return False
    if target.splits_float32:
        return product.dtype == F32
    return target.matches_library and (_has_epilogue(product, users) or _is_starved(product, target))


def _has_epilogue(node: Node, users: Mapping[Node, Sequence[Node]]) -> bool:
    return any(x.op.is_pointwise or (x.op.only_renames and _has_epilogue(x, users)) for x in users[node])


def _is_scattered_stack(product: Node, target: Target) -> bool:
    """Whether it would take many calls, each too small to fill the machine, as for the heads of attention."""
    calls = max(map(_calls, product.inputs))
    return calls > target.few_calls and product.size < calls * target.full_call


def _calls(x: Node) -> int:
    """How many evenly spaced stacks of matrices `x` is made of."""
    if not isinstance(x.op, ops.View):
        return 1
    stack = Layout(x.shape[:-2], x.op.layout.strides[:-2])
    cuts = range(len(stack.shape) + 1)
    even = next(n for n in cuts if Layout(stack.shape[n:], stack.strides[n:]).reshape((math.prod(stack.shape[n:]),)))
    return math.prod(stack.shape[:even])


def _tiles(product: Node, target: Target) -> int:
    *batch, rows, columns = product.shape
    return math.prod(batch) * -(-rows // target.smallest_tile) * -(-columns // target.smallest_tile)


def _is_starved(product: Node, target: Target) -> bool:
    is_long = product.inputs[0].shape[-1] > target.starved_by * target.shortest_product_part
    return is_long and _tiles(product, target) * target.fewest_parts < target.enough_tiles


def _parts_of_sum(product: Node, target: Target) -> int:
    """Into how many to cut its sums, if it has too few tiles to keep the machine busy."""
    terms, tiles, parts = product.inputs[0].shape[-1], _tiles(product, target), 1
    while tiles * parts * 2 <= target.enough_tiles and terms >= 2 * parts * target.shortest_product_part:
        if terms % (2 * parts):
            break
        parts *= 2
    return parts


def _in_parts(graph: Graph, product: Node, a: Node, b: Node, parts: int, target: Target) -> Node:
    if parts == 1:
        return graph.add(ops.Dot(product.dtype), a, b)
    *batch, rows, columns = product.shape
    length, rank = a.shape[-1] // parts, len(batch)
    a = build.reshape(graph, a, (*batch, rows, parts, length))
    b = build.reshape(graph, b, (*batch, parts, length, columns))
    a = build.transpose(graph, a, [rank + 1, *range(rank), rank, rank + 2])
    b = build.transpose(graph, b, [rank, *range(rank), rank + 1, rank + 2])
    sums = graph.add(ops.Dot(product.dtype), a, b)
    if parts > target.short_sum:
        return graph.add(ops.Reduce("add", (0,)), sums)
    terms = [build.reshape(graph, build.narrow(graph, sums, 0, part, 1), product.shape) for part in range(parts)]
    return functools.reduce(functools.partial(build.apply, graph, "add"), terms)  # which fuses with whatever follows


def _total_first(graph: Graph, op: ops.Reduce, x: Node, axis: int) -> Node:
    rows = graph.add(ops.Total(op.combine, (axis,)), x)
    others = tuple(each - (each > axis) for each in op.axes if each != axis)
    return graph.add(ops.Reduce(op.combine, others), rows) if others else rows
