"""Linear algebra on small matrices as ordinary ops, for loops and stacks, where the library would mostly be starting.

Each takes stacks, and works in double precision as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusee.ir import build, ops
from fusee.ir.build import Term
from fusee.ir.control.building import branch
from fusee.ir.dtypes import F64, I64
from fusee.ir.graph import Graph, Node
from fusee.ir.layout import contiguous
from fusee.ir.targets.target import Target

_CLEARLY_REGULAR = 1e-12  # a determinant, over the product of its rows' sizes: rounding can't have made one this large


class _Factored(NamedTuple):
    result: Term
    pivots: Term  # as a row


def inlined(graph: Graph, op: ops.Library, inputs: list[Node], target: Target) -> list[Node] | None:
    """For a call in a loop. Gives its results, if it is one of those here."""
    if not _fits(op, inputs, target.largest_inline_matrix):
        return None
    result, pivots = _factored(graph, op, inputs)
    if op.path == "linalg.cholesky":
        _require(pivots.less_equal(0).invert(), "Matrix is not positive definite")
    elif op.path != "linalg.det":
        _require(pivots.not_equal(0), "Singular matrix")
    return [result.node]


def inlined_if_regular(graph: Graph, op: ops.Library, inputs: list[Node], target: Target) -> list[Node] | None:
    """For a long stack, of matrices so small that a pass for each step is quicker than the library.

    If one is nearly singular or isn't finite, the library does them all again, so that it decides what raises.
    """
    if target.queues_launches:  # the host would have to wait for that verdict
        return None
    if op.path not in _FUNCTIONS or op.is_final or math.prod(inputs[0].shape[:-2]) < target.many_results:
        return None
    if not _fits(op, inputs, target.tiny_axis):
        return None
    result, pivots = _factored(graph, op, inputs)
    row_sizes = _along_rows("maximum", Term(graph, build.cast(graph, inputs[0], F64)).absolute())
    volumes = _along_rows("multiply", _along_rows("multiply", pivots)).absolute()
    is_regular = _everywhere(volumes.greater(_along_rows("multiply", row_sizes) * _CLEARLY_REGULAR))
    is_settled = build.apply(graph, "bitwise_and", is_regular, _everywhere(result.isfinite()))
    again = replace(op, is_final=True)
    return branch(graph, is_settled, [lambda _: [result.node], lambda arm: build.call(arm, again, *inputs)])


def _fits(op: ops.Library, inputs: list[Node], largest: int) -> bool:
    if op.path not in _FUNCTIONS or any(value for _, value in op.options) or any(x.dtype.kind != "f" for x in inputs):
        return False
    are_small = all(x.size and len(x.shape) >= 2 and max(x.shape[-2:]) <= largest for x in inputs)
    return are_small and len({x.shape[:-2] for x in inputs}) == 1


def _factored(graph: Graph, op: ops.Library, inputs: list[Node]) -> _Factored:
    result, pivots = _FUNCTIONS[op.path](*(Term(graph, build.cast(graph, x, F64)) for x in inputs))
    ((shape, dtype),) = op.types
    return _Factored(result.of(build.cast(graph, build.reshape(graph, result.node, shape), dtype)), pivots)


def _along_rows(combine: str, x: Term) -> Term:
    return x.of(x.graph.add(ops.Reduce(combine, (len(x.node.shape) - 1,)), x.node))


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


def _everywhere(condition: Term) -> Node:
    return condition.graph.add(ops.Reduce("minimum", tuple(range(len(condition.node.shape)))), condition.node)


def _require(condition: Term, message: str) -> None:
    graph = condition.graph
    graph.add(ops.Assert(message, np.linalg.LinAlgError, graph.line), _everywhere(condition))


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


def _solve(a: Term, b: Term) -> _Factored:
    rows, _ = _eliminated(_stored(_joined([a, b], -1)))
    solved: list[Term] = []
    for row in reversed(rows):
        rest = _part(row, ALL, slice(1 + len(solved), None))
        for distance, known in reversed(list(enumerate(solved, 1))):
            rest = rest - _outer(_part(row, ALL, slice(distance, distance + 1)), known)
        solved.insert(0, _stored(_divided(rest, _part(row, ALL, FIRST))))
    return _Factored(_joined(solved, -2), _joined([_part(row, ALL, FIRST) for row in rows], -1))


def _inverse(a: Term) -> _Factored:
    shape = a.node.shape
    row, column = (a.of(build.positions(a.graph, shape, len(shape) - back)) for back in (2, 1))
    return _solve(a, row.equal(column).weight(a))


def _determinant(a: Term) -> _Factored:
    rows, swaps = _eliminated(a)
    pivots = [_part(row, ALL, FIRST) for row in rows]
    sign = pivots[0].sign()
    for pivot, was_swapped in zip(pivots[1:], swaps):
        sign = was_swapped.where(-sign, sign) * pivot.sign()
    logs = [pivot.absolute().log() for pivot in pivots]  # as in NumPy, where no partial product can overflow
    return _Factored(sign * sum(logs[1:], logs[0]).exp() + 0, _joined(pivots, -1))


def _cholesky(block: Term) -> _Factored:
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
    return _Factored(_joined(columns, -1), _joined(corners, -1))


_FUNCTIONS: dict[str, Callable[..., _Factored]] = {
    "linalg.solve": _solve,
    "linalg.inv": _inverse,
    "linalg.det": _determinant,
    "linalg.cholesky": _cholesky,
}
