"""The structural operations against NumPy."""

import numpy as np
import pytest
from oracle import assert_same, check, sample

import fusee

SHAPES = [(), (1,), (7,), (5, 1), (3, 70), (2, 3, 4), (0, 3)]


def test_broadcasting(jit):
    def f(a, b, c, s):
        return a + b, b * c, a - s, np.where(a > 0, b, c), np.broadcast_to(b, (2, 4, 5)) * 1, -s

    check(jit, f, sample(4, 1), sample(5), sample(2, 1, 1), sample())


@pytest.mark.parametrize("first", ["?", "i1", "u1", "i4", "u8", "f2", "f4", "c8"])
def test_promotion_follows_numpy_2(first, jit):
    def f(x, *others):
        return (*(x + y for y in others), x + 1, x * 2.5, x + np.float32(1), x / x.dtype.type(1), x < 300, x.sum())

    check(jit, f, sample(3, dtype=first), *(sample(3, dtype=code) for code in ("?", "i2", "u4", "i8", "f4", "f8")))


def test_views(jit):
    def f(x):
        views = x.T, x[1], x[:, ::-2], x[..., None, 1:3], x.reshape(6, -1), x.transpose(1, 0, 2).reshape(-1), x[-1, -1]
        more = np.swapaxes(x, 0, 2)[1:], np.moveaxis(x, 0, -1), np.flip(x), np.expand_dims(x, (0, 2)).squeeze(), x[5:1]
        return tuple(view * 2 for view in (*views, *more, x.reshape(4, 6, order="F"), x.T.ravel(), x[1, 2, 3]))

    check(jit, f, sample(2, 3, 4))


@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x[0], x.shape)]
)
def test_arguments_may_have_any_strides(layout, jit):
    def f(x):
        return x + 1, x.sum(0), x.reshape(-1)[1:] * 2, x @ x.T

    x = layout(sample(6, 10))
    for got, want in zip(jit(f)(x), f(x)):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", ["i1", "f4", "c16"])
def test_tiled_transposes(dtype, jit, backend):
    def f(a, b):
        return a + b[:, :300, :70].swapaxes(1, 2) * b[0, 1:301, 2:72].T

    check(jit, f, sample(2, 70, 300, dtype=dtype), sample(2, 301, 1024, dtype=dtype), atol=1e-30)


def test_concatenate_pad_and_roll(jit):
    def f(a, b):
        joined = np.concatenate([a, b * 2, a[:0]]), np.concatenate([a.T, b.T], -1), np.stack([a, -a], 1)
        many = np.concatenate([a * k for k in range(12)], 1), np.concatenate([a, b], None)
        padded = [np.pad(a, ((1, 2), (3, 0)), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")]
        wide = np.pad(a, 9, "reflect"), np.pad(a, 1, constant_values=((1, 2), (3, 4)))
        return *joined, *many, *padded, *wide, np.roll(a, 2), np.roll(a, (1, -2), (0, 1)), np.roll(a, 40, 1).sum(1)

    check(jit, f, sample(3, 5), sample(4, 5, dtype=np.int8))


def test_gather(jit):
    def f(x, i, j):
        simple = x[i], x[:, i], x[i, j], x[i[:, None], :, j], x[1, :, i], x[..., [0, -1]], (x * 2)[i[0]]
        return *simple, np.take(x, j, 2), np.take(x, i * 9, mode="wrap"), np.take_along_axis(x[0], j[:, None], 1)

    check(jit, f, sample(5, 4, 6), np.array([3, -1, 0, 3]), np.array([1, 2, 0, 3], np.uint8))


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (1, 2), ()])
def test_reductions(axis, jit):
    def f(x, n):
        plain = x.sum(axis), x.max(axis), np.min(x, axis, keepdims=True), x.mean(axis), (x > 0).any(axis)
        return *plain, np.all(x < 1.9, axis), n.sum(axis), np.prod(n % 3 + 1, axis), n.max(axis), x.var(axis)

    check(jit, f, sample(5, 9, 37), sample(5, 9, 3, dtype=np.int8))


def test_reduction_keywords(jit):
    def f(x):
        masked = x.sum(1, where=x > 0), x.max(0, initial=1.5), x.mean(where=x < 1), x.std(1, ddof=1, keepdims=True)
        return *masked, x.sum(dtype=np.float64), x.argmax(), x.argmin(0), x.cumsum(0), x.cumsum(1), np.cumsum(x)

    check(jit, f, sample(6, 40))


@pytest.mark.parametrize("shape", [(300_007,), (40_003, 5), (3, 70_001), (1500, 130)])
def test_long_reductions_are_split(shape, jit):
    def f(x):
        return x.sum(0), x.max(-1), (x * 2).min()

    check(jit, f, sample(*shape))


def test_short_sums_of_many_columns(jit):
    def f(table, ids, x):
        return table[ids].sum(1), (x * x[:, :1]).max(0)

    check(jit, f, sample(9, 256), sample(257, 5, dtype=np.uint8) % 9, sample(6, 70_001))


def test_long_running_sum(jit):
    check(jit, lambda x: np.cumsum(x), sample(70_001, dtype=np.int32))
    check(jit, lambda x: np.cumsum(x, 1), sample(3, 5000))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i4", "f2"])
def test_matmul(dtype, jit):
    def f(a, b, v):
        batched = a @ b, a[:, None] @ b, a @ b[0], a[0] @ b, a.mT @ a, a[:, ::2] @ b[..., 1:], a[..., ::-1] @ b
        return *batched, a @ v, v @ b, v @ v, a[0, :, :0] @ b[0, :0], a[0, :1] @ b[0, :, :1]

    check(jit, f, *(np.round(sample(*shape, dtype=dtype)) for shape in [(3, 4, 6), (3, 6, 5), (6,)]), atol=1e-30)


def test_large_matmul_is_tiled_over_threads(jit):
    def f(a, b, v):
        return a @ b, b.T @ a.T, a @ v, v @ b

    check(jit, f, *(np.round(sample(*shape)) for shape in [(701, 530), (530, 333), (530,)]), atol=1e-30)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_rank_and_empty_arrays(shape, jit):
    check(jit, lambda x: (np.exp(x), x.sum(), x.astype(np.int16), x.reshape(-1) * 2, x.T.copy()), sample(*shape))


def test_the_fusee_namespace_is_traced(jit):
    def f(xp, x):
        return xp.sum(xp.where(x > 0, xp.exp(x), 0.0), axis=0), xp.concatenate([xp.zeros_like(x), xp.roll(x, 1, 0)])

    x = sample(4, 5)
    for got, want in zip(jit(f)(fusee, x), f(np, x)):
        assert_same(got, want)


def test_fast_math_stays_close(backend):
    def f(x):
        return (x * x + 0.1) / 3 + np.sqrt(np.abs(x))

    assert_same(fusee.jit(f, backend=backend, fast_math=True)(sample(100)), f(sample(100)))
