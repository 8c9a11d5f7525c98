"""Reshapes a kernel's loops without changing what it computes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import I64
from fusee.ir.index import ZERO, Axis, Div, Index, Mod
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Apply, Expr, Guard, Reduce, index_of
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.targets.target import Target


def normalise(kernel: Kernel, builder: Builder, target: Target) -> Kernel:
    """Removes divisions from indices, merges axes that run as one, and unrolls tiny axes."""
    if kernel.shifts:
        return kernel
    kernel = _coalesce(without_divisions(kernel, builder, target), builder)
    if kernel.multiplies:
        return kernel
    while axis := next((a for a in reversed(kernel.axes) if _should_unroll(kernel, a, target)), None):
        kernel = _coalesce(_unroll(kernel, builder, axis), builder)
    return kernel


def without_divisions(kernel: Kernel, builder: Builder, target: Target) -> Kernel:
    for _ in range(target.most_cuts):
        free = [axis for axis in kernel.axes if axis not in kernel.limits]
        if not (cut := next((cut for cut in cuts(kernel.indices) if cut[0] in free), None)):
            break
        kernel = _cut(kernel, builder, *cut)
    return kernel


def guard_edges(kernel: Kernel) -> list[tuple[Axis, int]]:
    """For each guard on one parallel axis, the first coordinate at which its answer has changed."""
    edges = []
    for index in (index_of(expr.args[0]) for expr in kernel.exprs if isinstance(expr, Guard)):
        axis, scale = index.terms[0]
        if len(index.terms) == 1 and isinstance(axis, Axis) and not axis.reduced:
            edges.append((axis, -(index.offset // scale) if scale > 0 else index.offset // -scale + 1))
    return edges


def _indices(kernel: Kernel) -> list[Index]:
    return [part for index in kernel.indices for part in index.nested()]


def cuts(indices: Sequence[Index]) -> Iterator[tuple[Axis, int]]:
    """Axes that an index divides evenly, each with the extent of its inner piece."""
    atoms = [atom for index in indices for part in index.nested() for atom, _ in part.terms]
    for division in (atom for atom in atoms if isinstance(atom, (Div, Mod))):
        for axis, scale in division.operand.terms:
            if isinstance(axis, Axis) and sizes.always_divides(abs(scale), division.divisor):
                inner = division.divisor // abs(scale)
                if sizes.always_divides(inner, axis.extent) and 1 < inner < axis.extent:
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
    """Makes one axis of each run of axes along which every index moves as along one."""
    indices = _indices(kernel) if len(kernel.axes) > 1 else []
    groups: list[list[Axis]] = []
    for axis in kernel.axes:
        group = next((group for group in reversed(groups) if group[0].reduced == axis.reduced), None)
        is_fixed = group and kernel.limits.keys().isdisjoint([group[-1], axis])
        if group and is_fixed and all(index.stride(group[-1]) == index.stride(axis) * axis.extent for index in indices):
            group.append(axis)
        else:
            groups.append([axis])
    axes, mapping = [], dict[Axis, Index]()
    for number, group in enumerate(sorted(groups, key=lambda group: group[-1].number)):
        axes.append(Axis(number, points(group), group[0].reduced))
        mapping |= dict.fromkeys(group[:-1], ZERO) | {group[-1]: axes[-1].index}
    return kernel if tuple(axes) == kernel.axes else kernel.rewritten(builder, axes, mapping)


def _runs_down_stack(kernel: Kernel, axis: Axis, target: Target) -> bool:
    """Whether each step of a reduction has an arm of its own, so that unrolling removes the choice and adds no code."""
    guards = sum(isinstance(expr, Guard) and expr.axes == axis.bit for expr in kernel.exprs)
    if not axis.reduced or kernel.is_ordered or axis in kernel.limits or guards >= target.deepest_stack:
        return False
    return guards >= target.tiny_axis and sizes.always_equal(axis.extent, guards + 1)


def _should_unroll(kernel: Kernel, axis: Axis, target: Target) -> bool:
    if _runs_down_stack(kernel, axis, target):
        return True
    if sizes.is_open(axis.extent) and not (axis.reduced and kernel.rounds_totals and not kernel.is_ordered):
        return False
    if (
        axis in kernel.limits
        or axis.extent > target.tiny_axis
        or len(kernel.exprs) * axis.extent > target.most_unrolled
    ):
        return False
    if axis.reduced:
        return not kernel.is_ordered
    if len(kernel.axes) == 1 or len(kernel.stores) * axis.extent > target.most_unrolled_stores:
        return False
    if target.vectorises_one_axis and axis == kernel.axes[-1]:
        return True
    # Peeling removes such guards too, and writes one stream where unrolling would write several.
    if not target.peels_guards and any(isinstance(expr, Guard) and expr.axes == axis.bit for expr in kernel.exprs):
        return True
    return sum(expr.cost for expr in kernel.exprs if expr.axes and not expr.axes & axis.bit) > target.shared_cost


def unrolled(kernel: Kernel, builder: Builder) -> Kernel:
    """With as few axes left as can be."""
    for axis in reversed(kernel.axes):
        if axis not in kernel.limits and not sizes.is_open(axis.extent) and not (axis.reduced and kernel.is_ordered):
            kernel = _unroll(kernel, builder, axis)
    return kernel


def _unroll(kernel: Kernel, builder: Builder, axis: Axis) -> Kernel:
    extent = int(axis.extent) if any(store.combine for store in kernel.stores) else axis.extent
    copies = [Rewriter(builder, {axis: ZERO + step}) for step in steps_along(extent)]
    for expr in kernel.exprs:
        if isinstance(expr, Reduce) and axis.reduced:
            terms = [term_at(builder, expr.combine, copy.new[expr.args[0]], n, extent) for n, copy in enumerate(copies)]
            total = combined(builder, expr.combine, terms)
            if len(kernel.reduced) > 1:
                total = builder.add(expr.with_args((total,)))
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


def steps_along(extent: int) -> list[int]:
    """For unrolling. If the extent is open, any steps past its end repeat the last."""
    return [sizes.smallest(step, extent - 1) for step in range(sizes.most(extent))]


def term_at(builder: Builder, combine: str, term: Expr, step: int, extent: int) -> Expr:
    """A step past the end adds nothing."""
    if sizes.always_at_most(step + 1, extent):
        return term
    nothing = builder.const(dtypes.identity(combine, term.dtype), term.dtype)
    return builder.call("where", builder.call("less", step, builder.const(extent, I64)), term, nothing)


def combined(builder: Builder, combine: str, values: Sequence[Expr]) -> Expr:
    total = functools.reduce(functools.partial(builder.call, combine), values)
    # NumPy's sums start from +0.0, so they never give -0.0.
    may_be_minus_zero = combine == "add" and total.dtype.kind in "fc" and not any(map(_is_real_square, values))
    return builder.call("add", total, 0) if may_be_minus_zero else total


def _is_real_square(x: Expr) -> bool:
    return isinstance(x, Apply) and x.function == "multiply" and x.args[0] is x.args[1] and x.dtype.kind == "f"
