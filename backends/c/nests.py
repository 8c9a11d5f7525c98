"""A nest as one C function. Each of its parallel loops is a function too, which runs a range of the trips.

Small kernels are printed in place, on local variables where they can be. All else is a call through a link,
which the runtime supplies: `fusee_nest.h`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusee.backends.c import trips, workarounds
from fusee.backends.c.generate import CKernel
from fusee.backends.c.inline import InlinePrinter, prepared, scalar_name
from fusee.backends.c.spelling import c_type, literal
from fusee.backends.text import Writer, buffer_names
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.kernel.share import Immediate, Scalar
from fusee.ir.plan.interfaces import Interface, arguments_of, interface_of
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Body, Call, Choose, Launch, Nest, Place, Repeat, walk
from fusee.ir.targets.cpu import Cpu


class CNest(NamedTuple):
    """Its arguments are its links, and then those of `interfaces.arguments_of`."""

    name: str
    text: str
    calls: list[Launch | Call | Repeat]  # each has a link, after that of the poll


def generate(nest: Nest, name: str, kernels: Mapping[Kernel, CKernel], cpu: Cpu) -> CNest:
    shared = _Shared(nest, name, kernels, cpu)
    interface, function = arguments_of(nest), _Function(shared, nest.body)
    parameters = function.parameters(interface)
    errors = ["int64_t *restrict errors"] if nest.sites else []
    with function.writer.block(
        f"static int {name}_steps({', '.join(['fz_link *const *links', *parameters, *errors])})"
    ):
        function.whole_nest(interface)
    casts = ["(fz_link *const *)", *function.casts(interface), *["(int64_t *)" for _ in errors]]
    with function.writer.block(f"int {name}(const int64_t *arguments)"):
        function.line(f"return {name}_steps({', '.join(f'{cast}arguments[{n}]' for n, cast in enumerate(casts))});")
    return CNest(name, "".join([*shared.tasks, function.writer.text]), shared.calls)


class _Shared:
    """What a nest's functions have in common."""

    def __init__(self, nest: Nest, name: str, kernels: Mapping[Kernel, CKernel], cpu: Cpu) -> None:
        self.nest, self.name, self.kernels, self.cpu = nest, name, kernels, cpu
        steps = nest.steps
        self.inline = {step: prepared(step.kernel) for step in steps if isinstance(step, Launch) and step.is_inline}
        locals_ = [
            buffer for body in [nest.body, *(b for step in steps for b in step.bodies)] for buffer in body.locals
        ]
        self.names = buffer_names([*arguments_of(nest).buffers, *locals_])
        self.rotated = {b for step in steps if isinstance(step, Repeat) for each in step.rotations for b in each}
        self.calls: list[Launch | Call | Repeat] = []
        self.tasks: list[str] = []

    def link(self, step: Launch | Call | Repeat) -> str:
        self.calls.append(step)
        return f"links[{len(self.calls)}]"


def _element(buffer: Buffer) -> str:
    return c_type(storage_type(buffer.dtype))


