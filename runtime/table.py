"""Writes a plan as the table of int64s that `native/runner.c` runs.

A call gives the runner an array of slots: addresses, scalars and counters. An operand in the table
is a slot and a number to add to it.

    CALL function count operands...    calls `int function(const int64_t *values)`
    HOST number                        returns to Python for that host step, and resumes after it
    DEREFERENCE slot offset            replaces a NumPy array's address with that of its data
    CLEAR slot
    JUMP target
    JUMP_UNLESS target operand         jumps if the byte at that address is zero
    LOOP target counter trips          jumps once the counter reaches trips; stops if a check has failed
    NEXT target counter                counts a trip and jumps
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir import ops
from fusee.ir.plan.steps import Buffer, Call, Choose, Launch, Place, Plan, Repeat, Step, walk
from fusee.runtime import devices, matmul, pools, storage, support, transfers
from fusee.runtime.storage import Storage

STOP, CALL, HOST, DEREFERENCE, CLEAR, JUMP, JUMP_UNLESS, LOOP, NEXT = range(9)
ZERO_SLOT, RESUME_SLOT, TICK_SLOT, ERRORS_SLOT, RECORDER_SLOT, STREAM_SLOT, CUBLAS_SLOT, FLAG_SLOT = range(8)
FIRST_BLOCK = 8
PAUSED = -1
FEWEST_REPLAYED, MOST_REPLAYED = 8, 100_000  # launches in one CUDA graph

Operand: TypeAlias = tuple[int, int]


class CpuKernel(NamedTuple):
    address: int
    tasks: Callable[[Sequence[int]], tuple[int, int]]


class GpuKernel(NamedTuple):
    function: devices.GpuFunction
    threads: int
    shared_bytes: int
    programs: Callable[[Sequence[int]], int]


class HostKernel(NamedTuple):
    """Runs in Python, given the extents and the arguments: bytes for each pointer, and the scalars."""

    run: Callable[[Sequence[int], list[Any]], None]


Machine: TypeAlias = CpuKernel | GpuKernel | HostKernel


class ReadFlag(NamedTuple):
    """A host step that fetches a condition from the GPU."""

    place: Place


class Replay(NamedTuple):
    """A host step that queues the kernels from `start` on as a CUDA graph. The table goes on at `end`."""

    start: int
    end: int


HostStep: TypeAlias = Launch | Call | ReadFlag | Replay


def _is_gpu_kernels(step: Step) -> bool:
    """Whether it comes to a fixed list of launches."""
    if isinstance(step, Repeat):
        return step.trips is not None and all(map(_is_gpu_kernels, step.body))
    return isinstance(step, Launch) and step.device != "cpu"


def _launch_count(steps: Sequence[Step]) -> int:
    return sum((step.trips or 0) * _launch_count(step.body) if isinstance(step, Repeat) else 1 for step in steps)


def as_word(value: np.generic) -> int:
    """A scalar's bits as the int64 that holds them in its low bytes."""
    return int.from_bytes(value.tobytes(), "little", signed=True)


