"""Small NumPy programs of the kinds that array compilers get wrong.

A case returns a function and a list of argument tuples. One compiled function is called on each in
turn. Arguments are never copied: their strides and the memory that they share are part of the case.
"""

import numpy as np
import pytest
from oracle import check_calls, ramp

CASES = {}
nan, inf = np.nan, np.inf
f16, f32, f64 = np.float16, np.float32, np.float64


def case(fn):
    CASES[fn.__name__] = fn
    return fn


@case
def source_overlaps_target():
    # The right side is read in full before any store. GPU races need the large size.
    def f(v, m):
        v[3:] = v[:-3].copy()
        v[:-1] += v[1:]
        v[1:-1] = v[:-2] - v[2:]
        m -= m.T

    rng = np.random.default_rng(1)
    return f, [
        (rng.integers(-99, 99, n).astype(f32), rng.integers(-99, 99, (k, k))) for n, k in [(19, 5), (1_000_003, 515)]
    ]


@case
def arguments_overlap_on_a_later_call():
    # Same shapes, dtypes and strides each time; only the sharing of memory differs.
    def f(a, b):
        a += 100
        b *= 2
        return a - b

    same, p, q, r = ramp(8), ramp(16), ramp(16), ramp(16)
    return f, [(ramp(8), ramp(8)), (same, same), (p[:8], p[3:11]), (q[5:13], q[:8]), (r[:8], r[8:]), (ramp(8), ramp(8))]


@case
def equal_values_are_distinct_buffers():
    # No result shares memory with another or with x (check with np.shares_memory too).
    def f(x):
        z1, z2 = np.zeros(x.shape), np.zeros(x.shape)
        e1, e2 = np.empty_like(x), np.empty_like(x)
        unit = x * 1
        z1[1:] += x[1:]
        e1[...] = 4
        e2[...] = x
        unit[0] = 99
        return z1, z2, e1, e2, unit, x / 1.0, x + 2, x + 2

    return f, [(ramp(5),)]


@case
def scatter_with_repeated_indices():
    # += applies once per slot, add.at once per occurrence, and the last plain store wins.
    def f(once, each, last, idx, val):
        once[idx] += once[idx]
        np.add.at(each, idx, val)
        last[idx] = val

    def args(idx):
        return (
            ramp(7, dtype=np.int64),
            np.zeros(7, np.int64),
            np.zeros(7, np.int64),
            idx,
            ramp(idx.size, dtype=np.int64),
        )

    return f, [args(np.array([2, 5, 2, -5, 0, 5])), args(np.random.default_rng(2).integers(-7, 7, 100_003))]


@case
def one_as_int_float_and_bool():
    # 1 == 1.0 == True with one hash, as an argument and as a literal.
    def f(x, s):
        return x + s, x + 1, x + 1.0, x + True

    return f, [
        (make(), s)
        for make in (lambda: np.array([True, False]), lambda: np.array([127, -3], np.int8))
        for s in (1, 1.0, True)
    ]


@case
def identities_that_fail_for_nan_and_inf():
    def f(x, keep):
        return (x * 0, x - x, x / x, x == x, x * keep, np.log(np.exp(x)), np.sqrt(x * x))

    return f, [
        (np.array([nan, inf, -inf, 0.0, -2.0, 900.0, -900.0, big], t), np.zeros(8, bool))
        for t, big in [(f32, 1e25), (f64, 1e200)]
    ]


@case
def sign_of_zero_survives_arithmetic():
    # x + 0.0 is not x, and -x is not 0 - x. The reciprocal turns the sign into +-inf.
    def f(x):
        zs = x + 0.0, x + -0.0, x + np.zeros_like(x), -x, 0.0 - x, np.abs(x), np.trunc(x)
        return zs + tuple(1 / z for z in zs) + (np.signbit(x),)

    return f, [(np.array([0.0, -0.0, -0.25, 0.25], t),) for t in (f32, f64)]


@case
def products_are_rounded_before_the_subtraction():
    # Exactly zero in NumPy; a fused multiply-add leaves a large residue of either sign.
    def f(a, b, c, d):
        det = a * b - c * d
        return det, np.sqrt(det)

    def args(t, scale):
        a, b = (np.random.default_rng(3).uniform(1, 2, (2, 37)) * scale).astype(t)
        return a, b, b.copy(), a.copy()

    return f, [args(f32, 1e6), args(f64, 1e12)]


@case
def float16_rounds_after_every_operation():
    def f(h, w):
        doubled = h + h
        return (doubled - h, np.isfinite(doubled), (h + 4096) - 4096, w - w.astype(f16).astype(f32))

    return f, [(np.array([40000, -50000, 1, 3, 0.5], f16), np.array([2049, 2051, 4097, 1e5, 30001], f32))]


