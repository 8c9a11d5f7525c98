"""Chains of stencils on grids well past the caches, with time tiling and with a kernel for each step.

python benchmarks/stencils.py [cpu|cuda] [side]

On a GPU, each program first runs until it is hot enough to have tried its rival blocks.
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

STEP_BY_STEP = Tuning(Cpu(least_wave_bytes=math.inf), Gpu(least_tiled_bytes=math.inf, least_contested_work=math.inf))
SOON_HOT = Tuning(gpu=Gpu(work_between_rivals=1))
WARMING_CALLS = {"cpu": 0, "cuda": 150}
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


def timed(compiled, grid):
    times = []
    for _ in range(7):
        u = finished(grid.copy())
        start = time.perf_counter()
        result = compiled(u)
        result = finished(u if result is None else result)
        times.append(time.perf_counter() - start)
    return min(times), result


def compare(program, grid, device):
    """The seconds with a kernel a step, time-tiled, and once hot."""
    times = []
    for tuning, warming in (STEP_BY_STEP, 0), (Tuning(), 0), (SOON_HOT, WARMING_CALLS[device]):
        compiled, spare = fusee.jit(program), grid.copy()
        with modes.changed(tuning=tuning):
            for _ in range(warming):
                compiled(spare)
            seconds, result = timed(compiled, grid)
        if tuning is STEP_BY_STEP:
            want = result
        assert (result == want).all()
        times.append(seconds)
    return times


def main(device="cpu", side="6000"):
    grid = np.random.default_rng(0).random((int(side), int(side)))
    grid = grid if device == "cpu" else fusee.device_put(grid, device)
    print("| Program | A kernel a step, ms | Speed-up, time-tiled | Once hot |\n|---|--:|--:|--:|")
    for program in PROGRAMS:
        plain, tiled, hot = compare(program, grid, device)
        print(f"| {program.__name__} | {plain * 1e3:.1f} | {plain / tiled:.2f}x | {plain / hot:.2f}x |")


if __name__ == "__main__":
    main(*sys.argv[1:])
