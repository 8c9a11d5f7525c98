"""What a compiled program assumes about a call's leaves, and how they become the graph's inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusee import arrays
from fusee.arrays import Array
from fusee.ir import dtypes
from fusee.ir.dtypes import DType
from fusee.ir.errors import DeviceError, UnsupportedError
from fusee.ir.layout import Layout, Shape
from fusee.runtime import pools, storage
from fusee.tracing import context
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import Tracer, check_plain

# Arrays that share memory, as each one's position among the leaves and its distance in bytes from the first.
Overlaps = tuple[tuple[tuple[int, int], ...], ...]


def describe(leaves: list[Any]) -> tuple[Any, ...]:
    """What the program may depend on in each leaf. Foreign arrays in `leaves` are replaced by ours or NumPy's."""
    described: list[Any] = []
    for position, leaf in enumerate(leaves):
        kind = type(leaf)
        if kind is not np.ndarray and kind is not Array:
            if kind is Tracer or kind is Scalar:
                raise context.escaped(leaf._cell.node.line if kind is Tracer else None)
            if kind is int or kind is float or isinstance(leaf, np.generic):
                described.append(kind)
                continue
            check_plain(leaf)
            leaves[position] = leaf = np.asarray(leaf) if isinstance(leaf, np.ndarray) else arrays.adopted(leaf)
        if type(leaf) is Array:
            described.append(leaf._signature or signature(leaf))
        else:
            described.append((leaf.shape, leaf.strides, leaf.dtype, leaf.flags.aligned))
    return tuple(described)


class ArraySignature(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType
    device: str
    is_pinned: bool
    is_aligned: bool


def signature(x: Array) -> ArraySignature:
    is_aligned = x.device == "cpu" or x._span.address % 16 == 0
    x._signature = found = ArraySignature(x.shape, x.strides, x.dtype, x.device, x.is_pinned, is_aligned)
    return found


def is_array(leaf: Any) -> bool:
    return type(leaf) is np.ndarray or type(leaf) is Array


def is_read_only(leaf: Any) -> bool:
    return not leaf._writeable if type(leaf) is Array else type(leaf) is np.ndarray and not leaf.flags.writeable


def device_of(leaf: Any) -> str:
    return leaf.device if type(leaf) is Array else "cpu"


def call_device(leaves: Sequence[Any], requested: str | None) -> str:
    gpus = sorted({device_of(leaf) for leaf in leaves} - {"cpu"})
    device = requested or (gpus[0] if gpus else "cpu")
    if strays := [gpu for gpu in gpus if gpu != device]:
        raise DeviceError(
            f"mixed devices: the call runs on {device}, but an argument is on {strays[0]}. "
            f"Move it with fusee.device_put(x, {device!r})."
        )
    return device


def _extent(x: Any) -> tuple[int, int]:
    """The addresses of its first byte and past its last."""
    if type(x) is Array:
        (lowest, highest), size = x._layout.bounds, x.dtype.itemsize
        return x._memory.address + lowest * size, x._memory.address + (highest + 1) * size
    return np.lib.array_utils.byte_bounds(x)


def overlaps(leaves: Sequence[Any], positions: Sequence[int], written: Collection[int]) -> Overlaps:
    """The sets of arrays at `positions` whose memory may overlap, of which at least one is `written`."""
    # Distinct owners settle it without reading any address.
    owners = set()
    for position in positions:
        x, owner = leaves[position], None
        if type(x) is Array:
            owner = x._memory if x._memory.home and not x._memory.is_foreign else None
        else:
            base = x if x.base is None else x.base
            owner = base if type(base) is np.ndarray and (base.base is None or pools.is_pooled(base)) else None
        owners.add(None if owner is None else id(owner))
    if len(owners) == len(positions) and None not in owners:
        return ()
    sets: list[list[tuple[int, int]]] = []
    reach = -1
    for (start, end), position in sorted((_extent(leaves[p]), p) for p in positions if leaves[p].size):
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


def packed(x: Any) -> Any:
    return np.copy(x) if type(x) is Array else np.array(x, dtypes.supported(x.dtype))


def groups_of(leaves: Sequence[Any], shared: Overlaps, uploads: bool) -> list[Group]:
    sets = [list(found) for found in shared if _really_share([leaves[position] for position, _ in found])]
    together = {position for found in sets for position, _ in found}
    interleaved = {position for found in shared for position, _ in found} - together
    sets += [[(position, 0)] for position, leaf in enumerate(leaves) if is_array(leaf) and position not in together]
    groups = []
    for found in sorted(sets):
        members, length, is_packed = [], 0, False
        dtype = dtypes.supported(leaves[found[0][0]].dtype)
        for position, distance in found:
            x = leaves[position]
            layout, span = storage.layout_of(x.shape, x.strides, dtype.itemsize)
            is_irregular = type(x) is np.ndarray and not arrays.is_regular(x)
            if len(found) > 1 and (is_irregular or x.dtype != dtype or distance % dtype.itemsize):
                raise UnsupportedError(
                    "a written argument shares memory with one of another dtype, alignment or byte order. Pass a copy."
                )
            is_loose = uploads and device_of(x) == "cpu" and (arrays.is_sparse(layout) or position in interleaved)
            if is_packed := is_irregular or (is_loose and len(found) == 1):
                layout, span = storage.layout_of(x.shape, packed(x).strides, dtype.itemsize)
            members.append(Member(position, layout._replace(offset=layout.offset + distance // dtype.itemsize)))
            length = max(length, span + distance // dtype.itemsize)
        groups.append(Group(members, _natural_shape(members[0].layout, length), dtype, is_packed))
    return groups


def _really_share(found: Sequence[Any]) -> bool:
    """The fields of a structured array interleave without sharing, and may differ in dtype."""
    if len({x.dtype for x in found}) == 1 and all(type(x) is Array or arrays.is_regular(x) for x in found):
        return True
    return any(type(a) is Array or np.shares_memory(a, b) for n, a in enumerate(found) for b in found[:n])


def _natural_shape(layout: Layout, length: int) -> Shape:
    """The array's own shape in memory order if it fills the input, and otherwise a flat one."""
    ordered = layout.transpose(layout.memory_order())
    return ordered.shape if ordered.is_whole((length,)) else (length,)
