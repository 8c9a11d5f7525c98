"""The task of a kernel that has matrix products.

Each reduction has a local array for its tile. `fusee_product.h` multiplies, a block of terms at a time. All else is
done by stages: small ordinary kernels over a part of the tile, which compute an operand, a total or the effects.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusee.backends.c.product_tiles import Box, box_of, choose_tile
from fusee.backends.c.spelling import c_type, suffix
from fusee.backends.c.tasks import PlainTask, Task
from fusee.backends.c.tiling import Tiling
from fusee.backends.text import Writer, buffer_names
from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import BOOL, F32, I32, I64, DType
from fusee.ir.index import Axis, Index, flatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import (
    INNER,
    Branch,
    Dot,
    Dynamic,
    Expr,
    Inner,
    Load,
    Peak,
    Reduce,
    Variable,
    in_order,
    varying_parts,
)
from fusee.ir.kernel.kernel import Effect, Kernel, Store, bits, operands, stride
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.kernel.loops import cuts
from fusee.ir.kernel.peaks import with_peaks
from fusee.ir.kernel.schedule import ready_with
from fusee.ir.kernel.tiles import sides_of
from fusee.ir.targets import Tuning

NOWHERE = Box({})


class _Local(NamedTuple):
    """An array with a row for each point of one box. Its rows run along another."""

    buffer: Buffer
    down: Box
    along: Box
    pitch: int

    def __str__(self) -> str:
        return self.buffer.label


class _Operand(NamedTuple):
    pointer: str
    down: int
    along: int


class _Walk(NamedTuple):
    """A loop over blocks of an inner axis."""

    box: Box
    mapping: dict[Axis, Index]  # the axis, in terms of the box's

    @property
    def has_begun(self) -> str:
        return " || ".join(f"{axis}_begin" for axis in self.box.tiles)


class ProductTask(Task):
    def __init__(self, kernel: Kernel, tuning: Tuning) -> None:
        self.kernel, self.tuning, self.cpu = with_peaks(kernel), tuning, tuning.cpu
        self.tile = tile = tuning.revise(choose_tile(self.kernel, self.cpu))
        self.outer = dict.fromkeys(sides_of(self.kernel).outer, 1)
        tiles = self.outer | tile.lanes.tiles | tile.across.tiles
        terms = sum(sizes.hint(inner.axis.extent) for inner in self.kernel.inners)
        self.tiling = Tiling(None, {axis: tiles[axis] for axis in kernel.axes}, terms, self.cpu.chunk_work)
        self.builder, self.writer, self.uses_hidden_zero = Builder(), Writer(braces=True), False
        self._pointers = buffer_names(kernel.pointers)
        self._helpers: dict[str, str] = {}
        self._declarations: list[str] = []
        self._numbers = itertools.count()
        self._held: dict[Expr, _Local] = {}  # the values that stages load, rather than compute
        self._packed: dict[Expr, _Operand] = {}  # before the loop that needs them
        self._walks: list[_Walk] = []
        self._work_out(operands(self.kernel.effects))
        self._stage(self.kernel.effects, tile.across, tile.lanes)

    def print_helpers(self, writer: Writer) -> None:
        for name, definition in self._helpers.items():
            writer.lines += [f"#ifndef {name}_defined", f"#define {name}_defined", definition, "#endif"]

    def print_declarations(self, writer: Writer) -> None:
        super().print_declarations(writer)
        for line in self._declarations:
            writer.line(line)

    def print(self, writer: Writer, pointers: Mapping[Buffer, str]) -> None:
        for line in self.writer.lines:
            writer.line(line)

    # Local arrays

    def _local(self, stem: str, dtype: DType, down: Box = NOWHERE, along: Box = NOWHERE) -> _Local:
        size = storage_type(dtype).itemsize
        pitch = -(-along.size * size // self.tile.panel_bytes) * self.tile.panel_bytes // size
        if pitch * size > self.cpu.panel_bytes:  # so that the rows spread over the cache
            pitch += self.cpu.line_bytes // size
        buffer = Buffer(dtype, down.size * pitch, "cpu", "local", f"{stem}{next(self._numbers)}")
        # Idle lanes are multiplied too, and would be slow if they held subnormals.
        has_idle = along is self.tile.lanes and not along.comes_in(self.tile.panel_bytes // size)
        declaration = f"{c_type(storage_type(dtype))} {buffer.label}[{buffer.size}] FZ_ALIGNED"
        self._declarations.append(declaration + (" = {0};" if has_idle and stem != "sums" else ";"))
        self._pointers[buffer] = buffer.label
        return _Local(buffer, down, along, pitch)

    def _start_of(self, axis: Axis) -> Index:
        return Dynamic(self.builder.add(Variable(I64, (), f"{axis}_begin")), 0, axis.hi).index

    def _place(self, local: _Local) -> Index:
        def within(box: Box) -> Index:
            steps = [axis.index - self._start_of(axis) for axis in box.spanned]
            return flatten(steps, [box.tiles[axis] for axis in box.spanned])

        return within(local.down) * local.pitch + within(local.along)

    def _load(self, local: _Local) -> Expr:
        return self.builder.load(local.buffer, self._place(local))

    def _store(self, local: _Local, value: Expr) -> Store:
        return Store(local.buffer, self.builder.index(self._place(local)), self.builder.cast(value, local.buffer.dtype))

    # Stages

    def _rewritten(self, roots: Sequence[Expr]) -> dict[Expr, Expr]:
        """With held values loaded, and in terms of the boxes' axes."""
        rewriter = Rewriter(self.builder, {axis: new for walk in self._walks for axis, new in walk.mapping.items()})
        for expr in in_order(roots, lambda expr: () if expr in self._held else expr.args):
            if expr in self._held:
                rewriter.new[expr] = self._load(self._held[expr])
            else:
                rewriter.visit(expr)
        return rewriter.new

    def _stage(self, effects: Sequence[Effect], down: Box, along: Box) -> None:
        """Vectors lie `along`."""
        new = self._rewritten(operands(effects))
        tiles = self.outer | down.tiles | along.tiles
        self._print_stage(Kernel(tuple(tiles), tuple(effect.rebuilt(new) for effect in effects)), tiles, along)

    def _print_stage(self, kernel: Kernel, tiles: dict[Axis, int], along: Box) -> None:
        task = PlainTask(kernel, self.tuning, Tiling(next(reversed(along.spanned), None), tiles, 1, 1))
        self.uses_hidden_zero |= task.uses_hidden_zero
        with self.writer.block(""):
            task.print(self.writer, self._pointers)

    # Reductions

    def _work_out(self, roots: Sequence[Expr]) -> None:
        """Prints the loops that fill the arrays of the reductions that `roots` need."""
        needed = in_order(roots, lambda expr: () if expr in self._held else expr.args)
        inners = [x for x in needed if isinstance(x, Inner) and x.is_nested == bool(self._walks)]
        for inner in inners:
            if inner not in self._held:
                self._loop(ready_with(inner, inners, self._held))

    def _loop(self, inners: Sequence[Inner]) -> None:
        lanes, across = self.tile.lanes, self._walks[0].box if self._walks else self.tile.across
        terms = [arg for inner in inners for arg in inner.args]
        dots = {x: self._local("sums", x.dtype, across, lanes) for x in inners if isinstance(x, Dot)}
        totals = {x: self._total(x.dtype, dtypes.identity(x.combine, x.dtype)) for x in inners if x not in dots}
        peak = next(filter(None, (inner.peak for inner in inners)), None)
        highest = self._total(peak.dtype, np.finfo(peak.dtype).min) if peak else None
        for nested in (x for x in varying_parts(terms) if isinstance(x, Dot)):
            self._pack_early(nested)
        before = dict(self._held)
        with self._walking(inners[0], is_cut=not totals and not any(isinstance(x, Dot) for x in varying_parts(terms))):
            if not inners[0].is_nested:
                self._hold_strided_loads(inners)
                if peak and highest and peak.args[1:]:
                    self._skip_if_idle(peak, highest, list(dots))
                self._work_out(terms)
            shrink = self._add_totals(totals, list(dots), peak, highest)
            for dot, sums in dots.items():
                self._multiply(dot, sums, shrink if dot.peak else None)
        self._held = before | dots | totals

    def _total(self, dtype: DType, start: np.generic) -> _Local:
        local = self._local("running", F32 if dtypes.is_half(dtype) else dtype, along=self.tile.lanes)
        self._stage([self._store(local, self.builder.const(start, dtype))], NOWHERE, self.tile.lanes)
        return local

    def _axes_in_use(self) -> list[Axis]:
        return [*self.kernel.axes, *(axis for walk in self._walks for axis in walk.box.tiles)]

    def _walk_of(self, inner: Inner, is_cut: bool) -> _Walk:
        """With `is_cut`, an axis that its indices divide evenly becomes several, as the windows of a convolution do."""
        numbers = itertools.count(max(axis.number for axis in self._axes_in_use()) + 1)
        axes = [Axis(next(numbers), inner.axis.extent)]
        index = axes[0].index
        while is_cut and len(axes) < self.cpu.most_cuts:
            new = Rewriter(Builder(), {inner.axis: index}).run(in_order(inner.args))
            terms = Kernel((), tuple(Store(Buffer(x.dtype, 1, "cpu"), new[x], new[x]) for x in inner.args))
            if not (cut := next((cut for cut in cuts(terms) if cut[0] in axes), None)):
                break
            axis, inside = cut
            pieces = Axis(next(numbers), int(axis.extent // inside)), Axis(next(numbers), int(inside))
            axes[axes.index(axis) : axes.index(axis) + 1] = pieces
            index = flatten([each.index for each in axes], [each.extent for each in axes])
        most = self.cpu.widest_nested_side if inner.is_nested else self.tile.terms
        box = box_of(axes, most) if len(axes) > 1 else Box({axes[0]: _fixed_block(axes[0], most)})
        return _Walk(box, {inner.axis: index})

    @contextlib.contextmanager
    def _walking(self, inner: Inner, is_cut: bool) -> Iterator[None]:
        self._walks.append(walk := self._walk_of(inner, is_cut))
        with contextlib.ExitStack() as loops:
            for axis, tile in walk.box.tiles.items():
                header = f"for (int64_t {axis}_begin = 0; {axis}_begin < {axis.extent}; {axis}_begin += {tile})"
                loops.enter_context(self.writer.block(header))
                end = f"{axis}_begin + {tile}"
                end = end if sizes.always_divides(tile, axis.extent) else f"fz_min({end}, {axis.extent})"
                self.writer.line(f"const int64_t {axis}_end = {end};")
            yield
        self._walks.pop()

    def _hold_strided_loads(self, inners: Sequence[Inner]) -> None:
        """A total's stage has no local copies of its own, which a mask or a bias beside a nested product needs."""
        varying, (walk,) = varying_parts(inner.args[0] for inner in inners), self._walks
        if not any(isinstance(x, Dot) for x in varying) or any(isinstance(x, Branch) for x in varying):
            return
        lanes, others = self.tile.lanes, bits([inners[0].axis])
        loads = [x for x in varying if isinstance(x, Load) and x.axes & INNER == others]
        for load in (x for x in loads if x.axes & bits(lanes.spanned)):
            if stride(load.address, lanes.spanned[-1]) != 1:
                self._stage(
                    [self._store(local := self._local("turned", load.dtype, walk.box, lanes), load)], walk.box, lanes
                )
                self._held[load] = local

    def _skip_if_idle(self, peak: Peak, highest: _Local, dots: Sequence[Dot]) -> None:
        """The first block is never skipped, since it starts the sums."""
        builder, (_, kept, fill) = self.builder, peak.args
        weight = builder.call("exp", builder.call("subtract", fill, self._load(highest)))
        tests = [(builder.call("not_equal", weight, 0), kept, self.tile.lanes)]
        for operand in (builder.cast(dot.args[1], dot.dtype) for dot in dots):
            is_special = builder.call("not_equal", builder.call("subtract", operand, operand), 0)
            tests.append((builder.const(False, BOOL), is_special, self.tile.across))
        with contextlib.ExitStack() as conditions:
            conditions.enter_context(self.writer.block(f"if ({self._walks[0].has_begun})"))
            for of_lane, of_term, box in tests:
                new, flags = self._rewritten([of_lane, of_term]), self._local("flags", I32, along=box)
                any_term = builder.add(Reduce(I32, (builder.cast(new[of_term], I32),), "maximum"))
                flag = builder.call("bitwise_or", any_term, builder.cast(new[of_lane], I32))
                self._reducing_stage([self._store(flags, flag)], box)
                conditions.enter_context(self.writer.block(f"if (!fz_any({flags}, {box.present}))"))
            self.writer.line("continue;")

    def _add_totals(
        self, totals: Mapping[Inner, _Local], dots: Sequence[Dot], peak: Peak | None, highest: _Local | None
    ) -> _Local | None:
        """Takes in a block, and computes the first operands while it is at hand. Gives what rescales the sums."""
        if not totals:
            return None
        builder, lanes, walk = self.builder, self.tile.lanes, self._walks[-1]
        new = self._rewritten([inner.args[0] for inner in (*totals, *dots)])
        parts = {inner: self._local("part", local.buffer.dtype, along=lanes) for inner, local in totals.items()}
        firsts = {dot.args[0]: self._local("weights", dot.dtype, walk.box, lanes) for dot in dots}
        effects = [self._store(local, new[first]) for first, local in firsts.items()]
        for inner, local in parts.items():
            term = builder.cast(new[inner.args[0]], local.buffer.dtype)
            effects.append(self._store(local, builder.add(Reduce(term.dtype, (term,), inner.combine))))
        shrink, updates = None, []
        if peak and highest:
            risen, shrink = (self._local(stem, peak.dtype, along=lanes) for stem in ("risen", "shrink"))
            effects.append(self._store(risen, new[peak]))
            factor = builder.call("exp", builder.call("subtract", self._load(highest), self._load(risen)))
            updates += [self._store(shrink, factor), self._store(highest, self._load(risen))]
        for inner, local in totals.items():
            so_far = self._load(local)
            if inner.peak:
                so_far = builder.call("multiply", so_far, builder.cast(factor, so_far.dtype))
            updates.append(self._store(local, builder.call(inner.combine, so_far, self._load(parts[inner]))))
        self._reducing_stage(effects, lanes, highest)
        self._stage(updates, NOWHERE, lanes)
        self._held |= firsts
        return shrink

    def _reducing_stage(self, effects: Sequence[Effect], along: Box, highest: _Local | None = None) -> None:
        """It reduces the present block of terms."""
        walk, builder = self._walks[-1], self.builder
        ((axis, tile),) = walk.box.tiles.items()
        step, limits = Axis(axis.number, tile, reduced=True), dict[Axis, int | Buffer]()
        if not sizes.always_divides(tile, axis.extent):
            limits[step] = (count := self._local("count", I64)).buffer
            self.writer.line(f"{count}[0] = {walk.box.present};")

        def running(expr: Expr) -> Expr:
            if not isinstance(expr, Peak) or not highest:
                return expr
            return builder.call(
                "maximum", self._load(highest), builder.add(Reduce(expr.dtype, expr.args[:1], "maximum"))
            )

        tiles = self.outer | along.tiles
        kernel = Kernel((*tiles, step), tuple(effects), limits=limits)
        kernel = kernel.rewritten(builder, kernel.axes, {axis: self._start_of(axis) + step.index}, running)
        self._print_stage(kernel, tiles, along)

    # Products

    def _pack_early(self, nested: Dot) -> None:
        """Its first operand is the same for each block of the loop around it."""
        with self._walking(nested, is_cut=False):
            self._packed[nested] = self._lane_operand(nested)

    def _multiply(self, dot: Dot, sums: _Local, shrink: _Local | None) -> None:
        walk, lanes, across = self._walks[-1], sums.along, sums.down
        b, other = self._packed.get(dot) or self._lane_operand(dot), dot.args[1 - self.tile.lane_operand]
        a = self._in_place(other, dot, across, walk.box) or self._computed(other, dot, across, walk.box)
        height = min(across.size, self.cpu.panel_rows if self.tile.panel_bytes == self.cpu.panel_bytes else 8)
        name = f"fz_multiply_{suffix(dot.dtype)}_{height}_{self.tile.panel_bytes}"
        self._helpers[name] = f"FZ_MULTIPLY({name}, {c_type(dot.dtype)}, {height}, {self.tile.panel_bytes})"
        if shrink and shrink.buffer.dtype != dot.dtype:
            narrow, shrink = shrink, self._local("shrink", dot.dtype, along=lanes)
            self._stage([self._store(shrink, self._load(narrow))], NOWHERE, lanes)
        counts, places = (across.present, lanes.present, walk.box.present), (*a, b.pointer, b.down, sums, sums.pitch)
        self.writer.line(f"{name}({', '.join(map(str, (*counts, *places, walk.has_begun, shrink or 0)))});")

    def _lane_operand(self, dot: Dot) -> _Operand:
        operand, terms, lanes = dot.args[self.tile.lane_operand], self._walks[-1].box, self.tile.lanes
        held = self._held.get(operand)
        if held and (held.down, held.buffer.dtype) == (terms, dot.dtype):
            return _Operand(str(held), held.pitch, 1)
        direct = self._in_place(operand, dot, terms, lanes)
        is_in_panels = lanes.comes_in(self.tile.panel_bytes // dot.dtype.itemsize)
        if direct and self.tile.streams and is_in_panels and direct.along == 1:
            return direct
        if not direct or not sizes.always_equal(direct.down, 1):
            return self._computed(operand, dot, terms, lanes)
        packed = self._local("packed", dot.dtype, terms, lanes)
        arguments = f"{packed}, {packed.pitch}, {direct.pointer}, {direct.along}, {lanes.present}, {terms.present}"
        self.writer.line(f"fz_turn_{8 * dot.dtype.itemsize}(0, {arguments});")
        return _Operand(str(packed), packed.pitch, 1)

    def _computed(self, operand: Expr, dot: Dot, down: Box, along: Box) -> _Operand:
        local = self._local("packed", dot.dtype, down, along)
        self._stage([self._store(local, operand)], down, along)
        return _Operand(str(local), local.pitch, 1)

    def _in_place(self, operand: Expr, dot: Dot, down: Box, along: Box) -> _Operand | None:
        """If it lies in memory as a matrix."""
        if not isinstance(operand, Load) or operand.dtype != dot.dtype or operand in self._held:
            return None
        address = self._rewritten([operand.address])[operand.address]
        steps = [_step(address, box) for box in (down, along)]
        if steps[0] is None or steps[1] is None:
            return None
        corner = {axis: self._start_of(axis) for axis in self.outer | down.tiles | along.tiles}
        first = Rewriter(self.builder, corner).run(in_order([address]))[address]
        origin = self._local("origin", I64)
        self._print_stage(Kernel((), (self._store(origin, first),)), {}, NOWHERE)
        return _Operand(f"{self._pointers[operand.buffer]} + {origin}[0]", steps[0], steps[1])


def _step(address: Expr, box: Box) -> int | None:
    """How far it moves for each point of the box, if that is constant."""
    steps = [stride(address, axis) for axis in box.spanned] or [0]
    for outer, inner, axis in zip(steps, steps[1:], box.spanned[1:]):
        if outer is None or inner is None or not sizes.always_equal(outer, inner * axis.extent):
            return None
    return steps[-1]


def _fixed_block(axis: Axis, most: int) -> int:
    """A sum's blocks start at the same terms, whether or not its length is a symbol."""
    return most if sizes.is_open(axis.extent) else min(most, axis.extent)
