"""Indexing by a boolean mask whose value isn't known, and by the positions or indices that one selects.

`x[mask]` is all of `x` together with the mask. So shapes stay fixed, and the common uses become `where`, masked
reductions and masked scatters.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.functions.assigning import assign, fitted, scatter
from fusee.functions.locating import Located, check_mask_shape, locate
from fusee.functions.selections import Selection, unknown_length
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import DataDependentError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import IMPLEMENTATIONS, implements
from fusee.tracing.operands import copied, lift
from fusee.tracing.tracer import Tracer, from_node, known_value, node_of


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_array(entry: Any) -> bool:
    return isinstance(entry, list) or getattr(entry, "ndim", 0) > 0 or getattr(entry, "dtype", None) == BOOL


def _keeps_axis(entry: Any) -> bool:
    return entry is None or type(entry) is slice


def _has_ellipsis(entries: Sequence[Any]) -> bool:
    return any(entry is Ellipsis for entry in entries)


def has_selections(key: Any) -> bool:
    return any(type(entry) is Selection for entry in _entries(key))


def _selection(x: Tracer, key: Any) -> Selection:
    """A view of `x` with the key's other entries applied, and the mask."""
    entries = _entries(key)
    places = [number for number, entry in enumerate(entries) if _is_array(entry)]
    if len(places) != 1:
        raise DataDependentError("a traced boolean mask can't be combined with other index arrays. Use np.where.")
    before, mask, after = entries[: places[0]], lift(entries[places[0]]), entries[places[0] + 1 :]
    rest = () if _has_ellipsis(entries) else (...,)
    view = x[(*before, *[slice(None)] * mask.ndim, *after, *rest)]
    axis = sum(map(_keeps_axis, before))
    if _has_ellipsis(before):
        axis = view.ndim - sum(map(_keeps_axis, after)) - mask.ndim
    check_mask_shape(mask.shape, list(enumerate(view.shape))[axis:])
    advanced = [number for number, entry in enumerate(entries) if not (_keeps_axis(entry) or entry is Ellipsis)]
    if advanced[-1] - advanced[0] >= len(advanced):  # apart from an integer, the selected axis goes first
        view, axis = np.moveaxis(view, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return Selection(view, copied(mask), axis)


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    x = lift(a)
    if known_value(x) is not None or not x.ndim:
        return dispatch.on_constants(np.nonzero, "np.nonzero", [x], {})
    mask = x != 0
    return tuple(Selection(positions, mask, 0) for positions in IMPLEMENTATIONS[np.indices](x.shape))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return nonzero(lift(a).ravel())[0]


def _picked(x: Tracer, key: Any) -> tuple[Selection, Located] | None:
    """What a key that holds selections of indices picks. Where nothing is selected, it picks the first element."""
    entries = _entries(key)
    first = next((entry for entry in entries if type(entry) is Selection), None)
    if first is None:
        return None
    if any(np.ndim(entry) and (type(entry) is not Selection or entry.dtype == BOOL) for entry in entries):
        unknown_length()
    safe = tuple(np.where(first.spread, first.lined_up(e), 0) if type(e) is Selection else e for e in entries)
    found = locate(x, safe)
    if found.runs:
        unknown_length()
    return Selection(x[safe], first.mask, found.position + first.axis), found


def scatter_where(x: Tracer, key: Any, value: Any, combine: str | None) -> bool:
    """Whether the key holds selections of indices. If so it writes, and aims the rest past the end, to be dropped."""
    if not (picked := _picked(x, key)):
        return False
    (target, found), (first, *others) = picked, picked[1].indices
    live = target.mask[(..., *[None] * (len(first.shape) - target.mask.ndim - (target.axis - found.position)))]
    index = node_of(np.where(live, from_node(first), found.view.shape[0]))
    values = fitted(target.lined_up(value), x, found.shape)
    # The others' values are cut off, or they would be given a derivative.
    scatter(found._replace(indices=[index, *others]), np.where(target.spread, values, np.zeros_like(values)), combine)
    return True


def select(x: Tracer, key: Any) -> Selection:
    if picked := _picked(x, key):
        return picked[0]
    found = _selection(x, key)
    return found._like(np.copy(found.whole))


def assign_where(x: Tracer, key: Any, value: Any) -> None:
    if scatter_where(x, key, value, None):
        return
    found = _selection(x, key)
    target = found.whole
    assign(target, np.where(found.spread, fitted(found.lined_up(value), target, target.shape), target))
