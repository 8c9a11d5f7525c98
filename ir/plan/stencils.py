"""Time tiling on a GPU: chooses the runs of stencils that become one kernel, whose steps pass through registers.

Each point's arithmetic is unchanged, and so are its bits. `unroll_sweeps` gives a loop's body such a run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusee.ir import sizes
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Expr, Load, in_order
from fusee.ir.kernel.grids import Grid, OffGrid, grid_of, is_plain
from fusee.ir.kernel.halos import TileCosts
from fusee.ir.kernel.kernel import Kernel, Store
from fusee.ir.plan.steps import Body, Launch, Plan, Repeat, Step
from fusee.ir.plan.versions import Read, Use, Version, Write
from fusee.ir.targets.gpu import Gpu


@dataclass
class _Group:
    """Launches that can be one kernel, and the small ones among them that can run before it."""

    kernel: Kernel
    members: list[Launch]
    ahead: list[Launch]
    before: dict[Buffer, Version] = field(default_factory=dict)  # what it finds in each buffer
    after: dict[Buffer, Version] = field(default_factory=dict)  # and leaves there

    def __post_init__(self) -> None:
        for use in (use for launch in self.members for use in launch.uses):
            found = use.over if isinstance(use, Write) else use.version
            if found and found.buffer not in self.after:
                self.before.setdefault(found.buffer, found)
            if isinstance(use, Write):
                self.after[use.version.buffer] = use.version


def join_stencils(plan: Plan) -> None:
    _join(plan.body, plan)


def _join(body: Body, plan: Plan) -> None:
    search, steps, run, position = _Search(body, plan), list[Step](), list[_Group](), 0
    while position < len(body.steps):
        if group := search.best_from(position):
            run.append(group)
            position += len(group.members) + len(group.ahead)
            continue
        step, position = body.steps[position], position + 1
        steps += [*_launches(run, plan.builder), step]
        run.clear()
        if not isinstance(step, Repeat) or step.dependence:  # an independent trip may become one lane
            for inner in step.bodies:
                _join(inner, plan)
    body.steps = [*steps, *_launches(run, plan.builder)]


class _Search:
    def __init__(self, body: Body, plan: Plan) -> None:
        self.steps, self.plan = body.steps, plan
        self._last_read: dict[Buffer, float] = {b: n for n, step in enumerate(body.steps) for b in step.reads}
        self._last_read |= {use.version.buffer: math.inf for use in body.closing}

    def best_from(self, start: int) -> _Group | None:
        first = self.steps[start]
        if not isinstance(first, Launch) or not isinstance(gpu := self.plan.options.target(first.device), Gpu):
            return None
        if not any(_is_large(buffer, gpu) for buffer in first.writes):
            return None
        run: list[Any] = list(itertools.takewhile(_may_join, self.steps[start : start + 4 * gpu.most_joined]))
        groups = [each for each in self._groups_of(run, start, gpu) if each[0] >= gpu.least_tiling_gain]

        def overall(gain: float, group: _Group) -> float:
            """If the rest of the run is cut alike. Its last group would take as long, however short."""
            count = len(run) / (len(group.members) + len(group.ahead))
            return gain * count / math.ceil(count)

        return max(groups, key=lambda each: overall(*each))[1] if groups else None

    def _groups_of(self, run: Sequence[Launch], start: int, gpu: Gpu) -> Iterator[tuple[float, _Group]]:
        """Each start of the run that can be one kernel, with its gain."""
        shapes = (grid_of(step.kernel) for step in run if _is_large(step.kernel.stores[0].buffer, gpu))
        if not (shape := next(filter(None, shapes), ())):
            return
        grid, members, ahead, read = Grid(shape, self.plan.builder, gpu.widest_shift), [], [], set[Buffer]()
        for position, step in enumerate(run[: gpu.most_joined], start):
            if step.device != run[0].device:
                return
            is_small = not any(_is_large(buffer, gpu) for buffer in step.buffers)
            if is_small and grid.written.keys().isdisjoint(step.buffers) and read.isdisjoint(step.writes):
                ahead.append(step)
                continue
            try:
                grid.add(step.kernel)
            except OffGrid:
                return
            members.append(step)
            read.update(step.reads)
            live = [b for b in grid.written if b.role != "temporary" or self._last_read.get(b, 0) > position]
            kernel = grid.kernel(live or step.writes)
            if sum(gpu.weight(expr.cost) for expr in kernel.exprs) > gpu.most_expressions:
                return
            if gain := _gain(kernel, gpu):
                yield gain, _Group(grid.kernel(grid.written), list(members), list(ahead))


def _is_large(buffer: Buffer, gpu: Gpu) -> bool:
    is_near = 8 * sizes.example(buffer.nbytes) >= gpu.least_tiled_bytes  # a hint would narrow any other size
    return is_near and sizes.hint(buffer.nbytes) >= gpu.least_tiled_bytes


def _may_join(step: Step) -> bool:
    return isinstance(step, Launch) and is_plain(step.kernel)


def _gain(kernel: Kernel, gpu: Gpu) -> float:
    """Over ordinary kernels, which would store and load each computed value that a neighbour needs."""
    passed = {shift.args[0] for shift in kernel.shifts if any(shift.steps) and not isinstance(shift.args[0], Load)}
    if not passed or not (tiles := (costs := TileCosts(kernel, gpu)).ranked()):
        return 0
    return (costs.loaded + costs.stored + 2 * sum(value.dtype.itemsize for value in passed)) / costs.of(tiles[0])


def _launches(run: Sequence[_Group], builder: Builder) -> Iterator[Launch]:
    """A value that one group leaves and another replaces needn't be in its own buffer. So they can take turns."""
    large = {b for group in run for b in group.after} - {b for group in run for x in group.ahead for b in x.buffers}
    for number, group in enumerate(run):
        for buffer, version in group.after.items():
            if buffer in large and any(buffer in later.after for later in run[number + 1 :]):
                version.buffer = _spare(buffer)
    for group in run:
        yield from group.ahead
        yield from _launch(group, builder)


