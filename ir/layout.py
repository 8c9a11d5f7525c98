"""Strided windows onto flat memory: what a NumPy view is, counted in elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.ir import sizes
from fusee.ir.index import Axis, Index, c_strides, linear, unflatten

Shape: TypeAlias = tuple[int, ...]
NDArray: TypeAlias = np.ndarray[Any, Any]
MOST_AXES = 64  # as in NumPy


class Layout(NamedTuple):
    """Element `i` of the window is element `offset + strides . i` of the memory."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest element touched."""
        reach = [stride * (extent - 1) for extent, stride in zip(self.shape, self.strides)]
        return self.offset + sum(r for r in reach if r < 0), self.offset + sum(r for r in reach if r > 0)

    @property
    def is_contiguous(self) -> bool:
        return all(n == 1 or s == c for n, s, c in zip(self.shape, self.strides, c_strides(self.shape)))

    @property
    def may_repeat(self) -> bool:
        """False only if no element is seen twice."""
        reach = 0
        for stride, extent in sorted((abs(s), n) for s, n in zip(self.strides, self.shape) if n > 1):
            if stride <= reach:
                return True
            reach += stride * (extent - 1)
        return False

    def is_whole(self, shape: Shape) -> bool:
        """Whether this shows all of an array of `shape`, in C order."""
        return self.offset == 0 and self.size == math.prod(shape) and self.is_contiguous

    def memory_order(self) -> Shape:
        return memory_order([self])

    def canonical(self) -> Layout:
        """The same window with zero strides on its unit axes, so that equal windows compare equal."""
        if 1 not in self.shape:
            return self
        return Layout(self.shape, tuple([s if n > 1 else 0 for s, n in zip(self.strides, self.shape)]), self.offset)

    def transpose(self, axes: Sequence[int]) -> Layout:
        return Layout(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        if shape == self.shape:
            return self
        kept = [s if n == m else 0 for s, n, m in zip(self.strides, self.shape, shape[len(shape) - len(self.shape) :])]
        return Layout(shape, (0,) * (len(shape) - len(kept)) + tuple(kept), self.offset)

    def narrow(self, axis: int, start: int, extent: int, step: int = 1) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = extent, strides[axis] * step
        return Layout(tuple(shape), tuple(strides), self.offset + (start * self.strides[axis] if extent else 0))

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or None where that needs a copy."""
        if self.size == 0 or self.is_contiguous:
            return Layout(shape, c_strides(shape), self.offset)
        runs: list[tuple[int, int]] = []  # (extent, stride) of each evenly spaced run, innermost first
        for extent, stride in zip(reversed(self.shape), reversed(self.strides)):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * extent, runs[-1][1]
            elif extent > 1:
                runs.append((extent, stride))
        strides, left, step = [], 1, 1
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, step = runs.pop(0)
            if left % extent:
                return None
            strides.append(step)
            left, step = left // extent, step * extent
        return Layout(shape, tuple(reversed(strides)), self.offset)

    def position(self, coordinates: Sequence[Index]) -> Index:
        return linear(zip(coordinates, self.strides), self.offset)

    def coordinates_in(self, shape: Shape, coordinates: Sequence[Index]) -> tuple[Index, ...]:
        """Where the window's element at `coordinates` lies in a C-ordered array of `shape`."""
        # The map is simplified over the window's own extents, which the caller's masked
        # coordinates may overrun.
        return tuple(index.substitute(lambda axis: coordinates[axis.key[1]]) for index in coordinate_map(self, shape))

    def within(self, outer: Layout) -> Layout | None:
        """This window onto the window `outer`, as one window onto outer's memory, if it is one."""
        if outer.is_contiguous:
            return self._replace(offset=self.offset + outer.offset)
        position = outer.position(coordinate_map(self, outer.shape))
        if not position.is_affine:
            return None
        return Layout(self.shape, tuple(position.stride(axis) for axis in axes_of(self.shape)), position.offset)

    def of(self, memory: NDArray) -> NDArray:
        """This window onto a C-contiguous NumPy array."""
        size = memory.itemsize
        if self.size == 0:
            return np.empty(self.shape, memory.dtype)
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * size, [s * size for s in self.strides])


@functools.lru_cache(4096)
def contiguous(shape: Shape) -> Layout:
    return Layout(shape, c_strides(shape))


@functools.lru_cache(4096)
def axes_of(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(number, extent) for number, extent in enumerate(shape))


@functools.lru_cache(4096)
@sizes.tuning(False)
def coordinate_map(layout: Layout, shape: Shape) -> tuple[Index, ...]:
    """Coordinates in an array of `shape`, in terms of the window's axes."""
    return unflatten(layout.position([axis.index for axis in axes_of(layout.shape)]), shape)


def steps_in(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))`, for sizes too."""
    reach = stop - start if step > 0 else start - stop
    return (reach + abs(step) - 1) // abs(step) if reach > 0 else 0


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def memory_order(layouts: Sequence[Layout]) -> Shape:
    """Axes from outermost to innermost for a result computed from `layouts`, as NumPy's order "K"."""
    order = list(reversed(range(len(layouts[0].shape))))
    steps = [[abs(s) if n != 1 else 0 for s, n in zip(layout.strides, layout.shape)] for layout in layouts]
    for done in range(1, len(order)):
        axis, place = order[done], done
        for earlier in reversed(range(done)):
            votes = [step[axis] < step[order[earlier]] for step in steps if step[axis] and step[order[earlier]]]
            if not all(votes):  # on a conflict C order wins
                break
            if votes:
                place = earlier
        order.insert(place, order.pop(done))
    return tuple(reversed(order))
