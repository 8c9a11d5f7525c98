"""What the exported function takes and returns, and what can't be exported."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusee.backends.c.spelling import c_type
from fusee.exporting import scalars
from fusee.exporting.names import parameter_names
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import DType
from fusee.ir.errors import UnsupportedError, located
from fusee.ir.layout import Shape
from fusee.ir.plan.steps import LibraryCall, Transfer
from fusee.ir.source import Line, user_line
from fusee.programs.outputs import Argument, Fixed, Output, Replayed, ViewOfGroup, ViewOfResult
from fusee.programs.program import Program
from fusee.programs.staging import Staged


class Parameter(NamedTuple):
    name: str
    label: str  # as Python spells it
    dtype: DType
    shape: Shape | None  # None for a scalar that is passed by value
    is_written: bool

    @property
    def type(self) -> str:
        """With what separates it from a name. Complex numbers are pairs, and 16-bit floats are their bits."""
        dtype = np.finfo(self.dtype).dtype if self.dtype.kind == "c" else self.dtype
        element = "uint16_t" if dtypes.is_half(dtype) else "bool" if dtype.kind == "b" else c_type(dtype)
        return f"{element} " if self.shape is None else f"{'' if self.is_written else 'const '}{element} *"


def refusal(what: str, way_out: str, line: Line | None = None) -> Exception:
    return located(UnsupportedError, f"{what} can't be exported. {way_out}", line or user_line())


def scalar_arithmetic(staged: Staged) -> scalars.Arithmetic:
    return scalars.translate(staged.prologue, {n: f"fz_a{position}" for n, position in staged.scalars.items()})


def value_needed(labels: list[str], line: Line | None = None) -> Exception:
    return refusal(
        f"Python needs the value of scalar argument {' or '.join(labels)}, for a size, a type or text, and that",
        "Fix its value with fusee.jit(fn, static_argnums=...).",
        line,
    )


def _pinned_memory(line: Line | None = None) -> Exception:
    return refusal("pinned memory, which needs CUDA,", "Leave out pinned=True.", line)


def check_exportable(program: Program) -> None:
    for change in program.staged.changes:
        if change.make is not list.extend:  # a log is like other output, which C leaves out
            raise refusal(
                f"rebinding {change.operands[0]!r} of {change.label}"
                if change.operands
                else f"changing {change.label}",
                "Write it in place with [...] =, or return the new value.",
            )
    if any(place.buffer.is_pinned for place in program.plan.results):
        raise _pinned_memory()
    for step in program.plan.all_steps:
        if any(buffer.is_pinned for buffer in step.buffers):
            raise _pinned_memory(step.line)
        if isinstance(step, LibraryCall) and isinstance(step.op, ops.Print):
            raise refusal(step.op.path, "Leave it out, or do it outside the function.", step.line)
        if isinstance(step, (LibraryCall, Transfer)):
            what = f"np.{step.op.path}, which NumPy runs," if isinstance(step, LibraryCall) else "a device transfer"
            raise refusal(what, "Do it outside the function and pass its result in.", step.line)
    for site in program.plan.sites:
        if "\0" in site.op.message:
            raise refusal("a message with a NUL character", "Leave the character out.", site.op.line)


def parameters_of(program: Program, leaves: list[Any]) -> list[Parameter]:
    """One for each leaf of the arguments, and then for each leaf of the result."""
    staged, found = program.staged, list[tuple[DType, Shape | None, bool]]()
    written = {position for group in staged.groups if group.is_written for position in group.positions}
    labels = [leaf.label for leaf in staged.leaves]
    for position, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray:
            found.append((leaf.dtype, leaf.shape, position in written))
            continue
        dtype = np.dtype(type(leaf))
        if dtype.kind == "c" or dtypes.is_half(dtype):
            raise refusal(f"{dtype} scalar argument {labels[position]}", "Pass it as a 0-d array.")
        found.append((dtype, None, False))
    found += [(*_type_of(output, staged, leaves), True) for output in staged.outputs]
    names = parameter_names([*labels, *(f"out{number}" for number in range(len(staged.outputs)))])
    labels += staged.output_labels
    return [Parameter(name, label, *rest) for name, label, rest in zip(names, labels, found, strict=True)]


def _type_of(output: Output, staged: Staged, leaves: list[Any]) -> tuple[DType, Shape]:
    match output:
        case ViewOfResult():
            return staged.graph.outputs[output.number].dtype, output.layout.shape
        case ViewOfGroup():
            return staged.groups[output.number].dtype, output.layout.shape
        case Argument():
            value = np.asarray(leaves[output.position])
        case Fixed():
            value = np.asarray(output.value)
        case Replayed():
            raise AssertionError("a scalar that is returned is traced again as an input")
    return value.dtype, value.shape
