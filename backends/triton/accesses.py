"""How the threads of a kernel without reductions meet memory."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Kernel, stride
from fusee.ir.kernel.loops import TINY

VECTOR = 16  # bytes


def are_vectors(kernel: Kernel) -> bool:
    """Whether every access along the last axis is a run of whole, aligned vectors.

    Triton gives a thread neighbouring points if any one access allows it. Each of the others then takes
    several instructions that all touch the same cache lines, so it is better that none does.
    """
    if not kernel.axes:
        return True
    last = kernel.axes[-1]
    accesses = [(load.attr, load.args[0], load.dtype) for load in kernel.loads]
    accesses += [(store.buffer, store.address, store.value.dtype) for store in kernel.stores]
    return not any(expr.op == "guard" and expr.axes & last.bit for expr in kernel.exprs) and all(
        pointer.aligned and _is_aligned_run(address, last, min(4, VECTOR // dtype.itemsize))
        for pointer, address, dtype in accesses
        if address.axes & last.bit
    )


def _is_aligned_run(address: Expr, axis: Axis, count: int) -> bool:
    steps = [address.attr.offset, *(scale for atom, scale in address.attr.terms if atom != axis)]
    return stride(address, axis) == 1 and not any(step % count for step in steps)


def interleaved_buffers(kernel: Kernel) -> dict[Any, list[int]]:
    """Buffers whose stores fill neighbouring elements at each point, as for a complex number or a 3-vector.

    One by one, each store would write a part of every sector. The values are the stores' places, in program order.
    """
    groups = defaultdict(list)
    for store in kernel.stores if kernel.axes and not kernel.reduced else ():
        groups[store.buffer].append(store)
    found = {}
    for buffer, stores in groups.items():
        indices = [store.address.attr for store in stores]
        places = [index.offset - min(other.offset for other in indices) for index in indices]
        if (
            1 < len(stores) <= (stride(stores[0].address, kernel.axes[-1]) or 0) <= 2 * TINY
            and sorted(places) == list(range(len(stores)))
            and all(index.terms == indices[0].terms for index in indices)
            and not any(store.mask or store.combine or store.scatters for store in stores)
        ):
            found[buffer] = places
    return found
