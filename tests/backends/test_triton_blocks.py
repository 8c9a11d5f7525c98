"""The Triton backend's ways through memory: joined stores, alignment hints, and each shape of a reduction's block."""

import functools

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.gpu import Gpu

EXACT = {"atol": 1e-30}  # the samples' sums are exact, but the sign of a zero depends on their order


@pytest.fixture(params=["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
def jit(request):
    return functools.partial(fusee.jit, backend=request.param)


def lower(function, *args):
    return fusee.jit(function, backend="triton").lower(*args)


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "f8"])
def test_the_parts_of_a_short_vector_are_stored_together(jit, dtype, width):
    def f(x, y):
        return np.stack([x * y, np.ones_like(x), x + y, np.broadcast_to(y[0, 0], x.shape)][:width], axis=-1)

    args = sample(3, 131, dtype=dtype), sample(3, 131, dtype=dtype, seed=1)
    check(jit, f, *args)
    lowered = lower(f, *args)
    assert lowered.source.count("tl.store") == 1
    lowered.compile()


@pytest.mark.parametrize("shape", [(2,), (1000,), (5, 256)], ids=str)
def test_complex_numbers_are_stored_whole(jit, shape):
    def f(z, w):
        z *= w

    args = sample(*shape, dtype="c8"), sample(*shape, dtype="c8", seed=1)
    check(jit, f, *args, **EXACT)
    lowered = lower(f, *args)
    assert lowered.source.count("tl.store") == 1
    lowered.compile()


def test_joined_stores_leave_the_gaps_between_them_alone(jit):
    def f(p, z, w):
        p[:, 1:4] = p[:, 1:4] / np.abs(p[:, 1:4]).max(1, keepdims=True).clip(1)
        z[::2] *= 2
        w[::-1] += z

    check(jit, f, sample(777, 5), sample(301, dtype="c16"), sample(301, dtype="c16", seed=1), **EXACT)


@pytest.mark.parametrize(
    ("function", "is_hinted"),
    [
        (lambda x, i: x[4:] + x[:-4], True),
        (lambda x, i: x[1:] + x[:-1], False),
        (lambda x, i: x[i] + x, False),
    ],
    ids=["aligned", "shifted", "gathered"],
)
def test_a_thread_takes_neighbouring_points_only_if_every_access_allows(function, is_hinted):
    (kernel,) = lower(function, sample(4096), sample(4096, dtype="u1"))._program.code.triton.values()
    assert bool(kernel.divisors) == is_hinted


@pytest.mark.parametrize(("length", "divisors"), [(1024, [8]), (1004, [4]), (1001, [])])
def test_rows_of_a_changing_length_are_still_whole_vectors(length, divisors):
    f = fusee.jit(lambda x: x / x.sum(1, keepdims=True), backend="triton")
    f.lower(sample(64, 700, dtype="f4"))
    program = f.lower(sample(64, length, dtype="f4"))._program
    (kernel,) = program.code.triton.values()
    assert [by for position, by in kernel.divisors.items() if "size" in list(kernel.signature)[position]] == divisors
    assert bool(program.miss((sample(64, length - 2, dtype="f4"),), {})) == bool(divisors)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: np.cumsum(x[x > 0]).max(),
        lambda x: x[: np.sum(x > 0)].sum(),
        lambda x: x[np.sum(x > 0) :].max(),
        lambda x: x.reshape(-1, 4)[: np.sum(x > 0) // 4].sum(0),
        lambda x: x.reshape(-1, 4)[: np.sum(x > 0) // 4].sum(),
    ],
)
def test_no_one_block_goes_through_a_long_selection(jit, function):
    kernels = lower(function, np.ones(1 << 22, "f4"))._program.code.triton
    assert all(kernel.parallel or kernel.size <= 1 << 16 for kernel in kernels)
    check(jit, function, sample(150_004, dtype="f8"))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("rows", [3, 100, 5000, 70_001])
