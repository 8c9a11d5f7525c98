import numpy as np
import pytest
from oracle import assert_same, check, check_calls, sample

import fusee

EXACT = {"atol": 1e-30}  # the samples' sums are exact, but the sign of a zero depends on their order


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int8])
def test_dot_and_its_kin(jit, dtype):
    def f(t, m, v):
        return (
            *(np.dot(v, v), m.dot(v), np.dot(t, t.mT), np.dot(v, 2), np.vdot(m, m), np.inner(t, m), np.outer(m, v)),
            *(np.tensordot(t, m), np.tensordot(t, m, ([2, 1], [1, 0])), np.tensordot(v, v, 0), np.tensordot(v, v, 1)),
            *(np.vecdot(t, v), np.vecdot(t, m, axis=-2), np.kron(m, v), np.dot(m[:, :0], m[:0])),
        )

    check(jit, f, *(sample(*shape, dtype=dtype) for shape in [(2, 3, 4), (3, 4), (4,)]), **EXACT)


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="needs NumPy 2.2")
def test_matvec_and_vecmat(jit):
    t = sample(2, 3, 4, dtype=np.complex64)
    check(jit, lambda t: (np.matvec(t, t[:, 0]), np.vecmat(t[0, :, 0], t)), t, **EXACT)


def test_cross(jit):
    def f(a, b):
        return np.cross(a, b), np.cross(a.T, a.T[::-1], axis=0), np.linalg.cross(b, a), np.cross(a, b, axisc=0)

    check(jit, f, sample(4, 3), sample(3, dtype=np.int16))


def test_cross_in_the_plane_works_where_numpy_still_allows_it(jit):
    def f(a, b):
        return np.cross(a[:, :2], b), np.cross(a, b[:2]), np.cross(a[:, :2], b[:2])

    check_calls(lambda: (f, [(sample(4, 3), sample(3, dtype=np.int16))]), jit)


def test_einsum(jit):
    def f(t, m, s, v):
        return (
            *(np.einsum("ij,kj", m, m), np.einsum("ba,b", s, v), np.einsum("ii", s), np.einsum("i,i->", v, v)),
            *(np.einsum("...j,...j->...", t, m), np.einsum("i...k,k->k...i", t, v), np.einsum("ijk->j", t)),
            *(np.einsum("ij,jk,kk,k->i", m, s, s, v), np.einsum("ij,ij->i", m[:, :1], m), np.einsum(",i", 2, v)),
            *(np.einsum(t, [..., 0], s, [0, 30], [30, ...]), np.einsum(m, [1, 0], v, [0]), np.einsum("i,j", v, v > 0)),
            *(np.einsum("ij,j", m > 0, v > 0), np.einsum("ij->i", m, dtype=float), np.einsum("ij,j", m[:, :0], v[:0])),
        )

    check(jit, f, sample(2, 3, 4), sample(3, 4), sample(4, 4), sample(4), atol=1e-6)


def test_einsum_through_matrix_products(jit):
    def f(q, k, out):
        np.einsum("bqhd,bkhd->bhqk", q, k, out=out)
        return np.einsum("bqhd,bkhd->kq", q, k), np.einsum("qd,kd", q[0, :, 0].astype(np.float16), k[0, :, 0] > 0)

    check(jit, f, sample(2, 9, 2, 8), sample(2, 10, 2, 8), np.zeros((2, 2, 9, 10), np.float32), **EXACT)


def test_einsum_gives_numpys_views(jit):
    def f(s):
        np.einsum("ii->i", s)[:] += 1
        return np.einsum("ji", s), np.einsum("ii->i", s), np.einsum("ij,->ij", s, 1)

    check(jit, f, sample(3, 3))


@pytest.mark.parametrize(
    "chain", [lambda a, v: np.einsum("ij,jk,kl->il", a, a, v), lambda a, v: np.linalg.multi_dot([a, a, v])]
)
def test_chains_are_multiplied_in_a_cheap_order(lower, chain):
    a, v = sample(200, 200), sample(200, 2)
    stats = lower(chain, a, v).stats
    assert stats.library_calls == 2 and stats.temp_bytes < a.nbytes / 10


def test_einsum_without_a_matrix_product_fuses(lower):
    stats = lower(lambda x: np.sqrt(np.einsum("ij,ij->i", x - 1, x - 1)), sample(500, 30)).stats
    assert (stats.kernels, stats.library_calls, stats.temp_bytes) == (1, 0, 0)


@pytest.mark.parametrize(
    "function",
    [
        *(lambda m, s=s: np.einsum(s, m) for s in ("ii", "i", "ij->k", "ij->ii", "i1", "ij,j", "...->", "i.j")),
        lambda m: np.einsum("ij,jk", m, m),
        lambda m: np.dot(m, m),
        lambda m: np.tensordot(m, m, 1),
        lambda m: np.vecdot(m, m[:, :1]),
        lambda m: np.cross(m, m),
        lambda m: np.linalg.outer(m, m),
    ],
)
def test_what_numpy_refuses_is_refused(function):
    for call in (function, fusee.jit(function)):
        with pytest.raises(ValueError):
            call(sample(3, 4))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("m, n, k", [(48, 256, 100), (53, 250, 300), (389, 571, 513), (1000, 60, 17)])
def test_medium_products_with_ragged_edges(jit, m, n, k, dtype):
    def f(a, b, c):
        return a[1:, 2:] @ b[:, 3:], a[1:, 2:] @ c.T, np.asfortranarray(a)[1:, 2:] @ b[:, 3:]

    check(jit, f, *(sample(*shape, dtype=dtype) for shape in [(m + 1, k + 2), (k, n + 3), (n, k)]), **EXACT)


def test_many_tiny_products_fuse(jit):
    def f(a, b):
        return (a @ b.mT + 1) * 2

    args = sample(2001, 3, 4), sample(2001, 3, 4, seed=1)
    stats = fusee.jit(f).lower(*args).stats
    assert (stats.kernels, stats.library_calls, stats.temp_bytes) == (1, 0, 0)
    check(jit, f, *args, **EXACT)


@pytest.mark.parametrize("side", [7, 13, 16])
def test_stacks_of_small_products_need_no_library_on_the_cpu(side):
    def f(a, b):
        return a @ b, a @ b.mT, (a.mT @ b[0]).mT

    args = sample(401, side, side), sample(401, side, side, seed=1)
    assert fusee.jit(f).lower(*args).stats.library_calls == 0
    check(fusee.jit, f, *args, **EXACT)


def test_a_matrix_against_a_stack_has_one_product_for_its_gradient(jit):
    gradient = jit(fusee.grad(lambda w, x: ((x @ w) ** 2).sum()))
    w, x = sample(24, 20, dtype=float), sample(30, 9, 24, dtype=float)
    assert_same(gradient(w, x), 2 * np.einsum("bik,bij->kj", x, x @ w), **EXACT)
    assert gradient.lower(w, x).stats.temp_bytes < len(x) * w.nbytes


def test_small_heads_are_read_where_they_lie(jit):
    def f(q, k):
        q, k = (x.reshape(12, 32, 3, 16).swapaxes(1, 2) for x in (q, k))
        scores = q @ k.mT
        return scores, np.rint(scores) @ k

    args = sample(12, 32, 48), sample(12, 32, 48, seed=1)
    check(jit, f, *args, **EXACT)
    stats = fusee.jit(f, backend="triton").lower(*args).stats
    assert (stats.library_calls, stats.copies) == (0, 0)