def _length(buffer: Buffer) -> int:
    return max(1, buffer.nbytes // storage_type(buffer.dtype).itemsize)


def _share_memory(a: Buffer, b: Buffer) -> bool:
    return (
        a is not b
        and a.is_in_arena
        and b.is_in_arena
        and a.offset < b.offset + b.nbytes
        and b.offset < a.offset + a.nbytes
    )


class _Function:
    def __init__(self, shared: _Shared, body: Body, trip: str = "0") -> None:
        """`trip` is the counter of the parallel loop that it runs."""
        self.shared, self.cpu, self.body, self.trip = shared, shared.cpu, body, trip
        self.writer = Writer(braces=True)
        self.line, self.block = self.writer.line, self.writer.block
        self.names = ChainMap({}, shared.names)
        self.has_checks = any(isinstance(step, Launch) and step.kernel.has_checks for step in walk(body.steps))
        self.labels = itertools.count()
        self.on_heap: dict[Buffer, int] = {}  # offsets

    def parameters(self, interface: Interface) -> list[str]:
        declared = []
        for buffer in interface.buffers:
            is_alone = buffer not in self.shared.rotated and not any(
                _share_memory(buffer, b) for b in interface.buffers
            )
            declared.append(f"{_element(buffer)} *{'restrict ' if is_alone else ''}{self.names[buffer]}")
        return declared + [f"int64_t {scalar_name(scalar)}" for scalar in interface.scalars]

    def casts(self, interface: Interface) -> list[str]:
        return [f"({_element(buffer)} *)" for buffer in interface.buffers] + ["" for _ in interface.scalars]

    def whole_nest(self, interface: Interface) -> None:
        if self.shared.nest.sites:
            self.line("if (errors[0]) return 0;")
        self.line("fz_trips whole = FZ_TRIPS(0), *const trips = &whole;")
        cached = self._start(interface.buffers)
        with self.block(""):
            self._body(self.body)
        self.line("done:")
        for buffer in (buffer for buffer in cached if buffer in interface.written):
            self._copy(self.shared.names[buffer], self.names[buffer], buffer)
        self.line("return whole.status;")

    def _start(self, cacheable: Sequence[Buffer]) -> list[Buffer]:
        """Gives the small buffers from outside that it has copied into local variables."""
        self.line(f"int64_t fuel = {self.cpu.work_between_polls};")
        if self.has_checks:
            self.line("int failed = 0;")
        kernels = [self.shared.inline[step] for step in walk(self.body.steps) if step in self.shared.inline]
        if any(map(workarounds.uses_hidden_zero, kernels)):
            self.line(f"FZ_HIDE({workarounds.HIDDEN_ZERO}, 0);")
        cached = [buffer for buffer in cacheable if 0 < buffer.size <= self.cpu.largest_cached]
        for buffer in cached:
            self.names[buffer] = f"{self.shared.names[buffer]}_here"
            self.line(f"{_element(buffer)} {self.names[buffer]}[{_length(buffer)}];")
            self._copy(self.names[buffer], self.shared.names[buffer], buffer)
        return cached

    def _copy(self, target: str, source: str, buffer: Buffer) -> None:
        self.line(" ".join(f"{target}[{n}] = {source}[{n}];" for n in range(_length(buffer))))

    def _body(self, body: Body) -> None:
        for buffer in body.locals:
            element, name = _element(buffer), self.names[buffer]
            if buffer in self.on_heap:
                self.line(f"{element} *const {name} = ({element} *)(heap + {self.on_heap[buffer]});")
            else:
                self.line(f"{element} {name}[{_length(buffer)}];")
        for step in body.steps:
            match step:
                case Launch(is_inline=True):
                    InlinePrinter(self.writer, self.names, self.shared.inline[step]).print_kernel(
                        f"any_index{next(self.labels)}"
                    )
                case Launch():
                    self._launch(step)
                case Call():
                    self._call(step)
                case Choose():
                    self._choose(step)
                case Repeat():
                    self._parallel(step) if step.is_parallel else self._sequential(step)

    def _value(self, place: Place) -> str:
        return f"{self.names[place.buffer]}[{place.layout.offset}]"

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
        self.line(f"{{ FZ_CALL({self.shared.link(step)}, {', '.join(words)}); }}")  # the block frees the array's stack
        self.line(f"fuel -= {work};")
        if kernel.has_checks:
            self.line("failed = errors[0];")

    def _call(self, step: Call) -> None:
        places = [*step.inputs, *step.outputs]
        starts = [f"(int64_t){self.names[b]} + {layout.offset * b.dtype.itemsize}" for b, layout in places]
        self.line(f"{{ FZ_CALL({self.shared.link(step)}, {', '.join(starts)}); }}")
        self.line(f"fuel -= {self._charge(work_of([step]))};")

    def _charge(self, work: float) -> int:
        return int(min(work, self.cpu.work_between_polls))

    def _choose(self, step: Choose) -> None:
        with self.block(f"if ({self._value(step.condition)})"):
            self._body(step.if_true)
        if step.if_false.steps:
            with self.block("else"):
                self._body(step.if_false)

    def _stop_if_failed(self) -> None:
        if self.has_checks:
            self.line("if (FZ_UNLIKELY(failed)) goto done;")

    def _count(self, loop: Repeat) -> str:
        return self._value(loop.count) if loop.count else str(loop.trips)

    def _sequential(self, loop: Repeat) -> None:
        trip = scalar_name(loop.counter)
        self._stop_if_failed()
        with self.block("") if loop.rotations or loop.count else contextlib.nullcontext(), self._rotating(loop):
            end = self._count(loop)
            if loop.count:
                self.line(f"const int64_t end{loop.counter.loop} = {end};")
                end = f"end{loop.counter.loop}"
            test = self._value(loop.condition) if loop.condition else f"{trip} < {end}"
            self._trips(loop, f"int64_t {trip} = 0; {test}; {trip}++")
            if loop.count and trips.runs_in_lanes(loop, self.cpu):
                self.line(f"fuel -= fz_max({end}, 0);")
        if loop.trips and trips.runs_in_lanes(loop, self.cpu) and work_of([loop]) > self.cpu.work_between_polls:
            self.line(f"fuel -= {self.cpu.work_between_polls};")

    @contextlib.contextmanager
    def _rotating(self, loop: Repeat) -> Iterator[None]:
        outer, self.names = self.names, self.names.new_child()
        for buffer in itertools.chain(*loop.rotations):
            self.names[buffer] = f"{self.shared.names[buffer]}_now{loop.counter.loop}"
            self.line(f"{_element(buffer)} *{self.names[buffer]} = {outer[buffer]};")
        yield
        self.names = outer

    def _trips(self, loop: Repeat, header: str) -> None:
        in_lanes = trips.runs_in_lanes(loop, self.cpu)
        if in_lanes:
            self.line("#pragma omp simd")
        with self.block(f"for ({header})"):
            self._body(loop.body)
            if in_lanes:
                return
            if not trips.is_straight(loop, self.cpu):
                self.line(workarounds.NO_LANES)
            if any(isinstance(step, Launch) and step.kernel.has_checks for step in walk(loop.body.steps)):
                self._stop_if_failed()
            for rotation in loop.rotations:
                names = [self.names[buffer] for buffer in rotation]
                moves = " ".join(f"{a} = {b};" for a, b in zip(names, [*names[1:], "first"]))
                self.line(f"{{ {_element(rotation[0])} *first = {names[0]}; {moves} }}")
            if trips.polls(loop, self.cpu):
                with self.block(
                    f"if (FZ_UNLIKELY((fuel -= {self._charge(trips.uncounted_work(loop.body.steps, self.cpu))}) < 0))"
                ):
                    self.line(f"if (fz_polls_moot(links[0], trips, {self.trip})) goto done;")
                    self.line(f"fuel = {self.cpu.work_between_polls};")

    def _parallel(self, loop: Repeat) -> None:
        interface, name = interface_of(loop.body, loop.counter), f"{self.shared.name}_loop{loop.counter.loop}"
        task = _Function(self.shared, loop.body, scalar_name(loop.counter))
        task.task(loop, interface, name)
        self.shared.tasks.append(task.writer.text)
        values = ["&shared", "links", *(self.names[b] for b in interface.buffers), *map(scalar_name, interface.scalars)]
        words = ", ".join(f"(int64_t){value}" for value in values)
        self._stop_if_failed()
        with self.block(f"if ({(count := self._count(loop))} > 0)"):
            self.line(f"fz_trips shared = FZ_TRIPS({'errors' if task.has_checks else 0});")
            each = 1 + int(work_of(loop.body.steps))
            if loop.count and each < self.cpu.chunk_work:  # timing so few trips would cost more than they do
                direct = f"{name}_trips({', '.join(values)}, 0, {count}), fuel -= {count} * {each}"
                self.line(f"if ({count} < {self.cpu.chunk_work // each}) {direct};")
                self.line("else")
            self.line(f"FZ_CALL({self.shared.link(loop)}, (int64_t){name}, {count}, {words});")
            self.line("if (FZ_UNLIKELY(whole.status = shared.status)) goto done;")
            if task.has_checks:
                self.line("failed = errors[0];")

    def task(self, loop: Repeat, interface: Interface, name: str) -> None:
        bodies = [loop.body, *(body for step in walk(loop.body.steps) for body in step.bodies)]
        large = [buffer for body in bodies for buffer in body.locals if buffer.nbytes > self.cpu.most_stack_bytes]
        *offsets, heap_bytes = itertools.accumulate(
            (-(-b.nbytes // self.cpu.line_bytes) * self.cpu.line_bytes for b in large), initial=0
        )
        self.on_heap = dict(zip(large, offsets))
        parameters = ", ".join(["fz_trips *trips", "fz_link *const *links", *self.parameters(interface)])
        with self.block(f"static void {name}_trips({parameters}, int64_t begin, int64_t end)"):
            self.line("if (fz_is_moot(trips, begin)) return;")
            if large:
                self.line(f"char *const heap = __builtin_malloc({heap_bytes});")
                self.line("if (!heap) return fz_stop(trips, FZ_NO_MEMORY);")
            if self.has_checks:
                self.line(f"int64_t errors[{1 + self.shared.nest.sites}] = {{0}};")
            self._start([buffer for buffer in interface.buffers if buffer not in interface.written])
            self.line(f"int64_t {self.trip};")
            self._trips(loop, f"{self.trip} = begin; {self.trip} < end; {self.trip}++")
            self.line("done:;")
            if self.has_checks:
                self.line(f"if (failed) fz_hand_in(trips, {self.trip}, errors, {1 + self.shared.nest.sites});")
            if large:
                self.line("__builtin_free(heap);")
        casts = ["(fz_trips *)", "(fz_link *const *)", *self.casts(interface)]
        with self.block(f"static void {name}(const int64_t *arguments, int64_t begin, int64_t end)"):
            self.line(
                f"{name}_trips({', '.join(f'{cast}arguments[{n}]' for n, cast in enumerate(casts))}, begin, end);"
            )
