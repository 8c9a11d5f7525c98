"""Where Python or NumPy raises, so does a compiled program. Where they give a view, so does it."""

import math

import numpy as np
import pytest
from oracle import assert_same, check_calls, ramp

import fusee

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 800.0, 1e308, math.inf, -math.inf, math.nan]
UNARY = "sqrt log log2 log10 log1p exp expm1 sin tan asin acosh atanh sinh gamma lgamma floor atan".split()


def check_each(jit, function, calls):
    check_calls(lambda: (function, calls()), jit, rtol=1e-12)


@pytest.mark.parametrize("name", UNARY)
def test_math_raises_outside_its_domain_and_range(name, jit):
    function = getattr(math, name)
    values = [x for x in SPECIAL if name != "floor" or x != 1e308]
    values = [x for x in values if name not in ("sin", "tan") or x != 1e308]
    check_each(jit, lambda x: function(x[0]), lambda: [(np.array([x]),) for x in values])


@pytest.mark.parametrize("function", [math.pow, math.fmod, math.log], ids=lambda f: f.__name__)
def test_math_of_two_numbers_raises(function, jit):
    values = [0.0, 1.0, -2.5, 3.0, 800.0, math.inf, math.nan]
    check_each(jit, lambda x: function(x[0], x[1]), lambda: [(np.array([x, y]),) for x in values for y in values])


@pytest.mark.parametrize(
    ("formula", "is_checked"),
    [
        (lambda x: x[0] ** 2 + x[1] * x[1] + 1e-3, False),
        (lambda x: np.sum(x * x) * abs(x[0]), False),
        (lambda x: x[0] * x[1], True),
        (lambda x: x[0] ** 2 + -1.0, True),
        (lambda x: x.astype(np.int8)[1] ** 2, True),
    ],
)
def test_the_root_of_a_sum_of_squares_needs_no_check(jit, formula, is_checked):
    def f(x):
        return math.sqrt(formula(x))

    assert ("domain error" in jit(f).lower(np.ones(2)).ir) == is_checked
    check_each(jit, f, lambda: [(np.array(pair),) for pair in [(3.0, 4.0), (-0.5, 12.0)]])


def test_python_operators_raise(jit):
    pairs = [(2.0, 3.0), (0.0, -1.0), (1e200, 2.0), (-2.0, 3.0), (0.0, -math.inf), (math.inf, 2.0)]
    check_each(jit, lambda x: float(x[0]) ** float(x[1]), lambda: [(np.array(pair),) for pair in pairs])
    check_each(jit, lambda x: int(x[0]) >> int(x[1]), lambda: [(np.array([8, n]),) for n in (1, -1, 70)])
    with pytest.raises(ValueError, match="complex"):
        float(jit(lambda x: float(x[0]) ** 0.5)(np.array([-4.0])))


def stored(out, x):
    out[0] = x[0]


def stored_as_python(out, x):
    out[:] = x.item(0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
@pytest.mark.parametrize("store", [stored, stored_as_python])
def test_a_number_is_stored_only_where_it_has_room(store, dtype, jit):
    values = [5, 127, 128, -128, -129, 300] + [2.5, -0.5, 127.9, 1e30, math.inf, math.nan] * (dtype != np.uint8)
    check_each(jit, store, lambda: [(np.zeros(2, dtype), np.array([x])) for x in values])


def test_a_counter_does_not_wrap_in_a_small_dtype(jit):
    def total(x, n):
        for i in range(n):
            x = (x + i) % 7
        return x

    check_each(jit, total, lambda: [(np.zeros(2, np.int8), n) for n in (100, 120, 200, 110)])
    check_each(jit, lambda x, a: np.pad(x, 1, constant_values=a), lambda: [(ramp(2, dtype="i1"), a) for a in (3, 300)])


def test_a_proved_store_has_no_check(lower):
    def numbered(out):
        for i in range(len(out)):
            out[i] = i

    assert "assert" not in lower(numbered, np.zeros(1000, np.int32)).ir


def test_comparisons_of_whole_arrays_give_pythons_bool():
    answers = fusee.jit(lambda x: (np.allclose(x, 1), np.array_equal(x, x), np.array_equiv(x, 2)))(np.ones(3))
    assert [(type(answer), answer) for answer in answers] == [(bool, True), (bool, True), (bool, False)]


def test_a_view_with_another_dtype_shares_memory(jit):
    def f(x, n):
        bits, copy = x.view(np.int64), x.copy()
        x[0] = -2.0
        for i in range(1, n):
            bits[i] &= 2**63 - 1
        copy.view(np.uint64)[1] = 0
        return bits + 0, copy, x[0].view(np.int64)

    check_each(jit, f, lambda: [(-ramp(40), n) for n in (30, 7)])


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_a_view_that_data_picks_is_returned_as_a_view(backend):
    def f(x, k):
        y = x * 2
        return x[x[:, 0].argmax(), 1:], y[k[0]], y

    check_each(fusee.jit(backend=backend), f, lambda: [(ramp(3, 4), np.array([k])) for k in (1, -1, 5)])


RISKY = {
    "divide": lambda a, b: a / b,
    "log": lambda a, b: np.log(a),
    "power": lambda a, b: a**b,
    "masked": lambda a, b: np.divide(a, b, out=a * 0 + 0, where=b != 0),
    "ints": lambda a, b: (a > 1).astype(int) // (b > 1).astype(int),
    "guarded inside": lambda a, b: np.isclose(a, b),
}


@pytest.mark.parametrize("name", RISKY)
def test_errstate_raises(name, jit):
    def outcome(function, kind, a, b):
        try:
            with np.errstate(all="ignore", **{kind: "raise"}):
                return np.asarray(function(np.array([a]), np.array([b]))).shape
        except FloatingPointError:
            return None

    compiled = jit(RISKY[name])
    for kind in ("divide", "over", "under", "invalid"):
        for a, b in [(2.0, 3.0), (1.0, 0.0), (0.0, 0.0), (0.0, -1.0), (1e300, 1e-300), (1e-300, 1e300), (-1.0, 0.5)]:
            assert outcome(compiled, kind, a, b) == outcome(RISKY[name], kind, a, b), (kind, a, b)


OF_MANY = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: np.mean(x, axis=1),
    "prod": lambda x: np.multiply.reduce(x, 1),
    "cumsum": lambda x: np.cumsum(x, 1),
    "diff": lambda x: np.diff(-x[:, :1], prepend=x[:, 1:]),
    "product": lambda x: x @ np.ones(2),
    "selected": lambda x: x[x[:, 0] != 7].sum(1),
    "narrowed": lambda x: x.astype(np.float32),
    "made whole": lambda x: x.astype(np.int64),
    "silent": lambda x: np.einsum("ij->i", x),
}


