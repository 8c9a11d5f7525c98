"""Gives the lanes a contiguous copy of what lies strided along them.

Before a task's loops run, its part of such an operand is transposed into a local tile, and a result's tile is
transposed back afterwards. That serves transposes, and rows too short to fill a vector.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusee.backends.c.spelling import c_type
from fusee.backends.text import Writer, affine
from fusee.ir.dtypes import I64, DType
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr
from fusee.ir.kernel.kernel import Kernel, Store
from fusee.ir.kernel.legalise import storage_type

LONGEST_ROW = 64  # elements
MOST_TILES = 6
SHUFFLED = 4  # the compiler's own shuffles serve strides up to this


class Tile(NamedTuple):
    """A local array, which stands where a pointer does. Each lane has a row of the buffer, from `start` on."""

    buffer: Any
    dtype: DType
    is_written: bool
    start: Index
    length: int | Axis  # of a row, or the parallel axis that it runs along
    indices: frozenset[Index]  # the accesses that it serves

    @property
    def spanned(self) -> set[Atom]:
        """The axes within a row. A task must have all of each, and one point of any other that moves the tile."""
        return {axis for index in self.indices for axis, _ in (index - self.start).terms}


def tiles_for(kernel: Kernel, vector: Axis) -> list[Tile]:
    is_plain = not (kernel.limits or kernel.split or any(e.op in ("guard", "branch") for e in kernel.exprs))
    if not is_plain or vector.reduced or vector.extent < 16 or kernel.size < 1024:
        return []
    barred = {store.buffer for store in kernel.stores if store.mask or store.combine or store.address.args}
    accesses = [(load.attr, False, load.args[0]) for load in kernel.loads]
    accesses += [(store.buffer, True, store.address) for store in kernel.stores if store.buffer not in barred]
    groups: dict[tuple[Any, bool, Index], list[Index]] = {}
    for buffer, is_written, address in accesses:
        index: Index = address.attr
        if index.is_affine and not address.args and abs(index.stride(vector)) > SHUFFLED:
            step = abs(index.stride(vector))
            outer = [(a, s) for a, s in index.terms if a in kernel.parallel and not abs(s) * a.hi < step <= LONGEST_ROW]
            row = Index(tuple(term for term in index.terms if term in outer or term[0] == vector), 0)
            groups.setdefault((buffer, is_written, row), []).append(index)
    tiles, across = [], None
    for (buffer, is_written, row), indices in groups.items():
        dtype, along = storage_type(buffer.dtype), next((a for a in kernel.parallel if row.stride(a) == 1), None)
        if along and along.extent >= 8 and not kernel.reduced and across in (None, along):
            tiles += [Tile(buffer, dtype, is_written, index, along, frozenset([index])) for index in indices]
            across = along
        elif span := _span([index - row for index in indices], is_written):
            tiles.append(Tile(buffer, dtype, is_written, row + span.start, len(span), frozenset(indices)))
    tiles = [tile for tile in tiles if across in (None, tile.length)][:MOST_TILES]
    moving = {axis for tile in tiles for axis, _ in tile.start.terms}
    return [tile for tile in tiles if moving.isdisjoint(tile.spanned)]


def _span(places: Sequence[Index], is_written: bool) -> range | None:
    """The part of a row that `places` reach, if it is short and they use enough of it. A store must fill it."""
    span = range(min(place.lo for place in places), max(place.hi for place in places) + 1)
    if not SHUFFLED < len(span) <= LONGEST_ROW:
        return None
    reached = set()
    for place in places:
        steps = [[scale * n for n in range(atom.lo, atom.hi + 1)] for atom, scale in place.terms]
        reached |= {place.offset + sum(parts) for parts in itertools.product(*steps)}
    return span if len(reached) * (1 if is_written else 2) >= len(span) else None


@contextlib.contextmanager
def staged(
    kernel: Kernel, vector: Axis, sizes: Mapping[Axis, int], writer: Writer, pointers: dict[Any, str]
) -> Iterator[Kernel]:
    """Prints the copies around its body, and gives the kernel that uses the tiles. `sizes` are the task's."""
    builder, tiles = Builder(), tiles_for(kernel, vector)
    places: dict[tuple[Any, bool, Index], tuple[Tile, Index]] = {}
    afterwards = []

    def within(axis: Axis) -> Index:
        return axis.index - Dynamic(builder.make("param", I64, (), f"{axis}_begin"), 0, axis.hi).index

    for number, tile in enumerate(tiles):
        size, length = tile.dtype.itemsize, tile.length
        pitch = (-(-sizes[vector] * size // 64) | 1) * 64 // size  # an odd number of lines spreads over the cache
        most, columns = (
            (length, length) if isinstance(length, int) else (sizes[length], f"{length}_end - {length}_begin")
        )
        name = pointers[tile] = f"tile{number}"
        writer.line(f"{c_type(tile.dtype)} {name}[{most * pitch}] FZ_ALIGNED;")
        start = affine([(f"{axis}_begin", scale) for axis, scale in tile.start.terms], tile.start.offset)
        array = f"{pointers[tile.buffer]} + ({start}), {tile.start.stride(vector)}, {vector}_end - {vector}_begin"
        copy = f"fz_turn_{8 * size}({int(tile.is_written)}, {name}, {pitch}, {array}, {columns});"
        afterwards.append(copy) if tile.is_written else writer.line(copy)
        for index in tile.indices:
            column = index - tile.start if isinstance(length, int) else within(length)
            places[tile.buffer, tile.is_written, index] = tile, column * pitch + within(vector)

    def redirect(expr: Expr) -> Expr:
        place = places.get((expr.attr, False, expr.args[0].attr)) if expr.op == "load" else None
        return builder.load(*place) if place else expr

    def redirected(store: Store) -> Store:
        place = places.get((store.buffer, True, store.address.attr))
        return store._replace(buffer=place[0], address=builder.index(place[1])) if place else store

    kernel = kernel.rewritten(builder, kernel.axes, {}, redirect) if tiles else kernel
    yield replace(kernel, effects=tuple(redirected(e) if isinstance(e, Store) else e for e in kernel.effects))
    for copy in afterwards:
        writer.line(copy)
