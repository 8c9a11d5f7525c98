"""When steps and copies ran, by the host's clock or by events on a GPU's streams."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from fusee.ir.sizes.resolving import Resolve
from fusee.ir.source import Line, user_line
from fusee.runtime import devices, streams
from fusee.runtime.streams import Queue

MOST_SPANS = 100_000  # kept for the trace; the totals count them all
MOST_PENDING = 4096  # spans whose GPU events haven't been read

recording: ContextVar[Timeline | None] = ContextVar("fusee_timeline", default=None)


class Activity(NamedTuple):
    """What is timed: a step of a plan, or a copy."""

    name: str
    lines: tuple[Line, ...]
    nbytes: int  # read and written by one run


class Mark(NamedTuple):
    """Reads a clock."""

    run: Callable[[Resolve], None]


class Span(NamedTuple):
    what: Activity
    track: str  # a thread or a stream
    start: float  # seconds since the timeline began
    seconds: float


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.totals: dict[Activity, tuple[int, float]] = {}  # runs and seconds
        self._began = time.perf_counter()
        self._origins: dict[str, tuple[Any, float]] = {}  # on each GPU, an event and the host's time at it
        self._pending: deque[tuple[Activity, str, str, Any, Any]] = deque()

    def stamp(self, queue: Queue | None) -> Any:
        """The present on the host, or the point that `queue` has been filled to."""
        if queue is None:
            return time.perf_counter() - self._began
        if queue.device not in self._origins:
            origin = _event(streams.new_queue(queue.device))  # an idle stream, so that nothing is waited for
            origin.synchronize()
            self._origins[queue.device] = origin, self.stamp(None)
        return _event(queue)

    def marks(self, what: Activity, device: str) -> tuple[Mark, Mark]:
        """To go before a step and after it."""
        started = threading.local()

        def start(_: Resolve) -> None:
            started.queue = None if device == "cpu" else streams.current(device)
            started.at = self.stamp(started.queue)

        return Mark(start), Mark(lambda at: self.add(at(what), started.queue, started.at, self.stamp(started.queue)))

    def add(self, what: Activity, queue: Queue | None, start: Any, end: Any) -> None:
        if queue is None:
            self._keep(Span(what, f"cpu {threading.current_thread().name}", start, end - start))
            return
        self._pending.append((what, f"{queue.device} stream {queue.handle:#x}", queue.device, start, end))
        self.settle(MOST_PENDING)

    def settle(self, leaving: int = 0) -> None:
        """Waits for the GPU's oldest spans, and reads their times."""
        while len(self._pending) > leaving:
            what, track, device, start, end = self._pending.popleft()
            (origin, at), milliseconds = self._origins[device], devices.require(device).cuda.get_elapsed_time
            end.synchronize()
            self._keep(Span(what, track, at + milliseconds(origin, start) / 1e3, milliseconds(start, end) / 1e3))

    def _keep(self, span: Span) -> None:
        runs, seconds = self.totals.get(span.what, (0, 0.0))
        self.totals[span.what] = runs + 1, seconds + span.seconds
        if len(self.spans) < MOST_SPANS:
            self.spans.append(span)


def timed_copy(copy: Callable[[int, int, int, Queue], None], device: str) -> Callable[[int, int, int, Queue], None]:
    """`copy`, which is to `device`, on the timeline if one is being recorded."""
    if (timeline := recording.get()) is None:
        return copy

    def timed(target: int, source: int, nbytes: int, queue: Queue) -> None:
        activity = Activity(f"copy to {device}", tuple(filter(None, [user_line()])), nbytes)
        start = timeline.stamp(queue)
        copy(target, source, nbytes, queue)
        timeline.add(activity, queue, start, timeline.stamp(queue))

    return timed


def _event(queue: Queue) -> Any:
    with devices.using(queue.device):
        event = devices.require().cuda.Event()
        event.record(queue.stream)
    return event
