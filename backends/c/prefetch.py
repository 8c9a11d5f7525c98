"""Asks for memory early where the hardware's prefetcher falls short: stores, short runs, and gathered rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusee.ir import sizes
from fusee.ir.dtypes import I64
from fusee.ir.index import ZERO, Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import REDUCED, Branch, Dynamic, Load, Scan, in_order, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store, points, stride
from fusee.ir.targets.cpu import Cpu


@dataclass(frozen=True)
class Stream:
    """A walk along the vector axis through a large buffer."""

    buffer: Buffer
    index: Index
    is_written: bool

    def ahead(self, lanes: int, outer: Axis | None, cpu: Cpu) -> Stream:
        """Where it is worth asking for, when a loop over `outer` moves a run of `lanes` along."""
        size, lanes = self.buffer.dtype.itemsize, sizes.hint(lanes)
        step = self.index.stride(outer) if outer else 0
        if step and lanes * size < 2 * cpu.ahead_bytes:
            return replace(self, index=self.index + step * -(-cpu.ahead_bytes // (lanes * size)))
        return replace(self, index=self.index + cpu.ahead_bytes // size)


class Prefetch(Store):
    """Is scheduled like a store, and only asks for `value` elements from `address` on."""


@sizes.tuning()
def streams(kernel: Kernel, vector: Axis, cpu: Cpu) -> list[Stream]:
    """Each by the access that leads it."""
    found = {}
    for access in sorted(kernel.accesses, key=lambda access: index_of(access.address).offset):
        index = index_of(access.address)
        is_plain = index.is_affine and not access.address.args and access.buffer.role != "local"
        if is_plain and index.stride(vector) == 1 and _is_large(access, access.buffer.dtype.itemsize, cpu):
            found[access.buffer, index.terms] = Stream(access.buffer, index, isinstance(access, Store))
    return list(found.values())


def _is_large(access: Access, element_bytes: int, cpu: Cpu) -> bool:
    index = index_of(access.address)
    return (index.hi - index.lo) * element_bytes >= cpu.streamed_bytes


def with_gathered_rows(kernel: Kernel, vector: Axis, cpu: Cpu) -> Kernel:
    """Adds a request for the row that each gather of whole rows will want some steps later."""
    if kernel.limits or kernel.split or any(isinstance(expr, Branch) for expr in kernel.exprs):
        return kernel
    builder = Builder()
    gathers = [load for load in kernel.loads if _gathers_short_rows(load, vector, cpu)]
    requests = [_later_row(kernel, load, vector, builder, cpu) for load in gathers]
    return replace(kernel, effects=(*kernel.effects, *requests)) if requests else kernel


@sizes.tuning()
def _gathers_short_rows(load: Load, vector: Axis, cpu: Cpu) -> bool:
    address, size = load.address, load.dtype.itemsize
    if vector.extent * size > cpu.ahead_bytes:  # the hardware follows a long row by itself
        return False
    if not any(pick.axes & ~REDUCED for pick in address.args) or stride(address, vector) != 1:
        return False
    is_known_early = not address.sweeps and not any(isinstance(expr, Scan) for expr in in_order(address.args))
    return is_known_early and _is_large(load, size, cpu)


def _later_row(kernel: Kernel, load: Load, vector: Axis, builder: Builder, cpu: Cpu) -> Prefetch:
    picks = load.address.args
    axis = next(axis for axis in reversed(kernel.parallel) if any(pick.axes & axis.bit for pick in picks))
    rows_a_step = points(kernel.reduced) if any(pick.axes & REDUCED for pick in picks) else 1
    step_bytes = max(sizes.hint(vector.extent) * load.dtype.itemsize, cpu.shortest_fetch) * sizes.hint(rows_a_step)
    later = builder.index(axis.index + -(-2 * cpu.ahead_bytes // step_bytes))
    clamped = builder.call("where", builder.call("less", later, axis.hi), later, axis.hi)
    moved = {axis: Dynamic(clamped, axis.lo, axis.hi).index, vector: ZERO + vector.lo}
    address = Rewriter(builder, moved).run(in_order([load.address]))[load.address]
    return Prefetch(load.buffer, address, builder.const(vector.extent, I64))
