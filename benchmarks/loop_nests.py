"""Loop nests, each as fusee's control flow and as the same algorithm in plain Python for Numba.

NESTS maps a name to make(rng, scale), which returns (nest, plain, args). Several write into their arguments.
"""

import numpy as np

from fusee import cond, fori_loop, while_loop

NESTS = {}


def nest(function, plain):
    def register(inputs):
        NESTS[function.__name__] = lambda rng, scale: (function, plain, inputs(rng, scale))
        return inputs

    return register


def each(lower, upper):
    """Runs the decorated body for each i in range(lower, upper)."""
    return lambda body: fori_loop(lower, upper, lambda i, _: body(i), None)


def recurrence(x, a, b):
    out = np.empty_like(x)

    def step(i, state):
        out[i] = state = a * state + b * x[i] * x[i] + 1e-3
        return state

    return out, fori_loop(0, len(x), step, 0.0)


def plain_recurrence(x, a, b):
    out, state = np.empty_like(x), 0.0
    for i in range(len(x)):
        out[i] = state = a * state + b * x[i] * x[i] + 1e-3
    return out, state


@nest(recurrence, plain_recurrence)
def _(rng, scale):
    return rng.standard_normal(int(1e6 * scale**2)), 0.9, 0.05


def gauss_seidel(u, source, fixed):
    def relax(j, i):
        u[j, i] = 0.25 * (u[j - 1, i] + u[j + 1, i] + u[j, i - 1] + u[j, i + 1] + source[j, i])

    @each(0, 20)
    def sweep(_):
        @each(1, u.shape[0] - 1)
        def row(j):
            fori_loop(1, u.shape[1] - 1, lambda i, _: cond(fixed[j, i], lambda: None, lambda: relax(j, i)), None)


def plain_gauss_seidel(u, source, fixed):
    for _ in range(20):
        for j in range(1, u.shape[0] - 1):
            for i in range(1, u.shape[1] - 1):
                if not fixed[j, i]:
                    u[j, i] = 0.25 * (u[j - 1, i] + u[j + 1, i] + u[j, i - 1] + u[j, i + 1] + source[j, i])


@nest(gauss_seidel, plain_gauss_seidel)
def _(rng, scale):
    shape = (int(200 * scale),) * 2
    return np.zeros(shape), rng.standard_normal(shape), rng.random(shape) < 0.05


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)

    @each(1, len(a) + 1)
    def row(i):
        @each(1, len(b) + 1)
        def cell(j):
            edit = np.minimum(table[i - 1, j], table[i, j - 1]) + 1
            table[i, j] = np.minimum(edit, table[i - 1, j - 1] + (a[i - 1] != b[j - 1]))

    return table[-1, -1]


def plain_edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0] = np.arange(len(a) + 1)
    table[0] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            edit = min(table[i - 1, j], table[i, j - 1]) + 1
            table[i, j] = min(edit, table[i - 1, j - 1] + (a[i - 1] != b[j - 1]))
    return table[-1, -1]


@nest(edit_distance, plain_edit_distance)
def _(rng, scale):
    return rng.integers(0, 4, int(1200 * scale), np.uint8), rng.integers(0, 4, int(1300 * scale), np.uint8)


def triangular_solve(lower, b):
    x = np.zeros_like(b)

    @each(0, len(b))
    def row(i):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]

    return x


def plain_triangular_solve(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def positive_definite(rng, scale):
    a = rng.standard_normal((int(300 * scale),) * 2)
    return a @ a.T + len(a) * np.eye(len(a))


@nest(triangular_solve, plain_triangular_solve)
def _(rng, scale):
    a = positive_definite(rng, scale)
    return np.tril(a), rng.standard_normal(len(a))


def cholesky(a):
    low = np.zeros_like(a)

    @each(0, len(a))
    def row(i):
        @each(0, i)
        def element(j):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]

        low[i, i] = np.sqrt(a[i, i] - low[i, :i] @ low[i, :i])

    return low


