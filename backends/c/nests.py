"""A nest as one C function. Each of its parallel loops is a function too, which runs a range of the trips."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusee.backends.c import lockstep, trips, workarounds
from fusee.backends.c.generate import CKernel
from fusee.backends.c.inline import scalar_name
from fusee.backends.c.steps import Shared, StepPrinter, element_type, length_of, locals_in
from fusee.backends.text import with_symbols
from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.interfaces import Interface, arguments_of, interface_of
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Body, Call, Launch, Nest, Repeat, walk
from fusee.ir.targets.cpu import Cpu


class CNest(NamedTuple):
    """Its arguments are its links, and then those of `interfaces.arguments_of`."""

    name: str
    text: str
    calls: list[Launch | Call | Repeat]  # each has a link, after that of the poll
    symbols: list[int]


def generate(nest: Nest, name: str, kernels: Mapping[Kernel, CKernel], cpu: Cpu) -> CNest:
    calls: list[Launch | Call | Repeat] = []

    def write(symbols: list[str]) -> str:
        shared = Shared(nest, name, kernels, cpu, symbols)
        function = _Function(shared, nest.body, arguments_of(nest))
        function.whole_nest(name)
        calls[:] = shared.calls
        return "".join([*shared.tasks, function.writer.text])

    text, symbols = with_symbols(write)
    return CNest(name, text, calls, symbols)


class _Function(StepPrinter):
    def __init__(self, shared: Shared, whole: Body, interface: Interface, trip: str = "0") -> None:
        """`trip` is the first that it runs of a parallel loop, which is enough to order its failure among others."""
        super().__init__(shared, whole)
        self.interface, self.trip = interface, trip
        self._is_in_simd_loop = False

    def _parameters(self, errors: Sequence[str] = ()) -> list[str]:
        declared, buffers = [], self.interface.buffers
        for buffer in buffers:
            is_alone = buffer not in self.shared.rotated and not any(map(buffer.shares_arena_with, buffers))
            declared.append(f"{element_type(buffer)} *{'restrict ' if is_alone else ''}{self.names[buffer]}")
        declared += [f"int64_t {scalar_name(scalar)}" for scalar in self.interface.scalars]
        return [*declared, *errors, *(f"int64_t {symbol}" for symbol in self.shared.symbols)]

    def _unpacked(self, before: Sequence[str], after: Sequence[str] = ()) -> str:
        """The words at `arguments`, as those parameters and some of other types."""
        types = [*before, *(f"{element_type(buffer)} *" for buffer in self.interface.buffers)]
        types += [*("int64_t" for _ in self.interface.scalars), *after, *("int64_t" for _ in self.shared.symbols)]
        return ", ".join(f"({each})arguments[{n}]" for n, each in enumerate(types))

    def whole_nest(self, name: str) -> None:
        errors = ["int64_t *restrict errors"] if self.shared.nest.sites else []
        with self.block(f"static int {name}_steps({', '.join(['fz_link *const *links', *self._parameters(errors)])})"):
            if errors:
                self.line("if (errors[0]) return 0;")
            self.line("fz_trips whole = FZ_TRIPS(0, 1), *const trips = &whole;")
            cached = self._start(self.interface.buffers)
            with self.block(""):
                self.body(self.whole)
            self.line("done:")
            for buffer in (buffer for buffer in cached if buffer in self.interface.written):
                self._copy(self.shared.names[buffer], self.names[buffer], buffer)
            self.line("return whole.status;")
        with self.block(f"int {name}(const int64_t *arguments)"):
            self.line(f"return {name}_steps({self._unpacked(['fz_link *const *'], ['int64_t *'] * len(errors))});")

    def _task(self, loop: Repeat, name: str) -> None:
        large = [buffer for buffer in locals_in(loop.body) if sizes.most(buffer.nbytes) > self.cpu.most_stack_bytes]
        lengths = (-(-buffer.nbytes // self.cpu.line_bytes) * self.cpu.line_bytes for buffer in large)
        *offsets, heap_bytes = itertools.accumulate(lengths, initial=0)
        self.on_heap, words = dict(zip(large, offsets)), 1 + self.shared.nest.sites
        parameters = ", ".join(["fz_trips *trips", "fz_link *const *links", *self._parameters()])
        with self.block(f"static void {name}_trips({parameters}, int64_t {self.trip}, int64_t end)"):
            self.line(f"if (fz_is_moot(trips, {self.trip})) return;")
            if large:
                self.line(f"char *const heap = __builtin_malloc({heap_bytes});")
                self.line("if (!heap && fz_stop(trips, FZ_NO_MEMORY)) return;")
            if self.may_fail:
                self.line(f"int64_t errors[{words}] = {{0}};")
            self._start([buffer for buffer in self.interface.buffers if buffer not in self.interface.written])
            self._trips(loop, self.trip, "end")
            self.line("done:;")
            if self.may_fail:
                self.line(f"if (failed) fz_hand_in(trips, {self.trip}, errors, {words});")
            if large:
                self.line("__builtin_free(heap);")
        with self.block(f"static void {name}(const int64_t *arguments, int64_t begin, int64_t end)"):
            each = self._trips_a_task(loop)
            trip_range = f"begin * {each}, fz_min(end * {each}, ((fz_trips *)arguments[0])->count)"
            self.line(f"{name}_trips({self._unpacked(['fz_trips *', 'fz_link *const *'])}, {trip_range});")

    def _trips_a_task(self, loop: Repeat) -> int:
        return self.cpu.lockstep_lanes if lockstep.route_of(loop, self.cpu) else 1

    def _start(self, cacheable: Sequence[Buffer]) -> list[Buffer]:
        """Gives the small buffers from outside that it has copied into local variables."""
        self.line(f"int64_t fuel = {self.cpu.work_between_polls};")
        if self.may_fail:
            self.line("int failed = 0;")
        kernels = [self.shared.inline[step] for step in walk(self.whole.steps) if step in self.shared.inline]
        if any(map(workarounds.uses_hidden_zero, kernels)):
            self.line(f"FZ_HIDE({workarounds.HIDDEN_ZERO}, 0);")
        cached = [
            buffer
            for buffer in cacheable
            if not sizes.is_open(buffer.size) and 0 < buffer.size <= self.cpu.largest_cached
        ]
        for buffer in cached:
            self.names[buffer] = f"{self.shared.names[buffer]}_here"
            self.declare([buffer])
            self._copy(self.names[buffer], self.shared.names[buffer], buffer)
        return cached

    def _copy(self, target: str, source: str, buffer: Buffer) -> None:
        self.line(" ".join(f"{target}[{n}] = {source}[{n}];" for n in range(length_of(buffer))))

    def poll(self, work: float) -> None:
        with self.block(f"if (FZ_UNLIKELY((fuel -= {self.charge(work)}) < 0))"):
            self.line(f"if (fz_polls_moot(links[0], trips, {self.trip})) goto done;")
            self.line(f"fuel = {self.cpu.work_between_polls};")

    def loop(self, loop: Repeat, first: str = "0") -> None:
        self.stop_if_failed()
        if loop.is_parallel:
            self._share_out(loop)
            return
        end = f"end{loop.counter.loop}"
        with self.block("") if loop.rotations or loop.count else contextlib.nullcontext(), self._rotating(loop):
            if loop.count:
                self.line(f"const int64_t {end} = {self.count(loop)};")
            self._trips(loop, first, end if loop.count else str(loop.trips))

    @contextlib.contextmanager
    def _rotating(self, loop: Repeat) -> Iterator[None]:
        outer, self.names = self.names, self.names.new_child()
        for buffer in itertools.chain(*loop.rotations):
            self.names[buffer] = f"{self.shared.names[buffer]}_now{loop.counter.loop}"
            self.line(f"{element_type(buffer)} *{self.names[buffer]} = {outer[buffer]};")
        yield
        self.names = outer

    def _trips(self, loop: Repeat, first: str, end: str) -> None:
        trip = scalar_name(loop.counter)
        test = self.value(loop.condition) if loop.condition else f"{trip} < {end}"
        header = f"for (int64_t {trip} = {first}; {test}; {trip}++)"
        if self._is_in_simd_loop:
            self.line(f"#pragma GCC unroll {loop.trips}")
            with self.block(header):
                self.body(loop.body)
        elif trips.runs_in_lanes(loop, self.cpu):
            self._in_simd_loop(loop, header, end)
        elif route := lockstep.route_of(loop, self.cpu):
            strip = f"strip{loop.counter.loop}"
            with self.block(f"for (int64_t {strip} = {first}; {strip} < {end}; {strip} += {self.cpu.lockstep_lanes})"):
                with self.in_lanes():
                    lockstep.Strip(self, loop, route, strip, end).print()
                self._end_trip(loop, self.cpu.lockstep_lanes)
        elif trips.runs_in_lanes_unrolled(loop, self.cpu):
            self._in_simd_loop(loop, header, end)
        else:
            with self.block(header):
                self.body(loop.body)
                if not trips.is_straight(loop, self.cpu):
                    self.line(workarounds.NO_LANES)
                self._end_trip(loop, 1)

    def _in_simd_loop(self, loop: Repeat, header: str, end: str) -> None:
        self.line("#pragma omp simd")
        with self.block(header), self.in_lanes():
            self._is_in_simd_loop = True
            self.body(loop.body)
            self._is_in_simd_loop = False
        if work_of([loop]) > self.cpu.work_between_polls:
            self.line(f"fuel -= fz_max({end}, 0);")

    def _end_trip(self, loop: Repeat, lanes: int) -> None:
        self.stop_if_failed(loop.body)
        for rotation in loop.rotations:
            names = [self.names[buffer] for buffer in rotation]
            moves = " ".join(f"{a} = {b};" for a, b in zip(names, [*names[1:], "first"]))
            self.line(f"{{ {element_type(rotation[0])} *first = {names[0]}; {moves} }}")
        if work_of([loop]) > self.cpu.work_between_polls:
            self.poll(lanes * trips.uncounted_work(loop.body.steps, self.cpu))

    def _share_out(self, loop: Repeat) -> None:
        interface, name = interface_of(loop.body, loop.counter), f"{self.shared.name}_loop{loop.counter.loop}"
        task, count = _Function(self.shared, loop.body, interface, "begin"), self.count(loop)
        task._task(loop, name)
        self.shared.tasks.append(task.writer.text)
        values = ["&shared", "links", *(self.names[b] for b in interface.buffers), *map(scalar_name, interface.scalars)]
        values += self.shared.symbols
        words = ", ".join(f"(int64_t){value}" for value in values)
        with self.block(f"if ({count} > 0)"):
            self.line(f"fz_trips shared = FZ_TRIPS({'errors' if task.may_fail else 0}, {count});")
            each = 1 + int(min(work_of(loop.body.steps), self.cpu.chunk_work))
            if loop.count and each < self.cpu.chunk_work:  # timing so few trips would cost more than they do
                direct = f"{name}_trips({', '.join(values)}, 0, {count}), fuel -= {count} * {each}"
                self.line(f"if ({count} < {self.cpu.chunk_work // each}) {direct};")
                self.line("else")
            tasks = f"1 + ({count} - 1) / {self._trips_a_task(loop)}"
            self.line(f"FZ_CALL({self.shared.link(loop)}, (int64_t){name}, {tasks}, {words});")
            self.line("if (FZ_UNLIKELY(whole.status = shared.status)) goto done;")
            if task.may_fail:
                self.line("failed = errors[0];")
