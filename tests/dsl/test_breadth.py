"""The wider part of NumPy, compiled. Each group of calls is one program, to keep the compiles few."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import assert_same, check, check_calls, ramp, sample

import fusee

TABLE = ramp(3)
WORDS = np.array(["a", "b"])


def with_nans(dtype=np.float64):
    x = sample(4, 5, dtype=dtype)
    x[0, 1] = x[2, 0] = x[2, 4] = x[3] = np.nan
    return x


def spaced(v, lo, hi):
    return (
        *np.linspace(lo, hi, 7, retstep=True),
        np.linspace(0, 1, 11),
        np.linspace(v[0], v[1], 6, endpoint=False),
        np.linspace(v, 2.7, 5, axis=1),
        np.linspace(lo, 9, 5, dtype=np.int32),
        np.linspace(hi, 2j, 3),
        np.linspace(lo, hi, 1),
        np.linspace(lo, hi, 0),
        np.linspace(0, 5e-324, 4),
        np.mgrid[lo:hi:3j, 0:4],
        np.mgrid[0:1:5j],
        np.mgrid[1:7:2],
        *np.ogrid[0:1:0.25, 2:5],
    )


def test_evenly_spaced_values_are_exact(jit):
    check(jit, spaced, sample(3) + np.float32(0.1), -0.3, 1.7, rtol=0)


def test_new_endpoints_do_not_recompile(jit):
    f = jit(lambda lo, hi: np.linspace(lo, hi, 9))
    for lo, hi in [(0.1, 0.7), (-3.3, 1e9), (2.0, 2.0)]:
        assert_same(f(lo, hi), np.linspace(lo, hi, 9), rtol=0)
    assert f.cache_info().misses == 1


def grids(x, v, i):
    return (
        np.logspace(v[0], 2, 4),
        np.logspace(0, 2, 3, base=v * v + 1, axis=-1),
        np.geomspace(abs(v) + 1, 100, 4),
        np.geomspace(-1, -8, 3, endpoint=False),
        np.indices((2, 3)) + i[0],
        *np.indices((2, 3), np.int8, sparse=True),
        np.fromfunction(lambda r, c: r * v[0] + c, (2, 3)),
        *np.meshgrid(v, x[0]),
        *np.meshgrid(v, x[0], i, indexing="ij", sparse=True, copy=False),
        np.r_[v, 0, 1:3, 0:1:3j],
        np.r_[v, 2.5],
        np.r_["0,2", v, v],
        np.r_["1,2,0", v, v],
        np.c_[x, v],
        x[np.ix_(i, [True, False, True, False])],
        *np.unravel_index(i + 7, (3, 4)),
        *np.unravel_index(i[0], (3, 4), order="F"),
        np.ravel_multi_index((i, i + 1), (3, 4)),
        np.ravel_multi_index((i - 1, i + 5), (3, 4), ("wrap", "clip"), "F"),
        np.hanning(3) * v + np.hamming(3) + np.blackman(3) + np.bartlett(3) + np.kaiser(3, 2.0),
    )


def diagonals(x, v, i):
    square = x[:, :3]
    return (
        np.tri(3, 4, 1),
        np.tril(x, -1),
        np.triu(x[None], 1),
        np.triu(i),
        np.tril(x > 0),
        x[np.tril_indices(3, 0, 4)],
        x[np.triu_indices(3, 1)],
        x[np.tril_indices_from(x, k=-1)],
        x[np.triu_indices_from(x)],
        x[np.diag_indices(2)],
        square[np.diag_indices_from(square)],
        np.diag(v, -1),
        np.diag(x, 2),
        np.diagflat(x[:2, :2], 1),
        np.diagonal(x.reshape(2, 3, 2), -1, 1, 0),
        x.diagonal(9),
        np.trace(x, 1),
        (x > 0).trace(),
        np.vander(v, 4),
        np.vander(i, increasing=True),
    )


def views(x, v, i):
    return (
        *np.split(x, 2, axis=1),
        *np.array_split(x, 3, -1),
        *np.split(v, [1, 5]),
        *np.hsplit(v, [2]),
        *np.vsplit(x, 3),
        *np.dsplit(x[None], [3]),
        *np.unstack(x, axis=1),
        *np.unstack(i),
        *np.atleast_1d(v[0], v),
        np.atleast_2d(v),
        *np.atleast_3d(v, x),
        np.fliplr(x),
        np.flipud(v),
        *(np.rot90(x, k) for k in range(-1, 3)),
        np.rollaxis(x[None], 2),
        np.rollaxis(x[None], 0, 3),
        sliding_window_view(x, (2, 3)),
        np.lib.stride_tricks.sliding_window_view(x, 2, axis=-1),
        as_strided(x, (5, 3), (8, 4)),
    )


def joins(x, v, i):
    return (
        np.vstack([x.T, v]),
        np.hstack([v, 1, i]),
        np.hstack((x, x), dtype=np.float64),
        np.dstack([v, i]),
        np.column_stack([x, v]),
        np.append(x, 5),
        np.append(x, x[:1], axis=0),
        np.block([[x, v[:, None]], [x[0], 7]]),
        np.tile(v, (2, 2)),
        np.tile(x, 1),
        np.resize(v, (2, 4)),
        np.repeat(x, 2),
        x.repeat(1, axis=1),
        np.repeat(x, [2, 0, 9], axis=0),
        np.delete(x, 1, 1),
        np.delete(x, slice(None, None, 2)),
        np.delete(v, [True, False, True]),
        np.delete(v, []),
        np.insert(x, 1, v, axis=1),
        np.insert(x, [1], [[7], [8], [9]], axis=1),
        np.insert(v, [2, 0, 2], i),
        np.insert(i, -1, [4.5, 6]),
        np.apply_along_axis(lambda row: row[:2, None] * row, 0, x),
        np.apply_along_axis(np.sum, 1, x),
    )


def pads(x, v, i):
    return (
        np.pad(x, (2, 1), "linear_ramp", end_values=(5, -4)),
        np.pad(i, 3, "linear_ramp"),
        np.pad(x, 1, "maximum", stat_length=2),
        np.pad(v, 2, "median"),
        np.pad(i, 1, "mean", stat_length=(1, 2)),
        np.pad(x, 2, "reflect", reflect_type="odd"),
        np.pad(v, (3, 1), "symmetric", reflect_type="odd"),
    )


def calculus(x, v, i):
    places = np.cumsum(abs(x[0]) + 1)
    return (
        np.diff(x),
        np.diff(x, 2, 0, prepend=0, append=x[:1]),
        np.diff(x > 0),
        np.ediff1d(v, to_begin=9, to_end=[1, 2]),
        *np.gradient(x),
        *np.gradient(x, 0.5, places, edge_order=2),
        np.gradient(x, places, axis=1),
        np.gradient(i, [0, 2, 4]),
        np.trapezoid(x, dx=0.25),
        np.trapezoid(x, v, axis=0),
        np.unwrap(x * 4),
        np.unwrap(i * 3, period=4),
        np.polyval([2, -1, 0.5], x),
        np.polyval(v, 2),
        np.cumulative_sum(x, axis=1, include_initial=True),
        np.cumulative_prod(i + 1, dtype=np.float32, include_initial=True),
    )


def summaries(x, v, i):
    weights = abs(v) + 1
    return (
        np.ptp(x, 0),
        np.count_nonzero(i),
        np.count_nonzero(x > 0, axis=1, keepdims=True),
        *np.average(x, 0, returned=True),
        *np.average(x, 0, weights, returned=True),
        np.average(i, weights=i + 1),
        np.cov(x),
        np.cov(v, i, bias=True),
        np.cov(x, rowvar=False, fweights=i + 1, aweights=weights),
        np.cov(v, ddof=0, dtype=np.float32),
        np.corrcoef(x, x[0] * x[1]),
        np.corrcoef(x[:2] + 1j * x[1:]),
    )


def pointwise(x, v, i):
    odd = np.array([np.nan, np.inf, -np.inf, 1]) * x
    return (
        np.isclose(x, x + 1e-5),
        np.isclose(odd, odd, equal_nan=True),
        np.isclose(i, 1, atol=1),
        np.allclose(odd, odd),
        np.array_equal(odd, odd, equal_nan=True),
        np.array_equal(x, v),
        np.array_equiv(x, x[0]),
        np.isposinf(odd),
        np.isneginf(odd),
        np.isreal(i * 1j),
        np.iscomplex(i * 1j),
        np.nan_to_num(odd),
        np.nan_to_num(odd.astype(np.complex64), nan=2, posinf=3, neginf=-4),
        np.fix(x),
        np.angle(x + 1j * x[::-1], deg=True),
        np.angle(x),
        np.sinc(i * 0.3),
        np.select([x > 1, x > 0], [x, 7], -1),
        np.choose(i, [v, 5, x.T]),
        (i + 2).choose([1, 2, 3], mode="wrap"),
        np.piecewise(x, [x < -1, x > 1], [lambda t: t * t, 3, np.exp]),
    )


def others(x, v, i):
    return (
        np.amax(x, 0) - np.amin(x, 0),
        np.around(x, 1),
        np.cumprod(x, 1),
        np.clip(i, 0.5, 1, dtype=np.float32),
        np.asanyarray(v),
        np.full_like(v, i[0]) + np.ones_like(v) + np.identity(3),
        np.matmul(np.matrix_transpose(x), v) + np.linalg.matmul(v, np.linalg.matrix_transpose(x.T)),
        np.histogram_bin_edges(x, 3),
        np.fft.ifft2(x[:2]),
        (np.isscalar(v[0]), np.isscalar(v), np.iscomplexobj(v), np.isrealobj(v), np.ndim(x), *np.shape(x)),
        i.astype(np.common_type(v)),
    )


@pytest.mark.parametrize("group", [grids, diagonals, views, joins, pads, calculus, summaries, pointwise, others])
def test_group(jit, group):
    tolerance = {"rtol": 1e-5, "atol": 1e-6} if group in (calculus, summaries, others) else {}
    check(jit, group, sample(3, 4), sample(3, seed=1), np.array([2, 0, 1]), **tolerance)


def skipping_nans(x, i):
    return (
        np.nansum(x, 1),
        np.nanprod(x, 0),
        np.nancumsum(x),
        np.nancumprod(x, 1),
        np.nanmax(x, 1),
        np.nanmin(x, 1, keepdims=True, initial=0, where=x < 1),
        np.nanargmax(x, 0),
        np.nanargmin(x),
        np.nanmean(x, 1),
        np.nanvar(x, 1, ddof=3),
        np.nanstd(x),
        np.nanmax(i) + np.nanmean(i) + np.nanvar(i),
    )


def test_reductions_that_skip_nan(jit):
    check(jit, skipping_nans, with_nans(), np.arange(4))


def writes(x, y, z, i, total):
    np.fill_diagonal(x, i)
    np.fill_diagonal(x.T[:, :2], 9, wrap=True)
    np.copyto(x[0], 3)
    np.copyto(x[1:], y[:2], where=y[:2] > 0)
    np.put(y, i + 4, [7, 8])
    y.T.put(i - 20, 5, mode="wrap")
    np.put_along_axis(y, i[:, None], -1, 1)
    np.putmask(z, z > 0, [1, 2, 3, 4, 5])
    np.place(z, z < 0, y[0])
    z[0, 0] = np.inf
    np.nan_to_num(z, copy=False, posinf=6)
    np.split(z, 2, 1)[1][0] = 0
    np.trace(x[:, :, None], 0, 0, 1, None, total[:1])
    np.ptp(x, 1, total[1:])
    fusee.add(total, 1, total)


def test_functions_that_write(jit):
    check(jit, writes, sample(3, 4), sample(3, 4, seed=1), sample(3, 4, seed=2), np.array([2, 0, 1]), sample(4))


def test_results_made_from_constants_can_take_traced_values(jit):
    def f(v):
        made = np.tile(TABLE, 2), np.diag(TABLE), np.hstack([TABLE, TABLE]), np.linspace(0, 1, 3), np.pad(TABLE, 1)
        for x in made:
            x[0] = v[0] * len(np.repeat(WORDS, 2))
        return made

    check(jit, f, sample(3))


def binary_forms(x, shift):
    return *np.frexp(x), np.ldexp(x, shift), np.spacing(x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exponents_and_spacing_are_exact(jit, dtype):
    info = np.finfo(dtype)
    values = [0, -0.0, 1, -1, -3.3, np.inf, -np.inf, np.nan, info.max, info.tiny, 3 * info.smallest_subnormal]
    shifts = np.array([0, 1, -1, -2, -23, 140, -149, -1074, -1075, 2000, 2**40, -(2**62)])
    check(jit, binary_forms, np.array(values, dtype)[:, None], shifts, rtol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_divisors_and_bit_counts(jit, dtype):
    info, slowest = np.iinfo(dtype), [0, 1]
    while 2 * slowest[-1] + slowest[-2] <= info.max:  # neighbouring Pell numbers take the most steps
        slowest.append(2 * slowest[-1] + slowest[-2])
    x = np.array([0, 1, 12, 18, info.min, info.min + 2, info.max, *slowest[-2:]], dtype)
    check(jit, lambda x: (np.gcd(x[:, None], x), np.lcm(x[:, None], x), np.bitwise_count(x)), x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: np.linspace(0, x[0], -1),
        lambda x, i: np.geomspace(i[1], 4, 3),
        lambda x, i: np.split(x, 3, 1),
        lambda x, i: np.dsplit(x, 1),
        lambda x, i: np.block([x, [x]]),
        lambda x, i: np.delete(x, 4, 1),
        lambda x, i: np.insert(x, 5, 0, 1),
        lambda x, i: np.repeat(x, [1, 2], 0),
        lambda x, i: np.repeat(x, -1),
        lambda x, i: np.diagonal(i),
        lambda x, i: np.diagonal(x).fill(0),
        lambda x, i: np.rot90(x, 1, (0, 0)),
        lambda x, i: sliding_window_view(i, 4),
        lambda x, i: np.pad(x, 1, "edge", constant_values=1),
        lambda x, i: np.copyto(i, x[0, :3]),
        lambda x, i: np.put(x.copy().T, i + 10, 1),
        lambda x, i: np.choose(i, [1, 2]),
        lambda x, i: np.select([i], [i]),
        lambda x, i: np.unravel_index(i, (1, 2)),
        lambda x, i: np.ravel_multi_index([i], [2]),
        lambda x, i: np.gradient(x[:1]),
        lambda x, i: np.average(i, weights=i - 1),
        lambda x, i: np.cov(i, aweights=-i),
        lambda x, i: np.nanargmax(x * np.nan),
    ],
)
def test_errors_are_numpys(f):
    with pytest.raises(Exception) as refusal, np.errstate(all="ignore"):
        f(sample(3, 4), np.array([2, 0, 1]))
    with pytest.raises(refusal.type):
        fusee.jit(f, backend="numpy")(sample(3, 4), np.array([2, 0, 1]))


def test_a_strided_window_cannot_leave_its_array():
    with pytest.raises(ValueError, match="outside the array"):
        fusee.jit(lambda x: as_strided(x, (4,), (4,)))(sample(3))


def test_arguments_give_new_diagonals_and_values_on_each_call(jit):
    def f(x, k, value):
        return np.triu(x, k), np.select([x > 0], [value], x), np.isclose(x, value, atol=value)

    check_calls(lambda: (f, [(sample(3, 4), k, k / 4) for k in (1, -1, 2)]), jit)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.linspace(0, 1, 64) * np.meshgrid(x[0], x[1])[1],
        lambda x: np.diff(x, 2, axis=0) + np.tile(x[0, :32], 2),
        lambda x: np.triu(np.repeat(x[:32], 2, axis=0)) + np.nan_to_num(x),
        lambda x: sliding_window_view(x, (3, 3)).mean((2, 3)),
    ],
)
def test_compositions_fuse(lower, f):
    assert lower(f, sample(64, 64)).stats.kernels == 1
