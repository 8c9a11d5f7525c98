"""Chooses the block for a kernel. `reductions.py` has the cases with a reduced side."""

from __future__ import annotations

from fusee.backends.triton.accesses import are_vectors
from fusee.backends.triton.blocks import Blocks, Side, transposing_axes, with_points_per_thread
from fusee.backends.triton.reductions import shape_along_rows, shape_down_columns
from fusee.ir import sizes
from fusee.ir.dtypes import F32, F64
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import REDUCED, IndexValue
from fusee.ir.kernel.kernel import Kernel, distance, is_contiguous, points, stride
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.gpu import WARP, Gpu


def choose_blocks(kernel: Kernel, gpu: Gpu) -> Blocks:
    with sizes.tuning(not kernel.rounds_totals):
        if kernel.reduced:
            blocks = _reducing(kernel, gpu)
        elif across := _transposed_axis(kernel, gpu):
            blocks = _transposing(kernel, across, gpu)
        else:
            blocks = _flat(kernel, gpu)
        blocks = blocks._replace(
            sides=tuple(Side(axes, int(block)) for axes, block in blocks.sides), warps=int(blocks.warps)
        )
    return _with_outer_axes(kernel, blocks, gpu)


@sizes.tuning()
def _with_outer_axes(kernel: Kernel, blocks: Blocks, gpu: Gpu) -> Blocks:
    """Leaves the first side only as many axes as it needs to keep its lanes busy."""
    (axes, block), *others = blocks.sides
    for count in range(1, len(axes)):
        outer, inner = axes[:-count], axes[-count:]
        length = points(inner)
        has_few_idle = _has_few_idle(length, block, gpu) or power_of_two(length) == block < WARP
        if has_few_idle and kernel.limits.keys().isdisjoint(inner):
            return blocks._replace(sides=(Side(inner, block), *others), outer=outer)
    return blocks


def _widest_bytes(kernel: Kernel) -> int:
    """What is worked out once for each row of a reduction takes few registers."""
    exprs = [expr for expr in kernel.exprs if expr.axes & REDUCED or not kernel.reduced]
    return max((expr.dtype.itemsize for expr in exprs if not isinstance(expr, IndexValue)), default=F64.itemsize)


def _per_thread(kernel: Kernel, gpu: Gpu) -> int:
    widest = _widest_bytes(kernel)
    if widest == F64.itemsize or kernel.point_cost > gpu.heavy_cost:
        return gpu.per_thread_crowded
    return gpu.per_thread_bytes if widest == 1 else gpu.per_thread


def _reducing(kernel: Kernel, gpu: Gpu) -> Blocks:
    if not kernel.parallel and (length := next((n for n in gpu.lone_rows if points(kernel.reduced) <= n), 0)):
        return with_points_per_thread(_per_thread(kernel, gpu), Side((), 1), Side(kernel.reduced, length))
    is_by_columns = kernel.reduces_columns or kernel.interleaves_rows(gpu.narrow_matrix)
    choose = shape_down_columns if is_by_columns else shape_along_rows
    rows, length, per_thread = choose(kernel, _per_thread(kernel, gpu), gpu)
    first = Side(kernel.parallel, min(rows, power_of_two(points(kernel.parallel))))
    second = Side(kernel.reduced, min(length, power_of_two(points(kernel.reduced))))
    return with_points_per_thread(per_thread, first, second)


def _transposed_axis(kernel: Kernel, gpu: Gpu) -> Axis | None:
    """An axis along which something is contiguous that strides along the last."""
    if not kernel.axes:
        return None
    *others, last = kernel.axes
    strided = [address for address in kernel.addresses if distance(address, last) > gpu.transposed_stride]
    return next((axis for address in strided for axis in others if is_contiguous(address, axis)), None)


def _transposing(kernel: Kernel, across: Axis, gpu: Gpu) -> Blocks:
    usual = _per_thread(kernel, gpu)
    widest = gpu.transposed_width if usual > gpu.per_thread_crowded else gpu.transposed_width // 2
    rows, columns = transposing_axes(kernel.axes, *_runs(kernel, across, widest, gpu))
    width, per_thread = min(widest, power_of_two(points(columns))), 2 * min(usual, gpu.per_thread)
    height = min(gpu.transposed_threads * per_thread // width, power_of_two(points(rows)))
    return with_points_per_thread(per_thread, Side(rows, height), Side(columns, width))


def _runs(kernel: Kernel, across: Axis, block: int, gpu: Gpu) -> list[tuple[Axis, ...]]:
    """A transpose's two contiguous runs. One that would leave lanes idle takes the axes that continue it in memory."""
    runs: list[tuple[Axis, ...]] = [(across,), (kernel.axes[-1],)]
    while True:
        spare = [axis for axis in kernel.axes if not any(axis in run for run in runs)]
        ragged = [run for run in runs if not _has_few_idle(points(run), block, gpu)]
        longer = [(axis, *run) for run in sorted(ragged, key=points) for axis in spare if _continues(axis, run, kernel)]
        if not longer:
            return runs
        runs[runs.index(longer[0][1:])] = longer[0]


def _continues(axis: Axis, run: tuple[Axis, ...], kernel: Kernel) -> bool:
    return any(stride(each, run[-1]) == 1 and stride(each, axis) == points(run) for each in kernel.addresses)


def _has_few_idle(length: int, block: int, gpu: Gpu) -> bool:
    return -length % block <= length // gpu.idle_share


def _flat(kernel: Kernel, gpu: Gpu) -> Blocks:
    vectors = are_vectors(kernel, gpu)
    filling = max(gpu.threads, power_of_two(kernel.size // gpu.programs))
    block = min(gpu.threads * _flat_per_thread(kernel, vectors, gpu), filling, power_of_two(kernel.size))
    return Blocks((Side(kernel.axes, block),), max(1, min(gpu.threads, block) // WARP), vectors=vectors)


def _flat_per_thread(kernel: Kernel, vectors: bool, gpu: Gpu) -> int:
    widest, usual = _widest_bytes(kernel), _per_thread(kernel, gpu)
    varying = sum(bool(load.axes) for load in kernel.loads)
    if widest == F64.itemsize and (kernel.point_cost > gpu.heavy_cost or varying > gpu.many_loads):
        return gpu.per_thread_most_crowded
    if vectors:
        return usual
    if widest < F32.itemsize or len(kernel.loads) - varying >= gpu.many_shared_loads:
        return min(usual, gpu.per_thread)
    return min(usual, gpu.per_thread_crowded)
