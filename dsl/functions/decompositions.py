"""Factorisations and solves, which are library steps, and what is built from them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from fusee.functions import library
from fusee.functions.creation import eye
from fusee.functions.shapes import broadcast_to, moveaxis
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir import dtypes, ops, sizes
from fusee.ir.dtypes import C64, F64, I32, I64, DType
from fusee.ir.errors import DataDependentError, ShapeError
from fusee.ir.layout import Shape
from fusee.tracing import context
from fusee.tracing.dispatch import implements, unsupported
from fusee.tracing.operands import broadcast_shape, converted, lift
from fusee.tracing.scalars import for_user
from fusee.tracing.tracer import Tracer, node_of

_UNSET: Any = object()


def matrices(a: Any, square: bool = False) -> Tracer:
    x = lift(a)
    if x.ndim < 2:
        raise LinAlgError(f"{x.ndim}-dimensional array given. Array must be at least two-dimensional")
    if square and x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, but its shape is {x.shape}")
    return x


def _for_lapack(*arrays: Tracer) -> list[Any]:
    if half := next((x.dtype for x in arrays if dtypes.is_half(x.dtype)), None):
        raise TypeError(f"array type {half.name} is unsupported in linalg. Convert it with astype(np.float32).")
    dtype = np.result_type(*(x.dtype if dtypes.is_inexact(x.dtype) else F64 for x in arrays))
    return [converted(x, dtype) for x in arrays]


def _square(a: Any) -> Any:
    return _for_lapack(matrices(a, square=True))[0]


def _adjoint(x: Any) -> Any:
    return x.mT.conj()


@functools.cache
def _result_class(name: str) -> Any:
    """NumPy's named tuple for a function, which it doesn't export."""
    return type(getattr(np.linalg, name)(np.eye(1)))


def _step(name: str, operands: Sequence[Tracer], results: Sequence[tuple[Shape, DType]], **options: Any) -> Any:
    if all(x.size for x in operands):
        values = library.call(f"linalg.{name}", operands, results, **options)
    else:  # the shapes alone decide the answer, and CuPy refuses some of them
        stand_ins = [np.broadcast_to(np.eye(*x.shape[-2:], dtype=x.dtype), x.shape) for x in operands]
        answer = getattr(np.linalg, name)(*stand_ins, **options)
        values = [converted(value, dtype) for value, (_, dtype) in zip(answer if results[1:] else [answer], results)]
    return _result_class(name)(*values) if values[1:] else values[0]


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    matrix, known = _for_lapack(matrices(a, square=True), lift(b))
    columns = known[:, None] if known.ndim == 1 else known
    if known.ndim == 0 or columns.shape[-2] != matrix.shape[-1]:
        raise ShapeError(
            f"solve: shapes {matrix.shape} and {known.shape} have a mismatch in their core dimension. "
            "For a stack of vectors, pass b[..., None]."
        )
    if _is_cholesky_factor(matrix):
        solution = solve_lower(matrix, columns)
    elif _is_cholesky_factor(matrix.mT):
        solution = solve_lower(matrix.mT, columns, transposed=True)
    else:
        solution = _solved("solve", matrix, columns)
    return solution[..., 0] if known.ndim == 1 else solution


def _solved(name: str, matrix: Any, columns: Any, **options: Any) -> Any:
    batch = broadcast_shape(matrix.shape[:-2], columns.shape[:-2])
    operands = [broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, columns)]
    return _step(name, operands, [(operands[1].shape, matrix.dtype)], **options)


def solve_lower(matrix: Any, columns: Any, transposed: bool = False) -> Any:
    """With the lower triangle of a matrix of their dtype, or with the transpose of that."""
    return (
        _solved("solve_lower", matrix, columns, transposed=transposed)
        if columns.size
        else _solved("solve", matrix, columns)
    )


def _is_cholesky_factor(x: Any) -> bool:
    node = node_of(x)
    while type(node.op) is ops.Copy:
        node = node.inputs[0]
    return isinstance(node.op, ops.Result) and getattr(node.inputs[0].op, "path", None) == "linalg.cholesky"


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    x = _square(a)
    return _step("inv", [x], [(x.shape, x.dtype)])


@implements(np.linalg.det)
def det(a: Any) -> Any:
    x = _square(a)
    return _step("det", [x], [(x.shape[:-2], x.dtype)])


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    x = _square(a)
    return _step("slogdet", [x], [(x.shape[:-2], x.dtype), (x.shape[:-2], dtypes.real_part(x.dtype))])


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    x = _square(a)
    if upper:  # CuPy gives only the lower factor
        return np.copy(cholesky(x.mT).mT, "C")
    return _step("cholesky", [x], [(x.shape, x.dtype)])


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise unsupported("np.linalg.qr with mode='raw'")
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode {mode!r}. Use 'reduced', 'complete' or 'r'.")
    (x,) = _for_lapack(matrices(a))
    *batch, m, n = x.shape
    k = m if mode == "complete" else min(m, n)
    return _step("qr", [x], [((*batch, m, k), x.dtype), ((*batch, k, n), x.dtype)][mode == "r" :], mode=mode)


def _triangle(name: str) -> str:
    if name.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return name.upper()


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    x = _square(a)
    return _step("eigh", [x], [(x.shape[:-1], dtypes.real_part(x.dtype)), (x.shape, x.dtype)], UPLO=_triangle(UPLO))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    x = _square(a)
    return _step("eigvalsh", [x], [(x.shape[:-1], dtypes.real_part(x.dtype))], UPLO=_triangle(UPLO))


def _spectrum_type(x: Tracer, name: str) -> DType:
    if np.linalg.eigvals(np.eye(1, dtype=x.dtype)).dtype.kind != "c":
        raise DataDependentError(
            f"whether np.linalg.{name} of a real matrix is real or complex depends on the data, which jit can't "
            f"compile. Pass a + 0j or call fusee.linalg.{name} for a complex result, or use eigh if it is symmetric."
        )
    return np.result_type(x.dtype, C64)


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    x = _square(a)
    dtype = _spectrum_type(x, "eig")
    return _step("eig", [x], [(x.shape[:-1], dtype), (x.shape, dtype)])


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    x = _square(a)
    return _step("eigvals", [x], [(x.shape[:-1], _spectrum_type(x, "eigvals"))])


def _hermitian_svd(x: Tracer, compute_uv: Any) -> Any:
    if not compute_uv:
        return np.sort(abs(eigvalsh(x)))[..., ::-1]
    values, vectors = eigh(x)
    order = np.argsort(abs(values))[..., ::-1]
    values, vectors = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    return _result_class("svd")(vectors, abs(values), _adjoint(np.where(values[..., None, :] < 0, -vectors, vectors)))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    (x,) = _for_lapack(matrices(a))
    if hermitian:
        return _hermitian_svd(x, compute_uv)
    *batch, m, n = x.shape
    values = (*batch, min(m, n)), dtypes.real_part(x.dtype)
    if not compute_uv:
        return _step("svd", [x], [values], compute_uv=False)
    columns, rows = (m, n) if full_matrices else (min(m, n),) * 2
    results = [((*batch, m, columns), x.dtype), values, ((*batch, rows, n), x.dtype)]
    return _step("svd", [x], results, full_matrices=bool(full_matrices))


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return svd(x, compute_uv=False)


def _largest(values: Any) -> Any:
    return np.max(values, axis=-1, keepdims=True, initial=0)


def _default_tolerance(x: Tracer, dtype: DType) -> Any:
    return for_user(sizes.largest(*x.shape[-2:])) * np.finfo(dtype).eps


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Any:
    x = lift(A)
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if x.ndim < 2:
        return converted(np.any(x != 0), I64)
    values = svd(x, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(values > lift(tol)[..., None], axis=-1)
    relative = lift(_default_tolerance(x, values.dtype) if rtol is None else rtol)
    return np.sum(values > _largest(values) * relative[..., None], axis=-1)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = _UNSET) -> Any:
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    x = matrices(a)
    u, values, vh = svd(x, full_matrices=False, hermitian=hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else _default_tolerance(x, values.dtype) if rtol is None else rtol
    inverses = np.where(values > lift(rcond)[..., None] * _largest(values), 1 / values, 0)
    return with_slope_of(_adjoint(vh) @ (inverses[..., None] * _adjoint(u)), lambda: _smooth_pinv(x, u, inverses, vh))


def _smooth_pinv(x: Any, *factors: Any) -> Any:
    """At constant rank, from bases for its rows and its columns. Singular vectors have no slope where values repeat."""
    u, inverses, vh = map(frozen, factors)
    rows, columns = _adjoint(x) @ (u * inverses[..., None, :]), inverses[..., None] * vh @ _adjoint(x)
    dropped = eye(inverses.shape[-1], dtype=inverses.dtype) * (inverses == 0)[..., None]
    return rows @ solve(columns @ x @ rows + dropped, columns)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    """Whether there are residuals depends on the rank, so they are held as if selected by a mask."""
    matrix, known = _for_lapack(lift(a), lift(b))
    if matrix.ndim != 2 or known.ndim not in (1, 2) or known.shape[0] != matrix.shape[0]:
        raise LinAlgError(f"Incompatible dimensions: lstsq can't fit shape {matrix.shape} to shape {known.shape}")
    dtype, real, (m, n) = matrix.dtype, dtypes.real_part(matrix.dtype), matrix.shape
    wide = np.result_type(dtype, F64)  # as in NumPy, where this decides the rank of a float32 matrix
    matrix, columns = converted(matrix, wide), converted(known[:, None] if known.ndim == 1 else known, wide)
    reduced, targets = matrix, columns
    if m >= 2 * (n + columns.shape[1]) and not context.current().orders:  # a derivative needs the whole basis
        both = qr(np.concatenate([matrix, columns], 1), "r")
        reduced, targets = both[:n, :n], both[:n, n:]
    u, values, vh = svd(reduced, full_matrices=False)
    relative = converted(_default_tolerance(matrix, wide) if rcond is None else rcond, F64)
    kept = values > np.where((relative <= 0) | (relative >= 1), np.finfo(F64).eps / 2, relative) * _largest(values)
    solution = _adjoint(vh) @ np.where(kept[:, None], (_adjoint(u) @ targets) / values[:, None], 0)
    solution = with_slope_of(solution, lambda: _smooth_pinv(matrix, u, np.where(kept, 1 / values, 0), vh) @ columns)
    rank = converted(np.sum(kept), I32)
    residuals = converted(np.sum(abs(columns - matrix @ solution) ** 2, axis=0), real)
    residuals = residuals[np.broadcast_to(rank == n, residuals.shape)] if m > n else residuals[:0]
    solution = converted(solution[:, 0] if known.ndim == 1 else solution, dtype)
    return solution, residuals, rank, converted(values, real)


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    x, known = lift(a) if axes is None else moveaxis(lift(a), axes, range(-len(axes), 0)), lift(b)
    shape = x.shape[known.ndim :]
    if x.size != math.prod(shape) ** 2:
        raise LinAlgError(f"tensorsolve: shape {x.shape} is not square when split after {known.ndim} axes")
    return solve(x.reshape(math.prod(shape), math.prod(shape)), known.ravel()).reshape(shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: Any = 2) -> Any:
    x, count = lift(a), operator.index(ind)
    if count <= 0:
        raise ValueError("Invalid ind argument: it must be positive.")
    return inv(x.reshape(math.prod(x.shape[count:]), -1)).reshape(x.shape[count:] + x.shape[:count])


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    x, exponent = matrices(a, square=True), operator.index(n)
    if exponent == 0:
        return np.copy(np.broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape), "C")
    result = base = x if exponent > 0 else inv(x)
    for bit in f"{abs(exponent):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@implements(np.linalg.diagonal)
def diagonal(x: Any, /, *, offset: Any = 0) -> Any:
    return np.diagonal(lift(x), offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return np.trace(lift(x), offset, -2, -1, dtype)
