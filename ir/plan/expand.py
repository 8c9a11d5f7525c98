"""Rewrites the ops that a target can't run as they stand in terms of ones that it can."""

from __future__ import annotations

import collections
import math

from fusee.ir import build, dtypes, ops
from fusee.ir.build import apply
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.kernel.loops import TINY
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.target import Options, Target

WIDEST_CONCATENATE = 8  # parts that are worth choosing between inside a kernel
SCAN_BLOCK = 4096
MANY, FULL_GPU = 1 << 14, 1 << 22  # elements of a result
FEW_CALLS = 8
MANY_RUNS, IN_CACHE = 32, 1 << 18


def expand(graph: Graph, options: Options) -> Graph:
    new, stacks = Graph(), dict[tuple[Node, Layout], Node]()
    uses = collections.Counter([*graph.roots, *(operand for node in graph.nodes for operand in node.inputs)])

    def visit(node: Node, inputs: list[Node]) -> Node:
        target = options.target(node.device)
        unordered = not target.ordered_stores
        match node.op:
            case ops.Transfer(device) if (inputs[0].device or options.device) == device:
                return new.add(ops.Copy(), *inputs)
            case ops.View(layout) if uses[node.inputs[0]] == 1 and _is_transposed_product(
                node.inputs[0], layout, target
            ):
                a, b = (build.Term(new, x) for x in inputs[0].inputs)  # the library can give it that way round
                return (b.mT @ a.mT).node
            case ops.Matmul() if _is_many_tiny_products(node, target):
                return _multiply_by_elements(new, *inputs)
            case ops.Matmul() if unordered and inputs[0].shape[-1] >= 2**31:  # cuBLAS would sum it in one block
                return _multiply_by_elements(new, *inputs)
            case ops.Matmul() if unordered and _is_scattered_stack(node):
                return new.add(node.op, *(_stacked(new, x, stacks) for x in inputs))
            case ops.Reduce(combine, axes) if outer := _axes_across_short_runs(inputs[0], axes, target):
                columns = new.add(ops.Reduce(combine, outer), *inputs)
                return new.add(ops.Reduce(combine, tuple(a - len(outer) for a in axes if a not in outer)), columns)
            case ops.Concatenate(axis) if len(inputs) > WIDEST_CONCATENATE:
                return _concatenate_by_parts(new, node, inputs, axis)
            case ops.Cumulative(combine, axis) if unordered and node.shape[axis] > max(
                8 * SCAN_BLOCK, node.size // 256
            ):
                return _scan_in_blocks(new, inputs[0], combine, axis)
            case ops.Update() if len(inputs) == 2 and _is_download(inputs[1]) and uses[node.inputs[1]] == 1:
                # Right before its update, a download can go straight into place.
                return new.reuse(node, [inputs[0], new.add(inputs[1].op, *inputs[1].inputs)])
            case ops.Update() as op if len(inputs) > 2 and inputs[2].size > 1 and not op.unique:
                if op.combine is None and unordered:
                    return _scatter_last_wins(new, op, *inputs)
                if op.combine and not _combines_in_memory(op.combine, node, unordered, options.deterministic):
                    return _scatter_sorted(new, op, *inputs)
        return new.reuse(node, inputs)

    graph.rebuild(new, visit)
    new.writes = {position: final for position, final in new.writes.items() if final.size}  # no kernel is empty
    return new.remove_dead_nodes()


def _is_download(x: Node) -> bool:
    return isinstance(x.op, ops.Transfer) and x.op.device == "cpu"


def _is_transposed_product(x: Node, layout: Layout, target: Target) -> bool:
    rank = len(x.shape)
    if not isinstance(x.op, ops.Matmul) or 1 in x.shape[-2:] or _is_many_tiny_products(x, target):
        return False
    return layout == contiguous(x.shape).transpose([*range(rank - 2), rank - 1, rank - 2]).canonical()


def _is_many_tiny_products(product: Node, target: Target) -> bool:
    """A library spends longer on starting such a product, or on each of its rows, than on the arithmetic."""
    (rows, columns), inner = product.shape[-2:], product.inputs[0].shape[-1]
    is_tiny = max(min(rows, columns), inner) <= TINY or (1 in (rows, columns) and max(rows, columns, inner) <= 2 * TINY)
    return (is_tiny or max(rows, columns, inner) <= target.small_matrix) and inner > 0 and product.size >= MANY


