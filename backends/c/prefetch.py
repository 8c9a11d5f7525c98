"""Asks for memory early where the hardware's prefetcher falls short: stores, short runs, and gathered rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fusee.backends.c.staging import Tile
from fusee.backends.text import affine
from fusee.ir.dtypes import I64
from fusee.ir.index import ZERO, Axis, Index
from fusee.ir.kernel.expr import REDUCED, Builder, Dynamic, Rewriter, in_order
from fusee.ir.kernel.kernel import Kernel, Store, points, stride

LARGE = 1 << 21  # bytes: more than the second-level cache holds
AHEAD = 2048  # bytes


class Stream(NamedTuple):
    pointer: Any
    index: Index  # type: ignore[assignment]  # it hides tuple's method
    is_written: bool


class Prefetch(Store):
    """Is scheduled like a store, and only asks for `value` elements from `address` on."""


def streams(kernel: Kernel, vector: Axis) -> list[Stream]:
    """Each walk along `vector` through a large buffer, by the access that leads it."""
    accesses = [(load.attr, load.args[0], False) for load in kernel.loads]
    accesses += [(store.buffer, store.address, True) for store in kernel.stores]
    found = {}
    for pointer, address, is_written in sorted(accesses, key=lambda access: access[1].attr.offset):
        index: Index = address.attr
        is_plain = index.is_affine and not address.args and not isinstance(pointer, Tile)
        if is_plain and index.stride(vector) == 1 and (index.hi - index.lo) * pointer.dtype.itemsize >= LARGE:
            found[pointer, index.terms] = Stream(pointer, index, is_written)
    return list(found.values())


def request(pointers: Mapping[Any, str], stream: Stream, vector: Axis, first: str, count: int, shift: int) -> str:
    """Asks for `count` elements, `shift` past where the stream is at `first` on the vector axis."""
    pointer, index, is_written = stream
    terms = [(first if axis == vector else str(axis), scale) for axis, scale in index.terms]
    return f"FZ_PREFETCH({pointers[pointer]}, {affine(terms, index.offset + shift)}, {count}, {int(is_written)});"


def lead(stream: Stream, lanes: int, outer: Axis | None) -> int:
    """How far ahead a stream is worth asking for, when a loop over `outer` moves a run of `lanes` along."""
    pointer, index, _ = stream
    run, step = lanes * pointer.dtype.itemsize, index.stride(outer) if outer else 0
    return step * -(-AHEAD // run) if step and run < 2 * AHEAD else AHEAD // pointer.dtype.itemsize


def with_gathered_rows(kernel: Kernel, vector: Axis) -> Kernel:
    """Adds a request for the row that each gather of whole rows will want some steps later."""
    if kernel.limits or kernel.split or any(expr.op == "branch" for expr in kernel.exprs):
        return kernel
    builder, requests = Builder(), []
    for load in kernel.loads:
        address, size = load.args[0], load.dtype.itemsize
        picking = in_order(address.args)
        steps = [axis for axis in kernel.parallel if any(expr.axes & axis.bit for expr in picking)]
        is_far = (address.attr.hi - address.attr.lo) * size >= LARGE
        if not (is_far and steps and stride(address, vector) == 1 and all(e.op != "scan" for e in picking)):
            continue
        if address.stage or vector.extent * size > AHEAD:  # the hardware follows a long row by itself
            continue
        axis, rows = steps[-1], points(kernel.reduced) if any(e.axes & REDUCED for e in picking) else 1
        later = builder.index(axis.index + -(-2 * AHEAD // (max(vector.extent * size, 128) * rows)))
        clamped = builder.call("where", builder.call("less", later, axis.hi), later, axis.hi)
        moved = {axis: Dynamic(clamped, axis.lo, axis.hi).index, vector: ZERO + vector.lo}
        ahead = Rewriter(builder, moved).run(in_order([address]))[address]
        requests.append(Prefetch(load.attr, ahead, builder.const(vector.extent, I64)))
    return replace(kernel, effects=(*kernel.effects, *requests)) if requests else kernel
