"""Eager GPU operations run the same few kernels, whatever the shapes."""

import copy
import operator

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee import modes
from fusee.arrays import eager
from fusee.backends import cache
from fusee.calling.jitted import Jitted

SETTINGS = eager.jitted(np.add, "cpu", "triton-interpreter")._settings


def blank(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


# For each: the function, its arguments from a maker of arrays and three extents, and the most distinct kernels.
CASES = {
    "broadcast": (np.add, lambda new, a, b, c: (new(a, b), new(b)), 2),
    "outer": (np.multiply, lambda new, a, b, c: (new(a, 1), new(b)), 2),
    "scalar": (np.multiply, lambda new, a, b, c: (new(a, b), c), 1),
    "transposed": (np.add, lambda new, a, b, c: (new(a, b), new(b, a).T), 2),
    "reshape": (np.reshape, lambda new, a, b, c: (new(a, b).T, (a, b)), 5),
    "sum": (np.sum, lambda new, a, b, c: (new(a, b),), 6),
    "row maxima": (np.max, lambda new, a, b, c: (new(a, b), 1), 5),
    "column means": (np.mean, lambda new, a, b, c: (new(a, b), 0), 7),
    "complex means": (np.mean, lambda new, a, b, c: (new(a, b, dtype=np.complex64), 0), 9),
    "argmax": (np.argmax, lambda new, a, b, c: (new(a, b), 1), 5),
    "slice": (operator.setitem, lambda new, a, b, c: (new(a + c, 2 * b + 1), np.s_[c:, 1::2], new(a, b)), 5),
    "gather": (operator.getitem, lambda new, a, b, c: (new(a, c), np.arange(b) * 7 % a - 1), 1),
    "concatenate": (np.concatenate, lambda new, a, b, c: ([new(a, b), new(a, c)], 1), 1),
    "cumsum": (np.cumsum, lambda new, a, b, c: (new(a, b), 1), 5),
}


def random_extents(count, largest):
    rng = np.random.default_rng(count)
    return [
        (*map(int, np.exp(rng.uniform(np.log(2), np.log(largest), 2))), int(rng.integers(2, 9))) for _ in range(count)
    ]


@pytest.mark.parametrize("name", CASES)
def test_many_shapes_give_a_handful_of_programs_and_kernels(name):
    function, make, most = CASES[name]
    operation = Jitted(eager.jitted(function, "cpu", "triton-interpreter").__wrapped__, SETTINGS)
    sources = set()
    for extents in random_extents(200, 3000):
        if not operation._find(args := make(blank, *extents), {}, modes.PLAIN):
            lowered = operation.lower(*args)
            lowered.compile()
            sources |= {kernel.text for kernel in lowered._program.code.triton.values()}
    assert 1 <= len(sources) <= most
    assert operation.cache_info().misses <= 20


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def test_those_kernels_agree_with_numpy(name, backend):
    function, make, _ = CASES[name]
    compiled = eager.jitted(function, "cuda:0" if backend == "triton" else "cpu", backend)
    for extents in [*random_extents(4, 80), (1, 5, 1), (37, 70, 3), (2, 2100, 2), (3, 11003, 2)]:
        args = make(sample, *extents)
        plain = copy.deepcopy(args)
        got, want = compiled(*args), function(*plain)
        assert_same(*((args[0], plain[0]) if want is None else (got, want)), f"{extents}")


@pytest.mark.gpu
def test_operations_on_gpu_arrays_stop_compiling(monkeypatch):
    def step(x):
        x[1:] = x[:1] * 2
        return np.concatenate([x, x + x[0]]).sum(0)

    step(fusee.device_put(sample(9, 11), "cuda"))
    monkeypatch.setattr(cache, "fetch", lambda *_: pytest.fail("it went to the disk cache"))
    for shape in [(13, 6), (7, 30), (25, 19)]:
        assert_same(step(fusee.device_put(sample(*shape), "cuda")), step(sample(*shape)))
