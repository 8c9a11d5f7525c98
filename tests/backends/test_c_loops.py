"""The C backend's ways through memory: transposed tiles, loops whose last step goes back, and prefetches."""

import re

import numpy as np
import pytest
from accuracy import any_floats, neighbours
from oracle import check, sample

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu

EXACT = {"atol": 1e-30}  # the samples' sums are exact, but the sign of a zero depends on their order


def source(function, *args):
    return fusee.jit(function).lower(*args).source


@pytest.mark.parametrize("shape", [(64, 64), (131, 77), (17, 523)], ids=str)
@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "f8", "c16"])
def test_a_transposed_operand_goes_through_a_tile(dtype, shape):
    def f(a, b):
        return a + b.T, a[::-1] * b.T[::-1]

    args = sample(*shape, dtype=dtype), sample(*shape[::-1], dtype=dtype, seed=1)
    check(fusee.jit, f, *args)
    assert "fz_turn" in source(f, *args) or dtype == "c16"  # its parts aren't contiguous on any axis


@pytest.mark.parametrize("width", [5, 7, 10])
@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_short_rows_go_through_a_tile(dtype, width):
    def f(x, y):
        x -= x.max(1, keepdims=True)
        return (y[:, 1:] * x[:, :-1]).sum(1), x * x.min(1, keepdims=True)

    args = sample(1001, width, dtype=dtype), sample(1001, width + 3, dtype=dtype)[:, 2:-1]
    check(fusee.jit, f, *args, **EXACT)
    assert "fz_turn" in source(f, *args)


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_loads_that_share_a_long_stride_hide_it_from_the_compiler(dtype):
    def f(x, y):
        return x[:, 0] * x[:, 1], (x[::-1, 5] * x[::-1, 1000]).sum(), y + np.pad(np.diff(x[:, :41]).T, ((1, 0), (0, 0)))

    args = sample(131, 1024, dtype=dtype), sample(41, 131, dtype=dtype)
    with modes.changed(tuning=Tuning(Cpu(store_factor=100))):  # so the lanes lie along the results
        assert not re.search(r"(1024|2048) \* i\d", source(f, *args))  # gcc would take a minute
        check(fusee.jit, f, *args, **EXACT)


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4"])
def test_many_narrow_strided_stores_take_fewer_lanes(dtype):
    def f(x, y):
        for i, j in np.ndindex(4, 4):
            x[:, i, j] += y[:, j, i] * (i + j)

    args = sample(257, 4, 4, dtype=dtype), sample(257, 4, 4, dtype=dtype, seed=1)
    assert ("simdlen(16)" in source(f, *args)) == (dtype != "f4")
    check(fusee.jit, f, *args)


def test_a_tile_leaves_the_gaps_in_a_written_row_alone():
    def f(out, x):
        out[:, 1:7] = x - x.max(1, keepdims=True)
        out[:, 8::2] = (x - x.min(1, keepdims=True))[:, :4]

    check(fusee.jit, f, sample(777, 15), sample(777, 6))


@pytest.mark.parametrize("length", [5, 15, 17, 33, 100, 257, 300])
@pytest.mark.parametrize("dtype", ["i1", "f8"])
def test_points_that_a_last_step_repeats_count_once(dtype, length):
    def f(x, y, index):
        y += x
        counts = np.zeros(50, x.dtype)
        np.add.at(counts, index, x)
        return x * 3, x.sum(0), x.sum(1), (x != 0).prod(1), x.max(1), x.argmin(1), x.cumsum(0), counts

    x, y, index = (
        sample(37, length, dtype=dtype),
        sample(37, length, dtype=dtype, seed=1),
        sample(37, length, dtype="u1"),
    )
    check(fusee.jit, f, x, y, index, **EXACT)


def test_the_last_step_of_a_ragged_row_goes_back():
    assert "fz_min(done" in source(lambda x: x[:, 1:] - x[:, :-1], sample(50, 100))


@pytest.mark.parametrize("last", [-1, 20_000])
def test_gathered_rows_are_prefetched_and_still_checked(last):
    def f(table, index):
        return table[index].sum(1)

    table, index = sample(20_000, 48), np.random.default_rng(0).integers(0, 20_000, (301, 5))
    index[-1, -1] = last
    assert "FZ_PREFETCH(table" in source(f, table, index)
    if last < len(table):
        check(fusee.jit, f, table, index, **EXACT)
    else:
        with pytest.raises(IndexError):
            fusee.jit(f)(table, index)


