"""The passes that finish each launch, once fusion has settled what it does."""

from __future__ import annotations

from dataclasses import replace

from fusee.ir.dtypes import I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.kernel.kernel import Kernel, Trips
from fusee.ir.kernel.loops import normalise
from fusee.ir.kernel.share import Binding, share
from fusee.ir.plan.steps import Launch, Plan, Repeat, walk

MOST_DISTINCT_KERNELS = 1000
ENDLESS = 2**62  # trips, with room to count past them


def normalised(kernel: Kernel, plan: Plan, device: str) -> Kernel:
    return normalise(kernel, plan.builder, plan.options.target(device), unroll=not plan.options.any_shape)


def normalise_loops(plan: Plan) -> None:
    for launch in plan.launches:
        launch.kernel = normalised(launch.kernel, plan, launch.device)


def mark_queued_loops(plan: Plan) -> None:
    """Tells the kernels in a loop if later trips will run even after one of their checks has failed."""
    loops = [step for step in plan.all_steps if isinstance(step, Repeat)]
    for step in {step for loop in loops for step in walk(loop.body.steps)}:
        if isinstance(step, Launch) and plan.options.target(step.device).queues_launches:
            step.kernel = replace(step.kernel, in_loop=True)


def share_kernels(plan: Plan) -> None:
    """Gives each launch its binding."""
    everything, options = plan.launches, plan.options
    for device in {launch.device for launch in everything}:
        launches = [launch for launch in everything if launch.device == device]
        kernels = [launch.kernel for launch in launches]
        for launch, binding in zip(
            launches, share(kernels, options.target(device).specialised_sizes, options.any_shape)
        ):
            launch.binding = binding
    if (count := len({launch.binding.kernel for launch in everything})) > MOST_DISTINCT_KERNELS:
        raise UnsupportedError(
            f"the function needs {count} distinct kernels, and the limit is {MOST_DISTINCT_KERNELS}. "
            "Write its long Python loops with fusee.fori_loop, or jit one step and loop in Python."
        )


def run_trips_in_kernels(plan: Plan) -> None:
    """Moves a loop whose body is one small kernel into that kernel."""
    for step in plan.all_steps:
        match step:
            case Repeat(body=body) if len(body.steps) == 1 and isinstance(launch := body.steps[0], Launch):
                _run_trips_in_kernel(step, launch, plan)


def _run_trips_in_kernel(loop: Repeat, launch: Launch, plan: Plan) -> None:
    target = plan.options.target(launch.device)
    kernel, buffers, scalars, extents = launch.binding
    if not target.runs_trips_in_kernel or kernel.size > target.small_body or kernel.limits:
        return
    condition = None
    if loop.condition:
        if loop.condition.buffer not in buffers:
            return
        condition = kernel.pointers[buffers.index(loop.condition.buffer)]
    if loop.counter not in scalars:
        scalars = [*scalars, loop.counter]
        kernel = replace(kernel, scalars=(*kernel.scalars, I64))
    batch = target.batch_points // kernel.size
    trips = Trips(scalars.index(loop.counter), batch, ENDLESS if loop.trips is None else loop.trips, condition)
    launch.binding = Binding(replace(kernel, trips=trips), buffers, scalars, extents)
    if loop.trips:
        loop.trips = -(-loop.trips // batch)