def _spare(buffer: Buffer) -> Buffer:
    return Buffer(buffer.dtype, buffer.size, buffer.device, note="time-tiled stencils can't write over what they read")


def _launch(group: _Group, builder: Builder) -> Iterator[Launch]:
    def reloaded(expr: Expr) -> Expr:
        found = isinstance(expr, Load) and group.before[expr.buffer].buffer
        return builder.add(Load(expr.dtype, expr.args, found)) if found else expr

    kernel, device = group.kernel.rewritten(builder, group.kernel.axes, {}, reloaded), group.members[0].device
    lines, in_use = [line for launch in group.members for line in launch.lines], _read_by_others(kernel)
    homes = {b: Version(_spare(b)) if final.buffer in in_use else final for b, final in group.after.items()}
    kernel = kernel.with_stores(lambda store: store._replace(buffer=homes[store.buffer].buffer))
    note = f"time-tiled: it does the work of {len(group.members)} launches, and their values stay in registers"
    uses: list[Use] = [*map(Read, group.before.values()), *map(Write, homes.values())]
    yield Launch(kernel, device, lines=lines, notes=[note], uses=uses)
    for buffer, final in group.after.items():
        if (home := homes[buffer]) is not final:
            axis = Axis(0, buffer.size)
            copy = Store(final.buffer, builder.index(axis.index), builder.load(home.buffer, axis.index))
            yield Launch(Kernel((axis,), (copy,)), device, lines=lines, uses=[Read(home), Write(final)])


def _read_by_others(kernel: Kernel) -> set[Buffer]:
    """The buffers from which a point may need an element that isn't its own."""
    own, shifted = {store.buffer: store.address for store in kernel.stores}, set(in_order(kernel.shifts))
    return {load.buffer for load in kernel.loads if load in shifted or load.address is not own.get(load.buffer)}
