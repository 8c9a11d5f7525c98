"""A block of memory on a device, with what must happen before it is read, written or reused."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from fusee.ir.dtypes import U8, DType
from fusee.ir.layout import Layout, NDArray
from fusee.runtime import devices, pools, streams
from fusee.runtime.checks import Outcome
from fusee.runtime.streams import Fence, Parking, Queue

MOST_PARKED = 1 << 32  # bytes of freed GPU memory that may wait for other streams before the host does
MOST_READERS = 8  # streams whose reads are remembered without asking whether they have finished
_parked = Parking()


def _fence_on(queue: Queue) -> Fence:
    with devices.using(queue.device):
        return Fence(queue.reachable())


class Storage:
    # Most arrays keep these defaults, and a small call makes one of these for each result.
    written: Fence | None = None
    outcome: Outcome | None = None
    is_pinned = is_foreign = is_donated = False
    writeable = True
    guests: tuple[Queue, ...] = ()  # streams on which another library may be using it, without fences

    def __init__(self, device: str, address: int, nbytes: int, owner: object, home: Queue | None = None) -> None:
        self.device, self.address, self.nbytes, self.owner = device, address, nbytes, owner
        self.home = home  # the stream whose later work may reuse the memory without waiting
        self.reads: dict[object, Fence] = {}  # the latest on each stream

    def __del__(self) -> None:
        is_writing = self.written and (self.is_foreign or self.written.queue is not self.home)
        if self.is_pinned or self.reads or self.guests or is_writing:
            with contextlib.suppress(Exception):  # the interpreter may be shutting down
                self._retire()

    def _retire(self) -> None:
        # Our memory is reused only on its home stream. Another library may reuse its own on any.
        home, owner = None if self.is_foreign else self.home and self.home.key, self.owner
        fences = [fence for fence in self.fences if not fence.passed and fence.queue.key != home]
        fences += [_fence_on(guest) for guest in self.guests if guest.key != home]
        if isinstance(owner, pools.Block):
            release = functools.partial(pools.pinned.give, owner)
            pools.pinned_in_flight.park(fences, self.nbytes, release) if fences else release()
        elif fences:
            _parked.park(fences, self.nbytes, lambda: owner)

    @property
    def fences(self) -> list[Fence]:
        return [*self.reads.values(), self.written] if self.written else [*self.reads.values()]

    def acquire(self, queue: Queue, writing: bool) -> None:
        """Orders the work about to go on `queue` after whatever it conflicts with."""
        if self.is_foreign or self.guests:
            for guest in (self.home, *self.guests) if self.is_foreign else self.guests:
                if guest and guest.key != queue.key:
                    queue.wait_for(_fence_on(guest))
        if self.written is not None and self.written.queue is not queue:
            queue.wait_for(self.written)
        if writing:
            for fence in list(self.reads.values()):
                queue.wait_for(fence)

    def release(self, fence: Fence, wrote: bool) -> None:
        if wrote:
            self.written = fence
            self.reads.clear()
        else:
            if len(self.reads) > MOST_READERS:
                self._forget_finished_reads()
            self.reads[fence.queue.key] = fence
        if self.is_foreign and self.home:  # its owner knows nothing of fences
            self.home.reachable().wait_for(fence)

    def _forget_finished_reads(self) -> None:
        for key, fence in list(self.reads.items()):
            if fence.poll():
                self.reads.pop(key, None)

    def lend(self, queue: Queue) -> None:
        """Lets another library use it on `queue` from now on."""
        self.acquire(queue, writing=True)
        # A stream that is known only by its handle may be destroyed, after which it can't be asked for a fence.
        known = (streams.current(self.device), streams.cupy_queue(self.device))
        lasting = queue if queue.handle == 0 else next((each for each in known if each.key == queue.key), None)
        if lasting and all(guest.key != queue.key for guest in self.guests):
            self.guests = (*self.guests, lasting)

    def successor(self) -> Storage:
        """The same memory for a new owner, once this one has been donated."""
        heir = Storage(self.device, self.address, self.nbytes, self, self.home)
        heir.written, heir.reads, heir.outcome = self.written, dict(self.reads), self.outcome
        heir.is_pinned, heir.is_foreign, heir.guests = self.is_pinned, self.is_foreign, self.guests
        heir.writeable = self.writeable
        if isinstance(self.owner, Storage):  # so that a loop of donations builds no chain
            heir.owner = self.owner
        return heir

    def is_ready(self) -> bool:
        return self.written is None or self.written.poll()

    def wait(self, writing: bool = False) -> None:
        """Blocks until the host may read it, or write it, and raises any failure that it carries."""
        if self.written:
            self.written.wait()
        for fence in list(self.reads.values()) if writing else ():
            fence.wait()
        if _parked.entries:
            _parked.sweep()
        while self.outcome and self.outcome.matters:
            self.outcome.raise_failure()

    def numpy(self, layout: Layout, dtype: DType) -> NDArray:
        """A view of host memory. It doesn't wait."""
        return layout.of(pools.bytes_at(self.address, self.nbytes, self, self.writeable).view(dtype))

    def cupy(self, layout: Layout, dtype: DType, offset: int = 0) -> Any:
        """A view of GPU memory, `offset` bytes in. It doesn't wait."""
        cupy, size = devices.require(), dtype.itemsize
        memory = cupy.cuda.UnownedMemory(self.address, self.nbytes, self, devices.number(self.device))
        pointer = cupy.cuda.MemoryPointer(memory, offset + layout.offset * size)
        return cupy.ndarray(layout.shape, dtype, pointer, tuple(stride * size for stride in layout.strides))


