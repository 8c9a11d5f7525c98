"""A plan's kernels once they are loaded, and its constants once they are in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.steps import Call, Launch, Nest, Repeat
from fusee.runtime import devices, storage, transfers
from fusee.runtime.storage import Storage


class CpuKernel(NamedTuple):
    address: int
    tasks: Callable[[Sequence[int]], tuple[int, int]]
    tiles: Sequence[int]  # of a task, along each parallel axis
    symbols: Sequence[int]  # of the sizes that are its last arguments


class GpuKernel(NamedTuple):
    function: devices.GpuFunction
    threads: int
    shared_bytes: int
    programs: Callable[[Sequence[int]], int]
    symbols: Sequence[int]


class PythonKernel(NamedTuple):
    """Runs in Python, given the number of programs and the arguments: bytes for each pointer, and the scalars."""

    run: Callable[[int, list[Any]], None]
    programs: Callable[[Sequence[int]], int]
    symbols: Sequence[int]


class CpuNest(NamedTuple):
    address: int
    calls: Sequence[Launch | Call | Repeat]
    symbols: Sequence[int]


Machine: TypeAlias = CpuKernel | CpuNest | GpuKernel | PythonKernel


@dataclass
class Loaded:
    machines: dict[Kernel | Nest, Machine]
    constants: dict[Buffer, Storage] = field(default_factory=dict)

    def constant(self, buffer: Buffer) -> Storage:
        if buffer not in self.constants:
            assert buffer.value is not None
            memory, _ = storage.of_numpy(buffer.value)
            if buffer.device != "cpu":
                memory = transfers.transfer(transfers.Span(memory, 0), buffer.nbytes, buffer.device, False)
            self.constants[buffer] = memory
        return self.constants[buffer]
