"""Loop nests beside `numba.njit` of the same algorithm. The stencil is beside fusee's own unrolled steps.

python benchmarks/loops.py [--device cuda] [--scale 8] [name ...]
"""

import argparse
import copy
import functools
import os
import statistics
import tempfile
import time

import numpy as np
from loop_nests import NESTS

import fusee

TURNS = 15


def timed(function, args, place):
    given = place(copy.deepcopy(args))
    fusee.synchronize()
    start = time.perf_counter()
    result = function(*given)
    fusee.synchronize()
    return time.perf_counter() - start, [*(result if isinstance(result, tuple) else [result]), *given]


def peer_of(name, plain, device):
    if name == "stencil":
        return fusee.jit(plain), functools.partial(fusee.device_put, device=device) if device != "cpu" else tuple
    import numba

    return numba.njit(plain), tuple


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NESTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    place = tuple if options.device == "cpu" else functools.partial(fusee.device_put, device=options.device)
    fusee.jit(np.negative)(np.ones(1))  # the runtime is built once for all functions
    print("| Program | fusee, ms | Peer, ms | Speed-up | First call, s | Peer's, s |\n|---|--:|--:|--:|--:|--:|")
    for name in options.names:
        nest, plain, args = NESTS[name](np.random.default_rng(0), options.scale)
        sides = [(fusee.jit(nest), place), peer_of(name, plain, options.device)]
        (first, got), (peers_first, want) = (timed(function, args, put) for function, put in sides)
        for own, wanted in zip(got, want, strict=True):
            if own is not None:
                np.testing.assert_allclose(np.asarray(own), np.asarray(wanted), rtol=1e-8, atol=1e-9)
        turns = [[timed(function, args, put)[0] for function, put in sides] for _ in range(TURNS)]
        own, peer = map(statistics.median, zip(*turns))
        print(f"| {name} | {own * 1e3:.3f} | {peer * 1e3:.3f} | {peer / own:.2f} | {first:.2f} | {peers_first:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEE_CACHE_DIR"] = folder
        main()
