"""Reductions and running totals."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusee.functions.slopes import flat_at_zero
from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.dtypes import BOOL, F32, F64, I32, I64, DType
from fusee.ir.layout import Shape, contiguous, inverse
from fusee.ir.scalar import REDUCTIONS
from fusee.tracing import context
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.scalars import for_user
from fusee.tracing.tracer import Tracer, from_node, gather, node_of, order_of

# The ufuncs that can reduce in any order. The IR has the first four, and the others are trees of elementwise steps.
COMBINERS = (*REDUCTIONS, *"logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor".split())
COMBINERS += ("fmax", "fmin", "logaddexp", "logaddexp2", "hypot")
_OF_BOOLEANS = {"logical_and": "minimum", "bitwise_and": "minimum", "logical_or": "maximum", "bitwise_or": "maximum"}

LONG_AXIS = 1 << 17  # elements: a second pass over so many would go to memory again
SHORTEST_ROW = 128  # elements that repay folding the lanes
MOST_SEARCHED = 64  # operations before an extreme, in looking for sliced or broadcast operands
BLOCK = 1024  # elements: it goes to registers, or to the first-level cache


def axes_of(axis: Any, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    listed = tuple(map(operator.index, axis)) if isinstance(axis, (tuple, list)) else operator.index(axis)
    return (
        ()
        if not ndim and listed in (0, -1)
        else tuple(sorted(normalize_axis_tuple(listed, ndim, allow_duplicate=False)))
    )


def keeping(result: Tracer, shape: Shape, axes: Shape, keepdims: Any) -> Tracer:
    if not (keepdims and shape):
        return result
    return result.reshape([1 if axis in axes else extent for axis, extent in enumerate(shape)])


@functools.lru_cache(256)
def _reduced_type(ufunc: np.ufunc, source: DType, dtype: Any) -> DType:
    return dtypes.supported(ufunc.reduce(np.zeros(1, source), dtype=dtype).dtype)


def _primitive(name: str, dtype: DType) -> str | None:
    """The IR's combiner for a ufunc, if it has one for this dtype."""
    name = _OF_BOOLEANS.get(name, name) if dtype == BOOL else name
    return name if name in REDUCTIONS and (dtype.kind != "c" or name == "add") else None


def _combine(ufunc: np.ufunc, x: Tracer, axes: Shape) -> Tracer:
    combine = _primitive(ufunc.__name__, x.dtype)
    if combine is None:
        return _by_halves(ufunc, x, axes)
    order = order_of(x) or tuple(range(x.ndim))
    node = node_of(x, order)
    reduced = context.current().graph.add(ops.Reduce(combine, tuple(sorted(map(order.index, axes)))), node)
    left = [axis for axis in order if axis not in axes]
    return from_node(reduced, [sorted(left).index(axis) for axis in left], scalar=True)


def _by_halves(ufunc: np.ufunc, x: Any, axes: Shape) -> Any:
    rest = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    x = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), *rest)
    if not len(x):
        return np.full_like(x, np.array(ufunc.identity).astype(x.dtype), shape=rest)[()]
    while len(x) > 1:
        half = len(x) // 2
        x = np.concatenate([ufunc(x[:half], x[half : 2 * half]), x[2 * half :]])
    return copied(x[0, ...])[()]


def ufunc_reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x, name = lift(array), ufunc.__name__
    out = out[0] if isinstance(out, tuple) else out
    axes, dtype = axes_of(axis, x.ndim), _reduced_type(ufunc, x.dtype, None if dtype is None else np.dtype(dtype))
    has_identity = ufunc.identity is not None
    if not has_identity and initial is None:
        if where is not True:
            raise ValueError(
                f"reduction operation '{name}' does not have an identity, "
                "so to use a where mask one has to specify 'initial'"
            )
        if any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"zero-size array to reduction operation {name} which has no identity. Pass initial=.")
    working = F32 if dtypes.is_half(dtype) else dtype
    terms: Any = converted(converted(x, dtype), working)
    start = None if initial is None else converted(converted(initial, dtype), working)
    if where is not True:
        neutral = np.array(ufunc.identity).astype(working) if has_identity else start
        terms = np.where(np.broadcast_to(lift(where), x.shape), terms, neutral)
    if x.size == 0 and not has_identity and start is not None:
        result: Any = np.full_like(terms, start, shape=[n for axis, n in enumerate(x.shape) if axis not in axes])[()]
    else:
        result = _combine(ufunc, terms, axes)
        result = result if start is None else ufunc(result, start)
    return into(out, keeping(converted(result, dtype), x.shape, axes, keepdims))


