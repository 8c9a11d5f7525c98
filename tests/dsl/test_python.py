"""Python's own statements and built-in functions, on traced values."""

import bisect
import cmath
import dataclasses
import importlib.util
import itertools
import math
import random
import subprocess
import sys
import traceback
import types

import cloudpickle
import numpy as np
import pytest
from oracle import assert_same, check, check_calls, ramp, sample

import fusee

X, INTS = sample(40, dtype="f8"), sample(40, dtype="i8")


def decisions(function, *args):
    lines = fusee.jit(function).lower(*args).explain().splitlines()
    return [line.partition(" is ")[2].removesuffix(".") for line in lines if line.startswith("The loop at")]


def each_way(jit, function, *inputs, **tolerance):
    """One program must serve all the inputs."""
    compiled = jit(function)
    check_calls(lambda: (function, [(x.copy(),) for x in inputs]), lambda _: compiled, **tolerance)
    assert compiled.cache_info().misses == 1


def branches(x):
    if x[0] > 1 and not x[1] > 1:
        y = x + 1
    elif -1 < x[0] <= 0 or x[2] == 0:
        x[3] = 9
        y = x * 2
    else:
        return x[::-1] + 0 if x.sum() > 0 else -x
    return y + (x[4] or 3.0) + (x[5] > 0 and x[6])


def loop_else(x):
    for i in range(len(x)):
        if x[i] < 0:
            continue
        if x[i] > 1.9:
            break
        x[i] = 0
    else:
        i = -1
    return i


def early_return(x):
    for i in range(len(x)):
        for j in range(i):
            if x[i] == x[j]:
                return j, x[:5] * i
    return -1, x[:5] + 0


def endless(x):
    steps = 0
    while True:
        x = x / 2
        if (steps := steps + 1) > 50 or abs(x).max() < 0.1:
            return x, steps


def walrus(x):
    i = 0
    while i < 30 and (value := x[i]) < 1.5:
        i += 1
        x[i] += value / 8
    return i


def set_on_some_paths(x):
    if x[0] > 0:
        scale = x[1]
    for value in x:
        if value > 1:
            last = value
    return (scale if x[0] > 0 else 0.0) + last


def best_or_none(x):
    best = None
    for i, value in enumerate(x):
        if value > 1.9 and (best is None or value < x[best]):
            best = i
    return -1 if best is None else best


def swaps(x):
    u, v = x[:20], x[20:]
    for _ in range(int(abs(x[0]) * 5)):
        v[1:] = u[:-1] + 1
        u, v = v, u
    return u + 0


def rotates(x):
    older, old, new = x.copy(), x * 2, np.empty_like(x)
    for _ in range(71):
        new[:] = (older + old) / 2
        older, old, new = old, new, older
    return old, older


def updates_then_replaces(x):
    for _ in range(100):
        x += 1
        x = x / 2
    return x


def iterables(x):
    total, table = 0.0, x.reshape(5, 8)
    for (i, j), value in np.ndenumerate(table):
        total += value * i - j
    for i, j in np.ndindex(table.shape):
        table[i, j] += table[i - 1, j]
    for a, (n, b) in zip(reversed(x), enumerate(x[1:], 5)):
        total += a * b * n
    for i, j in itertools.product(range(5), range(7, 0, -2)):
        total -= table[i, j]
    for row in table:
        row[0] = total
    for value in x[: int(abs(x[1])) % 9]:
        total += value
    return total


def comprehensions(x):
    n = len(x)
    return (
        sum(x[i] * x[j] for i in range(n) for j in range(i) if x[j] > 0),
        max(abs(a - b) for a, b in zip(x, x[1:])),
        min((value for value in x if value > 1.9), default=9.0),
        min(range(n), key=lambda i: (x[i] * x[i], i)),
        any(value > 1.9 for value in x),
        all(x[i + 1] > -1.9 for i in range(n - 1)),
        np.array([[x[i] * x[j] for j in range(n)] for i in range(n)]),
        sum(x) + max(x),
    )


WEIGHTS, OFFSETS = np.arange(40.0), [(0, 1), (1, 0), (-1, 2)]


def tables(x):
    i = int(x[0] > 0) + 1
    rows, columns = OFFSETS[i]
    return WEIGHTS[x.argmax()] + (0.5, 1.5, 2.5)[i] + rows * columns + (i in (0, 2)) + (i in range(1, 9, 3))


