"""How a call's arrays become the graph's inputs: those that may share memory are views of one input."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import DeviceError, UnsupportedError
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


def call_device(leaves: Sequence[Any], requested: str | None) -> str:
    gpus = sorted({device_of(leaf) for leaf in leaves} - {"cpu"})
    device = requested or (gpus[0] if gpus else "cpu")
    if strays := [gpu for gpu in gpus if gpu != device]:
        raise DeviceError(
            f"mixed devices: the call runs on {device}, but an argument is on {strays[0]}. "
            f"Move it with fusee.device_put(x, {device!r})."
        )
    return device


def _byte_bounds(x: Any) -> tuple[int, int]:
    """The addresses of its first byte and past its last."""
    if isinstance(x, ArrayBase):
        (lowest, highest), size = x._layout.bounds, x.dtype.itemsize
        return x._memory.address + lowest * size, x._memory.address + (highest + 1) * size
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
    is_packed: bool  # the program sees a plain copy
    is_written: bool = False

    @property
    def first(self) -> Member:
        return self.members[0]

    @property
    def positions(self) -> list[int]:
        return [member.position for member in self.members]

    def memory(self, first: NDArray) -> NDArray:
        """All of it, given the first member."""
        lowest = first[(*(slice(-1, None) if stride < 0 else slice(1) for stride in first.strides), ...)]
        strides = [stride * first.itemsize for stride in contiguous(self.shape).strides]
        return np.lib.stride_tricks.as_strided(lowest, self.shape, strides)


def packed(x: Any) -> Any:
    return np.copy(x) if isinstance(x, ArrayBase) else np.array(x, dtypes.supported(x.dtype))


def groups_of(leaves: Sequence[Any], shared: Overlaps, uploads: bool) -> list[Group]:
    sets = [found for found in shared if _really_share([leaves[position] for position, _ in found])]
    together = {position for found in sets for position, _ in found}
    interleaved = {position for found in shared for position, _ in found} - together
    groups = [_shared_group(leaves, found) for found in sets]
    for position, leaf in enumerate(leaves):
        if is_array(leaf) and position not in together:
            groups.append(_lone_group(leaf, position, uploads, position in interleaved))
    return sorted(groups, key=lambda group: group.first.position)


def _is_addressable(x: Any) -> bool:
    return isinstance(x, ArrayBase) or is_regular(x)


def _lone_group(x: Any, position: int, uploads: bool, is_interleaved: bool) -> Group:
    dtype = dtypes.supported(x.dtype)
    layout, span = storage.layout_of(x.shape, x.strides, dtype.itemsize)
    has_gaps_to_upload = uploads and device_of(x) == "cpu" and (is_sparse(layout) or is_interleaved)
    if is_packed := has_gaps_to_upload or not _is_addressable(x):
        layout, span = storage.layout_of(x.shape, packed(x).strides, dtype.itemsize)
    return Group([Member(position, layout)], _natural_shape(layout, span), dtype, is_packed)


def _shared_group(leaves: Sequence[Any], found: Overlap) -> Group:
    dtype = dtypes.supported(leaves[found[0][0]].dtype)
    members, length = [], 0
    for position, distance in found:
        x, (start, misalignment) = leaves[position], divmod(distance, dtype.itemsize)
        if misalignment or x.dtype != dtype or not _is_addressable(x):
            raise UnsupportedError(
                "a written argument shares memory with one of another dtype, alignment or byte order. Pass a copy."
            )
        layout, span = storage.layout_of(x.shape, x.strides, dtype.itemsize)
        members.append(Member(position, layout._replace(offset=layout.offset + start)))
        length = max(length, start + span)
    return Group(members, _natural_shape(members[0].layout, length), dtype, is_packed=False)


def _really_share(found: Sequence[Any]) -> bool:
    """The fields of a structured array interleave without sharing, and may differ in dtype."""
    if len({x.dtype for x in found}) == 1 and all(map(_is_addressable, found)):
        return True
    return any(isinstance(a, ArrayBase) or np.shares_memory(a, b) for n, a in enumerate(found) for b in found[:n])


def _natural_shape(layout: Layout, length: int) -> Shape:
    """The array's own shape in memory order if it fills the input, and otherwise a flat one."""
    ordered = layout.transpose(layout.memory_order())
    return ordered.shape if ordered.is_whole((length,)) else (length,)