def _with_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def reduce(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return ufunc_reduce(ufunc, a, axis, dtype, out, keepdims, initial, where)

    return reduce


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def reduce(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Any:
        return ufunc_reduce(ufunc, a, axis, None, out, keepdims, initial, where)

    return reduce


sum_ = implements(np.sum)(_with_dtype(np.add))
implements(np.prod)(_with_dtype(np.multiply))
implements(np.max, np.amax)(_without_dtype(np.maximum))
implements(np.min, np.amin)(_without_dtype(np.minimum))
implements(np.all)(_without_dtype(np.logical_and))
implements(np.any)(_without_dtype(np.logical_or))


def _count(x: Tracer, axes: Shape, keepdims: Any, where: Any, dtype: DType) -> Any:
    if where is True:
        return math.prod(x.shape[axis] for axis in axes)
    return converted(sum_(np.broadcast_to(lift(where), x.shape), axes, keepdims=keepdims), dtypes.real_part(dtype))


def _mean_types(x: Tracer, dtype: Any) -> tuple[DType, DType]:
    """The dtype to add up in, and the result's."""
    result = dtypes.supported(dtype) if dtype is not None else x.dtype if dtypes.is_inexact(x.dtype) else F64
    return F32 if dtypes.is_half(result) else result, result


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    x = lift(a)
    axes, (working, result) = axes_of(axis, x.ndim), _mean_types(x, dtype)
    total = sum_(x, axes, working, keepdims=keepdims, where=where)
    return into(out, converted(total / _count(x, axes, keepdims, where, working), result))


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    x = lift(a)
    axes, (working, result) = axes_of(axis, x.ndim), _mean_types(x, dtype)
    centred = x - (np.mean(x, axes, working, keepdims=True, where=where) if mean is None else mean)
    squares = (
        centred.real * centred.real + centred.imag * centred.imag if centred.dtype.kind == "c" else centred * centred
    )
    total = sum_(squares, axes, dtypes.real_part(working), keepdims=keepdims, where=where)
    freedom = _count(x, axes, keepdims, where, working) - (ddof if correction is None else correction)
    freedom = np.maximum(converted(freedom, total.dtype), 0)
    return into(out, converted(total / freedom, dtypes.real_part(result) if dtype is None else result))


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False, **options: Any
) -> Any:
    variance = var(a, axis, dtype, None, ddof, keepdims, **options)
    return into(out, converted(flat_at_zero(np.sqrt, variance), variance.dtype))


def _first_extreme(extreme: np.ufunc, x: Any, axis: int) -> Any:
    """The extreme, and then the first place that holds it or a NaN: two passes of one kernel."""
    found = x == ufunc_reduce(extreme, x, axis, keepdims=True)
    found = found | np.isnan(x) if dtypes.is_inexact(x.dtype) else found
    narrow = I32 if x.shape[axis] < 2**31 else I64
    places = converted(from_node(build.positions(context.current().graph, x.shape, axis)), narrow)
    return converted(ufunc_reduce(np.minimum, np.where(found, places, x.shape[axis]), axis), I64)


def _first_extreme_by_blocks(extreme: np.ufunc, x: Any, axis: int) -> Any:
    """One pass finds each block's extreme, and only the best block is read again. The last overlaps the one before."""
    x, length = np.moveaxis(x, axis, -1), x.shape[axis]
    count = length // BLOCK
    blocks = x[..., : count * BLOCK].reshape(*x.shape[:-1], count, BLOCK), x[..., None, length - BLOCK :]
    best = _first_extreme(extreme, np.concatenate([ufunc_reduce(extreme, each, -1) for each in blocks], -1), x.ndim - 1)
    start, graph = np.minimum(best * BLOCK, for_user(length - BLOCK)), context.current().graph
    *rows, steps = (build.positions(graph, (*x.shape[:-1], BLOCK), each) for each in range(x.ndim))
    places = node_of(start[..., None] + from_node(steps))
    source = node_of(x, order := order_of(x) or tuple(range(x.ndim)))
    block = from_node(graph.add(ops.Gather(contiguous(source.shape).transpose(inverse(order))), source, *rows, places))
    return start + _first_extreme(extreme, block, x.ndim - 1)


def _first_extreme_along(extreme: np.ufunc, x: Any, axis: int) -> Any:
    return (_first_extreme_by_blocks if _is_long(x, axis) else _first_extreme)(extreme, x, axis)


def _is_long(x: Any, axis: int) -> bool:
    return bool(sizes.hint(x.shape[axis]) >= LONG_AXIS and x.shape[axis] > 2 * BLOCK and x.dtype.kind != "c")


def _first_extreme_by_rows(extreme: np.ufunc, x: Any) -> Any:
    """Of the whole array."""
    rows = x.reshape(-1, x.shape[-1])
    best = _first_extreme_along(extreme, ufunc_reduce(extreme, rows, 1), 0)
    row = from_node(gather(rows, [node_of(lift(best))]))
    return best * for_user(x.shape[-1]) + _first_extreme(extreme, row, 0)


def _has_rows_to_keep(x: Any) -> bool:
    """Blocks that cut across the rows would make the index of a sliced or broadcast operand costly."""
    if x.ndim < 2 or (length := sizes.hint(x.shape[-1])) >= LONG_AXIS:
        return False
    sources = [node_of(x)]
    for node in itertools.islice(sources, MOST_SEARCHED):  # breadth first: the list grows as it is read
        sources += node.inputs if node.op.is_pointwise else ()
    windows = [node.op.layout for node in sources if isinstance(node.op, ops.View)]
    return length >= SHORTEST_ROW or any(any(each.strides) and not each.is_contiguous for each in windows)


def _position_of(extreme: np.ufunc, name: str) -> Callable[..., Any]:
    def find(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        whole = lift(a)
        x = whole.ravel() if axis is None or not whole.ndim else whole
        along = normalize_axis_index(operator.index(axis or 0), x.ndim)
        if x.shape[along] == 0:
            raise ValueError(f"attempt to get {name} of an empty sequence")
        if axis is None and _is_long(x, along) and _has_rows_to_keep(whole):
            first = _first_extreme_by_rows(extreme, whole)
        else:
            first = _first_extreme_along(extreme, x, along)
        return into(out, keeping(first, whole.shape, axes_of(axis, whole.ndim), keepdims))

    return find


implements(np.argmax)(_position_of(np.maximum, "argmax"))
implements(np.argmin)(_position_of(np.minimum, "argmin"))


def ufunc_accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    x: Any = lift(array)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    axis = normalize_axis_index(operator.index(axis), x.ndim)
    x = converted(x, _reduced_type(ufunc, x.dtype, None if dtype is None else np.dtype(dtype)))
    if combine := _primitive(ufunc.__name__, x.dtype):
        order = order_of(x) or tuple(range(x.ndim))
        node = node_of(x, order)
        return into(
            out, from_node(context.current().graph.add(ops.Cumulative(combine, order.index(axis)), node), order)
        )
    x, distance = np.moveaxis(x, axis, 0), 1
    while distance < len(x):
        x, distance = np.concatenate([x[:distance], ufunc(x[:-distance], x[distance:])]), 2 * distance
    return into(out, copied(np.moveaxis(x, 0, axis)))


def _running(ufunc: np.ufunc) -> Callable[..., Any]:
    def accumulate(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        x = lift(a)
        return ufunc_accumulate(ufunc, x.ravel() if axis is None or not x.ndim else x, axis or 0, dtype, out)

    return accumulate


implements(np.cumsum)(_running(np.add))
implements(np.cumprod)(_running(np.multiply))


def _cumulative(ufunc: np.ufunc) -> Callable[..., Any]:
    def accumulate(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        x = np.atleast_1d(lift(x))
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        axis = normalize_axis_index(operator.index(axis or 0), x.ndim)
        totals = ufunc_accumulate(ufunc, x, axis, dtype)
        if include_initial:
            first = np.full_like(totals, ufunc.identity, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
            totals = np.concatenate([first, totals], axis)
        return into(out, totals)

    return accumulate


implements(np.cumulative_sum)(_cumulative(np.add))
implements(np.cumulative_prod)(_cumulative(np.multiply))
