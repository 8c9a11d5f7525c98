"""Rewrites of a legalised kernel that only C needs."""

from __future__ import annotations

from fusee.ir.dtypes import F16, F32, I64
from fusee.ir.index import Atom, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr
from fusee.ir.kernel.kernel import Kernel

HIDDEN_ZERO = "hidden_zero"  # a variable whose value the compiler can't see


def rewritten_for_c(kernel: Kernel) -> Kernel:
    builder = Builder()

    def hidden(atom: Atom) -> Index | None:
        """gcc gathers with -1 for an index that it can trace to a true comparison, so the trail must end here."""
        if not (isinstance(atom, Dynamic) and atom.expr.axes):
            return None
        zero = builder.make("param", I64, (), HIDDEN_ZERO)
        return Dynamic(builder.call("bitwise_xor", atom.expr, zero), atom.lo, atom.hi).index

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
