"""The stand-in for an array with an axis whose length is known only when the program runs, such as `a[i, :i]`.

It is a view of an ordinary traced array, through a `Run` on each such axis. To be computed with, it is padded to the
capacity of each run. Nothing may depend on the padding, and the planner doesn't compute it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusee.functions.checks import check
from fusee.functions.slices import Run, prefix
from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import I64
from fusee.ir.errors import DataDependentError, ShapeError
from fusee.ir.graph import Node
from fusee.ir.layout import Shape
from fusee.tracing import context, dispatch
from fusee.tracing.methods import ArrayMethods
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.proofs import Integer, distance
from fusee.tracing.tracer import Tracer, as_read_only, from_node, gather, is_weak, node_of, weak

Dimension: TypeAlias = int | Run
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # `ragged_functions.py` registers those that keep lengths open


def _unknown_length(*_: Any) -> Any:
    raise DataDependentError(
        "Python needs the length of a slice whose bounds aren't known until the compiled program runs. "
        "Use .size or .shape, which are traced. Elementwise functions, reductions, products and indexing take such a "
        "slice. For other functions, mask the whole axis with np.where."
    )


class Ragged(ArrayMethods, dispatch.Traced):
    __slots__ = ("whole", "runs", "dtype")
    _takes_over = True  # from tracers, in NumPy's protocols

    def __init__(self, whole: Tracer, runs: Sequence[Run | None]) -> None:
        self.whole, self.runs, self.dtype = whole, tuple(runs), whole.dtype

    _layout = property(_unknown_length)
    __array__: Any = _unknown_length
    __bool__ = __float__ = __int__ = __len__ = __iter__ = _unknown_length

    @property
    def dimensions(self) -> list[Dimension]:
        return [run or extent for run, extent in zip(self.runs, self.whole.shape)]

    @property
    def ndim(self) -> int:
        return len(self.runs)

    @property  # type: ignore[misc]
    def shape(self) -> Any:
        return tuple(weak(lift(each.length)) if isinstance(each, Run) else each for each in self.dimensions)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        lengths = [f"<={each.capacity}" if isinstance(each, Run) else str(each) for each in self.dimensions]
        return f"Traced<{self.dtype.name}[{', '.join(lengths)}]>"

    def __getitem__(self, key: Any) -> Any:
        return dispatch.IMPLEMENTATIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch.IMPLEMENTATIONS[operator.setitem](self, key, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return FUNCTIONS[np.ufunc](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in FUNCTIONS and dispatch.takes(FUNCTIONS[function], kwargs):
            return FUNCTIONS[function](*args, **kwargs)
        return dispatch.call_function(
            function, [_all_fixed(x) if type(x) in (list, tuple) else x for x in args], kwargs
        )

    def padded(self) -> Tracer:
        """An ordinary array, with each run at its capacity."""
        if all(run is None or run.is_prefix for run in self.runs):
            return self.whole[tuple(slice(run and run.capacity) for run in self.runs)]
        return from_node(gather(self.whole, indices_of(self.whole.shape, self.runs)))

    def fixed(self) -> Tracer:
        """A copy of fixed shape, for whatever needs one. It raises at run time if a slice is cut short."""
        for run in filter(None, self.runs):
            if not run.is_usually_full:
                _unknown_length()
            message = f"a slice that is used as an array of {run.capacity} elements runs past the end of its array"
            check(lift(run.length == run.capacity), message, ValueError)
        return as_read_only(copied(self.padded()))


def _all_fixed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_all_fixed, value))
    return value.fixed() if type(value) is Ragged else value


def ragged(whole: Tracer, runs: Sequence[Run | None]) -> Tracer | Ragged:
    return Ragged(whole, runs) if any(runs) else whole


def with_dimensions(padded: Any, dimensions: Sequence[Dimension]) -> Any:
    """A result that was computed at capacity."""
    runs = [prefix(x.length, x.capacity, x.is_usually_full) if isinstance(x, Run) else None for x in dimensions]
    return Ragged(lift(padded), runs) if any(runs) else padded


def dimensions_of(x: Any) -> list[Dimension]:
    return x.dimensions if type(x) is Ragged else list(np.shape(x))


def capacities(dimensions: Sequence[Dimension]) -> Shape:
    return tuple(each.capacity if isinstance(each, Run) else each for each in dimensions)


def _node(x: Integer) -> Node:
    return node_of(converted(x, I64))


def _length_node(run: Run) -> Node:
    """One node for lengths that are always equal, so that the planner can tell."""
    return context.current().first_equal(_node(run.length))


def indices_of(extents: Shape, runs: Sequence[Run | None], leading: Sequence[Node] = ()) -> list[Node]:
    """Index arrays of one shape: `leading`, and then one for each axis up to the last with a run."""
    count = max(axis for axis, run in enumerate(runs) if run) + 1
    vectors = []
    for extent, run in zip(extents[:count], runs):
        operands = [_node(run.start), _node(run.step), _length_node(run)] if run else []
        vectors.append(
            context.current().graph.add(ops.Span(run.capacity, extent) if run else ops.Iota(extent), *operands)
        )
    graph, before = context.current().graph, leading[0].shape if leading else ()
    shape = (*before, *(vector.size for vector in vectors))
    spread = [build.spread(graph, index, shape, range(len(before))) for index in leading]
    return spread + [build.spread(graph, vector, shape, [axis]) for axis, vector in enumerate(vectors, len(before))]


def live_mask(dimensions: Sequence[Dimension]) -> Any:
    """Where an array of these dimensions isn't padding, or None if it has none."""
    masks = []
    for axis, run in enumerate(dimensions):
        if isinstance(run, Run):
            length, graph = _length_node(run), context.current().graph
            live = graph.add(ops.Live(run.capacity), length)
            masks.append(from_node(build.spread(graph, live, capacities(dimensions), [axis])))
    return functools.reduce(np.bitwise_and, masks) if masks else None


