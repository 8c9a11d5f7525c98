"""The one way to run a program: straight-line Python, written for it, with all that can be decided already decided.

For `x * y` on NumPy arrays, the lines are:

    out = empty((8,), float64)
    if slots := start(shape, pack(id(x), id(y), id(out))): finish(slots)
    return out
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, assert_never

from fusee.frontend.state.script import tuple_of
from fusee.ir.errors import located
from fusee.ir.layout import Layout, NDArray
from fusee.ir.plan.steps import Place
from fusee.ir.sizes.resolving import unchanged
from fusee.ir.source import user_line
from fusee.programs import replay
from fusee.programs.arguments import Group
from fusee.programs.outputs import Argument, Computed, Derived, Fixed, Output, Replayed, ViewOfGroup, ViewOfResult
from fusee.programs.reference import Reference
from fusee.programs.replay import Word
from fusee.programs.rooms import undone_if_outgrown
from fusee.programs.sized import Sized
from fusee.programs.staging import Staged
from fusee.runtime import storage
from fusee.runtime.checks import Outcome
from fusee.runtime.executable import UNEXPECTED, CpuExecutable, Header, allocator
from fusee.runtime.gpu_executable import GpuExecutable
from fusee.values.array_base import ArrayBase, wrap_numpy

AnyExecutable: TypeAlias = CpuExecutable | GpuExecutable | Reference
Run: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # gives the call's result, or a Miss


def entry(staged: Staged, array_class: type[ArrayBase], executable: AnyExecutable) -> Run:
    """The state's arrays seldom change their form, and C tests that far quicker. Python looks only if C objects."""
    careful = functools.cache(lambda: _Writer(staged, array_class, executable, {}).function(None))
    plain = {n: g.first.position for n, g in enumerate(staged.groups) if not (g.copy or g.is_written or g.members[1:])}
    left_to_c = {number: staged.headers[position] for number, position in plain.items() if position in staged.headers}
    if not (left_to_c and isinstance(executable, CpuExecutable)):
        return careful()
    return _Writer(staged, array_class, executable, left_to_c).function(careful)


