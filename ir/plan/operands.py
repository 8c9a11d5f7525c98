"""Gives a kernel's product its operands in the form that is quickest to multiply."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.dtypes import F32, U16, U32
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import Layout, Shape, contiguous, inverse
from fusee.ir.plan.windows import overlaps_itself, under_views, without_broadcasts
from fusee.ir.targets.target import Target


def narrow_source(x: Node) -> Node | None:
    """What it is a view of a cast of, if that is a half or a byte."""
    cast = under_views(x)
    if not isinstance(cast.op, ops.Cast) or cast.op.bits:
        return None
    (source,) = cast.inputs
    return source if dtypes.is_half(source.dtype) or source.dtype.itemsize == 1 else None


def _runs_of(x: Node, axis: int) -> tuple[Shape, Shape]:
    """The extents and strides of the axes of a window that one axis of a view of it runs through."""
    if not (isinstance(x.op, ops.View) and isinstance((window := x.inputs[0]).op, ops.View)):
        return (), ()
    step, length = x.op.layout.strides[axis], x.shape[axis]
    places = zip(window.shape, contiguous(window.shape).strides, window.op.layout.strides)
    runs = [(extent, stride) for extent, place, stride in places if extent > 1 and step <= place < step * length]
    is_whole = math.prod(extent for extent, _ in runs) == length
    return (tuple(extent for extent, _ in runs), tuple(stride for _, stride in runs)) if is_whole else ((), ())


class Operands:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._joined: dict[tuple[Node, Layout], Node] = {}

    def of(self, operands: Sequence[Node], target: Target, left_whole: Collection[int]) -> list[Node]:
        """Those at the positions `left_whole` are used once, or are never in memory."""
        a, b = results = [self._viewed_alike(x, source) if (source := narrow_source(x)) else x for x in operands]
        if not left_whole:
            results = self._in_memory_order(a, b)
        uses = b.shape[-1], a.shape[-2]  # of each one's elements
        if target.splits_float32 and a.size * uses[0] >= target.least_presplit_work and min(uses) > target.few_rows:
            for position, x in enumerate(results):
                if x.dtype == F32 and position not in left_whole:
                    results[position] = self._in_parts(x, uses[position], target)
        return results

    def _in_memory_order(self, a: Node, b: Node) -> list[Node]:
        """If the terms run through several axes of the larger operand, they do so as its memory does."""
        graph, last = self.graph, len(a.shape) - 1
        extents, strides = _runs_of(a, last) if a.size >= b.size else _runs_of(b, last - 1)
        order = Layout(extents, strides).memory_order() if extents else ()
        if order == tuple(range(len(order))):
            return [a, b]

        def reordered(x: Node, axis: int) -> Node:
            cut = build.reshape(graph, x, (*x.shape[:axis], *extents, *x.shape[axis + 1 :]))
            axes = [*range(axis), *(axis + each for each in order), *range(axis + len(order), len(cut.shape))]
            return build.reshape(graph, build.transpose(graph, cut, axes), x.shape)

        results, smaller = [reordered(a, last), reordered(b, last - 1)], int(a.size >= b.size)
        if not overlaps_itself(results[smaller]):
            results[smaller] = graph.add(ops.Pack(), results[smaller])
        return results

    def _viewed_alike(self, x: Node, source: Node) -> Node:
        return self.graph.add(x.op, self._viewed_alike(x.inputs[0], source)) if isinstance(x.op, ops.View) else source

    def _in_parts(self, x: Node, uses: int, target: Target) -> Node:
        """Split once in memory, if enough tiles would each split it. Only what the innermost view shows is split."""
        if isinstance(x.op, ops.Pack):  # its parts are packed instead
            parts = self._in_parts(whole := self.graph.add(ops.Copy(), *x.inputs), uses, target)
            return x if parts is whole else parts
        base, layout = self._compact(x)
        if uses * x.size < target.fewest_presplit_uses * base[1].size:
            return x
        if base not in self._joined:
            self._joined[base] = self.graph.add(ops.Join(), *_parts(self.graph, build.view(self.graph, *base)))
        return self._replacing_innermost(x, build.view(self.graph, self._joined[base], layout))

    def _compact(self, x: Node) -> tuple[tuple[Node, Layout], Layout]:
        """A window that shows what the innermost view does, once and in memory's order, and that view within it."""
        while isinstance(x.op, ops.View) and isinstance(x.inputs[0].op, ops.View):
            x = x.inputs[0]
        if not isinstance(x.op, ops.View):
            return (x, contiguous(x.shape)), contiguous(x.shape)
        (source,), layout = x.inputs, x.op.layout
        distinct = without_broadcasts(layout)
        if distinct.may_repeat or sizes.always_equal(distinct.size, source.size):
            return (source, contiguous(source.shape)), layout
        order = distinct.memory_order()
        window = distinct.transpose(order)
        strides = iter(contiguous(window.shape).transpose(inverse(order)).strides)
        return (source, window), Layout(layout.shape, tuple(next(strides) if step else 0 for step in layout.strides))

    def _replacing_innermost(self, x: Node, new: Node) -> Node:
        if isinstance(x.op, ops.View) and isinstance(x.inputs[0].op, ops.View):
            return self.graph.add(x.op, self._replacing_innermost(x.inputs[0], new))
        return new


def _parts(graph: Graph, node: Node) -> list[Node]:
    """The operands of the `Join` that gives it."""

    def bits(x: build.Term) -> build.Term:
        return x.of(graph.add(ops.Cast(U32, bits=True), x.node))

    x = build.Term(graph, node)
    rest, parts = x * ops.Join.SCALE, []
    escapes = rest.absolute().less(2.0**127).invert()
    for otherwise in (ops.Join.NAN, bits(x).right_shift(16), bits(x)):
        rounded = (bits(rest) + 0x8000).bitwise_and(0xFFFF0000)
        rest = rest - rest.of(graph.add(ops.Cast(F32, bits=True), rounded.node))
        parts.append(build.cast(graph, escapes.where(otherwise, rounded.right_shift(16)).node, U16))
    return parts
