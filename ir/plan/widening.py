"""Computes in float32 the halves that follow a nested product. Rounding each would cost as much as the product."""

from __future__ import annotations

from collections.abc import Sequence

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import F16, F32
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.nested_products import NestedProducts
from fusee.ir.plan.windows import under_views
from fusee.ir.simplify import uniform_value

_WIDENED = {"add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "where", "exp", "log", "tanh"}
_FLOAT16_HEADROOM = 2.0**112  # from its largest power of two to a float32's


class Widener:
    def __init__(self, old: Graph, new: Graph, nested: NestedProducts) -> None:
        self.graph, self._in_tiles = new, nested.values
        products = [node for node in nested.consumers if isinstance(node.op, ops.Matmul)]
        self._multiplied = {under_views(x) for node in products for x in node.inputs}  # tensor cores want halves
        self._unrounded: dict[Node, Node] = {}
        self._feeding = set(nested.values)  # a maximum must be as unrounded as the scores that it is taken from
        self._after_totals = {x for x in nested.consumers if x not in products}  # where scores have been brought down
        for node in (x for x in old.nodes if not isinstance(x.op, ops.Matmul)):
            if not self._after_totals.isdisjoint(node.inputs):
                self._after_totals.add(node)
        for node in reversed(old.nodes):
            if node in self._feeding and node not in nested.products:
                self._feeding.update(node.inputs)

    def wide(self, x: Node) -> Node:
        if not dtypes.is_half(x.dtype):
            return x
        if (value := uniform_value(x)) is not None:
            return build.full(self.graph, x.shape, float(value), F32)
        return self._unrounded.get(x) or build.cast(self.graph, x, F32)

    def rounded(self, wide: Node, like: Node) -> Node:
        if (half := build.cast(self.graph, wide, like.dtype)) is not wide:
            self._unrounded[half] = wide
        return half

    def add(self, node: Node, inputs: Sequence[Node]) -> Node:
        """Any node, with its new operands."""
        graph, op = self.graph, node.op
        follows = any(x in self._unrounded or isinstance(under_views(x).op, ops.Total) for x in inputs)
        if node not in self._in_tiles and not (follows and node in self._feeding):
            return graph.reuse(node, inputs)
        if op == ops.Cast(F32) and node not in self._multiplied and inputs[0] in self._unrounded:
            return self._unrounded[inputs[0]]
        if not dtypes.is_half(node.dtype):
            return graph.reuse(node, inputs)
        if isinstance(op, ops.Cast) and inputs[0].dtype == F32:
            wide = inputs[0]
        elif isinstance(op, ops.View) or (isinstance(op, ops.Elementwise) and op.function.name in _WIDENED):
            wide = graph.add(op, *map(self.wide, inputs))
        else:
            return graph.reuse(node, inputs)
        if node.dtype == F16 and node not in self._after_totals and _may_grow(node):
            wide = (build.Term(graph, wide) * _FLOAT16_HEADROOM * (1 / _FLOAT16_HEADROOM)).node  # it overflows alike
        return self.rounded(wide, node)


def _may_grow(node: Node) -> bool:
    if isinstance(node.op, ops.Cast):
        return True
    constants = [uniform_value(x) for x in node.inputs]
    if node.op.name == "multiply":
        return not any(value is not None and abs(value) <= 1 for value in constants)
    if node.op.name == "divide":
        return constants[1] is None or not abs(constants[1]) >= 1
    return node.op.name in ("add", "subtract", "exp")
