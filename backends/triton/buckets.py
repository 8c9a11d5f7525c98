"""Chooses the block for an eager operation, from so few that a new shape rarely compiles."""

from __future__ import annotations

from fusee.backends.triton.blocks import Blocks, Side, transposing_axes
from fusee.ir.index import Axis
from fusee.ir.kernel.kernel import Kernel, is_contiguous, points
from fusee.ir.targets.gpu import WARP, Gpu


def choose_bucket(kernel: Kernel, gpu: Gpu) -> Blocks:
    warps = gpu.threads // WARP
    if kernel.reduced:
        length = _reduced_length(kernel, gpu)
        return Blocks((Side(kernel.parallel, gpu.bucket_points // length), Side(kernel.reduced, length)), warps)
    if not kernel.axes:
        return Blocks((Side((), 1),), 1)
    if across := _transposed_axis(kernel, gpu):
        sides = transposing_axes(kernel.axes, (across,), kernel.axes[-1:])
        return Blocks(tuple(Side(axes, gpu.bucket_tile) for axes in sides), warps)
    return Blocks((Side(kernel.axes, gpu.bucket_points),), warps)


def _reduced_length(kernel: Kernel, gpu: Gpu) -> int:
    length = points(kernel.reduced)
    if kernel.parallel and (length <= gpu.bucket_short_row or kernel.reduces_columns):
        return gpu.bucket_tile
    if kernel.parallel and length <= gpu.bucket_long_row:
        return gpu.bucket_points * WARP // gpu.threads  # a row for each warp
    return gpu.bucket_points


def _transposed_axis(kernel: Kernel, gpu: Gpu) -> Axis | None:
    """An axis along which something is contiguous that has a stride along the last."""
    *others, last = kernel.axes
    strided = [address for address in kernel.addresses if not is_contiguous(address, last) and address.axes & last.bit]
    across = next((axis for axis in others if any(is_contiguous(address, axis) for address in strided)), None)
    return across if across and last.extent >= gpu.bucket_tile else None