def raises(function, kind, row):
    try:
        with np.errstate(all="ignore", **{kind: "raise"}):
            np.asarray(function(np.array([[math.nan, 1.0], row])))
    except FloatingPointError:
        return True
    return False


@pytest.mark.parametrize("name", OF_MANY)
@pytest.mark.parametrize("kind", ["over", "invalid"])
def test_errstate_raises_inside_functions(name, kind, jit):
    compiled = jit(OF_MANY[name])
    for row in [2.0, 3.0], [1e308, 1e308], [math.inf, 1.0], [math.inf, -math.inf], [math.inf, 0.0]:
        assert raises(compiled, kind, row) == raises(OF_MANY[name], kind, row), row


SHRINKING = {
    "prod": lambda x: np.multiply.reduce(x, 1),
    "cumprod": lambda x: x.cumprod(1),
    "product": lambda x: x[1] @ x[1],
    "var": lambda x: x.var(1),
    "sum": lambda x: x.sum(1),
    "narrowed": lambda x: x.astype(np.float32),
}


@pytest.mark.parametrize("name", SHRINKING)
def test_errstate_raises_for_an_underflow_inside_a_function(name, jit):
    compiled = jit(SHRINKING[name])
    for row in [2.0, 3.0], [1e-200, 3e-200], [1e-160, -1e-160], [0.0, 0.0], [1e150, 1e150], [0.0, 1e-20]:
        assert raises(compiled, "under", row) == raises(SHRINKING[name], "under", row), row


@pytest.mark.parametrize("action", ["call", "log"])
def test_errstate_tells_its_handler(action, jit):
    class Handler(list):
        def __call__(self, *words):
            self.append(words)

        write = __call__

    def told(function, x):
        with np.errstate(all=action, call=(handler := Handler())):
            np.asarray(function(np.array(x)))
        return handler

    def f(x):
        return np.sqrt(1 / x)

    compiled = jit(f)
    for x in [1.0, 2.0], [0.0, 1.0], [0.0, -1.0]:
        assert told(compiled, x) == told(f, x)
    assert len(told(f, x)) == 2


def parts_and_bits(z):
    doubled = 2 * z
    return z[1:].real, z.imag.view(np.int64), doubled, doubled.imag[::2]


@pytest.mark.parametrize(
    "place", [np.asarray, fusee.asarray, pytest.param(lambda x: fusee.device_put(x, "cuda"), marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("function", [parts_and_bits, fusee.jit(parts_and_bits)], ids=["eager", "jitted"])
def test_returned_parts_and_bits_are_views(function, place):
    z = place(ramp(4) + 1j)
    real, bits, doubled, part = function(z)
    real[0], bits[0], part[1] = 7, 0, 9
    assert (z[1].real, z[0].imag, doubled[2].imag) == (7, 0, 9)
    assert_same(np.asarray(real * 1), np.asarray(z)[1:].real)


def test_errstate_inside_the_function(jit):
    def f(x):
        with np.errstate(divide="raise"):
            x /= x[0]
        return 1 / x

    check_each(jit, f, lambda: [(np.array(x),) for x in ([2.0, 0.0], [0.0, 1.0])])