@case
def integer_floor_divide_and_mod_edges():
    # Mixed signs floor; a zero divisor gives 0; MIN // -1 wraps. C traps on the last two.
    def f(a, b):
        return a // b, a % b, a // 4, a % 4, a // -1

    def args(t):
        lo = np.iinfo(t).min
        return (np.array([-9, 9, -9, 9, 5, 0, lo, lo, -1], t), np.array([4, -4, -4, 4, 0, 0, -1, 3, lo], t))

    return f, [args(t) for t in (np.int8, np.int32, np.int64)]


@case
def integer_intermediates_wrap():
    # C widens small types to int, and assumes that signed overflow never happens.
    def f(a, b):
        return ((a + b) // 2, (a * b).astype(f64), (-a).astype(np.int64), a + 1 > a, np.abs(a) < 0, ~a > b)

    def args(t):
        i = np.iinfo(t)
        return np.array([i.max, i.min, i.max - 9, 3], t), np.array([i.max, 1, 77, 2], t)

    return f, [args(t) for t in (np.uint8, np.int8, np.uint16, np.int32, np.int64)]


@case
def python_scalars_are_weak_numpy_scalars_are_not():
    # The last call raises OverflowError: 3 * 90 does not fit uint8.
    def f(x, k):
        return x * (3 * k), x == k

    return f, (
        [(np.array([0.7, 2.0], f32), k) for k in (0.7, f64(0.7), f32(0.7), np.array(0.7))]
        + [(np.array([9, 200], np.uint8), k) for k in (9, np.int64(9), 90)]
    )


@case
def nan_wins_max_and_argmax():
    # One NaN first, in the middle, last; two NaNs; none; all -inf.
    def f(x):
        return (
            x.max(axis=1),
            x.min(axis=1),
            x.argmax(axis=1),
            x.argmin(axis=1),
            np.maximum(x[0], x[2]),
            np.clip(x[1], 2, 9),
        )

    def args(n):
        x = np.tile(ramp(n, dtype=f32), (6, 1))
        x[0, 0] = x[1, n // 2] = x[2, -1] = x[3, 2] = x[3, -2] = nan
        x[5] = -inf
        return (x,)

    return f, [args(7), args(4099)]


@case
def sort_puts_every_nan_last():
    # Includes a NaN with its sign bit set, ties, and a length that is not a power of two.
    def f(x):
        return np.sort(x), np.argsort(x, kind="stable")

    values = [4, np.copysign(nan, -1), inf, -2, nan, 4, -inf, 1, inf, -2, 7]
    return f, [(np.array(values, t),) for t in (f32, f64)]


@case
def long_float32_sum_stays_accurate():
    # One float32 accumulator is off by percents, and a few SIMD lanes are not enough.
    def f(x):
        return x.sum(), x.mean(), (x * x).sum()

    return f, [(np.full(6_000_011, 0.3, f32),)]


@case
def unused_lanes_stay_out_of_reductions():
    # A zero in a padding lane would win these; the true extreme is in the last element.
    def f(x):
        return (
            x.min(axis=1),
            x.max(axis=1),
            x.argmin(axis=1),
            x.argmax(axis=1),
            (x + 1).sum(axis=1),
            (x != 0).all(axis=1),
        )

    def args(n, t):
        x = np.full((2, n), 20, t)
        x[:, -1] = 6
        x[1] *= -1
        return (x,)

    return f, [args(n, t) for t in (np.int8, f32) for n in (1, 13, 65, 1025)]


@case
def empty_and_zero_dimensional():
    # Empty sums give the identity; max over an empty axis (last call) raises ValueError.
    def f(x):
        return (
            x * 2,
            x.sum(axis=0),
            x.prod(),
            (x > 0).all(),
            x.mean(),
            np.cumsum(x),
            np.pad(x.ravel(), 1, constant_values=5),
            x.max(axis=-1),
        )

    return f, [(np.zeros((0, 3), f32),), (np.zeros((2, 0, 3), f32),), (np.array(2.5, f32),), (np.zeros((3, 0), f32),)]


@case
def gather_out_of_range_raises():
    # IndexError even if the bad element is sliced away or would fit after an int32 cast.
    # Later calls still work.
    def f(table, idx, log):
        log[0] += 1
        picked = table[idx]
        log[1] += 1
        return picked[:2] * 2

    return f, [
        (ramp(6), np.array(i, np.int64), np.zeros(2, np.int64))
        for i in ([5, -6, 0], [6, 0, 0], [0, -7, 0], [0, 1, 6], [2**32 + 1, 0, 0], [-1, 2, 3])
    ]


@pytest.mark.parametrize("name", CASES)
def test_case_matches_numpy(name, jit):
    check_calls(CASES[name], jit)
