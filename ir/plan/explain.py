"""A plan as text: each step, where it comes from, what it moves, and why it stands alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Dot
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.steps import Call, Launch, Nest, Plan, Repeat, Step, Transfer
from fusee.ir.sizes import example
from fusee.ir.source import Line

Names: TypeAlias = Mapping[Kernel | Nest, str]


def explain(plan: Plan, kernel_names: Names) -> str:
    stats = ", ".join(f"{name}={value}" for name, value in plan.stats._asdict().items())
    return "\n".join([*_Explainer(kernel_names).lines(plan.body.steps), stats]) + "\n"


def source_lines(lines: Sequence[Line]) -> list[str]:
    return [f"{line}: {line.text}" if line.text else str(line) for line in sorted(set(lines))]


def loops_of(kernel: Kernel) -> str:
    def extents(axes: Sequence[Axis]) -> str:
        is_open = {axis for axis, limit in kernel.limits.items() if isinstance(limit, Buffer)}
        return " x ".join(f"up to {axis.extent}" if axis in is_open else str(axis.extent) for axis in axes)

    parallel = f"{extents(kernel.parallel) or 1} in parallel"
    if kernel.multiplies:
        terms = " and ".join(str(inner.axis.extent) for inner in kernel.inners if isinstance(inner, Dot))
        return f"{parallel}, with matrix products of {terms} terms"
    return f"{parallel}, reducing {extents(kernel.reduced)}" if kernel.reduced else parallel


def step_title(step: Step, kernel_names: Names) -> str:
    match step:
        case Launch(is_inline=True):
            return f"inline: {loops_of(step.kernel)}"
        case Launch():
            return f"kernel {kernel_names[step.binding.kernel]} on {step.device}: {loops_of(step.kernel)}"
        case Transfer():
            return step.describe()
        case Call():
            return f"library call: {step.describe()}"
        case Nest():
            return f"{kernel_names[step]} on {step.device}: one function"
        case Repeat():
            return f"{_trips(step)}, {_order(step)}"
    return "branch"


def _trips(loop: Repeat) -> str:
    if loop.condition:
        return "loop while a condition holds"
    return "loop of a run-time number of trips" if loop.count else f"loop of {loop.trips} trips"


def _order(loop: Repeat) -> str:
    if loop.dependence:
        return f"sequential, because {loop.dependence}"
    return "parallel" if loop.is_parallel else "independent, but not shared out"


class _Explainer:
    def __init__(self, kernel_names: Names) -> None:
        self.kernel_names = kernel_names
        self.names: dict[Buffer, str] = {}

    def _buffers(self, buffers: Sequence[Buffer]) -> str:
        names = [b.label or self.names.setdefault(b, f"{b.role}{len(self.names)}") for b in buffers]
        return ", ".join(
            f"{name} ({example(b.nbytes):,} {'pinned ' if b.is_pinned else ''}bytes)" for name, b in zip(names, buffers)
        )

    def lines(self, steps: Sequence[Step]) -> Iterator[str]:
        for number, step in enumerate(steps, 1):
            yield f"{number}. {step_title(step, self.kernel_names)}"
            yield from (f"     {line}" for line in source_lines(step.lines))
            for verb, buffers in (("reads", step.reads), ("writes", step.writes)):
                if buffers:
                    yield f"   {verb} {self._buffers(buffers)}"
            for buffer in step.writes:
                if buffer.note and buffer.role == "temporary" and buffer in self.names:
                    yield f"   {self.names[buffer]} is stored because {buffer.note}"
            if step.wave and isinstance(step, Launch):
                yield f"   time-tiled: up to {step.wave.depth} launches go through the cache together"
            yield from (f"   {note}" for note in step.notes)
            for position, body in enumerate(step.bodies):
                if position:
                    yield "   otherwise"
                yield from (f"     {line}" for line in self.lines(body.steps))
