"""Rewrites of a legalised kernel that only C needs."""

from __future__ import annotations

from dataclasses import replace

from fusee.ir.dtypes import F16, F32, I64
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr, Rewriter, in_order
from fusee.ir.kernel.kernel import Kernel, stride

HIDDEN_ZERO = "hidden_zero"  # a variable whose value the compiler can't see


def _hidden(builder: Builder, value: Expr, lo: int, hi: int) -> Index:
    return Dynamic(builder.call("bitwise_xor", value, builder.make("param", I64, (), HIDDEN_ZERO)), lo, hi).index


def without_strided_masks(kernel: Kernel, vector: Axis | None) -> Kernel:
    """gcc can take interleaved loads under a condition for contiguous ones. It is shown them as gathers instead."""
    sides = [side for expr in kernel.exprs if expr.op == "branch" for side in expr.args[1:]]
    masked = [expr for expr in in_order(sides) if expr.op == "load" and expr.axes]
    strided = [load for load in masked if not (vector and stride(load.args[0], vector) in (-1, 0, 1))]
    if not strided:
        return kernel
    builder = Builder()
    rewriter = Rewriter(builder, {})
    for expr in kernel.exprs:
        new = rewriter.visit(expr)
        if expr in strided:
            address = new.args[0]
            hidden = builder.index(_hidden(builder, address, address.attr.lo, address.attr.hi))
            rewriter.new[expr] = builder.make("load", new.dtype, (hidden,), new.attr)
    return replace(kernel, effects=tuple(effect.rebuilt(rewriter.new) for effect in kernel.effects))


def rewritten_for_c(kernel: Kernel) -> Kernel:
    builder = Builder()

    def hidden(atom: Atom) -> Index | None:
        """gcc gathers with -1 for an index that it can trace to a true comparison, so the trail must end here."""
        return _hidden(builder, atom.expr, atom.lo, atom.hi) if isinstance(atom, Dynamic) and atom.expr.axes else None

    def rewrite(expr: Expr) -> Expr:
        if expr.op == "index" and expr.args:
            return builder.index(expr.attr.substitute(hidden))
        # Conversions are software, so a float16 that only passes from one operation to the next stays a float32.
        if (expr.op, expr.dtype) == ("cast", F32):
            half = expr.args[0]
            if (half.op, half.dtype) == ("cast", F16) and half.args[0].dtype == F32:
                return builder.make("round_to_f16", F32, half.args)
        return expr

    is_affected = any(expr.dtype == F16 or (expr.op == "index" and expr.args) for expr in kernel.exprs)
    return kernel.rewritten(builder, kernel.axes, {}, rewrite) if is_affected else kernel