def _multiply_by_elements(graph: Graph, a: Node, b: Node) -> Node:
    shape, last = (*a.shape[:-1], b.shape[-1], a.shape[-1]), len(a.shape)
    batch = range(last - 2)
    is_ragged = a.shape[-1] > 2 * TINY and a.shape[-1] % 8 and b.shape[-1] > 1
    if is_ragged and isinstance(b.op, ops.View) and b.op.layout.strides[-1] != 1:  # so that vectors lie along its rows
        b = graph.add(ops.Pack(), b)
    terms = (
        build.spread(graph, a, shape, [*batch, last - 2, last]),
        build.spread(graph, b, shape, [*batch, last, last - 1]),
    )
    return graph.add(ops.Reduce("add", (last,)), apply(graph, "multiply", *terms))


def _axes_across_short_runs(x: Node, axes: tuple[int, ...], target: Target) -> tuple[int, ...]:
    """The axes to reduce first, as columns, if each result would gather many short runs from all over a large array."""
    last_kept = max((axis for axis, extent in enumerate(x.shape) if extent > 1 and axis not in axes), default=-1)
    outer, run = tuple(axis for axis in axes if axis < last_kept), math.prod(x.shape[last_kept + 1 :])
    is_scattered = 1 < run <= target.short_run // x.dtype.itemsize and math.prod(x.shape[a] for a in outer) >= MANY_RUNS
    rounds_twice = dtypes.is_half(x.dtype)
    return outer if is_scattered and x.size > IN_CACHE and not rounds_twice else ()


def _calls(x: Node) -> int:
    """How many evenly spaced stacks of matrices `x` is made of. A GPU's library takes one at a time."""
    if not isinstance(x.op, ops.View):
        return 1
    stack = Layout(x.shape[:-2], x.op.layout.strides[:-2])
    cuts = range(len(stack.shape) + 1)
    even = next(n for n in cuts if Layout(stack.shape[n:], stack.strides[n:]).reshape((math.prod(stack.shape[n:]),)))
    return math.prod(stack.shape[:even])


def _is_scattered_stack(product: Node) -> bool:
    """Whether it would take many calls, each too small to fill the GPU, as for the heads of attention."""
    calls = max(map(_calls, product.inputs))
    return calls > FEW_CALLS and MANY <= product.size < calls * FULL_GPU


def _stacked(graph: Graph, x: Node, stacks: dict[tuple[Node, Layout], Node]) -> Node:
    """`x` as one stack in memory. Each matrix keeps its own order, so that its transpose shares the copy."""
    if not isinstance(x.op, ops.View) or _calls(x) == 1:
        return x
    layout, rank = x.op.layout, len(x.shape)
    axes = [*range(rank - 2), *sorted((rank - 2, rank - 1), key=lambda axis: -abs(layout.strides[axis]))]
    key = x.inputs[0], layout.transpose(axes)
    if key not in stacks:
        stacks[key] = graph.add(ops.Pack(), build.view(graph, *key))
    return build.transpose(graph, stacks[key], axes)


def _concatenate_by_parts(graph: Graph, node: Node, parts: list[Node], axis: int) -> Node:
    result, start = graph.add(ops.Empty(node.type)), 0
    for part in parts:
        result = graph.add(ops.Update(contiguous(node.shape).narrow(axis, start, part.shape[axis])), result, part)
        start += part.shape[axis]
    return result


