"""Calling a jitted function: pytrees, the cache, Python scalars and objects."""

import array
import collections
import copy
import ctypes
import dataclasses
import functools
import inspect
import math
import pickle
import threading
import warnings

import numpy as np
import pytest
from oracle import assert_same, check, check_calls, sample

import fusee

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class State:
    u: np.ndarray
    name: str
    time: float = 0.0


class Box:
    def __init__(self, *contents):
        self.contents = contents


fusee.register_pytree_node(Box, lambda box: (box.contents, None), lambda _, contents: Box(*contents))


@fusee.jit
def doubled(x):
    return x * 2


def test_pytrees_in_and_out(jit):
    def f(tree, *, scale):
        pair = tree["z"][0]
        return {"b": Pair(pair.left * scale, None), "a": [Box(tree["a"].contents[0] + 1), "text", 3]}

    x = sample(3)
    result = jit(f)({"z": [Pair(x, 1)], "a": Box(x)}, scale=2)
    assert list(result) == ["b", "a"] and result["b"].right is None and result["a"][1:] == ["text", 3]
    assert_same(result["b"].left, x * 2)
    assert_same(result["a"][0].contents[0], x + 1)


def test_one_compile_for_each_signature():
    f = fusee.jit(lambda x, s: x * s)
    for x, s in [(sample(3), 1.0), (sample(3, seed=1), 2.5), (sample(4), 2.5), (sample(3), 2), (sample(3), 7)]:
        assert_same(f(x, s), x * s)
    assert (f.cache_info().hits, f.cache_info().misses) == (2, 3)
    f.clear_cache()
    assert f.cache_info() == (0, 0)


def test_repeated_calls_still_notice_every_change():
    def f(x, state, options, mode="plain"):
        state.u = state.u + x
        return x * options["scale"] if mode == "plain" else -x, options["more"] is state

    compiled, x = fusee.jit(f), sample(4)
    variants = [
        lambda s: ((x, s, {"scale": 2, "more": State(x, "")}), {}),
        lambda s: ((x, s, {"scale": 2.5, "more": State(x, "")}), {}),
        lambda s: ((x, s, {"scale": 2, "more": s}), {}),
        lambda s: ((x, s, {"more": State(x, ""), "scale": 2}), {}),
        lambda s: ((x[::-1], s, {"scale": 2, "more": State(x, "")}), {}),
        lambda s: ((x.astype(np.float64), s, {"scale": 2, "more": State(x, "")}), {}),
        lambda s: ((x, s, {"scale": 2, "more": State(x, "")}), {"mode": "other"}),
    ]
    for variant in variants * 2:
        for _ in range(3):
            ours, plain = State(x, ""), State(x, "")
            got, want = (g(*variant(s)[0], **variant(s)[1]) for g, s in ((compiled, ours), (f, plain)))
            assert_same(got[0], want[0]), assert_same(ours.u, plain.u)
            assert got[1] == want[1]
    assert compiled.cache_info() == (36, 6)  # the order of the keys was never read


def test_a_cpu_call_with_numpy_returns_numpy():
    array, total = fusee.jit(lambda x: (x + 1, x.sum()))(sample(3))
    assert type(array) is np.ndarray and type(total) is np.float32
    assert type(doubled(fusee.asarray(sample(3)))) is fusee.Array


def test_decorator_forms_and_nesting():
    @fusee.jit(static_argnames="n")
    def f(x, n):
        """Documented."""
        assert type(n) is int
        return doubled(x) + n

    assert_same(f(sample(3), 2), sample(3) * 2 + 2)
    assert_same(f(sample(3), n=3), sample(3) * 2 + 3)
    assert f.lower(sample(3), 2).stats.kernels == 1
    assert (f.__name__, f.__doc__, f.__wrapped__(1, 1)) == ("f", "Documented.", 3)


def test_scalars_are_specialised_only_as_far_as_python_asks(jit):
    def f(x, n, dt):
        assert isinstance(n, int) and isinstance(dt, float)
        for _ in [None] * n:
            x = x + math.sqrt(dt) * x if dt > 0 else x - dt
        return x

    compiled = jit(f)
    for n, dt in [(2, 0.25), (2, 4.0), (2, 1.0), (2, -1.0), (2, -3.0), (3, 1.0)]:
        assert_same(compiled(sample(3), n, dt), f(sample(3), n, dt))
    assert compiled.cache_info().misses == 3


