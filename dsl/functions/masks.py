"""Indexing by a boolean mask whose value isn't known.

`x[mask]` has a length that depends on the data. It is held as all of `x` together with the mask, which
serves elementwise functions, reductions over the selected axis, and assignment through the same mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions.indexing import assign, check, check_mask_shape, fitted
from fusee.functions.reductions import axes_of
from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import DataDependentError
from fusee.ir.graph import Node
from fusee.ir.ops import Constant, Copy
from fusee.methods import ArrayMethods
from fusee.tracing import dispatch
from fusee.tracing.dispatch import implements
from fusee.tracing.tracer import Tracer, copied, lift, weak


def _unknown_length(*_: Any) -> Any:
    raise dispatch.data_dependent("indexing with a boolean mask")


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
        if not all(entry is None or entry is Ellipsis or isinstance(entry, (int, slice)) for entry in key):
            _unknown_length()
        return self._like(self.whole[(slice(None),) * (self.mask.ndim - 1) + key])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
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
        if function in (np.astype, np.copy, np.real, np.imag, np.zeros_like, np.ones_like, np.full_like, np.round):
            return self._like(function(self.whole, *args[1:], **kwargs))
        if function in (np.where, np.clip) and len(args) == 3 and kwargs.get("out") is None:
            return self._like(function(*map(self.lined_up, args)))
        if function in _REDUCTIONS and args[0] is self:
            return self._reduce(function, *args[1:], **kwargs)
        return self.size if function is np.size and len(args) == 1 else _unknown_length()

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


_REDUCTIONS = (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.amax, np.min, np.amin, np.any, np.all)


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


@implements("select by mask")
def select(x: Tracer, key: Any) -> Selection:
    found = _selection(x, key)
    return found._like(np.copy(found.whole))


@implements("assign by mask")
def assign_where(x: Tracer, key: Any, value: Any) -> None:
    found = _selection(x, key)
    target = found.whole
    assign(target, np.where(found.spread, fitted(found.lined_up(value), target, target.shape), target))
