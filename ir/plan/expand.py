"""Rewrites the ops that a target can't run as they stand, or runs badly, in terms of others."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.build import apply
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Type, users_of
from fusee.ir.layout import contiguous
from fusee.ir.ops.extents import by_counting
from fusee.ir.plan import entries, fourier, small_matrices
from fusee.ir.plan.demand import outside_is
from fusee.ir.plan.options import Options
from fusee.ir.plan.scatters import expand_scatter
from fusee.ir.plan.windows import under_views
from fusee.ir.targets.target import Target


def expand(graph: Graph, options: Options) -> Graph:
    new = Graph()
    uses, users = graph.count_uses(), users_of(graph.nodes)

    lengths = {length for node in graph.nodes for length in node.inputs[_first_length(node) :]}
    stored_lengths: dict[Node, Node] = {}
    inlined: dict[Node, list[Node]] = {}

    def visit(node: Node, inputs: list[Node]) -> Node:
        new_node = replacement(node, inputs) or new.reuse(node, inputs)
        if node in lengths:
            stored_lengths[node] = new.add(ops.Length(), new_node)
        return new_node

    def stored(length: Node, new_length: Node) -> Node:
        if length not in stored_lengths:  # an input
            stored_lengths[length] = new.add(ops.Length(), new_length)
        return stored_lengths[length]

    def replacement(node: Node, inputs: list[Node]) -> Node | None:
        target = options.target(node.device)
        match node.op:
            case ops.Transfer(device) if (inputs[0].device or options.device) == device:
                return new.add(ops.Copy(), *inputs)
            case ops.Positions():
                return _positions(new, inputs[0], stored(node.inputs[1], inputs[1]), target)
            case ops.Live() | ops.Span() | ops.Trim():
                first = _first_length(node)
                return new.add(node.op, *inputs[:first], *map(stored, node.inputs[first:], inputs[first:]))
            case ops.Library(path="linalg.solve_lower") as op if inputs[0].shape[-1] <= target.small_triangle:
                general, inputs = _as_general_solve(new, op, *inputs)
                results = _without_python(new, general, inputs, target, options.in_loop)
                inlined[node] = results or build.call(new, general, *inputs)
                return node
            case ops.Library() as op if network := _as_network(op, inputs, target):
                inlined[node] = [new.add(network, *inputs)]
                return node
            case ops.Library() as op if results := _without_python(new, op, inputs, target, options.in_loop):
                inlined[node] = results
                return node
            case ops.Result(number) if node.inputs[0] in inlined:
                return new.add(ops.Copy(), inlined[node.inputs[0]][number])
            case ops.Reduce(combine, axes) if outer := _axes_across_short_runs(inputs[0], axes, target):
                columns = new.add(ops.Reduce(combine, outer), *inputs)
                return new.add(ops.Reduce(combine, tuple(a - len(outer) for a in axes if a not in outer)), columns)
            case ops.Gather() as op if _reuses_index(node, op, target):
                return new.add(op, inputs[0], _narrow_index(new, inputs[1], op.layout.shape[0]))
            case ops.Concatenate(axis) if len(inputs) > target.widest_concatenate:
                is_taken_apart = _is_taken_apart(node, axis, users, target)
                return None if is_taken_apart else _concatenate_by_parts(new, node, inputs, axis)
            case ops.Cumulative(combine, axis) if _is_long_scan(node, axis, target):
                block = target.scan_block // _columns_scanned_together(node, axis, target)
                return _scan_in_blocks(new, inputs[0], combine, axis, block)
            case ops.Update() if len(inputs) == 2 and _is_download(inputs[1]) and uses[node.inputs[1]] == 1:
                # Right before its update, a download can go straight into place.
                return new.reuse(node, [inputs[0], new.add(inputs[1].op, *inputs[1].inputs)])
            case ops.Update(unique=False) as op if len(inputs) > 2 and inputs[2].size > 1:
                return expand_scatter(new, op, inputs, target, options.deterministic)
        return None

    graph.rebuild(new, visit)
    new.writes = {position: final for position, final in new.writes.items() if final.size}  # no kernel is empty
    return new.remove_dead_nodes()


def _without_python(
    graph: Graph, op: ops.Library, inputs: list[Node], target: Target, in_loop: bool
) -> list[Node] | None:
    is_partial_sort = op.path in ("sort", "argsort") and outside_is(inputs[0], dtypes.sorts_last(inputs[0].dtype))
    is_quick = type(op) is ops.Library and sizes.always_at_most(sum(x.size for x in inputs), target.largest_quick_call)
    inline = small_matrices.inlined if in_loop else small_matrices.inlined_if_regular
    if inlined := inline(graph, op, inputs, target):
        return inlined
    if target.calls_numpy and (in_loop or is_partial_sort or is_quick):
        return entries.through_entries(graph, op, inputs)
    if not target.calls_numpy and type(op) is ops.Library and op.path.startswith("fft."):
        return fourier.through_cufft(graph, op, inputs[0], **dict(op.options))
    return None


def _as_network(op: ops.Library, inputs: Sequence[Node], target: Target) -> ops.Sorted | None:
    """For many short rows, on each of which a library would mostly be starting."""
    if type(op) is not ops.Library or op.path.removeprefix("arg") not in ("sort", "partition"):
        return None
    (x,), options, gives_positions = inputs, dict(op.options), op.path.startswith("arg")
    keeps_order_of_zeros = options.get("kind") == "stable" and x.dtype.kind == "f" and not gives_positions
    if x.dtype.kind == "c" or keeps_order_of_zeros:
        return None
    axis = options.get("axis", -1) % len(x.shape)
    rows = math.prod(x.shape[:axis] + x.shape[axis + 1 :])
    longest = target.longest_network // 2 if gives_positions else target.longest_network
    return ops.Sorted(axis, gives_positions) if rows >= target.many_results and x.shape[axis] <= longest else None


def _is_taken_apart(stack: Node, axis: int, users: Mapping[Node, Sequence[Node]], target: Target) -> bool:
    """Whether it is only reduced or sorted across its parts, so that a kernel needn't choose between them."""
    count, node = len(stack.inputs), stack
    if count > target.deepest_stack or not sizes.always_equal(stack.shape[axis], count):
        return False
    while len(set(users[node])) == 1 and sizes.always_equal(node.size, stack.size):
        node = users[node][0]
        match node.op:
            case ops.Reduce():
                return sizes.always_equal(node.size * count, stack.size)
            case ops.Library() as op:
                network = _as_network(op, node.inputs, target)
                return bool(network and sizes.always_equal(node.inputs[0].shape[network.axis], count))
            case op if not (op.is_pointwise or op.only_renames):
                break
    return False


