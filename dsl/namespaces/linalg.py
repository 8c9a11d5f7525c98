"""The Array API's `linalg` extension and the rest of `numpy.linalg`, inside and outside jit."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from fusee.namespaces.numpy_names import function

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]

cholesky = function(np.linalg.cholesky)
cond = function(np.linalg.cond)
cross = function(np.linalg.cross)
det = function(np.linalg.det)
diagonal = function(np.linalg.diagonal)
eigh = function(np.linalg.eigh)
eigvalsh = function(np.linalg.eigvalsh)
inv = function(np.linalg.inv)
lstsq = function(np.linalg.lstsq)
matmul = function(np.linalg.matmul)
matrix_norm = function(np.linalg.matrix_norm)
matrix_power = function(np.linalg.matrix_power)
matrix_rank = function(np.linalg.matrix_rank)
matrix_transpose = function(np.linalg.matrix_transpose)
multi_dot = function(np.linalg.multi_dot)
norm = function(np.linalg.norm)
outer = function(np.linalg.outer)
qr = function(np.linalg.qr)
slogdet = function(np.linalg.slogdet)
solve = function(np.linalg.solve)
svd = function(np.linalg.svd)
svdvals = function(np.linalg.svdvals)
tensordot = function(np.linalg.tensordot)
tensorinv = function(np.linalg.tensorinv)
tensorsolve = function(np.linalg.tensorsolve)
trace = function(np.linalg.trace)
vecdot = function(np.linalg.vecdot)
vector_norm = function(np.linalg.vector_norm)

_eig, _eigvals, _pinv = function(np.linalg.eig), function(np.linalg.eigvals), function(np.linalg.pinv)


def _as_complex(x: Any) -> Any:
    return x.astype(np.result_type(x.dtype, 1j), copy=False)


def eig(x: Any, /) -> Any:
    """Eigenvalues and eigenvectors. They are always complex, whereas NumPy lets the values decide."""
    return _eig(_as_complex(x))


def eigvals(x: Any, /) -> Any:
    """Eigenvalues. They are always complex, whereas NumPy lets the values decide."""
    return _eigvals(_as_complex(x))


def pinv(x: Any, /, *, rtol: Any = None, hermitian: bool = False) -> Any:
    """The pseudo-inverse. By default `rtol` is the dtype's epsilon times the longer side, as the standard says."""
    return _pinv(x, hermitian=hermitian, rtol=rtol)