def plain_cholesky(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        low[i, i] = np.sqrt(a[i, i] - low[i, :i] @ low[i, :i])
    return low


@nest(cholesky, plain_cholesky)
def _(rng, scale):
    return (positive_definite(rng, scale),)


def lu(a):
    @each(0, len(a))
    def column(k):
        @each(k + 1, len(a))
        def row(i):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]


def plain_lu(a):
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]


@nest(lu, plain_lu)
def _(rng, scale):
    return (positive_definite(rng, scale),)


def escape_time(xs, ys):
    counts = np.empty((len(ys), len(xs)), np.int32)

    @each(0, len(ys))
    def row(j):
        @each(0, len(xs))
        def point(i):
            def step(state):
                n, x, y = state
                return n + 1, x * x - y * y + xs[i], 2 * x * y + ys[j]

            counts[j, i] = while_loop(lambda s: (s[0] < 200) & (s[1] * s[1] + s[2] * s[2] <= 4), step, (0, 0.0, 0.0))[0]

    return counts


def plain_escape_time(xs, ys):
    counts = np.empty((len(ys), len(xs)), np.int32)
    for j in range(len(ys)):
        for i in range(len(xs)):
            n, x, y = 0, 0.0, 0.0
            while n < 200 and x * x + y * y <= 4:
                n, x, y = n + 1, x * x - y * y + xs[i], 2 * x * y + ys[j]
            counts[j, i] = n
    return counts


@nest(escape_time, plain_escape_time)
def _(rng, scale):
    return np.linspace(-2, 1, int(512 * scale)), np.linspace(-1.5, 1.5, int(512 * scale))


def csr_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)

    @each(0, len(y))
    def row(i):
        y[i] = fori_loop(starts[i], starts[i + 1], lambda k, total: total + values[k] * x[columns[k]], 0.0)

    return y


def plain_csr_product(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total
    return y


@nest(csr_product, plain_csr_product)
def _(rng, scale):
    rows = int(62_500 * scale**2)
    starts = np.concatenate([[0], np.cumsum(rng.poisson(16, rows))])
    return starts, rng.integers(0, rows, starts[-1]), rng.standard_normal(starts[-1]), rng.standard_normal(rows)


def kalman_filter(readings, motion, sensor, drift, noise):
    track = np.empty((len(readings), len(motion)))

    def step(t, state):
        mean, cov = motion @ state[0], motion @ state[1] @ motion.T + drift
        gain = cov @ sensor.T @ np.linalg.inv(sensor @ cov @ sensor.T + noise)
        track[t] = mean = mean + gain @ (readings[t] - sensor @ mean)
        return mean, cov - gain @ sensor @ cov

    fori_loop(0, len(readings), step, (np.zeros(len(motion)), np.eye(len(motion))))
    return track


def plain_kalman_filter(readings, motion, sensor, drift, noise):
    track, mean, cov = np.empty((len(readings), len(motion))), np.zeros(len(motion)), np.eye(len(motion))
    for t in range(len(readings)):
        mean, cov = motion @ mean, motion @ cov @ motion.T + drift
        gain = cov @ sensor.T @ np.linalg.inv(sensor @ cov @ sensor.T + noise)
        track[t] = mean = mean + gain @ (readings[t] - sensor @ mean)
        cov = cov - gain @ sensor @ cov
    return track


@nest(kalman_filter, plain_kalman_filter)
def _(rng, scale):
    readings = rng.standard_normal((int(10_000 * scale**2), 4)).cumsum(axis=0)
    return readings, np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(4) + 0.2 * np.eye(4, k=-1), 0.01 * np.eye(4), np.eye(4)


def diffused(u):
    inner = u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    new = u.copy()
    new[1:-1, 1:-1] = inner
    return new


def stencil(u):
    return fori_loop(0, 40, lambda _, u: diffused(u), u)


def unrolled_stencil(u):
    for _ in range(40):
        u = diffused(u)
    return u


@nest(stencil, unrolled_stencil)
def _(rng, scale):
    return (rng.standard_normal((int(700 * scale),) * 2),)
