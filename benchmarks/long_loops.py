"""Long Python loops under jit: the first call with an empty cache, and the steady time beside NumPy's."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fusee


def row_recurrence(a: Any) -> Any:
    out = np.zeros_like(a)
    for i in range(1, 1001):
        out[i] = 0.5 * out[i - 1] + a[i]
    return out


def forced_chain(a: Any) -> Any:  # 20,000 operations
    x = a[0]
    for step in range(5000):
        x = 0.9 * x + np.sin(0.01 * step) * a[1] - 0.001
    return x


def forced_stencil(a: Any) -> Any:  # 20,000 operations
    u = a[0].copy()
    for step in range(2000):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2]) + np.sin(0.01 * step)
    return u


def triangular_solve(a: Any) -> Any:
    x = np.zeros(1000)
    for i in range(1000):
        x[i] = (a[-1, i] - a[i, :i] @ x[:i]) / (a[i, i] + 1000)
    return x


def refused(a: Any) -> None:
    def appending(x: Any) -> None:
        rows = []
        for step in range(10**6):
            rows.append(x * step)

    with contextlib.suppress(fusee.UnsupportedError):
        fusee.jit(appending)(a)


def seconds(function: Callable[[Any], Any], a: Any, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(a)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    a = np.random.default_rng(0).random((1001, 1000))
    print("| Program | First call, s | Launches | Distinct kernels | fusee, ms | NumPy, ms |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as os.environ["FUSEE_CACHE_DIR"]:
        for function in (row_recurrence, forced_chain, forced_stencil, triangular_solve):
            compiled = fusee.jit(function)
            first = seconds(compiled, a, 1)
            np.testing.assert_allclose(compiled(a), function(a), atol=1e-12)
            ours, numpys, stats = seconds(compiled, a, 9), seconds(function, a, 9), compiled.lower(a).stats
            counts = f"{stats.kernels} | {stats.distinct_kernels}"
            print(f"| {function.__name__} | {first:.1f} | {counts} | {ours * 1e3:.2f} | {numpys * 1e3:.2f} |")
    print(f"A loop that is too long to unroll is refused after {seconds(refused, a, 1):.2f} s.")
