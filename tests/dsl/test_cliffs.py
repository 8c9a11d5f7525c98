"""Programs that once did needless work, or made code that was slow to compile."""

import functools

import numpy as np
import pytest
from oracle import check, check_calls, sample

import fusee
from fusee import modes
from fusee.ir.kernel import networks
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu


@pytest.mark.parametrize("place", [0, 700, 70_000, 299_999, None])
def test_any_and_all_stop_only_once_decided(place, jit):
    x = np.zeros(300_000, bool)
    x[place : place and place + 1 or 1] = place is not None
    check(jit, lambda x: (x.any(), (~x).all(), x.all(), x.reshape(3, -1).any(1)), x)


@pytest.mark.parametrize("density", [0, 0.001, 0.1])
def test_a_masked_sum_skips_only_empty_strips(density, jit):
    x, mask = sample(20_011, dtype=np.float64), np.random.default_rng(0).random(20_011) < density
    check(jit, lambda x, mask: (x[mask].sum(), x.max(where=mask, initial=-9)), np.where(mask, x, np.nan), mask)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4"])
def test_integers_divide_exactly_beside_multiples(dtype, jit):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    b = (rng.integers(limits.min, limits.max, 3000, endpoint=True) >> rng.integers(0, limits.bits, 3000)).astype(dtype)
    a = (np.array([[limits.max], [limits.min], [limits.max // 3]]) // np.maximum(abs(b.astype(int)), 1) * b).astype(
        dtype
    )
    check(jit, lambda a, b: (a // b, a % b, (a - 1) // b, a // b[7]), a, b)


@pytest.mark.parametrize("fast_math", [False, True])
def test_every_pair_of_bytes_divides_exactly(fast_math):
    a, b = np.arange(256, dtype="u1"), np.arange(1, 256, dtype="u1")
    jit = functools.partial(fusee.jit, fast_math=fast_math)
    check(jit, lambda a, b: (*np.divmod(a[:, None], b), *np.divmod(a, b[:, None])), a, b)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_long_filter_overhangs_in_parts(mode):
    check(
        fusee.jit, lambda a, v: np.correlate(a, v, mode), sample(2300, dtype="f8"), sample(2101, dtype="f8"), atol=1e-9
    )


def test_a_tall_fit(jit):
    a, b = sample(60, 4, dtype="f8"), sample(60, 2, dtype="f8")
    a[:, 3] = a[:, 0]
    check(jit, lambda a, b: (np.linalg.lstsq(a, b)[0], np.linalg.lstsq(a[:, :3], b)[1]), a, b, atol=1e-12)


def test_a_list_of_floats_may_gain_an_int(jit):
    calls = [([1.0, 2.5],), ([3.0, 4.0],), ([1, 2],), ([1.5, 2],)]
    check_calls(lambda: (lambda values: np.array(values) * 2, calls), jit)


@pytest.mark.parametrize("length", [5, 9, 13, 17])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_sums_over_many_short_rows(length, dtype, jit):
    check(jit, lambda x: (x[1:, 1:].sum(), x[1:, 1:].min()), sample(300, length + 1, dtype=dtype))


def test_a_sum_over_a_cube_is_split_along_several_axes():
    lowered = fusee.jit(lambda u: (u[1:-1, 1:-1, 1:-1] ** 2).sum(), backend="triton").lower(np.empty((300,) * 3, "f4"))
    first = lowered._program.plan.launches[0].kernel
    assert np.prod([axis.extent for axis in first.parallel]) > 1000


LONG_SOURCES = {
    "rolls": (
        lambda x: np.max([np.roll(x, (i, j), (0, 1)) for i in range(15) for j in range(15)], 0),
        np.ones((200, 200)),
    ),
    "complex powers": (lambda z: functools.reduce(lambda y, _: y**1.1 + z, range(30), z), np.ones(64, complex)),
    "rank 20": (lambda x: x + x.T, np.ones((2,) * 20)),
}


@pytest.mark.parametrize("name", LONG_SOURCES)
def test_repetition_makes_little_code(name):
    function, x = LONG_SOURCES[name]
    assert fusee.jit(function).lower(x).source.count("\n") < 2500


@pytest.mark.parametrize("place", [0, 1023, 1024, 139_300, 140_000])
def test_a_long_argmax_finds_the_first(place, jit):
    x = sample(2, 140_001)
    x[0, place:], x[1, place::7] = 3, np.nan
    check(jit, lambda x: (x.argmax(1), (-x[0]).argmin(), x.T.argmax(0, keepdims=True)), x)


def test_one_index_for_many_rows(jit):
    x, index = sample(3000, 90, dtype="i2"), sample(100, dtype="i8")
    check_calls(lambda: (lambda x, index: x[:, index], [(x, index), (x, index + 60)]), jit)


def test_all_pairs_with_many_rows(jit):
    check(jit, lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1), sample(66_000, 2), sample(6, 2))


@pytest.mark.parametrize("width", [3, 17, 510])
@pytest.mark.parametrize("peak", [9, np.nan])
def test_an_argmax_over_many_rows_finds_the_first(jit, peak, width):
    def f(x, bias):
        return (x + bias).argmax(), (-x).T.argmin(keepdims=True), x[::-1].argmax()

    x = np.zeros((66_300 // width, 2, width), "f4")
    x[[77, 77, 100], [1, 1, 0], [1, 2, 0]] = peak
    check(jit, f, x, np.arange(width, dtype="f4") // 3 % 2)
    source = fusee.jit(lambda x, bias: (x + bias).argmax()).lower(x, x[0, 0].copy()).source
    assert f"% {width};" not in source


@pytest.mark.parametrize("width", [6, 10, 13])
def test_rows_that_fill_only_part_of_a_vector_lie_across_the_lanes(width):
    lowered = fusee.jit(lambda x: x / np.sqrt((x * x).sum(1, keepdims=True))).lower(np.ones((50_000, width), "f4"))
    (kernel,) = lowered._program.code.c.values()
    assert not kernel.tiling.vector.reduced


def test_a_sum_down_a_few_strided_columns_is_split(lower):
    assert lower(lambda x: x[:, ::2].sum(0), np.ones((40_000, 17))).stats.kernels == 2


@pytest.fixture
def short_stacks_are_many():
    with modes.changed(tuning=Tuning(Cpu(many_results=64), Gpu(many_results=64))):
        yield


def stats_of(function, *args):
    return [fusee.jit(function, backend=backend).lower(*args).stats for backend in ("c", "triton")]


def with_specials(*shape, dtype):
    x = sample(*shape, dtype=dtype)
    if x.dtype.kind == "f":
        specials = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal]
    else:
        specials = [0, 1] if x.dtype == bool else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(specials, dtype), shape), x)


@pytest.mark.parametrize("length", range(2, 33))
def test_a_network_sorts_rows_of_every_length(length):
    rows = list(np.random.default_rng(0).integers(0, 2, (length, 20_000)) if length > 14 else np.indices([2] * length))
    want = np.sort(rows, 0)
    for a, b in networks._exchanges(range(length)):
        rows[a], rows[b] = np.minimum(rows[a], rows[b]), np.maximum(rows[a], rows[b])
    np.testing.assert_array_equal(rows, want)


@pytest.mark.usefixtures("short_stacks_are_many")
@pytest.mark.parametrize(
    ("dtype", "length"), [("?", 3), ("u1", 8), ("i4", 2), ("u8", 5), ("f2", 4), ("f4", 7), ("f8", 6)]
)
def test_many_short_rows_are_sorted_in_a_kernel(jit, dtype, length):
    def f(x):
        return np.sort(x), np.sort(x.T, 0), np.argsort(x, stable=True), np.partition(x, 1)[:, 1], np.median(x, 1)

    x = with_specials(300, length, dtype=dtype)
    for got, want in zip(jit(f)(x), np.errstate(all="ignore")(f)(x)):
        np.testing.assert_array_equal(np.asarray(got), want, strict=True)  # either zero may come first
    assert all(each.library_calls == 0 for each in stats_of(lambda x: (np.sort(x), np.argsort(x)), x))


@pytest.mark.usefixtures("short_stacks_are_many")
def test_a_stable_sort_keeps_the_order_of_zeros(jit):
    check(jit, lambda x: np.signbit(np.sort(x, stable=True)), np.tile([0.0, -0.0, 0.0], (100, 1)))


@pytest.mark.usefixtures("short_stacks_are_many")
@pytest.mark.parametrize("reduce", [np.max, np.mean, np.median])
def test_a_stack_that_is_only_combined_is_not_stored(jit, reduce):
    def f(x):
        return reduce(np.stack([x[i : i + 20, j : j + 30] for i in range(3) for j in range(3)]), 0)

    x = sample(22, 32)
    check(jit, f, x)
    assert all((each.kernels, each.library_calls, each.temp_bytes) == (1, 0, 0) for each in stats_of(f, x))


@pytest.mark.usefixtures("short_stacks_are_many")
@pytest.mark.parametrize("side", [1, 2, 4])
def test_many_tiny_matrices_need_no_library(side, monkeypatch):
    monkeypatch.setattr("fusee.runtime.library.run_at", lambda *_: pytest.fail("the library ran"))
    monkeypatch.setattr("fusee.ir.plan.entries.through_entries", lambda *_: None)

    def f(a):
        return np.linalg.inv(a), np.linalg.det(a), np.linalg.solve(a, a[..., :1] + 1), np.linalg.cholesky(a @ a.mT)

    a = (sample(3, 40, side, side, dtype="f8") + 9 * np.eye(side))[..., ::-1]
    check(fusee.jit, f, a, rtol=1e-12, atol=1e-13)


@pytest.mark.usefixtures("short_stacks_are_many")
@pytest.mark.parametrize("odd", [np.arange(1, 10).reshape(3, 3), np.zeros((3, 3)), np.diag([np.inf, np.inf, 1])])
def test_the_library_judges_a_stack_with_an_odd_matrix(odd):
    def inverses_of_regular(a):
        return np.linalg.inv(a[np.linalg.det(a) != 0])

    a = np.tile(np.eye(3), (100, 1, 1))
    a[7] = odd
    for function in (np.linalg.det, np.linalg.inv, np.linalg.cholesky, inverses_of_regular):
        check_calls(lambda function=function: (function, [(a,)]), fusee.jit, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (700,), (5, 7), (9, 256), (3, 301)], ids=str)
def test_costly_work_around_a_running_total(jit, shape):
    def f(x):
        x[...] = np.cumsum(x % 0.75, -1) % 5
        return np.sqrt(np.maximum.accumulate(np.abs(x) % 3, -1) ** 2).sum(-1), np.cumsum(np.cumsum(x // 2, -1) % 7, -1)

    check(jit, f, sample(*shape, dtype="f8"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_are_exact_beside_huge_quotients(jit, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, 2000)) * 10.0 ** rng.integers(-2, 3, (2, 2000))).astype(dtype)
    x[1500::50], y[1700::60], y[1900], x[1901] = 1e30, 0, np.inf, np.nan
    check(jit, lambda x, y: (np.fmod(x, y), x % y, 7.3 % y, x % 0.1), x, y, rtol=0)


@pytest.mark.parametrize("exponent", [3, 4, 7, -1, -6, 99])
def test_a_whole_power_of_a_complex_number_is_multiplied_out(jit, exponent):
    z = np.array([1 + 1j, -1j, 2, -1 + 1j, 0, np.nan])
    check(jit, lambda z: z**exponent, z, rtol=0, atol=1e-300)


def test_the_inverse_of_a_complex_infinity_is_zero():
    assert fusee.jit(lambda z: z**-1)(np.array([np.inf + 0j])) == 0
