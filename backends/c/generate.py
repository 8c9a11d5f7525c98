"""A kernel as a C function that runs a range of its tasks. Each task is one tile of the parallel axes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusee.backends.c.passes import RegionPrinter, extent_of
from fusee.backends.c.rewrites import HIDDEN_ZERO, rewritten_for_c
from fusee.backends.c.spelling import c_type, suffix
from fusee.backends.c.staging import staged
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.c.tiling import Tiling, choose_tiling, regions
from fusee.backends.text import Writer, pointer_names
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type

HEADER = '#include "fusee_kernel.h"\n'


class CKernel(NamedTuple):
    name: str
    text: str
    tiling: Tiling


def generate(kernel: Kernel, name: str) -> CKernel:
    kernel = rewritten_for_c(legalise(kernel))
    tiling, writer, pointers = choose_tiling(kernel), Writer(braces=True), pointer_names(kernel)
    written = {store.buffer for store in kernel.stores}
    parameters = [
        (f"{'' if pointer in written else 'const '}{c_type(storage_type(pointer.dtype))} *restrict {label}", "pointer")
        for pointer, label in pointers.items()
    ]
    scalars = map(parameter_type, kernel.scalars)
    parameters += [(f"{c_type(dtype)} p{number}", suffix(dtype)) for number, dtype in enumerate(scalars)]
    parameters += [("int64_t *errors", "pointer")] * kernel.has_checks
    tasks = tiling.tasks([axis.extent for axis in kernel.axes])[0]
    declared = "".join(f"{declaration}, " for declaration, _ in parameters)
    with writer.block(f"__attribute__((noinline)) static void {name}_tasks({declared}int64_t begin, int64_t end)"):
        start = len(writer.lines)
        with _trips(kernel, tasks, writer, pointers), writer.block("for (int64_t task = begin; task < end; task++)"):
            _print_tile_bounds(kernel, tiling, writer)
            _print_tile(kernel, tiling, writer, pointers)
        if any(HIDDEN_ZERO in line for line in writer.lines[start:]):
            writer.lines.insert(start, f"    FZ_HIDE({HIDDEN_ZERO}, 0);")
    passed = "".join(f"arguments[{number}].{member}, " for number, (_, member) in enumerate(parameters))
    with writer.block(f"void {name}(const fz_argument *arguments, int64_t begin, int64_t end)"):
        writer.line(f"{name}_tasks({passed}begin, end);")
    # A kernel that runs its own trips is one task, since they must not overlap.
    return CKernel(name, writer.text, tiling._replace(tiles={}) if kernel.trips else tiling)


@contextlib.contextmanager
def _trips(kernel: Kernel, tasks: int, writer: Writer, pointers: dict[Any, str]) -> Iterator[None]:
    """Runs many trips of a small loop in one call, where the compiler can keep the carries in registers."""
    if kernel.trips is None:
        yield
        return
    counter, batch, total, condition = kernel.trips
    writer.line(
        f"const int64_t first_trip = p{counter} * {batch}, last_trip = fz_min(first_trip + {batch}, {total}LL);"
    )
    tests = [f"p{counter} < last_trip"] + ([f"{pointers[condition]}[0]"] if condition else [])
    with writer.block(
        f"for (p{counter} = first_trip; {' && '.join(tests + ['!errors[0]'] * kernel.has_checks)}; p{counter}++)"
    ):
        writer.line(f"const int64_t begin = 0, end = {tasks};")
        yield


def _print_tile(kernel: Kernel, tiling: Tiling, writer: Writer, pointers: dict[Any, str]) -> None:
    vector = tiling.vector
    with staged(kernel, vector, tiling.tiles, writer, pointers) if vector else contextlib.nullcontext(kernel) as kernel:
        pieces = [kernel] if kernel.limits or kernel.split else regions(kernel)
        for region in pieces:
            with writer.block("") if len(pieces) > 1 else contextlib.nullcontext():
                RegionPrinter(kernel, region, tiling, StatementPrinter(writer, pointers)).print()


def _print_tile_bounds(kernel: Kernel, tiling: Tiling, writer: Writer) -> None:
    position = "(uint64_t)task"
    for axis, tile in reversed(tiling.tiles.items()):
        extent, is_fixed = extent_of(kernel, axis), axis not in dict(kernel.limits)
        count = str(-(-axis.extent // tile)) if is_fixed else f"(({extent} + {tile - 1}) / {tile})"
        number = position if axis == kernel.parallel[0] else f"{position} % {count}"
        begin = "0" if count == "1" else number if tile == 1 else f"{number} * {tile}"
        end = f"{axis}_begin + {tile}"
        if tile > 1 and not (is_fixed and axis.extent % tile == 0):
            end = f"fz_min({end}, {extent})"
        writer.line(f"const int64_t {axis}_begin = {begin}, {axis}_end = {end};")
        position += f" / {count}" if count != "1" else ""
