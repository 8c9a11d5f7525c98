"""Chooses which kernels to merge, taking them in program order.

A kernel moves up to the last step that it depends on, through a read after a write, a write after
a read, or a write after a write, and joins that step if `merging.py` allows. Otherwise it may join
a recent kernel that it doesn't depend on. A kernel of checks waits for one that reads what it reads.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.merging import Refusal, merge, with_checks
from fusee.ir.plan.steps import Launch, Plan, Step
from fusee.ir.source import Line

NONE = -1  # in place of a step's position


def fuse(plan: Plan) -> None:
    for body in plan.all_bodies:
        body.steps = _Fuser(plan).run(body.steps)


class _Fuser:
    def __init__(self, plan: Plan) -> None:
        self.builder, self.options, self.target = plan.builder, plan.options, plan.options.target()
        self.steps: list[Step] = []
        self.last_write: dict[Buffer, int] = {}
        self.last_use: dict[Buffer, int] = {}
        self.floor = 0  # nothing moves above a loop or a branch
        self.last_raising = NONE  # later checks stay behind a call that may raise
        self.trips = collections.Counter[tuple[Line, ...]]()  # the single-element kernels made from each set of lines
        self.waiting_checks: list[Launch] = []

    def run(self, steps: Sequence[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Launch) and not step.kernel.stores:
                self._add_check(step)
            else:
                self._add(step)
        self._stop_waiting(self.waiting_checks)
        return self.steps

    def _add(self, step: Step) -> None:
        if step.bodies or step.may_raise:
            self._stop_waiting(self.waiting_checks)
        else:
            self._stop_waiting([check for check in self.waiting_checks if not set(check.reads).isdisjoint(step.writes)])
        position = self._fuse(step) if isinstance(step, Launch) else self._append(step)
        self.waiting_checks = [
            each for each in self.waiting_checks if not self._attach(each, position, must_share=True)
        ]
        if step.may_raise:
            self.last_raising = position
        if step.bodies:
            self.floor = len(self.steps)

    def _append(self, step: Step) -> int:
        self.steps.append(step)
        return self._record(step, len(self.steps) - 1)

    def _record(self, step: Step, position: int) -> int:
        for buffer in step.writes:
            self.last_write[buffer] = self.last_use[buffer] = position
        for buffer in step.reads:
            self.last_use[buffer] = max(position, self.last_use.get(buffer, NONE))
        return position

    def _dependency(self, step: Step) -> int:
        """The last step that `step` can't move above."""
        after_writes = [self.last_write.get(buffer, NONE) for buffer in step.reads]
        after_uses = [self.last_use.get(buffer, NONE) for buffer in step.writes]
        return max(after_writes + (after_uses or [self.last_raising]))

    def _recent(self, first: int) -> range:
        """The last few positions, backwards, down to `first` at most."""
        return range(max(first, self.floor, len(self.steps) - self.target.look_back), len(self.steps))[::-1]

    def _candidates(self, dependency: int) -> list[int]:
        later = list(self._recent(dependency + 1))
        return [dependency, *later] if dependency >= self.floor else later

    def _fuse(self, launch: Launch) -> int:
        dependency, is_trip = self._dependency(launch), self._is_trip_of_long_loop(launch)
        before = dependency if dependency != NONE else len(self.steps) - 1
        for position in self._candidates(dependency):
            receiver = self.steps[position]
            if not isinstance(receiver, Launch) or receiver.device != launch.device:
                continue
            try:
                if is_trip and set(launch.lines) <= set(receiver.lines):
                    raise Refusal("the trips of a long loop over single elements share one kernel instead")
                target = self.options.target(launch.device)
                merged = merge(receiver.kernel, launch.kernel, self.builder, target, position == dependency)
            except Refusal as refusal:
                if position == before:
                    launch.notes.append(f"not fused with the kernel before it: {refusal}")
            else:
                _absorb(receiver, launch, merged)
                return self._record(launch, position)
        return self._append(launch)

    def _is_trip_of_long_loop(self, launch: Launch) -> bool:
        if launch.kernel.size > 1:
            return False
        lines = tuple(dict.fromkeys(launch.lines))
        if launch.device == "cpu":  # where a launch costs next to nothing
            self.trips[lines] += 1
        return self.trips[lines] > self.target.few_trips

    def _add_check(self, check: Launch) -> None:
        candidates = self._candidates(self._dependency(check))
        if not any(self._attach(check, position, must_share=True) for position in candidates):
            self.waiting_checks.append(check)
            self._stop_waiting(self.waiting_checks[: -self.target.waiting_checks])

    def _stop_waiting(self, checks: Sequence[Launch]) -> None:
        self.waiting_checks = [check for check in self.waiting_checks if check not in checks]
        for check in checks:
            candidates = self._recent(self._dependency(check))
            if not any(self._attach(check, position, must_share=False) for position in candidates):
                self._append(check)

    def _attach(self, check: Launch, position: int, must_share: bool) -> bool:
        receiver = self.steps[position]
        if not isinstance(receiver, Launch) or receiver.device != check.device or position < self._dependency(check):
            return False
        merged = with_checks(receiver.kernel, check.kernel, self.builder, self.options.target(check.device), must_share)
        if merged:
            _absorb(receiver, check, merged)
            self._record(check, position)
        return merged is not None


def _absorb(receiver: Launch, guest: Launch, merged: Kernel) -> None:
    receiver.kernel = merged
    receiver.lines += guest.lines
    receiver.uses += guest.uses
