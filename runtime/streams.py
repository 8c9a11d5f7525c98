"""CUDA streams, and fences that mark a point on one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from fusee.runtime import devices

LEGACY, PER_THREAD = 1, 2  # the handles of the default streams

chosen: ContextVar[tuple[Queue, ...]] = ContextVar("fusee_streams", default=())  # innermost last
_spare_events: defaultdict[str, list[int]] = defaultdict(list)
_serials = itertools.count(1)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.serial = next(_serials)  # unlike a thread's identifier, it is never used again


_thread = _Thread()


class Queue:
    """A CuPy stream on a device."""

    def __init__(self, device: str, stream: Any) -> None:
        self.device, self.stream, self.handle = device, stream, int(stream.ptr)
        self.allocate, self.cuda, self.spare_events = (
            devices.require().cuda.alloc,
            devices.cuda(),
            _spare_events[device],
        )
        self.copies: dict[bool, Fence] = {}  # the last in each direction that was asked for under it
        self.key = (device, self.handle, _thread.serial if self.handle == PER_THREAD else 0)

    def reachable(self) -> Queue:
        """Another thread's default stream has no handle here. The legacy stream is ordered with all of those."""
        is_anothers = self.handle == PER_THREAD and self.key[2] != _thread.serial
        return foreign_queue(self.device, LEGACY) if is_anothers else self

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes CuPy's allocations and library calls use this stream."""
        with devices.using(self.device), self.stream:
            yield

    def wait_for(self, fence: Fence | None) -> None:
        if fence is not None and not fence.passed and fence.queue.key != self.key:
            self.cuda.streamWaitEvent(self.handle, fence.event)


class Fence:
    """Passes when the work that is on `queue` now has finished. Its device must be the current one."""

    event = 0
    passed = False

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        try:
            self.event = queue.spare_events.pop()
        except IndexError:
            self.event = queue.cuda.eventCreateWithFlags(queue.cuda.eventDisableTiming)
        queue.cuda.eventRecord(self.event, queue.handle)

    def __del__(self) -> None:
        if self.event:
            self.queue.spare_events.append(self.event)

    def poll(self) -> bool:
        self.passed = self.passed or self.queue.cuda.eventQuery(self.event) == 0
        return self.passed

    def wait(self) -> None:
        if not self.passed:
            self.queue.cuda.eventSynchronize(self.event)
            self.passed = True


def new_queue(device: str) -> Queue:
    with devices.using(device):
        return Queue(device, devices.require().cuda.Stream(non_blocking=True))


@functools.cache
def copy_queue(device: str, upward: bool) -> Queue:
    """One for each direction, since the link carries both at once."""
    return new_queue(device)


def cupy_queue(device: str) -> Queue:
    stream = devices.require(device).cuda.get_current_stream(devices.number(device))
    return _queue_of(device, stream, _thread.serial if stream.ptr == PER_THREAD else 0)


@functools.lru_cache(64)
def _queue_of(device: str, stream: Any, thread: int) -> Queue:
    return Queue(device, stream)


def current(device: str) -> Queue:
    """The innermost `fusee.Stream` on the device, or else CuPy's current stream."""
    for queue in reversed(chosen.get()):
        if queue.device == device:
            return queue
    return cupy_queue(device)


class _Foreign:
    """The CUDA stream protocol, for a stream known only by its handle."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def foreign_queue(device: str, handle: int) -> Queue:
    """The stream that DLPack or the CUDA array interface calls `handle`."""
    streams = devices.require(device).cuda.Stream
    return Queue(device, streams.null if handle in (0, LEGACY) else streams.from_external(_Foreign(handle)))


class Parking:
    """Holds released memory until the streams that used it have passed, and then lets it go."""

    def __init__(self) -> None:
        # Finalisers add to this, at any moment and on any thread, so it takes no lock.
        self.entries: deque[tuple[list[Fence], int, Callable[[], object]]] = deque()

    def park(self, fences: Iterable[Fence], nbytes: int, release: Callable[[], object]) -> None:
        self.entries.append((list(fences), nbytes, release))

    def sweep(self, most_bytes: float = float("inf")) -> None:
        """Releases what is finished, and waits for the oldest of the rest while it exceeds `most_bytes`."""
        waiting, blocked = [], set()
        with contextlib.suppress(IndexError):
            while True:
                entry = self.entries.popleft()
                late = next((f for f in entry[0] if not f.passed and (f.queue.key in blocked or not f.poll())), None)
                if late:
                    blocked.add(late.queue.key)
                    waiting.append(entry)
                else:
                    entry[2]()
        total = sum(entry[1] for entry in waiting)
        try:
            while waiting and (total > most_bytes or len(waiting) > 512):
                for fence in waiting[0][0]:
                    fence.wait()
                _, nbytes, release = waiting.pop(0)
                total -= nbytes
                release()
        finally:
            self.entries.extendleft(reversed(waiting))


def devices_in_use() -> list[str]:
    return list(_spare_events)
