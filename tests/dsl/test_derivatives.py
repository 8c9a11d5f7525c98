"""Each op's derivative against finite differences and its batching rule against a loop; then the transformations."""

import math
import re

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from oracle import assert_same, sample

import fusee
from fusee import grad, jvp, vjp, vmap
from fusee.ir import derivatives, ops
from fusee.ir.graph import Op
from fusee.ir.ops import library_rules
from fusee.ir.scalar import FUNCTIONS

ROWS = np.array([2, 0, 2, -1])


def scalar_functions(x):
    small, large = x / 3, x + 1
    results = [np.where(x > 1, x, x * x), fusee.erf(x), np.arccosh(large), x.T @ x, np.astype(x, np.float64) + 0.0]
    for name, function in FUNCTIONS.items():
        if "f" in function.kinds and name not in ("where", "erf", "erfc", "gamma", "lgamma", "arccosh", "complex"):
            results.append(getattr(np, name)(*(small, large[::-1] / 7)[: function.arity]) * np.float64(1))
    return [*results, math.erfc(x[0, 0]), x**2, x**x, 2.0**x, x ** np.zeros(3)]


def updates(x):
    y, row = x.copy(), x[0]
    y[1:, ::2] *= y[:-1, ::2]
    y.T[1] += row.sum()
    y[ROWS, 1] = x.ravel()[:4] ** 2
    y[y > 2] = 0
    combined = [getattr(x.at[ROWS], name)(x[::-1][ROWS] * 0.93) for name in ("add", "multiply", "min", "max")]
    return y, *combined, np.zeros_like(x).at[ROWS].multiply(x[0]), np.empty_like(x).at[1:].set(x[1:])[1:]


def views(x):
    windows = np.lib.stride_tricks.sliding_window_view(x.ravel(), 4)
    moved = x.T[::-1].reshape(-1), x[ROWS], x[:, ROWS[:2]], np.broadcast_to(x, (2, 3, 3))[ROWS[1:2]], windows
    return *moved, np.concatenate([x, x[:1] * 2, np.ones((1, 3))]), np.pad(x, 1, "wrap"), x[0, 0] * x, x[x.argmax() % 3]


def reductions(x):
    running = np.cumsum(x, 1), np.cumprod(x, 0), np.maximum.accumulate(x, 1), np.sort(x, 1), np.partition(x, 1, 0)
    return (
        x.sum(0),
        x.max(1),
        x.min(),
        x.prod(),
        (x - x[1, 1]).prod(1),
        x.var(0),
        *running,
        fusee.device_put(x, x.device),
    )


def decompositions(x):
    a, linalg = x @ x.T + np.eye(3), np.linalg
    signless = [m * m for m in (*linalg.eigh(a), *linalg.qr(x[:, :2]), *linalg.svd(x[:2], full_matrices=False))]
    solved = (
        linalg.solve(x, x[::-1] ** 2),
        linalg.inv(x),
        linalg.det(x),
        linalg.slogdet(x)[1],
        linalg.cholesky(x * 0.1 + a),
    )
    return *solved, *signless, linalg.eigvalsh(x), linalg.svdvals(x)


@fusee.custom_vjp
def cubed(x):
    return x**3


cubed.defvjp(lambda x: (cubed(x), x), lambda x, g: (3 * x * x * g,))


def loops(x):
    def step(carry, row):
        h, count = carry
        h[0] += row[1] * x[0, 0]
        fusee.device_assert(np.isfinite(h), "finite")
        fusee.debug_print("{}", count)
        return (np.sin(h * row), count + 1), h.sum() * count

    def fill(i, out):
        out[i] = out[i - 1] * x[i] + fusee.cond(x[i, 0] > 1, np.sin, lambda v: v * x[0], out[0])
        return out

    (h, _), ys = fusee.scan(step, (x[0], 0), x, reverse=True)
    return h, ys, fusee.fori_loop(1, 3, fill, x), fusee.checkpoint(lambda v: np.tanh(v @ x))(x)


def moving_slices(x):
    y = x.copy()

    def row(i, total):
        y[i, :i] *= y[i - 1, 3 - i :] * total
        return total + np.sin(x[i, i:]) @ y[0, i:]

    return fusee.fori_loop(0, 3, row, x[0, 0]), y


def until_large(x):
    return fusee.while_loop(lambda v: v.sum() < 40, lambda v: v * x + 1, x), x + fusee.stop_gradient(np.floor(x))


@fusee.custom_jvp
def squared(x):
    return x * x


squared.defjvps(lambda change, _, x: 2 * x * change)


def rules(x):
    values, vectors = fusee.linalg.eig(x)
    spectrum = (vectors * values**2) @ np.linalg.inv(vectors) + np.sum(fusee.linalg.eigvals(x) ** 3)
    slope = grad(lambda v: np.sum(np.sin(v)[1:] ** 2))(x)
    solved = scipy.linalg.solve_triangular(x, x.T), scipy.linalg.solve_banded((1, 1), x + [[0], [4], [0]], x[0])
    return squared(x), spectrum.real, slope, *solved


