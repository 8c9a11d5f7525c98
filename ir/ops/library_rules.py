"""The derivatives of library calls. A rule takes the operands, the results, the tangents and the options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import C64, I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Type
from fusee.ir.layout import Layout, Shape, contiguous

if TYPE_CHECKING:
    from fusee.ir.build import Term

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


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
    """One value for each column of `like`, in its dtype."""
    rank, node = len(like.node.shape), values.astype(like.node.dtype).node
    return like.of(build.spread(like.graph, node, like.node.shape, [*range(rank - 2), rank - 1]))


def _each(values: Term, like: Term) -> Term:
    """One value for each matrix of `like`."""
    return like.of(build.spread(like.graph, values.node, like.node.shape, range(len(values.node.shape))))


def _real(x: Term) -> Term:
    return x.astype(dtypes.real_part(x.node.dtype))


def _hermitian(x: Term, side: str = "L") -> Term:
    """LAPACK reads one triangle, so only that one has any effect."""
    half = (x if side == "L" else x.H) * (_band(x, "greater") + 0.5 * _band(x, "equal"))
    return half + half.H


def _inverse_gaps(values: Term, like: Term) -> Term:
    """1 / (values[j] - values[i]) at (i, j), and zero on the diagonal."""
    columns, identity = _columns(values, like), _band(like, "equal")
    return 1 / (columns - columns.mT + identity) - identity


def _solve(a: Term, b: Term, x: Term, da: Term | None, db: Term | None) -> Term:
    return solve(a, db - da @ x if da and db else db or -(da @ x))  # type: ignore[operator]


def solve_lower(a: Term, b: Term, transposed: bool = False) -> Term:
    """With the lower triangle of `a`, or with the transpose of that."""
    return _call("linalg.solve_lower", [b.node.type], a, b, transposed=transposed)[0]


def _solve_lower(a: Term, b: Term, x: Term, da: Term | None, db: Term | None, transposed: bool) -> Term:
    if da:
        lower = da * _band(a, "greater_equal")
        moved = (lower.mT if transposed else lower) @ x
        db = db - moved if db else -moved
    assert db
    return solve_lower(a, db, transposed)


def _cofactors(a: Term, det: Term) -> Term:
    """The slopes of a determinant, which are polynomials, and so finite at a singular matrix too."""
    graph, (*batch, n, _) = a.graph, a.node.shape
    if n in (1, 2, 3):
        return _small_cofactors(a)
    is_singular, dtype = _each(det.equal(0), a), a.node.dtype
    fixed = a.of(graph.add(ops.StopGradient(), is_singular.where(a, _band(a, "equal")).node))
    values = Type((*batch, n), dtypes.real_part(dtype))
    u, s, vt = _call("linalg.svd", [a.node.type, values, a.node.type], fixed, full_matrices=False)
    largest = s.of(
        build.spread(graph, graph.add(ops.Reduce("maximum", (len(batch),)), s.node), values.shape, range(len(batch)))
    )
    is_null = s.less_equal(largest * (n * float(np.finfo(dtype).eps))).weight(s)
    nullity = s.of(graph.add(ops.Reduce("add", (len(batch),)), is_null.node))
    filling = u * _columns(is_null * largest.equal(0).where(1, largest), u) @ vt
    # Along that, they are a polynomial of no higher degree than the nullity, so four points give its value at 0.
    total: Any = 0
    for step, weight in (1, 2 / 3), (-1, 2 / 3), (2, -1 / 6), (-2, -1 / 6):
        moved = a + step * filling
        size, inverse = _call("linalg.det", [det.node.type], moved)[0], _call("linalg.inv", [a.node.type], moved)[0]
        total += _each(weight * size, a) * inverse.mT
    return _each(nullity.greater(3), a).where(0, total)


def _small_cofactors(a: Term) -> Term:
    shape, rank = a.node.shape, len(a.node.shape)

    def rolled(rows: int, columns: int) -> Term:
        node = a.node
        for axis, cut in (rank - 2, rows), (rank - 1, columns):
            parts = [build.narrow(a.graph, node, axis, *part) for part in [(cut, shape[axis] - cut), (0, cut)]]
            node = build.concatenate(a.graph, parts, axis)
        return a.of(node)

    if shape[-1] == 3:
        return rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1)
    return (2 * _band(a, "equal") - 1) * rolled(1, 1) if shape[-1] == 2 else _band(a, "equal")


def _det(a: Term, det: Term, da: Term) -> Term:
    rank = len(a.node.shape)
    return a.of(a.graph.add(ops.Reduce("add", (rank - 2, rank - 1)), (_cofactors(a, det) * da).node))


def _slogdet(a: Term, sign: Term, log: Term, da: Term) -> tuple[Term | None, Term]:
    change = _trace(solve(a, da))
    return sign * (change - change.conj()) * 0.5 if a.node.dtype.kind == "c" else None, _real(change)


def _cholesky(a: Term, factor: Term, da: Term) -> Term:
    inner = solve_lower(factor, solve_lower(factor, _hermitian(da)).H)
    return factor @ (inner * (_band(a, "greater") + 0.5 * _band(a, "equal")))


def _eigh(a: Term, values: Term, vectors: Term, da: Term, UPLO: str) -> tuple[Term, Term]:
    rotated = vectors.H @ _hermitian(da, UPLO) @ vectors
    return _real(_diagonal(rotated)), vectors @ (_inverse_gaps(values, a) * rotated)


def _eigvalsh(a: Term, values: Term, da: Term, UPLO: str) -> Term:
    return _eigh(a, *_call("linalg.eigh", [values.node.type, a.node.type], a, UPLO=UPLO), da, UPLO)[0]  # type: ignore[call-arg, arg-type]


def _eig(a: Term, values: Term, vectors: Term, da: Term) -> tuple[Term, Term]:
    """The vectors keep their length, and their phase is left open."""
    rotated = solve(vectors, da.astype(vectors.node.dtype) @ vectors)
    moved = vectors @ (_inverse_gaps(values, vectors) * rotated)
    return _diagonal(rotated), moved - vectors * _columns(_real(_diagonal(vectors.H @ moved)), vectors)


def _eigvals(a: Term, values: Term, da: Term) -> Term:
    types = [values.node.type, Type(a.node.shape, values.node.dtype)]
    return _eig(a, *_call("linalg.eig", types, a), da)[0]  # type: ignore[call-arg]


def _thin(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} has a derivative only for its reduced form. Ask for that, or use fusee.stop_gradient."
    )


def _part(x: Term, start: int, extent: int) -> Term:
    return x.of(build.narrow(x.graph, x.node, len(x.node.shape) - 1, start, extent))


def _qr(a: Term, *rest: Any, mode: str) -> Any:
    *results, da = rest
    *batch, m, n = a.node.shape
    if mode == "complete" and m > n:
        raise _thin("qr")
    k = min(m, n)
    types = [Type((*batch, m, k), a.node.dtype), results[-1].node.type]
    q, r = results if results[1:] else _call("linalg.qr", types, a, mode="reduced")
    over_r = solve_lower(_part(r, 0, k).mT, _part(da, 0, k).mT).mT
    inner = q.H @ over_r
    below = inner * (_band(inner, "greater") + 0.5 * _band(inner, "equal"))
    dq = q @ (below - below.H - inner) + over_r
    return (dq, q.H @ (da - dq @ r))[-len(results) :]


def _svd(a: Term, *rest: Any, full_matrices: bool = True, **options: Any) -> Any:
    *results, da = rest
    (*batch, m, n), dtype = a.node.shape, a.node.dtype
    if results[1:] and full_matrices and m != n:
        raise _thin("svd")
    k = min(m, n)
    types = [Type((*batch, m, k), dtype), Type((*batch, k), dtypes.real_part(dtype)), Type((*batch, k, n), dtype)]
    u, s, vt = results if results[1:] else _call("linalg.svd", types, a, full_matrices=False)
    inner = u.H @ da @ vt.H
    if not results[1:]:
        return _real(_diagonal(inner))
    gaps, scale = _inverse_gaps(s * s, inner), _columns(s, inner)
    turn = gaps * (inner * scale + (inner * scale).H)
    if dtype.kind == "c":
        turn += 0.5 * _band(inner, "equal") * (inner - inner.H) / scale
    du, dv = u @ turn, vt.H @ (gaps * (inner * scale.mT + (inner * scale.mT).H))
    du = du + (da @ vt.H - u @ inner) / _columns(s, u) if m > k else du
    dv = dv + (da.H @ u - vt.H @ inner.H) / _columns(s, dv) if n > k else dv
    return du, _real(_diagonal(inner)), dv.H


def fft_transposed(path: str, shape: Shape, cotangent: Term, norm: str, **where: Any) -> Term:
    """The matrix of a complex transform is symmetric. A real one is a complex one, with half of it left out."""
    name, ending = path.removeprefix("fft.").removesuffix("n"), "n" * ("axes" in where)
    axis, length = (where["axes"][-1], where["s"][-1]) if ending else (where["axis"], where["n"])
    (own, dtype), graph = cotangent.node.type, cotangent.graph

    def along(extent: int) -> Shape:
        return (*own[:axis], extent, *own[axis + 1 :])

    if name == "irfft":
        half, opposite = Type(along(length // 2 + 1), np.result_type(dtype, C64)), _OPPOSITE[norm]
        frequency = cotangent.of(build.positions(graph, half.shape, axis))
        is_alone = frequency.equal(0).bitwise_or((2 * frequency).equal(length))
        result = _call(f"fft.rfft{ending}", [half], cotangent, norm=opposite, **where)[0].conj()
        return is_alone.where(result, result + result).resized(shape)
    whole = cotangent.resized(along(length))
    result = _call(f"fft.{name.removeprefix('r')}{ending}", [whole.node.type], whole, norm=norm, **where)[0]
    return (_real(result) if name == "rfft" else result).resized(shape)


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
    "linalg.solve_lower": _solve_lower,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
    "linalg.inv": lambda a, inverse, da: -(inverse @ da @ inverse),
    "linalg.det": _det,
    "linalg.slogdet": _slogdet,
    "linalg.cholesky": _cholesky,
    "linalg.eigh": _eigh,
    "linalg.eigvalsh": _eigvalsh,
    "linalg.qr": _qr,
    "linalg.svd": _svd,
    "sort": _rearranged("sort"),
    "partition": _rearranged("partition"),
}


# Of the calls that rules make on a tangent, which is their second operand.
TRANSPOSES: dict[str, Callable[..., Any]] = {
    "linalg.solve": lambda a, cotangent: solve(a.mT, cotangent),
    "linalg.solve_lower": lambda a, cotangent, transposed: solve_lower(a, cotangent, not transposed),
}
