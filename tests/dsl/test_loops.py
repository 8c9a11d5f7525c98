"""Loops and branches that write to outer arrays: their answers, and how they are run."""

import importlib.util
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same, check, ramp, sample
from threads import eager_threads

import fusee
from fusee import cond, fori_loop, while_loop

_spec = importlib.util.spec_from_file_location("loop_nests", Path(__file__).parents[2] / "benchmarks/loop_nests.py")
loop_nests = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(loop_nests)
each = loop_nests.each


def benchmark(name, scale):
    return loop_nests.NESTS[name](np.random.default_rng(0), scale)


@pytest.mark.parametrize("name", loop_nests.NESTS)
def test_a_benchmark_nest_agrees_with_plain_python(name, jit):
    nest, plain, args = benchmark(name, 0.02)
    check(lambda _: jit(nest), plain, *args, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ["gauss_seidel", "cholesky", "lu", "escape_time", "csr_product", "kalman_filter"])
def test_a_nest_is_one_function(name):
    nest, _, args = benchmark(name, 0.3)
    lowered = fusee.jit(nest, backend="c").lower(*args)
    assert lowered.explain().count("one function") == 1 and lowered.stats.library_calls == 0


@pytest.mark.parametrize("name", ["recurrence", "edit_distance", "escape_time", "csr_product", "kalman_filter"])
def test_a_nest_is_one_gpu_kernel(name):
    nest, _, args = benchmark(name, 0.3)
    lowered = fusee.jit(nest, backend="triton").lower(*args)
    assert re.search(r"^\d+\. nest0 on cuda:0: one function", lowered.explain(), re.MULTILINE)
    assert callable(lowered.compile())


def test_a_branch_that_writes_one_element_copies_nothing(lower):
    nest, _, args = benchmark("gauss_seidel", 1)
    stats = lower(nest, *args).stats
    assert stats.copies == 0 and stats.temp_bytes < 1000


# Swapped buffers


def swapping(count):
    def f(u, v, w, n):
        def step(i, state):
            u, v, w = state
            v[1:-1] = u[2:] + u[:-2] - w[1:-1] + i
            return (v, u, w) if count == 2 else (v, w, u)

        return fori_loop(0, n, step, (u, v, w))

    return f


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("trips", [0, 1, 4, 5, np.int64(3), np.int64(4)], ids=repr)
def test_buffers_change_places(jit, count, trips):
    check(jit, swapping(count), *(sample(70, dtype="i8", seed=seed) for seed in range(3)), trips)


def test_a_stencil_is_one_kernel_a_step(lower):
    nest, _, args = benchmark("stencil", 0.3)
    inside = lower(nest, *args).explain().partition("loop of 40 trips")[2]
    assert len(re.findall(r"^ {5,}\d+\. kernel", inside, re.MULTILINE)) == 1


def test_what_python_saw_of_an_array_does_not_outlast_a_write(jit):
    def f(x):
        seen = np.zeros(3, np.int64)

        @each(0, 4)
        def _(i):
            x[seen[0]] += 1
            seen[0] += 1

    check(jit, f, ramp(5))


# Independence


def looping(statement):
    scope = {"np": np, "cond": cond, "each": each}
    exec(f"def f(x, y, a, p, n):\n w = np.zeros(4)\n @each(1, 7)\n def _(i):\n  {statement}", scope)
    return scope["f"]