def _as_general_solve(graph: Graph, op: ops.Library, a: Node, b: Node) -> tuple[ops.Library, list[Node]]:
    rank = len(a.shape)
    is_lower = apply(graph, "greater_equal", *(build.positions(graph, a.shape, rank - axis) for axis in (2, 1)))
    lower = build.Term(graph, apply(graph, "where", is_lower, a, 0))
    return ops.Library("linalg.solve", (), op.types), [(lower.mT if dict(op.options)["transposed"] else lower).node, b]


def _first_length(node: Node) -> int:
    """The position from which its operands are run-time lengths."""
    if isinstance(node.op, (ops.Trim, ops.Positions)):
        return 1
    return len(node.inputs) - 1 if isinstance(node.op, (ops.Live, ops.Span)) else len(node.inputs)


def _positions(graph: Graph, mask: Node, length: Node, target: Target) -> Node:
    if target.calls_numpy:
        entry = ops.Entry("flatnonzero", (), (Type(mask.shape, I64), Type((), I64)), "", in_place=False)
        return build.call(graph, entry, mask, length)[0]
    live = apply(graph, "bitwise_and", mask, graph.add(ops.Live(mask.size), length))
    if not _is_long_scan(live, 0, target):
        return by_counting(graph, live)
    return by_counting(graph, live, _scan_in_blocks(graph, build.cast(graph, live, I64), "add", 0, target.scan_block))


