"""The derivatives of library calls. A rule takes the operands, the results, the tangents and the options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusee.ir import build, ops
from fusee.ir.dtypes import I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Type
from fusee.ir.layout import Layout, contiguous

if TYPE_CHECKING:
    from fusee.ir.build import Term


def _call(path: str, types: list[Type], *operands: Term, **options: Any) -> list[Term]:
    graph = operands[0].graph
    op = ops.Library(path, tuple(options.items()), tuple(types))
    return [operands[0].of(node) for node in build.call(graph, op, *(x.node for x in operands))]


def solve(a: Term, b: Term) -> Term:
    return _call("linalg.solve", [b.node.type], a, b)[0]


def _band(x: Term, comparison: str) -> Term:
    """Ones where a square matrix's row compares so with its column."""
    shape = x.node.shape
    row, column = (x.of(build.positions(x.graph, shape, len(shape) + axis)) for axis in (-2, -1))
    return row.call(comparison, row, column).weight(x)


def _diagonal(x: Term) -> Term:
    (*batch, size, _), strides = x.node.shape, contiguous(x.node.shape).strides
    return x.of(build.view(x.graph, x.node, Layout((*batch, size), (*strides[:-2], size + 1))))


def _trace(x: Term) -> Term:
    return x.of(x.graph.add(ops.Reduce("add", (len(x.node.shape) - 2,)), _diagonal(x).node))


def _columns(values: Term, like: Term) -> Term:
    """One value for each column of `like`."""
    rank = len(like.node.shape)
    return like.of(build.spread(like.graph, values.node, like.node.shape, [*range(rank - 2), rank - 1]))


def _symmetric(x: Term, side: str = "L") -> Term:
    """LAPACK reads one triangle, so only that one has any effect."""
    x = x if side == "L" else x.mT
    return x * _band(x, "greater_equal") + (x * _band(x, "greater")).mT


def _inverse_gaps(values: Term, like: Term) -> Term:
    """1 / (values[j] - values[i]) at (i, j), and zero on the diagonal."""
    columns, identity = _columns(values, like), _band(like, "equal")
    return 1 / (columns - columns.mT + identity) - identity


def _solve(a: Term, b: Term, x: Term, da: Term | None, db: Term | None) -> Term:
    return solve(a, db - da @ x if da and db else db or -(da @ x))  # type: ignore[operator]


def _cholesky(a: Term, factor: Term, da: Term) -> Term:
    inner = solve(factor, solve(factor, _symmetric(da)).mT)
    return factor @ (inner * (_band(a, "greater") + 0.5 * _band(a, "equal")))


def _eigh(a: Term, values: Term, vectors: Term, da: Term, UPLO: str) -> tuple[Term, Term]:
    rotated = vectors.mT @ _symmetric(da, UPLO) @ vectors
    return _diagonal(rotated), vectors @ (_inverse_gaps(values, a) * rotated)


def _eigvalsh(a: Term, values: Term, da: Term, UPLO: str) -> Term:
    return _eigh(a, *_call("linalg.eigh", [values.node.type, a.node.type], a, UPLO=UPLO), da, UPLO)[0]  # type: ignore[call-arg, arg-type]


def _thin(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} has a derivative only for its reduced form. Ask for that, or use fusee.stop_gradient."
    )


def _qr(a: Term, *rest: Any, mode: str) -> Any:
    *results, da = rest
    *batch, m, n = a.node.shape
    if m < n or (mode == "complete" and m > n):
        raise _thin("qr of a wide matrix, or complete qr,")
    q, r = results if results[1:] else _call("linalg.qr", [a.node.type, results[0].node.type], a, mode="reduced")
    over_r = solve(r.mT, da.mT).mT
    inner = q.mT @ over_r
    below = inner * _band(inner, "greater")
    turn = below - below.mT
    return (q @ (turn - inner) + over_r, (inner - turn) @ r)[-len(results) :]


def _svd(a: Term, *rest: Any, full_matrices: bool = True, **options: Any) -> Any:
    *results, da = rest
    (*batch, m, n), dtype = a.node.shape, a.node.dtype
    if results[1:] and full_matrices and m != n:
        raise _thin("svd")
    k = min(m, n)
    types = [Type((*batch, *shape), dtype) for shape in ((m, k), (k,), (k, n))]
    u, s, vt = results if results[1:] else _call("linalg.svd", types, a, full_matrices=False)
    inner = u.mT @ da @ vt.mT
    if not results[1:]:
        return _diagonal(inner)
    gaps, scale = _inverse_gaps(s * s, inner), _columns(s, inner)
    du = u @ (gaps * (inner * scale + (inner * scale).mT))
    dv = vt.mT @ (gaps * (inner * scale.mT + (inner * scale.mT).mT))
    du = du + (da @ vt.mT - u @ inner) / _columns(s, u) if m > k else du
    dv = dv + (da.mT @ u - vt.mT @ inner.mT) / _columns(s, dv) if n > k else dv
    return du, _diagonal(inner), dv.mT


def _rearranged(path: str) -> Callable[..., Term]:
    def rule(x: Term, result: Term, dx: Term, axis: int, **options: Any) -> Term:
        graph, shape = x.graph, x.node.shape
        # Each element's rank in the result says which element of the operand it is.
        order, ranks = (_call("argsort", [Type(shape, I64)], y, axis=axis, kind="stable")[0] for y in (x, result))
        indices = [build.positions(graph, shape, each) for each in range(len(shape))]

        def taken(source: Term, index: Term) -> Term:
            along = [index.node if each == axis % len(shape) else grid for each, grid in enumerate(indices)]
            return x.of(graph.add(ops.Gather(contiguous(shape)), source.node, *along))

        if path != "sort":
            order = taken(order, _call("argsort", [Type(shape, I64)], ranks, axis=axis, kind="stable")[0])
        return taken(dx, order)

    return rule


JVPS: dict[str, Callable[..., Any]] = {
    "linalg.solve": _solve,
    "linalg.inv": lambda a, inverse, da: -(inverse @ da @ inverse),
    "linalg.det": lambda a, det, da: det * _trace(solve(a, da)),
    "linalg.slogdet": lambda a, sign, log, da: (None, _trace(solve(a, da))),
    "linalg.cholesky": _cholesky,
    "linalg.eigh": _eigh,
    "linalg.eigvalsh": _eigvalsh,
    "linalg.qr": _qr,
    "linalg.svd": _svd,
    "sort": _rearranged("sort"),
    "partition": _rearranged("partition"),
}