FILL = "each(0, 4)(lambda k: w.__setitem__(k, y[k] * i)); "
INDEPENDENT = [
    "x[i] = x[i] * y[i - 1]",
    "x[2 * i] = x[2 * i + 1]",
    "x[i] = x[i + 8]",
    "x[i] = x[0]",
    "x[15 - i] += y[p[i]]",
    "x[2 * i : 2 * i + 2] *= 2",
    "a[i, :i] = a[i, 1 : i + 1] + 1",
    "a[p[i], i] = 3",
    "each(0, i)(lambda j: a.__setitem__((i, j), a[i, j - 1] + 1))",
    "cond(y[i] > 0, lambda: x.__setitem__(i, 1), lambda: None)",
    "w[:] = y[i : i + 4]; x[i] = w.sum()",
    "w[0] = y[i]; w[1] = w[0] * 2; x[i] = w[:2].sum()",
    "w[: i // 2] = y[: i // 2]; x[i] = w[: i // 2].sum()",
    FILL + "x[i] = w[p[i] % 4]",
    "w[0] = i; each(1, 4)(lambda k: w.__setitem__(k, w[k - 1] + y[k])); x[i] = w[3]",
    "each(0, 16)(lambda k: y.__setitem__(k, k + i)); x[i] = y[p[i]]",
]
DEPENDENT = [
    "x[i] = x[i - 1] + 1",
    "x[i] = x[i + 1]",
    "x[i] = x[n]",
    "x[i // 2] += 1",
    "x[p[i]] = i",
    "x[i] = x[p[i]]",
    "x[i : i + 2] += 1",
    "x[i] = x[:i].sum()",
    "x[i - 4] = x[i + 9] + 1",
    "a[i, 1] = a[3, i] + 1",
    "w[0] += y[i]; x[i] = w[0]",
    "w[0] = y[i]; w[2] = 1; x[i] = w[1] + w[2]; w[1] = i",
    "cond(y[i] > 0, lambda: w.__setitem__(0, i), lambda: None); x[i] = w[0]",
    "each(0, 3)(lambda k: w.__setitem__(k, y[k] * i)); x[i] = w[3]; w[3] = i",
    "each(0, 4)(lambda k: w.__setitem__(k, w[k - 1] + i)); x[i] = w[0]",
    "each(0, n)(lambda k: w.__setitem__(k, i)); x[i] = w[3]; w[3] = -i",
    "w[: i // 2] = y[: i // 2] * i; x[i] = w[: i // 2 + 1].sum(); w[3] = i",
    "v = w.copy(); v[0] = i; x[i] = w[0] + v[0]; w[0] = i",
]
ARGS = sample(16, dtype="f8"), sample(16, dtype="f8", seed=1), sample(8, 8, dtype="f8"), np.arange(8) * 3 % 5, 2


@pytest.mark.parametrize("statement", INDEPENDENT + DEPENDENT)
def test_a_verdict_and_its_answer(statement):
    with eager_threads(shuffled=True):
        verdict = re.search(r"loop of \d trips, (\w+)", fusee.jit(looping(statement)).lower(*ARGS).explain())[1]
        assert verdict == ("parallel" if statement in INDEPENDENT else "sequential")
        check(fusee.jit, looping(statement), *ARGS)


@pytest.mark.parametrize("statement", INDEPENDENT)
def test_independent_trips(jit, statement):
    check(jit, looping(statement), *ARGS)


def test_explain_names_the_lines_of_a_dependence(lower):
    def f(x):
        @each(1, len(x))
        def _(i):
            before = x[i - 1] * 2
            x[i] = before

    line = f.__code__.co_firstlineno
    reason = f"may write an element that another reads, at test_loops.py:{line + 4} and test_loops.py:{line + 3}"
    assert reason in lower(f, ramp(100)).explain()


def test_arguments_that_overlap_are_not_independent(jit):
    def f(x, y):
        each(0, len(x))(lambda i: x.__setitem__(i, y[i] + 1))

    memory = np.zeros(41)
    with eager_threads(shuffled=True):
        jit(f)(memory[1:], memory[:-1])
    assert_same(memory, np.arange(41.0))


def roots(x):
    out = np.empty_like(x)

    def solve(c):
        return while_loop(lambda y: abs(y * y - c) > 1e-9, lambda y: (y + c / y) / 2, c + 1)

    each(0, len(x))(lambda i: out.__setitem__(i, cond(x[i] > 0, solve, lambda c: -c, x[i]) + 1))
    return out


def series(x):
    out = np.empty_like(x)
    each(0, len(x))(lambda i: out.__setitem__(i, fori_loop(0, 9 + i % 3, lambda k, t: t * x[i] + x[k], 0.1)))
    return out