class _Writer:
    """Adds the lines to a script that has read the leaves and passed the guards."""

    def __init__(
        self,
        staged: Staged,
        array_class: type[ArrayBase],
        executable: AnyExecutable,
        left_to_c: Mapping[int, tuple[Header, str]],
    ) -> None:
        self.script = staged.reads.script.continued(without={line for _, line in left_to_c.values()})
        self.staged, self.array_class, self.executable = staged, array_class, executable
        self.expected = {number: header for number, (header, _) in left_to_c.items()}
        self.leaves = [leaf.name for leaf in staged.leaves]
        self.ours = {position for position, leaf in enumerate(staged.leaves) if leaf.is_ours}
        self.donated = {position for position, leaf in enumerate(staged.leaves) if leaf.is_donated}
        self.on_gpu = isinstance(executable, GpuExecutable)
        self.gives_numpy = not self.on_gpu and not any(leaf.is_ours and leaf.is_argument for leaf in staged.leaves)
        self.values, self.words = staged.replay
        self.results: list[str] = []
        self.sized = Sized(self.script, staged.general)

    def function(self, careful: Callable[[], Run] | None) -> Run:
        script, groups = self.script, self.staged.groups
        for group in groups:
            self._check_writeable(group)
        firsts = [self.leaves[group.first.position] for group in groups]
        inputs = [script.define(script.call(g.copy, x)) if g.copy else x for x, g in zip(firsts, groups)]
        with self._undoing():
            self.results = self._execute(inputs, careful)
        for first, copy, group in zip(firsts, inputs, groups):
            if group.copy and group.is_written:
                script.line(f"{first}[...] = {copy}")
        for number, output in enumerate(self.staged.outputs):
            script.line(f"out{number} = {self._output(output)}")
        for position in sorted(self.donated & self.ours):
            script.line(f"{self.leaves[position]}._memory.is_donated = True")
        for line in self.staged.ending:
            script.line(line)
        self.sized.finish()
        return script.function()

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        script, staged = self.script, self.staged
        if not staged.general.rooms:
            yield
            return
        written = [
            self.leaves[position]
            for group in staged.groups
            if group.is_written and not group.copy
            for position in group.positions
        ]
        with script.block(
            f"with {script.call(undone_if_outgrown, tuple_of(written), script.constant(staged.generators))}"
        ):
            yield
            if self.on_gpu:
                script.line("if outcome: outcome.raise_failure()")

    def _check_writeable(self, group: Group) -> None:
        """A read-only view may share memory with a written array."""
        if group.is_written:
            flags = [
                f"{self.leaves[p]}.{'_writeable' if p in self.ours else 'flags.writeable'}" for p in group.positions
            ]
            labels = " or ".join(self.staged.leaves[position].label for position in sorted(group.positions))
            error = self.script.call(_read_only, self.script.constant(labels))
            self.script.line(f"if not ({' or '.join(flags)}): raise {error}")

    def _is_ours(self, group: Group) -> bool:
        """Whether the program is given a fusee.Array for it."""
        return group.is_resident if group.copy else group.first.position in self.ours

    def _execute(self, inputs: Sequence[str], careful: Callable[[], Run] | None) -> list[str]:
        """Gives the memory of each of the graph's outputs."""
        script, executable, count = self.script, self.executable, len(self.staged.graph.outputs)
        match executable:
            case CpuExecutable():
                arrays = self._on_host(inputs)
                makers = [
                    self.sized.made(functools.partial(allocator, dtype=dtype), shape)
                    for shape, dtype in executable.allocations
                ]
                fresh = [script.define(f"{make}()") for make in makers]
                words = replay.packed(script, [*(Word("P", f"id({name})") for name in (*arrays, *fresh)), *self.words])
                if sized := executable.table.layout.sized:
                    words += f" + {self.sized.packed(sized)}"
                start = script.call(executable.start, script.constant(executable.shape(self.expected)), words)
                script.line(f"if slots := {start}:")
                if careful:
                    script.line(f"    if slots == {UNEXPECTED}: return {script.call(careful)}(args, kwargs)")
                script.line(f"    {script.call(executable.finish, 'slots')}")
                return fresh[:count]
            case GpuExecutable():
                spans = [self._span(x, group) for x, group in zip(inputs, self.staged.groups)]
                memories, addresses = tuple_of(span[0] for span in spans), tuple_of(span[1] for span in spans)
                words = replay.as_ints(script, self.words)
                if sized := executable.table.layout.sized:
                    words += f" + {self.sized.made(tuple, tuple(sized))}"
                run = script.call(executable.run, memories, addresses, words, self.sized.made(tuple, executable.nbytes))
                script.line(f"results, outcome = {run}")
            case Reference():
                at = self.sized.values() if self.sized.is_general else script.constant(unchanged)
                run = script.call(
                    executable.run, tuple_of(self._on_host(inputs)), replay.as_ints(script, self.words), at
                )
                script.line(f"results = {run}")
            case _:
                assert_never(executable)
        return [f"results[{number}]" for number in range(count)]

    def _on_host(self, inputs: Sequence[str]) -> list[str]:
        return [
            self.script.define(f"{x}._numpy({group.is_written})") if self._is_ours(group) else x
            for x, group in zip(inputs, self.staged.groups)
        ]

    def _span(self, x: str, group: Group) -> tuple[str, str]:
        """Its storage, and the address of its lowest element."""
        if self._is_ours(group):
            memory = self.script.define(f"{x}._storage")
            return memory, f"{memory}.address + {x}._lowest"
        memory = self.script.define(f"{self.script.call(storage.of_numpy, x)}[0]")
        return memory, f"{memory}.address"

    def _output(self, output: Output) -> str:
        match output:
            case Fixed():
                return self.script.constant(output.value)
            case Replayed():
                return self.values[output.number]
            case Argument():
                return self._of_argument(self.leaves[output.position], output.position, None)
            case ViewOfGroup():
                return self._view_of_group(output)
            case ViewOfResult():
                return self._view_of_result(output)
            case Derived():
                return self.script.call(output.read, self._output(output.whole))
            case _:
                assert_never(output)

    def _window(self, layout: Layout, shift: Replayed | Computed | None) -> str:
        fixed = self.sized.made(Layout._make, tuple(layout))
        if shift is None:
            return fixed
        offset = self.values[shift.number] if type(shift) is Replayed else f"{self.results[shift.number]}.item()"
        return self.script.call(_shifted, fixed, offset)

    def _view_of_group(self, output: ViewOfGroup) -> str:
        script, group = self.script, self.staged.groups[output.number]
        position = group.first.position
        operands = self.leaves[position], self.sized.resolved(group), self._window(output.layout, output.shift)
        if position in self.ours:
            view = script.call(_view_of_ours, *operands, str(output.writeable), str(position in self.donated))
        else:
            view = script.call(_view_of_numpy, *operands, str(output.writeable))
        return self._of_argument(view, position, output.scalar)

    def _of_argument(self, view: str, position: int, scalar: type | None) -> str:
        if position not in self.ours:
            view = self._from_numpy(view, scalar)
        return self.script.call(_carrying, view, "outcome") if self.on_gpu else view

    def _view_of_result(self, output: ViewOfResult) -> str:
        script, layout, is_whole, result = self.script, output.layout, output.is_whole, self.results[output.number]
        place: Place | None = None if isinstance(self.executable, Reference) else self.executable.results[output.number]
        if place and place.layout.size != place.buffer.size:
            layout, is_whole = layout._replace(offset=layout.offset + place.layout.offset), False
        if place and self.on_gpu:
            window = self._window(layout, output.shift)
            return script.call(
                self.array_class, result, window, script.constant(place.buffer.dtype), str(output.writeable)
            )
        if not is_whole:
            result = script.call(_view_of_result, result, self._window(layout, output.shift), str(output.writeable))
        return self._from_numpy(result, output.scalar)

    def _from_numpy(self, array: str, scalar: type | None) -> str:
        if not self.gives_numpy:
            return self.script.call(wrap_numpy, self.script.constant(self.array_class), array)
        return self.script.call(scalar, f"{array}[()]") if scalar else array


