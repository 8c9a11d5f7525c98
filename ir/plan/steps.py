"""A plan: a table of steps over buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.dtypes import DType
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.share import Binding
from fusee.ir.layout import Layout, NDArray, Shape
from fusee.ir.source import Line


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    device: str
    role: str = "temporary"  # or "argument", "result" or "constant"
    label: str = ""
    value: NDArray | None = None  # of a constant
    note: str = ""  # why the value is in memory
    aligned: bool = True  # to 16 bytes
    is_transferred: bool = False  # a transfer allocates it, apart from the arena, to overlap with other work
    is_pinned: bool = False  # page-locked host memory, also apart from the arena
    offset: int = 0  # bytes into its device's arena, or from an argument's first element

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_in_arena(self) -> bool:
        return self.role == "temporary" and not (self.is_transferred or self.is_pinned)

    def __repr__(self) -> str:
        return self.label or f"<{self.role} {self.dtype.name}[{self.size}]>"


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass(eq=False, kw_only=True)
class Step:
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why it isn't fused further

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
    def blocks(self) -> Sequence[list[Step]]:
        return ()


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    device: str
    binding: Binding = field(init=False)  # set once all launches are known and share their kernels

    @property
    def reads(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(load.attr for load in self.kernel.loads))

    @property
    def writes(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.kernel.stores))


@dataclass(eq=False)
class Call(Step):
    """A library call or a transfer."""

    op: ops.Matmul | ops.Library | ops.Transfer
    inputs: list[Place]
    outputs: list[Place]

    @property
    def reads(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.inputs]

    @property
    def writes(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.outputs]


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` `trips` times, or while `condition` holds. Parameter `counter` numbers the steps."""

    body: list[Step]
    counter: int
    trips: int | None
    condition: Place | None
    shared: list[Buffer]  # what the body has in common with the steps around it

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.condition.buffer] if self.condition else []

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return (self.body,)


@dataclass(eq=False)
class Choose(Step):
    condition: Place
    if_true: list[Step]
    if_false: list[Step]

    @property
    def reads(self) -> Sequence[Buffer]:
        return [self.condition.buffer]

    @property
    def blocks(self) -> Sequence[list[Step]]:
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
    steps: list[Step]
    arguments: list[Buffer]
    results: list[Place]  # each is contiguous in a buffer of its own
    sites: list[Site]
    arenas: dict[str, int]  # bytes on each device
    fills: int

    @property
    def launches(self) -> list[Launch]:
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

    @property
    def stats(self) -> Stats:
        launches = self.launches
        calls = [step for step in walk(self.steps) if isinstance(step, Call)]
        transfers = sum(isinstance(call.op, ops.Transfer) for call in calls)
        # An uploaded argument is still an argument.
        arrivals = {b for call in calls for b in call.writes if b.is_transferred and call.reads[0].role != "argument"}
        arrivals |= {b for step in walk(self.steps) for b in step.writes if b.is_pinned}
        return Stats(
            kernels=len(launches),
            distinct_kernels=len({launch.binding.kernel for launch in launches}),
            library_calls=len(calls) - transfers,
            copies=sum(launch.kernel.only_moves_data for launch in launches),
            fills=self.fills,
            transfers=transfers,
            temp_bytes=sum(self.arenas.values()) + sum(b.nbytes for b in arrivals if b.role == "temporary"),
        )


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)
