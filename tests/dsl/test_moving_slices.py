"""Slices whose bounds are known only when the program runs."""

import itertools

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee
from fusee import fori_loop


def each_row(function, rows=7):
    def program(a, x):
        def trip(i, _):
            out[i] = function(a, x, i)

        out = np.zeros(rows, a.dtype)
        fori_loop(0, rows, trip, None)
        return out

    return program


READS = {
    "triangle": lambda a, x, i: a[i, :i] @ x[:i],
    "upper": lambda a, x, i: np.dot(a[i, i + 1 :], x[i + 1 :]),
    "column": lambda a, x, i: (a[i:, i] ** 2).sum(),
    "window": lambda a, x, i: x[i : i + 3].sum(),
    "clamped window": lambda a, x, i: x[np.maximum(i - 2, 0) : i + 3].mean(),
    "negative start": lambda a, x, i: x[i - 3 :].sum() + x[: i - 3].prod(),
    "backwards": lambda a, x, i: x[i::-1] @ a[0, : i + 1],
    "strided": lambda a, x, i: x[i::2].max() + x[-1:i:-3].sum(),
    "traced step": lambda a, x, i: x[:: i + 1].sum() + x[:: 2 * i - 5][0],
    "block": lambda a, x, i: (a[:i, :i] @ x[:i]).sum() + (x[i:] @ a[i:, :3]).sum(),
    "matrices": lambda a, x, i: (a[:i, i:] @ a[i:, :i].T.T).sum(),
    "outer": lambda a, x, i: np.outer(x[:i], x[i:]).sum(0).sum(),
    "statistics": lambda a, x, i: x[: i + 1].std() + np.linalg.norm(a[i, i:]) + np.ptp(x[i:]),
    "argmax": lambda a, x, i: np.argmax(np.abs(a[i:, i])) + 10 * a[: i + 1, : i + 2].argmin(),
    "slice of a slice": lambda a, x, i: x[i:][1:-1][::2].sum() + x[: i + 1][-1] + a[i:, :2][0, 1],
    "where": lambda a, x, i: np.where(x[:i] > 0, a[i, :i], 2.0).sum() + np.count_nonzero(x[i:] < 0),
    "running": lambda a, x, i: np.cumsum(x[i:])[-1] + np.diff(x[:i]).sum(),
    "stretched": lambda a, x, i: (x[i : i + 1] * a[0]).sum() + (x[6:][: i + 1] + x[i:]).sum(),
    "size": lambda a, x, i: a[:i, i:].size + x[i::2].shape[0],
    "indices": lambda a, x, i: x[(a[i, :i] > 0) * 3].sum() + a[[0, 2], :i].sum(),
    "sorted": lambda a, x, i: np.sort(x[:i]) @ a[0, :i] + np.argsort(x[i:]) @ x[i:] + np.sort(a[i:, :2], 0)[0, 1],
    "median": lambda a, x, i: np.median(x[i:]) + np.median(a[: i + 1, i:], 0).sum() + np.isnan(np.median(x[:i])),
    "any": lambda a, x, i: (x[:i] > 0).all() + 2 * (x[i + 1 :] > 0).any(),
}


@pytest.mark.parametrize("name", READS)
def test_reading(name, jit):
    check(jit, each_row(READS[name]), sample(7, 7, dtype="f8"), sample(7, dtype="f8"))


def assigning(statement):
    def program(a, x):
        fori_loop(0, 7, lambda i, _: exec(statement, {"a": a, "x": x, "i": i, "np": np}), None)

    return program


WRITES = [
    "a[i, :i] = x[:i]",
    "a[i, i:] *= 2",
    "a[i + 1 :, i] /= a[i, i]; a[i + 1 :, i + 1 :] -= np.outer(a[i + 1 :, i], a[i, i + 1 :])",
    "x[i + 1 :] = x[i:-1]",
    "x[:i] += x[:i][::-1]",
    "x[i :: i + 1] = i",
    "a[:, :i] += x[:, None]",
    "a[i - 4 : i] = x",
    "a[[1, 3], i:] = x[i:]",
    "row = a[i, i:]; row[0] = 5; row[1:] -= row[:-1]",
    "np.multiply(x[:i], 3, out=a[0, :i])",
    "np.add.at(x, (a[i, :i] > 0) * 2, a[i, :i])",
    "t = x[i:] * 2; t[::2] = 1; a[i, : 7 - i] = t",
]