class Body:
    def __init__(self, place):
        self.place, self.bounces = place, 0

    def move(self, by):
        self.place += by
        if abs(self.place) > 2:
            self.place, self.bounces = -self.place / 2, self.bounces + 1


def objects(x):
    body, counts, kinds = Body(x[0]), [0, 0], {"up": 0.0}

    def note(value):
        nonlocal moves
        if value > 0:
            moves += 1
            kinds["up"] += value

    moves = 0
    for value in x:
        body.move(value)
        note(value)
        counts[1] += body.bounces
    return body.place, counts[1], moves, kinds["up"]


@dataclasses.dataclass
class State:
    place: float
    steps: int


def records(x):
    state = State(x[0], 0)
    while abs(state.place) < 100:
        state = State(state.place * 2 + 0.25, state.steps + 1)
    return state.place, state.steps


def cleans_up(x):
    for i in range(len(x)):
        try:
            with np.errstate(all="ignore"):
                if x[i] > 1.5:
                    break
        finally:
            x[i] = 0
    return i


def walrus_and_break(x):
    i = 0
    while (j := i + 1) < len(x):
        if x[j] > 1.5:
            break
        i = j
    return i, j


def counts_on(x):
    for step in itertools.count(3, 2):
        x = x / 2
        if abs(x).max() < 1e-3:
            return step + sum(n for n, value in zip(itertools.count(), x) if value > 0)


def orders(x):
    a, b, c = (int(value > 0) for value in x[:3])
    tests = [(a, b) == (b, c), (a, b) != (b, c), (a, x[3]) < (b, x[4]), [a, b] >= [a], 0 in (a, b)]
    tests += [(a, b) in [(0, 1), (1, 1)]]
    low, middle, high = sorted((x[0], x[1], x[2]), key=abs)
    places = bisect.bisect_left([-1.0, 0.0, 1.0], x[0]), bisect.bisect(np.sort(x), x[1])
    return np.array(tests), low, middle, high, sorted(x[:5], reverse=True)[1], *places


def lists_into_a_moving_slice(x):
    table, row = np.zeros((6, 2)), int(abs(x[0]) * 2)
    table[row : row + 2] = [[x[0], x[1]], [x[1], 2]]
    return table


PROGRAMS = [branches, loop_else, early_return, endless, walrus, set_on_some_paths, best_or_none, swaps, rotates]
PROGRAMS += [updates_then_replaces, iterables, tables, objects, records, cleans_up]
PROGRAMS += [walrus_and_break, counts_on, orders, lists_into_a_moving_slice]


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_gives_pythons_answer(jit, function):
    each_way(jit, function, *(sample(40, dtype="f8", seed=seed) for seed in range(6)), atol=1e-300)


def test_comprehensions_are_loops(jit):
    each_way(jit, comprehensions, X[:20], -X[20:], atol=1e-300)
    assert set(decisions(comprehensions, X)) == {"compiled"}


def test_attributes_of_an_argument_are_rebound_in_a_loop(jit):
    def run(body, steps):
        for step in steps:
            body.move(step)

    ours, theirs = Body(0.5), Body(0.5)
    for _ in range(2):
        jit(run)(ours, X), run(theirs, X)
    assert (float(ours.place), int(ours.bounces)) == (theirs.place, theirs.bounces)


def numbers(x, n):
    a, b, k, z = x[0], float(x[1]), int(n[0]), complex(x[2], x[3])
    return (
        *(
            int(a * 3),
            bool(a),
            abs(b),
            round(a * 2),
            round(b / 7, 2),
            round(b * 1e3, -2),
            *divmod(k, 7),
            *divmod(b, 0.75),
        ),
        *(max(1.0, x.max()), min(a, b, 0.0), max(k, 3), pow(k, 5, 11), len(x[: k % 5]), math.floor(b), math.ceil(a)),
        *(
            math.gcd(k, 18),
            math.lcm(k, 4, 6),
            math.isqrt(k * k + 3),
            math.factorial(k % 9),
            math.comb(abs(k), 3),
            math.perm(7, k % 9),
        ),
        *(
            math.fsum(x),
            math.prod(x[:3]),
            math.dist(x[:2], x[2:4]),
            math.hypot(a, b, 2),
            math.isclose(a, b, rel_tol=0.9),
        ),
        *(
            math.remainder(a * 9, 2),
            math.ulp(b),
            *math.modf(b),
            *math.frexp(b),
            math.ldexp(b, k),
            math.erfc(a),
            math.gamma(a + 3),
        ),
        *(
            cmath.exp(z),
            cmath.sqrt(z),
            cmath.log(z),
            *cmath.polar(z),
            cmath.rect(a, b),
            cmath.isclose(z, z),
            math.lgamma(b + 9),
        ),
    )