def is_same(a: Dimension, b: Dimension) -> bool:
    return distance(_length(a), _length(b)) == 0


def _length(dimension: Dimension) -> Integer:
    return dimension.length if isinstance(dimension, Run) else dimension


def broadcast_dimensions(*operands: Any) -> list[Dimension]:
    """`lined_up` checks that each operand fits them."""
    every = [dimensions_of(x)[::-1] for x in operands if x is not None]
    rank = max(map(len, every))
    return [functools.reduce(_meet, (own[axis] for own in every if axis < len(own))) for axis in reversed(range(rank))]


def _meet(a: Dimension, b: Dimension) -> Dimension:
    if not isinstance(a, Run) or not isinstance(b, Run):
        fixed, other = (b, a) if isinstance(a, Run) else (a, b)
        return other if fixed == 1 else fixed
    is_usually_full = a.is_usually_full and b.is_usually_full and a.capacity == b.capacity
    if is_same(a, b):
        return prefix(a.length, min(a.capacity, b.capacity), is_usually_full)
    return prefix(np.where(a.length == 1, b.length, a.length)[()], max(a.capacity, b.capacity), is_usually_full)


def lined_up(x: Any, dimensions: Sequence[Dimension], may_stretch: bool = True) -> Any:
    """An operand as one that broadcasts to the capacities. An axis of length 1 stretches, even if only at run time."""
    own = [] if x is None or is_weak(x) else dimensions_of(x)
    wanted = dimensions[max(len(dimensions) - len(own), 0) :]
    if len(own) > len(wanted):
        raise ShapeError(f"could not broadcast an array of {len(own)} dimensions into {len(wanted)}")
    if type(x) is not Ragged and all(a == 1 or not isinstance(b, Run) for a, b in zip(own, wanted)):
        return x
    whole = x.whole if type(x) is Ragged else lift(x)
    padded = ragged(whole, [_fitted(a, b, may_stretch) for a, b in zip(own, wanted)])
    return padded.padded() if isinstance(padded, Ragged) else padded


def _fitted(own: Dimension, wanted: Dimension, may_stretch: bool) -> Run | None:
    if not isinstance(own, Run) and (not isinstance(wanted, Run) or (own == 1 and may_stretch)):
        return None
    run, (capacity,) = own if isinstance(own, Run) else prefix(own, own), capacities([wanted])
    if is_same(own, wanted):
        return run._replace(capacity=capacity, start=run.start if capacity <= run.capacity else lift(run.start))
    stretches = lift(run.length == 1) & may_stretch
    fits = lift(run.length == _length(wanted)) | stretches
    check(fits, "operands could not be broadcast together: the lengths of their slices differ", ValueError)
    step = np.where(stretches, 0, run.step)[()] if may_stretch else run.step
    return Run(lift(run.start), step, np.where(fits, _length(wanted), 0)[()], capacity)


def without_hazards(padded: Any, dimensions: Sequence[Dimension], is_checked: bool) -> Any:
    """With ones for padding, if a check would see it or a derivative would spread its NaNs."""
    if not is_checked and not (context.current().orders and dtypes.kind(padded.dtype) == "f"):
        return padded
    mask = live_mask(dimensions)
    return padded if mask is None else np.where(mask, padded, padded.dtype.type(1))