def test_an_int_argument_indexes_without_recompiling(jit):
    def f(x, k):
        row = x[k]
        row += 1
        x[k - 1 : k + 1, 0] = 5
        return x[k] * x[:, k][:4]

    compiled = jit(f)
    check_calls(lambda: (f, [(sample(6, 4), k) for k in (1, 2, 3)]), lambda _: compiled)
    assert compiled.cache_info().misses == 1
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        compiled(sample(6, 4), 6)


def test_attributes_are_read_on_each_call_and_written_back(jit):
    class Simulation:
        def __init__(self):
            self.state, self.rate, self.myself = State(sample(5), "heat"), 0.5, self

        def step(self):
            self.state.u = self.myself.state.u * self.rate
            self.state.time += self.rate

        compiled = jit(step)

    plain, ours = Simulation(), Simulation()
    for rate in (0.5, 2.0, 4.0):
        plain.rate = ours.rate = rate
        plain.step(), ours.compiled()
    assert_same(ours.state.u, plain.state.u)
    assert type(ours.state.time) is float and ours.state.time == 6.5


def test_views_of_arguments_are_returned_as_views():
    x = sample(4, 6)
    same, view, row = fusee.jit(lambda x, k: (x, x[::-1, 1:].T, x[k]))(x, 2)
    assert same is x and np.shares_memory(view, x) and np.shares_memory(row, x[2])
    assert_same(view, x[::-1, 1:].T)


def test_creation_in_helpers_and_closures(jit):
    from math import exp

    from numpy import zeros

    def laplacian(u):
        out = zeros(u.shape)
        out[1:-1] = u[2:] - 2 * u[1:-1] + u[:-2]
        return out

    def f(u):
        assert isinstance(u, np.ndarray) and u.dtype == np.float64
        weights = np.array([u[0], 1.0, exp(u[1])]) * np.float32(u[2])
        return laplacian(u)[np.arange(u.size) % 2 == 0], weights, np.eye(2) * np.full(2, u[3])

    check(jit, f, sample(7, dtype=np.float64))
    assert zeros is np.zeros and type(np.zeros(1)) is np.ndarray


def test_scalar_types_keep_their_identity():
    def f(x):
        return x.dtype.type is np.float32, np.float32 is x.dtype.type, np.float32(x[0]) is not None

    assert fusee.jit(f)(sample(2)) == (True, True, True)


@functools.cache
def wavenumbers(count):
    return np.arange(count) * np.ones(1)


def test_a_memoised_helper_keeps_real_arrays():
    for function in (lambda x: x * wavenumbers(len(x)), lambda x: x + wavenumbers(len(x))):
        assert_same(fusee.jit(function)(sample(5)), function(sample(5)))
    assert type(wavenumbers(5)) is np.ndarray


def test_masks(jit):
    def f(x, labels):
        x[x > 1] = 0
        x[x < 0] = np.exp(x[x < 0]) * 2
        x[labels == 1, 0] += 1
        return x[labels == 2].mean(0), x[x > 0].max(), (x[labels == 0] * 2).sum()

    check(jit, f, sample(12, 3), np.arange(12) % 3)


def test_donation_updates_in_place(jit, backend):
    f = jit(lambda x, i: x.at[i].add(1.0), donate_argnums=0)
    x = fusee.device_put(np.zeros(1000), "cuda" if backend == "triton" else "cpu")
    stats = f.lower(x, np.array([3, 3])).stats
    assert (stats.kernels, stats.copies) == (1, 0)
    assert np.asarray(f(x, np.array([3, 3])))[3] == 2
    with pytest.raises(RuntimeError, match="donated"):
        np.asarray(x)


def test_irregular_arguments(jit):
    def f(x):
        x += 1
        return x * 2

    unaligned = np.zeros(33, np.uint8)[1:].view(np.float64)
    for x in (unaligned, np.arange(4, dtype=">i4"), np.zeros(4, "f4,u1")["f0"], sample(50, 40)[:, 3]):
        want = (x + 1).astype(x.dtype.newbyteorder("="))
        assert_same(jit(f)(x), want * 2)
        assert np.array_equal(x, want)
    with pytest.raises(ValueError, match="read-only"):
        jit(f)(np.broadcast_to(1.0, (3,)))


