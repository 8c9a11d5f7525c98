"""Python's questions, exceptions and numbers get Python's answers."""

import collections.abc
import contextlib
import datetime
import decimal
import fractions
import functools
import json
import math
import numbers
import statistics

import numpy as np
import pytest
from oracle import Box, Stories, assert_same_tree, check_story, ramp

import fusee

X, ARRAYS, FAST, story = ramp(4), (np.ndarray, list), Box(), Stories()
size = functools.singledispatch(lambda _: "other")
size.register(np.ndarray, lambda _: "array")
size.register(float, lambda _: "float")


def matched(value):
    match value:
        case bool():
            return "bool"
        case int() | float():
            return "number"
        case np.ndarray():
            return "array"


QUESTIONS = {
    "type": lambda x, a: (type(x) is np.ndarray, type(a) is int, type(x[0]) is np.float64, type(a / 2).__name__),
    "isinstance": lambda x, a: (isinstance(x, ARRAYS), isinstance(x, np.ndarray | list), isinstance(x[0], float)),
    "abstract": lambda x, a: [
        isinstance(v, (numbers.Real, collections.abc.Iterable)[n]) for v in (x[0], a) for n in (0, 1)
    ],
    "hasattr": lambda x, a: (hasattr(x.sum(), "__len__"), hasattr(x, "__len__"), hasattr(a, "shape"), callable(x)),
    "isscalar": lambda x, a: (np.isscalar(a), np.isscalar(x[0]), np.isscalar(x), np.iterable(x[0]), np.iterable(x)),
    "dispatch": lambda x, a: (size(x), size(a), size(a / 2), size(x[0])),
    "match": lambda x, a: (matched(x), matched(a), matched(a > 0), matched(x[0])),
    "identity": lambda x, a: ((a > 2) is True, x is x, np.asarray(x) is x, x[:] is x, x.dtype.type is np.float64),
    "keys": lambda x, a: {f"k{k}": {2: "two", 3: "three"}[a] for k in np.arange(3)} | {a: hash(a), (a, 1): {a}},
    "text": lambda x, a: (f"{x.sum():.2f} {a:03d}", "%d: %.1f" % (a, x[0]), str(a), repr(x[1]), "{}".format(x)),  # noqa: UP031, UP032
    "json": lambda x, a: json.dumps({"a": [a, a / 2]}),
    "library": lambda x, a: (
        datetime.timedelta(hours=a),
        decimal.Decimal(a),
        fractions.Fraction(a, 4),
        statistics.mean([a, 1.0]),
    ),
    "big ints": lambda x, a: (pow(a, 2, 5), a**70, math.factorial(a * 10), -a // 2, ~(a > 2)),
    "flags": lambda x, a: (x.flags.writeable, np.broadcast_to(x, (2, 4)).flags.writeable),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_gets_pythons_answer(name, jit, backend):
    compiled = jit(QUESTIONS[name])
    for args in [(X, 2), (np.broadcast_to(-X, (4,)), 3), (X, 2)]:
        assert_same_tree(compiled(*args), QUESTIONS[name](*args), name, backend == "triton")


@story()
def objects_keep_their_identity(jit):
    @jit
    def f(a, out, mode, op):
        if out is not a:
            out[...] = 0
        out += a
        return mode is FAST, mode == FAST, mode in {FAST: 1}, op is np.mean, op in (np.min, np.max)

    y, z = ramp(4), ramp(4)
    for args in [(y, y, FAST, np.mean), (y, z, Box(), np.max), (y, y[:], FAST, np.max)] * 2:
        yield f(*args), y, z


@story(4)
def a_caught_exception_is_guarded(jit):
    @jit
    def f(x, dt):
        try:
            rate = 1 / dt
        except ZeroDivisionError:
            rate = 0.0
        with contextlib.suppress(ValueError):
            rate += int(dt) * 0
        return x * rate

    for dt in (0.0, 2.0, math.nan, 2.5, 0.0):
        yield f(X, dt)


@story()
def a_missing_key_or_attribute_is_guarded(jit):
    table, box = {}, Box()

    @jit
    def f(x):
        try:
            return x * table["k"] * box.k
        except (KeyError, AttributeError) as error:
            return x * len(type(error).__name__)

    yield f(X)
    table["k"] = 2.0
    yield f(X)
    box.k = 3.0
    yield f(X)
    table.clear()
    yield f(X)


@story()
def what_was_done_before_a_raise_stays_done(jit):
    log = []

    @jit
    def f(x, n):
        x += 1
        log.append(n)
        if n < 0:
            raise KeyError(n, f"at {x[0]}")
        return x[n]

    x = ramp(4)
    for n in (-1, 0, -2, 9):
        try:
            yield f(x, n)
        except (KeyError, IndexError) as error:
            yield error.args if n < 0 else "out of bounds", x, log


@story()
def what_is_not_reached_raises_nothing(jit):
    @jit
    def f(x, d, i, empty):
        total = fusee.cond(d != 0, lambda: x * (1 / d), lambda: x) + fusee.cond(i < 4, lambda: x[i], lambda: x[0])
        total = fusee.fori_loop(0, len(empty), lambda n, total: total + empty[0] / len(empty), total)
        for value in empty:
            total += value + 1 / len(empty) + empty[0]
        return total + (x[i] / (1 / d) if x[0] > 5 else 0)

    for d, i in [(0.0, 9), (2.0, 1), (0.0, 2), (4.0, 9)]:
        yield f(X, d, i, X[:0])


@story()
def the_dtype_of_an_int_follows_its_size(jit):
    f = jit(lambda x, n: np.array(n) + x)
    for n in (2**63, 1):
        yield f(np.arange(2), n)


@pytest.mark.parametrize(("story", "most_compiles"), story)
def test_a_story_goes_as_in_python(story, most_compiles, backend):
    check_story(story, backend, most_compiles)


def test_a_taken_arm_of_cond_raises(jit):
    f = jit(lambda x, d: fusee.cond(x[0] > 0, lambda: x * (1 / d), lambda: x))
    with pytest.raises(ZeroDivisionError):
        np.asarray(f(X, 0.0))


@pytest.mark.parametrize("handler", [TypeError, Exception, BaseException])
def test_no_handler_swallows_a_refusal(handler):
    def catching(x):
        try:
            return np.eye(x.argmax())
        except handler:
            return x

    def suppressing(x):
        with contextlib.suppress(handler):
            return np.eye(x.argmax())
        return x

    for function in (catching, suppressing):
        with pytest.raises(fusee.FuseeError, match="Python needs the value"):
            fusee.jit(function)(X)


@pytest.mark.parametrize(
    "function", [lambda k: k[0].item() ** 5, lambda k: fusee.fori_loop(1, 26, lambda i, product: product * i, 1)]
)
def test_an_int_never_wraps(function, jit):
    with pytest.raises(OverflowError):
        np.asarray(jit(function)(np.array([100_000])))


def test_inverting_a_python_bool_gives_an_int(jit):
    assert jit(lambda x: sum(~(i > 0) * x[i] for i in range(len(x))))(np.ones(100)) == -199


def test_a_mask_agrees_with_the_values_that_it_selects(jit):
    def escaped(low, high):
        z = c = np.linspace(low, high, 2000, dtype="f4") + 0.1j
        found = []
        for _ in range(40):
            z = z * z + c
            gone = abs(z) > 2
            found.append(abs(z[gone]))
            z, c = z[~gone], c[~gone]
        return np.concatenate(found)

    assert np.asarray(jit(escaped)(0.3, 0.4)).min() > 2
