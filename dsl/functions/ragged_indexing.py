"""Indexing where the array, a slice, an index array or the value has a run-time length."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusee.functions.assigning import fitted, is_same_view
from fusee.functions.checks import check, checked_index
from fusee.functions.locating import Located, TracedMask, locate
from fusee.functions.ragged import (
    Dimension,
    Ragged,
    broadcast_dimensions,
    capacities,
    dimensions_of,
    indices_of,
    is_same,
    lined_up,
    live_mask,
    ragged,
)
from fusee.functions.slices import Run, prefix, resolve
from fusee.ir import build
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.layout import inverse
from fusee.tracing import context, dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.proofs import distance, integer, proves_at_most
from fusee.tracing.tracer import Tracer, cell_of, from_node, gather, is_writeable, node_of, write


class Place(NamedTuple):
    """What an index selects."""

    found: Located
    picked: list[Dimension]  # of its index arrays
    is_unique: bool = False

    @property
    def dimensions(self) -> list[Dimension]:
        """In the order that a gather gives."""
        found, count = self.found, len(self.found.indices)
        return [*self.picked, *(found.runs.get(axis) or n for axis, n in enumerate(found.view.shape) if axis >= count)]

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(each, Run) for each in self.dimensions)


def place_of(x: Tracer | Ragged, key: Any, is_trusted: bool = False) -> Place:
    """With `is_trusted`, the index arrays are in range, and pick no element twice."""
    entries = list(key) if isinstance(key, tuple) else [key]
    if not isinstance(x, Ragged) and not any(type(entry) is Ragged for entry in entries):
        found = locate(x, key)
        return Place(found, list(found.indices[0].shape) if found.indices else [])
    if any(getattr(entry, "dtype", None) == BOOL or type(entry) is bool for entry in entries):
        raise TracedMask
    arrays = [entry for entry in entries if _is_array(entry)]
    picked = broadcast_dimensions(*arrays) if arrays else []
    live = False if is_trusted else live_mask(picked)
    entries = [np.broadcast_to(lift(lined_up(e, picked)), capacities(picked)) if _is_array(e) else e for e in entries]
    if isinstance(x, Ragged):
        return Place(locate(x.whole, _through_runs(x, entries, live), False), picked, is_trusted)
    return Place(locate(x, tuple(entries), live), picked, is_trusted)


def _is_array(entry: Any) -> bool:
    return isinstance(entry, (list, tuple)) or getattr(entry, "ndim", 0) > 0


def _through_runs(x: Ragged, entries: list[Any], live: Any) -> tuple[Any, ...]:
    """An index into `x` as one into the array that it is a view of."""
    used = sum(entry is not None and entry is not Ellipsis for entry in entries)
    if used > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed")
    at = next((number for number, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[at:at] = [slice(None)] * (x.ndim - used)
    axes, key = iter(enumerate(x.runs)), list[Any]()
    for entry in entries:
        axis, run = (0, None) if entry is None or entry is Ellipsis else next(axes)
        if run is None and _is_array(entry):
            key.append(checked_index(lift(entry), axis, x.whole.shape[axis], live))
        elif run is None:
            key.append(entry)
        else:
            key.append(_within(run, entry) if type(entry) is slice else _element_of(run, entry, axis, live))
    return tuple(key)


def _within(outer: Run, entry: slice) -> Run:
    if entry.start is None and entry.stop is None and entry.step is None:
        return outer
    inner = resolve(entry, outer.length, outer.capacity)
    return inner._replace(start=outer.start + inner.start * outer.step, step=outer.step * inner.step)


def _element_of(run: Run, entry: Any, axis: int, live: Any) -> Any:
    if np.result_type(lift(entry)).kind not in "iu":
        raise IndexError("only integers, slices, `...`, None and integer or boolean arrays are valid indices")
    index: Any = converted(entry, I64) if np.ndim(entry) else integer(entry)
    if live is False and np.ndim(index):
        return run.start + index * run.step
    if np.ndim(index) or not (proves_at_most(index, run.length, -1) and proves_at_most(-index, run.length)):
        index, live = lift(index), live if np.ndim(index) else None
        message = f"index {{}} is out of bounds for axis {axis}"
        check((index != 0) | (run.length > 0), message.format(0), IndexError, live=live)  # a report can't be zero
        check((index == 0) | ((index >= -run.length) & (index < run.length)), message, IndexError, index, live)
    if np.ndim(index) or not proves_at_most(0, index):
        index = index + (run.length if not np.ndim(index) and proves_at_most(index, -1) else (index < 0) * run.length)
    return run.start + index * run.step


def read(place: Place) -> Any:
    found, dimensions = place.found, place.dimensions
    if not found.indices:
        return ragged(found.view, [each if isinstance(each, Run) else None for each in dimensions])
    runs = [prefix(each.length, each.capacity) if isinstance(each, Run) else None for each in place.picked]
    runs += [each if isinstance(each, Run) else None for each in dimensions[len(runs) :]]
    gathered = gather(found.view, found.indices)
    whole = from_node(build.transpose(context.current().graph, gathered, found.axes))
    cell_of(whole).is_padded = True
    return ragged(whole, [runs[axis] for axis in found.axes])


def assign(place: Place, value: Any, combine: str | None = None) -> None:
    found, dimensions = place.found, place.dimensions
    view, count = found.view, len(found.indices)
    order = found.axes if count else range(view.ndim)
    if type(value) is Ragged and not count and _is_itself(value, place):
        return  # `x[i:] += 1` ends by assigning the view to itself
    value = dispatch.IMPLEMENTATIONS[np.array](value, view.dtype) if isinstance(value, (list, tuple)) else value
    wanted = [dimensions[axis] for axis in order]
    source = fitted(lined_up(_without_leading_ones(value, len(wanted)), wanted), view, capacities(wanted))
    node, indices = node_of(source, inverse(order)), list(found.indices)
    if (live := live_mask(place.picked)) is not None:  # the padding is aimed past the end, and dropped
        indices[0] = node_of(np.where(live, from_node(indices[0]), view.shape[0]))
    if found.runs:
        indices = indices_of(view.shape[count:], [found.runs.get(axis) for axis in range(count, view.ndim)], indices)
    write(view, node, indices, combine, unique=place.is_unique or (bool(found.runs) and not count))


def _without_leading_ones(value: Any, rank: int) -> Any:
    extra = dimensions_of(value)[: max(np.ndim(value) - rank, 0)]
    return lift(value)[(0,) * len(extra)] if extra and type(value) is not Ragged and set(extra) == {1} else value


def _is_itself(value: Ragged, place: Place) -> bool:
    if not is_writeable(place.found.view) or not is_same_view(value.whole, place.found.view):
        return False
    for own, other in zip(value.dimensions, place.dimensions):
        if isinstance(own, Run) != isinstance(other, Run) or not is_same(own, other):
            return False
        if isinstance(own, Run) and isinstance(other, Run):
            if distance(own.start, other.start) != 0 or distance(own.step, other.step) != 0:
                return False
    return True
