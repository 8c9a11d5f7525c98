"""Dense linear algebra, stencils, convolutions and dynamic programming, as loops with a few hundred trips a level.

PROGRAMS maps a name to make(rng, scale), which returns (function, args). Scale 10 is for timing.
"""

import functools
import math

import numpy as np
from loop_programs import program as registered
from loop_programs import side

PROGRAMS = {}
program = functools.partial(registered, programs=PROGRAMS)


def squares(count, n=80):
    return lambda rng, scale: tuple(rng.standard_normal((side(n, scale),) * 2) for _ in range(count))


def positive_definite(rng, scale):
    (a,) = squares(1)(rng, scale)
    return (a @ a.T + len(a) * np.eye(len(a)),)


def product_by_elements(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total
    return c


def symmetric_update(c, a):
    for i in range(len(a)):
        for k in range(a.shape[1]):
            for j in range(i + 1):
                c[i, j] += 1.5 * a[i, k] * a[j, k]


def pivoted_lu(a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
            order[k], order[pivot] = order[pivot], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


def cholesky_by_elements(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= low[i, k] * low[j, k]
            low[i, j] = math.sqrt(rest) if i == j else rest / low[j, j]
    return low


def gram_schmidt(a):
    q, r = np.zeros_like(a), np.zeros_like(a)
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.sum(a[:, k] ** 2))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.sum(q[:, k] * a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return r


def householder(a):
    for k in range(len(a) - 1):
        v = a[k:, k].copy()
        v[0] += math.copysign(np.sqrt(np.sum(v * v)), v[0])
        v /= np.sqrt(np.sum(v * v))
        for j in range(k, len(a)):
            a[k:, j] -= 2 * v * np.sum(v * a[k:, j])


def back_substitution(upper, known):
    for i in range(len(upper) - 1, -1, -1):
        for k in range(i + 1, len(upper)):
            known[i] -= upper[i, k] * known[k]
        known[i] /= upper[i, i]


def covariance(samples):
    centred = samples - samples.sum(axis=0) / len(samples)
    result = np.empty((samples.shape[1], samples.shape[1]))
    for i in range(samples.shape[1]):
        for j in range(i, samples.shape[1]):
            result[i, j] = result[j, i] = np.sum(centred[:, i] * centred[:, j]) / (len(samples) - 1)
    return result


def jacobi_steps(u, source):
    new = u.copy()
    for _ in range(100):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + source[i, j])
        u, new = new, u
    return u.sum()


def waves_by_rows(ex, ey, hz):
    for step in range(100):
        ey[0, :] = 0.01 * step
        for i in range(1, len(hz)):
            ey[i] -= 0.5 * (hz[i] - hz[i - 1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        for i in range(len(hz) - 1):
            hz[i, :-1] -= 0.7 * (ex[i, 1:] - ex[i, :-1] + ey[i + 1, :-1] - ey[i, :-1])


def game_of_life(field):
    cells, n = (field > 0.5).astype(np.int32), len(field)
    for _ in range(20):
        after = np.empty_like(cells)
        for i in range(n):
            for j in range(n):
                around = -cells[i, j]
                for di in (-1, 0, 1):
                    for dj in (-1, 0, 1):
                        around += cells[(i + di) % n, (j + dj) % n]
                after[i, j] = 1 if around == 3 or (around == 2 and cells[i, j]) else 0
        cells = after
    return cells


def implicit_lines(u):
    n = len(u)
    upper, known = np.empty(n), np.empty(n)
    for _ in range(10):
        for i in range(n):
            upper[0], known[0] = -0.25, u[i, 0] / 2
            for j in range(1, n):
                pivot = 2 + 0.5 * upper[j - 1]
                upper[j], known[j] = -0.5 / pivot, (u[i, j] + 0.5 * known[j - 1]) / pivot
            u[i, n - 1] = known[n - 1]
            for j in range(n - 2, -1, -1):
                u[i, j] = known[j] - upper[j] * u[i, j + 1]


def blur(image, weights):
    out = np.zeros((image.shape[0] - 6, image.shape[1] - 6))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            for di in range(7):
                for dj in range(7):
                    out[i, j] += image[i + di, j + dj] * weights[di, dj]
    return out


def match_template(image, pattern):
    out = np.empty((image.shape[0] - 11, image.shape[1] - 11))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = np.sum((image[i : i + 12, j : j + 12] - pattern[:12, :12]) ** 2)
    return out


def filter_rows(signals, taps):
    out = np.zeros_like(signals)
    for row in range(len(signals)):
        for t in range(signals.shape[1]):
            for k in range(min(t + 1, 100)):
                out[row, t] += taps[0, k % len(taps)] * signals[row, t - k]
    return out


def shortest_paths(lengths):
    d = np.abs(lengths)
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                if d[i, k] + d[k, j] < d[i, j]:
                    d[i, j] = d[i, k] + d[k, j]
    return d


def knapsack(table):
    values, sizes = np.abs(table[0]), (np.abs(table[1]) * 40).astype(np.int64) + 1
    best = np.zeros(20 * len(values))
    for value, size in zip(values, sizes):
        for room in range(len(best) - 1, size - 1, -1):
            best[room] = max(best[room], best[room - size] + value)
    return best


def time_warp(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(len(a)):
        for j in range(len(b)):
            gap = math.sqrt(np.sum((a[i, :8] - b[j, :8]) ** 2))
            cost[i + 1, j + 1] = gap + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


def viterbi(moves, emitted):
    scores, came_from = emitted[0].copy(), np.zeros(emitted.shape, np.int64)
    for t in range(1, len(emitted)):
        new = np.empty_like(scores)
        for state in range(len(scores)):
            routes = scores + moves[state]
            came_from[t, state] = np.argmax(routes)
            new[state] = routes[came_from[t, state]] + emitted[t, state]
        scores = new
    path = np.empty(len(emitted), np.int64)
    path[-1] = np.argmax(scores)
    for t in range(len(emitted) - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path


def matrix_chain(table):
    sizes, n = np.abs(table[0]) + 1, len(table) - 1
    cost = np.zeros((n, n))
    for length in range(1, n):
        for i in range(n - length):
            j, least = i + length, np.inf
            for k in range(i, j):
                least = min(least, cost[i, k] + cost[k + 1, j] + sizes[i] * sizes[k + 1] * sizes[j + 1])
            cost[i, j] = least
    return cost[0, n - 1]


for _function in (pivoted_lu, gram_schmidt, householder, covariance, game_of_life, implicit_lines):
    program(_function)(squares(1))
for _function in (shortest_paths, knapsack, matrix_chain):
    program(_function)(squares(1))
for _function in (product_by_elements, symmetric_update, jacobi_steps, blur, match_template, filter_rows):
    program(_function)(squares(2))
for _function in (time_warp, viterbi):
    program(_function)(squares(2))
program(waves_by_rows)(squares(3))
program(cholesky_by_elements)(positive_definite)
program(back_substitution)(lambda rng, scale: (*positive_definite(rng, scale), *squares(1)(rng, scale)))
