"""Replays a long run of kernels as one CUDA graph.

A graph holds addresses and scalars, so it serves only a call with the very same ones. That is the
usual case in a loop, since the memory pool hands the same blocks out again.

Graphs are built node by node. Capturing a stream would make any other thread's wait for the GPU fail.
So a matrix product ends a run: only a capture can see cuBLAS's kernels.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from fusee.ir.errors import DeviceError
from fusee.runtime import devices, support
from fusee.runtime.slots import PAUSED, Slot, failure_of
from fusee.runtime.support import ffi

MOST_GRAPHS = 8


def _launch_all(code: Any, words: list[int]) -> None:
    slots = ffi.new("int64_t[]", words)
    while (status := support.load().run(code, slots)) == PAUSED:
        pass
    devices.check(status and failure_of(status))


def _driver(name: str, parameters: str) -> Any:
    return devices.driver().function(name, f"int (*)({parameters})")


class _Graph:
    def __init__(self, code: Any, slots: list[int]) -> None:
        graph, runnable = ffi.new("intptr_t *"), ffi.new("intptr_t *")
        devices.check(_driver("cuGraphCreate", "intptr_t *, unsigned")(graph, 0))
        try:
            recorder = ffi.new("intptr_t[]", [devices.driver().address("cuGraphAddKernelNode"), graph[0], 0])
            slots = list(slots)
            slots[Slot.RECORDER] = int(ffi.cast("intptr_t", recorder))
            _launch_all(code, slots)
            instantiate = _driver("cuGraphInstantiateWithFlags", "intptr_t *, intptr_t, uint64_t")
            devices.check(instantiate(runnable, graph[0], 0))
        finally:
            _driver("cuGraphDestroy", "intptr_t")(graph[0])
        self._handle, self._launch = runnable[0], _driver("cuGraphLaunch", "intptr_t, intptr_t")
        weakref.finalize(self, _driver("cuGraphExecDestroy", "intptr_t"), self._handle).atexit = False

    def launch(self, stream: int) -> None:
        devices.check(self._launch(self._handle, stream))


class Replayer:
    """Queues the kernels in `code` from `start` to the next STOP."""

    def __init__(self, code: Any, start: int) -> None:
        self._code, self._start, self._lock = code, start, threading.Lock()
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}  # None for a call that has been seen only once
        self.builds = self.replays = 0

    def run(self, slots: list[int]) -> None:
        slots[Slot.RESUME] = self._start
        key = (*slots[: Slot.STREAM], *slots[Slot.STREAM + 1 :])
        with self._lock:  # CUDA's graphs aren't safe for two threads at once
            # Building costs several runs, so it stops if the graphs aren't being used.
            is_worthwhile = key in self._graphs and self.builds < MOST_GRAPHS + self.replays // 4
            graph = self._graphs.pop(key, None) or (self._build(slots) if is_worthwhile else None)
            self._graphs[key] = graph
            if len(self._graphs) > MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            if graph:
                self.replays += 1
                graph.launch(slots[Slot.STREAM])
                return
        _launch_all(self._code, slots)

    def _build(self, slots: list[int]) -> _Graph | None:
        """None if CUDA can't. Nothing has run, so the plain launches still can."""
        self.builds += 1
        with contextlib.suppress(DeviceError, MemoryError):
            return _Graph(self._code, slots)
        return None
