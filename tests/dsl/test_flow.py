"""Control flow, against the same calls run as plain Python."""

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.calling import trees


def check_flow(jit, function, *args):
    with fusee.disable_jit():
        want = trees.flatten(function(*args))[0]
    got = trees.flatten(jit(function)(*args))[0]
    for ours, plain in zip(got, want, strict=True):
        assert_same(ours, plain)


@pytest.mark.parametrize("flag", [1.0, -1.0])
def test_cond(flag, jit):
    def f(x, y):
        def halve(v):
            v[0] = 0
            return v / 2, y.sum()

        return fusee.cond(x[0] > 0, halve, lambda v: (v + y, np.float32(0)), x), x

    check_flow(jit, f, np.full(5, flag, np.float32), sample(5))


def test_fori_loop_updates_its_carry_in_place(jit):
    def f(a, weights):
        def body(i, out):
            out[i] = 0.5 * out[i - 1] + a[i] * weights
            return out

        return fusee.fori_loop(1, len(a), body, a), a

    check_flow(jit, f, sample(6, 5), sample(5))


def test_carries_that_swap_and_change_type(jit):
    def f(a, b, n):
        return fusee.fori_loop(0, n[0], lambda i, c: (c[1], c[0] + c[1], c[2] + c[0].sum(), c[3] + i), (a, b, 0, 0))

    check_flow(jit, f, sample(4), sample(4, seed=1), np.array([5]))


def test_while_loop(jit):
    def f(x):
        return fusee.while_loop(
            lambda s: s["x"].max() < 50, lambda s: {"n": s["n"] + 1, "x": s["x"] * 2}, {"x": x, "n": 0}
        )["x"]

    check_flow(jit, f, np.abs(sample(9)))
    check_flow(jit, f, np.full(9, 99, np.float32))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_with_a_nested_loop(reverse, jit):
    def f(xs, w):
        def step(h, x):
            h = fusee.fori_loop(0, 2, lambda _, h: np.round(h @ w) % 7 + x, h)
            return h, (h.sum(), x * 2)

        return fusee.scan(step, np.zeros(3, np.float32), xs, reverse=reverse)

    check_flow(jit, f, sample(4, 3), sample(3, 3))


def test_control_flow_without_an_outer_jit():
    assert fusee.fori_loop(0, 100, lambda i, total: total + i, 0) == 4950
    assert fusee.cond(np.True_, np.sin, np.cos, np.float64(0)) == 0


def test_a_body_is_traced_once(lower):
    def program(trips):
        return lower(lambda x: fusee.fori_loop(0, trips, lambda i, x: x * 2 + i, x), sample(9))

    assert program(10).source == program(10**9).source


def test_a_changed_carry_is_named():
    with pytest.raises(TypeError, match=r"carry\['u'\]\[1\] from float32\[3\] to float32\[2\]"):
        fusee.fori_loop(0, 2, lambda i, c: {"u": (c["u"][0], c["u"][1][1:])}, {"u": (sample(3), sample(3))})


def test_a_body_may_not_write_an_outer_array():
    with pytest.raises(fusee.UnsupportedError, match="in the carry"):
        fusee.jit(lambda x: fusee.fori_loop(0, 2, lambda i, c: x.__setitem__(i, 1), None))(sample(3))
