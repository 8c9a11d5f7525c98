"""The stand-in for a `scipy.sparse` matrix in CSR, CSC or COO form. Its arrays are read on each call, as any are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import scipy.sparse

from fusee.frontend.state.mirrors import Mirrors
from fusee.frontend.state.reads import Source
from fusee.frontend.untracing import known
from fusee.functions.histograms import add_into
from fusee.functions.slopes import frozen, with_slope_of
from fusee.ir.errors import ShapeError, TracedValueError
from fusee.scientific.tables import Function, call, require
from fusee.tracing import dispatch
from fusee.tracing.operands import lift
from fusee.transformations.flow import fori_loop

_PARTS = {"csr": ("indices", "indptr"), "csc": ("indices", "indptr"), "coo": ("row", "col")}
_TRANSPOSED = {"csr": "csc", "csc": "csr", "coo": "coo"}
_INSTANCE_ATTRIBUTES = {
    "csr": ("maxprint",),
    "csc": ("maxprint",),
    "coo": ("maxprint", "coords", "has_canonical_format"),
}


def imported(mirrors: Mirrors, source: Source) -> Sparse | None:
    matrix, reads = source.value, mirrors.reads
    if not scipy.sparse.issparse(matrix) or matrix.format not in _PARTS or matrix.ndim != 2:
        return None
    reads.guard_type(source)
    reads.guard_value(reads.attribute(source, "shape"))
    parts = [mirrors.imported(reads.attribute(source, name)) for name in ("data", *_PARTS[matrix.format])]
    return mirrors.add(source, Sparse(type(matrix), matrix.shape, *parts))


def resolve(function: Any) -> Function | None:
    if function is scipy.sparse.issparse:
        return lambda x: type(x) is Sparse or scipy.sparse.issparse(x)
    if isinstance(function, type) and getattr(function, "_format", None) in _PARTS:
        return functools.partial(call, function.__name__, function, functools.partial(_made, function))
    if (name := getattr(function, "__name__", "")) not in ("dot", "__matmul__", "__rmatmul__"):
        return None
    product = functools.partial(_product_of_constant, name)
    return functools.partial(product, function.__self__) if type(function) is MethodType else product


def _product_of_constant(method: str, matrix: Any, other: Any) -> Any:
    """For a matrix that the function made itself."""
    if type(matrix) is not Sparse and isinstance(other, dispatch.Traced) and matrix.ndim == 2:
        rows = matrix.tocsr()
        matrix = Sparse(type(rows), rows.shape, rows.data, rows.indices, rows.indptr)
    return getattr(matrix, method)(other)


def _made(kind: Any, arg1: Any, shape: Any = None) -> Sparse:
    require(type(arg1) is tuple and shape is not None, "no shape, or a dense array")
    data, *places = arg1
    if len(places) == 1:
        return Sparse(_class_like(kind, "coo"), tuple(map(int, shape)), *map(lift, (data, *places[0])))
    return Sparse(kind, tuple(map(int, shape)), *map(lift, arg1))


def _class_like(kind: type, form: str) -> Any:
    return getattr(scipy.sparse, f"{form}_{'matrix' if issubclass(kind, scipy.sparse.spmatrix) else 'array'}")


class Sparse:
    __slots__ = ("_kind", "shape", "data", "_first", "_second")
    __array_ufunc__ = None  # so that an array leaves its products to this
    ndim = 2

    def __init__(self, kind: Any, shape: tuple[int, ...], data: Any, first: Any, second: Any) -> None:
        for name, value in zip(self.__slots__, (kind, shape, data, first, second)):
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not getattr(self, name):
            raise dispatch.unsupported(f"setting a sparse matrix's {name}")

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        if name in _PARTS[self.format]:
            return (self._first, self._second)[_PARTS[self.format].index(name)]
        if not hasattr(self._kind, name) and name not in _INSTANCE_ATTRIBUTES[self.format]:
            raise AttributeError(name)
        return getattr(self._real(name), name)

    def _real(self, use: str) -> Any:
        """SciPy's own, which the program is then specialised on."""
        try:
            data, *places = known([self.data, self._first, self._second], must_know=True)
        except TracedValueError:
            raise dispatch.unsupported(f"{use} of a sparse matrix") from None
        return self._kind((data, tuple(places)) if self.format == "coo" else (data, *places), self.shape, copy=True)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    @property
    def format(self) -> str:
        return str(self._kind._format)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def nnz(self) -> Any:
        return len(self.data)

    def transpose(self) -> Sparse:
        places = (self._second, self._first) if self.format == "coo" else (self._first, self._second)
        return Sparse(_class_like(self._kind, _TRANSPOSED[self.format]), self.shape[::-1], self.data, *places)

    T = property(transpose)

    def _with(self, data: Any) -> Sparse:
        return Sparse(self._kind, self.shape, data, self._first, self._second)

    def astype(self, dtype: Any) -> Sparse:
        return self._with(self.data.astype(dtype))

    def conj(self) -> Sparse:
        return self._with(self.data.conj())

    def _coordinates(self) -> tuple[Any, Any]:
        if self.format == "coo":
            return lift(self._first), lift(self._second)
        starts = np.zeros_like(lift(self._first))
        add_into(starts, lift(self._second)[1:], 1)
        lines = np.cumsum(starts, dtype=starts.dtype)
        return (lines, lift(self._first)) if self.format == "csr" else (lift(self._first), lines)

    def toarray(self) -> Any:
        dense = np.zeros_like(lift(self.data), shape=self.shape)
        np.add.at(dense, self._coordinates(), self.data)
        return dense

    def diagonal(self) -> Any:
        (rows, columns), totals = self._coordinates(), np.zeros_like(lift(self.data), shape=min(self.shape))
        add_into(totals, np.where(rows == columns, rows, len(totals)), self.data)
        return totals

    def __matmul__(self, other: Any) -> Any:
        if scipy.sparse.issparse(other):
            return self._real("a product of two") @ _plain(other)
        x, data = lift(other), lift(self.data)
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise ShapeError(f"matmul: dimension mismatch between shapes {self.shape} and {x.shape}")
        data, x = (each.astype(np.result_type(data.dtype, x.dtype), copy=False) for each in (data, x))
        if self.format != "csr" or not data.size:
            return self._scattered(data, x)
        return with_slope_of(self._by_rows(frozen(data), frozen(x)), lambda: self._scattered(data, x))

    dot = __matmul__

    def _scattered(self, data: Any, x: Any) -> Any:
        (rows, columns), result = self._coordinates(), np.zeros_like(x, order="C", shape=(self.shape[0], *x.shape[1:]))
        np.add.at(result, rows, data[(..., *[None] * (x.ndim - 1))] * x[columns])
        return result

    def _by_rows(self, data: Any, x: Any) -> Any:
        columns, starts = lift(self._first), lift(self._second)

        def row(number: Any, result: Any) -> Any:
            def term(place: Any, total: Any) -> Any:
                return total + data[place] * x[columns[place]]

            result[number] = fori_loop(starts[number], starts[number + 1], term, np.zeros_like(x, shape=x.shape[1:]))
            return result

        return fori_loop(0, self.shape[0], row, np.zeros_like(x, order="C", shape=(self.shape[0], *x.shape[1:])))

    def __rmatmul__(self, other: Any) -> Any:
        return other @ self._real("a product of two") if scipy.sparse.issparse(other) else (self.T @ lift(other).T).T

    def __mul__(self, other: Any) -> Any:
        if not scipy.sparse.issparse(other) and not np.ndim(other):
            return self._with(self.data * other)
        return self @ other if issubclass(self._kind, scipy.sparse.spmatrix) else self._real("*") * _plain(other)

    def __rmul__(self, other: Any) -> Any:
        return other @ self if np.ndim(other) and issubclass(self._kind, scipy.sparse.spmatrix) else self * other

    def __truediv__(self, other: Any) -> Any:
        return self._real("/") / _plain(other) if np.ndim(other) else self * (1 / other)

    def __neg__(self) -> Sparse:
        return self._with(-self.data)


def _plain(x: Any) -> Any:
    return x._real("an operator") if type(x) is Sparse else known(x, must_know=True)


def _through_scipy(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._real(name), name)(*map(_plain, others))


for _name in "add radd sub rsub pow abs getitem iter".split():
    setattr(Sparse, f"__{_name}__", _through_scipy(f"__{_name}__"))
