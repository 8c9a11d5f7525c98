"""What the exported function takes and returns, and what can't be exported."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusee.backends.c.spelling import c_type
from fusee.calling import trees
from fusee.calling.program import Program
from fusee.calling.staging import Staged
from fusee.exporting import scalars
from fusee.exporting.names import parameter_names
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import DType
from fusee.ir.errors import UnsupportedError, located
from fusee.ir.layout import Shape
from fusee.ir.plan.steps import Call, walk
from fusee.ir.source import Line, user_line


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
    return scalars.translate(staged.prologue, {n: f"fz_a{position}" for n, position in enumerate(staged.scalars)})


def value_needed(labels: list[str], line: Line | None = None) -> Exception:
    return refusal(
        f"Python needs the value of scalar argument {' or '.join(labels)}, for a branch, a size or text, and that",
        "Use np.where, fusee.cond or fusee.fori_loop, or fix its value with fusee.jit(fn, static_argnums=...).",
        line,
    )


def _pinned_memory(line: Line | None = None) -> Exception:
    return refusal("pinned memory, which needs CUDA,", "Leave out pinned=True.", line)


def check_exportable(program: Program) -> None:
    for _, key in program.staged.rebinds:
        raise refusal(f"rebinding {key!r} of an argument", "Write it in place with [...] =, or return the new value.")
    if any(place.buffer.is_pinned for place in program.plan.results):
        raise _pinned_memory()
    for step in walk(program.plan.steps):
        if any(buffer.is_pinned for buffer in (*step.reads, *step.writes)):
            raise _pinned_memory(step.line)
        if isinstance(step, Call) and not isinstance(step.op, ops.Matmul):
            line = next(iter(step.lines), None)
            if isinstance(step.op, ops.Print):
                raise refusal("debug_print", "Leave it out, or return the values.", line)
            what = f"np.{step.op.path}, which NumPy runs," if isinstance(step.op, ops.Library) else "a device transfer"
            raise refusal(what, "Do it outside the function and pass its result in.", line)
    for site in program.plan.sites:
        if "\0" in site.op.message:
            raise refusal("a message with a NUL character", "Leave the character out.", site.op.line)


def parameters_of(program: Program, leaves: list[Any]) -> list[Parameter]:
    """One for each leaf of the arguments, and then for each leaf of the result."""
    staged, found = program.staged, list[tuple[DType, Shape | None, bool]]()
    for position, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray:
            found.append((leaf.dtype, leaf.shape, position in program.written))
            continue
        dtype = np.dtype(type(leaf))
        if dtype.kind == "c" or dtypes.is_half(dtype):
            raise refusal(f"{dtype} scalar argument {staged.labels[position]}", "Pass it as a 0-d array.")
        found.append((dtype, None, False))
    for source, number, layout, *_ in staged.outputs:
        if source == "result":
            whole: Any = staged.graph.outputs[number]
        else:
            whole = (
                staged.groups[number]
                if source == "group"
                else np.asarray(leaves[number] if source == "argument" else number)
            )
        found.append((whole.dtype, (layout or whole).shape, True))
    names = parameter_names([*staged.labels, *(f"out{number}" for number in range(len(staged.outputs)))])
    labels = [*staged.labels, *trees.paths(staged.structure[2][0], "result")]
    return [Parameter(name, label, *rest) for name, label, rest in zip(names, labels, found, strict=True)]
