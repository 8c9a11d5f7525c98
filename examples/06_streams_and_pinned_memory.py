"""Overlap uploads, kernels and downloads with pinned memory and non-blocking copies. Needs a GPU."""

import sys
import time

import numpy as np

import fusee


@fusee.jit
def work(x):
    return np.tanh(x) * 2


def pipeline(batches):
    """A plain loop. Each line only queues work, so one batch goes up while another comes down."""
    results = []
    for batch in batches:
        on_gpu = fusee.device_put(batch, "cuda", non_blocking=True)
        results.append(fusee.device_put(work(on_gpu), "cpu", non_blocking=True))
    return results


try:
    batches = [fusee.empty(1 << 22, dtype=np.float32, pinned=True) for _ in range(8)]
except fusee.DeviceError:
    sys.exit("This example needs an NVIDIA GPU and fusee's cuda12 or cuda13 extra, and no GPU is available.")
for number, batch in enumerate(batches):
    batch[...] = number / 8

pipeline(batches)  # compiles, and fills the pool of pinned memory
fusee.synchronize()

start = time.perf_counter()
results = pipeline(batches)
queued = time.perf_counter()
fusee.synchronize()
print(f"queued in {(queued - start) * 1e3:.2f} ms, finished in {(time.perf_counter() - start) * 1e3:.2f} ms")
for number, result in enumerate(results):
    assert result.is_pinned
    np.testing.assert_allclose(np.asarray(result), 2 * np.tanh(number / 8), rtol=1e-6)

# Arrays pass between streams with no waiting on your part: events order their uses.
with fusee.Stream():
    first = work(fusee.device_put(batches[1], "cuda", non_blocking=True))
with fusee.Stream():
    second = work(first)
np.testing.assert_allclose(np.asarray(second), 2 * np.tanh(2 * np.tanh(1 / 8)), rtol=1e-6)
print("Two streams agree with NumPy.")
