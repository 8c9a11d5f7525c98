"""Reshapes a kernel's loops without changing what it computes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusee.ir.index import ZERO, Axis, Div, Index, Mod
from fusee.ir.kernel.expr import Builder, Expr, Rewriter
from fusee.ir.kernel.kernel import Kernel

TINY = 4  # an axis this short may be unrolled
UNROLLED_SIZE_LIMIT = 2000  # expressions


def normalise(kernel: Kernel, builder: Builder, unroll_innermost: bool, unroll: bool = True) -> Kernel:
    """Removes divisions from indices, merges axes that run as one, and unrolls tiny axes."""
    for _ in range(8):
        cut = next(_cuts(kernel), None)
        if cut is None:
            break
        kernel = _cut(kernel, builder, *cut)
    kernel = _coalesce(kernel, builder)
    while unroll and (axis := _axis_to_unroll(kernel, unroll_innermost)):
        kernel = _coalesce(_unroll(kernel, builder, axis), builder)
    return kernel


def _indices(kernel: Kernel) -> list[Index]:
    return [part for expr in kernel.exprs if expr.op == "index" for part in expr.attr.nested()]


def regroup(kernel: Kernel, builder: Builder, groups: Sequence[Sequence[Axis]]) -> Kernel:
    """Makes one axis of each group. Indices must already move along a group as along one axis."""
    axes, mapping = [], dict[Axis, Index]()
    for number, group in enumerate(groups):
        extent = functools.reduce(lambda total, axis: total * axis.extent, group, 1)
        axes.append(Axis(number, extent, group[0].reduced))
        mapping |= dict.fromkeys(group[:-1], ZERO) | {group[-1]: axes[-1].index}
    return kernel if tuple(axes) == kernel.axes else kernel.rewritten(builder, axes, mapping)


def _cuts(kernel: Kernel) -> Iterator[tuple[Axis, int]]:
    """Axes that an index divides evenly, each with the extent of its inner piece."""
    for index in _indices(kernel):
        for atom, _ in index.terms:
            if isinstance(atom, (Div, Mod)):
                for axis, scale in atom.operand.terms:
                    inner, rest = divmod(atom.divisor, abs(scale))
                    if isinstance(axis, Axis) and not rest and 1 < inner < axis.extent and axis.extent % inner == 0:
                        yield axis, inner


def _cut(kernel: Kernel, builder: Builder, axis: Axis, inner: int) -> Kernel:
    axes: list[Axis] = []
    mapping = {}
    for old in kernel.axes:
        if old == axis:
            axes += [Axis(len(axes), axis.extent // inner, axis.reduced), Axis(len(axes) + 1, inner, axis.reduced)]
            mapping[old] = axes[-2].index * inner + axes[-1].index
        else:
            axes.append(Axis(len(axes), old.extent, old.reduced))
            mapping[old] = axes[-1].index
    return kernel.rewritten(builder, axes, mapping)


def _coalesce(kernel: Kernel, builder: Builder) -> Kernel:
    indices = _indices(kernel) if len(kernel.axes) > 1 else []
    groups: list[list[Axis]] = []
    for axis in kernel.axes:
        group = next((group for group in reversed(groups) if group[0].reduced == axis.reduced), None)
        if group and all(index.stride(group[-1]) == index.stride(axis) * axis.extent for index in indices):
            group.append(axis)
        else:
            groups.append([axis])
    return regroup(kernel, builder, sorted(groups, key=lambda group: group[-1].number))


def _axis_to_unroll(kernel: Kernel, innermost: bool) -> Axis | None:
    for axis in reversed(kernel.axes):
        if axis.extent > TINY or len(kernel.exprs) * axis.extent > UNROLLED_SIZE_LIMIT:
            continue
        if axis.reduced:
            if not kernel.is_ordered:
                return axis
        elif len(kernel.axes) > 1:
            shared = sum(expr.cost for expr in kernel.exprs if expr.axes and not expr.axes & axis.bit)
            # A CPU cuts its loops at the guards anyway, and is quicker writing one stream than several.
            guarded = not innermost and any(expr.op == "guard" and expr.axes == axis.bit for expr in kernel.exprs)
            if guarded or shared > 6 or (innermost and axis == kernel.axes[-1]):
                return axis
    return None


def _unroll(kernel: Kernel, builder: Builder, axis: Axis) -> Kernel:
    copies = [Rewriter(builder, {axis: ZERO + step}) for step in range(axis.extent)]
    for expr in kernel.exprs:
        if expr.op == "reduce" and axis.reduced:
            total = combined(builder, expr.attr, [copy.new[expr.args[0]] for copy in copies])
            if len(kernel.reduced) > 1:
                total = builder.make("reduce", expr.dtype, (total,), expr.attr)
            for copy in copies:
                copy.new[expr] = total
        else:
            for copy in copies:
                copy.visit(expr)
    effects = [
        effect.rebuilt(copy.new)
        for effect in kernel.effects
        for copy in (copies if kernel.axes_of(effect) & axis.bit else copies[:1])
    ]
    return replace(kernel, axes=tuple(other for other in kernel.axes if other != axis), effects=tuple(effects))


def combined(builder: Builder, combine: str, values: Sequence[Expr]) -> Expr:
    total = functools.reduce(functools.partial(builder.call, combine), values)
    # NumPy's sums start from +0.0, so they never give -0.0.
    return builder.call("add", total, 0) if combine == "add" and total.dtype.kind in "fc" else total
