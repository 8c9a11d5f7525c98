"""A plan: a tree of steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import LoopCounter
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.share import Binding
from fusee.ir.layout import Layout, Shape
from fusee.ir.plan.options import Options
from fusee.ir.plan.versions import Use, Version
from fusee.ir.source import Line


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass(eq=False)
class Body:
    """Steps that run in order: a whole call's, a loop's, or one arm's of a branch."""

    steps: list[Step]
    closing: list[Use]  # what it hands on


@dataclass(eq=False, kw_only=True)
class Step:
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why it isn't fused further
    uses: list[Use] = field(default_factory=list)  # in program order

    @property
    def line(self) -> Line | None:
        return self.lines[0] if self.lines else None

    @property
    def reads(self) -> Sequence[Buffer]:
        return ()

    @property
    def writes(self) -> Sequence[Buffer]:
        return ()

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, *self.writes]

    @property
    def bodies(self) -> Sequence[Body]:
        return ()

    @property
    def may_raise(self) -> bool:
        return False


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    device: str
    binding: Binding = field(init=False, repr=False)  # set once all launches are known and share their kernels

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.kernel.loaded

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.kernel.stored


@dataclass(eq=False)
class Call(Step):
    """A step that the runtime carries out with no generated code."""

    inputs: list[Place]
    outputs: list[Place]

    @property
    def reads(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.inputs]

    @property
    def writes(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.outputs]

    @property
    def device(self) -> str:
        return self.inputs[0].buffer.device if self.inputs else "cpu"

    def describe(self) -> str:
        raise NotImplementedError


class Product(Call):
    def describe(self) -> str:
        return "matmul"


@dataclass(eq=False)
class LibraryCall(Call):
    op: ops.Library

    @property
    def may_raise(self) -> bool:
        return self.op.may_raise

    def describe(self) -> str:
        return self.op.describe()


@dataclass(eq=False)
class Transfer(Call):
    op: ops.Transfer

    def describe(self) -> str:
        return self.op.describe()


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` `trips` times, or while `condition` holds."""

    body: Body
    counter: LoopCounter
    trips: int | None
    condition: Place | None
    shared: list[Buffer]  # what the body has in common with the steps around it

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.condition.buffer] if self.condition else []

    @property
    def bodies(self) -> Sequence[Body]:
        return (self.body,)


@dataclass(eq=False)
class Choose(Step):
    condition: Place
    if_true: Body
    if_false: Body

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.condition.buffer]

    @property
    def bodies(self) -> Sequence[Body]:
        return self.if_true, self.if_false


class Site(NamedTuple):
    """One assertion's slot in the error record. Sites are numbered in program order."""

    op: ops.Assert
    shape: Shape | None  # of the condition, if the slot holds a position in it

    def failure(self, report: int) -> Exception:
        return self.op.failure(report, self.shape)


class Stats(NamedTuple):
    """Counts for one call. A step inside a loop or a branch counts once."""

    kernels: int
    distinct_kernels: int
    library_calls: int
    copies: int  # kernels that only move data
    fills: int  # buffers that `deterministic` fills
    transfers: int
    temp_bytes: int  # peak, without arguments and results


@dataclass(eq=False)
class Plan:
    options: Options
    inputs: list[Version]
    body: Body = field(default_factory=lambda: Body([], []))
    results: list[Place] = field(default_factory=list)  # each is contiguous in a buffer of its own
    sites: list[Site] = field(default_factory=list)
    fills: int = 0
    arenas: dict[str, int] = field(default_factory=dict)  # bytes on each device, once the temporaries are packed
    builder: Builder = field(default_factory=Builder)  # of all its kernels, so that fusion finds equal expressions

    @property
    def arguments(self) -> list[Buffer]:
        return [version.buffer for version in self.inputs]

    @property
    def all_steps(self) -> list[Step]:
        return list(walk(self.body.steps))

    @property
    def all_bodies(self) -> list[Body]:
        return [self.body, *(body for step in self.all_steps for body in step.bodies)]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.all_steps if isinstance(step, Launch)]

    @property
    def stats(self) -> Stats:
        steps, launches = self.all_steps, self.launches
        transfers = [step for step in steps if isinstance(step, Transfer)]
        # An uploaded argument is still an argument.
        apart = {b for step in transfers for b in step.writes if b.is_transferred and step.reads[0].role != "argument"}
        apart |= {buffer for step in steps for buffer in step.writes if buffer.is_pinned}
        return Stats(
            kernels=len(launches),
            distinct_kernels=len({launch.binding.kernel for launch in launches}),
            library_calls=sum(isinstance(step, (Product, LibraryCall)) for step in steps),
            copies=sum(launch.kernel.only_moves_data for launch in launches),
            fills=self.fills,
            transfers=len(transfers),
            temp_bytes=sum(self.arenas.values()) + sum(b.nbytes for b in apart if b.role == "temporary"),
        )


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and then those inside it."""
    for step in steps:
        yield step
        for body in step.bodies:
            yield from walk(body.steps)
