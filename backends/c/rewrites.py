"""Rewrites of a legalised kernel that only C needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fusee.backends.c.ranges import fits, ranges
from fusee.backends.text import power_of_two
from fusee.ir.dtypes import F16, F32, I32, I64, U64
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr, Rewriter, in_order
from fusee.ir.kernel.kernel import Kernel, points, stride

HIDDEN_ZERO = "hidden_zero"  # a variable whose value the compiler can't see


def _opaque(builder: Builder, integer: Expr) -> Expr:
    zero = builder.cast(builder.make("param", I64, (), HIDDEN_ZERO), integer.dtype)
    return builder.call("bitwise_xor", integer, zero)


def _hidden(builder: Builder, value: Expr, lo: int, hi: int) -> Index:
    held = I32 if fits((lo, hi), I32) else I64  # a gather takes twice as many narrow indices at a time
    return Dynamic(builder.cast(_opaque(builder, builder.cast(value, held)), I64), lo, hi).index


def _replacing(kernel: Kernel, chosen: set[Expr], replacement: Callable[[Builder, Expr], Expr]) -> Kernel:
    if not chosen:
        return kernel
    rewriter = Rewriter(Builder(), {})
    for expr in kernel.exprs:
        new = rewriter.visit(expr)
        if expr in chosen:
            rewriter.new[expr] = replacement(rewriter.builder, new)
    return replace(kernel, effects=tuple(effect.rebuilt(rewriter.new) for effect in kernel.effects))


def without_strided_masks(kernel: Kernel, vector: Axis | None) -> Kernel:
    """gcc can take interleaved loads under a condition for contiguous ones. It is shown them as gathers instead."""
    sides = [side for expr in kernel.exprs if expr.op == "branch" for side in expr.args[1:]]
    masked = [expr for expr in in_order(sides) if expr.op == "load" and expr.axes]
    strided = {load for load in masked if not (vector and stride(load.args[0], vector) in (-1, 0, 1))}

    def gathered(builder: Builder, load: Expr) -> Expr:
        address = load.args[0]
        hidden = builder.index(_hidden(builder, address, address.attr.lo, address.attr.hi))
        return builder.make("load", load.dtype, (hidden,), load.attr)

    return _replacing(kernel, strided, gathered)


def without_long_shuffles(kernel: Kernel, vector: Axis) -> Kernel:
    """Where loads share a stride that is a power of two, gcc reads everything between them and shuffles that.

    For two columns of a wide matrix this takes a minute to compile and runs ten times slower, so it gets no constant.
    """
    steps = {load: abs(stride(load.args[0], vector) or 0) for load in kernel.loads}
    sharing = Counter((load.attr, step) for load, step in steps.items())

    def is_wasteful(load: Expr, step: int) -> bool:  # two instructions for each vector, against one for each lane
        count = sharing[load.attr, step]
        return count > 1 and step == power_of_two(step) and 2 * step > count * 64 // load.dtype.itemsize

    def with_hidden_stride(builder: Builder, load: Expr) -> Expr:
        index: Index = load.args[0].attr
        step = index.stride(vector)
        moved = builder.call("multiply", builder.index(vector.index), _opaque(builder, builder.const(step, I64)))
        along = vector.index * step
        address = builder.index(index - along + Dynamic(moved, along.lo, along.hi).index)
        return builder.make("load", load.dtype, (address,), load.attr)

    return _replacing(kernel, {load for load, step in steps.items() if is_wasteful(load, step)}, with_hidden_stride)


def _with_narrow_sums(kernel: Kernel) -> Kernel:
    """NumPy sums every integer in 64 bits. Where no total can need more than 32, half as many vectors do."""
    sums = [e for e in kernel.exprs if e.op == "reduce" and e.attr == "add" and e.dtype in (I64, U64)]
    spans, terms = ranges(kernel) if sums else {}, points(kernel.reduced)

    def narrowed(builder: Builder, total: Expr) -> Expr:
        return builder.cast(builder.make("reduce", I32, (builder.cast(total.args[0], I32),), "add"), total.dtype)

    return _replacing(kernel, {e for e in sums if fits([end * terms for end in spans[e.args[0]]], I32)}, narrowed)


def _with_true_round_trips(kernel: Kernel) -> Kernel:
    """gcc 12 takes a float's trip through an integer for `trunc`, which would leave -0.5 as -0.0."""

    def converts(expr: Expr, source: str, target: str) -> bool:
        return expr.op == "cast" and expr.args[0].dtype.kind in source and expr.dtype.kind in target

    returning = [expr.args[0] for expr in kernel.exprs if converts(expr, "iu", "f")]
    integers = in_order(returning, lambda expr: expr.args if expr.dtype.kind in "iu" and expr.op != "load" else ())
    return _replacing(kernel, {expr for expr in integers if converts(expr, "f", "iu")}, _opaque)


def rewritten_for_c(kernel: Kernel) -> Kernel:
    kernel, builder = _with_true_round_trips(_with_narrow_sums(kernel)), Builder()

    def hidden(atom: Atom) -> Index | None:
        """gcc gathers with -1 for an index that it can trace to a true comparison, so the trail must end here."""
        return _hidden(builder, atom.expr, atom.lo, atom.hi) if isinstance(atom, Dynamic) and atom.expr.axes else None

    def rewrite(expr: Expr) -> Expr:
        if expr.op == "index" and expr.args:
            return builder.index(expr.attr.substitute(hidden))
        # A conversion cuts the vector loop, so a float16 that only passes between operations stays a float32.
        if (expr.op, expr.dtype) == ("cast", F32):
            half = expr.args[0]
            if (half.op, half.dtype) == ("cast", F16) and half.args[0].dtype == F32:
                return builder.make("round_to_f16", F32, half.args)
        return expr

    is_affected = any(expr.dtype == F16 or (expr.op == "index" and expr.args) for expr in kernel.exprs)
    return kernel.rewritten(builder, kernel.axes, {}, rewrite) if is_affected else kernel
