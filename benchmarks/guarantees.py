"""Measures the copy, bandwidth and assertion figures in docs/measurements.md. The copies need a GPU.

python benchmarks/guarantees.py [cpu | cuda]
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fusee
from fusee.runtime import support

GB = 1 << 30


def seconds(action: Callable[[], Any], repeats: int = 7) -> float:
    """The median time until `action` and all that it queued have finished."""
    times = []
    for _ in range(repeats + 2):
        fusee.synchronize()
        start = time.perf_counter()
        result = action()
        fusee.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[2:])


def report(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def pinned_ones(nbytes: int) -> fusee.Array:
    x = fusee.empty(nbytes // 4, dtype=np.float32, pinned=True)
    x[...] = 1
    return x


def uploads() -> None:
    import cupy

    cuda, source, target = cupy.cuda.runtime, pinned_ones(GB), cupy.empty(GB, np.uint8)
    pageable = np.ones(GB // 4, np.float32)

    def raw(host: np.ndarray) -> float:
        return seconds(lambda: cuda.memcpy(target.data.ptr, host.ctypes.data, GB, cuda.memcpyHostToDevice))

    returns = []

    def upload() -> fusee.Array:
        start = time.perf_counter()
        result = fusee.device_put(source, "cuda", non_blocking=True)
        returns.append(time.perf_counter() - start)
        return result

    ours, bare, returned = seconds(upload), raw(np.asarray(source)), statistics.median(returns)
    report("Pinned upload of 1 GiB returns after", f"{returned * 1e3:.2f} ms of {ours * 1e3:.1f} ms")
    report("Its rate", f"{GB / ours / 1e9:.1f} GB/s, {bare / ours:.0%} of a raw pinned copy")
    staged, plain = seconds(lambda: fusee.device_put(pageable, "cuda", non_blocking=True)), raw(pageable)
    report("Pageable upload of 1 GiB", f"{GB / staged / 1e9:.1f} GB/s, {plain / staged:.1f}x cudaMemcpy")


def bandwidth() -> None:
    import cupy

    source, target = cupy.ones(GB, np.uint8), cupy.empty(GB, np.uint8)
    each = seconds(lambda: [cupy.copyto(target, source) for _ in range(20)]) / 20
    report("A copy within the GPU, counting reads and writes", f"{2 * GB / each / 1e12:.2f} TB/s")


def host_bandwidth() -> None:
    """Each core copies its share of 32 MiB, which is about the size of a CPU workload."""
    cores = support.thread_count()
    pairs = [np.ones((2, (32 << 20) // cores), np.uint8) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        each = seconds(lambda: list(pool.map(lambda pair: [np.copyto(*pair) for _ in range(20)], pairs))) / 20
    report("A copy within the host, counting reads and writes", f"{(64 << 20) / each / 1e9:.0f} GB/s")


def raw_duplex(batches: list[fusee.Array]) -> float:
    """Plain CUDA's time for copies in both directions at once, over the slower direction's alone."""
    import cupy

    cuda, nbytes = cupy.cuda.runtime, batches[0].nbytes
    sources = [np.asarray(batch).ctypes.data for batch in batches]
    targets = [cupy.cuda.PinnedMemory(nbytes) for _ in batches]
    arriving, leaving = cupy.empty((2, nbytes), np.uint8)
    up, down = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def copies(*streams: Any) -> None:
        for source, target in zip(sources, targets):
            if up in streams:
                cuda.memcpyAsync(arriving.data.ptr, source, nbytes, cuda.memcpyHostToDevice, up.ptr)
            if down in streams:
                cuda.memcpyAsync(target.ptr, leaving.data.ptr, nbytes, cuda.memcpyDeviceToHost, down.ptr)
        cuda.deviceSynchronize()

    return seconds(lambda: copies(up, down)) / max(seconds(lambda: copies(up)), seconds(lambda: copies(down)))


def overlap() -> None:
    batches = [pinned_ones(64 << 20) for _ in range(32)]

    @fusee.jit
    def compute(x: Any) -> Any:  # about as long as a copy, which is the hardest case
        return fusee.fori_loop(0, 20, lambda _, x: np.sin(x) + 1, x)

    def up(x: Any) -> Any:
        return fusee.device_put(x, "cuda", non_blocking=True)

    def down(x: Any) -> Any:
        return fusee.device_put(x, "cpu", non_blocking=True)

    there = up(batches[0])
    stages = [
        seconds(lambda f=f, x=x: [f(x) for _ in batches], 3)
        for f, x in [(up, batches[0]), (compute, there), (down, there)]
    ]
    whole = seconds(lambda: [down(compute(up(batch))) for batch in batches], 5)
    report("The same copies by plain CUDA, with no compute", f"{raw_duplex(batches):.2f}x the slower direction")
    alone = ", ".join(f"{stage * 1e3:.0f}" for stage in stages)
    report(
        "Upload, compute, download of 32 batches of 64 MiB",
        f"{whole / max(stages):.2f}x the slowest stage ({alone} ms)",
    )


def assertion(device: str) -> None:
    def checked(a: Any, b: Any) -> Any:
        fusee.device_assert(b > 0, "b must be positive")
        return a * b + a

    size = 1 << (27 if device == "cuda" else 25)
    a, b = (fusee.device_put(np.random.default_rng(n).random(size, np.float32) + 1, device) for n in range(2))
    calls = 10 if device == "cuda" else 1

    def timed(f: Callable[..., Any]) -> float:
        return seconds(lambda: [f(a, b).shape for _ in range(calls)], 5)

    plain, guarded = fusee.jit(lambda a, b: a * b + a), fusee.jit(checked)
    cost = statistics.median(timed(guarded) / timed(plain) for _ in range(15)) - 1
    report(f"A passing assertion in `a * b + a` on {device}", f"{cost:+.1%}")


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda"
    if device == "cuda":
        uploads()
        overlap()
        bandwidth()
    else:
        host_bandwidth()
    assertion(device)
