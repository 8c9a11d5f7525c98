"""Chooses the shape of a reduction's block. `usual` is the number of points that a thread would take anyway."""

from __future__ import annotations

from fusee.ir.kernel.expr import REDUCED
from fusee.ir.kernel.kernel import Kernel, bits, points
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.gpu import MOST_WARPS, WARP, Gpu, Shape

MOST_THREADS = MOST_WARPS * WARP


def shape_down_columns(kernel: Kernel, usual: int, gpu: Gpu) -> Shape:
    """For a reduction whose memory is contiguous along the last parallel axis."""
    length, width = points(kernel.reduced), kernel.parallel[-1].extent
    if width <= gpu.narrow_matrix and length > gpu.long_column:
        columns = power_of_two(width)
        if kernel.is_ordered and points(kernel.parallel) >= columns * gpu.programs:
            return Shape(columns, gpu.narrow_scan_points // columns, gpu.narrow_scan_points // WARP)
        per_thread = gpu.scan_of_many.per_thread if kernel.is_ordered else gpu.vector_points
        return Shape(columns, gpu.column_points // columns, per_thread)
    if width <= gpu.narrow_matrix and kernel.is_ordered:  # only whole columns make long runs of memory
        whole = power_of_two(length)
        return Shape(max(power_of_two(width), gpu.row_points // whole), whole, gpu.per_thread)
    if not kernel.is_single_sweep and (shape := _held_columns(kernel, usual, gpu)):
        return shape
    if kernel.is_ordered and length > gpu.short_column:
        return _scanned_columns(points(kernel.parallel), usual, gpu)
    has_many_columns = points(kernel.parallel) > WARP * gpu.programs
    if length > gpu.long_column and not (has_many_columns and kernel.is_single_sweep):
        return gpu.few_columns
    return _streamed_columns(kernel, usual, gpu)


def _scanned_columns(total: int, usual: int, gpu: Gpu) -> Shape:
    if total > gpu.vector_points * gpu.own_scan_columns and usual >= gpu.per_thread:
        return gpu.scan_of_most
    if total > gpu.own_scan_columns:
        return Shape(WARP, 2 * usual, 2 * usual)
    return gpu.scan_of_many if total > gpu.scan_of_many.rows * gpu.programs else gpu.scan_of_few


def _columns_in_block(kernel: Kernel, gpu: Gpu) -> int:
    total, width = points(kernel.parallel), kernel.parallel[-1].extent
    filling = min(gpu.most_columns, power_of_two(total // gpu.programs))
    columns = min(power_of_two(total), max(WARP, filling))
    while columns > WARP and width >= WARP and -width % columns > width // gpu.idle_share:
        columns //= 2
    return columns


def _held_columns(kernel: Kernel, usual: int, gpu: Gpu) -> Shape | None:
    """A block of whole columns, which stay in registers between sweeps."""
    length = power_of_two(points(kernel.reduced))
    if length <= gpu.held_column:
        fewest = 2 * WARP if length <= gpu.short_held_column else WARP
        columns = min(_columns_in_block(kernel, gpu), max(fewest, gpu.column_points // length))
        if columns * length < gpu.row_points and kernel.size >= gpu.row_points * gpu.programs:
            columns = min(gpu.most_columns, gpu.row_points // length)  # smaller programs can't start fast enough
        per_thread = max(gpu.vector_points, columns * length // gpu.held_threads)
        return Shape(columns, length, min(gpu.most_per_thread, per_thread))
    longest = gpu.thin_threads * min(usual, gpu.per_thread)
    return Shape(gpu.thin_block, length, gpu.thin_block * longest // MOST_THREADS) if length <= longest else None


def _streamed_columns(kernel: Kernel, usual: int, gpu: Gpu) -> Shape:
    total, columns = points(kernel.reduced), _columns_in_block(kernel, gpu)
    has_column_for_each_thread = columns >= gpu.threads
    if has_column_for_each_thread and total <= gpu.short_column and not kernel.is_ordered:
        return Shape(columns, 1, gpu.vector_points)
    block = gpu.column_points // 2 if has_column_for_each_thread else gpu.column_points
    length = min(power_of_two(total), block // columns)
    while columns * length > gpu.threads and length > 1 and -total % length > total // gpu.ragged_share:
        length //= 2
    most = 2 * min(usual, gpu.per_thread)  # with more warps, their exchange at the end would outlast the trips
    return Shape(columns, length, min(most, max(gpu.vector_points, columns * length // gpu.threads)))


def shape_along_rows(kernel: Kernel, usual: int, gpu: Gpu) -> Shape:
    total, parallel = points(kernel.parallel), bits(kernel.parallel)
    length, most_rows = power_of_two(points(kernel.reduced)), power_of_two(total // gpu.programs)
    swept = [address for address in kernel.addresses if address.axes & REDUCED]
    is_over_pairs = not any(each.axes & bits(kernel.parallel[-1:]) for each in swept)
    if total >= gpu.threads * gpu.programs and not kernel.is_ordered and _bytes_of_row(kernel) <= gpu.own_row_bytes:
        if is_over_pairs and total < gpu.resident_threads // 2 and length >= gpu.tiny_row:
            return gpu.shared_short_rows
        if is_over_pairs and total >= gpu.resident_threads and length >= gpu.tiny_row:  # its rows share each load
            return Shape(gpu.threads * gpu.pair_rows, 1, gpu.pair_rows)
        return Shape(gpu.row_each_points, 1, gpu.row_each_points // gpu.threads)
    if length > gpu.pair_length and total > gpu.fewest_pair_rows and is_over_pairs:
        return _over_pairs(kernel, gpu)
    if length > (gpu.streamed_row if kernel.is_single_sweep else gpu.held_row_threads * usual):
        shares_picks = any(address.args and not (address.args[0].axes & parallel) for address in swept)
        return _streamed_row(kernel, len(swept), usual, gpu)._replace(rows=min(2, most_rows) if shares_picks else 1)
    if length > gpu.row_points:
        return Shape(1, length, 2 * usual)
    if length < gpu.tiny_row or most_rows == 1:
        return Shape(min(gpu.row_points // length, most_rows), length, usual)
    # The fewer warps a row spans, the less they exchange. But a GPU can't start very small programs fast enough.
    if length <= gpu.pair_length and not any(each.axes & parallel == parallel for each in swept):
        per_thread = gpu.most_per_thread // 2 if kernel.point_cost > gpu.heavy_cost else gpu.most_per_thread
        return Shape(min(gpu.pair_points // length, most_rows), length, per_thread)
    if sum(bool(each.address.axes & parallel and each.address in swept) for each in kernel.accesses) > gpu.many_loads:
        return Shape(min(max(1, gpu.threads * usual // 2 // length), most_rows), length, usual // 2)
    warps = 1 if length <= gpu.tiny_row and not kernel.is_single_sweep else 2
    return Shape(min(max(1, warps * WARP * 2 * usual // length), most_rows), length, 2 * usual)


def _over_pairs(kernel: Kernel, gpu: Gpu) -> Shape:
    """A thread takes a term in each trip, for each of a few rows. Enough threads lie along a row to fill the GPU."""
    rows, length = points(kernel.parallel), points(kernel.reduced)
    shared = gpu.pair_rows if rows >= gpu.pair_rows * gpu.fewest_pair_rows else gpu.pair_rows // 2
    filling = power_of_two(gpu.resident_threads * shared // rows)
    if length < gpu.streamed_row and filling <= gpu.threads:  # a shorter trip leaves fewer lanes idle
        return Shape(2 * shared, gpu.threads // 2, shared)
    return Shape(shared, max(gpu.threads, min(filling, MOST_THREADS // 2)), shared)


def _bytes_of_row(kernel: Kernel) -> int:
    """That it has to itself. Over all pairs, those are few however long it is."""
    walked = [*kernel.reduced, *{inner.axis for inner in kernel.inners}]
    own = [access for access in kernel.accesses if access.address.axes & bits(kernel.parallel)]
    counts = [points([axis for axis in walked if access.address.axes & axis.bit]) for access in own]
    return sum(count * storage_type(access.buffer.dtype).itemsize for count, access in zip(counts, own))


def _streamed_row(kernel: Kernel, accesses: int, usual: int, gpu: Gpu) -> Shape:
    """A GPU has too few registers for masks to overlap many masked loads in a thread, so it takes more threads."""
    rows, length = points(kernel.parallel), power_of_two(points(kernel.reduced))
    per_thread = max(gpu.per_thread_crowded, usual // 2)
    if accesses >= gpu.many_streams and not kernel.is_ordered:
        per_thread //= 2
    threads = MOST_THREADS
    if rows >= gpu.programs:
        threads = min(MOST_THREADS, max(gpu.threads, length // (gpu.streamed_trips * per_thread)))
    if kernel.is_ordered:  # its warps wait for each other in each trip, so it has no more than it needs
        threads = min(threads, max(gpu.threads, power_of_two(gpu.resident_threads // rows)))
    return Shape(1, per_thread * threads, per_thread)
