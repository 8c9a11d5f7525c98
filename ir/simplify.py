"""Constant folding, exact algebraic rewrites, CSE and dead-code removal, in one pass.

Every rewrite gives the same bits for every input, NaN payloads aside. The one exception is a small
whole power of a float, which becomes multiplications within the 4 ULP that `power` is allowed.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.control import Checkpoint
from fusee.ir.errors import DeviceAssertionError
from fusee.ir.graph import NOTHING, Graph, Node, Op
from fusee.ir.interpreter import evaluate
from fusee.ir.layout import contiguous
from fusee.ir.prune import prune

# A fold makes no constant larger than this, unless an operand was already as large.
FOLD_LIMIT = 64
_COMMUTATIVE = ("add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")


def simplify(graph: Graph, fast_math: bool = False) -> Graph:
    result = prune(_simplified(graph, fast_math))
    result.writes = {position: node for position, node in result.writes.items() if node is not result.inputs[position]}
    return result


def _simplified(graph: Graph, fast_math: bool) -> Graph:
    return graph.rebuild(SimplifyingGraph(fast_math)).remove_dead_nodes()


def uniform_value(node: Node) -> Any:
    """The constant that every element of `node` equals, or None."""
    while node.op.only_renames:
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
        regions = [_simplified(region, self.fast_math) for region in op.regions]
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
            return self.add(ops.Empty(node.type) if sizes.is_open(*node.shape) else ops.Constant(np.empty(*node.type)))
        if isinstance(op, (ops.Elementwise, ops.Cast, ops.Copy)):
            values = [uniform_value(x) for x in inputs]
            if all(value is not None for value in values):
                return self._filled(node, evaluate(node, [np.asarray(value) for value in values]))
        if isinstance(op, ops.View) and (node.size > 1 or node.shape):
            return None  # a view of a constant is free, and shows its structure
        return self._evaluated(node)

    def _evaluated(self, node: Node) -> Node | None:
        if sizes.is_open(node.size, *(x.size for x in node.inputs), *vars(node.op).values()):
            return None
        constants = [_constant_value(x) for x in node.inputs]
        if any(value is None for value in constants):
            return None
        limit = max(FOLD_LIMIT, *(_viewed(x).size for x in node.inputs))
        if any(x.size > limit for x in (node, *node.inputs)):
            return None
        if isinstance(node.op, ops.Update) and node.size > FOLD_LIMIT:
            return None
        return self.add(ops.Constant(np.array(evaluate(node, constants))))

    def _rewrite(self, node: Node) -> Node | None:
        inputs = node.inputs
        match op := node.op:
            case ops.Elementwise():
                return self._algebra(node, op.function.name, *inputs)
            case ops.Cast() if op.dtype == inputs[0].dtype:
                return self._same(node, inputs[0])
            case ops.StopGradient() | ops.ValuedAs():
                return self._same(node, inputs[0])
            case ops.Scale():
                return self._scale(op.function, *inputs)
            case ops.View():
                return self._view(op, *inputs)
            case ops.Gather() if op.layout.size == 0:
                return self._filled(node, 0)  # its bounds check always fails
            case ops.Update() if _changes_nothing(op, *inputs):
                return inputs[0]
            case ops.Concatenate():
                return self._concatenate(node, op)
            case ops.Reduce():
                return self._reduce(node, op, *inputs)
            case ops.Cumulative() if node.shape[op.axis] == 1:
                return self._same(node, inputs[0])
            case ops.Matmul():
                return self._matmul(node, *inputs)
            case ops.Transfer():
                return self._transfer(op, *inputs)
            case ops.Assert():
                return self._assert(op, *inputs)
        return None

    def _scale(self, function: str, cotangent: Node, factor: Node) -> Node:
        plain, constant = build.apply(self, function, cotangent, factor), uniform_value(factor)
        if constant is not None and np.isfinite(constant) and constant != 0:
            return plain
        return build.apply(self, "where", build.apply(self, "equal", cotangent, 0), 0, plain)

    def _view(self, op: ops.View, x: Node) -> Node | None:
        if sizes.always_same(op.layout.shape, x.shape) and op.layout.is_whole(x.shape):
            return x
        if isinstance(x.op, ops.View) and (direct := op.layout.within(x.op.layout)):
            return build.view(self, x.inputs[0], direct)
        return None

    def _concatenate(self, node: Node, op: ops.Concatenate) -> Node | None:
        parts = [x for x in node.inputs if x.size]
        if len(parts) == 1:
            return self._same(node, parts[0])
        return build.concatenate(self, parts, op.axis) if len(parts) < len(node.inputs) else None

    def _reduce(self, node: Node, op: ops.Reduce, x: Node) -> Node | None:
        if x.size == 0:
            return self._filled(node, dtypes.identity(op.combine, node.dtype))
        if x.size != node.size:
            return None
        alone = build.reshape(self, x, node.shape)
        return build.apply(self, "add", alone, 0) if op.combine == "add" else self._same(node, alone)

    def _matmul(self, node: Node, a: Node, b: Node) -> Node | None:
        if a.size == 0:
            return self._filled(node, 0)
        if a.shape[-1] == 1:  # an outer product, which fuses
            product = build.apply(self, "multiply", *(build.broadcast(self, x, node.shape) for x in (a, b)))
            return build.apply(self, "add", product, 0)
        return None

    def _assert(self, op: ops.Assert, condition: Node, *reported: Node) -> Node | None:
        if not reported and type(op) is ops.Assert and not condition.shape and (each := self._for_each(condition)):
            return self.add(op, each)
        passes = _constant_value(condition)
        # A user's assertion stays even if it is known to pass, unless it has no elements to check.
        is_needless = op.error is not DeviceAssertionError and passes is not None and passes.all()
        return condition if condition.size == 0 or is_needless else None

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
        x, y = operands[0], operands[-1]
        if name == "where":
            return self._where(node, *operands)
        if name in ("negative", "invert", "conjugate") and x.op == node.op:
            return self._same(node, x.inputs[0])
        if len(operands) != 2 or y.dtype.kind == "c":
            return None
        if uniform_value(y) is None and name in _COMMUTATIVE:
            x, y = y, x
        return None if uniform_value(y) is None else self._with_constant(node, name, x, y)

    def _where(self, node: Node, condition: Node, if_true: Node, if_false: Node) -> Node | None:
        chosen = uniform_value(condition)
        if chosen is None and _uncopied(if_true) is not _uncopied(if_false):
            return None
        return self._same(node, if_true if chosen else if_false)

    def _with_constant(self, node: Node, name: str, x: Node, uniform: Node) -> Node | None:
        kind, constant = dtypes.kind(uniform.dtype), uniform_value(uniform)
        if _is_neutral(name, kind, constant):
            return self._same(node, x)
        if name in ("multiply", "bitwise_and") and constant == 0 and kind != "f":
            return self._filled(node, 0)
        if name not in ("power", "divide"):
            return None
        x = x if x.shape == node.shape else build.broadcast(self, x, node.shape)
        if name == "divide":
            return self._quotient(x, constant)
        # NumPy takes a square root, which differs at -0.0 and -inf, only for a scalar exponent.
        return None if constant == 0.5 and uniform.shape else self._power(x, constant)

    def _quotient(self, x: Node, divisor: Any) -> Node | None:
        if not np.isfinite(divisor) or divisor == 0:
            return None
        with np.errstate(all="ignore"):
            reciprocal = x.dtype.type(1) / divisor
        is_exact = abs(math.frexp(divisor)[0]) == 0.5 == abs(math.frexp(reciprocal)[0])
        is_allowed = is_exact or (self.fast_math and np.isfinite(reciprocal))
        return build.apply(self, "multiply", x, reciprocal) if is_allowed else None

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


def _changes_nothing(op: ops.Update, base: Node, value: Node, *indices: Node) -> bool:
    """As in `x[1:] += 1`, which assigns x[1:] to itself afterwards."""
    return op.layout.size == 0 or value.size == 0 or (not indices and _is_window(value, base, op.layout))


def _is_window(value: Node, base: Node, layout: Any) -> bool:
    if value is base:
        return bool(layout.canonical() == contiguous(base.shape).canonical())
    return isinstance(value.op, ops.View) and value.inputs[0] is base and value.op.layout == layout.canonical()
