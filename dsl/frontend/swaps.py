"""Arrays that change places on each trip, as in `u, v = v, u`. Each must end up with what was written to it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.control.looping import Count
from fusee.frontend.aliases import is_array, may_overlap
from fusee.ir.graph import Node
from fusee.tracing import context
from fusee.tracing.cells import Cell
from fusee.tracing.scalars import Scalar, answer
from fusee.tracing.tracer import Tracer, cell_of


def cycles_of(old: Sequence[Any], new: Sequence[Any]) -> list[list[int]]:
    """In each, a carry gets the array of the next."""
    sources = {
        m: n for m, value in enumerate(new) for n, before in enumerate(old) if value is before and is_array(value)
    }
    found = []
    for first in sources:
        cycle = [first]
        while sources.get(cycle[-1], first) > first and sources[cycle[-1]] not in cycle:
            cycle.append(sources[cycle[-1]])
        if len(cycle) > 1 and sources.get(cycle[-1]) == first:
            found.append(cycle)
    return found


def put_back(
    cycles: Sequence[Sequence[int]],
    starts: Sequence[Any],
    finals: list[Any],
    trips: int | Count | None,
    count: Tracer,
    before: dict[Cell, Node],
) -> set[int]:
    """Writes to the arrays themselves. Gives the carries whose array is known, and puts those in `finals`."""
    settled = set[int]()
    for cycle in cycles:
        arrays, values = [starts[number] for number in cycle], [finals[number] for number in cycle]
        if not all(type(x) is Tracer and is_array(x) for x in arrays) or any(
            may_overlap(a, b) for n, a in enumerate(arrays) for b in arrays[:n]
        ):
            continue
        written = [
            cell for cell in (cell_of(array).holder for array in arrays) if cell.node is not before.get(cell, cell.node)
        ]
        for cell in written:
            cell.node = before[cell]
        turns = _turns(trips, count, len(cycle))
        for position, array in enumerate(arrays if written else ()):
            choices = [values[(position - turn) % len(cycle)] for turn in range(len(cycle))]
            array[...] = (
                choices[turns]
                if type(turns) is int
                else np.select([turns == n for n in range(len(cycle) - 1)], choices[:-1], choices[-1])
            )
        if type(turns) is int:
            settled.update(cycle)
            for position, number in enumerate(cycle):
                finals[number] = arrays[(position + turns) % len(cycle)]
    return settled


def _turns(trips: int | Count | None, count: Tracer, length: int) -> Any:
    known = trips.known if isinstance(trips, Count) else trips
    if type(known) in (int, Scalar):
        return answer(_turns_of, known, length)
    return count % length


def _turns_of(trips: int, length: int) -> int:
    return max(operator.index(trips), 0) % length


def contents(starts: Sequence[Any]) -> dict[Cell, Node]:
    """To be taken before the loop, whose writes through their twins leave them undefined."""
    cells = [cell_of(start).holder for start in starts if type(start) is Tracer and is_array(start)]
    return {cell: cell.node for cell in cells if context.current().borrow(cell)}
