"""The passes that finish each launch, once fusion has settled what it does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusee.ir import sizes
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.index import ZERO, Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.kernel import Kernel, Store, needs_memory
from fusee.ir.kernel.loops import normalise
from fusee.ir.kernel.share import share
from fusee.ir.plan.steps import Launch, Nest, Plan, Product, Repeat, Step, walk
from fusee.ir.plan.versions import Read, Version, Write
from fusee.ir.targets.gpu import WARP, Gpu

MOST_DISTINCT_KERNELS = 1000


def normalised(kernel: Kernel, plan: Plan, device: str) -> Kernel:
    return normalise(kernel, plan.builder, plan.options.target(device))


def normalise_loops(plan: Plan) -> None:
    for launch in plan.launches:
        launch.kernel = normalised(launch.kernel, plan, launch.device)


def mark_queued_loops(plan: Plan) -> None:
    """Tells the kernels in a loop if later trips will run even after one of their checks has failed."""
    for loop in _queued_loops(plan.body.steps):
        for step in walk(loop.body.steps):
            if isinstance(step, Launch) and not step.is_inline and plan.options.target(step.device).queues_launches:
                step.kernel = replace(step.kernel, in_loop=True)


def _queued_loops(steps: Sequence[Step]) -> Iterator[Repeat]:
    for step in steps:
        if isinstance(step, Repeat):
            yield step
        for body in () if isinstance(step, Nest) else step.bodies:
            yield from _queued_loops(body.steps)


def gate_queued_loops(plan: Plan) -> None:
    """Lets the host queue a while loop's trips without waiting for each one's condition."""
    for loop in _queued_loops(plan.body.steps):
        if (
            loop.condition
            and plan.options.target(loop.device).queues_launches
            and _can_skip(loop.body.steps, loop.device)
        ):
            _gate(loop, loop.condition.buffer, plan.builder)


def _can_skip(steps: Sequence[Step], device: str) -> bool:
    """A product may run on, since it writes only temporaries."""
    for step in steps:
        if isinstance(step, Repeat) and step.trips is not None and _can_skip(step.body.steps, device):
            continue
        if not isinstance(step, (Launch, Nest, Product)) or step.device != device:
            return False
    return True


def _gate(loop: Repeat, condition: Buffer, builder: Builder) -> None:
    """The trip itself changes the condition, so its steps look at a copy."""
    gate = Version(
        Buffer(BOOL, 1, loop.device, note="it lets the host queue trips before it knows that they are needed")
    )
    for step in walk(loop.body.steps):
        if isinstance(step, Nest):
            step.gate = gate.buffer
        elif isinstance(step, Launch) and not step.is_inline:
            step.kernel = replace(step.kernel, gate=gate.buffer)
            step.uses.append(Read(gate))
    copy = Kernel((), (Store(gate.buffer, builder.index(ZERO), builder.load(condition, ZERO)),))
    uses = [use for use in loop.uses if isinstance(use, Read)]
    loop.body.steps.insert(0, Launch(copy, loop.device, lines=loop.lines, uses=[*uses, Write(gate)]))
    loop.is_gated = True


def add_scratch(plan: Plan) -> None:
    """Gives each nest on a GPU its number of programs, and the memory that they need."""
    for body in plan.all_bodies:
        for nest in [step for step in body.steps if isinstance(step, Nest)]:
            if isinstance(gpu := plan.options.target(nest.device), Gpu):
                _size_lanes(nest, gpu)
                if nest.has_checks and not sizes.always_equal(nest.programs, 1):
                    body.steps.insert(body.steps.index(nest), _clearing_earliest(nest, plan.builder))


def _size_lanes(nest: Nest, gpu: Gpu) -> None:
    """A local stays in registers if every access to it has a constant address."""
    accesses = [access for step in nest.steps if isinstance(step, Launch) for access in step.kernel.accesses]
    in_memory = dict.fromkeys(a.buffer for a in accesses if a.buffer.role == "local" and needs_memory(a))
    in_memory |= {
        b: None
        for step in nest.steps
        if isinstance(step, Repeat)
        for b in step.reads
        if b.role == "local" and b.size > 1
    }
    # Independent trips write apart, so there are seldom more than elements. Each program takes more if there are.
    elements = sum(buffer.size for buffer in {buffer for step in nest.steps for buffer in step.writes})
    programs = -(-sizes.smallest(math.prod(loop.most_trips for loop in nest.parallel_loops), elements) // WARP)
    affordable = gpu.most_scratch_bytes // sizes.largest(1, WARP * sum(buffer.nbytes for buffer in in_memory))
    nest.programs = sizes.largest(1, sizes.smallest(programs, gpu.most_lane_programs, affordable))
    nest.scratch = {b: Buffer(b.dtype, b.size * WARP * nest.programs, b.device, note=b.note) for b in in_memory}


def _clearing_earliest(nest: Nest, builder: Builder) -> Launch:
    """The words are a lock, one more than the earliest trip that has failed, and the site at which it did."""
    nest.earliest = buffer = Buffer(I64, 3, nest.device, note="parallel trips must agree on which failed first")
    axis = Axis(0, buffer.size)
    kernel = Kernel((axis,), (Store(buffer, builder.index(axis.index), builder.const(0, I64)),))
    return Launch(kernel, nest.device, lines=nest.lines, uses=[Write(Version(buffer))])


def share_kernels(plan: Plan) -> None:
    """Gives each launch its binding."""
    everything, options = plan.launches, plan.options
    for device in {launch.device for launch in everything}:
        launches = [launch for launch in everything if launch.device == device]
        kernels = [launch.kernel for launch in launches]
        for launch, binding in zip(launches, share(kernels, options.target(device).specialised_sizes)):
            launch.binding = binding
    if (count := len({launch.binding.kernel for launch in everything})) > MOST_DISTINCT_KERNELS:
        raise UnsupportedError(
            f"the function needs {count} distinct kernels, and the limit is {MOST_DISTINCT_KERNELS}. "
            "Make its long loops go over ranges or arrays, or jit one step and loop in Python."
        )
