"""A second executable for a plan, whose table returns to Python around each step. Other calls pay nothing for it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusee.ir import ops
from fusee.ir.plan.steps import Call, Launch, Plan, Step
from fusee.runtime import streams
from fusee.runtime.executable import GpuExecutable, HostExecutable
from fusee.runtime.table import Table, numpy_data_offset
from fusee.runtime.timing import Activity, Timeline


class _Mark(NamedTuple):
    activity: Activity | None  # None before the step
    device: str


class _MarkedTable(Table):
    describe: Callable[[Launch | Call], Activity]

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            # A transfer is timed on its own stream, where it is made.
            if isinstance(step, Launch) or (isinstance(step, Call) and not isinstance(step.op, ops.Transfer)):
                device = step.device if isinstance(step, Launch) else step.inputs[0].buffer.device
                before, after = list[Any]([_Mark(None, device), _Mark(self.describe(step), device)])
                self._host(before)
                super()._steps([step])
                self._host(after)
            else:
                super()._steps([step])


def timed(
    executable: HostExecutable | GpuExecutable,
    plan: Plan,
    parameters: int,
    describe: Callable[[Launch | Call], Activity],
    timeline: Timeline,
) -> HostExecutable | GpuExecutable:
    table = _MarkedTable(plan, executable.table.machines, parameters)
    table.describe, table.constants = describe, executable.table.constants
    twin = copy.copy(executable)
    on_gpu, started = isinstance(executable, GpuExecutable), threading.local()

    def on_host(step: Any, slots: Any) -> None:
        if type(step) is not _Mark:
            type(executable)._on_host(twin, step, slots)
            return
        queue = None if step.device == "cpu" else streams.current(step.device)
        if step.activity is None:
            started.at = timeline.stamp(queue)
        else:
            timeline.add(step.activity, queue, started.at, timeline.stamp(queue))

    twin.table, twin.code = table, table.write(plan.steps, None if on_gpu else numpy_data_offset(), replays=False)
    twin._on_host, twin.is_one_call = on_host, False  # type: ignore[method-assign]
    if isinstance(twin, GpuExecutable):
        twin.is_plain = False  # that way to run never returns to Python
    return twin