def _shared(name: str) -> Any:
    return property(lambda self: getattr(self.owner, name), lambda self, value: setattr(self.owner, name, value))


class Alias(Storage):
    """Another storage's memory and fences, which also carries an outcome of its own."""

    written, reads, is_pinned, is_donated, writeable = map(
        _shared, "written reads is_pinned is_donated writeable".split()
    )

    def __init__(self, base: Storage, outcome: Outcome) -> None:
        base = base.base if isinstance(base, Alias) else base
        self.device, self.address, self.nbytes, self.home = base.device, base.address, base.nbytes, None
        self.base: Storage = base
        self.owner = base
        self._own = outcome
        self.acquire, self.release, self.lend = base.acquire, base.release, base.lend  # type: ignore[method-assign]

    def __del__(self) -> None:
        """The memory is its base's to retire."""

    @property
    def outcome(self) -> Outcome | None:
        return self._own if self._own.matters else self.base.outcome

    @outcome.setter
    def outcome(self, outcome: Outcome | None) -> None:
        self.base.outcome = outcome


def on_gpu(queue: Queue, nbytes: int) -> Storage:
    """Fresh memory from CuPy's pool for `queue`, which must be CuPy's current stream."""
    if _parked.entries:
        _parked.sweep(MOST_PARKED)
    try:
        memory = queue.allocate(nbytes)
    except MemoryError:
        _parked.sweep(0)
        memory = queue.allocate(nbytes)
    return Storage(queue.device, memory.ptr, nbytes, memory, queue)


def on_host(nbytes: int, pinned: bool = False) -> Storage:
    if not pinned:
        small = nbytes < pools.POOLED_FROM
        memory = np.empty(nbytes, U8) if small else pools.pooled_empty((nbytes,), U8, nbytes)
        return Storage("cpu", pools.address_of(memory), nbytes, memory)
    block = pools.take_pinned(nbytes)
    storage = Storage("cpu", block.address, nbytes, block)
    storage.is_pinned = True
    return storage


def allocate(device: str, nbytes: int) -> Storage:
    if device == "cpu":
        return on_host(nbytes)
    queue = streams.current(device)
    with queue.entered():
        return on_gpu(queue, nbytes)


def layout_of(shape: tuple[int, ...], byte_strides: tuple[int, ...], itemsize: int) -> tuple[Layout, int]:
    """A strided array as a window onto the span from its lowest element to its highest, and that span's length."""
    layout = Layout(shape, tuple(stride // itemsize for stride in byte_strides))
    lowest, highest = layout.bounds
    return (layout._replace(offset=-lowest), highest - lowest + 1) if layout.size else (layout, 0)


def borrow(device: str, first: int, layout: Layout, span: int, itemsize: int, owner: object) -> Storage:
    """Someone else's memory, whose first element is at address `first`."""
    return Storage(device, first - layout.offset * itemsize, span * itemsize, owner)


def of_numpy(array: NDArray) -> tuple[Storage, Layout]:
    layout, span = layout_of(array.shape, array.strides, array.itemsize)
    storage = borrow("cpu", pools.address_of(array), layout, span, array.itemsize, array)
    storage.writeable = array.flags.writeable
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(ours := getattr(base, "owner", None), Storage):  # a view of one of our arrays shares its readers
        storage.reads = ours.reads
    return storage, layout


def synchronize() -> None:
    if devices.is_started():
        for device in list(streams.devices_in_use()):
            with devices.using(device):
                devices.cuda().deviceSynchronize()
        _parked.sweep()
        pools.pinned_in_flight.sweep()