class Table:
    """The slots after the fixed ones are `blocks`, then the call's parameters, then loop counters.

    A block is an argument, a result, a transfer's target, pinned memory, or a device's arena (named by the device).
    """

    def __init__(self, plan: Plan, machines: Mapping[Any, Machine], parameters: int) -> None:
        self.machines, self.native = machines, support.load()
        steps = list(walk(plan.steps))
        apart = [b for step in steps for b in (*step.reads, *step.writes) if b.is_transferred or b.is_pinned]
        blocks: list[Buffer | str] = [
            *plan.arguments,
            *(place.buffer for place in plan.results),
            *plan.arenas,
            *apart,
        ]
        self.blocks: dict[Buffer | str, int] = {b: FIRST_BLOCK + n for n, b in enumerate(dict.fromkeys(blocks))}
        self.first_parameter = FIRST_BLOCK + len(self.blocks)
        self.counters = sum(isinstance(step, Repeat) for step in steps)
        self._counter_slots: dict[int, int] = {}
        self._first_counter = self.first_parameter + parameters
        self.constants: dict[Buffer, Storage] = {}
        self.host_steps: list[HostStep] = []
        self.uses_cublas = False
        self.words: list[int] = []

    def write(self, steps: Sequence[Step], data_offset: int | None, replays: bool = True) -> Any:
        """With `data_offset`, blocks arrive as the addresses of NumPy array objects."""
        for slot in self.blocks.values() if data_offset else ():
            self.words += [DEREFERENCE, slot, data_offset or 0]
        for is_kernels, group in itertools.groupby(steps, _is_gpu_kernels):
            run = list(group)
            if replays and is_kernels and FEWEST_REPLAYED <= _launch_count(run) <= MOST_REPLAYED:
                self._replay(run)
            else:
                self._steps(run)
        return support.ffi.new("int64_t[]", [*self.words, STOP])

    def locate(self, buffer: Buffer) -> Operand:
        if buffer.role == "constant":
            return ZERO_SLOT, self.constant(buffer).address
        if buffer in self.blocks:
            return self.blocks[buffer], buffer.offset
        return self.blocks[buffer.device], buffer.offset

    def constant(self, buffer: Buffer) -> Storage:
        if buffer not in self.constants:
            assert buffer.value is not None
            host = storage.of_numpy(buffer.value)[0]
            on_gpu = buffer.device != "cpu"
            self.constants[buffer] = (
                transfers.transfer(transfers.Span(host, 0), buffer.nbytes, buffer.device, False) if on_gpu else host
            )
        return self.constants[buffer]

    def scalar(self, scalar: Any) -> Operand:
        if isinstance(scalar, np.generic):
            return ZERO_SLOT, as_word(scalar)
        return self._counter_slots[scalar] if scalar < 0 else self.first_parameter + scalar, 0

    def _start_of(self, place: Place) -> Operand:
        slot, offset = self.locate(place.buffer)
        return slot, offset + place.layout.offset * place.buffer.dtype.itemsize

    def _call(self, function: str, *operands: Operand | int) -> None:
        self.words += [CALL, self.native.address(function), len(operands)]
        for operand in operands:
            self.words += operand if isinstance(operand, tuple) else (ZERO_SLOT, operand)

    def _host(self, step: HostStep) -> None:
        self.host_steps.append(step)
        self.words += [HOST, len(self.host_steps)]

    def _replay(self, steps: Sequence[Step]) -> None:
        self._host(Replay(0, 0))
        start = len(self.words)
        self._steps(steps)
        self.words.append(STOP)
        self.host_steps[-1] = Replay(start, len(self.words))

    def _jump(self, instruction: int, *rest: int) -> int:
        """Writes a jump, and returns the position of its target, to be filled in."""
        self.words += [instruction, 0, *rest]
        return len(self.words) - len(rest) - 1

    def _jump_unless(self, place: Place) -> int:
        if place.buffer.device == "cpu":
            return self._jump(JUMP_UNLESS, *self._start_of(place))
        self._host(ReadFlag(place))
        return self._jump(JUMP_UNLESS, FLAG_SLOT, 0)

    def _land(self, *jumps: int) -> None:
        for jump in jumps:
            self.words[jump] = len(self.words)

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Call):
                self._matmul(step) if isinstance(step.op, ops.Matmul) else self._host(step)
            elif isinstance(step, Choose):
                otherwise = self._jump_unless(step.condition)
                self._steps(step.if_true)
                end = self._jump(JUMP)
                self._land(otherwise)
                self._steps(step.if_false)
                self._land(end)
            elif isinstance(step, Repeat):
                counter = self._counter_slots[step.counter] = self._first_counter + len(self._counter_slots)
                self.words += [CLEAR, counter]
                head = len(self.words)
                exits = [self._jump(LOOP, counter, 2**63 - 1 if step.trips is None else step.trips)]
                exits += [self._jump_unless(step.condition)] if step.condition else []
                self._steps(step.body)
                self.words += [NEXT, head, counter]
                self._land(*exits)

    def _launch(self, step: Launch) -> None:
        kernel, buffers, scalars, extents = step.binding
        machine = self.machines[kernel]
        operands: list[Operand | int] = [*map(self.locate, buffers), *map(self.scalar, scalars)]
        operands += [(ERRORS_SLOT, 0), (TICK_SLOT, 1)][: kernel.has_checks + kernel.checks_in_loop]
        if isinstance(machine, CpuKernel):
            self._call("fz_kernel", machine.address, *machine.tasks(extents), *operands)
        elif isinstance(machine, GpuKernel):
            operands += [0, 0]  # Triton's scratch pointers
            launch = devices.driver().address("cuLaunchKernel")
            shape = machine.programs(extents), machine.threads, machine.shared_bytes
            queue = (STREAM_SLOT, 0), (RECORDER_SLOT, 0)
            self._call("fz_launch", launch, machine.function.handle, *shape, *queue, len(operands), *operands)
        else:
            self._host(step)

    def _matmul(self, step: Call) -> None:
        (a, b), (c,) = step.inputs, step.outputs
        dtype, library = c.buffer.dtype, list[Operand | int]()
        dimensions = matmul.dimensions(a.layout, b.layout)
        if c.buffer.device != "cpu":
            self.uses_cublas = True
            library += [*matmul.cublas_functions(dtype), (CUBLAS_SLOT, 0), (STREAM_SLOT, 0), 0]
        elif functions := matmul.blas_functions(dtype, max(dimensions)):
            library += [*functions, matmul.own_gemm(dtype, dimensions)]
        else:
            self._host(step)
            return
        product = [dtype.itemsize, dtype.kind == "c", *map(self._start_of, (a, b, c))]
        function = "fz_blas" if c.buffer.device == "cpu" else "fz_cublas"
        self._call(function, *library, *product, *dimensions)


def numpy_data_offset() -> int:
    """Where an ndarray object keeps its data pointer: right after the header, by NumPy's stable ABI."""
    offset, probe = object.__basicsize__, np.empty(1)
    assert support.ffi.cast("int64_t *", id(probe) + offset)[0] == pools.address_of(probe)
    return offset
