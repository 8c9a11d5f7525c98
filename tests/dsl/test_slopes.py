"""Every supported function's derivatives, to second order, at zeros, ties, knots and repeated eigenvalues."""

import re
import warnings

import numpy as np
import pytest
from oracle import assert_same, assert_slopes
from supported import SUPPORTED

import fusee

RNG = np.random.default_rng(0)
POINTS = {
    "general": RNG.uniform(0.2, 0.9, (3, 3)),
    "zero": np.zeros((3, 3)),
    "ties": np.array([[1.0, 1, 0], [2, -1, 2], [0, 0.5, 1]]),
    "identity": np.eye(3),
    "singular": np.array([[1.0, 2, 3], [2, 4, 6], [3, 6, 10]]),
}
DIRECTION, STEP = RNG.normal(size=(3, 3)), 1e-4
ACROSS = 2 * np.roll(DIRECTION, 1, 1) - 2 * DIRECTION + DIRECTION.T[::-1]
FORMS = [
    lambda f, x: f(x),
    lambda f, x: f(x, x.T * 2 - x[0]),
    lambda f, x: f(x, 1),
    lambda f, x: f(x[0]),
    lambda f, x: f(x[0], x[1]),
    lambda f, x: f([x, x.T]),
    lambda f, x: f(x, 0, 1),
    lambda f, x: f(x[0], np.arange(-2.0, 4), np.arange(6.0) * 2 + x[1, 1]),
]
LEFT_OUT = "empty empty_like array2string array_str array_repr spacing".split()  # arbitrary, or not numbers
LEFT_OUT += "linalg.eigvals linalg.eig linalg.eigh linalg.svd linalg.qr".split()  # a matrix doesn't fix signs and order
LEFT_OUT += ["copysign", "intersect1d"]  # at ties they jump in ways that the differences here can't see
NAMES = list({id(f): name for name, f in SUPPORTED.items() if name not in LEFT_OUT and "math." not in name}.values())


def flattened(result, function):
    parts = [x for x in (result if isinstance(result, (tuple, list)) else [result]) if x.dtype.kind in "fc"]
    is_selection = re.search("unique|[tfrn]1d|extract|compress|trim", getattr(function, "__name__", ""))
    whole = np.concatenate([np.ravel(np.sum(x * x) if is_selection else x) for x in parts])
    return whole.real + 0.7 * whole.imag


def call_of(function):
    """The first form that NumPy takes, and that gives floats which depend on the argument."""
    for form in FORMS:

        def call(x, form=form):
            return flattened(form(function, x.copy()), function)

        try:
            near, far = call(POINTS["general"]), call(POINTS["general"] + STEP * DIRECTION)
        except Exception:
            continue
        if near.shape == far.shape and not np.array_equal(near, far, equal_nan=True):
            return call
    return None


def differences(call, x):
    """The first and second derivatives along the direction, and where one-sided differences show that they exist."""
    values = np.array([call(x + n * STEP * DIRECTION) for n in range(-3, 4)])
    moves = [call(x + STEP * move) - values[3] for move in (DIRECTION, ACROSS)]
    both = call(x + STEP * (DIRECTION + ACROSS)) - values[3]
    found, is_linear = [], abs(sum(moves) - both) < 0.02 * (0.1 * STEP + abs(both))
    for order in 1, 2:
        steps = np.diff(values, order, axis=0) / STEP**order
        middle = steps[2:4].mean(0) if order == 1 else steps[2]
        found.append((middle, is_linear & (np.ptp(steps, axis=0) < 0.02 * (0.1 + abs(middle)))))
    return found


@pytest.mark.parametrize("name", NAMES)
def test_wherever_a_function_is_smooth(name):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if not (call := call_of(SUPPORTED[name])):
            pytest.skip("it gives no floats that vary")

        def first(x):
            return fusee.jvp(call, [x], [DIRECTION])[1]

        def forward(x):
            return fusee.jvp(first, [x], [DIRECTION])

        def reverse(x, weights):
            return np.sum(fusee.grad(lambda x: np.sum(call(x), where=weights))(x) * DIRECTION)

        forward, reverse = (fusee.jit(f, backend="numpy") for f in (forward, reverse))
        for kind, x in POINTS.items():
            try:
                (slope, is_smooth), (bend, is_smoother) = differences(call, x)
            except (np.linalg.LinAlgError, ValueError):  # NumPy refuses it, or the result's length changes there
                continue
            if "linalg" in name and not is_smooth.all():
                continue
            for got, want, mask in zip(forward(x), (slope, bend), (is_smooth, is_smooth & is_smoother)):
                np.testing.assert_allclose(got[mask], want[mask], 0.01, 0.002, err_msg=kind)
            np.testing.assert_allclose(reverse(x, is_smooth), slope[is_smooth].sum(), 0.01, 0.002, err_msg=kind)


