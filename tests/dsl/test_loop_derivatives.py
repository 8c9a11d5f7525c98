"""Reverse mode through plain Python loops and branches: its values against differences, and what it keeps."""

import math

import numpy as np
import pytest
from oracle import assert_same, assert_slopes

import fusee
from fusee import grad
from fusee.ir import reversal

GRID = np.random.default_rng(0).uniform(0.5, 1.5, (9, 9))


def newton(a):
    x = a.copy()
    while np.max(abs(x * x - a)) > 1e-13:
        x = 0.5 * (x + a / x)
    return x


def early_exit(a):
    total = 0.0
    for i, x in enumerate(a.ravel()):
        if x < 0.7:
            continue
        total = total * 0.9 + math.sin(x) * i
        if total > 90:
            break
    return total


def sweeps(a):
    worst, count = 1.0, 0
    while worst > 1e-2 and count < 50:
        worst, count = 0.0, count + 1
        for i in range(1, len(a) - 1):
            for j in range(1, len(a) - 1):
                change = 0.25 * (a[i - 1, j] * a[i + 1, j] + a[i, j - 1] + a[i, j + 1]) - a[i, j]
                if change < 0.3:
                    a[i, j] += change
                worst = max(worst, abs(change))
    return a


def factor(a):
    a = a @ a.T + np.eye(len(a))
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - low[i, :j] @ low[j, :j]
            low[i, j] = np.sqrt(rest) if i == j else rest / low[j, j]
    return low


def eliminate(a):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def shrinking(a):
    kept = a[a > 0.6]
    while kept.std() > 0.15:
        kept = kept[kept < kept.max()]
    return kept.mean() * np.median(kept)


def swapped(a):
    u, v, means = a, a.copy(), np.zeros(40)
    for step in range(40):
        v[1:-1] = u[1:-1] + 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1]) * u[1:-1]
        u, v = v, u
        means[step] = u[4].mean()
    return means


def appended(a):
    peaks, level = [], 0.0
    for x in a.ravel():
        level += x * x
        if level > 4:
            peaks.append(level)
            level = 0.1 * level
    return np.sum(np.array(peaks) ** 2)


def returned_early(a):
    for row in a:
        for x in row:
            if x > 1.42:
                return x * row.sum()
    return a.sum()


PROGRAMS = [newton, early_exit, sweeps, factor, eliminate, shrinking, swapped, appended, returned_early]


@pytest.mark.parametrize("program", PROGRAMS)
def test_slopes(program, backend):
    if backend not in ("c", "triton") and program not in (newton, returned_early):
        pytest.skip("too slow for an interpreter")
    assert_slopes(program, GRID, backend=backend, orders=1, step=1e-7, rtol=1e-5)


@pytest.mark.parametrize("program", [newton, early_exit, factor, swapped])
def test_second_derivatives(program):
    assert_slopes(program, GRID, step=1e-7, rtol=1e-4)


@pytest.mark.parametrize("program", [newton, factor, swapped])
def test_a_batch_of_gradients(program):
    gradient, batch = grad(lambda a: np.sum(program(a) ** 2)), np.stack([GRID, GRID.T * 3])
    assert_same(fusee.jit(fusee.vmap(gradient))(batch), np.stack(list(map(fusee.jit(gradient), batch))), rtol=1e-9)


def pendulum(x, steps):
    count = 0
    while count < steps[0]:
        x, count = x + 0.001 * np.sin(x[::-1]), count + 1
    return x.sum()


@pytest.mark.parametrize("steps", [0, 1, 63, 64, 65, 700, 5000])
def test_any_number_of_trips_with_few_checkpoints(steps, monkeypatch):
    monkeypatch.setattr(reversal, "USUAL_SLOTS", 8)
    want = fusee.jit(fusee.jacfwd(pendulum))(GRID[0], np.array([steps]))
    assert_same(fusee.jit(grad(pendulum))(GRID[0], np.array([steps])), want, rtol=1e-11)


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * u[1:-1, 1:-1] * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4)
        u /= u.mean()
    return np.sum(u * u)


def test_checkpoints_change_no_gradient(jit, monkeypatch):
    want = fusee.jit(grad(diffuse))(GRID, 30)
    monkeypatch.setattr(reversal, "MOST_SAVED", 6 * GRID.nbytes)
    assert_same(jit(grad(diffuse))(GRID, 30), want, rtol=1e-10)


def test_a_long_time_loop_is_checkpointed(lower):
    assert lower(grad(diffuse), np.ones((256, 256)), 10_000).stats.temp_bytes < 300e6


def test_filling_rows_saves_only_rows(lower):
    def fill(table):
        for k in range(1, len(table)):
            table[k] = np.sin(table[k - 1])
        return table[-1].sum()

    assert lower(grad(fill), np.ones((2000, 16))).stats.temp_bytes < 1e6


def test_a_step_of_an_inner_loop_touches_no_whole_array():
    def sweep(u, v):
        for i in range(1, len(u)):
            v[i] = u[i] * u[i - 1]

    def f(u):
        u, v = u.copy(), u.copy()
        for _ in range(100):
            sweep(u, v)
            u, v = v, u
        return u.sum()

    steps = fusee.jit(grad(f)).lower(np.ones(5000)).explain().splitlines()
    assert not [line for line in steps if line.startswith(" " * 15) and "5000 in parallel" in line]


def test_a_short_loop_may_draw_from_numpys_generator():
    def f(x, rng):
        for _ in range(30):
            x = x * rng.uniform(0.5, 1.5, x.shape)
        return x.sum()

    want = np.random.default_rng(0).uniform(0.5, 1.5, (30, 9)).prod(0)
    assert_same(fusee.jit(grad(f))(GRID[0], np.random.default_rng(0)), want)


def test_the_medians_of_moving_windows():
    def f(a):
        return sum(np.median(a[max(i - 2, 0) : i + 3], axis=0) ** i for i in np.arange(3)) + np.median(a[a > 1])

    assert_slopes(f, GRID)


def test_a_check_in_a_loop_still_raises(jit):
    def f(a):
        while a.sum() < 1000:
            if a[0, 0] > 3:
                raise ValueError("too large")
            a = a * a + 1
        return a.sum()

    with pytest.raises(ValueError, match="too large"):
        np.asarray(jit(grad(f))(GRID[:2, :2]))
