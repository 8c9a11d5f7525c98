"""Chooses blocks for a kernel that must serve any shape, from so few that its source rarely changes."""

from __future__ import annotations

from fusee.backends.triton.blocks import Blocks, Side
from fusee.ir.index import Axis
from fusee.ir.kernel.kernel import Kernel, points, stride
from fusee.ir.plan.splitting import reduces_columns

BLOCK, WARPS = 1024, 4
TILE = 32  # the side of a square block
SHORT_ROW, LONG_ROW = 64, 2048  # where a reduction's block changes shape


def choose_bucket(kernel: Kernel) -> Blocks:
    if kernel.reduced:
        width = _reduced_width(kernel)
        return Blocks((Side(kernel.parallel, BLOCK // width), Side(kernel.reduced, width)), WARPS)
    if across := _transposed_axis(kernel):
        *others, last = kernel.axes
        rows = (*(axis for axis in others if axis != across), across)
        return Blocks((Side(rows, TILE), Side((last,), TILE)), WARPS)
    return Blocks((Side(kernel.axes, BLOCK),), WARPS) if kernel.axes else Blocks((Side((), 1),), 1)


def _reduced_width(kernel: Kernel) -> int:
    length = points(kernel.reduced)
    if kernel.parallel and (length <= SHORT_ROW or reduces_columns(kernel)):
        return TILE
    return BLOCK // WARPS if kernel.parallel and length <= LONG_ROW else BLOCK


def _transposed_axis(kernel: Kernel) -> Axis | None:
    """An axis along which something is contiguous that has a stride along the last."""
    if len(kernel.axes) < 2 or kernel.axes[-1].extent < TILE:
        return None
    strided = [address for address in kernel.addresses if stride(address, kernel.axes[-1]) is None]
    return next((axis for axis in kernel.axes[:-1] if any(stride(a, axis) in (1, -1) for a in strided)), None)
