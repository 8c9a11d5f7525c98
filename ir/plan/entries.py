"""Library calls as NumPy's own C functions, for loops on the CPU, which then needn't come back to Python.

Each does what NumPy's Python wrapper would: linear algebra in double precision, and one axis of an FFT at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.fft import _pocketfft_umath as pocketfft
from numpy.linalg import _umath_linalg as lapack

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import F64, I64
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.layout import inverse
from fusee.ir.plan.demand import outside_is

_Results = list[Node] | None


def through_entries(graph: Graph, op: ops.Library, inputs: list[Node]) -> _Results:
    """The call's results, if NumPy has C functions for it."""
    family = _FAMILIES.get(op.path.partition(".")[0]) if type(op) is ops.Library else None
    results = family and family(graph, op, *inputs, **dict(op.options))
    return results and [build.cast(graph, result, each.dtype) for result, each in zip(results, op.types)]


def _call(graph: Graph, entry: ops.Entry, inputs: Sequence[Node], message: str, error: type[Exception]) -> list[Node]:
    *results, failures = build.call(graph, entry, *inputs)
    if message:
        graph.add(ops.Assert(message, error, graph.line), build.apply(graph, "equal", failures, 0))
    return results


def _entry(op: ops.Library, function: Any, types: Sequence[Type], in_place: bool = False) -> ops.Entry:
    return ops.Entry(op.path, (), (*types, Type((), I64)), function, in_place)


def _last(graph: Graph, x: Node, axis: int) -> tuple[Node, Callable[[Node], Node]]:
    """The array with that axis last, and a function that moves it back."""
    order = sorted(range(len(x.shape)), key=lambda each: each == axis % len(x.shape))
    return build.transpose(graph, x, order), lambda y: build.transpose(graph, y, inverse(order))


def _sorted(graph: Graph, op: ops.Library, x: Node, axis: int = -1, kind: str | None = None) -> _Results:
    x, back = _last(graph, x, axis)
    last, gives_positions = len(x.shape) - 1, op.path == "argsort"
    length = outside_is(x, dtypes.sorts_last(x.dtype)).get(last)
    entry = _entry(op, "stable" if kind == "stable" else "quicksort", [Type(x.shape, op.types[0].dtype)])
    operands = [x, length or build.scalar(graph, x.shape[-1], I64)]
    (result,) = _call(graph, entry, operands, "a sort can't allocate its work space", MemoryError)
    if length:  # the rest is in place already
        is_live = build.spread(graph, graph.add(ops.Live(x.shape[-1]), length), x.shape, [last])
        top = build.full(graph, x.shape, dtypes.sorts_last(x.dtype), x.dtype)
        rest = build.positions(graph, x.shape, last) if gives_positions else top
        result = build.apply(graph, "where", is_live, result, rest)
    return [back(result)]


def _fft(graph: Graph, op: ops.Library, x: Node, norm: str, **where: Any) -> _Results:
    name = op.path.removeprefix("fft.").removesuffix("n")
    *others, last = zip(where["axes"], where["s"]) if "axes" in where else [(where["axis"], where["n"])]
    plain = [(name.replace("r", ""), *each) for each in others]
    for step, axis, n in [*plain, (name, *last)] if name == "irfft" else [(name, *last), *plain[::-1]]:
        x, back = _last(graph, x, axis)
        real = dtypes.real_part(x.dtype)
        divisor = build.Term(
            graph, build.scalar(graph, n if norm == "ortho" or (norm == "forward") != (step[0] == "i") else 1, real)
        )
        factor = build.broadcast(graph, (1 / (divisor.sqrt() if norm == "ortho" else divisor)).node, x.shape[:-1])
        function = getattr(pocketfft, f"rfft_n_{'odd' if n % 2 else 'even'}" if step == "rfft" else step)
        shape = (*x.shape[:-1], n // 2 + 1 if step == "rfft" else n)
        result = Type(shape, real if step == "irfft" else np.result_type(real, np.complex64))
        x = back(_call(graph, _entry(op, function, [result]), [x, factor], "", ValueError)[0])
    return [x]


_SINGULAR, _NO_EIGENVALUES = "Singular matrix", "Eigenvalues did not converge"
_LAPACK = {  # the function and its failure
    "solve": ("solve", _SINGULAR),
    "inv": ("inv", _SINGULAR),
    "det": ("det", ""),
    "slogdet": ("slogdet", ""),
    "cholesky": ("cholesky_lo", "Matrix is not positive definite"),
    "eigh": ("eigh_{triangle}", _NO_EIGENVALUES),
    "eigvalsh": ("eigvalsh_{triangle}", _NO_EIGENVALUES),
    "eig": ("eig", _NO_EIGENVALUES),
    "eigvals": ("eigvals", _NO_EIGENVALUES),
    "svd": ("svd{vectors}", "SVD did not converge"),
}


def _linalg(graph: Graph, op: ops.Library, *matrices: Node, **options: Any) -> _Results:
    name = op.path.removeprefix("linalg.")
    operands = [build.cast(graph, x, np.result_type(x.dtype, F64)) for x in matrices]
    types = [Type(shape, np.result_type(dtype, F64)) for shape, dtype in op.types]
    if name == "qr":
        return _qr(graph, op, operands[0], types)
    if name not in _LAPACK or len({x.shape[:-2] for x in operands}) > 1:
        return None
    if name in ("eig", "eigvals"):
        is_finite = build.apply(graph, "isfinite", operands[0])
        everywhere = graph.add(ops.Reduce("minimum", tuple(range(len(is_finite.shape)))), is_finite)
        graph.add(ops.Assert("Array must not contain infs or NaNs", np.linalg.LinAlgError, graph.line), everywhere)
    pattern, message = _LAPACK[name]
    vectors = "" if len(types) == 1 else "_f" if options.get("full_matrices") else "_s"
    function = getattr(lapack, pattern.format(triangle="up" if options.get("UPLO") == "U" else "lo", vectors=vectors))
    return _call(graph, _entry(op, function, types), operands, message, np.linalg.LinAlgError)


def _qr(graph: Graph, op: ops.Library, x: Node, types: Sequence[Type]) -> list[Node]:
    (*batch, m, n), rank, message = x.shape, len(x.shape), "Incorrect argument found while performing QR factorization"
    entry = _entry(op, lapack.qr_r_raw, [x.type, Type((*batch, min(m, n)), x.dtype)], in_place=True)
    factored, scales = _call(graph, entry, [x], message, np.linalg.LinAlgError)
    top = build.narrow(graph, factored, rank - 2, 0, types[-1].shape[-2])
    is_upper = build.apply(graph, "less_equal", *(build.positions(graph, top.shape, rank + axis) for axis in (-2, -1)))
    upper = build.apply(graph, "where", is_upper, top, build.zeros_like(graph, top))
    if len(types) == 1:
        return [upper]
    entry = _entry(op, lapack.qr_complete if types[0].shape[-1] > n else lapack.qr_reduced, types[:1])
    return [*_call(graph, entry, [factored, scales], message, np.linalg.LinAlgError), upper]


_FAMILIES: dict[str, Callable[..., _Results]] = {"linalg": _linalg, "fft": _fft, "sort": _sorted, "argsort": _sorted}
