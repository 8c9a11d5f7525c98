"""Indexing by a boolean mask whose value isn't known.

`x[mask]` has a length that depends on the data. It is held as all of `x` together with the mask, which
serves elementwise functions, reductions over the selected axis, and assignment through the same mask. The
positions that `np.nonzero(mask)` gives are held in the same way, and so is what such indices pick.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions.indexing import Located, assign, check, check_mask_shape, fitted, locate, scatter, ufunc_at
from fusee.functions.reductions import axes_of
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, F64, I64
from fusee.ir.errors import DataDependentError
from fusee.ir.graph import Node
from fusee.ir.ops import Constant, Copy
from fusee.methods import ArrayMethods
from fusee.tracing import dispatch
from fusee.tracing.dispatch import IMPLEMENTATIONS, implements
from fusee.tracing.tracer import Tracer, copied, from_node, lift, weak


def _unknown_length(*_: Any) -> Any:
    raise dispatch.data_dependent()


class Selection(ArrayMethods):
    """The elements of `whole` where `mask` holds. The mask covers its axes from `axis` on, which count as one."""

    __slots__ = ("whole", "mask", "axis", "dtype")
    _takes_over = True  # from tracers, in NumPy's protocols

    def __init__(self, whole: Any, mask: Tracer, axis: int) -> None:
        self.whole, self.mask, self.axis, self.dtype = whole, mask, axis, whole.dtype

    _layout = property(_unknown_length)
    __array__: Any = _unknown_length
    __bool__ = __float__ = __int__ = __len__ = __iter__ = __setitem__ = _unknown_length

    @property
    def ndim(self) -> int:
        return int(self.whole.ndim - self.mask.ndim + 1)

    @property
    def size(self) -> Any:
        return weak(np.sum(np.broadcast_to(self.spread, self.whole.shape)))

    @property
    def spread(self) -> Any:
        """The mask, lined up with `whole`."""
        return self.mask[(..., *[None] * (self.ndim - 1 - self.axis))]

    def __repr__(self) -> str:
        return f"Traced<{self.dtype.name}, selected by a mask>"

    def _like(self, whole: Any) -> Selection:
        return Selection(whole, self.mask, self.axis)

    def lined_up(self, value: Any) -> Any:
        """An operand of an elementwise function, as one that meets `whole` in the same way."""
        after = self.ndim - 1 - self.axis
        if type(value) is Selection:
            if value.ndim - 1 - value.axis != after or not _is_same(value.mask._node(), self.mask._node()):
                _unknown_length()
            return value.whole
        if value is None or np.ndim(value) <= after:
            return value
        x = lift(value)
        if x.shape[-1 - after] != 1:
            _unknown_length()
        return x.reshape(*x.shape[: -1 - after], *self.mask.ndim * [1], *x.shape[x.ndim - after :])

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        lead = key[: self.axis + 1]
        if len(lead) <= self.axis or not all(type(entry) is slice and entry == slice(None) for entry in lead):
            _unknown_length()
        picking = [entry for entry in key if not (entry is None or entry is Ellipsis or type(entry) is slice)]
        if len(picking) > 1 and any(map(np.ndim, picking)) or any(type(entry) is Selection for entry in key):
            _unknown_length()  # the picked axes might go first
        return self._like(self.whole[(slice(None),) * (self.mask.ndim - 1) + key])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        if method == "at" and type(inputs[0]) is Tracer:
            return ufunc_at(ufunc, *inputs)
        if ufunc is np.matmul and method == "__call__" and out[0] is None and not options:
            return _product(*inputs)
        if (
            method != "__call__"
            or ufunc.signature
            or ufunc.nout > 1
            or (out[0] is not None and type(out[0]) is not Selection)
        ):
            _unknown_length()
        operands = list(map(self.lined_up, inputs))
        if ufunc is np.power and type(inputs[1]) is Selection:  # its check must not see the other elements
            operands[1] = np.where(self.spread, operands[1], operands[1].dtype.type(1))
        if out[0] is None:
            return self._like(ufunc(*operands, **options))
        ufunc(*operands, out=out[0].whole, **options)
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        place = _ELEMENTWISE.get(function, len(args))
        if args[place:] and args[place] is self and not {"shape", "ndmin", "out"} & set(kwargs):
            return self._like(dispatch.call_function(function, (*args[:place], self.whole, *args[place + 1 :]), kwargs))
        if function in _COMPOSED:
            return _COMPOSED[function](*args, **kwargs)
        if function in (np.where, np.clip) and len(args) == 3 and kwargs.get("out") is None:
            return self._like(function(*map(self.lined_up, args)))
        if function in _REDUCTIONS and args[0] is self:
            return self._reduce(function, *args[1:], **kwargs)
        is_property = function in (np.size, np.ndim) and len(args) == 1 and not kwargs
        return getattr(self, function.__name__) if is_property else _unknown_length()

    def _reduce(self, function: Callable[..., Any], axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        chosen, extra = axes_of(axis, self.ndim), self.mask.ndim - 1
        axes = [a + extra * (a > self.axis) for a in chosen if a != self.axis]
        if self.axis not in chosen:
            whole = function(self.whole, tuple(axes), keepdims=keepdims, **options)
            return Selection(whole, self.mask, self.axis - (0 if keepdims else sum(a < self.axis for a in chosen)))
        if function in (np.max, np.amax, np.min, np.amin) and "initial" not in options:
            name = "maximum" if function in (np.max, np.amax) else "minimum"
            message = f"zero-size array to reduction operation {name} which has no identity"
            check(np.any(self.mask), message, ValueError)
            options["initial"] = dtypes.identity(name, self.dtype)
        axes += range(self.axis, self.axis + self.mask.ndim)
        result = function(self.whole, tuple(axes), where=self.spread, **options)
        return np.expand_dims(result, chosen) if keepdims else result


def _product(a: Any, b: Any) -> Any:
    if type(a) is Selection and type(b) is not Selection and a.axis < a.ndim - 1 and 0 < np.ndim(b) < 3:
        return a._like(a.whole @ b)
    return np.sum(a * b) if np.ndim(a) == np.ndim(b) == 1 else _unknown_length()


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is not None and x.axis not in axes_of(axis, x.ndim):
        return x._reduce(
            lambda whole, axes, keepdims: np.linalg.norm(whole, ord, axes, keepdims), axis, keepdims=keepdims
        )
    if ord is not None:
        _unknown_length()
    size = abs(x if dtypes.is_inexact(x.dtype) else x.astype(F64))
    return np.sqrt(np.sum(size * size, axis, keepdims=keepdims))


def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    if type(weights) is not Selection or np.ndim(a) != weights.ndim and (weights.ndim, axis) != (1, 0):
        _unknown_length()
    weights = weights[(slice(None), *[None] * (a.ndim - weights.ndim))]
    total = np.sum(weights, axis)
    check(total != 0, "Weights sum to zero, can't be normalized", ZeroDivisionError)
    return np.sum(a * weights, axis) / total


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if type(x) is not Selection or x.ndim != 1:
        _unknown_length()
    amounts = np.where(x.mask, 1 if weights is None else x.lined_up(weights), 0).ravel()
    totals = np.bincount(np.where(x.mask, x.whole, 0).ravel(), amounts, minlength)
    return totals.astype(I64) if weights is None else totals


_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.max, np.amax, np.min, np.amin, np.any, np.all}
_REDUCTIONS |= {np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd}
# For each, the position of the operand that it treats element by element.
_ELEMENTWISE = dict.fromkeys([np.astype, np.copy, np.array, np.asarray, np.zeros_like, np.ones_like, np.full_like], 0)
_ELEMENTWISE |= dict.fromkeys([np.real, np.imag, np.angle, np.round, np.around, np.fix, np.sinc, np.nan_to_num], 0)
_ELEMENTWISE |= {np.interp: 0, np.digitize: 0, np.isin: 0, np.polyval: 1, np.searchsorted: 1}
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.count_nonzero: lambda a, axis=None, **options: np.sum(a != 0, axis, **options),
    np.ptp: lambda a, axis=None, **options: np.max(a, axis, **options) - np.min(a, axis, **options),
    np.dot: _product,
    np.linalg.norm: _norm,
    np.average: _average,
    np.bincount: _bincount,
}


def _is_same(a: Node, b: Node) -> bool:
    """Whether two nodes are computed alike, as the two masks in `x[x > 0] = f(x[x > 0])` are."""
    pending, seen = [(a, b)], set()
    while pending:
        pair = tuple(_uncopied(node) for node in pending.pop())
        if pair[0] is not pair[1] and pair not in seen:
            seen.add(pair)
            if pair[0].op != pair[1].op or not (pair[0].op.pure or isinstance(pair[0].op, Constant)):
                return False
            pending += zip(pair[0].inputs, pair[1].inputs)
    return True


def _uncopied(node: Node) -> Node:
    while isinstance(node.op, Copy):
        node = node.inputs[0]
    return node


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
        _unknown_length()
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