COMPLEX = {
    "arithmetic": lambda z: z * z.conj()[::-1] / (z + 3) + abs(z) * z.real - z.imag**2 + np.angle(z) + z**2.5,
    "maths": lambda z: np.exp(z) + np.log(z) + np.sqrt(z) + np.sin(z) * np.tanh(z) + np.arctan(z / 3),
    "reductions": lambda z: z.sum(0) * z.prod(1) + np.cumsum(z, 1)[0] + np.linalg.norm(z) + z.var(),
    "products": lambda z: z @ z.T.conj() + np.vdot(z, z[::-1]) + np.einsum("ij,kj->ik", z, z),
    "solves": lambda z: np.linalg.solve(z, z[::-1] ** 2) + np.linalg.inv(z) * np.linalg.det(z),
    "spectra": lambda z: np.linalg.eigvalsh(z + z.T.conj()) + np.linalg.svdvals(z) + np.linalg.eigvals(z).sum() ** 2,
    "factors": lambda z: np.linalg.cholesky(z @ z.T.conj()) + abs(np.linalg.qr(z)[1]) ** 2,
    "fft": lambda z: np.fft.ifft2(np.fft.fft(z, 5, norm="ortho") ** 2),
    "rfft": lambda z: np.fft.rfft(z.real, 4) + np.fft.rfftn(z.imag, (3, 5), (0, 1)) + np.fft.ihfft(z.real, 5),
    "irfft": lambda z: np.fft.irfft(z)[:, :3] * np.fft.irfft2(z, (3, 3)) + np.fft.hfft(z, 7)[:, 2:5],
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers(name):
    z = POINTS["general"] + 1j * DIRECTION + np.eye(3)
    assert_slopes(COMPLEX[name], z)
    assert_slopes(lambda x: COMPLEX[name](x * z), POINTS["general"] + 1)


@pytest.mark.parametrize("name", ["arithmetic", "solves", "rfft", "irfft"])
def test_complex_numbers_compile(name, backend):
    assert_slopes(COMPLEX[name], POINTS["general"] + 1j * DIRECTION + np.eye(3), backend=backend, orders=1)


def test_complex_conventions():
    assert fusee.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)
    assert fusee.grad(np.sin, holomorphic=True)(1j) == pytest.approx(np.cos(1j))


AWKWARD = {
    "where": (lambda x: np.where(x > 1, np.sqrt(x), 1.0).sum(), [0, 4], [0, 0.25]),
    "ufunc_where": (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0).sum(), [0, 2], [0, -0.25]),
    "slice": (lambda x: np.log(x)[1:].sum(), [0, 2], [0, 0.5]),
    "selection": (lambda x: np.sqrt(x)[x > 0].sum(), [-1, 4], [0, 0.25]),
    "maximum": (lambda x: np.log(x).max(), [0, 2], [0, 0.5]),
    "floor": (lambda x: np.maximum(np.log(x), -5).sum(), [0, 2], [0, 0.5]),
    "rows": (lambda w: np.where([True, False], np.array([[1, 2], [3, np.nan]]) @ w, 0).sum(), [5, 6], [1, 2]),
    "knots": (lambda x: np.interp(x, np.arange(5.0), 2 * np.arange(5.0)).sum(), [1, 2.5], [2, 2]),
    "ldexp": (lambda x: np.ldexp(x, 2).sum(), [0, 1.2], [4, 4]),
    "even_grid": (lambda x: np.gradient(np.array([0.0, 1, 4, 9]), x).sum(), [0, 1, 2, 3], [1, 2, 5, -8]),
    "squared_norm": (lambda x: np.linalg.norm(x) ** 2 + x.sum(), [0, 0], [1, 1]),
    "determinant": (np.linalg.det, [[1, 3], [2, 6]], [[6, -2], [-3, 1]]),
    "pinv": (lambda m: np.linalg.pinv(m).sum(), [[1, 0], [0, 1]], [[-1, -1], [-1, -1]]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_where_the_usual_formula_fails(jit, name):
    function, point, want = AWKWARD[name]
    assert_same(jit(fusee.grad(function))(np.array(point, float)), np.array(want, float), atol=1e-14)


def test_a_power_at_a_zero_exponent(jit):
    got = jit(fusee.hessian(lambda p: p[0] ** p[1]))(np.array([5.0, 0.0]))
    assert_same(got, np.array([[0, 0.2], [0.2, np.log(5) ** 2]]), atol=1e-15)
