"""A plan: a tree of steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fusee.ir import ops
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Const, LoopCounter
from fusee.ir.kernel.kernel import Check, Kernel
from fusee.ir.kernel.share import Binding
from fusee.ir.layout import Layout, Shape
from fusee.ir.plan.options import Options
from fusee.ir.plan.versions import Use, Version
from fusee.ir.sizes import example
from fusee.ir.sizes.resolving import Resolve
from fusee.ir.source import Line


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass(eq=False)
class Body:
    """Steps that run in order: a whole call's, a loop's, or one arm's of a branch."""

    steps: list[Step]
    closing: list[Use]  # what it hands on
    locals: list[Buffer] = field(default_factory=list)  # in a nest: those that each run of it has to itself


@dataclass(eq=False)
class Wave:
    """Steps whose launches are held back, and then go through their arrays together."""

    depth: int  # large launches at a time
    lag: int  # roughly how many bytes each stays behind the last


@dataclass(eq=False, kw_only=True)
class Step:
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why it isn't fused further
    uses: list[Use] = field(default_factory=list)  # in program order
    wave: Wave | None = None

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

    @property
    def may_fail(self) -> bool:
        """Whether it can write to the error record."""
        return False


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    device: str
    is_inline: bool = False  # a nest has its code, so it has no binding
    binding: Binding = field(init=False, repr=False)  # set once all launches are known and share their kernels

    @property
    def reads(self) -> Sequence[Buffer]:
        return self.kernel.loaded

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.kernel.stored

    @property
    def may_fail(self) -> bool:
        return self.kernel.has_checks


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
        return next((place.buffer.device for place in (*self.inputs, *self.outputs)), "cpu")

    def describe(self) -> str:
        raise NotImplementedError


class Product(Call):
    # Where a run-time length of its rows, and of its sums, is held.
    lengths: tuple[Place | None, Place | None] = (None, None)

    def describe(self) -> str:
        return "matmul"


@dataclass(eq=False)
class LibraryCall(Call):
    op: ops.Library

    @property
    def may_raise(self) -> bool:
        return self.op.may_raise

    @property
    def needs_python(self) -> bool:
        return not isinstance(self.op, ops.Entry)

    def describe(self) -> str:
        return self.op.describe()


@dataclass(eq=False)
class Transfer(Call):
    op: ops.Transfer

    def describe(self) -> str:
        return self.op.describe()


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` `trips` times, or as often as `count` says, or while `condition` holds."""

    body: Body
    counter: LoopCounter
    device: str
    trips: int | None
    most_trips: int
    shared: list[Buffer]  # what the body has in common with the steps around it
    count: Place | None = None
    condition: Place | None = None
    # In trip t, each buffer of such a list has the memory that belongs to the one t places after it, counting round.
    rotations: list[list[Buffer]] = field(default_factory=list)
    dependence: str | None = None  # why its trips must run in order
    is_parallel: bool = False  # they are tasks for the CPU's threads, or a GPU's lanes
    is_gated: bool = False  # a trip does nothing once the condition has failed, so the host can queue some unasked

    @property
    def reads(self) -> Sequence[Buffer]:
        controls = [place.buffer for place in (self.count, self.condition) if place]
        return controls + [buffer for rotation in self.rotations for buffer in rotation]

    @property
    def bodies(self) -> Sequence[Body]:
        return (self.body,)


@dataclass(eq=False)
class Choose(Step):
    condition: Place
    if_true: Body
    if_false: Body
    device: str

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.condition.buffer]

    @property
    def bodies(self) -> Sequence[Body]:
        return self.if_true, self.if_false


@dataclass(eq=False)
class Nest(Step):
    """A loop or a branch, with all that is in it, as one generated function."""

    body: Body
    device: str
    sites: int  # of the whole plan
    # On a GPU only.
    details: Sequence[int] = ()  # the sites that are
    programs: int = 1
    scratch: dict[Buffer, Buffer] = field(default_factory=dict)  # all the lanes' memory for a local that needs some
    earliest: Buffer | None = None  # where its programs agree on the first failure
    gate: Buffer | None = None  # it does nothing while this holds false

    @property
    def reads(self) -> Sequence[Buffer]:
        return [buffer for buffer in (self.earliest, self.gate) if buffer]

    @property
    def writes(self) -> Sequence[Buffer]:
        return list(self.scratch.values())

    @property
    def bodies(self) -> Sequence[Body]:
        return (self.body,)

    @property
    def steps(self) -> list[Step]:
        return list(walk(self.body.steps))

    @property
    def has_checks(self) -> bool:
        return any(step.may_fail for step in self.steps)

    @property
    def own_sites(self) -> list[int]:
        effects = [effect for step in self.steps if isinstance(step, Launch) for effect in step.kernel.effects]
        return sorted({int(x.site.value) for x in effects if isinstance(x, Check) and isinstance(x.site, Const)})

    @property
    def parallel_loops(self) -> list[Repeat]:
        return [step for step in self.steps if isinstance(step, Repeat) and step.is_parallel]


class Site(NamedTuple):
    """One assertion's slot in the error record. Sites are numbered in program order."""

    op: ops.Assert
    shape: Shape | None  # of the condition, if the slot holds a position in it
    details: int = 0  # the sites after it, which hold the halves of its exception's words
    is_detail: bool = False

    def failure(self, reports: Sequence[int], at: Resolve) -> Exception:
        """From the record, starting at its own slot."""
        if not isinstance(self.op, ops.Raise):
            return at(self.op).failure(int(reports[0]), at(self.shape))
        halves = np.asarray(reports[1 : 1 + self.details]).astype("<u4")
        return self.op.make(halves.view("<i8").tolist())


class Stats(NamedTuple):
    """Counts for one call. A step inside a loop or a branch counts once, and a nest is one kernel."""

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
        """Those of kernels that are functions of their own."""
        return [step for step in self.all_steps if isinstance(step, Launch) and not step.is_inline]

    @property
    def nests(self) -> list[Nest]:
        return [step for step in self.all_steps if isinstance(step, Nest)]

    @property
    def stats(self) -> Stats:
        steps, launches = self.all_steps, self.launches
        transfers = [step for step in steps if isinstance(step, Transfer)]
        # An uploaded argument is still an argument.
        apart = {b for step in transfers for b in step.writes if b.is_transferred and step.reads[0].role != "argument"}
        apart |= {buffer for step in steps for buffer in step.writes if buffer.is_pinned}
        return Stats(
            kernels=len(launches) + len(self.nests),
            distinct_kernels=len({launch.binding.kernel for launch in launches}) + len(self.nests),
            library_calls=sum(isinstance(step, (Product, LibraryCall)) for step in steps),
            copies=sum(launch.kernel.only_moves_data for launch in launches),
            fills=self.fills,
            transfers=len(transfers),
            temp_bytes=example(sum(self.arenas.values()) + sum(b.nbytes for b in apart if b.role == "temporary")),
        )


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and then those inside it."""
    for step in steps:
        yield step
        for body in step.bodies:
            yield from walk(body.steps)