def test_functions_of_numbers(jit):
    for start in (0, 4, 8):
        check(jit, numbers, X[start:], INTS[start:], atol=1e-15)


# What is unrolled


def test_a_long_loop_stays_one_and_takes_any_count():
    def f(x, n):
        for i in range(n):
            x[i % 40] += i

    compiled = fusee.jit(f)
    for n in (10**5, 3, 0, -1):
        check(lambda _: compiled, f, X, n)
    assert compiled.cache_info().misses == 1 and decisions(f, X, 10**9) == ["compiled"]


def appends(x):
    rows = []
    for i in range(20):
        rows.append(x[i] * 2)
    return np.array(rows)


def halves(x):
    n = 32
    while n > 1:
        n //= 2
        x = x[:n] + x[n : 2 * n]
    return x


def picks_layers(x):
    layers = {f"w{i}": i + 0.5 for i in range(30)}
    for i in range(30):
        x = x * layers.get(f"w{i}", 0) % 3
    return x


def taylor(x):
    total, factorial = 0.0, 1
    for k in range(1, 30):
        factorial *= k
        total += x[0] ** k / factorial
    return total


def counts_a_size(x):
    size = 0
    for i in range(30):
        size += i % 2
    return np.zeros(size) + x[0]


def fuses(x):
    big = np.tile(x, 200)
    for _ in range(20):
        big = (big * big + 1) % 3
    return big


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (appends, "calls list.append"),
        (halves, "changes its length"),
        (picks_layers, "as a key"),
        (taylor, "outgrow 64 bits"),
        (counts_a_size, "no data"),
        (fuses, "fuse"),
    ],
)
def test_what_python_must_run_is_unrolled(function, why):
    check(fusee.jit, function, X)
    (decision,) = decisions(function, X)
    assert decision.startswith("unrolled") and why in decision


def test_checks_on_a_carried_array_do_not_unroll_a_loop():
    def f(a):
        for _ in range(100):
            a = a / 2 + a[np.unravel_index(a.argmax(), a.shape)]
        return a

    assert decisions(f, X.reshape(5, 8)) == ["compiled"]


def test_a_count_that_a_compiled_loop_makes_can_be_a_size():
    def f(x):
        size = 0
        for i in range(len(x)):
            x[i] += size
            size += i % 2
        return np.zeros(size), x[:size] + 0

    check(fusee.jit, f, X)
    assert decisions(f, X) == ["compiled"]


def test_a_trial_repeats_no_side_effect():
    seen = []

    def f(x):
        counter = itertools.count()
        for i in range(20):
            x = x + next(counter)
            seen.append(i)
        return x

    assert_same(fusee.jit(f)(X), X + 190)
    assert seen == list(range(20))


def test_deep_nests_trace_each_body_a_few_times():
    def nested(x, depth):
        total = 0
        for i in range(20):
            if x[i] > 5:
                break
            total += nested(x, depth - 1) if depth else x[i]
        return total

    def length(depth):
        return len(fusee.jit(lambda x: nested(x, depth)).lower(X).ir.splitlines())

    assert length(9) < 2.5 * length(4)


# Exceptions


class Stop(Exception):
    def __init__(self, place, value):
        super().__init__(f"at {place}: {value:.2f}")
        self.place = place


def raises(x):
    for i, value in enumerate(x):
        if value > 1.9:
            raise Stop(i, value)
        assert value > -1.95, "%d is %r in %s" % (i, float(value), x[:2])  # noqa: UP031
        x[i] = 1 / float(value) + 7 // (i - 39)


@pytest.mark.parametrize("x", [np.full(40, 0.5), np.zeros(40), np.linspace(1, 2, 40), np.linspace(-1, -2, 40)])
def test_the_users_own_exception_has_its_values(jit, x):
    with pytest.raises(Exception) as wanted:
        raises(x.copy())
    with pytest.raises(wanted.type) as caught:
        jit(raises)(x.copy())
        fusee.synchronize()
    if wanted.type is not ZeroDivisionError:
        assert caught.type is wanted.type and str(wanted.value).startswith(str(caught.value))
        assert getattr(caught.value, "place", None) == getattr(wanted.value, "place", None)
    assert "test_python.py" in "".join(traceback.format_exception_only(caught.value))


