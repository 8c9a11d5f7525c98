"""What a gradient costs beside its function, on the loop programs that turn floats into floats.

python benchmarks/gradients.py [name ...]
"""

import copy
import statistics
import sys
import time

import numpy as np
from loop_programs import PROGRAMS

import fusee

SCALE, TURNS = 10, 5
LEFT_OUT = "edit_distance", "label_clusters", "ising_sweeps"  # their results are counts


def is_float(x):
    return getattr(x, "dtype", np.dtype(float)).kind == "f" and not isinstance(x, int)


def as_loss(function, args):
    """The sum of the squares of its results and of the arrays that it writes, as a function of its floats."""
    varying = [number for number, x in enumerate(args) if is_float(x)]

    def loss(*given):
        given = [x.copy() if number in varying and np.ndim(x) else x for number, x in enumerate(given)]
        results = function(*given)
        parts = [*(results if isinstance(results, tuple) else [results]), given[0]]
        return sum(np.nansum(np.square(x)) for x in parts if is_float(x))

    return loss, varying


def seconds(function, args):
    def once():
        given, start = copy.deepcopy(args), time.perf_counter()
        function(*given)
        return time.perf_counter() - start

    return once(), statistics.median(once() for _ in range(TURNS))


def main():
    print("| Program | Function, ms | Gradient, ms | Ratio | Kept, MB | First call, s |\n|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or [name for name in PROGRAMS if name not in LEFT_OUT]:
        function, args = PROGRAMS[name](np.random.default_rng(0), SCALE)
        loss, varying = as_loss(function, args)
        gradient = fusee.jit(fusee.grad(loss, tuple(varying)))
        (_, plain), (first, own) = seconds(fusee.jit(loss), args), seconds(gradient, args)
        kept = gradient.lower(*args).stats.temp_bytes / 1e6
        print(f"| {name} | {plain * 1e3:.1f} | {own * 1e3:.1f} | {own / plain:.1f} | {kept:.0f} | {first:.1f} |")


if __name__ == "__main__":
    main()
