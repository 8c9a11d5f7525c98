import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee
from fusee.functions import library

NAN, INF = np.nan, np.inf
AWKWARD = np.array([2, NAN, 0.0, -INF, -0.0, 2, INF, 0.0, NAN, -1])
COMPLEX = np.array([complex(a, b) for a in (NAN, 1, -1) for b in (2, NAN, 0)])


def test_sorts_are_stable_and_put_nans_last(jit):
    def f(*arrays):
        return tuple(g(x, stable=True) for x in arrays for g in (np.sort, np.argsort))

    check(jit, f, AWKWARD, AWKWARD.astype(np.float16), COMPLEX, sample(9, dtype=bool), sample(9, dtype=np.int8))


def test_argsort_is_stable_only_on_request(jit):
    x = sample(200, dtype=np.int64) % 3
    plain, stable, by_keys = map(np.asarray, jit(lambda x: (x.argsort(), x.argsort(stable=True), np.lexsort([x])))(x))
    assert_same(x[plain], np.sort(x))
    assert_same(np.sort(plain), np.arange(200))
    assert_same([stable, by_keys], [np.argsort(x, stable=True)] * 2)
    assert "stable" not in jit(lambda x: x.argsort()).lower(x).ir


def test_nans_of_either_sign_sort_last(jit):
    def f(x, z):
        return np.sort(x), np.argsort(x, stable=True), np.argsort(z, stable=True), np.nanmedian(x), np.lexsort([x])

    check(jit, f, np.array([-NAN, 3, NAN, -INF, -NAN, 1]), np.concatenate([-COMPLEX, COMPLEX]))


def test_bfloat16_sorts(jit):
    x = AWKWARD.astype(ml_dtypes.bfloat16)
    result = np.asarray(jit(lambda x: np.sort(x, stable=True))(x))
    assert result.dtype == x.dtype
    assert_same(result.astype(float), np.sort(AWKWARD, stable=True))


def test_sorting_along_axes_and_in_place(jit):
    def f(x, keys):
        results = np.sort(x, 0), np.sort(x.T).ravel("K"), np.sort(x, None), np.sort(x[:0]), np.argsort(x[:, :1])
        x[1].sort()
        return *results, np.lexsort(keys), np.lexsort((x, x > 0), axis=0), np.sort_complex(keys[0])

    check(jit, f, sample(3, 5), sample(3, 12, dtype=np.int16) % 3)


@pytest.mark.parametrize("in_numpy", [True, False])
def test_partitions(jit, in_numpy, monkeypatch):
    if not in_numpy:
        monkeypatch.setattr(library, "runs_in_numpy", lambda x: False)

    def f(x):
        values, order = np.partition(x, [2, -2]), np.argpartition(x, 4)
        return values[2], values[-2], np.sort(values[:2]), x[order[4]], np.sort(x[order[:4]])

    check(jit, f, np.array([5, NAN, 3, 9, 1, 7, 2, 8]))


def test_medians(jit):
    def f(x, holed, n):
        return (
            *(np.median(x), np.median(x, 1), np.median(x, (0, 2), keepdims=True), np.median(x[:0], 0)),
            *(np.median(holed, 1), np.nanmedian(holed, 1), np.median(n), np.median(n[:3] > 0)),
        )

    holed = np.array([[1, NAN, 4, 2], [NAN] * 4, [3, 1, 2, 9]], np.float16)
    check(jit, f, sample(2, 3, 4), holed, np.array([127, 126, 125, 127], np.int8))


