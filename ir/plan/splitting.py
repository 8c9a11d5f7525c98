"""Splits a long reduction that has too few rows to keep the machine busy into two kernels.

The first reduces each part of the axes into a buffer. The second combines the parts, and finishes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.dtypes import I64
from fusee.ir.index import Axis, Index, flatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import REDUCED, Reduce, in_order
from fusee.ir.kernel.kernel import Kernel, Split, Store, bits, operands, points
from fusee.ir.plan.launches import normalised
from fusee.ir.plan.steps import Launch, Plan, Step
from fusee.ir.plan.versions import Read, Use, Version, Write
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.target import Target


class _Cut(NamedTuple):
    whole: Sequence[Axis]  # outer axes, of which each step is a part
    axis: Axis
    length: int  # of its parts


def split_long_reductions(plan: Plan) -> None:
    for body in plan.all_bodies:
        body.steps = [part for step in body.steps for part in _parts(step, plan)]


def starves(kernel: Kernel, target: Target) -> bool:
    """Whether the kernel is so short of parallel work that being able to split it beats fusing it further."""
    pieces = _pieces(kernel, target, target.fewest_columns)
    return (
        not kernel.limits
        and kernel.size // pieces > target.starved_by * target.piece
        and pieces < target.parallelism // target.starved_by
    )


def _pieces(kernel: Kernel, target: Target, columns: int) -> int:
    """How many independent pieces of work the kernel has."""
    return -(-points(kernel.parallel) // _rows_together(kernel, target, columns))


def _rows_together(kernel: Kernel, target: Target, columns: int) -> int:
    """In one piece. Over all pairs, rows in neighbouring lanes share each load."""
    if kernel.reduces_columns or kernel.interleaves_rows(target.fewest_columns):
        *stacked, across = kernel.parallel
        is_one_matrix = stacked and not target.pieces_span_stacks and across.extent > target.fewest_columns
        return sizes.smallest(columns, across.extent) if is_one_matrix else columns
    swept = [address for address in kernel.addresses if address.axes & REDUCED]
    is_over_pairs = bool(kernel.parallel) and not any(address.axes & bits(kernel.parallel) for address in swept)
    return target.fewest_columns if target.vectorises_one_axis and is_over_pairs and not kernel.multiplies else 1


def _parts(step: Step, plan: Plan) -> list[Step]:
    if not isinstance(step, Launch) or not (cut := _choose_cut(step.kernel, plan.options.target(step.device))):
        return [step]
    halves = _Halves(step.kernel, cut, plan.builder, step.device)
    step.kernel = halves.first()
    second = normalised(halves.second(), plan, step.device)
    if not second.effects:
        return [step]
    note = "combines the parts of a long reduction that was split across the machine"
    finish = Launch(second, step.device, lines=step.lines, notes=[note])
    step.uses, finish.uses = _divided(step.uses, step.writes, [Version(b) for b in halves.partials.values()])
    return [step, finish]


def _choose_cut(kernel: Kernel, target: Target) -> _Cut | None:
    if not kernel.reduced or kernel.is_ordered or not kernel.is_single_sweep:
        return None
    if kernel.limits and not (target.splits_over_capacity and list(kernel.limits) == [kernel.reduced[0]]):
        return None
    if points(kernel.reduced) * _rows_together(kernel, target, target.columns) < target.fewest_parts * target.piece:
        return None
    if kernel.size < target.fewest_parts * target.piece:
        return None
    pieces = _pieces(kernel, target, target.columns)
    wanted = sizes.smallest(-(-target.parallelism // pieces), kernel.size // pieces // target.piece)
    if wanted < target.fewest_parts:
        return None
    # The parts of an outer axis are the longer runs of memory.
    axes, whole = list(kernel.limits) or list(kernel.reduced), []
    while axes[1:] and axes[0].extent < wanted:
        whole.append(axes.pop(0))
        wanted = -(-wanted // whole[-1].extent)
    if not axes[1:]:
        wanted = sizes.largest(1, sizes.smallest(wanted, axes[0].extent // target.shortest_part))
    if points(whole) * wanted < target.fewest_parts:
        return None
    return _Cut(whole, axes[0], sizes.largest(2, power_of_two(-(-axes[0].extent // wanted))))


class _Halves:
    def __init__(self, kernel: Kernel, cut: _Cut, builder: Builder, device: str) -> None:
        self.kernel, self.builder = kernel, builder
        self.whole, self.axis, self.length = cut
        self.pieces = -(-self.axis.extent // self.length)  # of that axis
        self.count = self.pieces * points(self.whole)
        self.by_column = kernel.reduces_columns
        size = points(kernel.parallel) * self.count
        self.partials = {reduction: Buffer(reduction.dtype, size, device) for reduction in kernel.reductions}

    def _loops(self, row: Sequence[Axis], *parts: Axis) -> tuple[Axis, ...]:
        return (*parts, *row) if self.by_column else (*row, *parts)

    def _position(self, row: Sequence[Axis], *parts: Axis) -> Index:
        axes = self._loops(row, *parts)
        return flatten([axis.index for axis in axes], [axis.extent for axis in axes])

    def first(self) -> Kernel:
        kernel, axis, builder = self.kernel, self.axis, self.builder
        outer = {old: Axis(number, old.extent) for number, old in enumerate(self.whole)}
        part, others = Axis(len(outer), self.pieces), [old for old in kernel.axes if old not in outer]
        shifted = {
            old: Axis(number, self.length if old == axis else old.extent, old.reduced)
            for number, old in enumerate(others, len(outer) + 1)
        }
        mapping = {old: new.index for old, new in (outer | shifted).items()}
        mapping[axis] += part.index * self.length
        new = Rewriter(builder, mapping).run(kernel.exprs)
        effects = [effect.rebuilt(new) for effect in kernel.swept_effects]
        address = builder.index(self._position([shifted[old] for old in kernel.parallel], *outer.values(), part))
        effects += [Store(partial, address, new[reduction]) for reduction, partial in self.partials.items()]
        limit = kernel.limits.get(axis)
        assert not isinstance(limit, int), "only a shared kernel has an argument for a limit"
        is_even = not limit and sizes.always_divides(self.length, axis.extent)
        split = None if is_even else Split(part, shifted[axis], builder.const(axis.extent, I64), limit)
        return replace(
            kernel, axes=(*outer.values(), part, *shifted.values()), effects=tuple(effects), split=split, limits={}
        )

    def second(self) -> Kernel:
        kernel, builder = self.kernel, self.builder
        parts = Axis(kernel.axes[-1].number + 1, self.count, reduced=True)
        rewriter = Rewriter(builder, {})
        for reduction, partial in self.partials.items():
            loaded = builder.load(partial, self._position(kernel.parallel, parts))
            rewriter.new[reduction] = builder.add(reduction.with_args((loaded,)))
        needed = in_order(operands(kernel.row_effects), lambda expr: () if isinstance(expr, Reduce) else expr.args)
        new = rewriter.run(expr for expr in needed if not isinstance(expr, Reduce))
        effects = tuple(effect.rebuilt(new) for effect in kernel.row_effects)
        return replace(kernel, axes=self._loops(kernel.parallel, parts), effects=effects, limits={})


def _divided(uses: list[Use], early: Sequence[Buffer], partials: Sequence[Version]) -> tuple[list[Use], list[Use]]:
    """The uses of each half. The second finds the buffers that the first stores to, `early`, in their last version."""
    last = {use.version.buffer: use.version for use in uses if isinstance(use, Write) and use.version.buffer in early}
    second: list[Use] = [Read(version) for version in [*partials, *last.values()]]
    second += [use for use in uses if use.version.buffer not in last]
    second += [Write(version, over=version) for version in last.values()]
    return [*uses, *map(Write, partials)], second
