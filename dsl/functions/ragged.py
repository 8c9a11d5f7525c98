"""The stand-in for an array with an axis whose length is known only when the program runs, such as `a[i, :i]`.

It is a view of an ordinary traced array, through a `Run` on each such axis. To be computed with, it is padded to the
capacity of each run. Nothing may depend on the padding, and the planner doesn't compute it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusee import modes
from fusee.functions.checks import check
from fusee.functions.slices import Run, prefix
from fusee.ir import build, dtypes, integers, ops, sizes
from fusee.ir.dtypes import I64
from fusee.ir.errors import DataDependentError, ShapeError
from fusee.ir.graph import Node
from fusee.ir.layout import Shape
from fusee.ir.source import user_line
from fusee.tracing import context, dispatch
from fusee.tracing.methods import ArrayMethods
from fusee.tracing.operands import converted, copied, lift
from fusee.tracing.proofs import Integer, distance, form_of, integer, proves_at_most, traced_integer
from fusee.tracing.scalars import as_size, for_user
from fusee.tracing.tracer import Tracer, as_read_only, cell_of, from_node, gather, is_weak, known_value, node_of, weak

Dimension: TypeAlias = int | Run
LARGEST_CAPACITY = 1 << 26  # a higher bound says little about the length
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # `ragged_functions.py` registers those that keep lengths open


class UnknownLength(DataDependentError):
    pass


def _unknown_length(*_: Any) -> Any:
    raise UnknownLength(
        "Python needs the length of an array, which isn't known until the compiled program runs. "
        "Use len, .size or .shape, which are traced, or do this part outside jit."
    )


class Ragged(ArrayMethods, dispatch.Traced):
    __slots__ = ("whole", "runs", "dtype", "selection")
    _takes_over = True  # from tracers, in NumPy's protocols

    def __init__(self, whole: Tracer, runs: Sequence[Run | None]) -> None:
        self.whole, self.runs, self.dtype = whole, tuple(runs), whole.dtype
        self.selection: Any = None  # the same elements, left where a mask found them: `selections.py`

    _layout = property(_unknown_length)
    __array__: Any = _unknown_length
    __bool__ = __float__ = __int__ = __len__ = _unknown_length

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    @property
    def dimensions(self) -> list[Dimension]:
        return [run or extent for run, extent in zip(self.runs, self.whole.shape)]

    @property
    def ndim(self) -> int:
        return len(self.runs)

    @property  # type: ignore[misc]
    def shape(self) -> Any:
        return tuple(weak(lift(each.length)) if isinstance(each, Run) else for_user(each) for each in self.dimensions)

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
        try:
            if function in FUNCTIONS and dispatch.takes(FUNCTIONS[function], kwargs):
                return FUNCTIONS[function](*args, **kwargs)
            return dispatch.call_function(
                function, [_all_fixed(x) if type(x) in (list, tuple) else x for x in args], kwargs
            )
        except UnknownLength as error:
            return FUNCTIONS[UnknownLength](function, args, kwargs, error)

    def item(self) -> Any:
        check(lift(self.size == 1), "can only convert an array of size 1 to a Python scalar", ValueError)
        return self[(0,) * self.ndim].item()

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(np.copy(self), order)

    @property
    def device(self) -> str:
        return self.whole.device

    def trimmed(self, capacity: Shape | None = None) -> Tracer:
        """A padded copy, of which only its own length is ever computed."""
        axes = tuple(axis for axis, run in enumerate(self.runs) if run)
        runs = [
            run and run._replace(capacity=size, start=run.start if size <= self.whole.shape[axis] else lift(run.start))
            for axis, (run, size) in enumerate(zip(self.runs, capacity or capacities(self.dimensions)))
        ]
        padded, lengths = node_of(Ragged(self.whole, runs).padded()), [length_node(run) for run in runs if run]
        return from_node(context.current().graph.add(ops.Trim(axes), padded, *lengths))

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
    if not any(runs):
        return padded
    cell_of(whole := lift(padded)).is_padded = True
    return Ragged(whole, runs)


def dimension_for(length: Any) -> Dimension:
    """An axis of that length, which isn't negative. If nothing bounds it, it is given room."""
    if type(length) is not Tracer or known_value(length, at_any_cost=True) is not None:
        return as_size(length)
    bound = integers.greatest(form_of(length := traced_integer(length)))
    if sizes.example(bound) > LARGEST_CAPACITY:
        bound = room_for(length, user_line())
    return clamped(length, sizes.largest(bound, 0))


