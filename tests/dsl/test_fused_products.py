"""Products with a vector, sums inside sums, and products that use one matrix twice."""

import re

import numpy as np
import pytest
from oracle import check, sample

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu

FUSED = {
    "int8 weights": lambda w, x, y, i: ((w * 8).astype(np.int8) * y[:, None]) @ x,
    "from the left": lambda w, x, y, i: y @ np.abs(w),
    "transposed": lambda w, x, y, i: x @ np.abs(w).T,
    "gathered": lambda w, x, y, i: w[i] @ x,
    "kernel matrix": lambda w, x, y, i: np.exp(-((y[:, None] - x) ** 2)) @ x,
    "gathered stack": lambda w, x, y, i: w[:5, None, :30] @ w.reshape(3, 30, -1)[i[:5] % 3],
}
KEPT = {
    "stored": lambda w, x, y, i: w @ x,
    "used twice": lambda w, x, y, i: ((e := np.exp(w)) @ x, y @ e),
    "beside a matrix": lambda w, x, y, i: np.abs(w) @ w.T,
}


def inputs():
    return sample(90, 70, dtype="f8"), sample(70, dtype="f8"), sample(90, dtype="f8"), np.arange(90) * 7 % 90


@pytest.mark.parametrize("name", FUSED)
def test_it_agrees_with_numpy(jit, name):
    check(jit, FUSED[name], *inputs(), atol=1e-12)


@pytest.mark.parametrize("name", FUSED)
def test_the_matrix_is_not_stored(lower, name):
    stats = lower(FUSED[name], *inputs()).stats
    assert stats.library_calls == 0 and stats.temp_bytes < inputs()[0].nbytes / 8


@pytest.mark.parametrize("name", KEPT)
def test_a_matrix_that_must_be_in_memory_goes_to_the_library(lower, name):
    assert lower(KEPT[name], *inputs()).stats.library_calls


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


OVER_PAIRS = {
    "nearest": lambda x, y: distances(x, y).min(1),
    "kernel matrix": lambda x, y: np.exp(-distances(x, y) / 99) @ y[:, 0],
    "largest gap": lambda x, y: np.abs(x[:, None] - y).max(-1).sum(),
    "columns": lambda x, y: np.sqrt(distances(x, y)).min(0),
}


@pytest.mark.parametrize("terms", [17, 70])
@pytest.mark.parametrize("name", OVER_PAIRS)
def test_an_inner_sum_agrees_with_numpy(jit, name, terms):
    x, y = np.split(np.random.default_rng(0).random((300, terms)), [170])
    check(jit, OVER_PAIRS[name], x, y, atol=1e-9)


@pytest.mark.parametrize("terms", [16, 17, 100, 1500])
@pytest.mark.parametrize("name", OVER_PAIRS)
def test_an_inner_sum_of_any_length_fuses(lower, name, terms):
    assert lower(OVER_PAIRS[name], np.empty((2000, terms)), np.empty((1000, terms))).stats.temp_bytes < 2000 * 1000


TWO_PASSES = {
    "chained": lambda a, x, y: (a @ x) @ a,
    "side by side": lambda a, x, y: (a @ x, y @ a),
    "the other first": lambda a, x, y: (a.T @ y, a @ x),
    "logistic": lambda a, x, y: (a.T @ (1 / (1 + np.exp(-(z := a @ x))) - y), z.sum()),
}
SMALL_MATRICES = {"least_read_once": 0, "smallest_gram": 64, "least_gram_work": 0, "fewest_rows_read_once": 64}
SHARING = Tuning(Cpu(**SMALL_MATRICES), Gpu(**SMALL_MATRICES))


@pytest.mark.parametrize("rows", [96, 101])
@pytest.mark.parametrize("name", [*TWO_PASSES, "centred"])
def test_two_passes_agree_with_numpy(jit, name, rows):
    function = TWO_PASSES.get(name, lambda a, x, y: ((z := a @ x) - z.mean()) @ a)
    with modes.changed(tuning=SHARING):
        check(jit, function, sample(rows, 70, dtype="f8"), sample(70, dtype="f8"), sample(rows, dtype="f8"), atol=1e-9)


@pytest.mark.parametrize("name", TWO_PASSES)
def test_two_passes_read_their_matrix_once(lower, name):
    args = np.empty((16384, 2048), np.float32), np.empty(2048, np.float32), np.empty(16384, np.float32)
    steps = lower(TWO_PASSES[name], *args).explain().split("\n")
    assert sum(line.startswith("   reads") and " a (" in line for line in steps) == 1 + ("transfer" in steps[0])


def test_a_gram_matrix_is_multiplied_on_one_side_of_its_diagonal(jit):
    a = sample(70, 150, dtype="f8")
    with modes.changed(tuning=SHARING):
        check(jit, lambda a: (a.T @ a, a @ a.T + 1), a, atol=1e-9)
        explained = fusee.jit(lambda a: a.T @ a).lower(a).explain()
    multiplied = re.findall(r"matmul\n.*\n.*\n +writes \w+ \(([\d,]+) bytes", explained)
    assert 0.5 < sum(int(size.replace(",", "")) for size in multiplied) / (a.T @ a).nbytes < 0.7