@pytest.mark.parametrize(
    "function",
    [lambda x: np.tril(x) + np.tril(x, -1).mT, lambda x: x * x.mT, lambda x: np.where(x > 0, x * x.mT, x)],
    ids=["triangles", "product", "choice"],
)
@pytest.mark.parametrize("count", [2, 100])
def test_shuffles_of_doubles_that_gcc_gets_wrong_on_avx512(function, count):
    check(fusee.jit, function, sample(count, 4, 4, dtype=float))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fmod_is_exact_beside_whole_quotients(dtype):
    rng = np.random.default_rng(0)
    y = np.concatenate([any_floats(rng, dtype, 20_000), rng.uniform(-9, 9, 20_000).astype(dtype)])
    with np.errstate(all="ignore"):
        multiples = y * np.rint(2 ** rng.uniform(-2, 56, len(y))).astype(dtype)
        x = np.stack([multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf), y[::-1]])
    check(fusee.jit, np.fmod, x, y, rtol=0)


@pytest.mark.parametrize("shape", [(1003,), (7, 300)], ids=str)
def test_a_chain_of_slow_functions_is_cut_into_loops(shape):
    def f(x):
        fusee.device_assert(np.log1p(np.exp(x)) > 0, "softplus is positive")
        x *= np.tanh(np.log1p(np.exp(x)))

    x = sample(*shape, dtype=float)
    check(fusee.jit, f, x)
    loops = source(f, x).split("#pragma omp simd")
    assert [sum(f"fz_{name}_" in loop for name in ("exp", "log1p", "tanh")) for loop in loops[1:4]] == [1, 1, 1]


@pytest.mark.parametrize("function", [lambda x: np.roll(x, 3, 1).sum(), lambda x: x[:, 1:].sum()], ids=["roll", "cut"])
@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_lanes_never_run_across_the_parts_of_a_split_reduction(function, dtype):
    check(fusee.jit, function, sample(375_002, 8, dtype=dtype), **EXACT)


@pytest.mark.parametrize(
    ("function", "dtype", "extreme", "most_terms"),
    [
        (lambda x: x.sum(1), "i2", -(2**15), 2**16),
        (lambda x: x.sum(1), "u2", 2**16 - 1, 2**15),
        (lambda x: (x.astype(int) * x).sum(1), "u1", 255, 33025),
        (lambda x: np.where(x > 0, 1, x.astype(int) * 300 - 7).sum(1), "i1", -128, 55913),
    ],
    ids=["int16", "uint16", "squares", "choice"],
)
@pytest.mark.parametrize("extra", [0, 1])
def test_a_sum_is_narrow_only_if_no_total_can_overflow(function, dtype, extreme, most_terms, extra):
    x = np.full((64, most_terms + extra), extreme, dtype)
    check(fusee.jit, function, x)
    assert ("int32_t total" in source(function, x)) == (not extra)


def test_a_shared_sum_is_as_wide_as_its_longest_launch_needs():
    def f(x):
        return [x[:, :n].sum(1) for n in range(32_700, 32_800, 20)]

    x = np.full((64, 32_800), 2**16 - 1, np.uint16)
    check(fusee.jit, f, x)
    assert fusee.jit(f).lower(x).stats.distinct_kernels == 1


@pytest.mark.parametrize("dtype", ["?", "i1", "f4", "c8"])
def test_short_runs_are_reduced_as_columns_first(dtype):
    def f(x):
        return x.sum((0, 2, 3))

    short, long = sample(100, 60, 7, 7, dtype=dtype), sample(100, 4, 27, 27, dtype=dtype)
    check(fusee.jit, f, short, **EXACT)
    assert [fusee.jit(f).lower(x).stats.kernels for x in (short, long)] == [2, 1]


@pytest.mark.parametrize("width", [3, 13, 64, 1001])
def test_float16_converts_a_block_at_a_time(width):
    """Every float16, every tie between two, and the floats on either side of both."""

    def f(halves, singles):
        return halves[:, 1:].astype("f4"), singles[:, 1:].astype("f2"), halves * halves.max(1, keepdims=True)

    halves = np.arange(1 << 16, dtype="u2").view("f2")
    finite = np.append(halves[:0x7C00].astype("f4"), np.float32(2**16))
    singles = neighbours(np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, np.float32([np.inf])]), 1)
    args = [np.resize(x, (len(x) // width + 1, width)) for x in (halves, singles)]
    check(fusee.jit, f, *args, rtol=0, **EXACT)
    assert "fz_f16_to_f32_block" in source(f, *args) and "fz_f32_to_f16_block" in source(f, *args)