@pytest.mark.parametrize("function", [roots, series])
def test_trips_take_an_inner_loop_together(function):
    x = sample(101, dtype="f8") ** 3
    assert "together" in fusee.jit(function).lower(x).source
    check(fusee.jit, function, x, rtol=0)


def test_a_loop_with_a_branch_is_in_lanes():
    def f(x):
        each(0, len(x))(lambda i: cond(x[i] > 0, lambda: x.__setitem__(i, x[i] * x[i]), lambda: None))

    assert "omp simd" in fusee.jit(f).lower(sample(101)).source
    check(fusee.jit, f, sample(101))


# Failures


def test_the_earliest_trip_fails_first(jit, backend):
    def f(x, first, second):
        out = np.empty(len(first))

        @each(0, len(out))
        def _(i):
            value = x[first[i]]
            out[i] = value + x[second[i]]

        return out

    first, second = np.zeros((2, 100 if backend in ("numpy", "triton-interpreter") else 400_000), np.int64)
    first[60:], second[59:] = 77, 1000 - np.arange(59, len(second))
    for shuffled in (False, True):
        with eager_threads(shuffled), pytest.raises(IndexError, match="index 941 is out") as caught:
            np.asarray(jit(f)(ramp(5), first, second))
        assert f"test_loops.py:{f.__code__.co_firstlineno + 6}" in str(caught.value)


def test_a_failed_check_ends_a_loop_that_would_never_end(jit):
    with pytest.raises(IndexError, match="index 9 "):
        np.asarray(jit(lambda x: while_loop(lambda s: s[1] >= 0, lambda s: (s[0] + 1, x[s[0]]), (0, x[0]))[1])(ramp(9)))