def test_the_earliest_trips_values_are_reported(jit):
    def f(x):
        for i in range(len(x)):
            if x[i] > 50:
                raise ValueError(f"{x[i]} at {i}")
            x[i] = 0

    with pytest.raises(ValueError, match=r"^51\.0 at 50"):
        jit(f)(ramp(200))
        fusee.synchronize()


def test_an_untaken_arm_raises_nothing(jit):
    def f(x, n):
        return x[99] + 1 / n if x[0] > 5 else x[1]

    for n in (0, 2):
        check(jit, f, X, n)
    with pytest.raises(IndexError):
        np.asarray(jit(f)(X + 9, 0))


def test_a_python_int_does_not_wrap(jit):
    def f(x):
        product = 1
        for value in x:
            product *= int(value)
        return product

    assert jit(f)(ramp(15)) == math.factorial(15)
    with pytest.raises(OverflowError):
        np.asarray(jit(f)(ramp(30)))


def test_reading_an_unset_name_raises(jit):
    with pytest.raises(UnboundLocalError, match="'last'"):
        np.asarray(jit(set_on_some_paths)(np.zeros(40)))


def test_a_traceback_shows_the_users_lines():
    def f(x):
        while x[0] > 0:
            if x[1] > 0:
                x.no_such_thing()

    with pytest.raises(AttributeError) as caught:
        fusee.jit(f)(X)
    own = [(frame.name, frame.line) for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert own[1:] == [("f", "while x[0] > 0:"), ("f", "if x[1] > 0:"), ("f", "x.no_such_thing()")]


def test_print_in_a_loop(jit, capsys):
    def f(x):
        for i in range(30):
            if x[i] > 1.5:
                print(i, f"is {x[i]:6.2f}", x[:2], end=";")

    f(X)
    wanted = capsys.readouterr().out
    for _ in range(2):
        jit(f)(X)
        assert capsys.readouterr().out == wanted != ""


def recurses(x):
    return recurses(x / 2) + 1 if x[0] > 1 else 0


def changes_shape(x):
    while x[0] > 0:
        x = x[1:]
    return x


def catches(x):
    try:
        return x[int(x[0])]
    except IndexError:
        return 0.0


def writes_either(x):
    y = x
    if x[0] > 0:
        y = x * 2
    y[0] = 1


def appends_on_data(x):
    found = []
    if x[0] > 0:
        found.append("positive")


def appends_for_ever(x):
    rows = []
    for i in range(10**7):
        rows.append({"value": x[i % 40] * 2 + 1})


def cycles(x):
    for sign in itertools.cycle((1, -1)):
        if x[0] * sign > 0:
            break


def may_return_nothing(x):
    if x[0] > 0:
        return x


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (recurses, "recursion .* as a loop"),
        (changes_shape, r"'x' is an array of float64\[40\] on one path and an array of float64\[39\]"),
        (catches, "IndexError.*`try`.*Test for"),
        (writes_either, r"which array 'y' is.*\.copy\(\)"),
        (appends_on_data, "can hold numbers"),
        (appends_for_ever, "can hold numbers"),
        (cycles, "long iterator.*`while`"),
        (may_return_nothing, "the result is None on one path"),
    ],
)
def test_a_refusal_names_the_line_and_a_way_out(function, pattern):
    with pytest.raises(fusee.UnsupportedError, match=pattern) as caught:
        fusee.jit(function)(X.copy())
    first = function.__code__.co_firstlineno
    assert caught.value.line.file == __file__ and first < caught.value.line.number <= first + 4


# Random draws


def walks(x, rng):
    for i in range(len(x)):
        if x[i] > 0 or rng.random() < 0.5:
            x[i] += rng.normal(x[i], 2) + rng.uniform(-1, 3) + rng.exponential(0.5)
    return x + rng.random(len(x))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_draws_give_numpys_stream(jit, make):
    ours, theirs, compiled = make(1), make(1), jit(walks)
    for _ in range(2):
        assert_same(compiled(X.copy(), ours), walks(X.copy(), theirs), rtol=0)
    assert ours.random() == theirs.random()


