"""Where arrays live and when work runs: transfers, pinned memory, streams and waiting."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee import modes
from fusee.arrays import eager
from fusee.arrays.eager import Array
from fusee.functions import creation
from fusee.functions.shapes import shape_of
from fusee.ir import dtypes, ops
from fusee.ir.graph import Type
from fusee.ir.layout import contiguous
from fusee.runtime import checks, devices, storage, streams
from fusee.tracing import context
from fusee.tracing.cells import Cell
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, from_node, node_of, order_of
from fusee.values import trees
from fusee.values.array_base import moved
from fusee.values.structures import LEAF


def device_put(x: Any, device: str, *, non_blocking: bool = False) -> Any:
    """An array, or a pytree of them, on `device`. One that is there already is not copied.

    With `non_blocking` the copy is only queued. Pageable memory is staged, so the caller may overwrite it at once.
    Pinned memory is read in place until the result is ready. A non-blocking copy to the CPU is pinned.
    """
    device = devices.parse(device)
    if isinstance(x, list) and x and all(isinstance(item, (int, float, complex)) for item in x):
        x = lift(x) if context.active_trace() else np.asarray(x)
    leaves, structure = ([x], LEAF) if isinstance(x, (bool, complex)) else trees.flatten(x)
    move = _traced_transfer if context.active_trace() else _transfer
    return trees.unflatten(structure, iter([move(leaf, device, bool(non_blocking)) for leaf in leaves]))


def _traced_transfer(value: Any, device: str, non_blocking: bool) -> Tracer:
    x = lift(value)
    order = order_of(x)
    node = node_of(x, order)
    return from_node(context.current().graph.add(ops.Transfer(device, non_blocking), node), order)


def _transfer(value: Any, device: str, non_blocking: bool) -> Array:
    x = eager.as_array(value)
    if x.device == device:
        return x
    result = moved(x, device, non_blocking)
    return result.block_until_ready() if device == "cpu" and not non_blocking else result


def empty(shape: Any, *, dtype: Any = None, device: str | None = None, pinned: bool = False) -> Any:
    """An uninitialised array. `pinned` host memory is what a GPU copies fastest, and needs CUDA."""
    device = None if device is None else devices.parse(device)
    if pinned and device not in (None, "cpu"):
        raise ValueError(f"pinned memory is host memory, so it can't be on {device}")
    if context.active_trace() and not pinned:
        return creation.empty(shape, dtype, device=device)
    layout, dtype = contiguous(shape_of(shape)), dtypes.supported(dtypes.F64 if dtype is None else dtype)
    if context.active_trace():
        trace = context.current()
        node = trace.graph.add(ops.Empty(Type(layout.shape, dtype), modes.current.get().fills, pinned=True))
        return Tracer(Cell(trace, node, is_pinned=True), layout)
    nbytes = layout.size * dtype.itemsize
    result = Array(
        storage.on_host(nbytes, pinned=True) if pinned else storage.allocate(device or "cpu", nbytes), layout, dtype
    )
    if modes.current.get().fills:
        result[...] = dtypes.poison(dtype)
    return result


def empty_like(x: Any, /, dtype: Any = None, *, device: str | None = None, shape: Any = None) -> Any:
    """An uninitialised array with the shape, dtype and device of `x`."""
    if context.active_trace():
        return creation.full_like(x, None, dtype, shape=shape, device=device and devices.parse(device))
    like = eager.as_array(x)
    return empty(
        like.shape if shape is None else shape,
        dtype=like.dtype if dtype is None else dtype,
        device=device or like.device,
    )


def synchronize() -> None:
    """Waits for all GPU work, and raises the first failed check that nobody has been told of."""
    storage.synchronize()
    checks.raise_unreported()


class Stream:
    """A CUDA stream. Within `with stream:` fusee queues that GPU's work on it.

    Arrays may pass freely between streams: fusee orders their uses with events.
    """

    def __init__(self, device: str = "cuda") -> None:
        self._queue = streams.new_queue(devices.parse(device))

    def __enter__(self) -> Stream:
        streams.chosen.set((*streams.chosen.get(), self._queue))
        return self

    def __exit__(self, *error: object) -> None:
        streams.chosen.set(streams.chosen.get()[:-1])

    def synchronize(self) -> None:
        """Waits for the work on this stream, and for the copies that were started under it."""
        for fence in list(self._queue.copies.values()):
            fence.wait()
        self._queue.stream.synchronize()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.handle
