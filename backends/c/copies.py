"""Gives the lanes a contiguous copy of what lies strided along them.

Before a task's loops run, its part of such an operand is transposed into a local array, and a result's array is
transposed back afterwards. That serves transposes, and rows too short to fill a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.dtypes import I64, DType
from fusee.ir.index import Atom, Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import INNER, Branch, Dynamic, Expr, Guard, Load, Variable, index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store
from fusee.ir.kernel.legalise import storage_type
from fusee.ir.targets.cpu import Cpu


class Rows(NamedTuple):
    """The part of a buffer that one copy holds. Each lane has a row, from `start` on."""

    buffer: Buffer
    is_written: bool
    start: Index
    length: int | Axis  # of a row, or the parallel axis that it runs along
    indices: frozenset[Index]  # the accesses that it serves

    @property
    def dtype(self) -> DType:
        return storage_type(self.buffer.dtype)

    @property
    def spanned(self) -> set[Atom]:
        """The axes within a row. A task must have all of each, and one point of any other that moves the rows."""
        return {axis for index in self.indices for axis, _ in (index - self.start).terms}


class LocalCopy(NamedTuple):
    source: Rows
    local: Buffer
    pitch: int  # elements between a row's neighbours in the local array
    vector: Axis


def rows_to_copy(kernel: Kernel, vector: Axis, cpu: Cpu) -> list[Rows]:
    if not _suits_copies(kernel, vector):
        return []
    found: list[Rows] = []
    across = None  # the one axis that a kernel's transposes run along
    for (buffer, is_written, row), indices in _strided_by_row(kernel, vector, cpu).items():
        along = _transposable_axis(kernel, row, cpu)
        if along and across in (None, along):
            found += [Rows(buffer, is_written, index, along, frozenset([index])) for index in indices]
            across = along
        elif span := _short_span([index - row for index in indices], is_written, cpu):
            found.append(Rows(buffer, is_written, row + span[0], span[1], frozenset(indices)))
    if found and (vector.extent < cpu.lanes or kernel.size < cpu.smallest_copied_kernel):
        return []
    found = [rows for rows in found if across in (None, rows.length)][: cpu.most_copies]
    moving = {axis for rows in found for axis, _ in rows.start.terms}
    return [rows for rows in found if moving.isdisjoint(rows.spanned) and not _is_cut(rows, kernel)]


def _suits_copies(kernel: Kernel, vector: Axis) -> bool:
    if kernel.limits or vector.reduced:
        return False
    return not any(isinstance(expr, (Guard, Branch)) for expr in kernel.exprs)


def _is_cut(rows: Rows, kernel: Kernel) -> bool:
    """The last part of a split axis is ragged, so a copy along it would pass the end."""
    cut = (kernel.split.part, kernel.split.axis) if kernel.split else ()
    return any(index.stride(axis) for index in rows.indices for axis in cut)


def _strided_by_row(kernel: Kernel, vector: Axis, cpu: Cpu) -> dict[tuple[Buffer, bool, Index], list[Index]]:
    """The accesses that stride along `vector`, by their buffer, whether they write, and where their row starts."""
    partly_written = {store.buffer for store in kernel.stores if store.mask or store.combine or store.address.args}
    accesses: list[Access] = [*kernel.loads, *(store for store in kernel.stores if store.buffer not in partly_written)]
    groups: dict[tuple[Buffer, bool, Index], list[Index]] = {}
    for access in accesses:
        index = index_of(access.address)
        if index.is_affine and not access.address.args and abs(index.stride(vector)) > cpu.shuffled_stride:
            row = _row_start(index, vector, cpu)
            groups.setdefault((access.buffer, isinstance(access, Store), row), []).append(index)
    return groups


def _row_start(index: Index, vector: Axis, cpu: Cpu) -> Index:
    """The terms of `index` that move from one row to another."""
    step = abs(index.stride(vector))

    def moves_rows(axis: Atom, scale: int) -> bool:
        is_within_short_row = step <= _longest_row(index, cpu) and abs(scale) * axis.hi < step
        return isinstance(axis, Axis) and not axis.reduced and not is_within_short_row

    return Index(tuple((axis, scale) for axis, scale in index.terms if axis == vector or moves_rows(axis, scale)), 0)


def _longest_row(index: Index, cpu: Cpu) -> int:
    """An inner loop walks its row again for every step of a sweep, which repays copying a long one."""
    is_walked = any(isinstance(axis, Axis) and axis.bit & INNER for axis, _ in index.terms)
    return cpu.longest_walked_row if is_walked else cpu.longest_copied_row


def _transposable_axis(kernel: Kernel, row: Index, cpu: Cpu) -> Axis | None:
    along = next((axis for axis in kernel.parallel if row.stride(axis) == 1), None)
    return along if along and along.extent >= cpu.shortest_transposed_axis and not kernel.reduced else None


def _short_span(places: Sequence[Index], is_written: bool, cpu: Cpu) -> tuple[int, int] | None:
    """The start and the length of the part of a row that `places` reach, if it is short and they use half of it.

    A store must fill it.
    """
    start = min(place.lo for place in places)
    length = max(place.hi for place in places) + 1 - start
    if length > _longest_row(places[0], cpu) or length <= cpu.shuffled_stride:
        return None
    if any([scale for _, scale in place.terms] == [1] and place.hi + 1 - place.lo == length for place in places):
        return start, length
    reached = set()
    for place in places:
        steps = [[int(scale) * n for n in range(atom.lo, atom.hi + 1)] for atom, scale in place.terms]
        reached |= {int(place.offset) + sum(parts) for parts in itertools.product(*steps)}
    return (start, length) if len(reached) * (1 if is_written else 2) >= length else None


def using_copies(
    kernel: Kernel, vector: Axis | None, tiles: Mapping[Axis, int], cpu: Cpu
) -> tuple[Kernel, list[LocalCopy]]:
    """The kernel that accesses local arrays instead, and the copies that a task must make around it."""
    copied = [rows for rows in rows_to_copy(kernel, vector, cpu) if _fits(rows, vector, tiles)] if vector else []
    if not (vector and copied):
        return kernel, []
    builder = Builder()
    copies = [_local_copy(f"tile{number}", rows, vector, tiles, cpu) for number, rows in enumerate(copied)]
    places: dict[tuple[Buffer, bool, Index], tuple[Buffer, Index]] = {}

    def within_tile(axis: Axis) -> Index:
        return axis.index - Dynamic(builder.add(Variable(I64, (), f"{axis}_begin")), 0, axis.hi).index

    for rows, local, pitch, _ in copies:
        for index in rows.indices:
            column = within_tile(rows.length) if isinstance(rows.length, Axis) else index - rows.start
            places[rows.buffer, rows.is_written, index] = local, column * pitch + within_tile(vector)

    def redirect_load(expr: Expr) -> Expr:
        place = places.get((expr.buffer, False, index_of(expr.address))) if isinstance(expr, Load) else None
        return builder.load(*place) if place else expr

    def redirect_store(store: Store) -> Store:
        place = places.get((store.buffer, True, index_of(store.address)))
        return store._replace(buffer=place[0], address=builder.index(place[1])) if place else store

    return kernel.rewritten(builder, kernel.axes, {}, redirect_load).with_stores(redirect_store), copies


def _fits(rows: Rows, vector: Axis, tiles: Mapping[Axis, int]) -> bool:
    """A product's stages have tiles that weren't chosen for their copies."""
    others = [axis for axis in tiles if axis != vector and axis is not rows.length]
    is_one_matrix = all(sizes.always_equal(tiles[axis], 1) for axis in others if rows.start.stride(axis))
    return is_one_matrix and all(
        sizes.always_equal(tiles[axis], axis.extent) for axis in others if axis in rows.spanned
    )


def _local_copy(name: str, rows: Rows, vector: Axis, tiles: Mapping[Axis, int], cpu: Cpu) -> LocalCopy:
    lines = (
        -(-sizes.most(tiles[vector]) * rows.dtype.itemsize // cpu.line_bytes) | 1
    )  # an odd number spreads over the cache
    pitch = lines * cpu.line_bytes // rows.dtype.itemsize
    length = tiles[rows.length] if isinstance(rows.length, Axis) else rows.length
    return LocalCopy(rows, Buffer(rows.dtype, sizes.most(length) * pitch, "cpu", "local", name), pitch, vector)
