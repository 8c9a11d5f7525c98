"""Turns the other spellings of a convolution into one product of sliding windows.

Evenly spaced windows of one array, side by side, are a view of it. A sum of products of such windows is one product,
whose sums run through them all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import Layout, Shape, contiguous
from fusee.ir.plan.operands import narrow_source
from fusee.ir.plan.options import Options
from fusee.ir.plan.transposed_patches import Shift, as_convolution
from fusee.ir.plan.windows import is_reshape
from fusee.ir.simplify import uniform_value

FEWEST_SHIFTS = 3  # fewer are seldom a convolution, and are as quick apart


def join_shifts(graph: Graph, options: Options) -> Graph:
    if not any(isinstance(node.op, ops.Matmul) for node in graph.nodes):
        return graph
    new, uses = Graph(), graph.count_uses()
    multiplied = {_renamed(x) for node in graph.nodes if isinstance(node.op, ops.Matmul) for x in node.inputs}
    inner_sums = {x for node in graph.nodes if _is_sum(node) for x in map(_uncopied, node.inputs) if uses[x] == 1}
    accumulated = {total for node in graph.nodes if (found := _accumulation(node)) and (total := found[0])}
    made: dict[Node, Node] = {node: node for node in graph.inputs}

    def visit(node: Node, inputs: list[Node]) -> Node:
        joined = None
        if isinstance(node.op, ops.Concatenate) and node in multiplied:
            joined = _side_by_side(new, inputs, node.op.axis)
        elif _is_sum(node) and node not in inner_sums:
            joined = _as_one_product(new, _terms(node, uses), made, uses)
        if not joined and node not in accumulated and len(shifts := _shifts_in(node)) >= FEWEST_SHIFTS:
            joined = _as_transposed(new, [Shift(layout, made[value]) for layout, value in shifts], node.shape)
        made[node] = joined or new.reuse(node, inputs)
        return made[node]

    return graph.rebuild(new, visit).remove_dead_nodes()


def _renamed(node: Node) -> Node:
    while isinstance(node.op, (ops.View, ops.Cast)) or type(node.op) is ops.Copy:
        node = node.inputs[0]
    return node


def _uncopied(node: Node) -> Node:
    while type(node.op) is ops.Copy:
        node = node.inputs[0]
    return node


def _is_sum(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.function.name == "add" and len(node.shape) > 1


def _window(node: Node) -> tuple[Node, Layout]:
    """A copy of a window that is only reshaped afterwards counts as that window, in its own shape."""
    node = _uncopied(node)
    if not isinstance(node.op, ops.View):
        return node, contiguous(node.shape)
    (source,), layout = node.inputs, node.op.layout
    inner = _uncopied(source)
    if isinstance(inner.op, ops.View) and layout.is_whole(inner.shape):
        return inner.inputs[0], inner.op.layout
    return source, layout


def _lattice(offsets: Sequence[int]) -> list[tuple[int, int]] | None:
    """The extents and steps, outermost first, of the loops that count through them."""
    if len(offsets) == 1:
        return []
    step = offsets[1] - offsets[0]
    is_even = [sizes.always_equal(offset - offsets[0], number * step) for number, offset in enumerate(offsets)]
    run = [*is_even, False].index(False)
    starts = offsets[::run]
    repeated = [start + number * step for start in starts for number in range(run)]
    if len(repeated) != len(offsets) or not all(map(sizes.always_equal, repeated, offsets)):
        return None
    outer = _lattice(starts)
    return None if outer is None else [*outer, (run, step)]


def _stacked(graph: Graph, parts: Sequence[Node], from_end: int) -> Node | None:
    """One view of all the parts, with new axes before the last `from_end`."""
    windows = list(map(_window, parts))
    source, first = windows[0]
    if any(x is not source or not sizes.always_same(layout[:2], first[:2]) for x, layout in windows):
        return None
    if not sizes.always_same(first.shape[-from_end:], parts[0].shape[-from_end:]):
        return None
    if not (loops := _lattice([layout.offset for _, layout in windows])):
        return None
    (extents, steps), cut = zip(*loops), len(first.shape) - from_end
    shape = (*first.shape[:cut], *extents, *first.shape[cut:])
    return build.view(graph, source, Layout(shape, (*first.strides[:cut], *steps, *first.strides[cut:]), first.offset))


def _side_by_side(graph: Graph, parts: Sequence[Node], axis: int) -> Node | None:
    shape = parts[0].shape
    if len(parts) < FEWEST_SHIFTS or not all(sizes.always_same(part.shape, shape) for part in parts):
        return None
    sources = list(map(_before_cast, parts))
    if all(sources):
        joined = _side_by_side(graph, [build.reshape(graph, source, shape) for source in sources if source], axis)
        return joined and build.cast(graph, joined, parts[0].dtype)
    stacked = _stacked(graph, parts, len(shape) - axis)
    return stacked and build.reshape(graph, stacked, (*shape[:axis], len(parts) * shape[axis], *shape[axis + 1 :]))


def _terms(total: Node, uses: Mapping[Node, int]) -> list[Node]:
    terms, pending = [], list(total.inputs)
    while pending:
        term = pending.pop()
        if uses[term] == 1 and (_is_sum(term) or type(term.op) is ops.Copy):
            pending += term.inputs
        else:
            terms.append(term)
    return terms[::-1]


def _before_cast(part: Node) -> Node | None:
    cast = part.inputs[0] if is_reshape(part) else part
    return cast.inputs[0] if cast.op == ops.Cast(part.dtype) else None


def _product_under(term: Node, uses: Mapping[Node, int]) -> Node | None:
    """A product of halves is rounded to their type, and may be reshaped before that and after."""
    product, casts = term, 0
    while uses[product] == 1 and (is_reshape(product) or product.op == ops.Cast(term.dtype)):
        casts += not is_reshape(product)
        (product,) = product.inputs
    if not isinstance(product.op, ops.Matmul) or uses[product] > 1:
        return None
    is_of_halves = all((source := narrow_source(x)) and source.dtype == term.dtype for x in product.inputs)
    return product if not casts or (is_of_halves and dtypes.is_half(term.dtype)) else None


def _as_one_product(
    graph: Graph, terms: Sequence[Node], made: Mapping[Node, Node], uses: Mapping[Node, int]
) -> Node | None:
    """The terms before and after the products are added as they were."""
    found = [_product_under(term, uses) for term in terms]
    products = [made[product] for product in found if product]
    if len(products) < FEWEST_SHIFTS:
        return None
    first = next(number for number, product in enumerate(found) if product)
    before, after = terms[:first], terms[first + len(products) :]
    if not all(found[first : first + len(products)]) or len(before) > 1 or len(after) > 1:
        return None
    lefts, rights = zip(*(product.inputs for product in products))
    if not (a := _side_by_side(graph, lefts, len(lefts[0].shape) - 1)):
        return None
    total = build.reshape(graph, _times_stack(graph, a, rights), terms[first].shape)
    total = build.cast(graph, total, terms[first].dtype)
    for other in (term for term in (*before, *after) if uniform_value(term) != 0):
        total = build.apply(graph, "add", total, made[other])
    return total


def _times_stack(graph: Graph, a: Node, rights: Sequence[Node]) -> Node:
    axis = len(rights[0].shape) - 2
    return graph.add(ops.Matmul(), a, _side_by_side(graph, rights, axis) or build.concatenate(graph, rights, axis))


def _accumulation(node: Node) -> tuple[Node | None, Shift] | None:
    """If it is a total, or else zeros, with something added through a window, as differentiation writes that."""
    if _is_sum(node) and (last := _accumulation(node.inputs[1])) and last[0] is None:
        return node.inputs[0], last[1]
    if not isinstance(node.op, ops.Update) or len(node.inputs) > 2:
        return None
    (total, value), layout = node.inputs, node.op.layout
    if uniform_value(total) == 0:
        return None, Shift(layout, value)
    before = value.inputs[0] if _is_sum(value) else value
    is_added = before is not value and before.inputs == (total,) and before.op == ops.View(layout.canonical())
    return (total, Shift(layout, value.inputs[1])) if is_added else None


def _shifts_in(node: Node) -> list[Shift]:
    shifts: list[Shift] = []
    total: Node | None = node
    while total:
        if not (found := _accumulation(total)):
            return []
        total = found[0]
        shifts.append(found[1])
    return shifts


def _as_transposed(graph: Graph, shifts: Sequence[Shift], shape: Shape) -> Node | None:
    if not (convolution := as_convolution(graph, shifts, shape)):
        return None
    windows, filters, turned, order = convolution
    if not (patches := _side_by_side(graph, windows, len(windows[0].shape) - 1)):
        return None
    rows = build.reshape(graph, patches, (math.prod(patches.shape[:-1]), patches.shape[-1]))
    return build.transpose(graph, build.reshape(graph, _times_stack(graph, rows, filters), turned), order)
