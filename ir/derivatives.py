"""Forward mode applies each op's `jvp`. Reverse mode does the same, and then transposes the tangent nodes."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.errors import FuseeError
from fusee.ir.graph import NOTHING, Cotangents, Differentiated, Graph, Linear, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Layout, Shape, contiguous

Rule = Callable[[Graph, list[Any], Tangents, Tangents], Tangents]  # from values, cotangents and the totals to add to
MOST_SHIFTS = 64  # of a convolution's window: the gradient of a larger one is a scatter


def is_differentiable(node: Node | Type) -> bool:
    return dtypes.is_inexact(node.dtype)


def jvp(
    into: Graph,
    region: Graph,
    arguments: Sequence[Node],
    tangents: Tangents,
    reverse: bool = False,
) -> Differentiated:
    """Adds `region` to `into`, and gives its outputs and their tangents."""
    changes: dict[Node, Any] = dict(zip(region.inputs, tangents))
    line = into.line

    def visit(node: Node, inputs: list[Any]) -> Any:
        op, given = node.op, [changes.get(operand) for operand in node.inputs]
        if isinstance(op, ops.Result) and isinstance(inputs[0], list):
            changes[node] = changes[node.inputs[0]][op.number]
            return inputs[0][op.number]
        if op.has_effects and not op.regions:
            return into.add(op, *inputs)
        try:
            if any(given) and node.dtype == NOTHING.dtype:
                results, changes[node] = op.differentiate(into, inputs, given, reverse)
                return list(results)
            out = into.add(op, *inputs)
            if any(given) and is_differentiable(out):
                change = op.jvp(into, out, given)
                changes[node] = change and build.broadcast(into, change, out.shape)
        except FuseeError as error:
            error.line = error.line or node.line
            raise
        return out

    new = region.replay(into, arguments, visit)
    into.line = line
    return [new[node] for node in region.outputs], [changes.get(node) for node in region.outputs]


class Linearised(NamedTuple):
    outputs: Sequence[Node]
    unknowns: Tangents  # a stand-in for the tangent of each active input
    tangents: Tangents  # of the outputs
    steps: list[Node]  # all that lies between the two. Nothing uses them, so they are never computed.


def linearise(into: Graph, region: Graph, arguments: Sequence[Node], active: Sequence[bool]) -> Linearised:
    unknowns = [into.add(ops.Input(x.type, x.device)) if flag else None for x, flag in zip(arguments, active)]
    start, linear, steps = len(into.nodes), set(unknowns), []
    outputs, tangents = jvp(into, region, arguments, unknowns, True)
    for node in into.nodes[start:]:
        if not linear.isdisjoint(node.inputs):
            linear.add(node)
            steps.append(node)
    return Linearised(outputs, unknowns, tangents, steps)


class _Gaps(enum.IntEnum):
    """Why a cotangent may have zeros that stand for elements that were left out. Those must not meet a NaN."""

    NONE = 0
    SOME = 1
    ROWS = 2  # data has left out whole rows, which may be those of a matrix product


def _is_by_rows(mask: Node) -> bool:
    return len(mask.shape) < 2 or (isinstance(mask.op, ops.View) and sizes.always_equal(mask.op.layout.strides[-1], 0))


def _gaps_after(step: Node, own: _Gaps) -> _Gaps:
    op = step.op
    if (op.name == "where" and _is_by_rows(step.inputs[0])) or (isinstance(op, ops.Gather) and step.inputs[1].shape):
        return _Gaps.ROWS
    is_part = isinstance(op, ops.View) and not sizes.always_at_most(step.inputs[0].size, step.size)
    leaves_out = is_part or op.name == "where" or isinstance(op, (ops.Gather, ops.Update, Pullback))
    return max(_Gaps.SOME if leaves_out else _Gaps.NONE, min(own, _Gaps.SOME) if isinstance(op, ops.Matmul) else own)


def pull_back(
    into: Graph,
    linearised: Linearised,
    cotangents: Tangents,
    known: Callable[[Node], Node] = lambda node: node,
    totals: Tangents = (),
    has_gaps: bool = False,
) -> Tangents:
    """The cotangents of the inputs, added to any `totals`. `known` makes a forward value usable in `into`."""
    linear, line = {*linearised.unknowns, *linearised.steps}, into.line
    found: dict[Any, Any] = {unknown: total for unknown, total in zip(linearised.unknowns, totals) if unknown and total}
    gaps: dict[Any, _Gaps] = dict.fromkeys(linearised.tangents, _Gaps(has_gaps))
    for tangent, cotangent in zip(linearised.tangents, cotangents):
        if tangent and cotangent and tangent in linear:
            found[tangent] = _added(into, found.get(tangent), cotangent, tangent)
    for node in reversed(linearised.steps):
        if (cotangent := found.pop(node, None)) is None:
            continue
        for operand in node.inputs:
            gaps[operand] = min(gaps.get(operand, _Gaps.ROWS), _gaps_after(node, gaps[node]))
        if isinstance(node.op, ops.Result):
            count = len(node.inputs[0].op.result_types(*node.inputs[0].inputs))
            found.setdefault(node.inputs[0], [None] * count)[node.op.number] = cotangent
            continue
        operands = [Linear(x.shape, x.dtype, x.device) if x in linear else known(x) for x in node.inputs]
        into.line = node.line
        if isinstance(node.op, Pullback):  # it adds to the totals itself, so that a loop can do that in place
            shares = node.op.pulled(into, operands, cotangent, [found.pop(x, None) for x in node.inputs])
        else:
            shares = _transposed(into, node.op, operands, cotangent, gaps[node])
        for operand, share in zip(node.inputs, shares):
            if share and operand in linear:
                found[operand] = _added(into, found.get(operand), share, operand)
    into.line = line
    return [found.get(unknown) for unknown in linearised.unknowns]


def _transposed(graph: Graph, op: Op, operands: list[Any], cotangent: Node, gaps: _Gaps) -> Cotangents:
    if gaps and op.name in ("multiply", "divide"):
        factor = next(x for x in reversed(operands) if isinstance(x, Node))
        return [graph.add(ops.Scale(op.name), cotangent, factor)] * 2
    if gaps is _Gaps.ROWS and isinstance(op, ops.Matmul):
        position, rank = int(isinstance(operands[1], Node)), len(cotangent.shape)
        is_used = graph.add(
            ops.Reduce("maximum", (rank - 1 - position,)), build.apply(graph, "not_equal", cotangent, 0)
        )
        is_used = build.spread(graph, is_used, operands[position].shape, [*range(rank - 2), rank - 2 + position])
        operands[position] = build.apply(graph, "where", is_used, operands[position], 0)
    return op.transpose(graph, operands, cotangent)


def _added(graph: Graph, total: Node | None, share: Node | ops.Part, of: Node) -> Node:
    if isinstance(share, ops.Part):
        return _added_through(graph, total, share, of)
    if share.shape != of.shape:  # a scalar that was used for every element
        share = graph.add(ops.Reduce("add", tuple(range(len(share.shape)))), share)
    return build.apply(graph, "add", total, share) if total else share


def _added_through(graph: Graph, total: Node | None, part: ops.Part, of: Node) -> Node:
    layout, value, indices = part
    if not value.size or not of.size:
        return total or build.zeros_like(graph, of)
    if indices and layout.may_repeat:
        spread = graph.add(
            ops.Update(contiguous(layout.shape), "add"), build.full(graph, layout.shape, 0, of.dtype), value, *indices
        )
        return _added_through(graph, total, ops.Part(layout, spread), of)
    if indices:
        return graph.add(ops.Update(layout, "add"), total or build.zeros_like(graph, of), value, *indices)
    if repeated := tuple(axis for axis, stride in enumerate(layout.strides) if not stride and layout.shape[axis] > 1):
        value = graph.add(ops.Reduce("add", repeated), value)
        layout = layout.transpose([axis for axis in range(len(layout.shape)) if axis not in repeated])
    if layout.may_repeat and _is_product(value) and (shifts := _shifts(graph, layout, value)):
        for shift in shifts:  # which planning makes one product of
            total = _added_through(graph, total, shift, of)
        assert total
        return total
    if layout.may_repeat:  # as sliding windows do
        return _added_through(graph, total, ops.Part(contiguous((of.size,)), value, [_positions(graph, layout)]), of)
    if layout.size == of.size:
        return _added(graph, total, _in_memory_order(graph, value, layout, of.shape), of)
    if total and 4 * layout.size < of.size:  # in place, so that it costs only the window
        return graph.add(ops.Update(layout), total, build.apply(graph, "add", build.view(graph, total, layout), value))
    return _added(graph, total, graph.add(ops.Update(layout), build.zeros_like(graph, of), value), of)


def _is_product(x: Node) -> bool:
    return isinstance(x.op, ops.Matmul) or (x.op.only_renames and _is_product(x.inputs[0]))


def _shifts(graph: Graph, layout: Layout, value: Node) -> list[ops.Part]:
    """The same as a few parts, in each of which no element repeats."""
    layouts = [(layout, contiguous(value.shape))]
    while (first := layouts[0][0]).may_repeat:
        shape, axis = first.shape, _shortest_overlapping_axis(first)
        if len(layouts) * shape[axis] > MOST_SHIFTS:
            return []
        layouts = [(a.narrow(axis, n, 1), b.narrow(axis, n, 1)) for a, b in layouts for n in range(shape[axis])]
    return [ops.Part(window, build.view(graph, value, own)) for window, own in layouts]


def _shortest_overlapping_axis(layout: Layout) -> int:
    axes = [axis for axis, extent in enumerate(layout.shape) if extent > 1]
    pairs = [pair for pair in itertools.combinations(axes, 2) if layout.transpose(pair).may_repeat]
    return min([axis for pair in pairs for axis in pair] or axes, key=lambda axis: layout.shape[axis])


def _positions(graph: Graph, layout: Layout) -> Node:
    total = build.Term(graph, build.full(graph, layout.shape, layout.offset, dtypes.I64))
    for axis, stride in enumerate(layout.strides):
        total += build.Term(graph, build.positions(graph, layout.shape, axis)) * stride
    return total.node


def _in_memory_order(graph: Graph, value: Node, layout: Layout, shape: Shape) -> Node:
    """Undoes a view that shows every element once."""
    inverse = contiguous(layout.shape)
    for axis, (extent, stride) in enumerate(zip(layout.shape, layout.strides)):
        inverse = inverse.narrow(axis, extent - 1, extent, -1) if stride < 0 else inverse
    order = sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis]))
    return build.reshape(graph, build.view(graph, value, inverse.transpose(order)), shape)


@dataclass(frozen=True, eq=False)
class Pullback(Op):
    """A linear map that is known only by its transpose: pullback(*values, *tangents)."""

    types: Sequence[Type]
    values: int
    rule: Rule
    active: Sequence[bool]  # of what the rule gives cotangents for, those that are operands here

    def infer(self, *inputs: Node) -> Type:
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return self.types

    def pulled(self, graph: Graph, operands: Operands, cotangents: Any, totals: Tangents) -> Cotangents:
        own = iter(totals[self.values :])
        totals = [next(own) if is_active else None for is_active in self.active]
        found = self.rule(graph, list(operands[: self.values]), cotangents, totals)
        return [*[None] * self.values, *itertools.compress(found, self.active)]


def deferred(graph: Graph, results: Sequence[Node], values: Sequence[Node], tangents: Tangents, rule: Rule) -> Tangents:
    """Tangents for `results` whose transpose is `rule`, which gives a cotangent for each of `tangents`."""
    op = Pullback([x.type for x in results], len(values), rule, list(map(bool, tangents)))
    changes = build.call(graph, op, *values, *filter(None, tangents))
    return [change if is_differentiable(change) else None for change in changes]


def reaches(region: Graph, flags: Sequence[bool], floats_only: bool) -> list[bool]:
    """Which outputs may depend on the flagged inputs, or with `floats_only`, may have a tangent from them."""
    reached = {node for node, flag in zip(region.inputs, flags) if flag}
    for node in region.nodes:
        passes = not floats_only or node.dtype == NOTHING.dtype or is_differentiable(node)
        if passes and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return [node in reached for node in region.outputs]
