"""Replays a plan of many launches as one CUDA graph.

A graph holds addresses and scalars, so it serves only a call with the very same ones. That is the
usual case in a loop, since the memory pool hands the same blocks out again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusee.ir.plan.steps import Repeat, Step
from fusee.runtime import devices, streams
from fusee.runtime.streams import Queue
from fusee.runtime.table import STREAM_SLOT

FEWEST_LAUNCHES, MOST_LAUNCHES = 8, 100_000
MOST_GRAPHS = 8


def launch_count(steps: Sequence[Step]) -> int:
    return sum((step.trips or 0) * launch_count(step.body) if isinstance(step, Repeat) else 1 for step in steps)


class Replayer:
    """`launch(slots)` queues the whole plan, which must have no step that needs the host."""

    def __init__(self, launch: Callable[[list[int]], None]) -> None:
        self._launch, self._lock = launch, threading.Lock()
        self._graphs: dict[tuple[int, ...], Any] = {}  # None for a call that has been seen only once
        self.captures = self.replays = 0

    def run(self, slots: list[int], queue: Queue) -> None:
        key = (*slots[:STREAM_SLOT], *slots[STREAM_SLOT + 1 :])
        with self._lock:
            # Capturing costs several runs, so it stops if the graphs aren't being used.
            is_worthwhile = key in self._graphs and self.captures < MOST_GRAPHS + self.replays // 4
            graph = self._graphs.pop(key, None) or (self._capture(slots, queue.device) if is_worthwhile else None)
            self._graphs[key] = graph
            if len(self._graphs) > MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self.replays += graph is not None
        graph.launch(queue.stream) if graph else self._launch(slots)

    def _capture(self, slots: list[int], device: str) -> Any:
        recorder = streams.new_queue(device)  # the default stream can't capture
        self.captures += 1
        recorder.stream.begin_capture(devices.cuda().streamCaptureModeRelaxed)
        try:
            self._launch([*slots[:STREAM_SLOT], recorder.handle, *slots[STREAM_SLOT + 1 :]])
        finally:
            graph = recorder.stream.end_capture()
        return graph