ENDLESS = {
    "scalar": "return fusee.while_loop(lambda v: v == v, lambda v: v + 1, x[0])",
    "arrays": "return fusee.while_loop(lambda v: v[0] == v[0], lambda v: np.roll(v, 1) + 1, x)",
    "counted": "return fusee.fori_loop(0, 2**60, lambda i, v: np.sin(v) + 1, x[0])",
    "parallel": "fusee.fori_loop(0, len(x), lambda i, _: x.__setitem__(i, spin(x[i])), None)",
    "library": "return fusee.while_loop(lambda v: v[0] == v[0], lambda v: np.sort(v) + 1, x[:99])",
}
INTERRUPTED = """
import signal, sys, threading, numpy as np, fusee
spin = lambda v: fusee.while_loop(lambda v: v == v, lambda v: v + 1, v)
def f(x): {}
x = np.zeros(100_000)
f = fusee.jit(f).lower(x).compile()
threading.Timer(0.2, print, ["running"], dict(flush=True)).start()
try:
    f(x)
except KeyboardInterrupt:
    print("stopped", fusee.jit(np.sum)(np.ones(10**6)))
"""


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_loop(name):
    command = [sys.executable, "-c", INTERRUPTED.format(ENDLESS[name])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "stopped 1000000.0\n"
        finally:
            child.kill()


# Library calls


def each_matrix(function):
    return lambda stack: fusee.scan(lambda _, matrix: (None, function(matrix)), None, stack)[1]


def positive(a):
    return a @ a.conj().T + np.eye(len(a), dtype=a.dtype)


SMALL = {
    "solve": lambda a: (np.linalg.solve(a, a[0]), np.linalg.solve(a.T, a[:, :2] + 1)),
    "inv": lambda a: (np.linalg.inv(a),),
    "det": lambda a: (np.linalg.det(a),),
    "cholesky": lambda a: (np.linalg.cholesky(positive(a)),),
}
OTHERS = {
    "slogdet": lambda a: tuple(np.linalg.slogdet(a)),
    "eigh": lambda a: (*np.linalg.eigh(a, "U"), np.linalg.eigvalsh(a)),
    "eig": lambda a: (*np.linalg.eig(a + 0j), np.linalg.eigvals(a + 0j)),
    "svd": lambda a: (*np.linalg.svd(a[2:]), *np.linalg.svd(a[:, 3:], False), np.linalg.svd(a, compute_uv=False)),
    "qr": lambda a: (
        *np.linalg.qr(a[:, 2:]),
        *np.linalg.qr(a[:, 3:], "complete"),
        *np.linalg.qr(a[2:]),
        np.linalg.qr(a, "r"),
    ),
    "fft": lambda a: (np.fft.fft(a, 5, 0), np.fft.ifft(a, norm="ortho"), np.fft.fft2(a, norm="forward")),
    "rfft": lambda a: (np.fft.rfft(a.real, 7), np.fft.rfft2(a.real), np.fft.irfft2(a + 0j), np.fft.irfft(a + 0j, 9)),
    "sort": lambda a: (np.sort(a), np.sort(a.real > 0, 0), np.argsort(a, 0, stable=True), np.argsort(a[0].real)),
}


def stack_of(side, dtype):
    real, imaginary = np.random.default_rng(side).standard_normal((2, 5, side, side))
    return (real + 1j * imaginary if dtype == "c16" else real).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", SMALL)
def test_small_matrices_are_inlined(jit, name, dtype):
    function, stack = each_matrix(SMALL[name]), stack_of(4, dtype)
    check(jit, function, stack, rtol=1e4 * np.finfo(dtype).eps, atol=100 * np.finfo(dtype).eps)
    assert fusee.jit(function).lower(stack).stats.library_calls == 0


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("name", SMALL | OTHERS)
def test_a_library_call_stays_out_of_python(name, dtype, monkeypatch):
    monkeypatch.setattr("fusee.runtime.library.run_at", None)
    with eager_threads():
        eps = np.finfo(dtype).eps
        check(fusee.jit, each_matrix((SMALL | OTHERS)[name]), stack_of(12, dtype), rtol=100 * eps, atol=100 * eps)


@pytest.mark.parametrize("name", ["solve", "qr", "rfft", "sort"])
def test_a_numpy_without_the_c_function_is_called_in_python(name, monkeypatch):
    monkeypatch.setattr("fusee.runtime.entries.words_of", lambda step: [])
    with eager_threads():
        check(fusee.jit, each_matrix((SMALL | OTHERS)[name]), stack_of(12, "f8"), atol=1e-13)


@pytest.mark.parametrize("side", [3, 12])
@pytest.mark.parametrize(("function", "message"), [(np.linalg.inv, "Singular"), (np.linalg.cholesky, "not positive")])
def test_a_bad_matrix_in_a_loop_raises(jit, side, function, message):
    stack = np.stack([np.eye(side), np.ones((side, side)), np.eye(side)])
    with pytest.raises(np.linalg.LinAlgError, match=message):
        np.asarray(jit(each_matrix(function))(stack))


def test_a_step_in_python_keeps_its_place_and_may_raise(capsys):
    def f(x):
        @each(0, 9)
        def _(i):
            x[i] = np.partition(x, 2)[2] + i
            fusee.debug_print("{}", i)

    assert (
        "Python runs a step"
        in fusee.jit(lambda x: each(0, 9)(lambda i: fusee.debug_print("{}", x[i]))).lower(ramp(9)).explain()
    )
    with pytest.raises(IndexError, match="index 4 "):
        fusee.jit(f)(ramp(4))
    assert capsys.readouterr().out.split() == ["0", "1", "2", "3"]
    with pytest.raises(ValueError, match="Unknown format code"):
        fusee.jit(lambda x: each(0, 9)(lambda i: fusee.debug_print("{:d}", x[i])))(ramp(9))


# Transformations


def substituted(lower, b):
    return loop_nests.triangular_solve(lower, b)


def test_vmap_and_derivatives_go_through_a_nest(jit):
    lower, rows = np.tril(sample(5, 5, dtype="f8")) + 4 * np.eye(5), sample(3, 5, dtype="f8")
    assert_same(jit(fusee.vmap(substituted, (None, 0)))(lower, rows), np.linalg.solve(lower, rows.T).T, atol=1e-14)
    for jacobian in (fusee.jacfwd, fusee.jacrev):
        assert_same(jit(jacobian(substituted, 1))(lower, rows[0]), np.linalg.inv(lower), atol=1e-14)


def test_a_profile_sees_a_nest_and_the_kernels_in_it():
    nest, _, args = benchmark("stencil", 0.1)
    compiled = fusee.jit(nest)
    with fusee.profile() as profile:
        compiled(*args)
    assert re.search(r"nest0", str(profile)) and re.search(r"\b40\b", str(profile))


def test_nesting_traces_each_body_a_bounded_number_of_times(lower, caplog):
    def nested(depth, x, total):
        logging.warning("%d", depth)
        return total + x[0] if not depth else fori_loop(0, 3, lambda i, t: nested(depth - 1, x, t), 0) + total

    lower(lambda x: nested(12, x, 0), ramp(3))
    assert 0 < caplog.messages.count("0") <= 2 * 12


# Found by review


def test_a_write_to_a_moving_slice_has_a_gradient(jit):
    def f(x, n):
        y = x * 1
        y[:n] = x[5] * x[:n]
        each(0, 4)(lambda i: y.__setitem__(slice(i, None), y[i:].cumsum()))
        return y.sum()

    assert_same(jit(fusee.grad(f))(ramp(6), np.array(2)), jit(fusee.jacfwd(f))(ramp(6), np.array(2)))


def test_scan_sees_its_bodys_writes_to_the_sequence(jit):
    def f(x):
        def step(total, row):
            x[2] += 100
            return total + row, row

        return fusee.scan(step, 0.0, x)

    check(jit, f, ramp(4))


def test_a_0d_index_array_makes_a_copy(jit):
    def swap(a, k):
        row = a[k]
        a[k] += a[0]
        a[0] = row

    check(jit, swap, ramp(3, 2), np.array(1))


def test_a_traced_python_number_starts_a_carry(jit):
    def f(a):
        total = fori_loop(0, 3, lambda i, s: fori_loop(0, 3, lambda j, s: s + a[i, j], s), 0.0)
        return total, fori_loop(0, 3, lambda i, _: fori_loop(i, 3, lambda j, m: a[j].argmax() + m, i), 0)

    check(jit, f, ramp(3, 3))


def test_a_carry_is_a_predicate(jit):
    check(jit, lambda x: fori_loop(0, 3, lambda i, on: cond(on, lambda: x[i] > 1, lambda: x[i] < 3), True), ramp(3))


def test_a_moving_slice_can_be_joined_and_given_to_any_function(jit):
    for use in (lambda x, i: np.concatenate([x[:i], x[i + 1 :]]), lambda x, i: np.roll(x[: i + 1], 1)[:2]):
        check(jit, lambda x, use=use: fori_loop(0, 3, lambda i, s: s + use(x, i).sum(), 0.0), ramp(4))


def test_a_determinant_overflows_only_if_numpys_does(jit):
    check(jit, each_matrix(np.linalg.det), np.diag([1e200, 1e200, 1e-300])[None].repeat(2, 0), rtol=1e-12)


@pytest.mark.parametrize("statement", ["y[q[a:b]] += x[a:b]", "y[i] = x[a:b].argmax()", "y[i] = np.median(x[a:b])"])
def test_no_kernel_of_a_trip_covers_a_whole_array(statement):
    scope = {"np": np, "each": each}
    exec(f"def f(x, y, p, q):\n @each(0, 50)\n def _(i):\n  a, b = p[i], p[i + 1]\n  {statement}", scope)
    args = sample(800, dtype="f8"), ramp(800), np.arange(51) * 4, np.arange(800)[::-1]
    assert not re.search(r"(?<!up to) 800\b", fusee.jit(scope["f"]).lower(*args).explain().replace("(800", ""))
    check(fusee.jit, scope["f"], *args)