@pytest.mark.parametrize("statement", WRITES)
def test_writing(statement, jit):
    check(jit, assigning(statement), sample(7, 7, dtype="f8") + 3 * np.eye(7), sample(7, dtype="f8"))


@pytest.mark.parametrize("step", [1, 2, -1, -3, None])
def test_bounds_from_data_are_clamped_as_in_numpy(step, jit):
    def f(x, bounds):
        part = x[bounds[0] : bounds[1] : step or bounds[2]]
        part *= 2
        return part.size, part @ part

    compiled = jit(f)
    for bounds in itertools.product([-9, -6, -2, 0, 3, 6, 2**63 - 1], [-(2**63), -6, -1, 0, 4, 9], [-2, 3]):
        got, want = np.arange(6.0), np.arange(6.0)
        assert [float(x) for x in compiled(got, np.array(bounds))] == list(f(want, np.array(bounds))), bounds
        assert_same(got, want)
    assert compiled.cache_info().misses == 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, k: (x[: k[0]] + x[: k[1]]).sum(), ValueError, "broadcast"),
        (lambda x, k: x[: k[0]] @ x[: k[2]], ValueError, "broadcast"),
        (lambda x, k: x[k[1] : k[0]].max(), ValueError, "zero-size"),
        (lambda x, k: x[: k[0]][k[1]], IndexError, "index 3"),
        (lambda x, k: x[k[1] : k[0]][0], IndexError, "index 0"),
        (lambda x, k: x[:: k[2] - 1].sum(), ValueError, "step cannot be zero"),
        (lambda x, k: np.roll(x[k[1] : k[1] + 3], 1), ValueError, "runs past the end"),
    ],
)
def test_errors_at_run_time(function, error, message, jit):
    with pytest.raises(error, match=message):
        np.asarray(jit(function)(sample(5), np.array([2, 3, 1])))


def test_a_window_that_fits_is_an_ordinary_array(jit):
    def f(x, k):
        medians = fusee.scan(lambda i, _: (i + 1, None), 0, length=1)[0] * np.zeros(5)
        fori_loop(0, 5, lambda i, _: medians.__setitem__(i, np.median(x[i : i + 3])), None)
        return medians, np.sort(x[k[0] : k[0] + 3])

    check(jit, f, sample(7, dtype="f8"), np.array([2]))


def test_python_cannot_have_the_length():
    with pytest.raises(fusee.UnsupportedError, match="length of an array"):
        fusee.jit(lambda x, k: np.unstack(x[: k[0]]))(sample(5), np.array([2]))


def test_derivatives_and_vmap(jit):
    program = each_row(lambda a, x, i: (x[0] * np.log(a[i, :i]) / x[:i]).sum())
    a, x = np.tril(sample(7, 7, dtype="f8") ** 2 + 1, -1), sample(7, dtype="f8") + 3  # a is zero outside the slices

    def masked(a, x):
        return (x[0] * np.log(np.where(np.tri(7, k=-1), a, 1)) / x).sum()

    got = jit(fusee.grad(lambda a, x: program(a, x).sum(), (0, 1)))(a, x)
    for own, wanted in zip(got, fusee.grad(masked, (0, 1))(a, x)):
        assert_same(own, wanted)
    lengths = np.array([0, 3, 9, -2])
    sums = jit(fusee.vmap(lambda n: x_of(n, x)))(lengths)
    assert_same(sums, np.array([x[:n] @ x[:n] for n in lengths]))


def x_of(n, x):
    part = fusee.asarray(x)[:n]
    return part @ part
