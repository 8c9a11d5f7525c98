"""Time tiling: finds the kernels that should go through their arrays together, a cache's worth at a time.

Such a wave is a chain of launches, or all the trips of a loop. The runtime holds back its launches, and then
interleaves their tasks in any order that their addresses allow (`runtime/native/waves.c`). So no bit changes, and
this pass decides only where that pays.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.footprints import LEADING_AXES, Footprint, footprints
from fusee.ir.plan.steps import Body, Launch, Plan, Repeat, Step, Wave
from fusee.ir.sizes import example
from fusee.ir.targets.cpu import Cpu


def form_waves(plan: Plan) -> None:
    if isinstance(cpu := plan.options.target(), Cpu) and not plan.options.is_exported:
        _WaveFinder(cpu).search(plan.body, may_chain=True)


class _WaveFinder:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self._rotations: list[list[Buffer]] = []  # of the loops so far
        self._footprints: dict[Launch, list[Footprint]] = {}

    def search(self, body: Body, may_chain: bool) -> None:
        """Inside a loop or a branch a chain would keep it from being a nest, so only whole loops are taken."""
        chain: list[Launch] = []
        for step in body.steps:
            if may_chain and isinstance(step, Launch) and self._can_wait(step):
                if self._is_large(step) and not self._follows(step, chain[-self.cpu.deepest_wave :]):
                    self._close(chain)
                chain += [step] if chain or self._is_large(step) else []
                continue
            self._close(chain)
            if not (isinstance(step, Repeat) and self._takes_loop(step)):
                for inner in step.bodies:
                    self.search(inner, may_chain=False)
        self._close(chain)

    def _can_wait(self, step: Step) -> bool:
        if not isinstance(step, Launch) or step.device != "cpu":
            return False
        kernel = step.kernel
        return not (kernel.has_checks or kernel.controls or kernel.multiplies)

    def _is_large(self, launch: Launch) -> bool:
        point_bytes = sum(buffer.dtype.itemsize for buffer in self._large_buffers(launch))
        return point_bytes > 0 and point_bytes * sizes.hint(launch.kernel.size) >= self.cpu.least_wave_bytes

    def _large_buffers(self, launch: Launch) -> set[Buffer]:
        return {buffer for buffer in launch.buffers if example(buffer.nbytes) > self.cpu.wave_round_bytes}

    def _of_one_point(self, launch: Launch) -> list[Footprint]:
        if launch not in self._footprints:
            self._footprints[launch] = footprints(launch.kernel, [1] * LEADING_AXES, self.cpu.wave_bytes)
        return self._footprints[launch]

    def _lag(self, launch: Launch, others: Sequence[Launch]) -> int | None:
        """How many bytes it must stay behind the others, or None if it needs all of something that they write."""
        written = {buffer for other in others if self._is_large(other) for buffer in other.writes}
        written.update(*(rotation for rotation in self._rotations if not written.isdisjoint(rotation)))
        for other in others:  # a small result of theirs, such as a total, waits for them too
            written.update(other.writes if not written.isdisjoint(other.reads) else ())
        shared = [each for each in self._of_one_point(launch) if each.buffer in written]
        return max(each.reach for each in shared) // 2 if shared and all(each.moves for each in shared) else None

    def _follows(self, launch: Launch, chain: Sequence[Launch]) -> bool:
        lag = self._lag(launch, chain)
        return lag is not None and self._depth(launch, lag) > 1

    def _depth(self, launch: Launch, lag: int) -> int:
        """How many such launches a cache can hold the fronts of. Wide ones, such as planes, need the shared cache."""
        cpu, arrays = self.cpu, len(self._large_buffers(launch))
        rooms = (size // arrays - cpu.wave_round_bytes for size in (cpu.wave_bytes, cpu.shared_wave_bytes))
        own, shared = (min(room // max(lag, 1), cpu.deepest_wave) for room in rooms)
        return own if own >= cpu.shallow_wave else shared

    def _close(self, chain: list[Launch]) -> None:
        while chain and not self._is_large(chain[-1]):
            chain.pop()
        if chain[1:]:
            self._mark(chain)
        chain.clear()

    def _takes_loop(self, loop: Repeat) -> bool:
        steps = [step for step in loop.body.steps if isinstance(step, Launch) and self._can_wait(step)]
        large = list(filter(self._is_large, steps))
        if loop.condition or not loop.dependence or not large or len(steps) < len(loop.body.steps):
            return False
        self._rotations += loop.rotations
        if not all(self._follows(launch, steps) for launch in large):
            return False
        loop.wave = self._mark(steps)
        return True

    def _mark(self, launches: Sequence[Launch]) -> Wave:
        large = list(filter(self._is_large, launches))
        lags = {launch: self._lag(launch, large) or 0 for launch in large}
        depth = max(2, min(self._depth(launch, lag) for launch, lag in lags.items()))
        wave = Wave(depth, max(lags.values()))
        for launch in launches:
            launch.wave = wave
            step = max((example(each.steps[0]) for each in self._of_one_point(launch)), default=0)
            if step and launch not in lags:  # as down a column, where one task would span the whole array
                launch.kernel = replace(launch.kernel, thickest_slab=max(1, self.cpu.wave_round_bytes // step))
        return wave
