"""`profile`: where the time of jitted calls goes."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fusee import modes
from fusee.ir.plan.explain import source_lines
from fusee.ir.plan.interfaces import arguments_of
from fusee.ir.plan.steps import Launch, Nest
from fusee.programs.program import Program, Run
from fusee.runtime import timing
from fusee.runtime.table import Work


class StepTime(NamedTuple):
    name: str
    runs: int
    seconds: float  # of all runs
    nbytes: int  # read and written by all runs
    lines: list[str]

    @property
    def gigabytes_per_second(self) -> float:
        return self.nbytes / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """The times of the steps that ran in a `with fusee.profile()` block. Print it for a table."""

    def __init__(self) -> None:
        self._timeline = timing.Timeline()
        self._runs: dict[Program, Run] = {}

    @property
    def steps(self) -> list[StepTime]:
        """Slowest first. It waits for any that are still running on a GPU."""
        self._timeline.settle()
        found = [
            StepTime(what.name, runs, seconds, runs * what.nbytes, source_lines(what.lines))
            for what, (runs, seconds) in self._timeline.totals.items()
        ]
        return sorted(found, key=lambda step: -step.seconds)

    def __repr__(self) -> str:
        steps = self.steps
        total, rows = sum(step.seconds for step in steps), [f"{'ms':>10} {'share':>6} {'runs':>7} {'GB/s':>8}  step"]
        for step in steps:
            share, rate = step.seconds / (total or 1), step.gigabytes_per_second
            rows.append(f"{step.seconds * 1e3:10.3f} {share:6.1%} {step.runs:7} {rate:8.1f}  {step.name}")
            rows += [" " * 38 + line for line in step.lines]
        return "\n".join(rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, with a track for each thread and stream. Perfetto and chrome://tracing open it."""
        self._timeline.settle()
        spans = self._timeline.spans
        tracks = {track: number for number, track in enumerate(sorted({span.track for span in spans}), 1)}
        details = {what: {"bytes": what.nbytes, "lines": source_lines(what.lines)} for what in self._timeline.totals}
        events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": track}} for track, n in tracks.items()]
        for what, track, start, seconds in spans:
            times = {"ts": start * 1e6, "dur": seconds * 1e6}
            events.append({"ph": "X", "name": what.name, "tid": tracks[track], **times, "args": details[what]})
        Path(path).write_text(json.dumps({"traceEvents": [event | {"pid": 1} for event in events]}))

    def _timed(self, program: Program, name: str) -> Run:
        if program not in self._runs:
            self._runs[program] = program.timed(functools.partial(self._marks, program, name))
        return self._runs[program]

    def _marks(self, program: Program, name: str, step: Work) -> tuple[timing.Mark, timing.Mark]:
        return self._timeline.marks(_activity(program, name, step), step.device)


def _activity(program: Program, function: str, step: Work) -> timing.Activity:
    if isinstance(step, Launch):
        name, nbytes = program.code.names[step.binding.kernel], step.kernel.traffic
    elif isinstance(step, Nest):
        name, nbytes = program.code.names[step], sum(buffer.nbytes for buffer in arguments_of(step).buffers)
    else:
        places = *step.inputs, *step.outputs
        name, nbytes = step.describe(), sum(buffer.bytes_reached(layout.size) for buffer, layout in places)
    return timing.Activity(f"{function}: {name}", tuple(step.lines), nbytes)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times each kernel, library call and copy between devices that this thread starts within the block."""
    result = Profile()
    token = timing.recording.set(result._timeline)
    try:
        with modes.changed(timed=result._timed):
            yield result
    finally:
        timing.recording.reset(token)
        result._runs.clear()