def test_one_warning_names_the_argument_that_keeps_changing():
    f = fusee.jit(lambda x, steps: x * len([0] * steps), backend="numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for steps in range(12):
            f(sample(20), steps)
    assert len(caught) == 1 and "argument steps" in str(caught[0].message) and caught[0].filename == __file__


def test_threads_share_one_function(jit):
    f, results = jit(lambda x: (np.exp(x) * 2).sum(0) + x), {}
    inputs = [sample(300, 40, seed=seed) for seed in range(4)]
    threads = [threading.Thread(target=lambda n=n: results.update({n: f(inputs[n])})) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert f.cache_info() == (3, 1)
    for n, x in enumerate(inputs):
        assert_same(results[n], (np.exp(x) * 2).sum(0) + x)


def test_disable_jit_runs_plain_python():
    with fusee.disable_jit():
        assert fusee.jit(lambda x: type(x))(sample(2)) is np.ndarray


def test_jitted_functions_pickle():
    assert_same(pickle.loads(pickle.dumps(doubled))(sample(2)), sample(2) * 2)
    assert_same(pickle.loads(pickle.dumps(fusee.jit(np.negative)))(sample(2)), -sample(2))


def test_a_function_of_no_module_is_warned_of_its_ninth_compile():
    f = fusee.jit(eval("lambda x: x + 1", {}), backend="numpy")  # as sympy.lambdify makes them
    with pytest.warns(match="compiled"):
        assert [f(sample(*[1] * n)).ndim for n in range(1, 11)] == list(range(1, 11))


def test_an_object_from_a_module_whose_name_starts_like_ours_is_taken_apart():
    state = type("State", (), {"__module__": "fusee_model"})()
    f, state.u = fusee.jit(lambda state: state.u * 2), np.ones(3)
    f(state)
    state.u[:] = 4
    assert_same(f(state), state.u * 2)


def test_wrappers_have_the_signatures_of_their_functions():
    class Model:
        @fusee.jit
        def apply(self, x, scale=2):
            return x * scale

    for wrapper in (Model.apply, fusee.grad(Model.apply), fusee.jit(fusee.checkpoint(Model.apply))):
        assert inspect.getfullargspec(wrapper).args == ["self", "x", "scale"]
    assert str(inspect.signature(Model().apply)) == "(x, scale=2)"


def test_an_array_like_that_would_be_static_is_refused():
    table = type("Table", (), {"__module__": "numpy.frames", "__array__": lambda self, *_, **__: np.ones(3)})()
    with pytest.raises(fusee.UnsupportedError, match="Table is not supported.*np.asarray"):
        fusee.jit(lambda x: np.asarray(x) * 2)(table)
    assert fusee.jit(lambda settings: settings["rate"] * 2)({"rate": 2, "unused": table}) == 4


class InstalledTable:
    """Like a pandas Series: mutable, unhashable, and an installed library's."""

    __module__, __hash__ = "numpy.frames", None

    def __init__(self):
        self.values = [1.0, 1.0]

    def __array__(self, *args, **kwargs):
        return np.array(self.values)

    def __getitem__(self, key):
        return self.values[key]

    def __setitem__(self, key, value):
        self.values[key] = value


MUTABLE_DATA = [InstalledTable(), array.array("d", [1, 2]), memoryview(bytearray(2)), (ctypes.c_double * 2)()]
USES = {
    "converted": lambda x, held: x * np.asarray(held["data"]),
    "operand": lambda x, held: held["data"] * x,
    "indexed": lambda x, held: x * held["data"][0],
    "method": lambda x, held: x * held["data"].__getitem__(0),
    "under_grad": lambda x, held: fusee.grad(lambda x, held: (x + held["data"]).sum())(x, held),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("data", MUTABLE_DATA, ids=lambda data: type(data).__name__)
def test_mutable_data_never_goes_stale(data, use):
    compiled, data = fusee.jit(USES[use]), data if type(data) is memoryview else copy.deepcopy(data)
    for value in (3, 5):
        data[0] = value
        assert_same(compiled(np.ones(2), {"data": data}), USES[use](np.ones(2), {"data": data}))


@pytest.mark.parametrize("data", MUTABLE_DATA, ids=lambda data: type(data).__name__)
def test_mutable_data_can_be_held_moved_and_returned(jit, data):
    def f(held):
        held["spare"] = held["data"]
        return held["x"] * 2, held["data"], isinstance(held["data"], type(data))

    held = {"x": np.ones(2), "data": data, "spare": None}
    doubled, returned, is_of_its_class = jit(f)(held)
    assert_same(doubled, [2.0, 2.0])
    assert returned is data and held["spare"] is data and is_of_its_class
