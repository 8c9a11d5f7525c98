"""Programs of the same kinds as `workloads.py`, with other shapes, dtypes and axes. Run with `--suite variations`."""

import numpy as np

WORKLOADS = {}


def workload(fn):
    WORKLOADS[fn.__name__] = fn
    return fn


def _softmax(xp, x, axis):
    e = xp.exp(x - xp.amax(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


@workload
def narrow_softmax(xp, data, big):
    return (lambda x: _softmax(xp, x, -1)), (data.signed(6_000_001 if big else 400_001, 10),)


@workload
def wide_log_sum_exp(xp, data, big):
    def f(x):
        top = xp.amax(x, axis=1, keepdims=True)
        return x - top - xp.log(xp.sum(xp.exp(x - top), axis=1, keepdims=True))

    return f, (data.signed(512 if big else 40, 100_003),)


@workload
def channel_norm(xp, data, big):
    def f(x, gain):
        centred = x - xp.mean(x, axis=1, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=1, keepdims=True) + 1e-5) * gain[:, None]

    return f, (data.signed(256 if big else 16, 96, 3025), data.signed(96))


@workload
def narrow_columns(xp, data, big):
    return (lambda x: (xp.sum(x * x, axis=0), xp.amax(x, axis=0))), (data.signed(9_000_001 if big else 900_001, 7),)


@workload
def laplacian_3d(xp, data, big):
    def f(u):
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        return around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]

    n = 401 if big else 161
    return f, (data.signed(n, n, n),)


@workload
def game_of_life(xp, data, big):
    def f(ids):
        board = xp.astype(ids, xp.int8)
        for _ in range(4):
            rows = board + xp.roll(board, 1, 0) + xp.roll(board, -1, 0)
            count = rows + xp.roll(rows, 1, 1) + xp.roll(rows, -1, 1) - board
            board = xp.astype((count == 3) | ((count == 2) & (board == 1)), xp.int8)
        return board

    n = 8001 if big else 1501
    return f, (data.indices(2, n, n).astype(np.uint8),)


@workload
def periodic_reaction(xp, data, big):
    def laplacian(z):
        return xp.roll(z, 1, 0) + xp.roll(z, -1, 0) + xp.roll(z, 1, 1) + xp.roll(z, -1, 1) - 4 * z

    def f(u, v):
        for _ in range(3):
            reaction = u * v * v
            u, v = u + 0.1 * (laplacian(u) - reaction + 0.04 * (1 - u)), v + 0.05 * (laplacian(v) + reaction - 0.1 * v)
        return u, v

    n = 4099 if big else 777
    return f, tuple(data.positive(n, n, dtype=np.float64) for _ in range(2))


@workload
def nearest_centre(xp, data, big):
    def f(points, centres):
        d = points[:, None, :] - centres[None, :, :]
        return xp.amin(xp.sum(d * d, axis=-1), axis=1)

    return f, (data.signed(500_000 if big else 30_000, 16), data.signed(50, 16))


@workload
def swap_middle_axes(xp, data, big):
    return (lambda x, y: xp.swapaxes(x, 1, 2) * y), (
        data.signed(600 if big else 40, 301, 333),
        data.signed(600 if big else 40, 333, 301),
    )


@workload
def image_to_grey(xp, data, big):
    def f(image, weights):
        return xp.sum(xp.astype(image, xp.float32) * weights, axis=-1)

    n = 7001 if big else 2001
    return f, (data.indices(256, n, n, 3).astype(np.uint8), data.positive(3))


@workload
def table_lookup(xp, data, big):
    def f(table, ids, x):
        return table[ids] * xp.sin(x) + x

    n = 30_000_001 if big else 2_000_003
    return f, (data.signed(50_000), data.indices(50_000, n), data.signed(n))


@workload
def small_matmuls(xp, data, big):
    n = 200_000 if big else 10_000
    return (lambda a, b: xp.tanh(a @ b)), (data.signed(n, 12, 12), data.signed(n, 12, 12))