def _reuses_index(gather: Node, op: ops.Gather, target: Target) -> bool:
    """Whether one index picks neighbouring elements from many rows, as in `x[:, index]`."""
    index, (extent, *_) = gather.inputs[1], op.layout.shape
    if gather.inputs[2:] or isinstance(under_views(index).op, ops.Span) or not sizes.always_at_most(extent, 2**31):
        return False
    with sizes.tuning():
        is_large = gather.size >= max(target.cached_elements, target.index_reuses * index.size)
        return is_large and index.size > target.short_sum and abs(op.layout.strides[0]) == 1


def _narrow_index(graph: Graph, index: Node, extent: int) -> Node:
    """Wrapped once, and stored in half the bytes."""
    wrapped = apply(graph, "where", apply(graph, "less", index, 0), apply(graph, "add", index, extent), index)
    stored = graph.add(ops.Pack(), build.cast(graph, wrapped, dtypes.U32))
    return graph.add(ops.InRange(extent), build.cast(graph, apply(graph, "minimum", stored, extent - 1), I64))


def _is_download(x: Node) -> bool:
    return isinstance(x.op, ops.Transfer) and x.op.device == "cpu"


def _is_long_scan(node: Node, axis: int, target: Target) -> bool:
    if not target.scans_in_blocks:
        return False
    work = node.shape[axis] * _columns_scanned_together(node, axis, target)
    return work > sizes.largest(target.fewest_scan_blocks * target.scan_block, node.size // target.enough_scan_rows)


def _columns_scanned_together(node: Node, axis: int, target: Target) -> int:
    return target.scan_columns if math.prod(node.shape[axis + 1 :]) >= target.scan_columns else 1


def _axes_across_short_runs(x: Node, axes: tuple[int, ...], target: Target) -> tuple[int, ...]:
    """The axes to reduce first, as columns, if each result would gather many short runs from all over a large array.

    A batch norm is an example.
    """
    if x.size <= target.cached_elements or dtypes.is_half(x.dtype):  # a half would be rounded twice
        return ()
    last_kept = max((axis for axis, extent in enumerate(x.shape) if extent > 1 and axis not in axes), default=-1)
    outer, run = tuple(axis for axis in axes if axis < last_kept), math.prod(x.shape[last_kept + 1 :])
    is_short = 1 < run <= target.short_run // x.dtype.itemsize
    return outer if is_short and math.prod(x.shape[axis] for axis in outer) >= target.many_runs else ()


def _concatenate_by_parts(graph: Graph, node: Node, parts: list[Node], axis: int) -> Node:
    result, start = graph.add(ops.Empty(node.type)), 0
    for part in parts:
        result = graph.add(ops.Update(contiguous(node.shape).narrow(axis, start, part.shape[axis])), result, part)
        start += part.shape[axis]
    return result


def _scan_in_blocks(graph: Graph, x: Node, combine: str, axis: int, block: int) -> Node:
    """A long scan as many short ones, each started from the total of the blocks before it."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = -(-length // block)

    def neutral(extent: int) -> Node:
        return build.full(graph, (*before, extent, *after), dtypes.scan_identity(combine, x.dtype), x.dtype)

    if not sizes.always_equal(padding := blocks * block - length, 0):
        x = build.concatenate(graph, [x, neutral(padding)], axis)
    x = build.reshape(graph, x, (*before, blocks, block, *after))
    totals = graph.add(ops.Cumulative(combine, axis), graph.add(ops.Reduce(combine, (axis + 1,)), x))
    starts = build.concatenate(graph, [neutral(1), build.narrow(graph, totals, axis, 0, blocks - 1)], axis)
    starts = build.spread(graph, starts, x.shape, [a for a in range(len(x.shape)) if a != axis + 1])
    scanned = apply(graph, combine, starts, graph.add(ops.Cumulative(combine, axis + 1), x))
    return build.narrow(graph, build.reshape(graph, scanned, (*before, blocks * block, *after)), axis, 0, length)
