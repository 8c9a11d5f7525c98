"""Writes a plan as the table of int64s that `native/runner.c` runs. `slots.py` lists the instructions.

With a table, a long program doesn't become a long C function, and one runner serves both devices with no Python
between launches. That is why the GPU needs a C compiler too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusee.ir import ops, sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.plan.interfaces import arguments_of_launch
from fusee.ir.plan.steps import (
    Call,
    Choose,
    Launch,
    LibraryCall,
    Nest,
    Place,
    Plan,
    Product,
    Repeat,
    Step,
    Transfer,
    Wave,
    walk,
)
from fusee.ir.sizes.resolving import MOST_REMEMBERED, Resolve, Values, unchanged
from fusee.runtime import cublas, cufft, devices, entries, library, matmul, support, triangular, waves
from fusee.runtime.links import Links
from fusee.runtime.machines import CpuKernel, CpuNest, GpuKernel, Loaded, PythonKernel
from fusee.runtime.slots import Instruction, Operand, Slot, SlotLayout
from fusee.runtime.timing import Mark


class ReadFlag(NamedTuple):
    """Fetches a condition or a count from the GPU."""

    place: Place


class Replay(NamedTuple):
    """Queues the kernels from `start` on as a CUDA graph. The table goes on at `end`."""

    start: int
    end: int


Work: TypeAlias = Launch | Call | Nest
PythonStep: TypeAlias = Work | ReadFlag | Replay | Mark
Stopwatch: TypeAlias = Callable[[Work], tuple[Mark, Mark] | None]  # what to do before a step, and after it


class Table:
    def __init__(
        self, plan: Plan, loaded: Loaded, stopwatch: Stopwatch | None, parameters: int, data_offset: int | None
    ) -> None:
        """With `data_offset`, allocations arrive as the addresses of NumPy array objects."""
        self.loaded, self.layout, self.tuning = loaded, SlotLayout(plan, parameters), plan.options.tuning
        self.facts = plan.options.facts
        self._values_at = functools.lru_cache(MOST_REMEMBERED)(functools.partial(_values, self.facts))
        self.python_steps: list[PythonStep] = []
        self.uses_cublas = False
        self.transforms: dict[ops.Fourier, int] = {}  # on a GPU, each with its number
        self._stopwatch = stopwatch
        self._holds_launches = bool(data_offset) and not stopwatch
        self._words: list[int] = []
        self._rotated: dict[Buffer, Operand] = {}  # inside the loops that are being written
        self._rotated_at: dict[object, dict[Buffer, Operand]] = {}  # the same for each step in Python
        self._links: list[Links] = []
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

    def values(self, slots: Any) -> Resolve:
        """Gives the sizes in a part of the plan their values in this call."""
        if not self.facts:
            return unchanged
        first = self.layout.first_sized
        return self._values_at(*slots[first : first + len(self.facts.read_symbols)])

    def locate(self, buffer: Buffer, step: Work | None = None) -> Operand:
        """Where it is for `step`, or else at this point of the table."""
        if rotated := self._rotated_at.get(step, self._rotated).get(buffer):
            return rotated
        if buffer.role == "constant":
            return Slot.ZERO, self.loaded.constant(buffer).address
        return self.layout.address_slot(self.layout.number_of(buffer)), buffer.offset

    def start_of(self, place: Place, step: Work | None = None) -> Operand:
        slot, offset = self.locate(place.buffer, step)
        return slot, offset + place.layout.offset * place.buffer.dtype.itemsize

    def _is_worth_replaying(self, steps: Sequence[Step]) -> bool:
        gpu = self.tuning.gpu
        return not self._stopwatch and gpu.fewest_replayed <= sizes.example(_launch_count(steps)) <= gpu.most_replayed

    def _plain(self, operand: Operand | int) -> Operand:
        """With an int for its number. That may take an instruction."""
        slot, number = operand if isinstance(operand, tuple) else (Slot.ZERO, operand)
        if not sizes.is_open(number):
            return slot, number
        if slot == Slot.ZERO:
            return self.layout.slot_of(number), 0
        self._words += [Instruction.SUM, total := self.layout.new_slot(), slot, self.layout.slot_of(number)]
        return total, 0

    def _call(self, function: str | int, *operands: Operand | int, instruction: int = Instruction.CALL) -> None:
        address = support.load().address(function) if isinstance(function, str) else function
        plain = list(map(self._plain, operands))
        self._words += [instruction, address, len(plain), *itertools.chain(*plain)]

    def _in_python(self, step: PythonStep) -> None:
        self.python_steps.append(step)
        self._rotated_at[step] = self._rotated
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

    def _on_host(self, place: Place) -> Operand:
        if place.buffer.device == "cpu":
            return self._plain(self.start_of(place))
        self._in_python(ReadFlag(place))
        return Slot.FLAG, 0

    def _jump_unless(self, place: Place) -> int:
        return self._jump(Instruction.JUMP_UNLESS, *self._on_host(place))

    def _land(self, *jumps: int) -> None:
        for jump in jumps:
            self._words[jump] = len(self._words)

    def _steps(self, steps: Sequence[Step], around: Wave | None = None) -> None:
        for wave, group in itertools.groupby(steps, lambda step: step.wave):
            self._each(list(group))
            if wave and wave is not around and self._holds_launches:
                self._words.append(Instruction.RELEASE)

    def _each(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Choose():
                    self._choose(step)
                case Repeat():
                    self._repeat(step)
                case Transfer():  # it is timed on its own stream, where it is made
                    self._in_python(step)
                case Launch() | Call() | Nest() if marks := self._stopwatch and self._stopwatch(step):
                    before, after = marks
                    self._in_python(before)
                    self._work(step)
                    self._in_python(after)
                case Launch() | Call() | Nest():
                    self._work(step)

    def _choose(self, step: Choose) -> None:
        otherwise = self._jump_unless(step.condition)
        self._steps(step.if_true.steps)
        end = self._jump(Instruction.JUMP)
        self._land(otherwise)
        self._steps(step.if_false.steps)
        self._land(end)

    def _repeat(self, step: Repeat) -> None:
        counter, trips = self.layout.counters[step.counter], self._plain(step.most_trips)
        if step.count:
            count, trips = self._on_host(step.count), (self.layout.counts[step], 0)
            self._words += [Instruction.READ, self.layout.counts[step], *count]
        self._words += [Instruction.CLEAR, counter]
        head, outer = len(self._words), self._rotated
        exits = [self._jump(Instruction.LOOP, counter, *trips)]
        if step.condition:
            unasked = [self._jump(Instruction.JUMP_UNLESS_DUE, counter)] if step.is_gated else []
            exits.append(self._jump_unless(step.condition))
            self._land(*unasked)
        self._rotate(step, counter)
        self._steps(step.body.steps, step.wave)
        self._words += [Instruction.NEXT, head, counter]
        self._land(*exits)
        self._rotated = outer

    def _rotate(self, loop: Repeat, counter: int) -> None:
        slots = {}
        for rotation in loop.rotations:
            homes = [self._plain(self.locate(buffer)) for buffer in rotation]
            for number, buffer in enumerate(rotation):
                slots[buffer] = self.layout.rotated[loop, buffer], 0
                choices = itertools.chain(*homes[number:], *homes[:number])
                self._words += [Instruction.PICK, self.layout.rotated[loop, buffer], counter, len(homes), *choices]
        self._rotated = self._rotated | slots

    def _work(self, step: Work) -> None:
        if isinstance(step, (Launch, Nest)):
            self._launch(step)
        elif isinstance(step, Product):
            self._product(step)
        elif isinstance(step, LibraryCall):
            self._library_call(step)

    def _starts(self, step: Call) -> list[Operand]:
        return list(map(self.start_of, (*step.inputs, *step.outputs)))

    def _library_call(self, step: LibraryCall) -> None:
        if words := entries.words_of(step):
            self._call("fz_entry", len(words), *words, *self._starts(step))
        elif step.device != "cpu" and isinstance(step.op, ops.Fourier):
            number = self.transforms.setdefault(step.op, len(self.transforms))
            self._call("fz_cufft", *cufft.words_of(step.op, number), *self._starts(step))
        elif step.device != "cpu" and step.op.path == triangular.PATH:
            self._solve_on_gpu(step)
        else:
            self._in_python(step)

    def _solve_on_gpu(self, step: LibraryCall) -> None:
        self.uses_cublas = True
        dtype, is_transposed = step.outputs[0].buffer.dtype, dict(step.op.options)["transposed"]
        product = *cublas.first_words("trsm_v2", dtype), *self._starts(step), *matmul.dimensions(step, joins_rows=False)
        self._call("fz_cublas_solve", cublas.function("geam", dtype), is_transposed, *product)

    def operands_of(self, step: Launch | Nest) -> list[Operand]:
        arguments = arguments_of_launch(step)
        operands = [self.locate(buffer, step) for buffer in arguments.buffers]
        operands += map(self.layout.scalar, arguments.scalars)
        if arguments.has_errors:
            operands.append((Slot.ERRORS, 0))
        machine = self.loaded.machines[arguments.code]
        if arguments.has_trips and not isinstance(machine, CpuNest):
            operands.append((Slot.TRIPS, 1))
        if self.facts:
            operands += [(Slot.ZERO, self.facts.symbol(n)) for n in machine.symbols]
        return operands

    def _launch(self, step: Launch | Nest) -> None:
        operands, arguments = self.operands_of(step), arguments_of_launch(step)
        match machine := self.loaded.machines[arguments.code]:
            case CpuKernel() if isinstance(step, Launch) and step.wave and self._holds_launches:
                words = waves.words_of(step, machine.tiles, self.locate, self.tuning.cpu)
                words += [machine.address, *machine.tasks(arguments.extents), *operands]
                self._call(0, *words, instruction=Instruction.HOLD)
            case CpuKernel():
                self._call("fz_kernel", machine.address, *machine.tasks(arguments.extents), *operands)
            case CpuNest():
                self._call(machine.address, self._links_address(machine, step), *operands)
            case GpuKernel():
                operands += [(Slot.ZERO, 0)] * 2  # Triton's scratch pointers
                launch = devices.driver().address("cuLaunchKernelEx")
                shape = machine.programs(arguments.extents), machine.threads, machine.shared_bytes
                queue = int(devices.card(step.device).starts_early), (Slot.STREAM, 0), (Slot.RECORDER, 0)
                self._call("fz_launch", launch, machine.function.handle, *shape, *queue, len(operands), *operands)
            case PythonKernel():
                self._in_python(step)

    def _links_address(self, machine: CpuNest, nest: Step) -> int:
        facts = self.facts
        if facts and any(isinstance(step, Call) for step in machine.calls):
            read = map(facts.symbol, facts.read_symbols)
            return sizes.computed(
                lambda *values: self._link(machine, nest, _values(facts, *values)).held_address, *read
            )
        self._links.append(links := self._link(machine, nest, unchanged))
        return links.address

    def _link(self, machine: CpuNest, nest: Step, at: Resolve) -> Links:
        links = Links()
        threaded = {
            inner for step in walk([nest]) if isinstance(step, Repeat) and step.is_parallel for inner in walk([step])
        }
        for step in machine.calls:
            if isinstance(step, Repeat):
                links.add("fz_linked_loop", [0])
            elif isinstance(step, Launch):
                kernel = self.loaded.machines[step.binding.kernel]
                assert isinstance(kernel, CpuKernel)
                links.add("fz_linked_kernel", [kernel.address])
            else:
                self._link_call(links, library.resolved(step, at))
            if step in threaded or isinstance(step, Repeat):
                continue
            if marks := self._stopwatch and self._stopwatch(step):
                links.surround_last(*(functools.partial(mark.run, at) for mark in marks))
        return links

    def _link_call(self, links: Links, step: Call) -> None:
        if isinstance(step, Product) and (words := self._blas_words(step, [0, 0, 0])):
            links.add("fz_linked_product", [len(words), *words])
        elif isinstance(step, LibraryCall) and isinstance(step.op, ops.Draw) and step.op.entry:
            links.add("fz_linked_draw", [step.op.entry])
        elif words := entries.words_of(step):
            links.add("fz_linked_entry", words)
        else:
            links.add_python(functools.partial(library.run_at, step))

    def _blas_words(self, step: Call, pointers: Sequence[Any]) -> list[Any]:
        """Nothing if NumPy has no BLAS that takes it."""
        dtype, dimensions = (
            step.outputs[0].buffer.dtype,
            matmul.dimensions(step),
        )
        if not (functions := matmul.blas_functions(dtype, sizes.largest(*dimensions))):
            return []
        return [*functions, dtype.itemsize, dtype.kind == "c", *pointers, *dimensions]

    def _at_lengths(self, step: Product) -> list[Any]:
        """Its dimensions, after the instructions that read those which only the run can tell."""
        dimensions: list[Any] = matmul.dimensions(step)
        for position, slot, place in zip((0, 2), (Slot.ROWS, Slot.TERMS), step.lengths):
            if place:
                length = self._on_host(place)
                self._words += [Instruction.READ, slot, *length]
                dimensions[position] = slot, 0
        return dimensions

    def _product(self, step: Product) -> None:
        dtype, pointers = step.outputs[0].buffer.dtype, self._starts(step)
        if step.device != "cpu":
            self.uses_cublas = True
            dimensions = self._at_lengths(step)
            self._call("fz_cublas_product", *cublas.first_words("gemmStridedBatched", dtype), *pointers, *dimensions)
        elif words := self._blas_words(step, pointers):
            dimensions = self._at_lengths(step)
            self._call("fz_blas", *words[: -len(dimensions)], *dimensions)
        else:
            self._in_python(step)


def _values(facts: Any, *read: int) -> Resolve:
    return Values(facts, dict(zip(facts.read_symbols, read))).of_lasting


def _is_gpu_kernels(step: Step) -> bool:
    """Whether it comes to a fixed list of launches."""
    if isinstance(step, Repeat):
        return step.trips is not None and all(map(_is_gpu_kernels, step.body.steps))
    return isinstance(step, (Launch, Nest)) and step.device != "cpu"


def _launch_count(steps: Sequence[Step]) -> int:
    return sum((step.trips or 0) * _launch_count(step.body.steps) if isinstance(step, Repeat) else 1 for step in steps)
