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
