"""Finds quicker blocks for a hot program's GPU kernels, by timing rivals in the user's own calls.

Every rival gives the same bits, so each call does its job once, with whichever block has its turn.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from fusee.ir.errors import CompilerError
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.steps import Launch, Plan, Repeat, Step
from fusee.programs.codegen import Code
from fusee.runtime import locks, timing
from fusee.runtime.gpu_executable import GpuExecutable
from fusee.runtime.machines import Loaded, Machine
from fusee.runtime.table import Stopwatch, Work
from fusee.runtime.timing import Activity, Timeline

Turns: TypeAlias = Iterator[Callable[..., Any]]  # what runs each call


class Contested(GpuExecutable):
    def __init__(self, code: Code, plan: Plan, loaded: Loaded, parameters: int, device: str) -> None:
        super().__init__(plan, loaded, None, parameters, device)
        self._source, self._plan, self._loaded, self._parameters = code, plan, loaded, parameters
        self._best: Callable[..., Any] = super().run
        self._lock, self._turns = locks.new_lock(), itertools.chain.from_iterable(map(self._contest, code.undecided))

    def run(self, *call: Any) -> Any:
        with self._lock:
            run = next(self._turns, self._best)
        return run(*call)

    def _contest(self, kernel: Kernel) -> Turns:
        gpu, machines = self._plan.options.tuning.gpu, {0: self._loaded.machines[kernel]}
        pause = math.ceil(gpu.work_between_rivals / self._work(self._plan.body.steps))
        for number in range(1, len(self._source.undecided[kernel].blocks)):
            yield from itertools.repeat(self._best, pause)
            with contextlib.suppress(CompilerError):  # the first block still serves
                machines[number] = self._source.rival(kernel, number)
        timelines = {number: Timeline() for number in machines}
        for number in list(machines) * gpu.contest_rounds:
            yield self._running(kernel, machines[number], _stopwatch(kernel, timelines[number])).run
        yield from itertools.repeat(self._best, pause)  # the GPU catches up, so reading the times doesn't wait
        seconds = {number: _typical_seconds(timeline) for number, timeline in timelines.items()}
        seconds[0] /= gpu.least_rival_gain
        if seconds[0] < math.inf:
            winner = min(seconds, key=seconds.__getitem__)
            self._source.decide(kernel, winner)
            self._loaded.machines[kernel] = machines[winner]
            self._best = self._running(kernel, machines[winner], None).run

    def _running(self, kernel: Kernel, machine: Machine, stopwatch: Stopwatch | None) -> GpuExecutable:
        loaded = Loaded(self._loaded.machines | {kernel: machine}, self._loaded.constants)
        return GpuExecutable(self._plan, loaded, stopwatch, self._parameters, self.device)

    def _work(self, steps: Sequence[Step]) -> float:
        """A loop of unknown length counts once."""
        total = 0.0
        for step in steps:
            total += self._source.work_of(step) if isinstance(step, Launch) else 0
            trips = (step.trips or 1) if isinstance(step, Repeat) else 1
            total += trips * sum(self._work(body.steps) for body in step.bodies)
        return total


def _stopwatch(kernel: Kernel, timeline: Timeline) -> Stopwatch:
    def marks(step: Work) -> tuple[timing.Mark, timing.Mark] | None:
        if isinstance(step, Launch) and step.binding.kernel is kernel:
            return timeline.marks(Activity("", tuple(step.lines), step.kernel.traffic), step.device)
        return None

    return marks


def _typical_seconds(timeline: Timeline) -> float:
    """Infinite if the launch never ran."""
    timeline.settle()
    return statistics.median_low([span.seconds for span in timeline.spans] or [math.inf])
