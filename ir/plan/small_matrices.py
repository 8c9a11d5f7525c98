"""Linear algebra on small matrices as ordinary ops, for loops and stacks, where the library would mostly be starting.

Each takes stacks, and works in double precision as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusee.ir import build, ops
from fusee.ir.build import Term
from fusee.ir.dtypes import F64, I64
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import contiguous
from fusee.ir.targets.target import Target


def are_many(op: ops.Library, inputs: list[Node], target: Target) -> bool:
    """Whether it is one of the calls here, on a stack that repays compiling it. Each row is a pass over the stack."""
    if op.path not in _FUNCTIONS:
        return False
    shape = inputs[0].shape
    return math.prod(shape[:-2]) >= target.many_results and shape[-1] <= target.tiny_axis


def inlined(graph: Graph, op: ops.Library, inputs: list[Node], target: Target) -> list[Node] | None:
    """The call's results, if it is one of those here."""
    function = _FUNCTIONS.get(op.path)
    if function is None or any(value for _, value in op.options) or any(x.dtype.kind != "f" for x in inputs):
        return None
    if not all(x.size and len(x.shape) >= 2 and max(x.shape[-2:]) <= target.largest_inline_matrix for x in inputs):
        return None
    if len({x.shape[:-2] for x in inputs}) > 1:
        return None
    result = function(*(Term(graph, build.cast(graph, x, F64)) for x in inputs))
    ((shape, dtype),) = op.types
    return [build.cast(graph, build.reshape(graph, result.node, shape), dtype)]


def _part(x: Term, rows: slice, columns: slice) -> Term:
    layout, rank = contiguous(x.node.shape), len(x.node.shape)
    for axis, chosen in ((rank - 2, rows), (rank - 1, columns)):
        steps = range(*chosen.indices(x.node.shape[axis]))
        layout = layout.narrow(axis, steps.start, len(steps))
    return x.of(build.view(x.graph, x.node, layout))


def _like(x: Term, shape: tuple[int, ...]) -> Term:
    return x.of(build.broadcast(x.graph, x.node, shape))


def _stored(x: Term) -> Term:
    return x.of(x.graph.add(ops.Pack(), x.node))


def _joined(parts: list[Term], axis: int) -> Term:
    first = parts[0]
    if len(parts) == 1:
        return first
    return first.of(build.concatenate(first.graph, [x.node for x in parts], len(first.node.shape) + axis))


def _outer(column: Term, row: Term) -> Term:
    shape = (*column.node.shape[:-1], row.node.shape[-1])
    return _like(column, shape) * _like(row, shape)


def _divided(x: Term, scalar: Term) -> Term:
    return x / _like(scalar, x.node.shape)


def _require(condition: Term, message: str) -> None:
    graph = condition.graph
    everywhere = graph.add(ops.Reduce("minimum", tuple(range(len(condition.node.shape)))), condition.node)
    graph.add(ops.Assert(message, np.linalg.LinAlgError, graph.line), everywhere)


FIRST, REST, ALL = slice(1), slice(1, None), slice(None)


def _pivoted(block: Term) -> tuple[Term, Term | None, Term | None]:
    """The row with the largest first element, the other rows, and whether that row was another than the first."""
    graph, shape = block.graph, block.node.shape
    if shape[-2] == 1:
        return block, None, None
    top = best = _part(block, FIRST, ALL)
    place = block.of(build.full(graph, (*shape[:-2], 1, 1), 0, I64))
    for number in range(1, shape[-2]):
        row = _part(block, slice(number, number + 1), ALL)
        is_larger = _part(row, ALL, FIRST).absolute().greater(_part(best, ALL, FIRST).absolute())
        best, place = _stored(_like(is_larger, row.node.shape).where(row, best)), is_larger.where(number, place)
    others = _part(block, REST, ALL)
    numbers = block.of(build.positions(graph, others.node.shape, len(shape) - 2)) + 1
    is_taken = numbers.equal(_like(place, others.node.shape))
    return best, is_taken.where(_like(top, others.node.shape), others), place.not_equal(0)


def _eliminated(block: Term) -> tuple[list[Term], list[Term]]:
    """Gaussian elimination with partial pivoting: each row of U from its diagonal on, and whether rows were swapped."""
    rows, swaps = list[Term](), list[Term]()
    while True:
        row, others, was_swapped = _pivoted(block)
        rows.append(row)
        if others is None or was_swapped is None:
            return rows, swaps
        swaps.append(was_swapped)
        pivot = _part(row, ALL, FIRST)
        factors = _divided(_part(others, ALL, FIRST), pivot.equal(0).where(1, pivot))
        block = _stored(_part(others, ALL, REST) - _outer(factors, _part(row, ALL, REST)))


def _solve(a: Term, b: Term) -> Term:
    rows, _ = _eliminated(_stored(_joined([a, b], -1)))
    _require(_joined([_part(row, ALL, FIRST) for row in rows], -1).not_equal(0), "Singular matrix")
    solved: list[Term] = []
    for row in reversed(rows):
        rest = _part(row, ALL, slice(1 + len(solved), None))
        for distance, known in reversed(list(enumerate(solved, 1))):
            rest = rest - _outer(_part(row, ALL, slice(distance, distance + 1)), known)
        solved.insert(0, _stored(_divided(rest, _part(row, ALL, FIRST))))
    return _joined(solved, -2)


def _inverse(a: Term) -> Term:
    shape = a.node.shape
    row, column = (a.of(build.positions(a.graph, shape, len(shape) - back)) for back in (2, 1))
    return _solve(a, row.equal(column).weight(a))


def _determinant(a: Term) -> Term:
    rows, swaps = _eliminated(a)
    pivots = [_part(row, ALL, FIRST) for row in rows]
    sign = pivots[0].sign()
    for pivot, was_swapped in zip(pivots[1:], swaps):
        sign = was_swapped.where(-sign, sign) * pivot.sign()
    logs = [pivot.absolute().log() for pivot in pivots]  # as in NumPy, where no partial product can overflow
    return sign * sum(logs[1:], logs[0]).exp() + 0


def _cholesky(block: Term) -> Term:
    size, columns, corners = block.node.shape[-1], [], []
    for number in range(size):
        corners.append(_part(block, FIRST, FIRST))
        root = _stored(corners[-1].sqrt())
        parts = [block.of(build.full(block.graph, (*root.node.shape[:-2], number, 1), 0, F64))] if number else []
        parts.append(root)
        if number + 1 < size:
            parts.append(below := _stored(_divided(_part(block, REST, FIRST), root)))
            block = _stored(_part(block, REST, REST) - _outer(below, below.mT))
        columns.append(_joined(parts, -2))
    _require(_joined(corners, -1).less_equal(0).invert(), "Matrix is not positive definite")
    return _joined(columns, -1)


_FUNCTIONS: dict[str, Callable[..., Term]] = {
    "linalg.solve": _solve,
    "linalg.inv": _inverse,
    "linalg.det": _determinant,
    "linalg.cholesky": _cholesky,
}
