"""Decides how a loop in a nest runs its trips: whether in vector lanes, and how often it looks for Ctrl-C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusee.backends.c.spelling import stays_scalar, strip_function
from fusee.ir.dtypes import I64
from fusee.ir.kernel.expr import Apply, Branch, Const, Dynamic, Expr, IndexValue, Load, Parameter, in_order
from fusee.ir.kernel.kernel import Store
from fusee.ir.kernel.legalise import legalise
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Choose, Launch, Repeat, Step
from fusee.ir.targets.cpu import Cpu


def runs_in_lanes(loop: Repeat, cpu: Cpu) -> bool:
    return not loop.dependence and is_straight(loop, cpu)


def is_straight(loop: Repeat, cpu: Cpu) -> bool:
    """Whether a trip is scalar arithmetic with no branch, in which each access moves by a short stride."""
    launches = [step for step in loop.body.steps if isinstance(step, Launch) and step.is_inline]
    if len(launches) < len(loop.body.steps) or any(buffer.size > cpu.largest_cached for buffer in loop.body.locals):
        return False
    steps = _Steps(loop)
    for kernel in (legalise(launch.kernel) for launch in launches):
        if kernel.axes or kernel.has_checks or any(store.mask for store in kernel.stores):
            return False
        if any(isinstance(expr, Branch) or strip_function(expr) or stays_scalar(expr) for expr in kernel.exprs):
            return False
        for access in kernel.accesses:
            step = steps.of(access.address)
            if step is None or abs(step) > (0 if access.buffer in loop.body.locals else cpu.shuffled_stride):
                return False
        steps.note_stores(kernel.stores)
    return True


class _Steps:
    """How far an integer moves from one trip to the next, or None if that isn't a constant."""

    def __init__(self, loop: Repeat) -> None:
        self.counter = loop.counter
        self.written = {buffer for step in loop.body.steps for buffer in step.writes}
        self.stored: dict[object, int | None] = {}
        self.known: dict[Expr, int | None] = {}

    def note_stores(self, stores: Sequence[Store]) -> None:
        self.stored |= {store.buffer: self.of(store.value) for store in stores if store.buffer.size == 1}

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
        return None


def polls(loop: Repeat, cpu: Cpu) -> bool:
    """A loop in lanes writes an element in each trip, so its arrays bound it."""
    return work_of([loop]) > cpu.work_between_polls and not runs_in_lanes(loop, cpu)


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
