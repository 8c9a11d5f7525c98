"""Chooses the loops and branches that become one function, a nest, and the loops in it whose trips run at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.loops import unrolled
from fusee.ir.plan.steps import Body, Choose, Launch, LibraryCall, Nest, Plan, Product, Repeat, Step, walk
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import WARP, Gpu


def form_nests(plan: Plan) -> None:
    _form_nests(plan.body, plan)
    if any(step.bodies for step in plan.body.steps):
        _place_locals(plan)


def _form_nests(body: Body, plan: Plan) -> None:
    for position, step in enumerate(body.steps):
        if not isinstance(step, (Repeat, Choose)):
            continue
        target = plan.options.target(step.device)
        if _on_gpu(step, target, plan) if isinstance(target, Gpu) else _on_cpu(step, plan.options.tuning.cpu):
            details = [number for number, site in enumerate(plan.sites) if site.is_detail]
            body.steps[position] = Nest(Body([step], []), step.device, len(plan.sites), details, lines=step.lines)
        else:
            for inner in step.bodies:
                _form_nests(inner, plan)


def _outsider(control: Repeat | Choose, allowed: tuple[type[Step], ...]) -> Step | None:
    """A step in it that a nest can't hold."""
    for step in walk([control]):
        if not isinstance(step, (Repeat, Choose, *allowed)) or any(b.device != control.device for b in step.buffers):
            return step
    return None


def work_of(steps: Sequence[Step]) -> float:
    """The most that they can cost, in additions."""
    total = 0.0
    for step in steps:
        match step:
            case Launch():
                terms = sum(sizes.hint(inner.axis.extent) for inner in step.kernel.inners)
                total += sizes.hint(step.kernel.size) * (1 + terms + sum(expr.cost for expr in step.kernel.exprs))
            case Repeat():
                total += sizes.hint(step.most_trips) * (1 + work_of(step.body.steps))
            case Choose():
                total += max(work_of(body.steps) for body in step.bodies)
            case _:  # a library's work grows at most with the cube of a side
                total += sum(sizes.hint(buffer.size) for buffer in step.buffers) ** 1.5
    return total


def _on_cpu(control: Repeat | Choose, cpu: Cpu) -> bool:
    if _outsider(control, (Launch, Product, LibraryCall)) or any(step.wave for step in walk([control])):
        return False
    for step in walk([control]):
        if isinstance(step, Launch):
            with sizes.tuning(not step.kernel.rounds_totals):
                step.is_inline = not step.kernel.inners and step.kernel.size <= cpu.largest_inline_kernel
    _choose_threads([control], cpu)
    return True


@sizes.tuning()
def _choose_threads(steps: Sequence[Step], cpu: Cpu) -> None:
    """The outermost independent loops that are worth it, unless they are short and have others inside."""
    for step in steps:
        if isinstance(step, Repeat) and _suits_threads(step, cpu):
            others = [inner for inner in walk(step.body.steps) if _suits_threads(inner, cpu)]
            step.is_parallel = step.most_trips >= cpu.fewest_parallel_trips or not others
        if not (isinstance(step, Repeat) and step.is_parallel):
            for body in step.bodies:
                _choose_threads(body.steps, cpu)


def _suits_threads(step: Step, cpu: Cpu) -> bool:
    if isinstance(step, Choose) or (isinstance(step, Repeat) and (step.dependence or step.most_trips < 2)):
        return False
    return work_of([step]) >= cpu.chunk_work


def _on_gpu(control: Repeat | Choose, gpu: Gpu, plan: Plan) -> bool:
    if _outsider(control, (Launch,)):
        return False
    launches = [step for step in walk([control]) if isinstance(step, Launch)]
    if any(launch.kernel.inners for launch in launches):
        return False
    loops = _lanes(control) if isinstance(control, Repeat) else []
    lanes = math.prod(loop.most_trips for loop in loops)
    if lanes > 1 and _suits_lanes(launches, lanes, gpu):
        for loop in loops:
            loop.is_parallel = True
    elif not _suits_one_thread(control, launches, gpu):
        return False
    for launch in launches:
        launch.is_inline = True
        if sizes.always_at_most(launch.kernel.size, gpu.largest_inline_kernel):
            launch.kernel = unrolled(launch.kernel, plan.builder)
    return True


def _lanes(loop: Repeat) -> list[Repeat]:
    """An independent loop, and those inside it that each lane can take one trip of."""
    if loop.dependence:
        return []
    *before, last = loop.body.steps or [loop]
    if not isinstance(last, Repeat) or last is loop or last.trips is None:
        return [loop]
    repeated = {buffer for step in before for buffer in step.writes}
    written = {buffer for step in walk([last]) for buffer in step.writes}
    if not all(isinstance(step, Launch) for step in before) or not repeated.isdisjoint([*loop.shared, *written]):
        return [loop]
    # The steps before it are repeated in each lane, so they must not read what other lanes write.
    if any(buffer in written for step in before for buffer in step.reads):
        return [loop]
    return [loop, *_lanes(last)]


@sizes.tuning()
def _suits_lanes(launches: Sequence[Launch], lanes: int, gpu: Gpu) -> bool:
    """One thread runs a whole kernel of each trip, so there must be more trips than a kernel has points."""
    largest = max((_usual_points(launch.kernel, lanes) for launch in launches), default=0)
    return largest <= max(lanes, gpu.largest_inline_kernel)


def _usual_points(kernel: Kernel, lanes: int) -> int:
    """Slices that many trips take, such as a sparse matrix's rows, are mostly far shorter than their arrays."""
    fixed = points([axis for axis in kernel.axes if axis not in kernel.limits])
    return kernel.size if lanes < WARP * WARP else fixed * min(WARP ** len(kernel.limits), kernel.size // fixed)


@sizes.tuning()
def _suits_one_thread(control: Step, launches: Sequence[Launch], gpu: Gpu) -> bool:
    inner = [step for step in walk([control]) if isinstance(step, Repeat) and not step.dependence]
    if any(loop.most_trips > gpu.most_serial_trips for loop in inner):
        return False
    return all(launch.kernel.size <= gpu.largest_inline_kernel for launch in launches)


def _place_locals(plan: Plan) -> None:
    """Gives a temporary that lives only in a nest, or in a trip of one of its loops, to that body.

    A large one stays in the arena, unless each parallel trip needs its own.
    """
    scopes: dict[Buffer, tuple[Step, ...]] = {}
    for step, around in _with_scopes(plan.body.steps, ()):
        for buffer in [*step.buffers, *(step.shared if isinstance(step, Repeat) else ())]:
            known = scopes.get(buffer, around)
            scopes[buffer] = tuple(a for a, b in zip(known, around) if a is b)
    for buffer, around in scopes.items():
        if buffer.is_in_arena and any(isinstance(step, Nest) for step in around):
            is_private = any(isinstance(step, Repeat) and step.is_parallel for step in around)
            if is_private or (
                not sizes.is_open(buffer.size) and buffer.size <= plan.options.target(buffer.device).largest_local
            ):
                buffer.role = "local"
                around[-1].bodies[0].locals.append(buffer)


def _with_scopes(steps: Sequence[Step], around: tuple[Step, ...]) -> Iterator[tuple[Step, tuple[Step, ...]]]:
    for step in steps:
        yield step, around
        for body in step.bodies:
            yield from _with_scopes(body.steps, around if isinstance(step, Choose) else (*around, step))
