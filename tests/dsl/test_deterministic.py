"""`deterministic`: filling uninitialised arrays, and repeatable scatter-adds."""

import threading

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee

FILLS = {"f4": np.nan, "f2": np.nan, "c16": complex(np.nan, np.nan), "i1": 127, "u8": 2**64 - 1, "?": True}


@pytest.mark.parametrize("dtype", FILLS)
def test_empty_is_filled_eagerly_and_compiled(dtype, jit, backend):
    def f(x):
        partly = np.empty(3, dtype)
        partly[1] = x[0]
        return fusee.empty(3, dtype=dtype), fusee.empty_like(x), np.empty_like(x), np.ndarray(3, dtype), partly[::2]

    x = fusee.device_put(np.zeros(3, dtype), "cuda" if backend == "triton" else "cpu")
    with fusee.deterministic(fill_uninitialized=True):
        results = [*jit(f)(x), fusee.empty(3, dtype=dtype, device=x.device), fusee.empty_like(x)]
    for result in results:
        assert_same(result, np.full(result.shape, FILLS[dtype], dtype))


def test_only_the_users_empty_arrays_are_filled(lower):
    def with_temporaries(x):
        x[1:] = x[:-1] * 2
        return np.concatenate([x @ x * k for k in range(20)]).sum(), np.zeros(9)

    with fusee.deterministic():
        assert lower(with_temporaries, sample(90, 90)).stats.fills == 0
        filled = lower(lambda x: np.empty_like(x), sample(4))
    unfilled = lower(lambda x: np.empty_like(x), sample(4))
    assert (filled.stats.fills, filled.stats.kernels, "empty filled" in filled.ir) == (1, 1, True)
    assert (unfilled.stats.fills, unfilled.stats.kernels, "empty filled" in unfilled.ir) == (0, 0, False)


def test_the_mode_is_in_the_cache_key_and_is_context_local():
    f, seen = fusee.jit(lambda x: np.empty_like(x)), []
    f(sample(4))
    with fusee.deterministic():
        assert np.isnan(f(sample(4))).all()
        thread = threading.Thread(target=lambda: seen.append(f.lower(sample(4)).stats.fills))
        thread.start(), thread.join()
    with fusee.deterministic(fill_uninitialized=False):
        seen.append(f.lower(sample(4)).stats.fills)
    assert seen == [0, 0] and f.cache_info().misses == 2


@pytest.mark.gpu
def test_a_pinned_empty_is_filled_and_stays_pinned():
    with fusee.deterministic():
        x = fusee.empty((3, 4), dtype=np.float32, pinned=True)
    assert x.is_pinned and np.isnan(np.asarray(x)).all()


def test_scatter_add_is_repeatable(jit, backend):
    def f(index, values):
        total = np.zeros((7, 2), np.float32)
        np.add.at(total, index, values)
        return total

    rng, count = np.random.default_rng(0), 1_000_000 if backend == "triton" else 300
    index, values = rng.integers(-7, 7, count), rng.random((count, 2), np.float32)
    with fusee.deterministic():
        compiled = jit(f)
        runs = {np.asarray(compiled(index, values)).tobytes() for _ in range(3)}
        assert "atomic" not in fusee.jit(f, backend="triton").lower(index, values).source
    exact = np.stack([np.bincount(index % 7, column) for column in values.T], 1)
    assert len(runs) == 1
    assert_same(np.frombuffer(runs.pop(), np.float32).reshape(7, 2), exact.astype(np.float32))
