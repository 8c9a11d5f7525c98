"""Runs a strip of independent trips in vector lanes, although each has a sequential loop inside it.

Each trip runs alone as far as that inner loop. Then all take its steps together, for as long as enough of them are
still going. Then each finishes alone. A trip's own operations keep their order, so no bit changes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusee.backends.c import trips
from fusee.backends.c.inline import scalar_name
from fusee.backends.c.spelling import c_type
from fusee.backends.c.steps import StepPrinter, length_of
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Parameter, in_order
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.plan.steps import Body, Choose, Launch, Repeat, Step, walk
from fusee.ir.targets.cpu import Cpu


class Turn(NamedTuple):
    """A step on the way to the inner loop: a branch around it, or that loop itself."""

    body: Body
    position: int

    @property
    def step(self) -> Step:
        return self.body.steps[self.position]

    @property
    def before(self) -> list[Step]:
        return self.body.steps[: self.position]

    @property
    def after(self) -> list[Step]:
        return self.body.steps[self.position + 1 :]


def route_of(loop: Repeat, cpu: Cpu) -> list[Turn]:
    """The way to the inner loop that its trips can take together, if there is one."""
    fewest = cpu.lockstep_lanes * (cpu.fewest_lockstep_tasks if loop.is_parallel else 1)
    if loop.dependence or loop.most_trips < fewest or any(b.size > cpu.largest_cached for b in loop.body.locals):
        return []
    for route in _routes(loop.body):
        # A check after the inner loop could fail in an earlier trip than one before it already has.
        checks = {step for step in walk(loop.body.steps) if step.may_fail}
        later = checks.intersection(step for turn in route for step in walk(turn.after))
        if later in (set(), checks) and _suits_lanes(route[-1].step, loop, cpu):
            return route
    return []


def _routes(body: Body) -> Iterator[list[Turn]]:
    for position, step in enumerate(body.steps):
        if isinstance(step, Repeat):
            yield [Turn(body, position)]
        elif isinstance(step, Choose):
            yield from ([Turn(body, position), *rest] for arm in step.bodies for rest in _routes(arm))


def _suits_lanes(inner: Step, loop: Repeat, cpu: Cpu) -> bool:
    assert isinstance(inner, Repeat)
    if not inner.dependence or inner.rotations or inner.most_trips < cpu.fewest_lockstep_trips:
        return False
    if not trips.is_arithmetic(inner.body, cpu, cpu.tiny_axis):
        return False
    own = {*loop.body.locals, *inner.body.locals}
    accesses = [access for step in walk([inner]) if isinstance(step, Launch) for access in step.kernel.accesses]
    outer = [access for access in accesses if access.buffer not in own]
    strides = trips.Strides(loop)
    strides.note_steps(loop.body.steps)
    if any(strides.of(access.address) is None for access in outer):
        return False
    if any(strides.of(access.address) != 0 for access in accesses if access.buffer in own):
        return False
    if not inner.condition:
        return True
    # A lane that has stopped, or never started, still computes. It must write nothing, and read where it safely can.
    sources = in_order([access.address for access in accesses])
    moves = any(
        x.source == inner.counter if isinstance(x, Parameter) else getattr(x, "buffer", 0) in own for x in sources
    )
    return not moves and all(buffer in own for step in walk(inner.body.steps) for buffer in step.writes)


def _held(buffer: Buffer) -> DType:
    """A truth is as wide as a comparison makes it, or its lanes would have to be packed."""
    return I64 if buffer.dtype == BOOL else storage_type(buffer.dtype)


class Strip:
    """Prints the trips from `first`, as far as `end` allows."""

    def __init__(self, printer: StepPrinter, loop: Repeat, route: Sequence[Turn], first: str, end: str) -> None:
        self.printer, self.loop, self.route, self.first, self.end = printer, loop, route, first, end
        self.line, self.block, self.lanes = printer.line, printer.block, printer.cpu.lockstep_lanes
        inner = route[-1].step
        assert isinstance(inner, Repeat)
        self.inner, self.together = inner, f"together{inner.counter.loop}"
        later = {b for step in walk([inner, *(x for turn in route for x in turn.after)]) for b in step.buffers}
        self.kept = [buffer for buffer in loop.body.locals if buffer in later]

    def print(self) -> None:
        for buffer in self.kept:
            element = c_type(_held(buffer))
            self.line(f"{element} {self._array(buffer)}[{length_of(buffer)}][{self.lanes}] FZ_ALIGNED = {{0}};")
        self.line(f"int64_t turns[{self.lanes}] = {{0}}, going[{self.lanes}] FZ_ALIGNED = {{0}};")
        self.line(f"const int64_t lanes = fz_min({self.end} - {self.first}, {self.lanes});")
        with self._each_lane("lanes"):
            self._approach(self.route)
            self.printer.stop_if_failed(self.loop.body)
            self._keep(self.kept)
        self.line(f"int64_t {self.together} = 0;")
        self._while_enough_go_on() if self.inner.condition else self._while_all_go_on()
        with self._each_lane("lanes"):
            self._finish(0)
            self.printer.stop_if_failed(self.loop.body)

    def _array(self, buffer: Buffer) -> str:
        return f"{self.printer.names[buffer]}_lanes"

    @contextlib.contextmanager
    def _each_lane(self, count: str | int) -> Iterator[None]:
        with self.block(f"for (int64_t lane = 0; lane < {count}; lane++)"):
            self.line(f"const int64_t {scalar_name(self.loop.counter)} = {self.first} + lane;")
            self.printer.declare(self.loop.body.locals)
            for buffer in self.kept:
                name, positions = self.printer.names[buffer], range(length_of(buffer))
                self.line(" ".join(f"{name}[{n}] = {self._array(buffer)}[{n}][lane];" for n in positions))
            yield

    def _keep(self, buffers: Sequence[Buffer], only_if: str = "") -> None:
        for buffer in buffers:
            for n in range(length_of(buffer)):
                place, value = f"{self._array(buffer)}[{n}][lane]", f"{self.printer.names[buffer]}[{n}]"
                bits = f"uint{8 * _held(buffer).itemsize}_t"
                self.line(f"FZ_BLEND({bits}, {place}, {value}, -{only_if});" if only_if else f"{place} = {value};")

    def _approach(self, route: Sequence[Turn]) -> None:
        turn, *rest = route
        self.printer.steps(turn.before)
        if not isinstance(branch := turn.step, Choose):
            test = self.inner.condition
            self.line(f"going[lane] = {self.printer.value(test) if test else self.printer.count(self.inner)};")
            return
        is_true = rest[0].body is branch.if_true
        with self.block(f"if ({'' if is_true else '!'}{self.printer.value(branch.condition)})"):
            self.line("turns[lane]++;")
            self._approach(rest)
        with self.block("else"):
            self.printer.body(branch.if_false if is_true else branch.if_true)

    def _finish(self, turns: int) -> None:
        turn = self.route[turns]
        if turn.step is self.inner:
            self.printer.loop(self.inner, first=self.together)
        else:
            with self.block(f"if (turns[lane] > {turns})"):
                self._finish(turns + 1)
        self.printer.steps(turn.after)

    def _one_step(self, only_if: str = "") -> None:
        self.line(f"const int64_t {scalar_name(self.inner.counter)} = {self.together};")
        self.printer.body(self.inner.body)
        written = {buffer for step in walk(self.inner.body.steps) for buffer in step.writes}
        self._keep([buffer for buffer in self.kept if buffer in written], only_if)

    def _poll(self) -> None:
        self.printer.poll(self.lanes * trips.uncounted_work(self.inner.body.steps, self.printer.cpu))

    def _while_all_go_on(self) -> None:
        """`going` holds each lane's count."""
        self.line("int64_t fewest = INT64_MAX;")
        self.line(f"for (int64_t lane = 0; lane < {self.lanes}; lane++) fewest = fz_min(fewest, going[lane]);")
        with self.block(f"for (; {self.together} < fewest; {self.together}++)"):
            self.line("#pragma omp simd")
            with self._each_lane(self.lanes):
                self._one_step()
            self._poll()

    def _while_enough_go_on(self) -> None:
        assert self.inner.condition
        self.line("int64_t busy = 0;")
        self.line(f"for (int64_t lane = 0; lane < {self.lanes}; lane++) busy += going[lane];")
        with self.block(
            f"for (; lanes == {self.lanes} && busy >= {self.printer.cpu.fewest_busy_lanes}; {self.together}++)"
        ):
            self.line("busy = 0;")
            self.line("#pragma omp simd reduction(+ : busy)")
            with self._each_lane(self.lanes):
                self._one_step(only_if="going[lane]")
                self.line(f"busy += going[lane] &= {self.printer.value(self.inner.condition)};")
            self._poll()
