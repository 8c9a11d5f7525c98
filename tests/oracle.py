"""Compares a compiled function with the same function in plain NumPy."""

import collections
import copy
import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import fusee


def ramp(*shape, dtype=np.float64):
    """1, 2, 3, ... in the given shape."""
    return np.arange(1, int(np.prod(shape)) + 1).astype(dtype).reshape(shape)


def assert_same(got, want, what="", rtol=None, atol=0):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{what}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want, err_msg=what)
        return
    if rtol is None:
        rtol = 100 * np.finfo(want.dtype).eps if want.itemsize > 2 else 0
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=what)
    zero = (want == 0) & (atol == 0)
    assert np.array_equal(np.signbit(got.real)[zero], np.signbit(want.real)[zero]), f"{what}: sign of zero"


def _is_on_gpu(x):
    return getattr(x, "device", "cpu") != "cpu"


def _outcome(f, args):
    try:
        result = f(*args)
        results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
        results = [r.block_until_ready() if _is_on_gpu(r) else r for r in results]  # a GPU call raises only now
        results = [r if _is_on_gpu(r) else np.asarray(r) for r in results]
    except Exception as error:
        return error
    return results + [a for a in args if isinstance(a, np.ndarray)]


def shares_memory(a, b):
    """For two arrays on one device. NumPy only compares addresses, so it can be shown a GPU's."""
    if _is_on_gpu(a) and a.size and b.size:
        return np.shares_memory(*(SimpleNamespace(__array_interface__=x.__cuda_array_interface__) for x in (a, b)))
    return not _is_on_gpu(a) and np.shares_memory(a, b)


def _assert_same_sharing(got, want, what):
    """A GPU's view of an uploaded argument can't share with the host's array, and its scalars are 0-d arrays."""
    for i, j in itertools.combinations(range(len(got)), 2):
        on_gpu = _is_on_gpu(got[i]), _is_on_gpu(got[j])
        if not any(on_gpu) or (all(on_gpu) and want[i].ndim and want[j].ndim):
            shares = shares_memory(got[i], got[j])
            assert shares == np.shares_memory(want[i], want[j]), f"{what}: shared memory of values {i} and {j}"


def check_calls(make, compile_, **tolerance):
    """Raise unless values, dtypes, shapes, mutation, shared memory and exceptions are NumPy's."""
    (plain, plain_calls), (f, calls) = make(), make()
    compiled = compile_(f)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for n, (plain_args, args) in enumerate(zip(plain_calls, calls)):
            with fusee.disable_jit():
                want = _outcome(plain, plain_args)
            got = _outcome(compiled, args)
            if isinstance(want, Exception):
                assert isinstance(got, type(want)), f"call {n}: no {type(want).__name__}"
                continue
            if isinstance(got, Exception):
                raise got
            assert len(got) == len(want), f"call {n}: number of results"
            for k, (g, w) in enumerate(zip(got, want)):
                assert_same(g, w, f"call {n}, value {k}", **tolerance)
            _assert_same_sharing(got, want, f"call {n}")


def check(jit, function, *args, **tolerance):
    """One call, on copies of `args`, which NumPy must not refuse."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), fusee.disable_jit():
        function(*copy.deepcopy(args))
    check_calls(lambda: (function, [copy.deepcopy(args)]), jit, **tolerance)


def sample(*shape, dtype=np.float32, seed=0):
    """Seeded values of both signs. Floats are multiples of 1/64, so that their sums are exact in any order."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(-50 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 50, shape).astype(dtype)
    real = rng.integers(-128, 128, (2, *shape)) / 64
    return np.asarray(real[0] + 1j * real[1] if dtype.kind == "c" else real[0]).astype(dtype)


def assert_same_tree(got, want, what="", is_on_gpu=False):
    """A GPU gives its own arrays, and 0-d ones for scalars. Everything else keeps its type."""
    if isinstance(want, (np.ndarray, np.generic, float)) or (is_on_gpu and isinstance(want, int)):
        assert is_on_gpu or type(got) is type(want), f"{what}: {type(got)}, not {type(want)}"
        return assert_same(got, want, what)
    assert type(got) is type(want), f"{what}: {got!r}, not {want!r}"
    if isinstance(want, dict):
        return assert_same_tree(list(got.items()), list(want.items()), what, is_on_gpu)
    if not isinstance(want, (list, tuple, collections.deque)):
        assert got == want, f"{what}: {got!r}, not {want!r}"
        return None
    assert len(got) == len(want), f"{what}: {got!r}, not {want!r}"
    for number, pair in enumerate(zip(got, want)):
        assert_same_tree(*pair, f"{what}[{number}]", is_on_gpu)
    return None


def check_story(story, backend, most_compiles=None):
    """`story(jit)` yields what a user sees along the way. That must not depend on whether `jit` does anything."""
    made = []

    def jit(function, **options):
        made.append(fusee.jit(function, backend=backend, **options))
        return made[-1]

    with fusee.disable_jit():
        want = [copy.deepcopy(seen) for seen in story(lambda function, **_: function)]
    got = [copy.deepcopy(seen) for seen in story(jit)]
    assert want and made
    assert_same_tree(got, want, story.__name__, backend == "triton")
    if most_compiles is not None:
        # On a GPU, what a call rebinds moves there.
        assert max(f.cache_info().misses for f in made) <= most_compiles + (backend == "triton")


class Stories(list):
    def __call__(self, most_compiles=None):
        return lambda story: self.append(pytest.param(story, most_compiles, id=story.__name__))


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def assert_slopes(function, *args, backend="numpy", orders=2, step=1e-5, rtol=1e-5):
    """Both modes against central differences along a seeded direction, to first order and then to second."""
    rng = np.random.default_rng(0)

    def direction(x):
        return (rng.normal(size=np.shape(x)) + (1j * rng.normal(size=np.shape(x)) if np.iscomplexobj(x) else 0))[...]

    tangents, weights = list(map(direction, args)), direction(function(*copy.deepcopy(args)))

    def total(*xs):
        return np.sum((function(*(x.copy() for x in xs)) * weights).real)

    def forward(f):
        return lambda *xs: fusee.jvp(f, list(xs), tangents)[1]

    def reverse(f):
        gradient = fusee.grad(f, argnums=tuple(range(len(args))))
        return lambda *xs: sum(np.sum((g * t).real) for g, t in zip(gradient(*xs), tangents))

    lower, higher = total, [forward(total), reverse(total)]
    for order in range(orders):
        ahead, behind = (np.asarray(lower(*((x + h * t)[...] for x, t in zip(args, tangents)))) for h in (step, -step))
        want, slopes = (ahead - behind) / (2 * step), [fusee.jit(f, backend=backend) for f in higher]
        for mode, slope in zip(["forward", "reverse"], slopes):
            np.testing.assert_allclose(np.asarray(slope(*args)), want, rtol, rtol, err_msg=f"{mode}, order {order + 1}")
        lower, higher = slopes[1], [forward(higher[1]), reverse(higher[1])]
