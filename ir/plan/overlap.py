"""Kernels that load from the buffer that they store to."""

from __future__ import annotations

from dataclasses import replace

from fusee.ir.index import Axis, disjoint, flatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Expr, Load, in_order, index_of
from fusee.ir.kernel.kernel import Kernel, Store


def clashes(store: Store, address: Expr) -> bool:
    """Whether `address`, in the store's buffer, may be one that another iteration stores to."""
    is_same_element = store.address is address and not store.scatters
    return not is_same_element and not disjoint(index_of(store.address), index_of(address))


def reads_other_elements(kernel: Kernel) -> bool:
    """Whether one iteration might load what another stores."""
    pairs = [(store, load) for store in kernel.stores for load in kernel.loads if load.buffer is store.buffer]
    return kernel.size > 1 and any(clashes(store, load.address) for store, load in pairs)


def read_then_write(update: Kernel, builder: Builder, device: str) -> tuple[Kernel, Kernel]:
    """Splits an update that reads what it overwrites into a kernel that reads and one that writes."""
    (store,) = update.stores
    position = flatten([axis.index for axis in update.axes], [axis.extent for axis in update.axes])
    rewriter, saves = Rewriter(builder, {}), []
    for expr in (store.value, *store.address.args, *filter(None, [store.mask])):
        if any(isinstance(inner, Load) and inner.buffer is store.buffer for inner in in_order([expr])):
            saved = Buffer(expr.dtype, update.size, device, note="the update reads what it overwrites")
            saves.append(Store(saved, builder.index(position), expr))
            rewriter.new[expr] = builder.load(saved, position)
    new = rewriter.run(expr for expr in update.exprs if expr not in rewriter.new)
    parallel = [Axis(axis.number, axis.extent) for axis in update.axes]
    unordered = {old: axis.index for old, axis in zip(update.axes, parallel)}
    reading = replace(update, effects=tuple(saves)).rewritten(builder, parallel, unordered)
    return reading, replace(update, effects=(store.rebuilt(new),))
