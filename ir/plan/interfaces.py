"""What some steps of a nest need from outside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir.dtypes import DType
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import CallParameter, LoopCounter, Parameter
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.share import Immediate, Scalar
from fusee.ir.plan.steps import Body, Launch, Nest, Repeat, Step, walk


class Interface(NamedTuple):
    buffers: list[Buffer]
    scalars: dict[CallParameter | LoopCounter, DType]
    written: set[Buffer]


def interface_of(body: Body, counter: LoopCounter | None = None) -> Interface:
    """`counter` is that of the body's own loop."""
    steps = list(walk(body.steps))
    own = {*body.locals, *(buffer for step in steps for inner in step.bodies for buffer in inner.locals)}
    buffers = dict.fromkeys(buffer for step in steps for buffer in step.buffers if buffer not in own)
    counters = {counter, *(step.counter for step in steps if isinstance(step, Repeat))}
    scalars = {source: dtype for step in steps for source, dtype in _scalars(step) if source not in counters}
    written = {buffer for step in steps for buffer in step.writes}
    written.update(b for step in steps if isinstance(step, Repeat) for rotation in step.rotations for b in rotation)
    return Interface(list(buffers), scalars, written)


def arguments_of(nest: Nest) -> Interface:
    inner = interface_of(nest.body)
    return inner._replace(buffers=[*inner.buffers, *nest.buffers])


class Arguments(NamedTuple):
    """Of a launch of a kernel or of a nest, in order."""

    code: Kernel | Nest
    buffers: Sequence[Buffer]
    scalars: Sequence[Scalar]
    dtypes: Sequence[DType]  # of those
    has_errors: bool
    has_trips: bool
    extents: Sequence[int] = ()


def arguments_of_launch(step: Launch | Nest) -> Arguments:
    if isinstance(step, Nest):
        buffers, types, _ = arguments_of(step)
        return Arguments(step, buffers, list(types), list(types.values()), step.sites > 0, step.sites > 0)
    kernel, buffers, scalars, extents = step.binding
    return Arguments(kernel, buffers, scalars, kernel.scalars, kernel.has_checks, kernel.checks_in_loop, extents)


def _scalars(step: Step) -> Sequence[tuple[CallParameter | LoopCounter, DType]]:
    if not isinstance(step, Launch):
        return []
    if step.is_inline:
        return [(expr.source, expr.dtype) for expr in step.kernel.exprs if isinstance(expr, Parameter)]
    kernel, _, scalars, _ = step.binding
    return [(scalar, dtype) for scalar, dtype in zip(scalars, kernel.scalars) if not isinstance(scalar, Immediate)]
