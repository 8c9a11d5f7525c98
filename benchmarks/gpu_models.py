"""The models on a GPU, beside `jax.jit` and `torch.compile`.

NumPy would take hours over them in float16, so each result is compared with fusee's.

python benchmarks/gpu_models.py [--suites models more_models] [--dtypes float32 float16] [--first-calls]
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
FIRST_CALLERS = "fusee", "torch"
COLUMNS = "Model", "fusee", "jax.jit", "torch.compile", "Over the fastest peer", "Median difference"
TOLERANCES = {"float32": 1e-4, "float16": 1e-2}


class Measured(NamedTuple):
    ms: float
    sample: np.ndarray


def set_up(dtype, suite, workload, name):
    """With empty caches."""
    os.environ |= dict.fromkeys(CACHE_VARIABLES, tempfile.mkdtemp())
    contestant = CONTESTANTS[name]("cuda")
    function, args = importlib.import_module(suite).WORKLOADS[workload](contestant.xp, Data(), True)
    args = [contestant.place(x.astype(dtype) if x.dtype == np.float32 else x) for x in args]
    return contestant, contestant.compile(function), args


def prepare_first_call(*job):
    contestant, compiled, args = set_up(*job)

    def call():
        start = time.perf_counter()
        contestant.wait(compiled(*args))
        return time.perf_counter() - start

    return call


def prepare(*job):
    contestant, compiled, args = set_up(*job)
    contestant.wait(result := compiled(*args))

    def call_queued():
        start = time.perf_counter()
        for _ in range(QUEUED - 1):
            compiled(*args)
        contestant.wait(compiled(*args))
        return (time.perf_counter() - start) / QUEUED * 1e3

    sample = contestant.to_numpy(leaves(result)[0]).ravel()[:100_000].astype(float)
    return lambda: Measured(statistics.median([call_queued() for _ in range(9)]), sample)


def report(dtype, suite, results):
    print(f"\n{suite} in {dtype}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    ratios = []
    for workload in importlib.import_module(suite).WORKLOADS:
        own, *peers = runs = [results[dtype, suite, workload, name] for name in NAMES]
        difference = max(np.median(np.abs(own.sample - peer.sample)) for peer in peers) / np.abs(own.sample).max()
        ratios.append(min(peer.ms for peer in peers) / own.ms)
        times = " | ".join(f"{run.ms:.3f}" for run in runs)
        print(f"| {workload} | {times} | {ratios[-1]:.2f}x | {difference:.0e} |")
        assert difference < TOLERANCES[dtype]
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


def report_first_calls(dtype, suite, results):
    print(f"\n{suite} in {dtype}\n\n| Model | fusee, s | torch.compile, s | Share |\n|---|---|---|---|")
    for workload in importlib.import_module(suite).WORKLOADS:
        own, peer = (results[dtype, suite, workload, name] for name in FIRST_CALLERS)
        print(f"| {workload} | {own:.2f} | {peer:.2f} | {own / peer:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", default=["models", "more_models"])
    parser.add_argument("--dtypes", nargs="+", default=list(TOLERANCES), choices=TOLERANCES)
    parser.add_argument("--first-calls", action="store_true", help="time these instead, each with all the cores")
    options = parser.parse_args()
    start, names, show = (
        (prepare_first_call, FIRST_CALLERS, report_first_calls) if options.first_calls else (prepare, NAMES, report)
    )
    for suite in options.suites:
        workloads = importlib.import_module(suite).WORKLOADS
        with tempfile.TemporaryDirectory(prefix="fusee-benchmarks-") as os.environ["TMPDIR"]:
            results = in_turns(start, list(itertools.product(options.dtypes, [suite], workloads, names)))
        for dtype in options.dtypes:
            show(dtype, suite, results)


if __name__ == "__main__":
    main()
