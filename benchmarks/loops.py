"""Loops beside `numba.njit` of the same algorithm.

The suites are "programs" and "dense", in plain Python, and "nests", in fusee's control flow. There the stencil is
beside fusee's own unrolled steps, and on a GPU the two with independent trips are beside CUDA C.

python benchmarks/loops.py suite [name ...] [--device cuda] [--scale 8]
"""

import argparse
import copy
import functools
import os
import statistics
import tempfile
import time

import dense_loops
import loop_programs
import numpy as np
from loop_nests import NESTS

import fusee

TURNS = 9
CUDA_C = """
extern "C" __global__ void escape_time(const double *xs, const double *ys, int *counts, long width, long size) {
    long point = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (point >= size) return;
    double x = 0, y = 0, real = xs[point % width], imaginary = ys[point / width];
    int n = 0;
    for (; n < 200 && x * x + y * y <= 4; n++) {
        double next = x * x - y * y + real;
        y = 2 * x * y + imaginary, x = next;
    }
    counts[point] = n;
}

extern "C" __global__ void csr_product(
    const long *starts, const long *columns, const double *values, const double *x, double *y, long, long size
) {
    long row = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (row >= size) return;
    double total = 0;
    for (long k = starts[row]; k < starts[row + 1]; k++) total += values[k] * x[columns[k]];
    y[row] = total;
}
"""
CUDA_RESULTS = {
    "escape_time": lambda xs, ys: ((len(ys), len(xs)), np.int32),
    "csr_product": lambda starts, *_: (len(starts) - 1, np.float64),
}


def timed(function, args, place):
    given = place(copy.deepcopy(args))
    fusee.synchronize()
    start = time.perf_counter()
    result = function(*given)
    fusee.synchronize()
    return time.perf_counter() - start, [*(result if isinstance(result, tuple) else [result]), *given]


def placed_on(device, args):
    """Numbers stay Python's, since some are sizes."""
    return tuple(fusee.device_put(x, device) if device != "cpu" and np.ndim(x) else x for x in args)


def in_cuda_c(name):
    import cupy

    kernel = cupy.RawKernel(CUDA_C, name, options=("--fmad=false",))

    def run(*args):
        out = cupy.empty(*CUDA_RESULTS[name](*args))
        kernel((-(-out.size // 128),), (128,), (*args, out, np.int64(len(args[0])), np.int64(out.size)))
        cupy.cuda.runtime.deviceSynchronize()
        return out

    def place(args):
        placed = tuple(map(cupy.asarray, args))
        cupy.cuda.runtime.deviceSynchronize()
        return placed

    return run, place


def peer_of(name, plain, device):
    if device != "cpu" and name in CUDA_RESULTS:
        return in_cuda_c(name)
    if name == "stencil":
        return fusee.jit(plain), functools.partial(placed_on, device)
    return loop_programs.to_numba(plain), tuple


def as_nests(programs):
    def twice(function, args):
        return function, function, args

    return {name: lambda rng, scale, make=make: twice(*make(rng, 10 * scale)) for name, make in programs.items()}


SUITES = {"programs": as_nests(loop_programs.PROGRAMS), "dense": as_nests(dense_loops.PROGRAMS), "nests": NESTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()
    place = functools.partial(placed_on, options.device)
    fusee.jit(np.negative)(np.ones(1))  # the runtime is built once for all functions
    print("| Program | fusee, ms | Peer, ms | Speed-up | First call, s | Peer's, s |\n|---|--:|--:|--:|--:|--:|")
    suite, speed_ups = SUITES[options.suite], []
    for name in options.names or suite:
        nest, plain, args = suite[name](np.random.default_rng(0), options.scale)
        sides = [(fusee.jit(nest), place), peer_of(name, plain, options.device)]
        (first, got), (peers_first, want) = (timed(function, args, put) for function, put in sides)
        for own, wanted in zip(got, want, strict=True):
            if own is not None:
                np.testing.assert_allclose(
                    np.asarray(own), wanted.get() if hasattr(wanted, "get") else wanted, rtol=1e-7, atol=1e-8
                )
        turns = [[timed(function, args, put)[0] for function, put in sides] for _ in range(TURNS)]
        own, peer = map(statistics.median, zip(*turns))
        print(f"| {name} | {own * 1e3:.3f} | {peer * 1e3:.3f} | {peer / own:.2f} | {first:.2f} | {peers_first:.2f} |")
        speed_ups.append(peer / own)
    print(f"Geometric mean: {statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEE_CACHE_DIR"] = folder
        main()
