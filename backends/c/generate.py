"""A kernel as a C function that runs a range of its tasks. Each task is one tile of the parallel axes.

Deciding comes first: `tiling.py` for the kernel, then `lanes.py` for each zone of it. This file, `loops.py`,
`vector.py` and `statements.py` print the result from the outside in.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.c import workarounds
from fusee.backends.c.copies import LocalCopy, using_copies
from fusee.backends.c.lanes import ZonePlan
from fusee.backends.c.loops import ZonePrinter, extent_of
from fusee.backends.c.narrowing import with_narrow_sums, without_half_round_trips
from fusee.backends.c.spelling import c_type, suffix
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.c.tiling import Tiling, choose_tiling
from fusee.backends.c.zones import zones
from fusee.backends.text import Writer, affine, buffer_names, with_symbols
from fusee.ir import sizes
from fusee.ir.dtypes import I64
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type
from fusee.ir.targets import Tuning

HEADER = '#include "fusee_kernel.h"\n'


class CKernel(NamedTuple):
    name: str
    text: str
    tiling: Tiling
    symbols: list[int]


def generate(kernel: Kernel, name: str, tuning: Tuning) -> CKernel:
    kernel = with_narrow_sums(legalise(kernel))
    kernel = workarounds.with_true_round_trips(kernel)
    kernel = without_half_round_trips(workarounds.with_hidden_gathers(kernel))
    tiling = tuning.revise(choose_tiling(kernel, tuning.cpu))
    kernel, copies = using_copies(kernel, tiling.vector, tiling.tiles, tuning.cpu)
    plans = [ZonePlan(kernel, zone, tiling, tuning.cpu) for zone in zones(kernel, tuning.cpu)]
    text, symbols = with_symbols(lambda names: _FunctionPrinter(kernel, tiling, copies, plans).print(name, names))
    return CKernel(name, text, tiling, symbols)


class _FunctionPrinter:
    def __init__(self, kernel: Kernel, tiling: Tiling, copies: Sequence[LocalCopy], plans: Sequence[ZonePlan]) -> None:
        self.kernel, self.tiling, self.copies, self.plans = kernel, tiling, copies, plans
        self.writer = Writer(braces=True)
        self.pointers = buffer_names(kernel.pointers) | {copy.local: copy.local.label for copy in copies}

    def print(self, name: str, symbols: Sequence[str]) -> str:
        writer, parameters = self.writer, [*self._parameters(), *((f"int64_t {each}", suffix(I64)) for each in symbols)]
        declared = "".join(f"{declaration}, " for declaration, _ in parameters)
        with writer.block(f"__attribute__((noinline)) static void {name}_tasks({declared}int64_t begin, int64_t end)"):
            if any(plan.uses_hidden_zero for plan in self.plans):
                writer.line(f"FZ_HIDE({workarounds.HIDDEN_ZERO}, 0);")
            if any(isinstance(self.kernel.limits.get(axis), Buffer) for axis in self.kernel.parallel):
                writer.line(f"end = fz_min(end, {' * '.join(map(self._tile_count, self.tiling.tiles))});")
            with writer.block("for (int64_t task = begin; task < end; task++)"):
                self._tile_bounds()
                self._task()
        passed = "".join(f"arguments[{number}].{member}, " for number, (_, member) in enumerate(parameters))
        with writer.block(f"void {name}(const fz_argument *arguments, int64_t begin, int64_t end)"):
            writer.line(f"{name}_tasks({passed}begin, end);")
        return writer.text

    def _parameters(self) -> list[tuple[str, str]]:
        """The declaration of each, and the member of `fz_argument` that holds it."""
        kernel, parameters = self.kernel, []
        written = {*kernel.stored, *(copy.source.buffer for copy in self.copies if copy.source.is_written)}
        for pointer in kernel.pointers:
            element = ("" if pointer in written else "const ") + c_type(storage_type(pointer.dtype))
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

    def _task(self) -> None:
        writer = self.writer
        for copy in self.copies:
            writer.line(f"{c_type(copy.local.dtype)} {copy.local.label}[{copy.local.size}] FZ_ALIGNED;")
            if not copy.source.is_written:
                self._transpose(copy)
        for plan in self.plans:
            with writer.block("") if len(self.plans) > 1 else contextlib.nullcontext():
                ZonePrinter(plan, StatementPrinter(writer, self.pointers)).print()
        for copy in self.copies:
            if copy.source.is_written:
                self._transpose(copy)

    def _transpose(self, copy: LocalCopy) -> None:
        (buffer, is_written, first, length, _), local, pitch, vector = copy
        start = affine([(f"{axis}_begin", scale) for axis, scale in first.terms], first.offset)
        rows = f"{self.pointers[buffer]} + ({start}), {first.stride(vector)}, {vector}_end - {vector}_begin"
        columns = f"{length}_end - {length}_begin" if isinstance(length, Axis) else length
        function = f"fz_turn_{8 * local.dtype.itemsize}"
        self.writer.line(f"{function}({int(is_written)}, {local.label}, {pitch}, {rows}, {columns});")
