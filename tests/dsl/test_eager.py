"""Operations on arrays outside jit, and the arrays that GPU calls return."""

import numpy as np
import pytest
from oracle import assert_same, sample, shares_memory

import fusee


@pytest.mark.gpu
def test_views_of_gpu_arguments_are_returned_as_views():
    host = sample(4, 6)
    x = fusee.device_put(host, "cuda")
    rows, transposed, copy = fusee.jit(lambda x: (x[1:3], x.T, x.copy()))(x)
    assert [shares_memory(x, result) for result in (rows, transposed, copy)] == [True, True, False]
    rows[...] = host[1:3] = 7
    assert_same(x, host)
    assert_same(transposed, host.T)


def assign_by_mask(x, n):
    x[x > 0] = x[x > 0][::-1]
    return x


def assign_each(x, n):
    x[n == 3] = x[:2] * 2
    return x


COUNTS = np.array([3, 0, 1, 3, 2])
DATA_DEPENDENT = {
    "bincount": lambda x, n: np.bincount(n, x),
    "repeat": lambda x, n: np.repeat(x, n),
    "nonzero": lambda x, n: np.nonzero(n)[0],
    "where": lambda x, n: np.where(n)[0],
    "unique": lambda x, n: np.unique(n),
    "mask": lambda x, n: x[n > 1],
    "mask and index": lambda x, n: x[:, None][n > 2, n[1:2]],
    "assign by mask": assign_by_mask,
    "assign each": assign_each,
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_a_gpu_needs_no_host_for_data_dependent_shapes(name):
    lowered = fusee.jit(DATA_DEPENDENT[name], backend="triton").lower(sample(5), COUNTS)
    assert "on the host" not in lowered.explain()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_data_dependent_shapes_work_eagerly(device):
    for name, function in {**DATA_DEPENDENT, "minlength": lambda x, n: np.bincount(n, minlength=2)}.items():
        got = function(fusee.device_put(sample(5), device), fusee.device_put(COUNTS, device))
        assert got.device == device
        assert_same(got, function(sample(5), COUNTS), name)
