"""The array of int64 slots that one call gives to `native/runner.c`, and the instructions that work on it.

In order it holds the fixed slots, the loops' own, the addresses of the allocations, the call's parameters, and
the numbers that follow from its sizes.
The C side gets its enums from here.
"""

from __future__ import annotations

import enum
import itertools
from typing import TypeAlias

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import CallParameter, LoopCounter
from fusee.ir.kernel.share import Immediate, Scalar
from fusee.ir.plan.steps import Plan, Repeat

Operand: TypeAlias = tuple[int, int]  # a slot, and a number to add to it
Allocation: TypeAlias = Buffer | str  # a buffer with memory of its own, or a device's name for its arena


class Slot(enum.IntEnum):
    ZERO = 0
    STATUS = enum.auto()  # with which the runner first returned
    RESUME = enum.auto()  # where in the table to go on
    TRIPS = enum.auto()  # that have ended, in all loops
    ERRORS = enum.auto()  # the error record
    RECORDER = enum.auto()  # while a CUDA graph is being built
    STREAM = enum.auto()
    CUBLAS = enum.auto()
    CUFFT = enum.auto()  # its work area and plans
    FLAG = enum.auto()  # where a condition from the GPU has been copied to
    ROWS = enum.auto()  # of the next product, if that is a run-time length
    TERMS = enum.auto()  # likewise
    WAVE = enum.auto()  # the launches that are being held back


class Instruction(enum.IntEnum):
    STOP = 0
    CALL = enum.auto()  # function count operands...: calls `int function(const int64_t *values)`
    HOLD = enum.auto()  # 0 count operands...: adds a launch to the wave
    RELEASE = enum.auto()  # runs the wave
    PYTHON = enum.auto()  # number: returns to Python for that step, and resumes after it
    DEREFERENCE = enum.auto()  # slot offset: replaces a NumPy array's address with that of its data
    CLEAR = enum.auto()  # slot
    READ = enum.auto()  # slot operand: sets it to the int64 at that address
    SUM = enum.auto()  # slot first second: sets it to the sum of those slots
    PICK = enum.auto()  # slot counter count operands...: sets it to the operand for that trip, counting round
    JUMP = enum.auto()  # target
    JUMP_UNLESS = enum.auto()  # target operand: jumps if the byte at that address is zero
    JUMP_UNLESS_DUE = enum.auto()  # target counter: jumps in most trips, and the more so as they go on
    LOOP = enum.auto()  # target counter operand: jumps once the counter reaches it; stops if a check has failed
    NEXT = enum.auto()  # target counter: counts a trip and jumps


# What the runner returns. A Python step's number counts up from 1, and a failed call's status down from -2.
FINISHED, PAUSED = 0, -1
CUBLAS_FAILED, CUFFT_FAILED = 10000, 20000  # a call adds these to those libraries' statuses


def failure_of(status: int) -> int:
    """The status that the failed call itself returned."""
    return PAUSED - status


def c_definitions() -> str:
    values = {f"{slot.name}_SLOT": slot.value for slot in Slot} | {each.name: each.value for each in Instruction}
    values |= {"FINISHED": FINISHED, "PAUSED": PAUSED, "CUBLAS_FAILED": CUBLAS_FAILED, "CUFFT_FAILED": CUFFT_FAILED}
    return f"enum {{ {', '.join(f'{name} = {value}' for name, value in values.items())} }};\n"


class SlotLayout:
    def __init__(self, plan: Plan, parameters: int) -> None:
        steps = plan.all_steps
        in_nests = {step for nest in plan.nests for step in nest.steps}
        loops = [step for step in steps if isinstance(step, Repeat) and step not in in_nests]
        free = itertools.count(len(Slot))
        self.counters = {loop.counter: next(free) for loop in loops}
        self.counts = {loop: next(free) for loop in loops if loop.count}
        self.rotated = {(loop, b): next(free) for loop in loops for rotation in loop.rotations for b in rotation}
        self.head = (0,) * next(free)  # a call's slots are this, its addresses and its parameters
        apart = [buffer for step in steps for buffer in step.buffers if buffer.is_transferred or buffer.is_pinned]
        ordered: list[Allocation] = [*plan.arguments, *(place.buffer for place in plan.results), *plan.arenas, *apart]
        self.allocations = {allocation: number for number, allocation in enumerate(dict.fromkeys(ordered))}
        self.first_sized, facts = len(self.head) + len(self.allocations) + parameters, plan.options.facts
        self.sized: list[int] = [*map(facts.symbol, facts.read_symbols)] if facts else []
        self._slots_of_sizes: dict[int, int] = {}

    def new_slot(self, size: int = 0) -> int:
        self.sized.append(size)
        return self.first_sized + len(self.sized) - 1

    def slot_of(self, size: int) -> int:
        if size not in self._slots_of_sizes:
            self._slots_of_sizes[size] = self.new_slot(size)
        return self._slots_of_sizes[size]

    def number_of(self, buffer: Buffer) -> int:
        """Which of the allocations it lies in."""
        return self.allocations[buffer if buffer in self.allocations else buffer.device]

    def address_slot(self, number: int) -> int:
        return len(self.head) + number

    def scalar(self, scalar: Scalar) -> Operand:
        match scalar:
            case Immediate():
                return Slot.ZERO, int(scalar.word)
            case LoopCounter():
                return self.counters[scalar], 0
            case CallParameter():
                return len(self.head) + len(self.allocations) + scalar.number, 0
