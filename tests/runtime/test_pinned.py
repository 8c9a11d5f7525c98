"""Pinned memory that a compiled function allocates."""

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee

gpu = pytest.mark.gpu


def download(x):
    doubled = fusee.device_put(x * 2, "cpu", non_blocking=True)
    out = fusee.empty(x.shape, dtype=x.dtype, pinned=True)
    out[...] = doubled
    return out


def download_rows(x):
    out = fusee.empty((3, *x.shape), dtype=x.dtype, pinned=True)
    for row in range(2):
        out[row] = fusee.device_put(x + row, "cpu", non_blocking=True)
    return out


def blank():
    return fusee.empty((4, 4), dtype=np.float32, device="cpu", pinned=True)


def test_it_lowers_with_no_gpu():
    lowered = fusee.jit(download, backend="triton").lower(sample(8))
    assert "empty pinned=True" in lowered.ir and "non_blocking=True" in lowered.ir
    assert "32 pinned bytes" in lowered.explain()
    assert (lowered.stats.kernels, lowered.stats.copies, lowered.stats.transfers) == (1, 0, 2)
    assert fusee.jit(download_rows, backend="triton").lower(sample(8)).stats.copies == 0
    with fusee.deterministic():
        lowered = fusee.jit(blank).lower()
    assert "empty filled pinned=True" in lowered.ir and lowered.stats.fills == 1
    lowered.compile()


def test_it_is_refused_where_nothing_can_pin(tmp_path):
    def staged(x):
        out = fusee.empty(x.shape, pinned=True)
        out[...] = x
        return out

    with pytest.raises(ValueError, match="pinned"):
        fusee.jit(staged, backend="numpy")(sample(3))
    with pytest.raises(fusee.UnsupportedError, match="pinned"):
        fusee.export(staged, sample(3), path=tmp_path)


@gpu
@pytest.mark.parametrize("device", [None, "cuda"])
def test_it_is_returned_pinned_and_filled(device):
    assert fusee.jit(blank, device=device)().is_pinned
    with fusee.deterministic():
        x = fusee.jit(blank, device=device)()
    assert x.is_pinned and x.device == "cpu" and np.isnan(np.asarray(x)).all()


@gpu
@pytest.mark.parametrize("fills", [False, True])
def test_it_is_the_target_of_a_copy_that_nothing_waits_for(stall, fills):
    x = fusee.device_put(sample(1000), "cuda")
    with fusee.deterministic(fill_uninitialized=fills):
        for function, want in [(download, sample(1000) * 2), (download_rows, sample(1000) + np.float32([[0], [1]]))]:
            f = fusee.jit(function)
            [f(x).block_until_ready() for _ in range(2)]
            stall()
            out = f(x)
            assert out.is_pinned and not out.is_ready()
            assert_same(np.asarray(out)[: len(want)], want)
    assert not fills or np.isnan(np.asarray(out)[2]).all()


@gpu
def test_it_stays_pinned_through_writes_and_views(stall):
    @fusee.jit
    def f(x):
        out, nothing = fusee.empty(x.shape, dtype=x.dtype, pinned=True), fusee.empty(0, pinned=True)
        assert out.is_pinned and out[1:].is_pinned and not (x + 1).is_pinned
        nothing[...] = 1
        out[...] = x * 2
        before = out.copy()
        out[::2] = fusee.device_put(x[::2], "cpu", non_blocking=True)
        out += 1
        return out[1:], before, nothing

    x, want = fusee.device_put(sample(9), "cuda"), sample(9) * np.float32([1, 2] * 5)[:9] + 1
    for _ in range(2):
        stall()
        out, before, nothing = f(x)
        assert out.is_pinned and nothing.is_pinned
        assert_same(out, want[1:])
        assert_same(before, sample(9) * 2)


@gpu
def test_it_stages_uploads_that_it_outlives():
    @fusee.jit
    def f(x):
        staging, sent = fusee.empty(x.shape, dtype=x.dtype, pinned=True), []
        for step in range(3):
            staging[...] = x + step
            sent.append(fusee.device_put(staging, "cuda", non_blocking=True))
        return sent

    x = np.zeros(20_000_000, np.float32)
    calls = [f(x + 10 * call) for call in range(3)]
    assert [[(y.min().item(), y.max().item()) for y in sent] for sent in calls] == [
        [(10 * call + step,) * 2 for step in range(3)] for call in range(3)
    ]