def test_quantiles(jit):
    def f(x, holed, q, level):
        methods = [np.quantile(x, q, 0, method=name) for name in ("lower", "higher", "nearest", "midpoint")]
        return (
            *(np.percentile(x, 30), np.percentile(x, [0, 55, 100], 1, keepdims=True), np.quantile(x, level), *methods),
            *(np.quantile(holed, q, 1), np.nanquantile(holed, q, 1), np.nanpercentile(holed.astype(int) % 7, 40)),
        )

    holed = np.array([[1, NAN, 4, 2], [NAN] * 4, [3, 1, 2, 9]])
    check(jit, f, sample(6, 5), holed[[0, 2]] // 1, np.array([0.1, 0.5, 0.9]), 0.3)
    check(jit, lambda x, n: (np.nanquantile(x, 0.3, 1), np.quantile(n, 1)), holed, np.array([2**62 + 1, -5]))


def test_searchsorted(jit):
    def f(table, values, z, n):
        order = np.argsort(values)
        return (
            *(np.searchsorted(table[:length], values, side) for length in (0, 1, 7, 10) for side in ("left", "right")),
            *(np.searchsorted(np.sort(z), z, "right"), values.searchsorted(0.5, sorter=order), np.searchsorted(n, 300)),
        )

    check(jit, f, np.sort(AWKWARD), AWKWARD, COMPLEX, np.array([1, 5, 100], np.int8))


def test_a_search_is_one_kernel(lower):
    stats = lower(lambda table, x: np.searchsorted(table, 2 * x) + 1, np.arange(1000.0), np.ones(5000)).stats
    assert (stats.kernels, stats.library_calls, stats.temp_bytes) == (1, 0, 0)


def test_digitize_and_isin(jit):
    def f(x, bins, n):
        return (
            *(np.digitize(x, edges, right) for edges in (bins, bins[::-1]) for right in (False, True)),
            *(np.isin(x, [2, NAN]), np.isin(n, n[::2] + 1), np.isin(x, n, invert=True), np.isin(n, [])),
        )

    check(jit, f, AWKWARD, np.array([-1.0, 0, 0, 2]), sample(80, dtype=np.int32))


def test_interp(jit):
    def f(x, knots, heights):
        return (
            *(np.interp(x, knots, heights), np.interp(x, knots, [1, INF, INF, 2], -5, 5), np.interp(x, [0], [3], 1)),
            *(np.interp(x[-3:], knots, heights * (1 + 2j)), np.interp(0.3, knots, heights, period=2.5)),
        )

    knots = np.array([-1, 0, 1, 2])
    check(jit, f, np.array([*AWKWARD, -0.5, 0.25, 1.5]), knots, sample(4))


def test_bincount(jit):
    def f(x, w):
        return np.bincount(x, minlength=60), np.bincount(x, w, 50), np.bincount(np.arange(30) % 4, w)

    check(jit, f, sample(30, dtype=np.uint8), sample(30))


def test_histograms(jit):
    def f(x, w, n, top):
        return (
            *np.histogram(x),
            *np.histogram(x, 7, (-1, top), weights=w),
            *np.histogram(x, [-2, 0, 0.5, 1], density=True),
            *np.histogram(n, 4, weights=n),
            *np.histogram(x[:1], 3),
            *np.histogram2d(x, w, (3, [-1, 0, 2]), [(-1, 1), None], density=True),
        )

    check(jit, f, sample(40), sample(40, seed=1), sample(3, 5, dtype=np.int16), 1.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_next_to_an_edge_fall_in_numpys_bin(jit, dtype):
    edges = np.linspace(0.1, 0.9, 14).astype(dtype)
    x = np.concatenate([edges, np.nextafter(edges, -1), np.nextafter(edges, 2), np.array([NAN, INF], dtype)])
    check(jit, lambda x: (*np.histogram(x, 13, (0.1, 0.9)), *np.histogram(x[:-2], 13)), x, rtol=0)


def test_convolution(jit):
    def f(a, v, z):
        modes = ("full", "same", "valid")
        return (
            *(np.convolve(a, v, mode) for mode in modes),
            *(np.correlate(v, z, mode) for mode in modes),
            *(np.convolve(a[:3], [INF, 1]), np.convolve(a > 0, v > 0), np.correlate(z, a[:2], "same")),
        )

    check(jit, f, sample(9), sample(4), sample(7, dtype=np.complex64), atol=1e-30)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.bincount(x, minlength=3), "met the value 3"),
        (lambda x: np.bincount(x - 2, minlength=9), "negative value -1"),
        (lambda x: np.histogram(x / 0, 3)[0], "must be finite"),
        (lambda x: np.histogram(x, x)[0], "monotonically"),
        (lambda x: np.digitize(x, x), "monotonically"),
        (lambda x: np.quantile(x, x), "in the range"),
    ],
)
def test_bad_values_fail_a_check(jit, function, message):
    with pytest.raises(ValueError, match=message):
        np.asarray(jit(function)(np.array([1, 3, 2])))


@pytest.mark.parametrize("function", [lambda x: np.histogram(x, "auto")])
def test_a_length_that_depends_on_the_data_is_refused(function):
    with pytest.raises(fusee.UnsupportedError, match="depends on the data"):
        fusee.jit(function)(np.array([1, 3, 2]))
