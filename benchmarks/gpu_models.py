"""The models on a GPU, beside `jax.jit` and `torch.compile`.

NumPy would take hours over them in float16, so each result is compared with fusee's. First calls share the cores.

python benchmarks/gpu_models.py [--suites models more_models] [--dtypes float32 float16]
"""

import argparse
import importlib
import itertools
import os
import statistics
import tempfile
import time
from typing import NamedTuple

import numpy as np
from contestants import CONTESTANTS
from measure import CACHE_VARIABLES, QUEUED
from reference import leaves
from turns import in_turns
from workloads import Data

NAMES = "fusee", "jax", "torch"
COLUMNS = "Model", "fusee", "jax.jit", "torch.compile", "Over the fastest peer", "First calls, s", "Median difference"
TOLERANCES = {"float32": 1e-4, "float16": 1e-2}


class Measured(NamedTuple):
    ms: float
    first_call: float
    sample: np.ndarray


def prepare(dtype, suite, workload, name):
    os.environ |= dict.fromkeys(CACHE_VARIABLES, tempfile.mkdtemp())
    contestant = CONTESTANTS[name]("cuda")
    function, args = importlib.import_module(suite).WORKLOADS[workload](contestant.xp, Data(), True)
    args = [contestant.place(x.astype(dtype) if x.dtype == np.float32 else x) for x in args]
    compiled, start = contestant.compile(function), time.perf_counter()
    contestant.wait(result := compiled(*args))
    first_call = time.perf_counter() - start

    def call_queued():
        start = time.perf_counter()
        for _ in range(QUEUED - 1):
            compiled(*args)
        contestant.wait(compiled(*args))
        return (time.perf_counter() - start) / QUEUED * 1e3

    sample = contestant.to_numpy(leaves(result)[0]).ravel()[:100_000].astype(float)
    return lambda: Measured(statistics.median([call_queued() for _ in range(9)]), first_call, sample)


def report(dtype, suite, results):
    print(f"\n{suite} in {dtype}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    ratios = []
    for workload in importlib.import_module(suite).WORKLOADS:
        own, *peers = runs = [results[dtype, suite, workload, name] for name in NAMES]
        difference = max(np.median(np.abs(own.sample - peer.sample)) for peer in peers) / np.abs(own.sample).max()
        ratios.append(min(peer.ms for peer in peers) / own.ms)
        times, first_calls = (f"{run.ms:.3f}" for run in runs), ", ".join(f"{run.first_call:.1f}" for run in runs)
        print(f"| {workload} | {' | '.join(times)} | {ratios[-1]:.2f}x | {first_calls} | {difference:.0e} |")
        assert difference < TOLERANCES[dtype]
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", default=["models", "more_models"])
    parser.add_argument("--dtypes", nargs="+", default=list(TOLERANCES), choices=TOLERANCES)
    options = parser.parse_args()
    for suite in options.suites:
        workloads = importlib.import_module(suite).WORKLOADS
        with tempfile.TemporaryDirectory(prefix="fusee-benchmarks-") as os.environ["TMPDIR"]:
            results = in_turns(prepare, list(itertools.product(options.dtypes, [suite], workloads, NAMES)))
        for dtype in options.dtypes:
            report(dtype, suite, results)


if __name__ == "__main__":
    main()
