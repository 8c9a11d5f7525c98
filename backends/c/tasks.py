"""Prints what a kernel does to one tile. Around it, each parallel axis has a `_begin` and an `_end`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from fusee.backends.c import workarounds
from fusee.backends.c.copies import LocalCopy, using_copies
from fusee.backends.c.lanes import ZonePlan
from fusee.backends.c.loops import ZonePrinter
from fusee.backends.c.narrowing import with_narrow_sums, without_half_round_trips
from fusee.backends.c.spelling import c_type
from fusee.backends.c.tiling import Tiling, choose_tiling
from fusee.backends.c.totals import LoopingPrinter
from fusee.backends.c.zones import zones
from fusee.backends.text import Writer, affine
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import legalise
from fusee.ir.targets import Tuning


class Task:
    kernel: Kernel
    tiling: Tiling
    uses_hidden_zero: bool

    def print_helpers(self, writer: Writer) -> None:
        """The functions that it calls."""

    def print_declarations(self, writer: Writer) -> None:
        """What all of a thread's tasks share."""
        if self.uses_hidden_zero:
            writer.line(f"FZ_HIDE({workarounds.HIDDEN_ZERO}, 0);")

    def print(self, writer: Writer, pointers: Mapping[Buffer, str]) -> None:
        raise NotImplementedError


class PlainTask(Task):
    def __init__(self, kernel: Kernel, tuning: Tuning, tiling: Tiling | None = None) -> None:
        self.kernel = kernel
        kernel = workarounds.with_true_round_trips(with_narrow_sums(legalise(kernel)))
        kernel = without_half_round_trips(workarounds.with_hidden_gathers(kernel))
        self.tiling = tiling or tuning.revise(choose_tiling(kernel, tuning.cpu))
        kernel, self.copies = using_copies(kernel, self.tiling.vector, self.tiling.tiles, tuning.cpu)
        self.plans = [ZonePlan(kernel, zone, self.tiling, tuning.cpu) for zone in zones(kernel, tuning.cpu)]
        self.uses_hidden_zero = any(plan.uses_hidden_zero for plan in self.plans)

    def print(self, writer: Writer, pointers: Mapping[Buffer, str]) -> None:
        pointers = {**pointers, **{copy.local: copy.local.label for copy in self.copies}}
        for copy in self.copies:
            writer.line(f"{c_type(copy.local.dtype)} {copy.local.label}[{copy.local.size}] FZ_ALIGNED;")
            if not copy.source.is_written:
                writer.line(_transpose(copy, pointers))
        for plan in self.plans:
            with writer.block("") if len(self.plans) > 1 else contextlib.nullcontext():
                ZonePrinter(plan, LoopingPrinter(writer, pointers, plan.cpu)).print()
        for copy in self.copies:
            if copy.source.is_written:
                writer.line(_transpose(copy, pointers))


def _transpose(copy: LocalCopy, pointers: Mapping[Buffer, str]) -> str:
    (buffer, is_written, first, length, _), local, pitch, vector = copy
    start = affine([(f"{axis}_begin", scale) for axis, scale in first.terms], first.offset)
    rows = f"{pointers[buffer]} + ({start}), {first.stride(vector)}, {vector}_end - {vector}_begin"
    columns = f"{length}_end - {length}_begin" if isinstance(length, Axis) else length
    return f"fz_turn_{8 * local.dtype.itemsize}({int(is_written)}, {local.label}, {pitch}, {rows}, {columns});"
