"""`x[mask]`, for a boolean mask whose value isn't known, and the functions that can take it.

Its length depends on the data. It is held as all of `x` together with the mask, which serves elementwise
functions, reductions over the selected axis, and assignment through the same mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.functions.checks import check
from fusee.functions.reductions import axes_of
from fusee.ir import dtypes
from fusee.ir.dtypes import F64, I64
from fusee.ir.graph import Node
from fusee.ir.ops import Constant, Copy
from fusee.tracing import context, dispatch
from fusee.tracing.methods import ArrayMethods
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, node_of, weak


def unknown_length(*_: Any) -> Any:
    raise dispatch.data_dependent()


class Selection(ArrayMethods):
    """The elements of `whole` where `mask` holds. The mask covers its axes from `axis` on, which count as one."""

    __slots__ = ("whole", "mask", "axis", "dtype")
    _takes_over = True  # from tracers, in NumPy's protocols

    def __init__(self, whole: Any, mask: Tracer, axis: int) -> None:
        self.whole, self.mask, self.axis, self.dtype = whole, mask, axis, whole.dtype

    _layout = property(unknown_length)
    __array__: Any = unknown_length
    __bool__ = __float__ = __int__ = __len__ = __iter__ = __setitem__ = fixed = unknown_length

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

    @property
    def live(self) -> Any:
        """`whole`, to compute with. A derivative would multiply what isn't selected by zero, and spread its NaNs."""
        is_differentiated = context.current().orders and dtypes.kind(self.dtype) == "f"
        return np.where(self.spread, self.whole, self.dtype.type(1)) if is_differentiated else self.whole

    def __repr__(self) -> str:
        return f"Traced<{self.dtype.name}, selected by a mask>"

    def _like(self, whole: Any) -> Selection:
        return Selection(whole, self.mask, self.axis)

    def lined_up(self, value: Any) -> Any:
        """An operand of an elementwise function, as one that meets `whole` in the same way."""
        after = self.ndim - 1 - self.axis
        if type(value) is Selection:
            if value.ndim - 1 - value.axis != after or not _is_same(node_of(value.mask), node_of(self.mask)):
                unknown_length()
            return value.live
        if value is None or np.ndim(value) <= after:
            return value
        x = lift(value)
        if x.shape[-1 - after] != 1:
            unknown_length()
        return x.reshape(*x.shape[: -1 - after], *self.mask.ndim * [1], *x.shape[x.ndim - after :])

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        lead = key[: self.axis + 1]
        if len(lead) <= self.axis or not all(type(entry) is slice and entry == slice(None) for entry in lead):
            unknown_length()
        picking = [entry for entry in key if not (entry is None or entry is Ellipsis or type(entry) is slice)]
        if len(picking) > 1 and any(map(np.ndim, picking)) or any(type(entry) is Selection for entry in key):
            unknown_length()  # the picked axes might go first
        picked = self.whole[(slice(None),) * (self.mask.ndim - 1) + key]
        return unknown_length() if type(picked) is Selection else self._like(picked)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (None,), **options: Any) -> Any:
        if method == "at" and type(inputs[0]) is Tracer:
            return dispatch.call_ufunc(ufunc, "at", inputs, {})
        if ufunc is np.matmul and method == "__call__" and out[0] is None and not options:
            return _product(*inputs)
        if (
            method != "__call__"
            or ufunc.signature
            or ufunc.nout > 1
            or (out[0] is not None and type(out[0]) is not Selection)
        ):
            unknown_length()
        operands = list(map(self.lined_up, inputs))
        if ufunc is np.power and type(inputs[1]) is Selection:  # its check must not see the other elements
            operands[1] = np.where(self.spread, operands[1], operands[1].dtype.type(1))
        if out[0] is None:
            return self._like(ufunc(*operands, **options))
        ufunc(*operands, out=out[0].whole, **options)
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.full_like and np.ndim(args[1] if args[1:] else kwargs.get("fill_value")):
            unknown_length()
        place = _ELEMENTWISE.get(function, len(args))
        if args[place:] and args[place] is self and not {"shape", "ndmin", "out"} & set(kwargs):
            return self._like(dispatch.call_function(function, (*args[:place], self.live, *args[place + 1 :]), kwargs))
        if function in _COMPOSED:
            return _COMPOSED[function](*args, **kwargs)
        if function in (np.where, np.clip) and len(args) == 3 and kwargs.get("out") is None:
            return self._like(function(*map(self.lined_up, args)))
        if function in _REDUCTIONS and args[0] is self:
            return self._reduce(function, *args[1:], **kwargs)
        is_property = function in (np.size, np.ndim) and len(args) == 1 and not kwargs
        return getattr(self, function.__name__) if is_property else unknown_length()

    def _reduce(self, function: Callable[..., Any], axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        chosen, extra = axes_of(axis, self.ndim), self.mask.ndim - 1
        axes = [a + extra * (a > self.axis) for a in chosen if a != self.axis]
        if self.axis not in chosen:
            whole = function(self.live, tuple(axes), keepdims=keepdims, **options)
            return Selection(whole, self.mask, self.axis - (0 if keepdims else sum(a < self.axis for a in chosen)))
        if function in (np.max, np.amax, np.min, np.amin) and "initial" not in options:
            name = "maximum" if function in (np.max, np.amax) else "minimum"
            message = f"zero-size array to reduction operation {name} which has no identity"
            check(np.any(self.mask), message, ValueError)
            options["initial"] = dtypes.identity(name, self.dtype)
        axes += range(self.axis, self.axis + self.mask.ndim)
        result = function(self.live, tuple(axes), where=self.spread, **options)
        return np.expand_dims(result, chosen) if keepdims else result


def _product(a: Any, b: Any) -> Any:
    if type(a) is Selection and type(b) is not Selection and a.axis < a.ndim - 1 and 0 < np.ndim(b) < 3:
        return a._like(a.live @ b)
    if type(a) is not type(b) or not a.ndim == b.ndim == 1:
        unknown_length()
    return np.sum(a * b).astype(np.result_type(a.dtype, b.dtype))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if axis is not None and x.axis not in axes_of(axis, x.ndim):
        return x._reduce(
            lambda whole, axes, keepdims: np.linalg.norm(whole, ord, axes, keepdims), axis, keepdims=keepdims
        )
    if ord is not None:
        unknown_length()
    size = abs(x if dtypes.is_inexact(x.dtype) else x.astype(F64))
    return np.sqrt(np.sum(size * size, axis, keepdims=keepdims))


def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    if weights is None and not returned:
        return np.mean(a, axis, keepdims=keepdims)
    if returned or type(a) is not type(weights) or (a.ndim != weights.ndim and (weights.ndim, axis) != (1, 0)):
        unknown_length()
    dtype = np.result_type(a.dtype, weights.dtype, *([] if dtypes.is_inexact(a.dtype) else [F64]))
    weights = weights[(slice(None), *[None] * (a.ndim - weights.ndim))].astype(dtype)
    total = np.sum(weights, axis, keepdims=keepdims)
    nonzero = (total.whole != 0) | ~total.spread if type(total) is Selection else total != 0
    check(nonzero, "Weights sum to zero, can't be normalized", ZeroDivisionError)
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if type(x) is not Selection or x.ndim != 1:
        unknown_length()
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
