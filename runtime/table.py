"""Writes a plan as the table of int64s that `native/runner.c` runs. `slots.py` lists the instructions.

With a table, a long program doesn't become a long C function, and one runner serves both devices with no Python
between launches. That is why the GPU needs a C compiler too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.plan.steps import Call, Choose, Launch, Place, Plan, Product, Repeat, Step, Transfer
from fusee.runtime import devices, matmul, support
from fusee.runtime.machines import CpuKernel, GpuKernel, Loaded, PythonKernel
from fusee.runtime.slots import Instruction, Operand, Slot, SlotLayout

ENDLESS = 2**63 - 1  # trips


class ReadFlag(NamedTuple):
    """Fetches a condition from the GPU."""

    place: Place


class Replay(NamedTuple):
    """Queues the kernels from `start` on as a CUDA graph. The table goes on at `end`."""

    start: int
    end: int


class Mark(NamedTuple):
    """Reads a clock."""

    run: Callable[[], None]


PythonStep: TypeAlias = Launch | Call | ReadFlag | Replay | Mark
Stopwatch: TypeAlias = Callable[[Launch | Call], tuple[Mark, Mark]]  # what to do before a step, and after it


class Table:
    def __init__(self, plan: Plan, loaded: Loaded, stopwatch: Stopwatch | None, data_offset: int | None) -> None:
        """With `data_offset`, allocations arrive as the addresses of NumPy array objects."""
        self.loaded, self.layout, self.tuning = loaded, SlotLayout(plan), plan.options.tuning
        self.python_steps: list[PythonStep] = []
        self.uses_cublas = False
        self._stopwatch = stopwatch
        self._words: list[int] = []
        if data_offset:
            for number in self.layout.allocations.values():
                self._words += [Instruction.DEREFERENCE, self.layout.address_slot(number), data_offset]
        for is_kernels, group in itertools.groupby(plan.body.steps, _is_gpu_kernels):
            steps = list(group)
            if is_kernels and self._is_worth_replaying(steps):
                self._replay(steps)
            else:
                self._steps(steps)
        self.end = len(self._words)
        self.code = support.ffi.new("int64_t[]", [*self._words, Instruction.STOP])

    def locate(self, buffer: Buffer) -> Operand:
        if buffer.role == "constant":
            return Slot.ZERO, self.loaded.constant(buffer).address
        return self.layout.address_slot(self.layout.number_of(buffer)), buffer.offset

    def start_of(self, place: Place) -> Operand:
        slot, offset = self.locate(place.buffer)
        return slot, offset + place.layout.offset * place.buffer.dtype.itemsize

    def _is_worth_replaying(self, steps: Sequence[Step]) -> bool:
        gpu = self.tuning.gpu
        return not self._stopwatch and gpu.fewest_replayed <= _launch_count(steps) <= gpu.most_replayed

    def _call(self, function: str, *operands: Operand | int) -> None:
        self._words += [Instruction.CALL, support.load().address(function), len(operands)]
        for operand in operands:
            self._words += operand if isinstance(operand, tuple) else (Slot.ZERO, operand)

    def _in_python(self, step: PythonStep) -> None:
        self.python_steps.append(step)
        self._words += [Instruction.PYTHON, len(self.python_steps)]

    def _replay(self, steps: Sequence[Step]) -> None:
        self._in_python(Replay(0, 0))
        start = len(self._words)
        self._steps(steps)
        self._words.append(Instruction.STOP)
        self.python_steps[-1] = Replay(start, len(self._words))

    def _jump(self, instruction: Instruction, *rest: int) -> int:
        """Writes a jump, and returns the position of its target, to be filled in."""
        self._words += [instruction, 0, *rest]
        return len(self._words) - len(rest) - 1

    def _jump_unless(self, place: Place) -> int:
        if place.buffer.device == "cpu":
            return self._jump(Instruction.JUMP_UNLESS, *self.start_of(place))
        self._in_python(ReadFlag(place))
        return self._jump(Instruction.JUMP_UNLESS, Slot.FLAG, 0)

    def _land(self, *jumps: int) -> None:
        for jump in jumps:
            self._words[jump] = len(self._words)

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Choose():
                    self._choose(step)
                case Repeat():
                    self._repeat(step)
                case Transfer():  # it is timed on its own stream, where it is made
                    self._in_python(step)
                case Launch() | Call() if self._stopwatch:
                    before, after = self._stopwatch(step)
                    self._in_python(before)
                    self._work(step)
                    self._in_python(after)
                case Launch() | Call():
                    self._work(step)

    def _choose(self, step: Choose) -> None:
        otherwise = self._jump_unless(step.condition)
        self._steps(step.if_true.steps)
        end = self._jump(Instruction.JUMP)
        self._land(otherwise)
        self._steps(step.if_false.steps)
        self._land(end)

    def _repeat(self, step: Repeat) -> None:
        counter = self.layout.counters[step.counter]
        self._words += [Instruction.CLEAR, counter]
        head = len(self._words)
        exits = [self._jump(Instruction.LOOP, counter, ENDLESS if step.trips is None else step.trips)]
        if step.condition:
            exits.append(self._jump_unless(step.condition))
        self._steps(step.body.steps)
        self._words += [Instruction.NEXT, head, counter]
        self._land(*exits)

    def _work(self, step: Launch | Call) -> None:
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Product):
            self._product(step)
        else:
            self._in_python(step)

    def launch_operands(self, step: Launch) -> list[Operand]:
        kernel, buffers, scalars, _ = step.binding
        operands = [*map(self.locate, buffers), *map(self.layout.scalar, scalars)]
        if kernel.has_checks:
            operands.append((Slot.ERRORS, 0))
        if kernel.checks_in_loop:
            operands.append((Slot.TRIPS, 1))
        return operands

    def _launch(self, step: Launch) -> None:
        operands, extents = self.launch_operands(step), step.binding.extents
        match machine := self.loaded.machines[step.binding.kernel]:
            case CpuKernel():
                self._call("fz_kernel", machine.address, *machine.tasks(extents), *operands)
            case GpuKernel():
                operands += [(Slot.ZERO, 0)] * 2  # Triton's scratch pointers
                launch = devices.driver().address("cuLaunchKernel")
                shape = machine.programs(extents), machine.threads, machine.shared_bytes
                queue = (Slot.STREAM, 0), (Slot.RECORDER, 0)
                self._call("fz_launch", launch, machine.function.handle, *shape, *queue, len(operands), *operands)
            case PythonKernel():
                self._in_python(step)

    def _product(self, step: Product) -> None:
        (a, b), (c,) = step.inputs, step.outputs
        dtype, dimensions = c.buffer.dtype, matmul.dimensions(a.layout, b.layout)
        product: list[Operand | int] = [dtype.itemsize, dtype.kind == "c", *map(self.start_of, (a, b, c)), *dimensions]
        if c.buffer.device != "cpu":
            self.uses_cublas = True
            self._call("fz_cublas", *matmul.cublas_functions(dtype), (Slot.CUBLAS, 0), (Slot.STREAM, 0), 0, *product)
        elif functions := matmul.blas_functions(dtype, max(dimensions)):
            self._call("fz_blas", *functions, matmul.own_gemm(dtype, dimensions, self.tuning.cpu), *product)
        else:
            self._in_python(step)


def _is_gpu_kernels(step: Step) -> bool:
    """Whether it comes to a fixed list of launches."""
    if isinstance(step, Repeat):
        return step.trips is not None and all(map(_is_gpu_kernels, step.body.steps))
    return isinstance(step, Launch) and step.device != "cpu"


def _launch_count(steps: Sequence[Step]) -> int:
    return sum((step.trips or 0) * _launch_count(step.body.steps) if isinstance(step, Repeat) else 1 for step in steps)