def reverse_only(x):
    return (cubed(x * 2),)


PROGRAMS = [
    scalar_functions,
    updates,
    views,
    reductions,
    decompositions,
    loops,
    moving_slices,
    until_large,
    rules,
    reverse_only,
]


def point(seed):
    return np.random.default_rng(seed).uniform(0.3, 1.9, (3, 3))


def flat(function):
    return lambda x: np.concatenate([np.ravel(y) for y in function(x)])


def slope(function, x, direction, step=1e-6):
    return (np.asarray(function(x + step * direction)) - np.asarray(function(x - step * direction))) / (2 * step)


def test_every_op_has_a_program(monkeypatch):
    """Fails for an op, a scalar function or a library rule that no program above differentiates and maps."""

    def subclasses(cls):
        return {cls, *(each for child in cls.__subclasses__() for each in subclasses(child))}

    seen, real = set(), derivatives.jvp

    def watching(into, region, *args, **kwargs):
        seen.update(key for node in region.nodes for key in (type(node.op), node.op.name, getattr(node.op, "path", "")))
        return real(into, region, *args, **kwargs)

    monkeypatch.setattr(derivatives, "jvp", watching)
    for program in PROGRAMS:
        fusee.jit(fusee.jacrev(flat(program))).lower(point(0))
    # These have no operands, are abstract, or are made only by differentiation itself.
    exempt = {Op, ops.sources.Source, ops.windows.Windowed, ops.Parameter, ops.Barrier, derivatives.Pullback}
    exempt |= {
        ops.Entry,
        ops.Fourier,
        ops.Length,
        ops.Pack,
        ops.Trip,
        ops.Dot,
        ops.NestedDot,
        ops.Join,
        ops.Sorted,
        ops.Total,
    }  # only planning adds them
    exempt |= {
        ops.Callback,
        ops.Draw,
        ops.Extent,
        ops.Positions,
        ops.Raise,
        ops.Trim,
        ops.Undefined,
    }  # they have no derivative to get wrong
    floats = {name for name, function in FUNCTIONS.items() if "f" in function.kinds} - {"complex", "gamma", "lgamma"}
    assert (subclasses(Op) - exempt | floats | set(library_rules.JVPS)) - seen == set()


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives_match_finite_differences(program, jit):
    function, x, direction = flat(program), point(0), point(1) - 1
    want = slope(fusee.jit(function, backend="numpy"), x, direction)
    if program is not reverse_only:
        np.testing.assert_allclose(jit(lambda x, t: jvp(function, (x,), (t,))[1])(x, direction), want, 1e-5, 1e-7)
    weights = np.random.default_rng(2).normal(size=want.shape)
    (pulled,) = jit(lambda x, w: vjp(function, x)[1](w))(x, weights)
    np.testing.assert_allclose(np.sum(np.asarray(pulled) * direction), want @ weights, 1e-6)


@pytest.mark.parametrize("program", PROGRAMS)
def test_second_derivatives_of_a_batch(program):
    def loss(xs):
        return np.sin(vmap(flat(program))(xs) / 9).sum()

    xs, direction = np.stack([point(0), point(3)]), np.stack([point(1), point(4)]) - 1
    first = fusee.jit(grad(loss), backend="numpy")
    second = fusee.jit(grad(lambda xs: np.sum(grad(loss)(xs) * direction)), backend="numpy")
    np.testing.assert_allclose(second(xs), slope(first, xs, direction), 1e-4, 1e-6)


@pytest.mark.parametrize("program", PROGRAMS)
def test_batching_matches_a_loop(program, jit):
    xs, single = np.stack([point(seed) for seed in range(3)]), fusee.jit(flat(program), backend="numpy")
    np.testing.assert_allclose(jit(vmap(flat(program)))(xs), np.stack([single(x) for x in xs]), 1e-9, 1e-12)


def test_pytrees_argnums_and_aux():
    def loss(params, x, scale):
        return scale * np.sum((x @ params["w"] + params["b"]) ** 2), {"name": "aux", "x": x + 1}

    params, x = {"w": sample(3, 2), "b": 0.5}, sample(4, 3)
    (value, aux), (by_params, by_scale) = fusee.value_and_grad(loss, (0, 2), has_aux=True)(params, x, 2.0)
    residual = x @ params["w"] + 0.5
    assert_same(by_params["w"], 4 * x.T @ residual), assert_same(aux["x"], x + 1)
    assert (
        by_params["b"] == pytest.approx(4 * residual.sum())
        and by_scale == pytest.approx(value / 2)
        and aux["name"] == "aux"
    )


