"""Scalar expressions over loop axes, as a DAG in which equal expressions are one object.

Besides the scalar functions, an expression's `op` is one of:

    const      attr: its bytes
    param      attr: the number of a scalar that the launch passes
    index      attr: an Index; args: the values of its Dynamic atoms
    load       attr: a buffer; args: an index. It reads the memory as it was before the kernel.
    guard      args: an index. True where that is at least zero.
    branch     args: condition, value, value. Loads under the untaken side must not happen.
    reduce     attr: how to combine; args: a value, combined over all the kernel's reduced axes
    scan       like reduce, but gives each running total
    cast, bitcast
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.scalar import FUNCTIONS

REDUCED = int("10" * 128, 2)  # the bits of all reduced axes; see Axis.bit
_serials = itertools.count()


class Expr:
    __slots__ = ("op", "dtype", "args", "attr", "axes", "stage", "serial")

    def __init__(self, op: str, dtype: DType, args: tuple[Expr, ...], attr: Any) -> None:
        self.op, self.dtype, self.args, self.attr, self.serial = op, dtype, args, attr, next(_serials)
        axes = stage = 0
        for arg in args:
            axes, stage = axes | arg.axes, max(stage, arg.stage)
        if op == "index":
            axes |= sum({atom.bit for atom in attr.variables() if isinstance(atom, Axis)})
        elif op == "axis":
            axes = attr.bit
        elif op == "reduce":
            axes, stage = axes & ~REDUCED, stage + 1
        elif op == "scan":
            axes |= REDUCED
        self.axes: int = axes  # the axes that it varies with
        self.stage: int = stage  # how many passes over the reduced axes must end before it is known

    @property
    def value(self) -> Any:
        return np.frombuffer(self.attr, self.dtype)[0]

    @property
    def cost(self) -> int:
        function = FUNCTIONS.get(self.op)
        return function.cost if function else int(bool(self.args) and self.op != "index")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.name} {self.value if self.op == 'const' else self.attr}>"


class Dynamic(Atom):
    """An int64 expression used in an index, with a range that its maker vouches for."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr, lo: int, hi: int) -> None:
        super().__init__((3, expr.serial, lo, hi), lo, hi)
        self.expr = expr

    def __repr__(self) -> str:
        return f"v{self.expr.serial}"


class Builder:
    """Makes expressions, and gives the same object for the same one."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Expr] = {}

    def make(self, op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
        if op == "guard" and args[0].op == "index":
            args = (self.index(args[0].attr.with_same_sign()),)
        if args and (folded := self._fold(op, args)):
            return folded
        key = (op, dtype, args, attr)
        expr = self._known.get(key)
        if expr is None:
            expr = self._known[key] = Expr(op, dtype, args, attr)
        return expr

    def _fold(self, op: str, args: tuple[Expr, ...]) -> Expr | None:
        """Resolves the conditions that an axis's range decides."""
        first = args[0]
        if op == "guard" and first.op == "index" and (first.attr.lo >= 0 or first.attr.hi < 0):
            return self.const(first.attr.lo >= 0, BOOL)
        if op in ("branch", "where") and (first.op == "const" or args[1] is args[2]):
            return args[1] if args[1] is args[2] or first.value else args[2]
        if op == "bitwise_and" and first.dtype == BOOL:
            for constant, other in (args, args[::-1]):
                if constant.op == "const":
                    return other if constant.value else constant
        return None

    def const(self, value: Any, dtype: DType) -> Expr:
        return self.make("const", dtype, (), np.array(value, dtype).tobytes())

    def index(self, index: Index) -> Expr:
        dynamic = [atom.expr for atom in index.variables() if isinstance(atom, Dynamic)]
        return self.make("index", I64, tuple(dynamic), index)

    def load(self, buffer: Any, index: Index) -> Expr:
        return self.make("load", buffer.dtype, (self.index(index),), buffer)

    def guard(self, index: Index) -> Expr:
        return self.make("guard", BOOL, (self.index(index),))

    def branch(self, condition: Expr, inside: Expr, outside: Expr) -> Expr:
        return self.make("branch", inside.dtype, (condition, inside, outside))

    def cast(self, x: Expr, dtype: DType) -> Expr:
        return x if x.dtype == dtype else self.make("cast", dtype, (x,))

    def bitcast(self, x: Expr, dtype: DType) -> Expr:
        return x if x.dtype == dtype else self.make("bitcast", dtype, (x,))

    def call(self, name: str, *operands: Any) -> Expr:
        """A scalar function. Python numbers take the dtype of the last expression among the operands."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expr))
        args = tuple([x if isinstance(x, Expr) else self.const(x, dtype) for x in operands])
        function = FUNCTIONS.get(name)
        return self.make(name, function.result(dtype) if function else dtype, args)

    def all(self, conditions: Iterable[Expr]) -> Expr:
        result = self.const(True, BOOL)
        for condition in conditions:
            result = self.call("bitwise_and", result, condition)
        return result


def in_order(roots: Iterable[Expr], enter: Callable[[Expr], Sequence[Expr]] | None = None) -> list[Expr]:
    """Everything that `roots` need, operands first. `enter` picks the operands to follow."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend([(arg, False) for arg in reversed(enter(expr) if enter else expr.args) if arg not in seen])
    return order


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
        if expr.op == "index":
            rebuilt = self.builder.index(expr.attr.substitute(self._atom))
        else:
            rebuilt = self.builder.make(expr.op, expr.dtype, tuple([self.new[arg] for arg in expr.args]), expr.attr)
        self.new[expr] = rebuilt = self.hook(rebuilt) if self.hook else rebuilt
        return rebuilt

    def run(self, exprs: Iterable[Expr]) -> dict[Expr, Expr]:
        for expr in exprs:
            self.visit(expr)
        return self.new
