"""`scipy.linalg`."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import scipy.linalg
from numpy.linalg import LinAlgError

from fusee.functions.callbacks import on_host
from fusee.functions.checks import check
from fusee.functions.creation import eye, iota
from fusee.functions.decompositions import solve_lower
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir.dtypes import F32, I32, I64, real_part
from fusee.ir.errors import ShapeError
from fusee.ir.graph import Type
from fusee.scientific.tables import Function, Table, finite, inexact, require
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.transformations.flow import fori_loop
from fusee.transformations.rules import custom_jvp

FUNCTIONS = Table("scipy.linalg")
resolve = FUNCTIONS.resolve
PADE_DEGREE, PADE_REACH = 13, 5.37  # the norm up to which that is exact in double precision (Higham, 2005)
MOST_SQUARINGS = 1024
_TAKES_STACKS = np.lib.NumpyVersion(scipy.__version__) >= "1.18.0"  # its own loops over them changed some results
_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


def _alike(is_checked: Any, *values: Any) -> list[Any]:
    """Small integers become float32. Where SciPy makes them float64, pass them through `inexact` first."""
    arrays = [finite(value, is_checked) for value in values]
    return [x.astype(np.result_type(F32, *(each.dtype for each in arrays)), copy=False) for x in arrays]


def _square(x: Any) -> Any:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"expected a square matrix, not shape {x.shape}")
    return x


def _on_columns(solve: Function, rows: int, b: Any) -> Any:
    if not b.ndim or b.shape[-2 if b.ndim > 1 else 0] != rows:
        raise ShapeError(f"a matrix of {rows} rows and a right-hand side of shape {b.shape} are incompatible")
    return solve(b) if b.ndim > 1 else solve(b[:, None])[..., 0]


def _triangular(a: Any, b: Any, trans: int, lower: Any) -> Any:
    a = a.conj() if trans == 2 else a
    return _on_columns(lambda x: solve_lower(a if lower else a.mT, x, bool(trans) == bool(lower)), a.shape[-1], b)


def _mirrored(a: Any, lower: Any, is_hermitian: bool = True) -> Any:
    whole = np.where(np.tri(a.shape[-1], dtype=bool) == bool(lower), a, a.mT.conj() if is_hermitian else a.mT)
    return np.where(eye(a.shape[-1], dtype=bool), a.real, whole) if is_hermitian and a.dtype.kind == "c" else whole


def _with_unit_diagonal(a: Any) -> Any:
    return np.where(eye(a.shape[-2], a.shape[-1], dtype=bool), 1, a)


@FUNCTIONS.add
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Any:
    a, b = _alike(check_finite, a, b)
    a = _with_unit_diagonal(a) if unit_diagonal else a
    check(np.linalg.diagonal(_square(a)) != 0, "singular matrix", LinAlgError)
    return _triangular(a, b, _TRANSPOSITIONS[trans], lower)


@FUNCTIONS.add
def cholesky(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return np.linalg.cholesky(_square(*_alike(check_finite, a)), upper=not lower)


@FUNCTIONS.add
def cho_factor(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return cholesky(a, lower, check_finite=check_finite), lower


@FUNCTIONS.add
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Any:
    (factor, b), lower = _alike(check_finite, c_and_lower[0], b), bool(c_and_lower[1])
    return _triangular(factor, _triangular(_square(factor), b, 0 if lower else 2, lower), 2 if lower else 0, lower)


@FUNCTIONS.add
def solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Any:
    a, b = _alike(check_finite, inexact(a), inexact(b))
    if assume_a in ("pos", "positive definite") and not (transposed and a.dtype.kind == "c"):
        return cho_solve(cho_factor(a, lower, check_finite=False), b, check_finite=False)
    if assume_a in ("lower triangular", "upper triangular"):
        return solve_triangular(a, b, int(transposed), assume_a[0] == "l", check_finite=False)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        a = _mirrored(a, lower, is_hermitian=assume_a[0] == "h")
    else:
        require(assume_a in (None, "gen", "general"), f"assume_a={assume_a!r}")
    return np.linalg.solve(a.mT if transposed else a, b)


def _order_of(pivots: Any, rows: int) -> Any:
    """Row i of the product of the factors is row order[i] of the matrix."""

    def swap(step: Any, order: Any) -> Any:
        other = order[pivots[step]]
        order[pivots[step]], order[step] = order[step], other
        return order

    return fori_loop(0, len(pivots), swap, iota(rows))


@custom_jvp
def _factored(a: Any) -> Any:
    types = [Type(a.shape, a.dtype), Type((min(a.shape),), I32)]
    return tuple(on_host("lu_factor", functools.partial(scipy.linalg.lu_factor, check_finite=False), [a], types))


@_factored.defjvp
def _(primals: Any, tangents: Any) -> Any:
    both, pivots = _factored(*primals)
    lower, moved = _with_unit_diagonal(np.tril(_square(both))), tangents[0][_order_of(pivots, len(both))]
    inner = solve_lower(both.T, solve_lower(lower, moved).T).T
    return (both, pivots), (lower @ np.tril(inner, -1) + np.triu(inner) @ np.triu(both), pivots)


@FUNCTIONS.add
def lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    require(np.ndim(a) == 2, "a stack of matrices")
    return _factored(*_alike(check_finite, a))


@FUNCTIONS.add
def lu(
    a: Any, permute_l: Any = False, overwrite_a: Any = False, check_finite: Any = True, p_indices: Any = False
) -> Any:
    both, pivots = lu_factor(a, check_finite=check_finite)
    lower, upper = _with_unit_diagonal(np.tril(both[:, : len(pivots)])), np.triu(both[: len(pivots)])
    places = np.argsort(_order_of(pivots, len(both)))
    if permute_l:
        return lower[places], upper
    return places.astype(I32) if p_indices else eye(len(both), dtype=both.real.dtype)[places], lower, upper


@FUNCTIONS.add
def lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True) -> Any:
    both, b = _alike(False, lu_and_piv[0], finite(b, check_finite))
    require(both.ndim == 2 and b.ndim <= 2, "a stack of matrices")
    lower, order = _with_unit_diagonal(_square(both)), _order_of(lift(lu_and_piv[1]), len(both))
    if not trans:
        return _on_columns(lambda x: _triangular(both, _triangular(lower, x[order], 0, True), 0, False), len(both), b)
    return _triangular(lower, _triangular(both, b, trans, False), trans, True)[np.argsort(order)]


def _shifted(x: Any, by: int) -> Any:
    """x[i + by] at i, and zeros where there is none."""
    places = (iota(len(x)) + by)[(..., *[None] * (x.ndim - 1))]
    return np.where((places >= 0) & (places < len(x)), np.roll(x, -by, 0), 0)


def _banded(below: int, above: int, is_transposed: bool, bands: Any, b: Any) -> list[Any]:
    if is_transposed:
        bands = np.array([np.roll(band, row - above) for row, band in enumerate(bands)][::-1])
        below, above = above, below
    return [scipy.linalg.solve_banded((below, above), bands, b, check_finite=False)]


@FUNCTIONS.add
def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: Any = False, overwrite_b: Any = False, check_finite: Any = True
) -> Any:
    """LAPACK solves. Each round of refinement with the same matrix makes one more derivative right."""
    (below, above), (bands, b) = map(int, l_and_u), _alike(check_finite, inexact(ab), inexact(b))
    require(bands.ndim == 2 and b.ndim <= 2, "a stack of matrices")
    if bands.shape != (below + above + 1, len(b)):
        raise ShapeError(f"the bands have shape {bands.shape}, where {(below + above + 1, len(b))} is needed")
    plain, transposed = (functools.partial(_banded, below, above, flag) for flag in (False, True))

    def solved(right: Any) -> Any:
        return on_host("solve_banded", plain, [frozen(bands), right], [Type(b.shape, b.dtype)], transposed=transposed)[
            0
        ]

    def refined() -> Any:
        x = first
        for _ in range(context.current().orders):
            terms = (_shifted(band[(..., *[None] * (x.ndim - 1))] * x, above - row) for row, band in enumerate(bands))
            x = x + solved(b - sum(terms))
        return x

    return with_slope_of(first := solved(frozen(b)), refined)


@FUNCTIONS.add
def expm(A: Any) -> Any:
    """By scaling and squaring."""
    (a,) = _alike(False, _square(inexact(A)))
    size = np.max(np.sum(abs(frozen(a)), -2, keepdims=True), -1, keepdims=True, initial=0)
    squarings = np.fmin(np.fmax(np.ceil(np.log2(size / PADE_REACH)), 0), MOST_SQUARINGS)
    a = a * np.exp2(-squarings)
    square, identity = a @ a, eye(a.shape[-1], dtype=a.dtype)
    weights = [math.comb(PADE_DEGREE, k) / math.perm(2 * PADE_DEGREE, k) for k in range(PADE_DEGREE + 1)]
    powers = [identity, square, square @ square]
    powers.append(powers[2] @ square)

    def polynomial(terms: list[float]) -> Any:
        high = sum(weight * power for weight, power in zip(terms[4:], powers[1:]))
        return powers[3] @ high + sum(weight * power for weight, power in zip(terms, powers))

    even, odd = polynomial(weights[::2]), a @ polynomial(weights[1::2])
    count = np.minimum(np.max(squarings, initial=0).astype(np.int64), MOST_SQUARINGS)
    return fori_loop(0, count, lambda n, x: np.where(n < squarings, x @ x, x), np.linalg.solve(even - odd, even + odd))


@FUNCTIONS.add
def inv(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return np.linalg.inv(*_alike(check_finite, a))


@FUNCTIONS.add
def det(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    (x,) = _alike(check_finite, a)
    return np.linalg.det(x.astype(np.result_type(x.dtype, np.float64)))


@FUNCTIONS.add
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True) -> Any:
    return np.linalg.norm(finite(a, check_finite), ord, axis, keepdims)


def _spectrum(a: Any, b: Any = None, *, lower: Any, wanted: slice, has_vectors: bool) -> list[Any]:
    """A Cholesky factor of `b` makes the problem an ordinary one."""
    if b is not None:
        factor = np.linalg.cholesky(b if lower else b.mT.conj())
        a = solve_lower(factor, solve_lower(factor, _mirrored(a, lower)).mT.conj())
    if not has_vectors:
        return [np.linalg.eigvalsh(a, "L" if lower else "U")[..., wanted]]
    values, vectors = np.linalg.eigh(a, "L" if lower else "U")
    vectors = vectors[..., wanted]
    return [values[..., wanted], vectors if b is None else solve_lower(factor.conj(), vectors, transposed=True)]


@FUNCTIONS.add
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: Any = True,
    eigvals_only: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    type: Any = 1,
    check_finite: Any = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
) -> Any:
    """The vectors' signs depend on LAPACK's driver and precision, so SciPy finds them unless those are NumPy's."""
    require(subset_by_value is None, "subset_by_value")
    require(b is None or type == 1, f"type={type}")
    family, is_whole = "ev" if b is None else "gv", subset_by_index is None
    driver = driver or ("evr" if b is None else "gvd" if is_whole else "gvx")
    require(driver in ("evr" if b is None else "gvx", family + "x", *[family, family + "d"] * is_whole), f"{driver=}")
    pencil = list(map(_square, _alike(check_finite, *([a] if b is None else [a, b]))))
    (*stack, size, _), dtype, lower = pencil[0].shape, pencil[0].dtype, bool(lower)
    if pencil[-1].shape[-1] != size:
        raise ShapeError(f"a and b have shapes {pencil[0].shape} and {pencil[-1].shape}, which don't match")
    first, last = (0, size - 1) if is_whole else map(operator.index, subset_by_index)
    if not is_whole and not 0 <= first <= last < size:
        raise ValueError(f"subset_by_index must be in order, from 0 to {size - 1}, not {(first, last)}")
    ours = functools.partial(_spectrum, *pencil, lower=lower, wanted=slice(first, last + 1))
    if eigvals_only:
        return ours(has_vectors=False)[0]
    if driver == "evd" and real_part(dtype) != F32:
        return tuple(ours(has_vectors=True))

    subset = None if is_whole else (first, last)
    theirs = functools.partial(
        scipy.linalg.eigh, lower=lower, check_finite=False, subset_by_index=subset, driver=driver
    )
    stack, count = np.broadcast_shapes(tuple(stack), pencil[-1].shape[:-2]), last + 1 - first
    types = [Type((*stack, count), real_part(dtype)), Type((*stack, size, count), dtype)]
    values, vectors = on_host("eigh", theirs, list(map(frozen, pencil)), types)
    if not context.current().orders:
        return values, vectors
    smooth_values, basis = ours(has_vectors=True)
    signs = frozen(basis.mT.conj() @ (vectors if b is None else _mirrored(pencil[1], lower) @ vectors))
    return with_slope_of(values, lambda: smooth_values), with_slope_of(vectors, lambda: basis @ signs)


