"""One compiled signature of a function: checks that a call suits it, runs it, and builds the results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fusee import arrays
from fusee.arrays import Array
from fusee.calling import arguments, progress, trees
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
from fusee.runtime import devices, locks, storage
from fusee.runtime.checks import Outcome
from fusee.runtime.executable import GpuExecutable, HostExecutable, gpu_of

Admitted = tuple[Sequence[Any], Sequence[int]]  # the prologue's values, and the launch parameters
Maker = Callable[
    [Sequence[Any], Sequence[Any], Sequence[Any]], Any
]  # of a result: from buffers, leaves and those values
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
        any_shape: bool,
    ) -> None:
        self.staged, self.backend, self.fast_math, self.repeatable = staged, backend, fast_math, repeatable
        self.any_shape, groups = any_shape, staged.groups
        self.positions = [position for group in groups for position, _ in group.members]
        self.written = {position for group in groups if group.is_written for position, _ in group.members}
        # Whose overlaps the program depends on. Sharing can make a write idle, as in `a[:] = b` where a is b.
        self.watched = self.written | {position for found in staged.overlaps for position, _ in found}
        self.donated = [position for position in donated if type(leaves[position]) is Array]
        self._donors = self.written.intersection(donated)
        self.gives_numpy = staged.device == "cpu" and not any(type(leaf) is Array for leaf in leaves)
        self.firsts = [group.first.position for group in groups]
        self._takes_arrays = all(type(leaves[position]) is Array for position in self.firsts)
        self._packed = [number for number, group in enumerate(groups) if group.is_packed]
        self._returns_leaf = staged.structure[2] == (trees.LEAF,)
        self.executable: Any = None
        self.shortcut: Any = None  # made when the program is first found again
        self._lock = locks.new_lock()

    @cached_property
    def plan(self) -> Plan:
        host = GPU if self.backend == "triton-interpreter" else CPU
        with progress.shown(lambda: "planning kernels"):
            return make_plan(self.staged.graph, Options(self.staged.device, host, self.repeatable, self.any_shape))

    @cached_property
    def code(self) -> Code:
        plan = self.plan
        with progress.shown(lambda: "writing code"):
            return Code(plan, self.backend, self.fast_math)

    def compile(self) -> None:
        if self.backend != "numpy" and not hasattr(self, "_load"):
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
    def is_direct(self) -> bool:
        """Whether a call only passes NumPy arrays to the executable and returns the buffers that it fills."""
        whole = (
            all(place.layout.size == place.buffer.size for place in self.plan.results)
            if self.backend != "numpy"
            else False
        )
        return whole and self.gives_numpy and not (self.watched or self._packed or self.staged.rebinds)

    @property
    def is_direct_on_gpu(self) -> bool:
        """Whether a call only passes Arrays to the executable and returns views of the buffers that it fills."""
        staged = self.staged
        is_fresh = all(output.source == "result" and output.shift is None for output in staged.outputs)
        return is_fresh and self._takes_arrays and not (self.watched or self._packed or self.donated or staged.rebinds)

    def _prepare(self) -> None:
        with self._lock:
            if self.executable is None:
                self.compile()
                executable = _Reference(self.staged) if self.backend == "numpy" else self._executable()
                self.gives_numpy &= type(executable) is not GpuExecutable
                self.makers = [self._maker(output, type(executable) is GpuExecutable) for output in self.staged.outputs]
                self.executable = executable

    def _executable(self) -> HostExecutable | GpuExecutable:
        count, plan = len(self.staged.prologue.parameters), self.plan
        if gpu := gpu_of(plan) or (self.staged.device != "cpu" and self.staged.device):
            devices.require(gpu)
            return GpuExecutable(plan, self._load(), count, gpu)
        for buffer, group in zip(plan.arguments, self.staged.groups):
            buffer.offset = -group.first.layout.offset * group.dtype.itemsize
        return HostExecutable(plan, self._load(), count)

    def run(self, leaves: Sequence[Any], admitted: Admitted, containers: list[Any]) -> Any:
        if self.executable is None:
            self._prepare()
        staged, executable, (values, parameters) = self.staged, self.executable, admitted
        for position in self.written:
            if arguments.is_read_only(leaves[position]):
                self._check_read_only(leaves, position)
        inputs, outcome = [leaves[position] for position in self.firsts], None
        for number in self._packed:
            inputs[number] = arguments.packed(inputs[number])
        if type(executable) is GpuExecutable:
            spans = [(x._storage, x._lowest) if type(x) is Array else (storage.of_numpy(x)[0], 0) for x in inputs]
            results, outcome = executable.run(spans, parameters)
        elif self.gives_numpy:
            results = executable.run(inputs, parameters)
        else:
            on_host = [x._numpy(g.is_written) if type(x) is Array else x for x, g in zip(inputs, staged.groups)]
            results = executable.run(on_host, parameters)
        for number in self._packed:
            if staged.groups[number].is_written:
                leaves[self.firsts[number]][...] = inputs[number]
        outputs = [make(results, leaves, values) for make in self.makers]
        if outcome:  # an argument that is returned carries the error, though the argument itself doesn't
            outputs = [
                _carrying(x, outcome) if type(x) is Array and x._memory.outcome is not outcome else x for x in outputs
            ]
        for position in self.donated:
            leaves[position]._memory.is_donated = True
        if self._returns_leaf:
            return outputs[0]
        result, *rebound = trees.unflatten(staged.structure, iter(outputs), containers)
        for (number, key), value in zip(staged.rebinds, rebound):
            trees.put(containers[number], key, value)
        return result

    def _check_read_only(self, leaves: Sequence[Any], position: int) -> None:
        """A read-only view may share memory with a written array."""
        group = next(group for group in self.staged.groups if any(p == position for p, _ in group.members))
        if all(arguments.is_read_only(leaves[p]) for p, _ in group.members):
            message = (
                f"assignment destination is read-only: the function writes {self.staged.labels[position]}. Pass a copy."
            )
            raise located(ValueError, message, user_line())

    def _maker(self, output: Output, uses_gpu: bool) -> Maker:
        source, number, layout, shift, writeable, scalar = output
        if source == "argument":
            return lambda _, leaves, __: leaves[number] if self.gives_numpy else _as_array(leaves[number])
        if source in ("prologue", "constant"):
            return lambda _, __, values: values[number] if source == "prologue" else number
        on_gpu = source == "result" and uses_gpu
        if source == "result" and self.backend != "numpy":
            buffer, whole = self.plan.results[number]
            if on_gpu or whole.size != buffer.size:
                layout = layout or contiguous(whole.shape)
                layout = layout._replace(offset=layout.offset + whole.offset)

        def make(results: Sequence[Any], leaves: Sequence[Any], values: Sequence[Any]) -> Any:
            window: Any = (
                layout if shift is None or not layout else layout._replace(offset=layout.offset + int(values[shift]))
            )
            if on_gpu:
                return Array(results[number], window, buffer.dtype, writeable)
            if source == "group":
                result = self._view_of_argument(self.staged.groups[number], window, leaves, writeable)
            elif window:
                result = window.of(results[number])
                result.flags.writeable = writeable
            else:
                result = results[number]
            return _as_array(result) if not self.gives_numpy else scalar(result[()]) if scalar else result

        return make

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


def _carrying(x: Array, outcome: Outcome) -> Array:
    return Array(storage.Alias(x._memory, outcome), x._layout, x.dtype, x._writeable)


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
            if isinstance(node.op, ops.Empty) and node.op.pinned:
                raise located(ValueError, 'backend="numpy" has no pinned memory. Leave backend out.', node.line)

    def run(self, inputs: list[NDArray], parameters: Sequence[int]) -> list[NDArray]:
        graph, types = self.staged.graph, [dtype for _, dtype in self.staged.prologue.parameters]
        memories = [_memory_of(x, group) for x, group in zip(inputs, self.staged.groups)]
        scalars = [np.array([word], np.int64).view(dtype)[0] for word, dtype in zip(parameters, types)]
        roots = [np.array(value, order="C") for value in interpret(graph, memories, scalars)]
        for position, final in zip(graph.writes, roots[len(graph.outputs) :]):
            memories[position][...] = final
        return roots
