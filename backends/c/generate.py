"""A kernel as a C function that runs a range of its tasks.

With a parallel vector axis, each lane is a column with accumulators of its own. With a reduced one,
the lanes share a row and are folded at the end of each pass. The order of every sum is fixed here,
whatever the vector width or the number of threads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusee.backends.c.spelling import c_type, combiner, literal, suffix
from fusee.backends.c.staging import PITCH_BYTES, conflicting_loads, staged
from fusee.backends.c.statements import StatementPrinter
from fusee.backends.c.tiling import BLOCK, TASK_POINTS, Tiling, choose_tiling, needs_blocks, regions
from fusee.backends.c.vector import Lanes, VectorPrinter
from fusee.backends.text import Writer, affine, pointer_names, power_of_two
from fusee.ir import dtypes
from fusee.ir.dtypes import I64
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Kernel, points
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type
from fusee.ir.kernel.schedule import Pass, schedule
from fusee.ir.kernel.verifier import verify
from fusee.ir.scalar import DIVISION

HEADER = '#include "fusee_kernel.h"\n'
PLAIN_SUM = 32  # terms that one accumulator may add up on its own
CARRY_EVERY = 16  # terms, in a longer sum
STREAMING = 1 << 18  # points: more than the second-level cache holds
KEPT_ROW = 16384  # points: a costly value is kept for later passes if the row is no longer


class CKernel(NamedTuple):
    name: str
    text: str
    tiling: Tiling


def generate(kernel: Kernel, name: str) -> CKernel:
    kernel = legalise(kernel)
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
        with _trips(kernel, tasks, writer, pointers), writer.block("for (int64_t task = begin; task < end; task++)"):
            _print_tile_bounds(kernel, tiling, writer)
            if tiling.vector and tiling.across:
                kernel = _print_staging(kernel, tiling, tiling.vector, tiling.across, writer, pointers)
            pieces = [kernel] if kernel.limits or kernel.split else regions(kernel)
            for region in pieces:
                with writer.block("") if len(pieces) > 1 else contextlib.nullcontext():
                    _RegionPrinter(kernel, region, tiling, StatementPrinter(writer, pointers)).print()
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


def _print_staging(
    kernel: Kernel, tiling: Tiling, vector: Axis, across: Axis, writer: Writer, pointers: dict[Any, str]
) -> Kernel:
    loads = conflicting_loads(kernel, vector, across)
    if not loads or any(tile > 1 for axis, tile in tiling.tiles.items() if axis not in (vector, across)):
        return kernel
    kernel, tiles = staged(kernel, loads, vector, across)
    for tile, load in tiles.items():
        pointers[tile], pitch, index = tile.name, PITCH_BYTES // tile.dtype.itemsize, load.args[0].attr
        source = affine([(f"{a}" if a in (vector, across) else f"{a}_begin", s) for a, s in index.terms], index.offset)
        writer.line(f"{c_type(tile.dtype)} {tile.name}[{tiling.tiles[vector] * pitch}] FZ_ALIGNED;")
        with writer.block(f"for (int64_t {vector} = {vector}_begin; {vector} < {vector}_end; {vector}++)"):
            writer.line("#pragma omp simd")
            with writer.block(f"for (int64_t {across} = {across}_begin; {across} < {across}_end; {across}++)"):
                place = f"{pitch} * ({vector} - {vector}_begin) + {across} - {across}_begin"
                writer.line(f"{tile.name}[{place}] = {pointers[load.attr]}[{source}];")
    return kernel


def _extent(kernel: Kernel, axis: Axis) -> str:
    limit = dict(kernel.limits).get(axis)
    return f"p{limit.attr}" if limit else str(axis.extent)


def _print_tile_bounds(kernel: Kernel, tiling: Tiling, writer: Writer) -> None:
    position = "(uint64_t)task"
    for axis, tile in reversed(tiling.tiles.items()):
        extent, is_fixed = _extent(kernel, axis), axis not in dict(kernel.limits)
        count = str(-(-axis.extent // tile)) if is_fixed else f"(({extent} + {tile - 1}) / {tile})"
        number = position if axis == kernel.parallel[0] else f"{position} % {count}"
        begin = "0" if count == "1" else number if tile == 1 else f"{number} * {tile}"
        end = f"{axis}_begin + {tile}"
        if tile > 1 and not (is_fixed and axis.extent % tile == 0):
            end = f"fz_min({end}, {extent})"
        writer.line(f"const int64_t {axis}_begin = {begin}, {axis}_end = {end};")
        position += f" / {count}" if count != "1" else ""


class _RegionPrinter:
    """Prints the part of one tile that lies in `region`."""

    def __init__(self, kernel: Kernel, region: Kernel, tiling: Tiling, printer: StatementPrinter) -> None:
        self.kernel, self.region, self.tiling, self.printer = kernel, region, tiling, printer
        self.line = printer.writer.line
        self.vectors = VectorPrinter(printer, self._pass, {store.buffer for store in region.stores})
        self.vector = next(
            (a for a in region.axes if tiling.vector and a.bit == tiling.vector.bit and a.extent > 1), None
        )

    def print(self) -> None:
        region, vector = self.region, self.vector
        keeps = bool(vector and vector.reduced) and len(region.reduced) == 1 and points(region.reduced) <= KEPT_ROW
        statements = schedule(region, I64, lambda expr: keeps and expr.cost >= DIVISION)
        verify(statements)
        reducing = [each for each in statements if isinstance(each, Pass) and each.reductions]
        is_streaming = sum(isinstance(each, Pass) for each in statements) > 1 and region.size >= STREAMING
        self.fetching_pass = reducing[-1] if reducing and is_streaming and points(region.reduced) <= KEPT_ROW else None
        with contextlib.ExitStack() as loops:
            for axis in region.parallel:
                if axis != vector:
                    begin, end = self._bounds(axis)
                    loops.enter_context(self.printer.block(f"for (int64_t {axis} = {begin}; {axis} < {end}; {axis}++)"))
            if vector and not vector.reduced:
                begin, end = self._bounds(vector)
                self.line(f"const int64_t first = {begin}, count = {end} - first;")
                if vector not in self.kernel.axes:  # the region may miss this tile
                    loops.enter_context(self.printer.block("if (count > 0)"))
                whole = next(axis for axis in self.kernel.axes if axis.bit == vector.bit)
                self.vectors.print(statements, Lanes(vector, "first", "count", self.tiling.tiles[whole]))
                return
            for statement in statements:
                if isinstance(statement, Pass):
                    self._pass(statement, None)
                else:
                    self.printer.print(statement)

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        whole = next(other for other in self.kernel.axes if other.bit == axis.bit)
        begin = f"fz_max({axis}_begin, {axis.lo})" if axis.lo else f"{axis}_begin"
        return begin, f"fz_min({axis}_end, {axis.hi + 1})" if axis.hi < whole.hi else f"{axis}_end"

    def _length(self, axis: Axis) -> str:
        split, extent = self.kernel.split, _extent(self.kernel, axis)
        if split and axis == split.axis:
            return f"fz_min({extent}, {self.printer.text(split.total)} - {split.part} * {extent})"
        return extent

    def _pass(self, walk: Pass, columns: Lanes | None) -> None:
        """Without `columns` the lanes, if there are any, lie along the last reduced axis."""
        reduced, printer = self.region.reduced, self.printer
        along = self.vector if columns is None else None
        if along:
            widest = 256 // max((expr.dtype.itemsize for expr in walk.reductions), default=1)
            width = min(widest, max(8, power_of_two(along.extent + 1) // 2 // (2 if along.extent < 256 else 1)))
            if not walk.reductions:
                width = BLOCK if needs_blocks(self.region) else TASK_POINTS if self.region.has_checks else along.extent
        else:
            width = columns.most if columns else 1
        count = columns.count if columns else str(width)
        steps = points(reduced) // (width if along else 1)
        scans = [s for s in walk.body if isinstance(s, Expr) and s.op == "scan"]
        totals = {expr: _Accumulator(self.vectors, expr, width, count, steps) for expr in walk.reductions + scans}
        printer.totals.update({expr: f"{totals[expr].name}[{'lane' if columns else 0}]" for expr in scans})
        kept = {value: self.vectors.array("kept", value.dtype, points(reduced)) for value in walk.kept}
        finish = [(totals[expr].update("lane" if along or columns else "0"), expr.args[0]) for expr in walk.reductions]
        finish += [(f"{name}[{along}] = {{}};", value) for value, name in kept.items()]
        carries = [total.carry for total in totals.values() if total.compensated]
        pending = printer.fresh("pending")
        if carries:
            self.line(f"int {pending} = 0;")

        def step(lanes: Lanes | None) -> None:
            if lanes and along and walk is self.fetching_pass:
                self._prefetch(lanes)
            if lanes:
                self.vectors.print(walk.body, lanes, finish)
            else:
                printer.print_all(walk.body)
                for template, value in finish:
                    self.line(template.replace("{}", printer.operand(value)))
            if carries:
                with printer.block(f"if (++{pending} % {CARRY_EVERY} == 0)"):
                    self.vectors.each_lane(count, *carries)

        with contextlib.ExitStack() as loops:
            for axis in reduced[:-1] if along else reduced:
                loops.enter_context(printer.block(f"for (int64_t {axis} = 0; {axis} < {self._length(axis)}; {axis}++)"))
            for lanes in self._blocks(along, width) if along else [columns]:
                step(lanes)
        printer.names.update({value: f"{name}[{along}]" for value, name in kept.items()})
        for expr in walk.reductions:
            printer.names[expr] = totals[expr].result(fold=columns is None)

    def _prefetch(self, lanes: Lanes) -> None:
        """Memory would idle while a pass works in cache: fetch the next row, and this one's results."""
        rows = self.region.parallel[-1:]
        accesses = [(load.attr, load.args[0], 0) for load in self.region.loads]
        for pointer, address, writing in accesses + [(s.buffer, s.address, 1) for s in self.region.stores]:
            index = address.attr
            if (
                rows
                and index.is_affine
                and not address.args
                and index.stride(lanes.axis) == 1
                and index.stride(rows[0])
            ):
                terms = [(lanes.first if axis == lanes.axis else str(axis), scale) for axis, scale in index.terms]
                place = affine(terms, index.offset + (0 if writing else index.stride(rows[0])))
                self.line(f"FZ_PREFETCH({self.printer.pointers[pointer]}, {place}, {lanes.most}, {writing});")

    def _blocks(self, axis: Axis, width: int) -> Iterator[Lanes]:
        """Opens a loop over whole blocks of lanes, and then the block that is left over."""
        length = self._length(axis)
        is_fixed = length.isdigit()
        if width >= axis.extent:
            with self.printer.block(""):
                yield Lanes(axis, "0", length, width)
            return
        whole = str(axis.extent // width * width) if is_fixed else f"{length} / {width} * {width}"
        with self.printer.block(f"for (int64_t start = 0; start < {whole}; start += {width})"):
            yield Lanes(axis, "start", str(width), width)
        if not is_fixed or axis.extent % width:
            with self.printer.block(""):
                yield Lanes(axis, whole, str(axis.extent % width) if is_fixed else f"{length} % {width}", width)


class _Accumulator:
    """One running total in each of `width` lanes, of which `count` are in use."""

    def __init__(self, vectors: VectorPrinter, expr: Expr, width: int, count: str, steps: int) -> None:
        self.vectors, self.dtype, self.width, self.count = vectors, expr.dtype, width, count
        self.template = combiner(expr.attr, expr.dtype)
        self.name = vectors.array("total", expr.dtype, width)
        self.compensated = expr.op == "reduce" and expr.attr == "add" and expr.dtype.kind == "f" and steps > PLAIN_SUM
        extras = [vectors.array(stem, expr.dtype, width) for stem in ("carried", "lost") if self.compensated]
        self.parts = [f"{name}[lane]" for name in (*extras, self.name)]
        start = (dtypes.identity if expr.op == "reduce" else dtypes.scan_identity)(expr.attr, expr.dtype)
        vectors.each_lane(count, *(f"{part} = {literal(start)};" for part in self.parts))

    def update(self, lane: str) -> str:
        total = f"{self.name}[{lane}]"
        return f"{total} = {self.template.format(total, '{}')};"

    @property
    def carry(self) -> str:
        return f"fz_carry_{suffix(self.dtype)}({', '.join('&' + part for part in self.parts)});"

    def result(self, fold: bool) -> str:
        total = f"{self.name}[lane]"
        if self.compensated:
            self.vectors.each_lane(self.count, f"{total} = fz_settle_{suffix(self.dtype)}({', '.join(self.parts)});")
        if not fold:
            return total
        half = self.width
        while half := half // 2:
            self.vectors.each_lane(half, f"{total} = {self.template.format(total, f'{self.name}[lane + {half}]')};")
        name = self.vectors.printer.fresh("v")
        self.vectors.printer.writer.line(f"const {c_type(self.dtype)} {name} = {self.name}[0];")
        return name
