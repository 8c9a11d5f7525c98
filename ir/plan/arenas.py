"""Packs each device's temporaries into one arena, so that those whose lives don't overlap share memory."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.plan.steps import Body, Nest, Plan, Repeat

ALIGNMENT = 64
MOST_BYTES = 2**60  # so that every address fits in an int64
SEARCHED_GAPS = 64  # which keeps packing linear


def pack_temporaries(plan: Plan) -> None:
    """Sets each temporary's offset, and the size of each arena."""
    lives = _lives(plan.body, itertools.count(), plan.options.target().largest_local)
    events = [(life.first, False, buffer) for buffer, life in lives.items()]
    events += [(life.last, True, buffer) for buffer, life in lives.items()]
    arenas: dict[str, _Arena] = {}
    for _, is_end, buffer in sorted(events, key=lambda event: event[:2]):
        arena = arenas.setdefault(buffer.device, _Arena())
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        if is_end:
            arena.release(buffer.offset, size)
        else:
            buffer.offset = arena.take(size)
    plan.arenas = {device: arena.size for device, arena in arenas.items()}
    nbytes = sizes.largest(0, *plan.arenas.values(), *(place.buffer.nbytes for place in plan.results))
    if nbytes > MOST_BYTES:
        raise MemoryError(f"the function needs {sizes.example(nbytes):,} bytes at once, which no machine has")


class _Life(NamedTuple):
    first: int
    last: int


def _lives(body: Body, clock: Iterator[int], small: int) -> dict[Buffer, _Life]:
    lives: dict[Buffer, _Life] = {}
    for step in body.steps:
        start = next(clock)
        touched = {buffer: _Life(start, start) for buffer in step.buffers if buffer.is_in_arena}
        for inner in step.bodies:
            _extend(touched, _lives(inner, clock, small))
        if isinstance(step, Repeat):  # what it shares must survive all the trips
            whole = _Life(start, next(clock))
            touched |= {buffer: whole for buffer in [*step.shared, *step.reads] if buffer in touched}
        if isinstance(step, Nest):  # it may copy a small buffer in at its start, and out at its end
            whole = _Life(start, next(clock))
            touched |= {
                buffer: whole
                for buffer in touched
                if sizes.always_at_most(buffer.size, small) or buffer in step.buffers
            }
        _extend(lives, touched)
    return lives


def _extend(lives: dict[Buffer, _Life], later: dict[Buffer, _Life]) -> None:
    for buffer, life in later.items():
        lives[buffer] = _Life(lives.get(buffer, life).first, life.last)


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order and apart

    def take(self, size: int) -> int:
        """The offset of the smallest gap that fits, or else of new memory at the end."""
        gaps = self._gaps
        searched = range(len(gaps))[-SEARCHED_GAPS:]
        if fitting := [n for n in searched if sizes.always_at_most(size, gaps[n][1] - gaps[n][0])]:
            position = min(fitting, key=lambda n: sizes.example(gaps[n][1] - gaps[n][0]))
            start, end = gaps.pop(position)
            if not sizes.always_equal(start + size, end):
                gaps.insert(position, (start + size, end))
            return start
        start = gaps.pop()[0] if gaps and sizes.always_equal(gaps[-1][1], self.size) else self.size
        self.size = sizes.largest(start + size, self.size)
        return start

    def release(self, start: int, size: int) -> None:
        end, position = (
            start + size,
            bisect.bisect(self._gaps, sizes.example(start), key=lambda gap: sizes.example(gap[0])),
        )
        if position < len(self._gaps) and sizes.always_equal(self._gaps[position][0], end):
            end = self._gaps.pop(position)[1]
        if position and sizes.always_equal(self._gaps[position - 1][1], start):
            position -= 1
            start = self._gaps.pop(position)[0]
        if not sizes.always_equal(start, end):
            self._gaps.insert(position, (start, end))
