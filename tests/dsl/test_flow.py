"""Control flow, against the same calls run as plain Python."""

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee.values import trees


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

    assert program(10).stats == program(10**9).stats and program(10).ir.count("\n") == program(10**9).ir.count("\n")


def test_a_small_loop_is_one_function():
    def count(limit):
        total = fusee.fori_loop(0, 3_000_001, lambda i, total: total + i, 0)
        return total, fusee.while_loop(lambda n: n < limit, lambda n: n + 1, np.int64(0))

    f = fusee.jit(count)
    assert f(np.array(700_001)) == (3_000_000 * 3_000_001 // 2, 700_001)
    assert f.lower(np.array(1)).explain().count("one function") == 2


@pytest.mark.gpu
def test_a_fixed_loop_replays_as_a_cuda_graph():
    def f(x, w):
        fusee.device_assert(x >= 0, "negative")
        return fusee.fori_loop(0, 50, lambda i, x: (np.roll(x, 1) * w[0] + i) % 7, x @ w) @ w

    compiled, w = fusee.jit(f), np.round(sample(8, 8))
    x, weights = fusee.device_put((np.zeros((40, 8), np.float32), w), "cuda")
    for start in range(30):
        x[...] = start
        with fusee.disable_jit():
            want = f(np.asarray(x), w)
        assert_same(compiled(x, weights), want)
    x[0, 0] = -1
    with pytest.raises(fusee.DeviceAssertionError):
        compiled(x, weights).block_until_ready()
    ((program,),) = compiled._programs.values()
    (replayer,) = program.executable.steps.replayers.values()
    assert replayer.replays > 10


def test_debug_print_runs_with_the_program(jit, capsys):
    def f(x):
        fusee.debug_print("start")
        x = fusee.fori_loop(
            0, 2, lambda i, x: (fusee.debug_print("{} {total:.1f} {}", i, x, total=x.sum()), x * 2)[1], x
        )
        return fusee.cond(x[0] > 0, lambda: fusee.debug_print("untaken {}", x), lambda: None)

    compiled = jit(f)
    compiled(np.array([-1, 2])), compiled(np.array([-1, 2]))
    assert capsys.readouterr().out == "start\n0 1.0 [-1  2]\n1 2.0 [-2  4]\n" * 2


def test_a_new_count_does_not_recompile_on_the_cpu():
    f = fusee.jit(lambda x, n: fusee.fori_loop(1, n, lambda i, x: x + i, x))
    assert [f(np.zeros(3), n)[0] for n in (0, 2, 5)] == [0, 1, 10] and f.cache_info().misses == 1


def test_a_changed_carry_is_named():
    with pytest.raises(TypeError, match=r"carry\['u'\]\[1\] from float32\[3\] to float32\[2\]"):
        fusee.fori_loop(0, 2, lambda i, c: {"u": (c["u"][0], c["u"][1][1:])}, {"u": (sample(3), sample(3))})


def test_a_transformed_function_may_not_write_an_outer_array():
    def f(x):
        return fusee.vmap(lambda y: fusee.fori_loop(0, 2, lambda i, c: x.__setitem__(i, y), None))(x)

    with pytest.raises(fusee.UnsupportedError, match="from outside it"):
        fusee.jit(f)(sample(3))


def test_comparisons_of_a_loops_counter_are_python_bools(jit):
    def step(i, x):
        sign, count = (i > 2) - (i < 2), (i > 0) + (i > 1) + True
        return x * ((i != 1) * 0.5) + sign * count - (-(i >= 3)) + ((i > 0) & (i < 3)) * 2

    want = x = sample(4)
    for i in range(5):
        want = step(i, want)
    assert_same(jit(lambda x: fusee.fori_loop(0, 5, step, x))(x), want)


def test_a_python_number_is_still_one_inside_a_branch(jit):
    def f(x):
        return fusee.cond(x[0] > 0, lambda s: x * s, lambda s: x + s, x[1].item())

    assert jit(f)(np.ones(3, np.float32)).dtype == np.float32
