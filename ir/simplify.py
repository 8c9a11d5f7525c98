"""Constant folding, exact algebraic rewrites, CSE and dead-code removal, in one pass.

Every rewrite gives the same bits for every input, NaN payloads aside. The one exception is a small
whole power of a float, which becomes multiplications within the 4 ULP that `power` is allowed.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.control import Checkpoint
from fusee.ir.errors import DeviceAssertionError
from fusee.ir.graph import NOTHING, Graph, Node, Op
from fusee.ir.interpreter import evaluate
from fusee.ir.layout import contiguous
from fusee.ir.prune import prune

# A fold makes no constant larger than this, unless an operand was already as large.
FOLD_LIMIT = 64


def simplify(graph: Graph, fast_math: bool = False) -> Graph:
    result = prune(graph.rebuild(SimplifyingGraph(fast_math)).remove_dead_nodes())
    result.writes = {position: node for position, node in result.writes.items() if node is not result.inputs[position]}
    return result


def uniform_value(node: Node) -> Any:
    """The constant that every element of `node` equals, or None."""
    while isinstance(node.op, (ops.View, ops.Copy)):
        node = node.inputs[0]
    return node.op.value.flat[0] if isinstance(node.op, ops.Constant) and node.size == 1 else None


class SimplifyingGraph(Graph):
    """A graph that simplifies each node as it is added."""

    def __init__(self, fast_math: bool = False) -> None:
        super().__init__()
        self.fast_math = fast_math
        self._known: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        self._inlined: dict[Node, list[Node]] = {}

    def add(self, op: Op, *inputs: Node) -> Node:
        known = self._known.get((op, inputs))
        if known is not None:
            return known
        if isinstance(op, Checkpoint):  # it has served its purpose
            call = Node(op, inputs, self.line)
            self._inlined[call] = op.body.inline(self, inputs)
            return call
        if isinstance(op, ops.Result) and inputs[0] in self._inlined:
            return self._inlined[inputs[0]][op.number]
        regions = [simplify(region, self.fast_math) for region in op.regions]
        node = Node(op.with_regions(regions), inputs, self.line)
        node = self._fold(node) or self._rewrite(node) or self.append(node)
        if op.pure:
            self._known[op, inputs] = node
        return node

    def _filled(self, like: Node, value: Any) -> Node:
        return build.full(self, like.shape, value, like.dtype)

    def _same(self, like: Node, x: Node) -> Node:
        return self.add(ops.Copy(), build.broadcast(self, x, like.shape))

    def _fold(self, node: Node) -> Node | None:
        op, inputs = node.op, node.inputs
        if not inputs or node.dtype == NOTHING.dtype or isinstance(op, ops.Transfer):
            return None
        if node.size == 0 and not isinstance(op, ops.Update):  # an update keeps its memory, which may be pinned
            return self.add(ops.Constant(np.empty(node.shape, node.dtype)))
        if isinstance(op, (ops.Elementwise, ops.Cast, ops.Copy)):
            values = [uniform_value(x) for x in inputs]
            if all(value is not None for value in values):
                return self._filled(node, evaluate(node, [np.asarray(value) for value in values]))
        if isinstance(op, ops.View) and (node.size > 1 or node.shape):
            return None  # a view of a constant is free, and shows its structure
        constants = [_constant_value(x) for x in inputs]
        if any(value is None for value in constants):
            return None
        stored = max(_viewed(x).size for x in inputs)
        if node.size > max(FOLD_LIMIT, stored) or (isinstance(op, ops.Update) and node.size > FOLD_LIMIT):
            return None
        if any(x.size > max(FOLD_LIMIT, stored) for x in inputs):
            return None
        return self.add(ops.Constant(np.array(evaluate(node, constants))))

    def _rewrite(self, node: Node) -> Node | None:
        inputs = node.inputs
        match node.op:
            case ops.Elementwise(function):
                return self._algebra(node, function.name, *inputs)
            case ops.Cast(dtype) if dtype == inputs[0].dtype:
                return self._same(node, inputs[0])
            case ops.View(layout):
                (x,) = inputs
                if layout.shape == x.shape and layout.is_whole(x.shape):
                    return x
                if isinstance(x.op, ops.View) and (direct := layout.within(x.op.layout)):
                    return build.view(self, x.inputs[0], direct)
            case ops.Gather(layout) if layout.size == 0:
                return self._filled(node, 0)  # its bounds check always fails
            case ops.Update(layout) if layout.size == 0 or inputs[1].size == 0:
                return inputs[0]
            case ops.Update(layout) if len(inputs) == 2 and _is_window(inputs[1], inputs[0], layout):
                return inputs[0]  # as in `x[1:] += 1`, which assigns x[1:] to itself afterwards
            case ops.Concatenate(axis):
                parts = [x for x in inputs if x.size]
                if len(parts) < len(inputs) or len(parts) == 1:
                    return self._same(node, parts[0]) if len(parts) == 1 else build.concatenate(self, parts, axis)
            case ops.Reduce(combine) if inputs[0].size == 0:
                return self._filled(node, dtypes.identity(combine, node.dtype))
            case ops.Reduce(combine) if inputs[0].size == node.size:
                alone = build.reshape(self, inputs[0], node.shape)
                return build.apply(self, "add", alone, 0) if combine == "add" else self._same(node, alone)
            case ops.Cumulative(_, axis) if node.shape[axis] == 1:
                return self._same(node, inputs[0])
            case ops.Matmul() if inputs[0].size == 0:
                return self._filled(node, 0)
            case ops.Matmul() if inputs[0].shape[-1] == 1:  # an outer product, which fuses
                product = build.apply(self, "multiply", *(build.broadcast(self, x, node.shape) for x in inputs))
                return build.apply(self, "add", product, 0)
            case ops.Transfer():
                return self._transfer(node.op, inputs[0])
            case ops.Assert() if len(inputs) == 1 and not inputs[0].shape and (each := self._for_each(inputs[0])):
                return self.add(node.op, each)
            case ops.StopGradient():
                return self._same(node, inputs[0])
            case ops.Assert(_, error):
                passes = _constant_value(inputs[0])
                # A user's assertion stays even then, unless it has no elements to check.
                if inputs[0].size == 0 or (error is not DeviceAssertionError and passes is not None and passes.all()):
                    return inputs[0]
        return None

    def _for_each(self, condition: Node) -> Node | None:
        """`all(c)`, `not any(c)` or `x.min() > 0` as a condition on each element, which needs no reduction."""

        def reduced(node: Node, combine: str) -> Node | None:
            return node.inputs[0] if isinstance(node.op, ops.Reduce) and node.op.combine == combine else None

        name, operands = condition.op.name, condition.inputs
        if name == "invert" and (each := reduced(operands[0], "maximum")):
            return build.apply(self, name, each)
        if name in ("less", "less_equal", "greater", "greater_equal"):
            extremes = ("maximum", "minimum") if name.startswith("less") else ("minimum", "maximum")
            for side, combine in enumerate(extremes):
                if (each := reduced(operands[side], combine)) and uniform_value(operands[1 - side]) is not None:
                    return build.apply(self, name, *(each if n == side else x for n, x in enumerate(operands)))
        return reduced(condition, "minimum")

    def _transfer(self, op: ops.Transfer, x: Node) -> Node | None:
        """A second transfer to the same device joins the first, which keeps any `non_blocking`."""
        source = _viewed(x)
        if x.device != op.device or not isinstance(source.op, ops.Transfer):
            return None
        moved = self.add(replace(op, non_blocking=op.non_blocking or source.op.non_blocking), *source.inputs)
        return moved if source is x else self.add(x.op, moved)

    def _algebra(self, node: Node, name: str, *operands: Node) -> Node | None:
        kind = dtypes.kind(operands[-1].dtype)
        x, y = operands[0], operands[-1]
        if name == "where":
            chosen = uniform_value(x)
            if chosen is not None or _uncopied(operands[1]) is _uncopied(y):
                return self._same(node, operands[1] if chosen else y)
            return None
        if name in ("negative", "invert", "conjugate") and x.op == node.op:
            return self._same(node, x.inputs[0])
        if len(operands) != 2 or kind == "c":
            return None
        constant = uniform_value(y)
        if constant is None and name in ("add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"):
            x, constant = y, uniform_value(x)
        if constant is None:
            return None
        if _is_neutral(name, kind, constant):
            return self._same(node, x)
        x = x if x.shape == node.shape or name not in ("power", "divide") else build.broadcast(self, x, node.shape)
        if name == "multiply" and constant == 0 and kind != "f":
            return self._filled(node, 0)
        if name == "power":  # NumPy takes a square root, which differs at -0.0 and -inf, only for a scalar exponent
            return None if constant == 0.5 and y.shape else self._power(x, constant)
        if name == "divide" and np.isfinite(constant) and constant != 0:
            with np.errstate(all="ignore"):
                reciprocal = node.dtype.type(1) / constant
            exact = abs(math.frexp(constant)[0]) == 0.5 == abs(math.frexp(reciprocal)[0])
            if exact or (self.fast_math and np.isfinite(reciprocal)):
                return build.apply(self, "multiply", x, reciprocal)
        return None

    def _power(self, x: Node, exponent: Any) -> Node | None:
        """The exponents that NumPy treats specially, and whole powers by squaring."""
        is_float = dtypes.kind(x.dtype) == "f"
        if exponent == 0:
            return self._filled(x, 1)
        if is_float and exponent == 0.5:
            return build.apply(self, "sqrt", x)
        if is_float and exponent == -1:
            return build.apply(self, "divide", 1, x)
        if exponent < 0 or (is_float and exponent not in ((2,) if dtypes.is_half(x.dtype) else (2, 3, 4))):
            return None
        result = x
        for bit in bin(int(exponent))[3:]:
            result = build.apply(self, "multiply", result, result)
            if bit == "1":
                result = build.apply(self, "multiply", result, x)
        return result


def _is_neutral(name: str, kind: str, constant: Any) -> bool:
    """Whether `x name constant` is x. For floats x + 0.0 is not: it turns -0.0 into 0.0."""
    if name in ("multiply", "divide", "power") or (name == "floor_divide" and kind != "f"):
        return bool(constant == 1)
    if name in ("add", "subtract") and kind == "f":
        return bool(constant == 0 and np.signbit(constant) == (name == "add"))
    if name == "bitwise_and":
        return bool(np.invert(constant) == 0)
    return name in ("add", "subtract", "bitwise_or", "bitwise_xor", "left_shift", "right_shift") and constant == 0


def _uncopied(node: Node) -> Node:
    return node.inputs[0] if type(node.op) is ops.Copy else node


def _viewed(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, ops.View) else node


def _constant_value(node: Node) -> Any:
    source = _viewed(node).op
    if not isinstance(source, ops.Constant):
        return None
    return node.op.layout.of(source.value) if isinstance(node.op, ops.View) else source.value


def _is_window(value: Node, base: Node, layout: Any) -> bool:
    if value is base:
        return bool(layout.canonical() == contiguous(base.shape).canonical())
    return isinstance(value.op, ops.View) and value.inputs[0] is base and value.op.layout == layout.canonical()