def seeds(x, seed):
    np.random.seed(seed)
    random.seed(seed)
    own, fixed = np.random.default_rng(seed), np.random.default_rng(5)
    x[: fixed.integers(3, 9)] = 0
    for i in range(len(x)):
        x[np.random.randint(0, i + 1)] += own.integers(9) + fixed.standard_normal() + random.gauss(0, 1)


def test_seeding_happens_on_each_call(jit):
    compiled = jit(seeds)
    check_calls(lambda: (seeds, [(X.copy(), seed) for seed in (1, 1, 2)]), lambda _: compiled, rtol=0)
    assert compiled.cache_info().misses == 1


# Where it works


def sweep(x):
    total = 0.0
    for i in range(1, len(x)):
        for j in range(i):
            total += x[i] * x[j] if x[j] > 0 else math.sin(x[i])
    return total


def test_under_grad_and_vmap(jit):
    x, step = X[:9] + 0.001, 1e-6 * np.eye(9)
    assert_same(jit(fusee.grad(sweep))(x), [(sweep(x + d) - sweep(x - d)) / 2e-6 for d in step], atol=1e-7)
    rows = sample(3, 40, dtype="f8")
    for function in (sweep, loop_else, best_or_none):
        assert_same(jit(fusee.vmap(function))(rows), [function(row.copy()) for row in rows])


def test_numbas_helpers_and_prange(jit):
    """With stand-ins of the same form, since Numba needn't be installed."""
    prange = type("prange", (), {"__module__": "numba.misc.special"})
    helper = type("CPUDispatcher", (), {"__module__": "numba.core.registry", "py_func": staticmethod(sweep)})()

    def f(x):
        for i in prange(len(x)):
            x[i, 0] = helper(x[i])
        return x

    rows = sample(30, 6, dtype="f8")
    assert_same(np.asarray(jit(f)(rows.copy()))[:, 0], list(map(sweep, rows)))


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_file_that_has_changed_is_not_believed(tmp_path):
    text = "def f(x, y):\n    return x - y\n\ndef g(x):\n    return x if x[0] > 0 else -x\n"
    (tmp_path / "edited.py").write_text(text)
    module = imported(tmp_path / "edited.py")
    (tmp_path / "edited.py").write_text(text.replace("x - y", "y - x").replace("> 0", "> 1"))
    assert_same(fusee.jit(module.f)(X, X * 2), -X, atol=1e-300)
    with pytest.raises(fusee.TracedValueError, match="source"):
        fusee.jit(module.g)(X)


def test_a_pickle_carries_the_source(tmp_path):
    text = "def sign(v):\n    return 1 if v > 0 else -1\n\ndef f(x):\n    return sum(sign(v) for v in x)\n"
    (tmp_path / "gone.py").write_text(text)
    pickled = cloudpickle.dumps(fusee.jit(imported(tmp_path / "gone.py").f))
    (tmp_path / "gone.py").unlink()
    script = "import pickle, sys, numpy as np; print(pickle.load(sys.stdin.buffer)(np.arange(-9, 90)))"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled).split() == [b"79"]


class Base:
    def scaled(self, x):
        return x * 2 if x[0] > 0 else x * 3


class Derived(Base):
    __shift = 1

    def scaled(self, x):
        if x[1] > 0:
            return super().scaled(x) + self.__shift
        return x + 0

    __call__ = scaled


def test_methods_lambdas_and_closures(jit):
    holder = types.SimpleNamespace(pair=[lambda x: x if x[0] > 0 else x * 2, lambda x: x if x[0] > 0 else x * 3])
    inner = fusee.jit(Derived().scaled)
    each_way(jit, lambda x: Derived()(x) + holder.pair[0](x) - holder.pair[1](x) + inner(x), X, -X, abs(X), atol=1e-300)


def test_trips_share_lanes_though_a_check_follows_their_inner_loop():
    def halvings(x):
        counts = np.empty(len(x), np.int8)
        for i, value in enumerate(x):
            n = 0
            while value > 1:
                value, n = value / 2, n + 1
            if n > 100:
                raise ValueError(f"{i} takes {n}")
            counts[i] = n
        return counts

    compiled, x = fusee.jit(halvings), 2.0 ** (np.arange(5000) % 90)
    assert "going[lane]" in compiled.lower(x).source
    np.testing.assert_array_equal(compiled(x), halvings(x))
    x[[1003, 1005, 4000]] = 2.0**120, 2.0**110, 2.0**105
    with pytest.raises(ValueError, match="1003 takes 120"):
        compiled(x)
