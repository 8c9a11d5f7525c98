"""Makes and rewrites expressions, so that equal ones are one object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fusee.ir import sizes
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.index import ZERO, Atom, Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import (
    Apply,
    Bitcast,
    Branch,
    Cast,
    Const,
    Dynamic,
    Expr,
    Expression,
    Guard,
    IndexValue,
    Load,
    Shifted,
    in_order,
    varying_parts,
)
from fusee.ir.scalar import FUNCTIONS


class Builder:
    def __init__(self) -> None:
        self._known: dict[object, Expr] = {}

    def add(self, expr: Expr) -> Expr:
        """The one object that stands for `expr`."""
        if expr.args:
            expr = self.folded(expr)
        return self._known.setdefault(expr.key, expr)

    def folded(self, expr: Expr) -> Expr:
        """Resolves the conditions that an axis's range decides."""
        first = expr.args[0]
        if isinstance(expr, Guard) and isinstance(first, IndexValue):
            index = first.index.with_same_sign()
            if index.lo >= 0 or index.hi < 0:
                return self.const(index.lo >= 0, BOOL)
            return Guard(BOOL, (self.index(index),))
        if isinstance(expr, Shifted) and not first.axes:
            return first
        function = expr.function if isinstance(expr, Apply) else None
        if function == "where" or isinstance(expr, Branch):
            _, if_true, if_false = expr.args
            if if_true is if_false:
                return if_true
            if isinstance(first, Const):
                return if_true if first.value else if_false
        if function == "where" and expr.dtype == BOOL:
            if [arg.value for arg in expr.args[1:] if isinstance(arg, Const)] == [True, False]:
                return first
        if function == "bitwise_and" and expr.dtype == BOOL:
            for constant, other in (expr.args, expr.args[::-1]):
                if isinstance(constant, Const):
                    return other if constant.value else constant
        return expr

    def const(self, value: Any, dtype: DType) -> Expr:
        if sizes.is_open(value):
            return self.cast(self.index(ZERO + value), dtype)
        return self.add(Const(dtype, (), np.array(value, dtype).tobytes()))

    def index(self, index: Index) -> Expr:
        dynamic = [atom.expr for atom in index.variables() if isinstance(atom, Dynamic)]
        return self.add(IndexValue(I64, tuple(dynamic), index))

    def load(self, buffer: Buffer, index: Index) -> Expr:
        return self.add(Load(buffer.dtype, (self.index(index),), buffer))

    def guard(self, index: Index) -> Expr:
        return self.add(Guard(BOOL, (self.index(index),)))

    def branch(self, condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
        return self.add(Branch(if_true.dtype, (condition, if_true, if_false)))

    def cast(self, x: Expr, dtype: DType) -> Expr:
        return x if x.dtype == dtype else self.add(Cast(dtype, (x,)))

    def bitcast(self, x: Expr, dtype: DType) -> Expr:
        return x if x.dtype == dtype else self.add(Bitcast(dtype, (x,)))

    def call(self, name: str, *operands: Any) -> Expr:
        """A scalar function. Python numbers take the dtype of the last expression among the operands."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expression))
        args: tuple[Any, ...] = tuple([x if isinstance(x, Expression) else self.const(x, dtype) for x in operands])
        function = FUNCTIONS.get(name)
        return self.add(Apply(function.result(dtype) if function else dtype, args, name))

    def all(self, conditions: Iterable[Expr]) -> Expr:
        result = self.const(True, BOOL)
        for condition in conditions:
            result = self.call("bitwise_and", result, condition)
        return result


class Rewriter:
    """Rebuilds expressions with some axes replaced. `hook` may replace each rebuilt expression."""

    def __init__(
        self, builder: Builder, axes: Mapping[Axis, Index], hook: Callable[[Expr], Expr] | None = None
    ) -> None:
        self.builder, self.axes, self.hook = builder, axes, hook
        self.new: dict[Expr, Expr] = {}

    def _atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, Dynamic):
            expr = self.new[atom.expr]
            return None if expr is atom.expr else Dynamic(expr, atom.lo, atom.hi).index
        return self.axes.get(atom) if isinstance(atom, Axis) else None

    def visit(self, expr: Expr) -> Expr:
        """Rebuilds one expression, whose operands have been visited."""
        if isinstance(expr, IndexValue):
            rebuilt = self.builder.index(expr.index.substitute(self._atom))
        else:
            rebuilt = self.builder.add(expr.with_args(tuple([self.new[arg] for arg in expr.args])))
        self.new[expr] = rebuilt = self.hook(rebuilt) if self.hook else rebuilt
        return rebuilt

    def run(self, exprs: Iterable[Expr]) -> dict[Expr, Expr]:
        for expr in exprs:
            self.visit(expr)
        return self.new


def replaced(builder: Builder, root: Expr, new: Mapping[Expr, Expr]) -> Expr:
    """With some of the parts that vary along an inner axis replaced."""
    rewriter = Rewriter(builder, {})
    rewriter.new = {expr: expr for expr in in_order([root])} | dict(new)
    return rewriter.run(expr for expr in varying_parts([root]) if expr not in new)[root]
