"""Makes one multiplication of the constants that scale a nested product on its way to an exponential.

A division would take as long as the exponential. This is done on the graph, so that all the kernels that compute a
score agree on its bits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.options import Options
from fusee.ir.plan.windows import under_views
from fusee.ir.simplify import uniform_value

_CONTINUOUS = {"add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "where", "tanh"}


class _Scaled(NamedTuple):
    value: Node
    factor: float


def join_score_scales(graph: Graph, options: Options) -> Graph:
    if not any(isinstance(node.op, ops.NestedDot) for node in graph.nodes):
        return graph
    new, exponents, scores = Graph(), _exponents(graph), dict[Node, _Scaled]()

    def visit(node: Node, inputs: list[Node]) -> Node:
        scaled = _scaled(node, inputs) if node in exponents else None
        if not scaled or not (scaled.value in scores or isinstance(scaled.value.op, ops.NestedDot)):
            return new.reuse(node, inputs)
        earlier = scores.get(scaled.value)
        if earlier and abs(earlier.factor) <= 1 and _is_normal(earlier.factor * scaled.factor, node):  # no overflow
            scaled = _Scaled(earlier.value, earlier.factor * scaled.factor)
        result = (build.Term(new, scaled.value) * scaled.factor).node
        scores[result] = scaled
        return result

    return graph.rebuild(new, visit).remove_dead_nodes()


def _exponents(graph: Graph) -> set[Node]:
    """The values that lead to an exponential, and to nothing that would make much of a rounding."""
    exponents, exact = set[Node](), set[Node]()
    for node in reversed(graph.nodes):
        passes_on = node.op.name in _CONTINUOUS or node.op.only_renames or _is_float_cast(node)
        if node.op.name == "exp" or (passes_on and node in exponents):
            exponents.update(node.inputs)
        if node in exact if passes_on else not _is_tolerant(node):
            exact.update(node.inputs)
    return exponents - exact


def _is_float_cast(node: Node) -> bool:
    return node.op == ops.Cast(node.dtype) and dtypes.kind(node.dtype) == "f"


def _is_tolerant(node: Node) -> bool:
    """A softmax's gradient looks for the scores that equal their maximum, which is rounded as they are."""
    if node.op.name == "equal":
        return any(isinstance(under_views(x).op, ops.Total) for x in node.inputs)
    return node.op.name == "exp" or isinstance(node.op, (ops.Total, ops.Dot))


def _scaled(node: Node, inputs: list[Node]) -> _Scaled | None:
    if node.op.name not in ("multiply", "divide") or node.dtype.kind != "f" or dtypes.is_half(node.dtype):
        return None
    value, constant = inputs[::-1] if node.op.name == "multiply" and uniform_value(inputs[1]) is None else inputs
    if not (number := uniform_value(constant)):
        return None
    factor = float(number) if node.op.name == "multiply" else 1 / float(number)
    return _Scaled(value, factor) if _is_normal(factor, node) else None


def _is_normal(factor: float, like: Node) -> bool:
    limits = np.finfo(like.dtype)
    return float(limits.smallest_normal) <= abs(factor) <= float(limits.max)
