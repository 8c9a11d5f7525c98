"""Runs jitted functions over the blocks of a Dask array, on a cluster of local processes."""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import fusee

STEPS = 4


def energy(x):
    return np.log1p(x**2).sum()


force = fusee.jit(fusee.grad(energy))


@fusee.jit
def diffuse(u):
    """Each step spoils one more ring of a block's edge, so the blocks overlap by STEPS."""
    u = u.copy()
    for _ in range(STEPS):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def thread_count():
    from fusee.runtime import support  # internal: only to show that the workers keep to one core each

    return support.thread_count()


def main():
    field = np.random.default_rng(0).random((256, 256))
    blocks = da.from_array(field, chunks=64)
    # `meta` tells Dask the result's type, which it would otherwise find by calling the function on an empty array.
    meta = np.empty((0, 0))
    forces = blocks.map_blocks(force, meta=meta)
    smooth = blocks.map_overlap(diffuse, depth=STEPS, boundary="periodic", meta=meta)

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        forces, smooth = da.compute(forces, smooth)
        print("fusee's threads in each worker:", list(client.run(thread_count).values()))

    np.testing.assert_allclose(forces, 2 * field / (1 + field**2), rtol=1e-14)
    whole = diffuse.__wrapped__(np.pad(field, STEPS, mode="wrap"))
    np.testing.assert_array_equal(smooth, whole[STEPS:-STEPS, STEPS:-STEPS])
    print("Both results match NumPy.")


if __name__ == "__main__":
    main()
