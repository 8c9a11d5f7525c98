"""How the threads of a kernel meet memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusee.ir import sizes
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Branch, Dynamic, Expr, Guard, Load, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store, stride
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.sizes import Size
from fusee.ir.sizes.facts import symbols_in
from fusee.ir.targets.gpu import Gpu


def are_vectors(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether every access along the last axis is a run of whole, aligned vectors.

    Triton gives a thread neighbouring points if any one access allows it. Each of the others then takes
    several instructions that all touch the same cache lines, so it is better that none does.
    """
    if not kernel.axes:
        return True
    last = kernel.axes[-1]
    if any(isinstance(expr, Guard) and expr.axes & last.bit for expr in kernel.exprs):
        return False
    return all(_is_aligned_run(access, last, gpu) for access in kernel.accesses if access.address.axes & last.bit)


def _is_aligned_run(access: Access, axis: Axis, gpu: Gpu) -> bool:
    count = min(gpu.vector_points, gpu.vector_bytes // storage_type(access.buffer.dtype).itemsize)
    index = index_of(access.address)
    steps = [index.offset, *(scale for atom, scale in index.terms if atom != axis)]
    return access.buffer.aligned and stride(access.address, axis) == 1 and not any(step % count for step in steps)


def with_chosen_addresses(kernel: Kernel, gpu: Gpu) -> Kernel:
    """A choice between two elements of one buffer, as in a roll, becomes one load. A masked load takes time too."""
    if kernel.multiplies or kernel.shifts or len(kernel.loads) <= gpu.many_loads:  # a few cost less than the choices
        return kernel

    def chosen(builder: Builder, branch: Expr) -> Expr:
        match branch:
            case Branch(args=[condition, Load() as a, Load() as b]) if a.buffer is b.buffer:
                first, second = index_of(a.address), index_of(b.address)
                lowest, highest = sizes.smallest(first.lo, second.lo), sizes.largest(first.hi, second.hi)
                address = Dynamic(builder.branch(condition, a.address, b.address), lowest, highest)
                return builder.add(a.with_args((builder.index(address.index),)))
        return branch

    return kernel.replacing([expr for expr in kernel.exprs if isinstance(expr, Branch)], chosen)


def row_divisors(kernel: Kernel, gpu: Gpu) -> dict[str, int]:
    """The symbols that are strides and now whole vectors, which from here on they must be, and what divides them."""
    strides = [scale for index in kernel.indices for _, scale in index.terms if type(scale) is Size]
    found = {}
    for facts in {each.facts for each in strides}:
        for symbol in map(facts.symbol, symbols_in(" ".join(map(str, strides)))):
            divisor = math.gcd(symbol.example, gpu.vector_bytes // 2)
            if divisor >= gpu.vector_points and symbol % divisor < 1:  # the comparison is the guard
                found[str(symbol)] = divisor
    return found


def interleaved_buffers(kernel: Kernel, gpu: Gpu) -> dict[Buffer, list[int]]:
    """Buffers whose stores fill neighbouring elements at each point, as for a complex number or a 3-vector.

    One by one, each store would write a part of every sector. The values are the stores' places, in program order.
    """
    if kernel.reduced or not kernel.axes:
        return {}
    stores = {buffer: [store for store in kernel.stores if store.buffer is buffer] for buffer in kernel.stored}
    return {buffer: places for buffer, group in stores.items() if (places := _places(group, kernel.axes[-1], gpu))}


def _places(stores: Sequence[Store], last: Axis, gpu: Gpu) -> list[int]:
    if any(store.mask or store.combine or store.scatters for store in stores):
        return []
    step = stride(stores[0].address, last) or 0
    indices = [index_of(store.address) for store in stores]
    if not 1 < len(stores) <= step <= 2 * gpu.tiny_axis or any(index.terms != indices[0].terms for index in indices):
        return []
    first = min(index.offset for index in indices)
    places = [index.offset - first for index in indices]
    return places if sorted(places) == list(range(len(stores))) else []
