"""Indexing by a boolean mask whose value isn't known, and by the positions or indices that one selects."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.indexing import Located, assign, check_mask_shape, fitted, locate, scatter
from fusee.functions.selections import Selection, unknown_length
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import DataDependentError
from fusee.tracing import dispatch
from fusee.tracing.dispatch import IMPLEMENTATIONS, implements
from fusee.tracing.tracer import Tracer, copied, from_node, lift


def _selection(x: Tracer, key: Any) -> Selection:
    """A view of `x` with the key's other entries applied, and the mask."""
    entries = list(key) if isinstance(key, tuple) else [key]
    arrays = [
        n
        for n, entry in enumerate(entries)
        if isinstance(entry, list) or getattr(entry, "ndim", 0) > 0 or getattr(entry, "dtype", None) == BOOL
    ]
    if len(arrays) != 1:
        raise DataDependentError("a traced boolean mask can't be combined with other index arrays. Use np.where.")
    place, mask = arrays[0], lift(entries[arrays[0]])
    view = x[
        (
            *entries[:place],
            *[slice(None)] * mask.ndim,
            *entries[place + 1 :],
            *[...] * (not any(e is ... for e in entries)),
        )
    ]
    later = sum(entry is None or type(entry) is slice for entry in entries[place + 1 :])
    has_ellipsis = any(entry is Ellipsis for entry in entries[:place])
    axis = (
        view.ndim - later - mask.ndim if has_ellipsis else sum(e is None or type(e) is slice for e in entries[:place])
    )
    check_mask_shape(mask.shape, list(enumerate(view.shape))[axis:])
    numbers = [n for n, entry in enumerate(entries) if not (entry is None or entry is Ellipsis or type(entry) is slice)]
    if numbers[-1] - numbers[0] >= len(numbers):  # apart from an integer, the selected axis goes first
        view, axis = np.moveaxis(view, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return Selection(view, copied(mask), axis)


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    x = lift(a)
    if x._known() is not None or not x.ndim:
        return dispatch.on_constants(np.nonzero, "np.nonzero", [x], {})
    mask = x != 0
    return tuple(Selection(positions, mask, 0) for positions in IMPLEMENTATIONS[np.indices](x.shape))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return nonzero(lift(a).ravel())[0]


def _picked(x: Tracer, key: Any) -> tuple[Selection, Located] | None:
    """What a key that holds selections of indices picks. Where nothing is selected, it picks the first element."""
    entries = key if isinstance(key, tuple) else (key,)
    first = next((entry for entry in entries if type(entry) is Selection), None)
    if first is None:
        return None
    if any(np.ndim(entry) and (type(entry) is not Selection or entry.dtype == BOOL) for entry in entries):
        unknown_length()
    safe = tuple(np.where(first.spread, first.lined_up(e), 0) if type(e) is Selection else e for e in entries)
    found = locate(x, safe)
    return Selection(x[safe], first.mask, found.position + first.axis), found


@implements("scatter by mask")
def scatter_where(x: Tracer, key: Any, value: Any, combine: str | None) -> bool:
    """Whether the key holds selections of indices. If so it writes, and aims the rest past the end, to be dropped."""
    if not (picked := _picked(x, key)):
        return False
    (target, found), (first, *others) = picked, picked[1].indices
    live = target.mask[(..., *[None] * (len(first.shape) - target.mask.ndim - (target.axis - found.position)))]
    index = np.where(live, from_node(first), found.view.shape[0])._node()
    values = fitted(target.lined_up(value), x, found.shape)
    # The others' values are cut off, or they would be given a derivative.
    scatter(found._replace(indices=[index, *others]), np.where(target.spread, values, np.zeros_like(values)), combine)
    return True


@implements("select by mask")
def select(x: Tracer, key: Any) -> Selection:
    if picked := _picked(x, key):
        return picked[0]
    found = _selection(x, key)
    return found._like(np.copy(found.whole))


@implements("assign by mask")
def assign_where(x: Tracer, key: Any, value: Any) -> None:
    if scatter_where(x, key, value, None):
        return
    found = _selection(x, key)
    target = found.whole
    assign(target, np.where(found.spread, fitted(found.lined_up(value), target, target.shape), target))