@FUNCTIONS.add
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    return eigh(a, b, eigvals_only=True, **options)


def _matrices(x: Any) -> Any:
    if x.ndim < 2:
        raise ShapeError(f"expected a matrix, not shape {x.shape}")
    return x


@FUNCTIONS.add
def svd(
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    overwrite_a: Any = False,
    check_finite: Any = True,
    lapack_driver: Any = "gesdd",
) -> Any:
    require(lapack_driver == "gesdd" or (lapack_driver == "gesvd" and not compute_uv), f"{lapack_driver=}")
    result = np.linalg.svd(_matrices(*_alike(check_finite, a)), full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@FUNCTIONS.add
def qr(
    a: Any,
    overwrite_a: Any = False,
    lwork: Any = None,
    mode: Any = "full",
    pivoting: Any = False,
    check_finite: Any = True,
) -> Any:
    require(not pivoting, "pivoting")
    require(mode in ("full", "qr", "economic", "r"), f"{mode=}")
    x = _matrices(*_alike(check_finite, a))
    if mode != "r":
        return tuple(np.linalg.qr(x, "reduced" if mode == "economic" else "complete"))
    upper = np.linalg.qr(x, "r")
    upper = np.pad(upper, [(0, whole - part) for whole, part in zip(x.shape, upper.shape)])
    return (upper,) if x.ndim == 2 or _TAKES_STACKS else upper


@FUNCTIONS.add
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: Any = False, check_finite: Any = True) -> Any:
    x = _matrices(*_alike(check_finite, a))
    require(x.ndim == 2 or not return_rank, "return_rank and a stack of matrices")
    for tolerance in atol, rtol:
        if tolerance is not None:
            check(lift(tolerance) >= 0, "atol and rtol values must be positive.", ValueError)
    if atol is not None:
        largest = np.max(np.linalg.svdvals(frozen(x)), -1, initial=0)
        rtol = max(x.shape[-2:]) * np.finfo(x.dtype).eps if rtol is None else rtol
        rtol = rtol + atol / np.where(largest > 0, largest, 1)
    inverse = np.linalg.pinv(x, rtol=rtol)
    return (inverse, np.linalg.matrix_rank(frozen(x), rtol=rtol)) if return_rank else inverse


