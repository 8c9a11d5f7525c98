"""The parts of a product's task that are ordinary kernels, and the local arrays that they pass values through.

A stage runs over some boxes of axes, whose `_begin` and `_end` the code around it has defined.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusee.backends.c.product_tiles import Box, ProductTile, box_of
from fusee.backends.c.spelling import c_type
from fusee.backends.c.tasks import PlainTask
from fusee.backends.c.tiling import Tiling
from fusee.backends.text import Writer, buffer_names
from fusee.ir import sizes
from fusee.ir.dtypes import I64, DType
from fusee.ir.index import Axis, Index, flatten
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import Dynamic, Expr, IndexValue, Inner, Variable, in_order, varying_parts
from fusee.ir.kernel.kernel import Effect, Kernel, Store, operands
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.kernel.loops import cuts
from fusee.ir.kernel.tiles import sides_of
from fusee.ir.targets import Tuning

NOWHERE = Box({})


class Local(NamedTuple):
    """An array with a row for each point of one box. Its rows run along another."""

    buffer: Buffer
    down: Box
    along: Box
    pitch: int

    def __str__(self) -> str:
        return self.buffer.label


class Walk(NamedTuple):
    """A loop over blocks of an inner axis."""

    box: Box
    mapping: dict[Axis, Index]  # the axis, in terms of the box's

    @property
    def has_begun(self) -> str:
        return " || ".join(f"{axis}_begin" for axis in self.box.tiles)


class Stages:
    def __init__(self, kernel: Kernel, tile: ProductTile, tuning: Tuning) -> None:
        self.kernel, self.tile, self.tuning, self.cpu = kernel, tile, tuning, tuning.cpu
        self.outer = dict.fromkeys(sides_of(kernel).outer, 1)
        self.builder, self.writer, self.pointers = Builder(), Writer(braces=True), buffer_names(kernel.pointers)
        self.declarations: list[str] = []
        self.uses_hidden_zero = False
        self.held: dict[Expr, Local] = {}  # the values that stages load, rather than compute
        self.walks: list[Walk] = []  # that are open
        self._numbers = itertools.count()

    def local(
        self, stem: str, dtype: DType, down: Box = NOWHERE, along: Box = NOWHERE, is_factor: bool = False
    ) -> Local:
        """A factor's idle lanes are multiplied too, and would be slow if they held subnormals. So they are zeros."""
        size = storage_type(dtype).itemsize
        panel = self.tile.panel_bytes // size
        pitch = -(-along.size // panel) * panel if along.tiles else 1
        if pitch * size > self.cpu.panel_bytes:  # so that the rows spread over the cache
            pitch += self.cpu.line_bytes // size
        buffer = Buffer(dtype, down.size * pitch, "cpu", "local", f"{stem}{next(self._numbers)}")
        zeros = " = {0}" if is_factor and not along.comes_in(panel) else ""
        self.declarations.append(f"{c_type(storage_type(dtype))} {buffer.label}[{buffer.size}] FZ_ALIGNED{zeros};")
        self.pointers[buffer] = buffer.label
        return Local(buffer, down, along, pitch)

    def _start_of(self, axis: Axis) -> Index:
        return Dynamic(self.builder.add(Variable(I64, (), f"{axis}_begin")), 0, axis.hi).index

    def _place(self, local: Local) -> Index:
        def within(box: Box) -> Index:
            steps = [axis.index - self._start_of(axis) for axis in box.spanned]
            return flatten(steps, [box.tiles[axis] for axis in box.spanned])

        return within(local.down) * local.pitch + within(local.along)

    def load(self, local: Local) -> Expr:
        return self.builder.load(local.buffer, self._place(local))

    def store(self, local: Local, value: Expr) -> Store:
        return Store(local.buffer, self.builder.index(self._place(local)), self.builder.cast(value, local.buffer.dtype))

    def rewritten(self, roots: Sequence[Expr]) -> dict[Expr, Expr]:
        """With held values loaded, and in terms of the boxes' axes."""
        rewriter = Rewriter(self.builder, {axis: new for walk in self.walks for axis, new in walk.mapping.items()})
        for expr in in_order(roots, lambda expr: () if expr in self.held else expr.args):
            if expr in self.held:
                rewriter.new[expr] = self.load(self.held[expr])
            else:
                rewriter.visit(expr)
        return rewriter.new

    def run(self, effects: Sequence[Effect], down: Box, along: Box) -> None:
        """Vectors lie `along`."""
        new, tiles = self.rewritten(operands(effects)), self.outer | down.tiles | along.tiles
        self._print(Kernel(tuple(tiles), tuple(effect.rebuilt(new) for effect in effects)), tiles, along)

    def fill(self, local: Local, value: Expr) -> Local:
        self.run([self.store(local, value)], local.down, local.along)
        return local

    def reduce(self, effects: Sequence[Effect], along: Box, hook: Callable[[Expr], Expr] | None = None) -> None:
        """Over the present block of terms. The effects have been `rewritten`, and `hook` may change them further."""
        box, tiles = self.walks[-1].box, self.outer | along.tiles
        ((axis, length),) = box.tiles.items()
        step, limits = Axis(axis.number, length, reduced=True), dict[Axis, int | Buffer]()
        if not sizes.always_divides(length, axis.extent):
            limits[step] = (count := self.local("count", I64)).buffer
            self.writer.line(f"{count}[0] = {box.present};")
        kernel, position = Kernel((*tiles, step), tuple(effects), limits=limits), self._start_of(axis) + step.index
        self._print(kernel.rewritten(self.builder, kernel.axes, {axis: position}, hook), tiles, along)

    def at_corner(self, address: Expr, *boxes: Box) -> str:
        """A `rewritten` address, where the boxes begin."""
        axes = [*self.outer, *(axis for box in boxes for axis in box.tiles)]
        first = Rewriter(self.builder, {axis: self._start_of(axis) for axis in axes}).run(in_order([address]))[address]
        corner = self.local("corner", I64)
        self._print(Kernel((), (self.store(corner, first),)), {}, NOWHERE)
        return f"{corner}[0]"

    def _print(self, kernel: Kernel, tiles: dict[Axis, int], along: Box) -> None:
        task = PlainTask(kernel, self.tuning, Tiling(next(reversed(along.spanned), None), tiles, 1, 1))
        self.uses_hidden_zero |= task.uses_hidden_zero
        with self.writer.block(""):
            task.print(self.writer, self.pointers)

    @contextlib.contextmanager
    def walking(self, inner: Inner, may_cut: bool = False) -> Iterator[None]:
        self.walks.append(walk := self._walk_of(inner, may_cut))
        with contextlib.ExitStack() as loops:
            for axis, tile in walk.box.tiles.items():
                header = f"for (int64_t {axis}_begin = 0; {axis}_begin < {axis.extent}; {axis}_begin += {tile})"
                loops.enter_context(self.writer.block(header))
                end = f"{axis}_begin + {tile}"
                end = end if sizes.always_divides(tile, axis.extent) else f"fz_min({end}, {axis.extent})"
                self.writer.line(f"const int64_t {axis}_end = {end};")
            yield
        self.walks.pop()

    @contextlib.contextmanager
    def in_only_block(self, nested: Inner) -> Iterator[None]:
        """Like `walking`, but with no loop for a `continue` to end at."""
        self.walks.append(walk := self._walk_of(nested, may_cut=False))
        (axis,) = walk.box.tiles
        self.writer.line(f"const int64_t {axis}_begin = 0, {axis}_end = {axis.extent};")
        yield
        self.walks.pop()

    def _walk_of(self, inner: Inner, may_cut: bool) -> Walk:
        """An axis that its indices divide evenly may be cut into several, as the windows of a convolution do."""
        in_use = [*self.kernel.axes, *(axis for walk in self.walks for axis in walk.box.tiles)]
        numbers = itertools.count(max(axis.number for axis in in_use) + 1)
        axes, indices = [Axis(next(numbers), inner.axis.extent)], _indices_of(inner)
        index = axes[0].index
        while may_cut and len(axes) < self.cpu.most_cuts:
            moved = [each.substitute({inner.axis: index}.get) for each in indices]  # type: ignore[arg-type]
            if not (cut := next((cut for cut in cuts(moved) if cut[0] in axes), None)):
                break
            (axis, inside), position = cut, axes.index(cut[0])
            pieces = [Axis(next(numbers), int(extent)) for extent in (axis.extent // inside, inside)]
            axes[position : position + 1] = pieces
            index = flatten([each.index for each in axes], [each.extent for each in axes])
        most = self.cpu.widest_nested_side if inner.is_nested else self.tile.terms
        if len(axes) > 1:
            return Walk(box_of(axes, most), {inner.axis: index})
        # A sum's blocks start at the same terms, whether or not its length is a symbol.
        block = most if sizes.is_open(inner.axis.extent) else min(most, inner.axis.extent)
        return Walk(Box({axes[0]: block}), {inner.axis: index})


def _indices_of(inner: Inner) -> list[Index]:
    return [expr.index for expr in varying_parts(inner.args) if isinstance(expr, IndexValue)]
