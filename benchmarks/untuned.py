"""Everyday programs, of which only kernel_density has guided a change to the compiler. Run with `--suite untuned`.

`drawn.py` makes fresh ones.
"""

import numpy as np

WORKLOADS = {}


def workload(fn):
    WORKLOADS[fn.__name__] = fn
    return fn


@workload
def adam_update(xp, data, big):
    def f(weights, gradient, first, second):
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient * gradient
        return weights - 1e-3 * first / (xp.sqrt(second) + 1e-8), first, second

    shape = (5003 if big else 1201, 4099 if big else 1013)
    return f, (data.signed(*shape), data.signed(*shape), data.signed(*shape), data.positive(*shape))


@workload
def max_pool(xp, data, big):
    def f(x):
        batch, channels, height, width = x.shape
        return xp.amax(xp.reshape(x, (batch, channels, height // 2, 2, width // 2, 2)), axis=(3, 5))

    return f, (data.signed(96 if big else 6, 48, 110, 110),)


@workload
def group_norm(xp, data, big):
    def f(x):
        centred = x - xp.mean(x, axis=(1, 3), keepdims=True)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=(1, 3), keepdims=True) + 1e-5)

    return f, (data.signed(160 if big else 10, 900, 12, 24),)


@workload
def running_drawdown(xp, data, big):
    def f(returns):
        wealth = xp.cumsum(returns, axis=1)
        return xp.amax(wealth, axis=1) - wealth[:, -1]

    return f, (data.signed(40_000 if big else 2500, 750, dtype=np.float64),)


@workload
def poisson_residual(xp, data, big):
    def f(u, source):
        residual = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1] - source[1:-1, 1:-1]
        return xp.sqrt(xp.mean(residual * residual))

    n = 5001 if big else 1201
    return f, tuple(data.signed(n, n, dtype=np.float64) for _ in range(2))


@workload
def kernel_density(xp, data, big):
    def f(grid, samples):
        distance = (grid[:, None] - samples[None, :]) / 0.1
        return xp.mean(xp.exp(-0.5 * distance * distance), axis=1)

    return f, (data.signed(3001 if big else 501), data.signed(70_001 if big else 9001))


@workload
def rotary_embedding(xp, data, big):
    def f(x, cosines, sines):
        even, odd = x[..., 0::2], x[..., 1::2]
        return xp.concatenate([even * cosines - odd * sines, even * sines + odd * cosines], axis=-1)

    return f, (data.signed(24 if big else 2, 20, 1000, 80), data.signed(1000, 40), data.signed(1000, 40))


@workload
def cross_entropy(xp, data, big):
    def f(logits, rows, labels):
        top = xp.amax(logits, axis=1)
        totals = xp.log(xp.sum(xp.exp(logits - top[:, None]), axis=1)) + top
        return xp.mean(totals - logits[rows, labels])

    n = 50_000 if big else 3000
    return f, (data.signed(n, 1000), data.indices(n, n), data.indices(1000, n))
