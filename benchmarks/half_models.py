"""The programs of `models.py` in float16 on a GPU, beside `jax.jit` and `torch.compile`.

NumPy would take hours over them, so each result is compared with fusee's. All compile at once, and are timed in turn.

python benchmarks/half_models.py [float16 | float32]
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from contestants import CONTESTANTS
from measure import QUEUED
from models import WORKLOADS
from reference import leaves
from workloads import Data

NAMES = "fusee", "jax", "torch"


def measure(name, workload, dtype, all_compiled, turn):
    try:
        contestant = CONTESTANTS[name]("cuda")
        function, args = WORKLOADS[workload](contestant.xp, Data(), True)
        args = [contestant.place(x.astype(dtype) if x.dtype == np.float32 else x) for x in args]
        compiled, times = contestant.compile(function), []
        contestant.wait(result := compiled(*args))
    finally:
        all_compiled.wait()
    with turn:
        for _ in range(9):
            start = time.perf_counter()
            contestant.wait([compiled(*args) for _ in range(QUEUED)])
            times.append((time.perf_counter() - start) / QUEUED * 1e3)
    return statistics.median(times), contestant.to_numpy(leaves(result)[0]).ravel()[:100_000].astype(float)


if __name__ == "__main__":
    context, jobs = multiprocessing.get_context("spawn"), [(name, each) for each in WORKLOADS for name in NAMES]
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = *(sys.argv[1:] or ["float16"]), manager.Barrier(len(jobs)), manager.Lock()
        runs = {job: pool.submit(measure, *job, *shared) for job in jobs}
        print(
            "| Model | fusee | jax.jit | torch.compile | Over the fastest peer | Median difference |\n"
            + "|---" * 6
            + "|"
        )
        ratios = []
        for workload in WORKLOADS:
            (own, *peers), (result, *others) = zip(*(runs[name, workload].result() for name in NAMES))
            difference = max(np.median(np.abs(result - other)) for other in others) / np.abs(result).max()
            ratios.append(min(peers) / own)
            print(
                f"| {workload} | {own:.3f} | {peers[0]:.3f} | {peers[1]:.3f} | {ratios[-1]:.2f}x | {difference:.0e} |"
            )
            assert difference < 0.01
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")