def test_high_orders_jacobians_and_hessians():
    assert grad(grad(grad(np.sin)))(0.3) == pytest.approx(-np.cos(0.3))
    a, x = point(0)[:2], point(1)[0]
    for jacobian in (fusee.jacfwd, fusee.jacrev):
        assert_same(jacobian(lambda x: {"y": np.exp(a @ x)})(x)["y"], np.exp(a @ x)[:, None] * a)
    assert_same(fusee.hessian(lambda x: np.sum((a @ x) ** 2))(x), 2 * a.T @ a)
    assert_same(vjp(np.sin, x)[1](x)[0], x * np.cos(x))


def test_nested_vmap_with_axes(jit):
    def f(a, pair):
        return {"dot": a @ pair[0] + pair[1], "shared": pair[1] * 2}

    inner = vmap(f, (0, None), {"dot": 0, "shared": None})
    a, b = sample(4, 3), sample(3, 5)
    result = jit(vmap(inner, (None, [1, None]), {"dot": 1, "shared": None}))(a, [b, np.float32(2)])
    assert_same(result["dot"], a @ b + 2), assert_same(result["shared"], np.float32(4))


def test_a_batched_branch_fires_only_its_own_checks(jit):
    def f(x, i):
        def taken():
            fusee.device_assert(x < 5, "too large")
            return fusee.while_loop(lambda v: v < 9, lambda v: v * 2, x) + fusee.arange(3.0)[i]

        return fusee.cond(x > 0, taken, lambda: -x)

    mapped = jit(vmap(f))
    assert_same(mapped(np.array([1.0, -7.0, 3.0]), np.array([2, 99, 0])), np.array([18.0, 7.0, 12.0]))
    with pytest.raises(fusee.DeviceAssertionError, match=re.escape("(2,)")):
        np.asarray(mapped(np.array([1.0, -7.0, 6.0]), np.array([2, 99, 0])))
    with pytest.raises(IndexError):
        np.asarray(mapped(np.array([1.0, 2.0, 3.0]), np.array([2, 99, 0])))


def test_an_untaken_branch_reaches_no_derivative_and_no_library(jit):
    def total(x, w):
        return vmap(lambda a: fusee.cond(a > 0, lambda: np.sqrt(a * w), lambda: a * w))(x).sum()

    def root(a):
        return fusee.cond(a > 0, lambda: np.linalg.cholesky(a * np.eye(2))[0, 0], lambda: a)

    x = np.array([4.0, -2.0])
    by_x, by_w = jit(grad(total, (0, 1)))(x, np.array(1.0))
    assert_same(by_x, np.array([0.25, 1])), assert_same(by_w, np.float64(-1))
    assert_same(jit(vmap(root))(x), np.array([2.0, -2.0]))


def test_a_pullback_keeps_the_closure_that_it_was_made_with():
    def scaled(a):
        return (a * scale).sum()

    scale, pullbacks = np.ones(1), []
    for _ in range(2):
        scale += 1
        pullbacks.append(vjp(scaled, 1.0)[1])
    assert [pull(1.0)[0] for pull in pullbacks] == [2, 3]


def test_assertions_fire_under_derivatives(jit):
    def f(x):
        fusee.device_assert(x > 0, "positive")
        return x.sum()

    with pytest.raises(fusee.DeviceAssertionError):
        np.asarray(jit(grad(f))(sample(9)))


def test_checkpoint_keeps_less(lower):
    def layers(x, wrap):
        for each in [wrap] * 12:
            x = each(lambda x: np.tanh(np.tanh(np.tanh(x @ x) @ x) @ x))(x)
        return x.sum()

    plain, saving = (
        lower(grad(lambda x, w=wrap: layers(x, w)), sample(64, 64)).stats for wrap in (lambda f: f, fusee.checkpoint)
    )
    assert saving.temp_bytes < 0.7 * plain.temp_bytes and saving.library_calls > plain.library_calls


def test_a_linear_loop_saves_no_history(lower):
    function = grad(lambda x: fusee.fori_loop(0, 1000, lambda _, v: 0.5 * (v + np.roll(v, 1)), x).sum())
    assert lower(function, sample(100)).stats.temp_bytes < 2000


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: grad(np.sin)(1), "real floats.*int64"),
        (lambda: grad(np.sin)(np.ones(2)), r"one real scalar, not float64\[2\]"),
        (lambda: grad(lambda x: scipy.special.k0(x).sum())(np.ones(2)), "(?s)no derivative.*stop_gradient.*k0"),
        (lambda: jvp(cubed, (1.0,), (1.0,)), "no forward derivative"),
        (lambda: jvp(np.sin, (np.ones(2),), (np.ones(3),)), r"must be float64\[2\]"),
        (lambda: vmap(np.add)(np.ones(2), np.ones(3)), r"2 for argument \[0\], 3 for argument \[1\]"),
    ],
)
def test_errors(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()
