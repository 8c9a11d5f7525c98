"""One compiled signature of a function: checks that a call suits it, runs it, and builds the results."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fusee import arrays
from fusee.arrays import Array
from fusee.calling import arguments, trees
from fusee.calling.codegen import Code
from fusee.calling.staging import Output, Staged
from fusee.ir import ops
from fusee.ir.errors import located
from fusee.ir.interpreter import interpret
from fusee.ir.layout import Layout, NDArray, contiguous
from fusee.ir.plan.planner import make_plan
from fusee.ir.plan.steps import Plan
from fusee.ir.plan.target import CPU, GPU, Options
from fusee.ir.source import user_line
from fusee.runtime import devices, storage
from fusee.runtime.executable import GpuExecutable, HostExecutable, gpu_of

Admitted = tuple[Sequence[Any], Sequence[int]]  # the prologue's values, and the launch parameters
_NO_SCALARS: Admitted = ((), ())


class Program:
    def __init__(
        self,
        staged: Staged,
        leaves: Sequence[Any],
        backend: str,
        fast_math: bool,
        repeatable: bool,
        donated: Collection[int],
    ) -> None:
        self.staged, self.backend, self.fast_math, self.repeatable = staged, backend, fast_math, repeatable
        groups = staged.groups
        self.positions = [position for group in groups for position, _ in group.members]
        self.written = {position for group in groups if group.is_written for position, _ in group.members}
        self.donated = [position for position in donated if type(leaves[position]) is Array]
        self.gives_numpy = staged.device == "cpu" and not any(type(leaf) is Array for leaf in leaves)
        self.firsts = [group.first.position for group in groups]
        self._executable: Any = None
        self._lock = threading.Lock()

    @cached_property
    def plan(self) -> Plan:
        host = GPU if self.backend == "triton-interpreter" else CPU
        return make_plan(self.staged.graph, Options(self.staged.device, host, self.repeatable))

    @cached_property
    def code(self) -> Code:
        return Code(self.plan, self.backend, self.fast_math)

    def compile(self) -> None:
        if self.backend != "numpy" and not hasattr(self, "_load"):
            self._load = self.code.build()

    def admit(self, leaves: Sequence[Any]) -> Admitted | None:
        """What the call's scalars come to, or None if the program doesn't apply to it."""
        staged = self.staged
        if self.written and arguments.overlaps(leaves, self.positions, self.written) != staged.overlaps:
            return None
        return staged.prologue.replay([leaves[p] for p in staged.scalars]) if staged.scalars else _NO_SCALARS

    def _prepare(self) -> None:
        with self._lock:
            if self._executable is not None:
                return
            self.compile()
            if self.backend == "numpy":
                self._executable = _Reference(self.staged)
                return
            count, plan = len(self.staged.prologue.parameters), self.plan
            if gpu := gpu_of(plan) or (self.staged.device != "cpu" and self.staged.device):
                devices.require(gpu)
                self.gives_numpy = False
                self._executable = GpuExecutable(plan, self._load(), count, gpu)
            else:
                for buffer, group in zip(plan.arguments, self.staged.groups):
                    buffer.offset = -group.first.layout.offset * group.dtype.itemsize
                self._executable = HostExecutable(plan, self._load(), count)

    def run(self, leaves: Sequence[Any], admitted: Admitted, containers: list[Any]) -> Any:
        if self._executable is None:
            self._prepare()
        staged, executable, (values, parameters) = self.staged, self._executable, admitted
        for position in self.written:
            x = leaves[position]
            if not (x._writeable if type(x) is Array else x.flags.writeable):
                self._check_read_only(leaves, position)
        inputs = [leaves[position] for position in self.firsts]
        for number, group in enumerate(staged.groups):
            if group.is_packed:
                inputs[number] = arguments.packed(inputs[number])
        if type(executable) is GpuExecutable:
            results = executable.run([self._span(x, group) for x, group in zip(inputs, staged.groups)], parameters)
        elif self.gives_numpy:
            results = executable.run(inputs, parameters)
        else:
            on_host = [x._numpy(g.is_written) if type(x) is Array else x for x, g in zip(inputs, staged.groups)]
            results = executable.run(on_host, parameters)
        for x, group in zip(inputs, staged.groups) if self.written else ():
            if group.is_packed and group.is_written:
                leaves[group.first.position][...] = x
        outputs = [self._output(output, results, leaves, values) for output in staged.outputs]
        for position in self.donated:
            leaves[position]._memory.is_donated = True
        result, *rebound = trees.unflatten(staged.structure, iter(outputs), containers)
        for (number, key), value in zip(staged.rebinds, rebound):
            trees.put(containers[number], key, value)
        return result

    def _check_read_only(self, leaves: Sequence[Any], position: int) -> None:
        """A read-only view may share memory with a written array."""
        group = next(group for group in self.staged.groups if any(p == position for p, _ in group.members))
        if not any(x._writeable if type(x := leaves[p]) is Array else x.flags.writeable for p, _ in group.members):
            message = (
                f"assignment destination is read-only: the function writes {self.staged.labels[position]}. Pass a copy."
            )
            raise located(ValueError, message, user_line())

    def _span(self, x: Any, group: arguments.Group) -> Any:
        if type(x) is Array:
            return x._span
        return storage.of_numpy(x)[0], 0

    def _output(self, output: Output, results: Sequence[Any], leaves: Sequence[Any], values: Sequence[Any]) -> Any:
        source, number, layout, shift, writeable, scalar = output
        if source == "argument":
            return leaves[number] if self.gives_numpy else _as_array(leaves[number])
        if source in ("prologue", "constant"):
            return values[number] if source == "prologue" else number
        if layout and shift is not None:
            layout = layout._replace(offset=layout.offset + int(values[shift]))
        if source == "group":
            assert layout
            result = self._view_of_argument(self.staged.groups[number], layout, leaves, writeable)
        elif type(self._executable) is GpuExecutable:
            buffer, whole = self.plan.results[number]
            layout = (
                layout._replace(offset=layout.offset + whole.offset)
                if layout
                else contiguous(whole.shape)._replace(offset=whole.offset)
            )
            return Array(results[number], layout, buffer.dtype, writeable)
        else:
            result = results[number]
            if self.backend != "numpy" and result.size != (whole := self.plan.results[number].layout).size:
                result = whole.of(result)
            if layout:
                result = layout.of(result)
                result.flags.writeable = writeable
        if not self.gives_numpy:
            return _as_array(result)
        return scalar(result[()]) if scalar else result

    def _view_of_argument(self, group: arguments.Group, layout: Layout, leaves: Sequence[Any], writeable: bool) -> Any:
        position, own = group.first
        x = leaves[position]
        if type(x) is Array:
            memory = x._memory.successor() if position in self.donated else x._memory
            shifted = layout._replace(offset=layout.offset - own.offset + x._layout.offset)
            return Array(memory, shifted, x.dtype, writeable and x._writeable)
        view = layout.of(_memory_of(x, group))
        view.flags.writeable &= writeable
        return view


def _as_array(x: Any) -> Any:
    return arrays.from_numpy(x) if type(x) is np.ndarray else x


def _memory_of(first: NDArray, group: arguments.Group) -> NDArray:
    """All the memory of a group, from its first member."""
    lowest = first[(*(slice(-1, None) if stride < 0 else slice(1) for stride in first.strides), ...)]
    return np.lib.stride_tricks.as_strided(
        lowest, group.shape, [s * first.itemsize for s in contiguous(group.shape).strides]
    )


class _Reference:
    """The "numpy" backend."""

    def __init__(self, staged: Staged) -> None:
        self.staged = staged
        for node in staged.graph.nodes:
            if isinstance(node.op, ops.Transfer) and node.op.device != "cpu":
                raise located(ValueError, 'backend="numpy" has no GPU to transfer to. Leave backend out.', node.line)

    def run(self, inputs: list[NDArray], parameters: Sequence[int]) -> list[NDArray]:
        graph, types = self.staged.graph, [dtype for _, dtype in self.staged.prologue.parameters]
        memories = [_memory_of(x, group) for x, group in zip(inputs, self.staged.groups)]
        scalars = [np.array([word], np.int64).view(dtype)[0] for word, dtype in zip(parameters, types)]
        roots = [np.array(value, order="C") for value in interpret(graph, memories, scalars)]
        for position, final in zip(graph.writes, roots[len(graph.outputs) :]):
            memories[position][...] = final
        return roots