@FUNCTIONS.add
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    lapack_driver: Any = None,
) -> Any:
    require(lapack_driver in (None, "gelsd"), f"{lapack_driver=}")
    a, b = _alike(check_finite, *(map(inexact, (a, b)) if _TAKES_STACKS else (a, b)))
    require(_matrices(a).ndim == 2 and b.ndim <= 2, "a stack of matrices")
    (rows, columns), eps = a.shape, float(np.finfo(a.dtype).eps)
    if b.shape[:1] != (rows,):
        raise ShapeError(f"a matrix of {rows} rows and a right-hand side of shape {b.shape} are incompatible")
    if _TAKES_STACKS and cond is not None:
        check(lift(cond) >= 0, "Expected rcond >= 0.", ValueError)
    cond = eps if cond is None else np.where((lift(cond) > 0) & (lift(cond) < 1), cond, eps / 2)  # LAPACK's rule
    solution, residues, rank, values = np.linalg.lstsq(a, b, cond)
    if rows > columns and (b.ndim == 1 or _TAKES_STACKS):  # older SciPy's ndim depends on the rank, and ours can't
        found = residues.reshape(-1, *b.shape[1:]).sum(0)
        residues = np.where(rank == columns, found, np.nan)[()]
    if rows <= columns or _TAKES_STACKS:
        residues = converted(residues, a.dtype)
    return solution, residues, converted(rank, I64), values


@FUNCTIONS.add
def toeplitz(c: Any, r: Any = None) -> Any:
    column = np.atleast_1d(lift(c))
    row = column.conj() if r is None else np.atleast_1d(lift(r))
    stack = np.broadcast_shapes(column.shape[:-1], row.shape[:-1])
    diagonals = np.concatenate(
        [np.broadcast_to(x, (*stack, x.shape[-1])) for x in (column[..., ::-1], row[..., 1:])], -1
    )
    if not (column.size and row.size):
        return np.zeros_like(diagonals, shape=(*stack, column.shape[-1], row.shape[-1]))
    return np.lib.stride_tricks.sliding_window_view(diagonals, row.shape[-1], -1)[..., ::-1, :].copy()


@FUNCTIONS.add
def block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(lift(x)) for x in arrs]
    require(all(x.ndim == 2 for x in blocks), "a stack of matrices")
    return np.block(
        [
            [x if i == j else np.zeros_like(x, shape=(len(x), y.shape[1])) for j, y in enumerate(blocks)]
            for i, x in enumerate(blocks)
        ]
    )
