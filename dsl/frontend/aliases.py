"""Keeps track of arrays that may be one array, depending on the path that the program takes.

A variable that a compiled block rebinds gets memory of its own. That is right until it, or an array that it may really
be, is written. So they are made twins: a write to one leaves the other undefined, which is an error only if it is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fusee.frontend.joins import called
from fusee.functions.ragged import Ragged
from fusee.tracing.cells import Cell
from fusee.tracing.context import Trace
from fusee.tracing.tracer import Tracer, cell_of, is_scalar, reach_of


def is_array(leaf: Any) -> bool:
    return type(leaf) is Ragged or (type(leaf) is Tracer and not is_scalar(leaf))


def whole_of(array: Any) -> Tracer:
    whole: Tracer = array.whole if type(array) is Ragged else array
    return whole


def outer_cells(leaf: Any, region: Trace | None = None) -> list[Cell]:
    """The memory from outside the region that it may be part of."""
    if not is_array(leaf):
        return []
    own = cell_of(whole_of(leaf)).holder
    cells = [own, *own.twins]
    return [cell for cell in cells if cell.trace.is_open and (cell.trace is not region or cell in (region.loans or ()))]


def may_overlap(a: Any, b: Any) -> bool:
    if not (is_array(a) and is_array(b)):
        return False
    a, b = whole_of(a), whole_of(b)
    first, second = cell_of(a).holder, cell_of(b).holder
    (a_lowest, a_highest), (b_lowest, b_highest) = reach_of(a), reach_of(b)
    return first in second.twins or (first is second and a_lowest <= b_highest and b_lowest <= a_highest)


def overlapping_pairs(*sides: Sequence[Any]) -> set[tuple[int, int]]:
    """The positions at which some side has leaves that may overlap."""
    arrays = [[pair for pair in enumerate(leaves) if is_array(pair[1])] for leaves in sides]
    return {(m, n) for side in arrays for (m, a), (n, b) in itertools.combinations(side, 2) if may_overlap(a, b)}


def link(
    results: Sequence[Any], labels: Sequence[str], sources: Sequence[Iterable[Cell]], pairs: Iterable[tuple[int, int]]
) -> None:
    """Each result may be one of its sources, and each pair of results may be one array."""
    links = [(n, cell) for n, cells in enumerate(sources) for cell in cells]
    for number, other in [*links, *((m, cell_of(results[n])) for m, n in pairs)]:
        if is_array(results[number]):
            own = cell_of(results[number])
            own.twins[other] = other.twins[own] = called(labels[number])
