"""Chains of stencils on grids well past the caches, with time tiling and with a kernel for each step.

python benchmarks/stencils.py [cpu|cuda] [side]
"""

import math
import sys
import time

import numpy as np

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu

STEP_BY_STEP = Tuning(Cpu(least_wave_bytes=math.inf), Gpu(least_tiled_bytes=math.inf))
STEPS = 16


def around(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def in_place(u):
    for _ in range(STEPS):
        u[1:-1, 1:-1] = 0.25 * around(u)


def unrolled(u):
    for weight in [0.25] * 8:
        u = np.pad(weight * around(u), 1)
    return u


def periodic(u):
    for _ in range(STEPS):
        u = 0.25 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))
    return u


def driven_wave(u):
    before, middle, t = u.copy(), len(u) // 2, 0.0
    for _ in range(STEPS):
        before[1:-1, 1:-1] = 1.6 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.1 * around(u)
        before[middle, middle] += np.sin(t)
        before[:, 0], before[0] = before[:, 1], 0
        u, before, t = before, u, t + 0.1
    return u.copy()


def line(u):
    u = u.ravel()
    for _ in range(STEPS):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])


def cube(u):
    side = int(u.size ** (1 / 3))
    u = u.ravel()[: side**3].reshape(side, side, side)
    for _ in range(STEPS):
        u = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)) * 0.16
    return u


PROGRAMS = in_place, unrolled, periodic, driven_wave, line, cube


def finished(array):
    return array.block_until_ready() if isinstance(array, fusee.Array) else array


def timed(function, grid, tuning):
    """The best of seven calls."""
    times, compiled = [], fusee.jit(function)
    with modes.changed(tuning=tuning):
        for _ in range(7):
            u = finished(grid.copy())
            start = time.perf_counter()
            result = compiled(u)
            result = finished(u if result is None else result)
            times.append(time.perf_counter() - start)
    return min(times), result


def main(device="cpu", side="6000"):
    grid = np.random.default_rng(0).random((int(side), int(side)))
    grid = grid if device == "cpu" else fusee.device_put(grid, device)
    print("| Program | Time-tiled, ms | A kernel a step, ms | Speed-up |\n|---|--:|--:|--:|")
    for program in PROGRAMS:
        (tiled, got), (plain, want) = (timed(program, grid, tuning) for tuning in (Tuning(), STEP_BY_STEP))
        assert (got == want).all()
        print(f"| {program.__name__} | {tiled * 1e3:.1f} | {plain * 1e3:.1f} | {plain / tiled:.2f}x |")


if __name__ == "__main__":
    main(*sys.argv[1:])