def _scan_in_blocks(graph: Graph, x: Node, combine: str, axis: int) -> Node:
    """A long scan as many short ones, each started from the total of the blocks before it."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = -(-length // SCAN_BLOCK)

    def neutral(extent: int) -> Node:
        return build.full(graph, (*before, extent, *after), dtypes.scan_identity(combine, x.dtype), x.dtype)

    if padding := blocks * SCAN_BLOCK - length:
        x = build.concatenate(graph, [x, neutral(padding)], axis)
    x = build.reshape(graph, x, (*before, blocks, SCAN_BLOCK, *after))
    totals = graph.add(ops.Cumulative(combine, axis), graph.add(ops.Reduce(combine, (axis + 1,)), x))
    starts = build.concatenate(graph, [neutral(1), build.narrow(graph, totals, axis, 0, blocks - 1)], axis)
    starts = build.spread(graph, starts, x.shape, [a for a in range(len(x.shape)) if a != axis + 1])
    scanned = apply(graph, combine, starts, graph.add(ops.Cumulative(combine, axis + 1), x))
    return build.narrow(graph, build.reshape(graph, scanned, (*before, blocks * SCAN_BLOCK, *after)), axis, 0, length)


def _combines_in_memory(combine: str, node: Node, atomically: bool, deterministic: bool) -> bool:
    if not atomically and node.dtype.char in "bhilqBHILQfd":
        return True
    if node.dtype.kind in "iu":
        return node.dtype.itemsize >= 4 and combine != "multiply"
    return combine == "add" and node.dtype.char in "fdFD" and not (atomically and deterministic)


def _slots(graph: Graph, layout: Layout, indices: tuple[Node, ...]) -> tuple[Node, int]:
    """One number for the slot that each tuple of indices picks, and the count, which marks a bad tuple."""
    count = math.prod(layout.shape[: len(indices)])
    slot, valid = build.scalar(graph, 0, I64), build.scalar(graph, True, dtypes.BOOL)
    for index, extent in zip(indices, layout.shape):
        wrapped = apply(graph, "where", apply(graph, "less", index, 0), apply(graph, "add", index, extent), index)
        inside = apply(graph, "less", build.cast(graph, wrapped, dtypes.U64), extent)
        slot = apply(graph, "add", apply(graph, "multiply", slot, extent), wrapped)
        valid = apply(graph, "bitwise_and", valid, inside)
    return apply(graph, "where", valid, slot, count), count


def _only_where(graph: Graph, op: ops.Update, chosen: Node, base: Node, value: Node, *indices: Node) -> Node:
    """The scatter of just the `chosen` elements, which must not meet. The others go out of range."""
    first = apply(graph, "where", chosen, indices[0], op.layout.shape[0])
    return graph.add(ops.Update(op.layout, op.combine, unique=True), base, value, first, *indices[1:])


def _scatter_last_wins(graph: Graph, op: ops.Update, base: Node, value: Node, *indices: Node) -> Node:
    """Finds the last writer of each slot first. Only the slots that are written are ever touched."""
    shape = indices[0].shape
    if isinstance(value.op, ops.View) and not any(value.op.layout.strides[: len(shape)]):
        return graph.add(ops.Update(op.layout, unique=True), base, value, *indices)  # any writer will do
    slot, count = _slots(graph, op.layout, indices)
    table, turn = contiguous((count,)), build.reshape(graph, graph.add(ops.Iota(slot.size)), shape)
    last = graph.add(ops.Empty(Type((count,), I64)))
    last = graph.add(ops.Update(table, unique=True), last, build.full(graph, shape, 0, I64), slot)
    last = graph.add(ops.Update(table, "maximum"), last, turn, slot)
    wins = apply(graph, "equal", graph.add(ops.Gather(table), last, slot), turn)
    return _only_where(graph, op, wins, base, value, *indices)


def _scatter_sorted(graph: Graph, op: ops.Update, base: Node, value: Node, *indices: Node) -> Node:
    """Sorts the writes by slot and combines each run in a fixed tree, so that every run gives the same bits."""
    assert op.combine
    length, rest = indices[0].size, op.layout.shape[len(indices) :]
    slot = build.reshape(graph, _slots(graph, op.layout, indices)[0], (length,))
    (order,) = build.call(graph, ops.Library("argsort", (("kind", "stable"),), (slot.type,)), slot)

    def in_order(x: Node, row: tuple[int, ...] = ()) -> Node:
        return graph.add(ops.Gather(contiguous((length, *row))), x, order)

    def same_slot(distance: int) -> Node:
        earlier, later = (build.narrow(graph, slot, 0, start, length - distance) for start in (0, distance))
        return apply(graph, "equal", earlier, later)

    slot, value, distance = in_order(slot), in_order(value, rest), 1
    while distance < length:
        earlier, later = (build.narrow(graph, value, 0, start, length - distance) for start in (0, distance))
        joins = build.spread(graph, same_slot(distance), later.shape, [0])
        later = apply(graph, "where", joins, apply(graph, op.combine, earlier, later), later)
        value = build.concatenate(graph, [build.narrow(graph, value, 0, 0, distance), later], 0)
        distance *= 2
    ends = [apply(graph, "invert", same_slot(1)), build.full(graph, (1,), True, dtypes.BOOL)]
    return _only_where(graph, op, build.concatenate(graph, ends, 0), base, value, *map(in_order, indices))
