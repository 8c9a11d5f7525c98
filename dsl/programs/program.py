"""A function compiled for one kind of call: its plan, its code, and the Python around them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from fusee import modes
from fusee.frontend.state.reads import Miss
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.plan.options import Options
from fusee.ir.plan.planner import make_plan
from fusee.ir.plan.steps import Nest, Plan
from fusee.ir.targets import EAGER, for_card
from fusee.programs import progress, running
from fusee.programs.binding import Settings
from fusee.programs.codegen import Code
from fusee.programs.contests import Contested
from fusee.programs.reference import Reference
from fusee.programs.running import AnyExecutable, Run
from fusee.programs.staging import Staged
from fusee.runtime import devices, locks
from fusee.runtime.executable import CpuExecutable
from fusee.runtime.gpu_executable import GpuExecutable, gpu_of
from fusee.runtime.machines import Loaded, Machine
from fusee.runtime.table import Stopwatch
from fusee.values.array_base import ArrayBase


class Program:
    def __init__(self, staged: Staged, settings: Settings, mode: modes.Mode, array_class: type[ArrayBase]) -> None:
        self.staged, self.settings, self.array_class = staged, settings, array_class
        self.tuning, self.repeatable = EAGER if settings.expects_changes else mode.tuning, mode.repeatable
        self.is_reference, self.is_exported = settings.backend == "numpy", mode.exports
        self.facts = staged.general.facts if staged.general.given else None
        self._load: Callable[[], dict[Kernel | Nest, Machine]] | None = None
        self._loaded: Loaded | None = None
        self._executable: AnyExecutable | None = None
        self._run: Run | None = None
        self._lock = locks.new_lock()

    @cached_property
    def plan(self) -> Plan:
        interprets = self.settings.backend == "triton-interpreter"
        device = self.staged.device
        tuning = self.tuning if device == "cpu" else for_card(self.tuning, devices.card(device))
        options = Options(device, tuning, interprets, self.repeatable, self.facts, self.is_exported)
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

    @cached_property
    def miss(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Miss | None]:
        """Says why the program doesn't apply to a call, and runs nothing."""
        script = self.staged.reads.script.continued()
        if self.facts:
            self.staged.general.write_guard(script)
        return script.function()

    @property
    def can_match(self) -> bool:
        return all(referent() is not None for referent in self.staged.reads.referents)

    @property
    def executable(self) -> AnyExecutable:
        with self._lock:
            self._executable = self._executable or self._new_executable(None)
            vars(self).pop("miss", None)  # its table may have added guards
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
        return running.entry(self.staged, self.array_class, executable)

    def _new_executable(self, stopwatch: Stopwatch | None) -> AnyExecutable:
        if self.is_reference:
            return Reference(self.staged)
        self.compile()
        plan, device = self.plan, gpu_of(self.plan) or self.staged.device
        if device != "cpu":
            devices.require(device)
        assert self._load
        self._loaded = self._loaded or Loaded(self._load())
        parameters = len(self.staged.prologue.parameters)
        if self.code.undecided and not stopwatch:
            return Contested(self.code, plan, self._loaded, parameters, device)
        if device != "cpu":
            return GpuExecutable(plan, self._loaded, stopwatch, parameters, device)
        for buffer, group in zip(plan.arguments, self.staged.groups):
            buffer.offset = -group.first.layout.offset * group.dtype.itemsize
        return CpuExecutable(plan, self._loaded, stopwatch, parameters)
