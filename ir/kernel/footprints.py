"""Which bytes each part of a kernel touches, so that parts of different kernels can be run out of order.

A slab is the points that share a tile of the first two parallel axes. The core is the longest stretch of the first axis
in which no guard changes: it leaves out the rows that wrap round or are treated as a border.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.index import Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import index_of
from fusee.ir.kernel.kernel import Access, Kernel, Store
from fusee.ir.kernel.loops import guard_edges
from fusee.ir.sizes import example

LEADING_AXES = 2


class Footprint(NamedTuple):
    """The slab at tiles (i, j) touches `i * steps[0] + j * steps[1]` plus from `low` up to `high`.

    Neither end falls from one slab to the next.
    """

    buffer: Buffer
    is_written: bool
    steps: tuple[int, int]
    low: int
    high: int

    @property
    def moves(self) -> bool:
        return any(map(example, self.steps))

    @property
    def reach(self) -> int:
        return example(self.high - self.low)


class Rim(NamedTuple):
    """Outside its core, a kernel touches only the bytes before `below`, and those from `above` on."""

    buffer: Buffer
    is_written: bool
    below: int
    above: int


def core_of(kernel: Kernel) -> tuple[int, int]:
    """Its start and its end."""
    if not kernel.parallel:
        return 0, 1
    first = kernel.parallel[0]
    edges = sorted([0, first.extent, *(edge for axis, edge in guard_edges(kernel) if axis == first)], key=example)
    return max(itertools.pairwise(edges), key=lambda pair: example(pair[1] - pair[0]))


def footprints(kernel: Kernel, tiles: Sequence[int], near: int) -> list[Footprint]:
    """Of the core, for these tiles of the leading axes. Accesses that are `near` in bytes share one."""
    leading = dict(zip(kernel.parallel, tiles[:LEADING_AXES]))
    start, end = core_of(kernel)
    in_core = kernel
    if kernel.parallel and not sizes.always_equal(end - start, kernel.parallel[0].extent):
        first = kernel.parallel[0]
        core = Axis(first.number, end - start, start=start)
        in_core = kernel.rewritten(Builder(), [core if x == first else x for x in kernel.axes], {first: core.index})
    groups: dict[object, list[Footprint]] = {}
    for each in sorted((_footprint(access, leading) for access in in_core.accesses), key=lambda x: example(x.low)):
        group = groups.setdefault(each[:3], [])
        if group and example(each.low - group[-1].high) <= near:
            low, high = sizes.smallest(group[-1].low, each.low), sizes.largest(group[-1].high, each.high)
            each = group.pop()._replace(low=low, high=high)
        group.append(each)
    return [each for group in groups.values() for each in group]


def _footprint(access: Access, leading: dict[Axis, int]) -> Footprint:
    index, steps, later = index_of(access.address), [0] * LEADING_AXES, 0
    within = 0  # how far it moves inside a slab, along the axes that have steps
    for position, (axis, tile) in reversed(list(enumerate(leading.items()))):
        atom, scale = next((term for term in index.terms if _is_along(term[0], axis)), (axis, 0))
        if scale * tile < later:  # a later slab would go back
            return _footprint(access, dict(list(leading.items())[:-1]))
        index = Index(tuple(term for term in index.terms if term[0] is not atom), index.offset)
        steps[position], within = scale * tile, within + scale * (tile - 1)
        later = scale * tile * ((axis.extent - 1) // tile)
    size = access.buffer.dtype.itemsize
    span = size * index.lo, size * (index.hi + within + 1)
    return Footprint(access.buffer, isinstance(access, Store), (size * steps[0], size * steps[1]), *span)


def _is_along(atom: object, axis: Axis) -> bool:
    return isinstance(atom, Axis) and atom.bit == axis.bit


def rims(kernel: Kernel, start: int, end: int) -> list[Rim]:
    """Of the points before `start` on the first axis, and from `end` on."""
    found: dict[tuple[Buffer, bool], Rim] = {}
    for first, (lo, hi) in itertools.product(kernel.parallel[:1], [(0, start), (end, None)]):
        length = (first.extent if hi is None else hi) - lo
        for access in () if sizes.always_at_most(length, 0) else kernel.accesses:
            buffer, index = access.buffer, index_of(access.address)
            scale, size = index.stride(first), buffer.dtype.itemsize
            rest, ends = index - first.index * scale, (scale * lo, scale * (lo + length - 1))
            low, high = size * (rest.lo + sizes.smallest(*ends)), size * (rest.hi + sizes.largest(*ends) + 1)
            key = buffer, isinstance(access, Store)
            rim = found.get(key, Rim(*key, 0, buffer.nbytes))
            if example(low + high) < example(buffer.nbytes):
                found[key] = rim._replace(below=sizes.largest(rim.below, high))
            else:
                found[key] = rim._replace(above=sizes.smallest(rim.above, low))
    return list(found.values())
