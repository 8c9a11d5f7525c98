"""A nest as one Triton function. A program is one warp, and each lane runs one trip of the parallel loops, all of it.

With no parallel loop, only the first lane runs. Branches and inner loops are masks, so the lanes stay in step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from fusee.backends.text import Writer, buffer_names
from fusee.backends.triton.blocks import Blocks, Side
from fusee.backends.triton.generate import TritonKernel
from fusee.backends.triton.helpers import with_helpers
from fusee.backends.triton.lanes import NO_SITE, LanePrinter, scalar_name
from fusee.backends.triton.spelling import signature_type
from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import needs_memory
from fusee.ir.kernel.legalise import parameter_type, storage_type
from fusee.ir.plan.interfaces import arguments_of
from fusee.ir.plan.nesting import work_of
from fusee.ir.plan.steps import Body, Choose, Launch, Nest, Place, Repeat, Step, walk
from fusee.ir.sizes.facts import name_of, symbols_in
from fusee.ir.targets.gpu import WARP, Gpu

# Keeps the failure of the earliest trip in the record, among all the programs.
_HAND_IN = """
@triton.jit
def {name}_hand_in(errors, earliest, number, site, report{parameters}):
    while tl.atomic_cas(earliest, number * 0, number * 0 + 1, scope="sys") != 0:
        pass
    before = tl.load(earliest + 1, volatile=True)
    if (before == 0) | (number + 1 < before):
        if before != 0:
            tl.store(errors + 1 + tl.load(earliest + 2, volatile=True), 0)
        tl.store(errors + 1 + site, report){stores}
        tl.store(earliest + 1, number + 1)
        tl.store(earliest + 2, site)
    tl.debug_barrier()
    tl.atomic_xchg(earliest, 0, scope="sys")

