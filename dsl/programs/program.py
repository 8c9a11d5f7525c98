"""A function compiled for one key: its plan, its code, and the test of whether it suits a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.options import Options
from fusee.ir.plan.planner import make_plan
from fusee.ir.plan.steps import Nest, Plan
from fusee.programs import arguments, progress
from fusee.programs.codegen import Code
from fusee.programs.keys import Key
from fusee.programs.reference import Reference
from fusee.programs.running import AnyExecutable, Convention, RunWriter
from fusee.programs.script import Script
from fusee.programs.staging import Staged
from fusee.runtime import devices, locks
from fusee.runtime.executable import CpuExecutable
from fusee.runtime.gpu_executable import GpuExecutable, gpu_of
from fusee.runtime.machines import Loaded, Machine
from fusee.runtime.table import Stopwatch

Admitted: TypeAlias = tuple[Sequence[Any], Sequence[int]]  # the prologue's values, and the launch parameters
Run: TypeAlias = Callable[[Sequence[Any], Admitted, list[Any]], Any]  # of a call's leaves, that, and its containers
_NO_SCALARS: Admitted = ((), ())


class Settings(NamedTuple):
    device: str | None
    backend: str | None
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    fast_math: bool
    any_shape: bool = False  # for eager operations: a new shape is planned anew, but needs no new machine code


class Program:
    def __init__(self, staged: Staged, key: Key, settings: Settings, convention: Convention) -> None:
        self.staged, self.key, self.settings, self.convention = staged, key, settings, convention
        self.positions = [position for group in staged.groups for position in group.positions]
        self.written = {position for group in staged.groups if group.is_written for position in group.positions}
        # Whose overlaps the program depends on. Sharing can make a write idle, as in `a[:] = b` where a is b.
        self.watched = self.written | {position for found in staged.overlaps for position, _ in found}
        self.is_reference = settings.backend == "numpy"
        self.shortcut: Any = None  # made when the program is first found again
        self._donors = self.written & convention.donated
        self._load: Callable[[], dict[Kernel | Nest, Machine]] | None = None
        self._loaded: Loaded | None = None
        self._executable: AnyExecutable | None = None
        self._run: Run | None = None
        self._lock = locks.new_lock()

    @cached_property
    def plan(self) -> Plan:
        interprets = self.settings.backend == "triton-interpreter"
        options = Options(self.staged.device, self.key.tuning, interprets, self.key.repeatable, self.settings.any_shape)
        with progress.shown(lambda: "planning kernels"):
            return make_plan(self.staged.graph, options)

    @cached_property
    def code(self) -> Code:
        plan = self.plan
        with progress.shown(lambda: "writing code"):
            return Code(plan, self.settings.fast_math)

    def compile(self) -> None:
        """Builds the machine code. Only loading it needs the GPU."""
        if not self.is_reference and self._load is None:
            self._load = self.code.build()

    def admit(self, leaves: Sequence[Any]) -> Admitted | None:
        """What the call's scalars come to, or None if the program doesn't apply to it."""
        staged = self.staged
        if self.watched and arguments.overlaps(leaves, self.positions, self.watched) != staged.overlaps:
            return None
        if self._donors and any(arguments.is_read_only(leaves[position]) for position in self._donors):
            return None
        return staged.prologue.replay([leaves[p] for p in staged.scalars]) if staged.scalars else _NO_SCALARS

    @property
    def executable(self) -> AnyExecutable:
        with self._lock:
            self._executable = self._executable or self._new_executable(None)
        return self._executable

    @property
    def run(self) -> Run:
        self._run = self._run or self._entry(self.executable)
        return self._run

    def timed(self, stopwatch: Stopwatch) -> Run:
        """The same, with a table of its own that returns to Python around each step."""
        with self._lock:
            return self._entry(self._new_executable(stopwatch))

    def _entry(self, executable: AnyExecutable) -> Run:
        script = Script("run", "leaves", "admitted", "containers")
        leaves = script.unpack("leaves", len(self.staged.labels))
        RunWriter(script, leaves, self.staged, self.convention, executable).write("containers")
        return script.function()

    def _new_executable(self, stopwatch: Stopwatch | None) -> AnyExecutable:
        if self.is_reference:
            return Reference(self.staged)
        self.compile()
        plan, device = self.plan, gpu_of(self.plan) or self.staged.device
        if device != "cpu":
            devices.require(device)
        assert self._load
        self._loaded = self._loaded or Loaded(self._load())
        if device != "cpu":
            return GpuExecutable(plan, self._loaded, stopwatch, device)
        for buffer, group in zip(plan.arguments, self.staged.groups):
            buffer.offset = -group.first.layout.offset * group.dtype.itemsize
        return CpuExecutable(plan, self._loaded, stopwatch, len(self.staged.prologue.parameters))
