"""How CPU time scales with threads and with data, and how it suffers from neighbours.

python benchmarks/scaling.py [threads | bandwidth | data | neighbours]
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from loops import SUITES
from reference import leaves
from workloads import WORKLOADS, Data

import fusee
from fusee.runtime import support

Job = tuple[Callable[..., Any], Any]


def job(name: str, times: int = 1) -> Job:
    """A workload with `times` as many rows."""
    function, args = WORKLOADS[name](np, Data(), False)
    return fusee.jit(function), [np.concatenate([x] * times) if x.shape[0] == args[0].shape[0] else x for x in args]


def seconds(work: Job, between: Callable[[], Any] = lambda: None) -> float:
    times = []
    for _ in range(17):
        between()
        start = time.perf_counter()
        work[0](*work[1])
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def nest(name: str, scale: int) -> Job:
    function, _, args = SUITES["nests"][name](np.random.default_rng(0), scale)
    return fusee.jit(function), args


def threads() -> None:
    cases = (job, "nbody_forces", 4), (job, "option_price", 8), (nest, "escape_time", 3), (nest, "csr_product", 4)
    for make, name, size in cases:
        work, count = make(name, size), support.thread_count()
        many = seconds(work)
        support.load().set_threads(1)
        print(f"{name}: {seconds(work) / many:.1f}x on {count} threads")
        support.load().set_threads(count)


def bandwidth() -> None:
    """Of the arguments and the results, against NumPy's copy on as many threads."""
    count, source = support.thread_count(), np.ones(1 << 26)
    parts = np.array_split(source.copy(), count), np.array_split(source, count)
    with ThreadPoolExecutor(count) as pool:
        limit = 2 * source.nbytes / seconds((lambda: list(pool.map(np.copyto, *parts)), ()))
    for name in ("softmax", "layer_norm", "squared_distance", "column_moments"):
        function, args = work = job(name, 32)
        moved = sum(np.asarray(x).nbytes for x in (*args, *leaves(function(*args))))
        print(f"{name}: {moved / seconds(work) / limit:.0%} of a copy's {limit / 1e9:.0f} GB/s")


def data() -> None:
    for name in ("softmax", "squared_distance", "column_moments", "diffusion_steps"):
        print(f"{name}: ten times the data takes {seconds(job(name, 80)) / seconds(job(name, 8)):.1f} times as long")


def neighbours() -> None:
    matrix, slowdowns = np.ones((400, 400)), []
    for name in list(WORKLOADS)[:-1]:
        work = job(name)
        alone, after_matmul = seconds(work), seconds(work, lambda: matrix @ matrix)
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as busy:
            busy.stdout.readline()
            slowdowns.append((seconds(work) / alone, after_matmul / alone, name))
            busy.kill()
        time.sleep(0.2)  # until the BLAS's threads sleep
    for column, what in enumerate(("with a busy process", "with NumPy matmuls between calls")):
        worst = max(slowdowns, key=lambda row: row[column])
        print(f"Worst {what}: {worst[2]}, {worst[column]:.1f}x slower")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (threads, bandwidth, data, neighbours)}
    for name in sys.argv[1:] or checks:
        checks[name]()