@pytest.mark.parametrize("length", [7, 60, 200, 500, 1500, 3001, 40_001])
def test_every_block_of_a_reduction(length, rows, axis):
    def f(x):
        return x.sum(axis), x.argmax(axis)

    def in_passes(x):
        return x - x.max(axis, keepdims=True)

    shape = [min(rows, 20_000_000 // length)] * 2
    shape[axis] = length
    x = np.random.default_rng(0).integers(-9, 9, shape, np.int8).astype(np.float32)
    for function in (f, in_passes, lambda x: x.cumsum(axis)):
        check(functools.partial(fusee.jit, backend="triton"), function, x, **EXACT)


def test_a_long_scan_down_few_columns_is_done_in_blocks(jit):
    kernels = lower(lambda x: x.cumsum(1), np.empty((4, 30_000, 100), "f4"))._program.code.triton
    assert all(kernel.reduced[0].extent < 1000 for kernel in kernels if kernel.reduced)
    check(jit, lambda x: x.cumsum(1), sample(1, 2100, 17, dtype="f8"), **EXACT)


@pytest.mark.parametrize("centres", [5, 12, 16, 17])
def test_distances_to_a_few_centres_are_not_stored(jit, centres):
    def nearest(points, centres):
        return ((points[:, None] - centres) ** 2).sum(-1).min(1)

    assert lower(nearest, np.empty((100_000, 2)), np.empty((centres, 2))).stats.temp_bytes == 0
    check(jit, nearest, sample(300, 2), sample(centres, 2, seed=1), **EXACT)


def of_every_exponent(dtype, seed):
    """Each row has one sign and exponent, so that a thread's elements are all usual or all extreme."""
    bits, kept = np.dtype(f"u{np.dtype(dtype).itemsize}"), np.finfo(dtype).nmant
    fractions = np.random.default_rng(seed).integers(0, 1 << kept, (512, 2048))
    fractions[:, :4] = 0, 1, (1 << kept) - 1, (1 << kept) - 2
    return ((np.arange(512)[:, None] << kept) + fractions).astype(bits).view(dtype)


def roots_and_quotients(x, y):
    return np.sqrt(x), x / y, x / 3, x / -1e-20, x / y[:, :1], 7 / x


def test_a_threads_roots_and_quotients_share_a_branch():
    source = lower(roots_and_quotients, *np.ones((2, 512, 2048), np.float32)).source
    assert "= packed_sqrt(" in source and "= packed_divide(" in source
    assert "packed" not in lower(roots_and_quotients, *np.ones((2, 3, 5), np.float32)).source


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_roots_and_quotients_that_share_a_branch_are_exact(dtype, is_mixed):
    rng, compiled = np.random.default_rng(0), fusee.jit(roots_and_quotients, backend="triton")
    for seed in range(0, 16, 2):
        x, y = of_every_exponent(dtype, seed), rng.permutation(of_every_exponent(dtype, seed + 1))
        x = rng.permuted(x) if is_mixed else x
        with np.errstate(all="ignore"):
            for got, want in zip(compiled(x, y), roots_and_quotients(x, y)):
                assert_same(got, want, rtol=0)


def test_a_long_sum_keeps_its_small_terms_and_its_infinities(jit):
    def f(a, b):
        return np.abs(a[:, None] - b).sum(1)

    a, b = np.zeros(70, np.float32), np.full(160_000, 2**-11, np.float32)
    b[:512], a[1], a[2] = 2**15, np.inf, np.nan
    with modes.changed(tuning=Tuning(gpu=Gpu(parallelism=1))):  # so that it isn't split
        got = jit(f)(a, b)
    assert_same(got, f(a.astype(float), b.astype(float)).astype(np.float32), rtol=4 * 2**-24)


@pytest.mark.parametrize("shape", [(1500, 3, 3), (40, 5, 4)], ids=str)
def test_rows_that_are_interleaved_share_a_block(jit, shape):
    def f(x):
        return x.sum((0, 2))

    check(jit, f, sample(*shape), **EXACT)
    kernel = next(iter(lower(f, np.empty((500_000, *shape[1:]), "f4"))._program.code.triton.values()))
    assert kernel.blocks.sides[0].block >= shape[1]


@pytest.mark.parametrize(
    ("shape", "order"),
    [((7, 42, 6, 125), (3, 0, 2, 1)), ((5, 37, 8, 9, 17), (4, 3, 2, 1, 0)), ((30, 17, 81), (2, 1, 0))],
)
def test_a_transpose_joins_short_axes_into_runs(jit, shape, order):
    def f(x, y):
        return x.transpose(order) + y

    args = sample(*shape), sample(*(shape[axis] for axis in order), seed=1)
    check(jit, f, *args)
    (kernel,) = lower(f, *args)._program.code.triton.values()
    assert len(kernel.blocks.sides[1].axes) > 1 and " + y\n" in kernel.text


@pytest.mark.parametrize("shape", [(37, 50), (9, 8, 64)], ids=str)
def test_a_roll_is_one_load(jit, shape):
    def f(u):
        return sum(np.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1)) + np.roll(u, (4, 8), (0, -1))

    for dtype in ("?", "f2", "f4", "c16"):
        check(jit, f, sample(*shape, dtype=dtype), **EXACT)
    check(jit, lambda u: f(u).max(-1), sample(*shape), **EXACT)
    assert lower(f, sample(*shape)).source.count("tl.load") == 2 * len(shape) + 1
