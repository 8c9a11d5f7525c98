"""A product with a vector computes its matrix as it goes."""

import numpy as np
import pytest
from oracle import check, sample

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
