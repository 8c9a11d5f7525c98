"""Describes a launch to `native/waves.c`, whose structures give the order of the words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from fusee.ir import sizes
from fusee.ir.kernel import footprints
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.footprints import LEADING_AXES, Footprint
from fusee.ir.plan.steps import Launch
from fusee.ir.sizes import example
from fusee.ir.targets.cpu import Cpu

WHOLE = 1 << 20  # a wave's progress at the end of its arrays, as in waves.c
SPREAD = -1  # in place of a progress


def words_of(launch: Launch, tiles: Sequence[int], locate: Callable[[Buffer], Any], cpu: Cpu) -> list[Any]:
    """Those that come before the kernel's own."""
    kernel, wave, buffers = launch.kernel, launch.wave, launch.binding.buffers
    assert wave
    counts = [-(-axis.extent // tile) for axis, tile in zip(kernel.parallel, tiles)] + [1] * LEADING_AXES
    start, end = footprints.core_of(kernel)
    first, last, rims = 0, counts[0], []
    if kernel.parallel:
        first = -(-start // tiles[0])
        if not sizes.always_equal(end, kernel.parallel[0].extent):
            last, end = end // tiles[0], end // tiles[0] * tiles[0]
        rims = footprints.rims(kernel, first * tiles[0], end)
    found = footprints.footprints(kernel, tiles, cpu.wave_bytes)
    widest = max(found, key=lambda each: example(each.buffer.nbytes))
    words = [wave.depth, wave.lag, cpu.wave_round_bytes, widest.buffer.nbytes, _place(widest, counts, cpu)]
    words += [counts[0] * counts[1], counts[1], math.prod(counts[LEADING_AXES:]), first * counts[1], last * counts[1]]
    words.append(len(found) + 2 * len(rims))

    def add(buffer: Buffer, is_written: bool, is_rim: bool, *steps_and_span: int) -> None:
        words.extend([buffers.index(buffer), locate(buffer), buffer.nbytes, is_written, is_rim, *steps_and_span])

    for buffer, is_written, steps, low, high in found:
        add(buffer, is_written, False, *steps, low, high)
    for buffer, is_written, below, above in rims:
        add(buffer, is_written, True, 0, 0, 0, below)
        add(buffer, is_written, True, 0, 0, above, buffer.nbytes)
    return words


def _place(widest: Footprint, counts: Sequence[int], cpu: Cpu) -> int:
    """When it should run, if it touches only one part of the arrays, as a border's row does."""
    extent = sum(example(step * count) for step, count in zip(widest.steps, counts))
    if extent * cpu.deepest_wave > example(widest.buffer.nbytes) > cpu.wave_round_bytes:
        return SPREAD
    return min(max(example(widest.low) * WHOLE // example(widest.buffer.nbytes), 0), WHOLE - 1)
