"""A variable that is a number of one type on some paths, and of another on the rest."""

import math

import numpy as np
import pytest
from oracle import assert_same_tree, check, sample


def replaced(x):
    v = x[0]
    if v > 100:
        v = 1000
    return v * v, 3 - v, -v


def clamped(x):
    return max(x[0], 100) * 3, min(max(x[1], -5), 300) + x[2]


def running_maximum(x):
    best = -1
    for v in x:
        if v > 110 and v > best:
            best = v
    return best, x[0] > best, isinstance(best, int)


def running_minimum(x):
    best = math.inf
    for v in x:
        if v > 2:
            best = min(best, v)
    return best, x[best % len(x)] if best < math.inf else x[0]


def hashed(x):
    h = 7
    for v in x[: x[0] % 4]:
        h = (h * 3 + v) % 101
    return h * 100


def keeps_precision(x):
    t = 1.7e9 + 1
    if x[0] > 100:
        t = np.float32(x[0])
    return t + 1, float(t), np.ones(2) * t


def int_or_float(x):
    n = 2 if x[0] > 100 else 0.5
    return n, n // 1, sum(k for k in range(n)) if x[0] > 100 else 0


def three_types(x):
    total = 0
    for v in x:
        if v > 120:
            total = total + v
        elif v > 100:
            total = 0.25
    return total


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize(
    "function",
    [replaced, clamped, running_maximum, running_minimum, hashed, keeps_precision, int_or_float, three_types],
)
def test_each_path_has_pythons_value_and_type(jit, backend, function, dtype):
    compiled = jit(function)
    for values in ([1, 2, 0, 1], [3, 101, 7, 9], [125, 50, 122, 3], [102, 127, 105, 0]):
        x = np.array(values * 10, dtype)
        with np.errstate(over="ignore"):
            assert_same_tree(compiled(x), function(x), str(values), backend == "triton")
    assert compiled.cache_info().misses == 1


def test_a_large_int_is_not_rounded_by_a_float_on_another_path(jit):
    check(jit, running_minimum, 2**62 + np.arange(40, 0, -1))


def test_the_float_case_is_no_index(jit):
    with pytest.raises(IndexError):
        np.asarray(jit(lambda x: x[x[0] if x[0] > 5 else math.inf])(np.arange(9)))


def test_text_shows_the_type_of_the_path_taken(jit, capsys):
    def f(x):
        n = 1 if x[0] > 0 else 0.5
        print(n, f"{n!r}")

    compiled = jit(f)
    compiled(np.ones(1)), compiled(-np.ones(1))
    assert capsys.readouterr().out == "1 1\n0.5 0.5\n"


def test_cases_cost_nothing_where_the_type_makes_no_difference(lower):
    def rectified(x, zero):
        out = np.empty_like(x)
        for i in range(len(x)):
            out[i] = max(x[i], zero)
        return out / max(zero + 1, out.max())

    x = sample(5000)
    mixed, alike = (lower(lambda x, zero=zero: rectified(x, zero), x) for zero in (0, np.float32(0)))
    assert mixed.stats.kernels == alike.stats.kernels


def mean_of_positives(x):
    total, count = 0.0, 0
    for v in x:
        if v > 0:
            total, count = total + v, count + 1
    return 2 * total / count


def test_an_empty_sum_is_still_pythons_number(jit):
    compiled, x = jit(mean_of_positives), np.linspace(-1, 1, 50)
    assert compiled(x) == mean_of_positives(x)
    with pytest.raises(ZeroDivisionError):
        float(compiled(x - 2))


def test_a_sum_with_terms_divides_as_numpys_does(jit):
    def f(x):
        total = 0.0
        for v in x:
            total += v if v > 0 else 0.0
        return total / (total - total)

    assert jit(f)(np.linspace(-1, 1, 50)) == np.inf
