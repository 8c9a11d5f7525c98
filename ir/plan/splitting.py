"""Splits a long reduction that has too few rows to keep the machine busy into two kernels."""

from __future__ import annotations

from dataclasses import replace

from fusee.ir.dtypes import I64
from fusee.ir.index import Axis, flatten
from fusee.ir.kernel.expr import REDUCED, Builder, Expr, Rewriter, in_order
from fusee.ir.kernel.kernel import Kernel, Split, Store, points, stride
from fusee.ir.plan.steps import Buffer
from fusee.ir.plan.target import Target


def reduces_columns(kernel: Kernel) -> bool:
    """Whether more of what the passes touch is contiguous along the last parallel axis than along a reduced one."""
    if not kernel.parallel or not kernel.reduced:
        return False
    addresses = [address for address in kernel.addresses if address.axes & REDUCED]
    reach = {address: points([axis for axis in kernel.axes if address.axes & axis.bit]) for address in addresses}
    across, along = (
        sum(reach[address] for address in addresses if stride(address, axis) in (1, -1))
        for axis in (kernel.parallel[-1], kernel.reduced[-1])
    )
    return across > along and (across >= kernel.size or not along)


def _pieces(kernel: Kernel, columns: int) -> tuple[int, int]:
    """How many independent pieces of work the kernel has, and the elements in each."""
    rows = points(kernel.parallel)
    pieces = -(-rows // columns) if reduces_columns(kernel) else rows
    return pieces, kernel.size // pieces


def starves(kernel: Kernel, target: Target) -> bool:
    """Whether the kernel is so short of parallel work that being able to split it beats fusing it further."""
    pieces, work = _pieces(kernel, 32)
    return pieces < target.parallelism // 16 and work > 16 * target.piece


def is_single_pass(kernel: Kernel) -> bool:
    """Whether nothing that runs along the reduced axes waits for a reduction."""
    inner = [operand for effect in kernel.effects if kernel.axes_of(effect) & REDUCED for operand in effect.operands]
    return not any(expr.stage for expr in inner) and not any(expr.stage > 1 for expr in kernel.exprs)


def split(kernel: Kernel, builder: Builder, target: Target, device: str) -> tuple[Kernel, Kernel] | None:
    """A kernel that reduces each part into a buffer, and one that combines the parts and finishes."""
    if not kernel.reduced or kernel.size < 4 * target.piece:
        return None
    pieces, work = _pieces(kernel, target.columns)
    wanted = min(-(-target.parallelism // pieces), work // target.piece)
    # The parts of an outer axis are the longer runs of memory.
    axis = next((outer for outer in kernel.reduced[:-1] if outer.extent >= 2 * wanted), None)
    if axis is None:
        axis = max(kernel.reduced, key=lambda each: each.extent)
        wanted = min(wanted, axis.extent // 32)
    if wanted < 4 or kernel.is_ordered or not is_single_pass(kernel):
        return None
    length = 1 << (-(-axis.extent // wanted) - 1).bit_length()
    count = -(-axis.extent // length)
    by_column = reduces_columns(kernel)

    part = Axis(0, count)
    shifted = {old: Axis(old.number + 1, length if old == axis else old.extent, old.reduced) for old in kernel.axes}
    mapping = {old: new.index for old, new in shifted.items()} | {axis: part.index * length + shifted[axis].index}
    first = Rewriter(builder, mapping).run(kernel.exprs)
    effects = [effect.rebuilt(first) for effect in kernel.effects if kernel.axes_of(effect) & REDUCED]

    def address(row: list[Axis], parts: Axis) -> Expr:
        axes = [parts, *row] if by_column else [*row, parts]
        return builder.index(flatten([each.index for each in axes], [each.extent for each in axes]))

    parts = Axis(kernel.axes[-1].number + 1, count, reduced=True)
    second = Rewriter(builder, {})
    for expr in kernel.exprs:
        if expr.op == "reduce":
            partial = Buffer(expr.dtype, points(kernel.parallel) * count, device)
            effects.append(Store(partial, address([shifted[old] for old in kernel.parallel], part), first[expr]))
            loaded = builder.load(partial, address(list(kernel.parallel), parts).attr)
            second.new[expr] = builder.make("reduce", expr.dtype, (loaded,), expr.attr)
    finishing = [effect for effect in kernel.effects if not kernel.axes_of(effect) & REDUCED]
    roots = [operand for effect in finishing for operand in effect.operands]
    second.run(expr for expr in in_order(roots, lambda e: () if e.op == "reduce" else e.args) if expr.op != "reduce")

    ragged = Split(part, shifted[axis], builder.const(axis.extent, I64)) if count * length > axis.extent else None
    axes = (parts, *kernel.parallel) if by_column else (*kernel.parallel, parts)
    return (
        replace(kernel, axes=(part, *shifted.values()), effects=tuple(effects), split=ragged),
        replace(kernel, axes=axes, effects=tuple(effect.rebuilt(second.new) for effect in finishing)),
    )
