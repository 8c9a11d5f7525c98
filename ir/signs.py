"""Tells from its formula that a float is never below zero, so that a check of it can be left out."""

from __future__ import annotations

from fusee.ir import ops
from fusee.ir.graph import Node
from fusee.ir.simplify import uniform_value

MOST_NODES = 64  # that it looks at, so that a long chain stays linear to trace
_FORMULAS = ops.Elementwise, ops.Cast, ops.Copy, ops.View, ops.Gather, ops.InRange, ops.Constant


def is_never_negative(value: Node) -> bool:
    """It may be a NaN."""
    pending = [value]
    for _ in range(MOST_NODES):
        if not pending:
            return True
        if (conditions := _conditions(pending.pop())) is None:
            return False
        pending += conditions
    return False


def _conditions(node: Node) -> list[Node] | None:
    """It is never negative if these never are."""
    if node.dtype.kind != "f":
        return None
    match node.op:
        case ops.Constant():
            return None if (node.op.value < 0).any() else []
        case ops.Elementwise(name="absolute" | "exp" | "sqrt" | "hypot"):
            return []
        case ops.Elementwise(name="power") if uniform_value(node.inputs[1]) == 2:
            return []
        case ops.Elementwise(name="multiply") if _are_alike(*node.inputs):
            return []
        case ops.Elementwise(name="add" | "multiply") | ops.Reduce(combine="add") | ops.Cast(bits=False):
            return list(node.inputs)
    return list(node.inputs) if node.op.only_renames else None


def _are_alike(*pair: Node) -> bool:
    """Whether they have one formula. Equal nodes aren't merged until tracing ends."""
    pending = [pair]
    for _ in range(MOST_NODES):
        if not pending:
            return True
        a, b = pending.pop()
        if a is not b:
            if not isinstance(a.op, _FORMULAS) or (a.op, a.type) != (b.op, b.type):
                return False
            pending += zip(a.inputs, b.inputs, strict=True)
    return False
