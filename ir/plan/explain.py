"""A plan as text: each step, where it comes from, what it moves, and why it stands alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.steps import Call, Launch, Plan, Repeat, Step, Transfer
from fusee.ir.source import Line


def explain(plan: Plan, kernel_names: Mapping[Kernel, str]) -> str:
    stats = ", ".join(f"{name}={value}" for name, value in plan.stats._asdict().items())
    return "\n".join([*_Explainer(kernel_names).lines(plan.body.steps), stats]) + "\n"


def source_lines(lines: Sequence[Line]) -> list[str]:
    return [f"{line}: {line.text}" if line.text else str(line) for line in sorted(set(lines))]


def loops_of(kernel: Kernel) -> str:
    def extents(axes: Sequence[Axis]) -> str:
        return " x ".join(str(axis.extent) for axis in axes)

    parallel = f"{extents(kernel.parallel) or 1} in parallel"
    return f"{parallel}, reducing {extents(kernel.reduced)}" if kernel.reduced else parallel


def step_title(step: Step, kernel_names: Mapping[Kernel, str]) -> str:
    match step:
        case Launch():
            return f"kernel {kernel_names[step.binding.kernel]} on {step.device}: {loops_of(step.kernel)}"
        case Transfer():
            return step.describe()
        case Call():
            return f"library call: {step.describe()}"
        case Repeat(trips=None):
            return "loop while a condition holds"
        case Repeat():
            match step.body.steps:
                case [Launch() as launch] if trips := launch.binding.kernel.trips:
                    return f"loop of {trips.total} trips, run inside its kernel"
            return f"loop of {step.trips} trips"
    return "branch"


class _Explainer:
    def __init__(self, kernel_names: Mapping[Kernel, str]) -> None:
        self.kernel_names = kernel_names
        self.names: dict[Buffer, str] = {}

    def _buffers(self, buffers: Sequence[Buffer]) -> str:
        names = [b.label or self.names.setdefault(b, f"{b.role}{len(self.names)}") for b in buffers]
        return ", ".join(
            f"{name} ({b.nbytes:,} {'pinned ' if b.is_pinned else ''}bytes)" for name, b in zip(names, buffers)
        )

    def lines(self, steps: Sequence[Step]) -> Iterator[str]:
        for number, step in enumerate(steps, 1):
            yield f"{number}. {step_title(step, self.kernel_names)}"
            yield from (f"     {line}" for line in source_lines(step.lines))
            for verb, buffers in (("reads", step.reads), ("writes", step.writes)):
                if buffers:
                    yield f"   {verb} {self._buffers(buffers)}"
            for buffer in step.writes:
                if buffer.note and buffer.role == "temporary":
                    yield f"   {self.names[buffer]} is stored because {buffer.note}"
            yield from (f"   {note}" for note in step.notes)
            for position, body in enumerate(step.bodies):
                if position:
                    yield "   otherwise"
                yield from (f"     {line}" for line in self.lines(body.steps))