"""


def generate(nest: Nest, name: str, fast_math: bool, gpu: Gpu) -> TritonKernel:
    printer = _NestPrinter(nest, name, fast_math, gpu)
    printer.print()
    interface = arguments_of(nest)
    signature = {printer.names[b]: f"*{signature_type(storage_type(b.dtype))}" for b in interface.buffers}
    signature |= {scalar_name(x): signature_type(parameter_type(dtype)) for x, dtype in interface.scalars.items()}
    if nest.sites:
        signature |= {"errors": "*i64", "trip": "i64"}
    symbols = symbols_in(printer.writer.text + "\n".join(printer.lanes.constants))
    signature |= dict.fromkeys(map(name_of, symbols), "i64")
    parameters = "".join(f", detail{site}" for site in printer.lanes.details)
    stores = "".join(f"\n        tl.store(errors + {1 + site}, detail{site})" for site in printer.lanes.details)
    lines = [_HAND_IN.format(name=name, parameters=parameters, stores=stores).lstrip()] if nest.earliest else []
    lines.append(f"@triton.jit\ndef {name}({', '.join(signature)}):")
    lines += [f"    {line}" for line in printer.lanes.constants + printer.writer.lines]
    return TritonKernel(
        name, with_helpers("\n".join(lines) + "\n"), signature, {}, Blocks((Side((), WARP),), 1), symbols
    )


class _NestPrinter:
    def __init__(self, nest: Nest, name: str, fast_math: bool, gpu: Gpu) -> None:
        self.nest, self.name, self.gpu, self.interface = nest, name, gpu, arguments_of(nest)
        bodies = [nest.body, *(body for step in nest.steps for body in step.bodies)]
        self.names = buffer_names([*self.interface.buffers, *(buffer for body in bodies for buffer in body.locals)])
        self.writer = Writer(braces=False)
        self.line, self.block = self.writer.line, self.writer.block
        self.lanes = LanePrinter(self.writer, self.names, nest, fast_math)
        self.has_checks = nest.has_checks

    def print(self) -> None:
        nest = self.nest
        if nest.gate:
            with self.block(f"if tl.load({self.names[nest.gate]}) == 0"):
                self.line("return")
        self.line(f"lane = tl.arange(0, {WARP}).to(tl.int64)")
        self.line("program = tl.program_id(0).to(tl.int64)")
        if nest.parallel_loops:
            self._in_lanes(nest.parallel_loops)
        else:
            self._in_one_lane()

    def _in_one_lane(self) -> None:
        accesses = [access for step in self.nest.steps if isinstance(step, Launch) for access in step.kernel.accesses]
        in_memory = {access.buffer for access in accesses if needs_memory(access)}
        in_memory.update(
            b for step in self.nest.steps if isinstance(step, Repeat) for each in step.rotations for b in each
        )
        outer = [buffer for buffer in self.interface.buffers if buffer not in self.nest.buffers]
        cached = [
            buffer
            for buffer in outer
            if buffer not in in_memory
            and not sizes.is_open(buffer.size)
            and buffer.size <= self.gpu.largest_inline_kernel
        ]
        self.line("number = lane")
        self.line("first = lane == 0")
        self._start_checks()
        for buffer in cached:
            self.lanes.cache(buffer, "first")
        self._body(self.nest.body, "first")
        for buffer in (buffer for buffer in cached if buffer in self.interface.written):
            self.lanes.write_back(buffer, "first")
        self._report()

    def _in_lanes(self, loops: list[Repeat]) -> None:
        outer, *inner = loops
        each = math.prod(loop.most_trips for loop in inner)
        count = f"tl.load({self.names[outer.count.buffer]})" if outer.count else outer.trips
        self.line(f"total = (program * 0 + {count}) * {each}")
        self.line(f"start = program * {WARP}")
        with self.block("while start < total"):
            self.line("number = start + lane")
            self.line("wanted = number < total")
            self._start_checks()
            for loop in loops:
                position = f"number // {each}" if each > 1 else "number"
                self.line(f"{scalar_name(loop.counter)} = {position}" + ("" if loop is outer else f" % {loop.trips}"))
                following = loops[loops.index(loop) + 1 :]
                self._body(
                    Body([step for step in loop.body.steps if step not in following], [], loop.body.locals), "wanted"
                )
                each //= following[0].most_trips if following else 1
            self.line(f"start += {WARP * self.nest.programs}")
            self._report(then="start = total")

    def _start_checks(self) -> None:
        if self.has_checks:
            self.line(f"site = tl.full([{WARP}], {NO_SITE}, tl.int32)")
            for name in ("report", *(f"detail{site}" for site in self.lanes.details)):
                self.line(f"{name} = tl.zeros([{WARP}], tl.int64)")

    def _report(self, then: str = "") -> None:
        """The record's first word holds the trip, of the loops around the launch, that failed first."""
        if not self.has_checks:
            return
        with self.block(f"if tl.min(site) != {NO_SITE}"):
            self.line(f"which = tl.min(tl.where(site != {NO_SITE}, number, {2**63 - 1}))")
            self.line("its_site = tl.sum(tl.where(number == which, site, 0)).to(tl.int64)")
            self.line("its_report = tl.sum(tl.where(number == which, report, 0))")
            self.line("failed_trip = tl.load(errors, volatile=True)")
            with self.block("if (failed_trip == 0) | (failed_trip == trip)"):
                self.line("tl.store(errors, trip)")
                details = {site: f"tl.sum(tl.where(number == which, detail{site}, 0))" for site in self.lanes.details}
                if self.nest.earliest:
                    words = ", ".join(
                        [self.names[self.nest.earliest], "which, its_site, its_report", *details.values()]
                    )
                    self.line(f"{self.name}_hand_in(errors, {words})")
                else:
                    for site, value in [("its_site", "its_report"), *details.items()]:
                        self.line(f"tl.store(errors + 1 + {site}, {value})")
            if then:
                self.line(then)

    def _body(self, body: Body, mask: str) -> None:
        for buffer in body.locals:
            self.lanes.declare(buffer)
        for step in body.steps:
            self._step(step, mask)

    def _step(self, step: Step, mask: str) -> None:
        match step:
            case Launch():
                self.lanes.kernel(step.kernel, mask)
            case Choose():
                test = self.lanes.fresh("taken", f"{self._value(step.condition, mask)} != 0")
                for body, holds in ((step.if_true, test), (step.if_false, f"~{test}")):
                    if body.steps:
                        self._body(body, self.lanes.fresh("mask", f"{mask} & {holds}"))
            case Repeat():
                with self._rotating(step):
                    self._loop(step, mask)

    def _value(self, place: Place, mask: str) -> str:
        return self.lanes.element(place.buffer, place.layout.offset, mask)

    @contextlib.contextmanager
    def _rotating(self, loop: Repeat) -> Iterator[None]:
        outer = dict(self.lanes.pointers)
        for buffer in (buffer for rotation in loop.rotations for buffer in rotation):
            self.lanes.pointers[buffer] = self.lanes.fresh("now", f"{self.lanes.start_of(buffer)} + lane * 0")
        yield
        self.lanes.pointers = outer

    def _loop(self, loop: Repeat, mask: str) -> None:
        lanes, trip = self.lanes, scalar_name(loop.counter)
        running = lanes.fresh("mask", f"{mask} & (site == {NO_SITE})" if self.has_checks else mask)
        self.line(f"{trip} = program * 0")
        if loop.condition:
            self.line(f"{running} = {running} & ({self._value(loop.condition, running)} != 0)")
            test = f"tl.max({running}.to(tl.int32)) != 0"
        else:
            count = lanes.fresh("count", self._value(loop.count, running) if loop.count else f"lane * 0 + {loop.trips}")
            most = lanes.fresh("most", f"tl.max(tl.where({running}, {count}, 0))")
            test = f"{trip} < {most}"
        lanes.unused_outside |= dict.fromkeys(self._used_only_by(loop), running)
        trips_for_each_vote = self._trips_for_each_vote(loop)
        with (
            lanes.loading_early(loop, f"{running} & ({count} > 0)" if loop.count else running),
            self.block(f"while {test}"),
        ):
            if loop.count:
                self.line(f"{running} = {running} & ({trip} < {count})")
            for _ in range(trips_for_each_vote):
                self._trip(loop, running)
            if self.nest.sites and loop.most_trips > self.gpu.trips_between_polls:
                with self.block(f"if {trip} % {self.gpu.trips_between_polls} == 0"):
                    self._give_up_if_moot(running)
            if self.nest.sites and not loop.condition and loop.most_trips > self.gpu.trips_between_votes:
                with self.block(f"if {trip} % {self.gpu.trips_between_votes} == 0"):
                    self.line(f"{most} = tl.max(tl.where({running}, {count}, 0))")

    def _used_only_by(self, loop: Repeat) -> list[Buffer]:
        """The locals of the body that it is in that no other step reads."""
        (body,) = (body for step in (self.nest, *self.nest.steps) for body in step.bodies if loop in body.steps)
        read = {buffer for step in walk([step for step in body.steps if step is not loop]) for buffer in step.reads}
        return [buffer for buffer in body.locals if buffer not in read]

    def _trips_for_each_vote(self, loop: Repeat) -> int:
        """A power of two, so that the polls are still reached."""
        if not loop.condition:
            return 1
        fitting = int(self.gpu.most_work_between_votes // (1 + work_of(loop.body.steps)))
        return min(self.gpu.most_trips_for_each_vote, max(1, sizes.power_of_two(fitting + 1) // 2))

    def _trip(self, loop: Repeat, running: str) -> None:
        self._body(loop.body, running)
        self._rotate(loop, running)
        self.line(f"{scalar_name(loop.counter)} += 1")
        if self.has_checks:
            self.line(f"{running} = {running} & (site == {NO_SITE})")
        if loop.condition:
            self.line(f"{running} = {running} & ({self._value(loop.condition, running)} != 0)")

    def _rotate(self, loop: Repeat, running: str) -> None:
        for rotation in loop.rotations:
            names = [self.lanes.pointers[buffer] for buffer in rotation]
            first = self.lanes.fresh("now", names[0])
            for name, following in zip(names, [*names[1:], first]):
                self.line(f"{name} = {following}")

    def _give_up_if_moot(self, running: str) -> None:
        """After a failure that comes first, this trip works on garbage or would never have run, and may never end."""
        sites = min(self.nest.own_sites, default=self.nest.sites)
        fresh = self.lanes.fresh
        failed_trip = fresh("v", "tl.load(errors, volatile=True)")
        self.line(f"{running} = {running} & (({failed_trip} == 0) | ({failed_trip} == trip))")
        for start in range(0, sites, WARP):
            reports = fresh(
                "v", f"tl.load(errors + {1 + start} + lane, mask=lane < {sites - start}, other=0, volatile=True)"
            )
            self.line(f"{running} = {running} & (tl.max(({reports} != 0).to(tl.int32)) == 0)")
        if self.nest.earliest:
            before = fresh("v", f"tl.load({self.names[self.nest.earliest]} + 1, volatile=True)")
            self.line(f"{running} = {running} & (({before} == 0) | (number < {before}))")
