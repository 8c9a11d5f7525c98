"""How a call's arrays become the graph's inputs: those that may share memory are views of one input."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.layout import Layout, NDArray, Shape, contiguous
from fusee.runtime import pools, storage
from fusee.values.array_base import ArrayBase, is_regular, is_sparse

# Arrays that share memory, as each one's position among the leaves and its distance in bytes from the first.
Overlap: TypeAlias = tuple[tuple[int, int], ...]
Overlaps: TypeAlias = tuple[Overlap, ...]


def is_array(leaf: Any) -> bool:
    return type(leaf) is np.ndarray or isinstance(leaf, ArrayBase)


def is_read_only(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return not leaf.flags.writeable
    return isinstance(leaf, ArrayBase) and not leaf._writeable


def device_of(leaf: Any) -> str:
    return leaf.device if isinstance(leaf, ArrayBase) else "cpu"


def _byte_bounds(x: Any) -> tuple[int, int]:
    """The addresses of its first byte and past its last."""
    if isinstance(x, ArrayBase):
        (lowest, highest), size = x._layout.bounds, x.dtype.itemsize
        return x._memory.address + lowest * size, x._memory.address + (highest + 1) * size
    if x.flags.forc:
        return (start := pools.address_of(x)), start + x.nbytes
    return np.lib.array_utils.byte_bounds(x)


def _have_distinct_owners(leaves: Sequence[Any], positions: Sequence[int]) -> bool:
    """That rules out overlaps without reading any address."""
    owners = set()
    for position in positions:
        x = leaves[position]
        if type(x) is np.ndarray:
            owner = x if x.base is None else x.base
            is_sole = type(owner) is np.ndarray and (owner.base is None or pools.is_pooled(owner))
        else:
            owner = x._memory
            is_sole = owner.home and not owner.is_foreign
        if not is_sole:
            return False
        owners.add(id(owner))
    return len(owners) == len(positions)


def overlaps(leaves: Sequence[Any], positions: Sequence[int], written: Collection[int]) -> Overlaps:
    """The sets of arrays at `positions` whose memory may overlap, of which at least one is `written`."""
    if _have_distinct_owners(leaves, positions):
        return ()
    sets: list[list[tuple[int, int]]] = []
    reach = -1
    for (start, end), position in sorted((_byte_bounds(leaves[p]), p) for p in positions if leaves[p].size):
        if start >= reach:
            sets.append([])
        sets[-1].append((position, start))
        reach = max(reach, end)
    shared = [found for found in sets if len(found) > 1 and any(position in written for position, _ in found)]
    return tuple(sorted(tuple((position, start - found[0][1]) for position, start in found) for found in shared))


class Member(NamedTuple):
    position: int
    layout: Layout  # in its group's memory


@dataclass
class Group:
    """The arrays that are views of one input of the graph. The first member starts at the lowest address."""

    members: list[Member]
    shape: Shape
    dtype: DType
    copy: Callable[[Any], Any] | None = None  # makes what the program sees in the array's place
    is_resident: bool = False  # that copy is on the GPU
    is_written: bool = False

    @property
    def first(self) -> Member:
        return self.members[0]

    @property
    def positions(self) -> list[int]:
        return [member.position for member in self.members]

    def memory(self, first: NDArray) -> NDArray:
        """All of it, given the first member."""
        if first.flags.c_contiguous and first.shape == self.shape:
            return first
        lowest = first[(*(slice(-1, None) if stride < 0 else slice(1) for stride in first.strides), ...)]
        strides = [stride * first.itemsize for stride in contiguous(self.shape).strides]
        return np.lib.stride_tricks.as_strided(lowest, self.shape, strides)


def packed(x: Any) -> NDArray:
    return np.array(x, dtypes.supported(x.dtype))


def _spaced(x: Any) -> NDArray:
    """A copy with a gap wherever the array has one, so that `reshape` makes a view of it only if NumPy's would."""
    dtype, strides, own_span, span = dtypes.supported(x.dtype), [0] * x.ndim, x.itemsize, 1
    for axis in sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=lambda axis: abs(x.strides[axis])):
        step = span + (x.strides[axis] != own_span)
        strides[axis], own_span, span = step * dtype.itemsize, x.strides[axis] * x.shape[axis], step * x.shape[axis]
    copy = np.lib.stride_tricks.as_strided(np.zeros(span, dtype), x.shape, strides)
    copy[...] = x
    return copy


def _is_addressable(x: Any) -> bool:
    return isinstance(x, ArrayBase) or is_regular(x)


def general_group(x: Any, position: int, shape: Shape, strides: Shape) -> Group:
    layout, span = storage.layout_of(shape, strides, x.itemsize)
    return Group([Member(position, layout)], _natural_shape(layout, span), dtypes.supported(x.dtype))


def lone_group(x: Any, position: int, uploads: bool, is_written_copy: bool) -> Group:
    dtype = dtypes.supported(x.dtype)
    layout, span = storage.layout_of(x.shape, x.strides, dtype.itemsize)
    if is_written_copy:
        return copied_group(x, position, _spaced)
    if not _is_addressable(x) or (uploads and is_sparse(layout)):
        return copied_group(x, position, packed)
    return Group([Member(position, layout)], _natural_shape(layout, span), dtype)


def copied_group(x: Any, position: int, copy: Callable[[Any], NDArray]) -> Group:
    like = copy(x)
    layout, span = storage.layout_of(x.shape, like.strides, like.itemsize)
    return Group([Member(position, layout)], _natural_shape(layout, span), like.dtype, copy)


def shared_groups(leaves: Sequence[Any], found: Overlaps, uploads: bool) -> list[Group]:
    """Arrays that only interleave stay apart. Writing one back from a GPU must not touch its gaps."""
    groups = []
    for overlap in found:
        if _really_share([leaves[position] for position, _ in overlap]):
            groups.append(_shared_group(leaves, overlap))
        elif uploads:
            groups += [copied_group(leaves[p], p, _spaced) for p, _ in overlap if device_of(leaves[p]) == "cpu"]
    return groups


def _shared_group(leaves: Sequence[Any], found: Overlap) -> Group:
    dtype = dtypes.supported(leaves[found[0][0]].dtype)
    members, length = [], 0
    for position, distance in found:
        x, (start, misalignment) = leaves[position], divmod(distance, dtype.itemsize)
        if misalignment or x.dtype != dtype or not _is_addressable(x):
            raise UnsupportedError(
                "a written array shares memory with one of another dtype, alignment or byte order. Use a copy."
            )
        layout, span = storage.layout_of(x.shape, x.strides, dtype.itemsize)
        members.append(Member(position, layout._replace(offset=layout.offset + start)))
        length = max(length, start + span)
    return Group(members, _natural_shape(members[0].layout, length), dtype)


def _really_share(found: Sequence[Any]) -> bool:
    """The fields of a structured array interleave without sharing, and may differ in dtype."""
    if len({x.dtype for x in found}) == 1 and all(map(_is_addressable, found)):
        return True
    return any(isinstance(a, ArrayBase) or np.shares_memory(a, b) for n, a in enumerate(found) for b in found[:n])


def _natural_shape(layout: Layout, length: int) -> Shape:
    """The array's own shape in memory order if it fills the input, and otherwise a flat one."""
    ordered = layout.transpose(layout.memory_order())
    return ordered.shape if ordered.is_whole((length,)) else (length,)
