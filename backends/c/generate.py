"""A kernel as a C function that runs a range of its tasks. Each task is one tile of the parallel axes.

Deciding comes first: `tiling.py` for the kernel, then `lanes.py` for each zone of it. This file, `tasks.py`,
`loops.py`, `vector.py` and `statements.py` print the result from the outside in. `products.py` has the tasks that
multiply matrices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.c.loops import extent_of
from fusee.backends.c.products import ProductTask
from fusee.backends.c.spelling import c_type, suffix
from fusee.backends.c.tasks import PlainTask, Task
from fusee.backends.c.tiling import Tiling
from fusee.backends.text import Writer, buffer_names, with_symbols
from fusee.ir import sizes
from fusee.ir.dtypes import I64
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import parameter_type, storage_type
from fusee.ir.targets import Tuning

HEADER = '#include "fusee_kernel.h"\n'


class CKernel(NamedTuple):
    name: str
    text: str
    tiling: Tiling
    symbols: list[int]


def generate(kernel: Kernel, name: str, tuning: Tuning) -> CKernel:
    task: Task = ProductTask(kernel, tuning) if kernel.multiplies else PlainTask(kernel, tuning)
    text, symbols = with_symbols(lambda names: _FunctionPrinter(task).print(name, names))
    return CKernel(name, text, task.tiling, symbols)


class _FunctionPrinter:
    def __init__(self, task: Task) -> None:
        self.task, self.kernel, self.tiling = task, task.kernel, task.tiling
        self.writer, self.pointers = Writer(braces=True), buffer_names(task.kernel.pointers)

    def print(self, name: str, symbols: Sequence[str]) -> str:
        writer, parameters = self.writer, [*self._parameters(), *((f"int64_t {each}", suffix(I64)) for each in symbols)]
        declared = "".join(f"{declaration}, " for declaration, _ in parameters)
        self.task.print_helpers(writer)
        with writer.block(f"__attribute__((noinline)) static void {name}_tasks({declared}int64_t begin, int64_t end)"):
            self.task.print_declarations(writer)
            if any(isinstance(self.kernel.limits.get(axis), Buffer) for axis in self.kernel.parallel):
                writer.line(f"end = fz_min(end, {' * '.join(map(self._tile_count, self.tiling.tiles))});")
            with writer.block("for (int64_t task = begin; task < end; task++)"):
                self._tile_bounds()
                self.task.print(writer, self.pointers)
        passed = "".join(f"arguments[{number}].{member}, " for number, (_, member) in enumerate(parameters))
        with writer.block(f"void {name}(const fz_argument *arguments, int64_t begin, int64_t end)"):
            writer.line(f"{name}_tasks({passed}begin, end);")
        return writer.text

    def _parameters(self) -> list[tuple[str, str]]:
        """The declaration of each, and the member of `fz_argument` that holds it."""
        kernel, parameters = self.kernel, []
        for pointer in kernel.pointers:
            element = ("" if pointer in kernel.stored else "const ") + c_type(storage_type(pointer.dtype))
            parameters.append((f"{element} *restrict {self.pointers[pointer]}", "pointer"))
        for number, dtype in enumerate(map(parameter_type, kernel.scalars)):
            parameters.append((f"{c_type(dtype)} p{number}", suffix(dtype)))
        if kernel.has_checks:
            parameters.append(("int64_t *errors", "pointer"))
        return parameters

    def _tile_count(self, axis: Axis) -> str:
        tile = self.tiling.tiles[axis]
        if axis in self.kernel.limits:
            return f"(({extent_of(self.kernel, axis, self.pointers)} + {tile - 1}) / {tile})"
        return str(-(-axis.extent // tile))

    def _tile_bounds(self) -> None:
        position = "(uint64_t)task"
        for axis, tile in reversed(self.tiling.tiles.items()):
            extent, is_fixed = extent_of(self.kernel, axis, self.pointers), axis not in self.kernel.limits
            begin = "0"
            if not (is_fixed and sizes.always_at_most(axis.extent, tile)):
                count = self._tile_count(axis)
                number = position if axis == self.kernel.parallel[0] else f"{position} % {count}"
                begin = number if sizes.always_equal(tile, 1) else f"{number} * {tile}"
                position += f" / {count}"
            end = f"{axis}_begin + {tile}"
            if not (sizes.always_equal(tile, 1) or (is_fixed and sizes.always_divides(tile, axis.extent))):
                end = f"fz_min({end}, {extent})"
            self.writer.line(f"const int64_t {axis}_begin = {begin}, {axis}_end = {end};")