def _read_only(label: str) -> Exception:
    message = f"assignment destination is read-only: the function writes {label}. Pass a copy."
    return located(ValueError, message, user_line())


def _shifted(layout: Layout, shift: int) -> Layout:
    return layout._replace(offset=layout.offset + int(shift))


def _view_of_result(result: NDArray, layout: Layout, writeable: bool) -> NDArray:
    view = layout.of(result)
    view.flags.writeable = writeable
    return view


def _view_of_numpy(first: NDArray, group: Group, layout: Layout, writeable: bool) -> NDArray:
    view = layout.of(group.memory(first))
    view.flags.writeable &= writeable
    return view


def _view_of_ours(first: ArrayBase, group: Group, layout: Layout, writeable: bool, is_donated: bool) -> ArrayBase:
    memory = first._memory.successor() if is_donated else first._memory
    layout = _shifted(layout, first._layout.offset - group.first.layout.offset)
    return type(first)(memory, layout, first.dtype, writeable and first._writeable)


def _carrying(x: ArrayBase, outcome: Outcome | None) -> ArrayBase:
    """An argument that is returned carries the call's error, though the argument itself doesn't."""
    if outcome is None or x._memory.outcome is outcome:
        return x
    return type(x)(storage.Alias(x._memory, outcome), x._layout, x.dtype, x._writeable)
