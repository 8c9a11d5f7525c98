"""One program for many sizes."""

import warnings

import numpy as np
import pytest
from oracle import assert_same, check_calls, check_story, sample

import fusee

WEIGHTS, CACHE = sample(12, 5, dtype="f8"), sample(400, 12, dtype="f8")


def noisy(*shape, dtype=np.float32):
    """Its sums depend on their order."""
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def smooth(x):
    out, level = np.empty(len(x)), 0.0
    for i in range(len(x)):
        level = 0.9 * level + x[i] / len(x)
        out[i] = level
    return out


def diffuse(u):
    for _ in range(20):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])


def solve(a, b):
    x = np.zeros(a.shape[0])
    for i in range(a.shape[0]):
        x[i] = b[i] - a[i, :i] @ x[:i] / len(b)
    return x


def vector(n):
    return (sample(n, dtype="f8"),)


CASES = {
    "normalise": (lambda x: (x - x.mean()) / (x.std() + 1), vector),
    "derived": (lambda x: np.concatenate([x[: len(x) // 2], np.arange(len(x)), x[2:] - x[:-2]]), vector),
    "rows": (softmax, lambda n: (sample(n, 64, dtype="f8"),)),
    "two axes": (lambda a: a.reshape(-1).max() + a.T, lambda n: (sample(n, 2 * n + 1),)),
    "strided": (lambda a: a * 2, lambda n: (sample(3, n + 2)[:, 1:-1],)),
    "product": (lambda x: np.tanh(x @ WEIGHTS), lambda n: (sample(n, 12, dtype="f8"),)),
    "prefix": (lambda position: softmax(CACHE[: position + 1] @ CACHE[0]) @ CACHE[: position + 1], lambda n: (n,)),
    "count": (lambda n: np.linspace(0, 1, n) + np.ones(n), lambda n: (n,)),
    "loop": (smooth, vector),
    "in place": (diffuse, vector),
    "moving slices": (solve, lambda n: (sample(n, n, dtype="f8"), sample(n, dtype="f8"))),
    "selection": (lambda x: np.sort(x[x > 0]), vector),
    "library": (lambda x: abs(np.fft.rfft(np.sort(x))), vector),
}
TRANSFORMED = {
    "grad": (fusee.grad(lambda x: np.sum(np.diff(x) ** 2)), lambda x: -2 * np.diff(np.diff(x), prepend=0, append=0)),
    "vmap": (fusee.vmap(np.sin), np.sin),
}


@pytest.mark.parametrize("name", CASES)
def test_many_lengths_need_few_programs(jit, backend, name):
    function, make = CASES[name]
    lengths = range(1, 301) if backend == "c" and name != "moving slices" else [1, 2, 3, 7, 11, 12, 0, 30, 31]
    compiled = jit(function)
    check_calls(lambda: (function, list(map(make, lengths))), lambda _: compiled, rtol=1e-9, atol=1e-9)
    assert compiled.cache_info().misses <= 8


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations_keep_sizes_general(jit, name):
    function, plain = TRANSFORMED[name]
    compiled = jit(function)
    for n in range(20, 32):
        assert_same(compiled(*vector(n)), plain(*vector(n)), atol=1e-12)
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize("target", ["c", "triton-interpreter"])
def test_lengths_up_to_ten_million_need_few_programs(target):
    f = fusee.jit(lambda x: x / x.sum(), backend=target)
    memory = np.empty(10**7, np.float32)
    for n in np.exp(np.random.default_rng(0).uniform(0, np.log(1e7), 1000)).astype(int):
        if not f._find((memory[:n],), {}, fusee.modes.PLAIN):
            f.lower(memory[:n]).compile()
    assert f.cache_info().misses <= 20


@pytest.mark.parametrize(
    ("function", "shape_for"),
    [
        (np.sum, lambda n: (n,)),
        (softmax, lambda n: (20, n)),
        (lambda a: a.mean(0), lambda n: (n, 9)),
        (lambda a: a @ a.T, lambda n: (5, n)),
    ],
)
def test_bits_do_not_depend_on_earlier_calls(jit, backend, function, shape_for):
    if backend == "triton" and function is softmax:
        pytest.skip("Triton shares a row among threads by what it knows divides the row's length")
    used = jit(function)
    for n in (50, 70, 3, 4, 24, 45, 129, 1500) if backend != "triton-interpreter" else (50, 70, 3, 100):
        x = noisy(*shape_for(n))
        assert np.asarray(used(x)).tobytes() == np.asarray(jit(function)(x)).tobytes(), n


@pytest.mark.parametrize("n", [61, 125, 1000])
def test_a_sum_keeps_its_bits_beside_narrower_types(n):
    rows, truths = noisy(20, n).astype("f8") / 7, np.arange(n) % 3 > 0
    alone, fused = fusee.jit(lambda x: x.sum()), fusee.jit(lambda x, m: (x.sum(), m.sum()))
    assert [fused(x, truths)[0] for x in rows] == list(map(alone, rows))


def test_memory_follows_the_present_call():
    f = fusee.jit(lambda x: np.cumsum(np.sort(x))[::-1] * 2)
    results = [f(sample(n)) for n in (4000, 9000, 2000)]
    assert f.cache_info().misses == 2 and results[-1].base is None and results[-1].nbytes == 8000


def test_python_sees_ints(backend):
    def story(jit):
        table = {4: "four", 5: "five"}
        f = jit(lambda x: (type(x.shape[0]), x.shape, x.size / 2, isinstance(len(x), int), np.shape(x), x.nbytes))
        g = jit(lambda x: (table.get(x.shape[0]), f"{len(x)} items", [0] * len(x), len(x) > 4))
        for n in (3, 4, 5, 6):
            yield f(sample(n)), g(sample(n))

    check_story(story, backend)


def test_errors_show_the_present_sizes(jit):
    f, g = jit(lambda x, i: x[i]), jit(lambda x, y: x + y)
    for n in (5, 6, 9):
        f(sample(n), np.array([1])), g(sample(n), sample(n))
    with pytest.raises(IndexError, match="index 8 is out of bounds for axis 0 with size 7"):
        np.asarray(f(sample(7), np.array([8])))
    with pytest.raises(ValueError, match=r"shapes \(7,\) \(8,\)"):
        g(sample(7), sample(8))


def test_the_line_that_forces_a_size_is_named():
    def f(x):
        return x + len(str(len(x)))

    compiled, line = fusee.jit(f, backend="numpy"), f"test_sizes.py:{f.__code__.co_firstlineno + 1}"
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in range(2, 14):
            compiled(sample(n))
    assert len(caught) == 1 and "x.shape[0]" in str(caught[0].message) and line in str(caught[0].message)
    assert line in compiled.lower(sample(20)).explain().partition("Each value of x.shape[0]")[2]


def test_a_block_that_serves_a_range_of_sizes_is_not_blamed_on_each_value():
    f = fusee.jit(lambda x: x.sum(1), backend="triton")
    f.lower(np.ones((8, 50)))
    lowered = f.lower(np.ones((8, 40)))
    assert "size0" in lowered.source and "its own program" not in lowered.explain()
