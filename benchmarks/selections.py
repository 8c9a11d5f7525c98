"""Selections by a mask at several densities, beside NumPy, or beside CuPy on a GPU.

python benchmarks/selections.py [cpu | cuda]
"""

import importlib
import statistics
import sys
import time

import numpy as np

import fusee

DENSITIES = 0.001, 0.01, 0.5, 0.99
ROW_LENGTH = 100
PROGRAMS = {
    "x[mask]": lambda xp, x, mask, rows, kept, w: x[mask],
    "x[mask].sum()": lambda xp, x, mask, rows, kept, w: x[mask].sum(),
    "(sin(x[mask]) ** 1.5).sum()": lambda xp, x, mask, rows, kept, w: (xp.sin(x[mask]) ** 1.5).sum(),
    "flatnonzero(mask)": lambda xp, x, mask, rows, kept, w: xp.flatnonzero(mask),
    "rows[kept] @ w": lambda xp, x, mask, rows, kept, w: rows[kept] @ w,
    "rows[kept].mean(0)": lambda xp, x, mask, rows, kept, w: rows[kept].mean(0),
}


def timed(function, args, wait):
    times = []
    for _ in range(15):
        start = time.perf_counter()
        result = function(*args)
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def speed_up(program, args, device):
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    wait = xp.cuda.runtime.deviceSynchronize if device == "cuda" else tuple
    placed = fusee.device_put(args, device) if device == "cuda" else args
    own, got = timed(fusee.jit(lambda *arrays: program(np, *arrays)), placed, wait)
    peer, want = timed(program, [xp, *map(xp.asarray, args)], wait)
    np.testing.assert_allclose(np.asarray(got), want.get() if device == "cuda" else want, rtol=1e-9)
    return peer / own


def main(device="cpu"):
    rng, size = np.random.default_rng(0), 20_000_000 if device == "cuda" else 2_000_000
    x, draws, w = rng.random(size), rng.random(size), rng.random((ROW_LENGTH, 32))
    rows = x.reshape(-1, ROW_LENGTH)
    cases = [(x, draws < density, rows, draws[: len(rows)] < density, w) for density in DENSITIES]
    print(f"| Speed-up, by share kept | {' | '.join(f'{100 * each:g}%' for each in DENSITIES)} |")
    print("|---" + "|--:" * len(DENSITIES) + "|")
    for name, program in PROGRAMS.items():
        print(f"| `{name}` | {' | '.join(f'{speed_up(program, args, device):.2f}' for args in cases)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
