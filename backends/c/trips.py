"""Decides how a loop in a nest runs its trips: whether in vector lanes, and how often it looks for Ctrl-C."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from fusee.backends.c.spelling import stays_scalar, strip_function
from fusee.ir import sizes
from fusee.ir.dtypes import I64
from fusee.ir.kernel.expr import Apply, Branch, Const, Dynamic, Expr, IndexValue, Load, Parameter, in_order
from fusee.ir.kernel.legalise import legalise
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Body, Choose, Launch, Repeat, Step, walk
from fusee.ir.targets.cpu import Cpu


def runs_in_lanes(loop: Repeat, cpu: Cpu) -> bool:
    return not loop.dependence and is_straight(loop, cpu)


def runs_in_lanes_unrolled(loop: Repeat, cpu: Cpu) -> bool:
    """Whether it does once the loops inside it are unrolled, as those over a small window can be."""
    if loop.dependence or loop.most_trips < cpu.lanes or work_of(loop.body.steps) > cpu.most_unrolled_work:
        return False
    return is_arithmetic(loop.body, cpu, 1, unrolls=True) and _has_short_strides(loop, cpu)


def is_straight(loop: Repeat, cpu: Cpu) -> bool:
    """Whether a trip is scalar arithmetic, in which each access moves by a short stride."""
    return is_arithmetic(loop.body, cpu, 1) and _has_short_strides(loop, cpu)


def _has_short_strides(loop: Repeat, cpu: Cpu) -> bool:
    strides = Strides(loop)
    strides.note_steps(loop.body.steps)
    for access in (x for step in walk(loop.body.steps) if isinstance(step, Launch) for x in step.kernel.accesses):
        stride = strides.of(access.address)
        if stride is None or abs(stride) > (0 if access.buffer in loop.body.locals else cpu.shuffled_stride):
            return False
    return True


def is_arithmetic(body: Body, cpu: Cpu, largest_kernel: int, unrolls: bool = False) -> bool:
    """Whether vector instructions can do it all, taking both arms of each branch."""
    for step in walk(body.steps):
        if isinstance(step, Choose):
            light, heavy = sorted(work_of(arm.steps) for arm in step.bodies)
            if heavy - light > cpu.most_speculated:
                return False
        elif isinstance(step, Repeat) and unrolls:
            if not _can_unroll(step):
                return False
        elif not isinstance(step, Launch) or step.kernel.size > largest_kernel or not _has_instructions(step):
            return False
    return all(buffer.size <= cpu.largest_cached for buffer in body.locals)


def _can_unroll(loop: Repeat) -> bool:
    is_fixed = loop.trips is not None and not (loop.count or loop.condition or sizes.is_open(loop.trips))
    has_only_scalars = all(sizes.always_equal(buffer.size, 1) for buffer in loop.body.locals)
    return is_fixed and has_only_scalars and not (loop.rotations or loop.is_parallel)


def _has_instructions(launch: Launch) -> bool:
    kernel = legalise(launch.kernel)
    if not launch.is_inline or kernel.has_checks or kernel.controls or any(store.mask for store in kernel.stores):
        return False
    return not any(isinstance(expr, Branch) or strip_function(expr) or stays_scalar(expr) for expr in kernel.exprs)


class Strides:
    """How far an integer moves from one trip to the next, or None if that isn't a constant."""

    def __init__(self, loop: Repeat) -> None:
        self.counter = loop.counter
        self.written = {buffer for step in walk(loop.body.steps) for buffer in step.writes}
        self.stored: dict[object, int | None] = {}
        self.known: dict[Expr, int | None] = {}

    def note_steps(self, steps: Sequence[Step]) -> None:
        """Follows integers through the scalars that are written once in each trip."""
        writers = collections.Counter(buffer for step in walk(steps) for buffer in step.writes)
        for store in (store for step in steps if isinstance(step, Launch) for store in step.kernel.stores):
            if store.buffer.size == writers[store.buffer] == 1:
                self.stored[store.buffer] = self.of(store.value)

    def of(self, expr: Expr) -> int | None:
        for inner in in_order([expr], lambda each: () if each in self.known else each.args):
            if inner not in self.known:
                self.known[inner] = self._from_operands(inner, [self.known[arg] for arg in inner.args])
        return self.known[expr]

    def _from_operands(self, expr: Expr, steps: list[Any]) -> int | None:
        if isinstance(expr, Load) and expr.buffer in self.written:
            return self.stored.get(expr.buffer)
        if isinstance(expr, Parameter):
            return int(expr.source == self.counter)
        if None in steps or not any(steps):
            return None if None in steps else 0
        match expr:
            case IndexValue(index=index) if index.is_affine:
                return sum(
                    scale * (self.known[atom.expr] or 0) for atom, scale in index.terms if isinstance(atom, Dynamic)
                )
            case Apply(function="add"):
                return steps[0] + steps[1]
            case Apply(function="subtract"):
                return steps[0] - steps[1]
            case Apply(function="multiply", args=[Const() as factor, _] | [_, Const() as factor]) if expr.dtype == I64:
                return sum(steps) * int(factor.value)
            case Apply(function="multiply", args=[IndexValue(args=[]) as size, _] | [_, IndexValue(args=[]) as size]):
                return None if size.axes else sum(steps) * size.index.offset
        return None


def uncounted_work(steps: Sequence[Step], cpu: Cpu) -> float:
    """What a trip must charge for. A call charges for itself, and so does a loop that polls."""
    total = 1.0
    for step in steps:
        match step:
            case Launch(is_inline=True):
                total += work_of([step])
            case Choose():
                total += max(uncounted_work(body.steps, cpu) for body in step.bodies)
            case Repeat() if work_of([step]) <= cpu.work_between_polls:
                total += work_of([step])
    return total
