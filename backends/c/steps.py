"""Prints the steps of a nest, other than its loops.

Small kernels are printed in place, on local variables where they can be. All else is a call through a link,
which the runtime supplies: `fusee_nest.h`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

from fusee.backends.c.generate import CKernel
from fusee.backends.c.inline import InlinePrinter, prepared, scalar_name
from fusee.backends.c.spelling import c_type, literal
from fusee.backends.text import Writer, buffer_names
from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.kernel.share import Immediate, Scalar
from fusee.ir.plan.interfaces import arguments_of
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Body, Call, Choose, Launch, LibraryCall, Nest, Place, Product, Repeat, Step, walk
from fusee.ir.sizes.facts import name_of
from fusee.ir.targets.cpu import Cpu


class Shared:
    """What a nest's functions have in common."""

    def __init__(self, nest: Nest, name: str, kernels: Mapping[Kernel, CKernel], cpu: Cpu, symbols: list[str]) -> None:
        self.nest, self.name, self.kernels, self.cpu, self.symbols = nest, name, kernels, cpu, symbols
        steps = nest.steps
        self.inline = {step: prepared(step.kernel) for step in steps if isinstance(step, Launch) and step.is_inline}
        self.names = buffer_names([*arguments_of(nest).buffers, *locals_in(nest.body)])
        self.rotated = {b for step in steps if isinstance(step, Repeat) for each in step.rotations for b in each}
        self.calls: list[Launch | Call | Repeat] = []
        self.tasks: list[str] = []

    def link(self, step: Launch | Call | Repeat) -> str:
        self.calls.append(step)
        return f"links[{len(self.calls)}]"


def locals_in(body: Body) -> list[Buffer]:
    return [*body.locals, *(buffer for step in walk(body.steps) for inner in step.bodies for buffer in inner.locals)]


def element_type(buffer: Buffer) -> str:
    return c_type(storage_type(buffer.dtype))


def length_of(buffer: Buffer) -> int:
    return max(1, sizes.most(buffer.nbytes) // storage_type(buffer.dtype).itemsize)


class StepPrinter:
    def __init__(self, shared: Shared, whole: Body) -> None:
        self.shared, self.cpu, self.whole = shared, shared.cpu, whole
        self.may_fail = any(step.may_fail for step in walk(whole.steps))
        self.writer = Writer(braces=True)
        self.line, self.block = self.writer.line, self.writer.block
        self.names = ChainMap({}, shared.names)
        self.on_heap: dict[Buffer, int] = {}  # offsets
        self._labels = itertools.count()
        self._is_in_lanes = False

    @contextlib.contextmanager
    def in_lanes(self) -> Iterator[None]:
        outer, self._is_in_lanes = self._is_in_lanes, True
        yield
        self._is_in_lanes = outer

    def loop(self, loop: Repeat, first: str = "0") -> None:
        raise NotImplementedError

    def poll(self, work: float) -> None:
        """Charges for some work, and looks for Ctrl-C once there has been enough."""
        raise NotImplementedError

    def body(self, body: Body) -> None:
        self.declare(body.locals)
        self.steps(body.steps)

    def declare(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            element, name = element_type(buffer), self.names[buffer]
            if buffer in self.on_heap:
                self.line(f"{element} *const {name} = ({element} *)(heap + {self.on_heap[buffer]});")
            else:
                self.line(f"{element} {name}[{length_of(buffer)}];")

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Launch(is_inline=True):
                    printer = InlinePrinter(self.writer, self.names, self.shared.inline[step], self._is_in_lanes)
                    printer.print_kernel(f"any_index{next(self._labels)}")
                case Launch():
                    self._launch(step)
                case Call():
                    self._call(step)
                case Choose():
                    self._choose(step)
                case Repeat():
                    self.loop(step)

    def stop_if_failed(self, since: Body | None = None) -> None:
        if any(step.may_fail for step in walk(since.steps)) if since else self.may_fail:
            self.line("if (FZ_UNLIKELY(failed)) goto done;")

    def value(self, place: Place) -> str:
        return f"{self.names[place.buffer]}[{place.layout.offset}]"

    def count(self, loop: Repeat) -> str:
        return self.value(loop.count) if loop.count else str(loop.trips)

    def charge(self, work: float) -> int:
        return int(min(work, self.cpu.work_between_polls))

    def _word(self, scalar: Scalar) -> str:
        return literal(scalar.word) if isinstance(scalar, Immediate) else scalar_name(scalar)

    def _launch(self, step: Launch) -> None:
        kernel, buffers, scalars, extents = step.binding
        tiling, pointers = self.shared.kernels[kernel].tiling, dict(zip(kernel.pointers, buffers))
        lengths = {axis: f"{self.names[pointers[x]]}[0]" for axis, x in kernel.limits.items() if isinstance(x, Buffer)}
        fixed = math.prod(extents[axis.number] for axis in kernel.axes if axis not in lengths)
        work = " * ".join([str(fixed * tiling.point_cost), *lengths.values()])
        tasks, grain = map(str, tiling.tasks(extents))
        if lengths:
            counts = [
                f"(({lengths.get(a, extents[a.number])} + {tile - 1}) / {tile})" for a, tile in tiling.tiles.items()
            ]
            tasks = " * ".join(counts) or "1"
            grain = f"fz_grain({tiling.chunk_work}, {tasks}, {work})"
        words = [tasks, grain, *(f"(int64_t){self.names[buffer]}" for buffer in buffers), *map(self._word, scalars)]
        if kernel.has_checks:
            words.append("(int64_t)errors")
        words += map(name_of, self.shared.kernels[kernel].symbols)
        self.line(f"{{ FZ_CALL({self.shared.link(step)}, {', '.join(words)}); }}")  # the block frees the array's stack
        self.line(f"fuel -= {work};")
        if kernel.has_checks:
            self.line("failed = errors[0];")

    def _call(self, step: Call) -> None:
        places = [*step.inputs, *step.outputs]
        starts = [f"(int64_t){self.names[b]} + {layout.offset * b.dtype.itemsize}" for b, layout in places]
        if isinstance(step, Product):
            starts += [self.value(place) if place else "-1" for place in step.lengths]
        if isinstance(step, LibraryCall) and step.needs_python:
            self.stop_if_failed()
        call = f"FZ_CALL({self.shared.link(step)}, {', '.join(starts) or 0})"
        self.line(f"if (FZ_UNLIKELY(fz_stop(trips, {call}))) goto done;")
        self.line(f"fuel -= {self.charge(work_of([step]))};")

    def _choose(self, step: Choose) -> None:
        with self.block(f"if ({self.value(step.condition)})"):
            self.body(step.if_true)
        if step.if_false.steps:
            with self.block("else"):
                self.body(step.if_false)