def clamped(length: Any, capacity: int) -> Run:
    """This shows its range, and makes it safe to go on with after a failed check."""
    if not proves_at_most(0, length := integer(length)):
        length = np.maximum(length, 0)
    return prefix(length if proves_at_most(length, capacity) else np.minimum(length, capacity), capacity)


def room_for(length: Any, place: object, least: int = 0) -> int:
    trace = context.current()
    if not trace.outside or modes.current.get().exports:
        raise DataDependentError("a length that depends on data, and has no bound, can't be exported.")
    room, outgrown = trace.outside.room(place, least)
    op = ops.Raise("a length has outgrown its room", MemoryError, trace.graph.line, outgrown)
    trace.graph.add(op, node_of(np.less_equal(lift(length), room)), _node(length))
    return room


def takes(*functions: Any, tracers_too: bool = False) -> Callable[[dispatch.Function], dispatch.Function]:
    def register(implementation: dispatch.Function) -> dispatch.Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return dispatch.implements(*functions)(implementation) if tracers_too else implementation

    return register


def as_array(x: Any) -> Any:
    return x if type(x) is Ragged else lift(x)


def steps_of(dimension: Dimension) -> Any:
    """Its `arange`."""
    return with_dimensions(from_node(context.current().graph.add(ops.Iota(*capacities([dimension])))), [dimension])


def padded_of(x: Any) -> Any:
    return x.padded() if type(x) is Ragged else x


def dimensions_of(x: Any) -> list[Dimension]:
    return x.dimensions if type(x) is Ragged else list(x.shape if type(x) is Tracer else np.shape(x))


def capacities(dimensions: Sequence[Dimension]) -> Shape:
    return tuple(each.capacity if isinstance(each, Run) else each for each in dimensions)


def _node(x: Integer) -> Node:
    return node_of(converted(x, I64))


def length_node(run: Run) -> Node:
    """One node for lengths that are always equal, so that the planner can tell."""
    return context.current().first_equal(_node(run.length))


def indices_of(extents: Shape, runs: Sequence[Run | None], leading: Sequence[Node] = ()) -> list[Node]:
    """Index arrays of one shape: `leading`, and then one for each axis up to the last with a run."""
    count = max(axis for axis, run in enumerate(runs) if run) + 1
    vectors = []
    for extent, run in zip(extents[:count], runs):
        operands = [_node(run.start), _node(run.step), length_node(run)] if run else []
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
            length, graph = length_node(run), context.current().graph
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
        return prefix(a.length, sizes.smallest(a.capacity, b.capacity), is_usually_full)
    return prefix(
        np.where(a.length == 1, b.length, a.length)[()], sizes.largest(a.capacity, b.capacity), is_usually_full
    )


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
        return run._replace(
            capacity=capacity, start=run.start if sizes.always_at_most(capacity, run.capacity) else lift(run.start)
        )
    stretches = lift(run.length == 1) & may_stretch
    fits = lift(run.length == _length(wanted)) | stretches
    check(fits, "operands could not be broadcast together: their lengths differ", ValueError)
    step = np.where(stretches, 0, run.step)[()] if may_stretch else run.step
    return Run(lift(run.start), step, np.where(fits, _length(wanted), 0)[()], capacity)


def without_hazards(padded: Any, dimensions: Sequence[Dimension], is_checked: bool) -> Any:
    """With ones for padding, if a check would see it or a derivative would spread its NaNs."""
    if not is_checked and not (context.current().orders and dtypes.kind(padded.dtype) == "f"):
        return padded
    mask = live_mask(dimensions)
    return padded if mask is None else np.where(mask, padded, padded.dtype.type(1))
