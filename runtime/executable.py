"""Runs a plan. Each call has slots, an arena and an error record of its own, so threads may share a plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.dtypes import I64, U8, DType
from fusee.ir.graph import Type
from fusee.ir.kernel.legalise import parameter_type
from fusee.ir.layout import NDArray, Shape
from fusee.ir.plan.interfaces import arguments_of_launch
from fusee.ir.plan.steps import Launch, LibraryCall, Nest, Plan, Product
from fusee.ir.sizes.resolving import Resolve
from fusee.runtime import checks, library, links, pools, support
from fusee.runtime.machines import Loaded, PythonKernel
from fusee.runtime.slots import PAUSED, Slot, failure_of
from fusee.runtime.support import ffi
from fusee.runtime.table import Mark, PythonStep, Stopwatch, Table

UNEXPECTED = -2


class Header(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType


class Executable:
    """What both devices have: the table, and the steps that run in Python on host memory."""

    def __init__(self, plan: Plan, table: Table) -> None:
        self.sites, self.table, self.record_words = plan.sites, table, 1 + len(plan.sites)
        self.results = plan.results
        self.run_table = support.load().run

    def run_on_host(self, step: PythonStep, slots: Any) -> None:
        at = self.table.values(slots)
        match step:
            case Mark():
                step.run(at)
            case Launch() | Nest():
                self._interpret(step, slots, at)
            case LibraryCall() | Product():
                starts = (self.table.start_of(place, step) for place in (*step.inputs, *step.outputs))
                words = [slots[slot] + at(offset) for slot, offset in starts]
                for place in step.lengths if isinstance(step, Product) else ():
                    slot, offset = self.table.start_of(place, step) if place else (0, 0)
                    words.append(ffi.cast("int64_t *", slots[slot] + at(offset))[0] if place else -1)
                library.run_at(library.resolved(step, at), words)
            case _:
                raise AssertionError(f"{step} needs a GPU")

    def _interpret(self, step: Launch | Nest, slots: Any, at: Resolve) -> None:
        code, buffers, _, dtypes, has_errors, has_trips, extents = arguments_of_launch(step)
        words = iter([slots[slot] + at(offset) for slot, offset in self.table.operands_of(step)])
        arguments: list[Any] = [pools.bytes_at(next(words), at(buffer.nbytes), None) for buffer in buffers]
        arguments += [np.array([next(words)], I64).view(parameter_type(dtype))[0] for dtype in dtypes]
        if has_errors:
            arguments.append(pools.bytes_at(next(words), I64.itemsize * self.record_words, None))
        if has_trips:
            arguments.append(np.int64(next(words)))
        machine = self.table.loaded.machines[code]
        assert isinstance(machine, PythonKernel)
        machine.run(at(machine.programs(extents)), [*arguments, *map(np.int64, words)])


class CpuExecutable(Executable):
    """A plan that stays on the CPU. A call is `if slots := start(shape(), words): finish(slots)`.

    `words` are bytes: the `id` of each argument, that of each of the `allocations`, the parameters, and the values of
    `table.layout.sized`. An argument's buffer lies at its `offset` from its data. `allocations` are the results, and
    then the arena.
    """

    def __init__(self, plan: Plan, loaded: Loaded, stopwatch: Stopwatch | None, parameters: int) -> None:
        super().__init__(plan, Table(plan, loaded, stopwatch, parameters, pools.DATA_OFFSET))
        layout, code = self.table.layout, int(ffi.cast("intptr_t", self.table.code))
        self.start = support.load().start
        self._counts = [
            code,
            len(layout.head),
            len(layout.allocations) + parameters + len(layout.sized),
            self.record_words,
        ]
        shapes = [layout.shape if layout.size == buffer.size else (buffer.size,) for buffer, layout in plan.results]
        self.allocations = [Type(shape, place.buffer.dtype) for shape, place in zip(shapes, plan.results)]
        self.allocations += [Type((nbytes,), U8) for nbytes in plan.arenas.values()]

    def shape(self, expected: Mapping[int, Header]) -> Any:
        """`start` gives UNEXPECTED, and runs nothing, unless those arguments are aligned ndarrays like those."""
        words = [*self._counts, id(np.ndarray), pools.DATA_OFFSET - I64.itemsize, len(expected)]
        for number, (shape, strides, dtype) in expected.items():
            words += [number, id(dtype), len(shape), *shape, *strides]
        return ffi.new("int64_t[]", words)

    def finish(self, address: int) -> None:
        """Goes on with a call that has come back to Python."""
        if address < 0:
            raise MemoryError
        slots = ffi.cast("int64_t *", address)
        try:
            status = slots[Slot.STATUS]
            while status:
                if status > 0:
                    step = self.table.python_steps[status - 1]
                    if isinstance(step, LibraryCall) and ffi.cast("int64_t *", slots[Slot.ERRORS])[0]:
                        break  # Python would have raised by now, and the operands may be garbage
                    self.run_on_host(step, slots)
                elif status != PAUSED:
                    links.raise_for(failure_of(status))
                status = self.run_table(self.table.code, slots)
        finally:  # a failed check comes before whatever its garbage went on to cause
            record = ffi.buffer(ffi.cast("int64_t *", slots[Slot.ERRORS]), I64.itemsize * self.record_words)
            failure = checks.first_failure(np.frombuffer(record, I64), self.sites, self.table.values(slots))
            support.load().end(slots)
            if failure:
                raise failure from None


def allocator(shape: Shape, dtype: DType) -> Callable[[], NDArray]:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < pools.POOLED_FROM:
        return functools.partial(np.empty, shape, dtype)
    return functools.partial(pools.pooled_empty, shape, dtype, nbytes)
