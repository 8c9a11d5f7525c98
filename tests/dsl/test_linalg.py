import numpy as np
import pytest
from numpy import linalg as la
from oracle import assert_same, check, sample

import fusee

CLOSE = {"rtol": 1e-9, "atol": 1e-10}


def well_conditioned(*shape, dtype=np.float64):
    return sample(*shape, dtype=dtype) + 5 * np.eye(*shape[-2:], dtype=dtype)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.complex128, 1e-10), (np.int32, 1e-10)])
def test_solves_and_determinants(jit, dtype, error):
    def f(a, b):
        solutions = la.solve(a, b), la.solve(a, b[:, 0]), la.solve(a[0], a), la.solve(a[0].T, b[:, 1])
        return *solutions, la.inv(a), la.det(a), la.det(a[0]), *la.slogdet(a), la.matrix_power(a, -2)

    check(jit, f, well_conditioned(2, 3, 3, dtype=dtype), sample(3, 2, dtype=dtype), rtol=error, atol=error)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_factorisations(jit, dtype):
    def f(a):
        """Libraries may choose different phases for vectors, so these are compared by magnitude or multiplied out."""
        gram = a.mT.conj() @ a
        q, r = la.qr(a)
        u, s, vh = la.svd(a, full_matrices=False)
        hermitian = la.svd(gram - 30 * np.eye(3), hermitian=True)
        values, vectors = la.eigh(np.where(np.tri(3, k=-1, dtype=bool), 9, gram), "U")
        return (
            *(la.cholesky(gram), la.cholesky(gram, upper=True), q @ r, abs(la.qr(a, "r")), abs(la.qr(a, "complete").R)),
            *(u * s[..., None, :] @ vh, abs(la.svd(a).U), la.svdvals(a), values, abs(vectors), la.eigvalsh(gram)),
            hermitian.U * hermitian.S[..., None, :] @ hermitian.Vh,
        )

    check(jit, f, well_conditioned(2, 4, 3, dtype=dtype), **CLOSE)


def test_empty_matrices(jit):
    def f(a):
        square = a[:, :, :0]
        return *la.qr(a.mT, "complete"), *la.svd(a), la.det(square), la.inv(square), la.pinv(a), la.solve(square, a)

    check(jit, f, np.zeros((2, 0, 3)))


def test_rank_deficient_matrices(jit):
    def f(a, b):
        solution, _, rank, values = la.lstsq(a, b)
        ranks = la.matrix_rank(a), la.matrix_rank(a, 5.0), la.matrix_rank(a, rtol=0.9), la.matrix_rank(b)
        return *ranks, la.pinv(a, 1e-10), la.pinv(a, rtol=0.9), solution, rank, values, *la.lstsq(a[:2], b[:2])

    a = well_conditioned(5, 3)
    a[:, 2] = 0
    check(jit, f, a, sample(5, dtype=float), **CLOSE)


def test_residuals_of_least_squares_are_empty_without_full_rank(jit):
    a, b = well_conditioned(5, 3), sample(5, 2, dtype=float)
    check(jit, lambda a, b: (la.lstsq(a, b)[1].sum(), la.lstsq(a * [1, 1, 0], b)[1].sum()), a, b, **CLOSE)
    check(jit, lambda a, b: (la.lstsq(a, b)[1], la.lstsq(a * [1, 1, 0], b)[1]), a, b, **CLOSE)


def test_eigenvalues_are_complex_or_refused(jit):
    def f(a):
        values, vectors = fusee.linalg.eig(a)
        return np.sort(fusee.linalg.eigvals(a).imag), np.max(abs(a @ vectors - vectors * values))

    rotation = np.array([[1.0, -2], [2, 1]])
    imaginary, residual = jit(f)(rotation)
    assert_same(imaginary, np.array([-2.0, 2]))
    assert residual < 1e-12
    if la.eigvals(np.eye(1)).dtype.kind == "f":
        with pytest.raises(fusee.UnsupportedError, match=r"a \+ 0j"):
            jit(lambda a: la.eig(a))(rotation)


def test_norms(jit):
    def f(t, z, n):
        return (
            *(la.norm(z, order, 1) for order in (None, 0, 1, 3, -1, np.inf, -np.inf)),
            *(la.norm(t, order, (2, 0), True) for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)),
            *(la.norm(t), la.norm(n, 1), la.vector_norm(t, axis=(0, 2), ord=1), la.matrix_norm(t, keepdims=True)),
        )

    check(jit, f, sample(2, 3, 4), sample(3, 4, dtype=np.complex64), sample(5, dtype=np.int8))


def test_compositions(jit):
    def f(a, n, t):
        return (
            *(la.matrix_power(n, power) for power in (0, 1, 5)),
            *(la.diagonal(a, offset=offset) for offset in (0, 1, -2, 7)),
            *(la.trace(n, offset=1), la.multi_dot([a[0], a, a.T, a[1]]), la.cond(a), la.cond(np.stack([a, 0 * a]), 1)),
            *(la.tensorinv(t), la.tensorsolve(t, a[:2, :2])),
        )

    t = well_conditioned(4, 4).reshape(2, 2, 4)
    check(jit, f, well_conditioned(3, 3), sample(2, 3, 3, dtype=np.int16), t, **CLOSE)


@pytest.mark.parametrize("function", [la.inv, la.cholesky, lambda a: la.det(a[:1]), lambda a: la.svd(a[0])])
def test_failures_are_linalg_errors(jit, function):
    with pytest.raises(la.LinAlgError):
        np.asarray(jit(lambda a: function(a))(np.ones((2, 2))))


def test_the_namespace_works_inside_and_outside_jit(jit):
    def f(a):
        return fusee.linalg.pinv(a), fusee.linalg.slogdet(a).logabsdet, fusee.linalg.vector_norm(a, axis=0)

    a = well_conditioned(3, 3)
    eager = f(fusee.asarray(a))
    assert all(type(x) is fusee.Array for x in eager)
    for results in (eager, jit(f)(a)):
        for got, want in zip(results, (la.inv(a), np.log(abs(la.det(a))), np.sqrt((a * a).sum(0)))):
            assert_same(got, want, **CLOSE)
