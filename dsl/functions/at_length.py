"""Any other function of an array of run-time length is a step that calls NumPy on the host, which `explain` names.

Tracing it at two capacities shows its results' types, and which of their axes follow the lengths.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusee import modes
from fusee.functions.fallback import map_nested
from fusee.functions.ragged import FUNCTIONS, Ragged, UnknownLength, capacities, clamped, dimensions_of, with_dimensions
from fusee.functions.slices import Run
from fusee.ir import build, dtypes, ops, sizes
from fusee.ir.dtypes import I64
from fusee.ir.errors import DataDependentError
from fusee.ir.graph import Type
from fusee.tracing import context, dispatch
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar, specialised
from fusee.tracing.tracer import Tracer, as_read_only, cell_of, from_node, is_python_number, is_scalar, node_of, weak

GROWTH = 12  # between the two capacities: it keeps them divisible by whatever they may have to be


class _Place:
    """Of a traced operand, in the arguments that the program keeps."""

    def __init__(self, x: Any) -> None:
        self.axes = [axis for axis, each in enumerate(dimensions_of(x)) if isinstance(each, Run)]
        self.restore = "item" if type(x) is Tracer and is_python_number(x) else "copy" if not x.ndim else "view"

    def taken_from(self, arrays: Iterator[Any]) -> Any:
        array, lengths = next(arrays), {axis: next(arrays) for axis in self.axes}
        return getattr(array[tuple(slice(lengths.get(axis)) for axis in range(array.ndim))], self.restore)()


def _leaves(thing: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, thing)
    return found


def _trial(function: Any, call: Any, extra: int) -> tuple[Any, bool]:
    """Its result for arrays that are `extra` longer than their capacities, and whether that is a view of one."""
    blanks = []

    def blank(x: Any) -> Any:
        if type(x) is not Ragged:
            return x
        shape = tuple(each.capacity + extra if isinstance(each, Run) else each for each in x.dimensions)
        blanks.append(from_node(context.current().graph.add(ops.Input(Type(shape, x.dtype)))))
        return blanks[-1]

    with context.current().region().active():
        result = dispatch.call_function(function, *map_nested(blank, call))
    cells = list(map(cell_of, blanks))
    return result, any(type(x) is Tracer and cell_of(x) in cells for x in _leaves(result))


def _run(function: Any, call: Any, foreseen: Sequence[Sequence[tuple[int, bool]]], *arrays: Any) -> list[Any]:
    remaining = iter(arrays)
    args, kwargs = map_nested(lambda x: x.taken_from(remaining) if type(x) is _Place else x, call)
    results = list(map(np.asarray, _leaves(function(*args, **kwargs))))
    for result, shape in zip(results, foreseen):
        if result.ndim != len(shape) or any(not is_open and n != m for n, (m, is_open) in zip(result.shape, shape)):
            raise DataDependentError(
                f"np.{function.__name__} gave the shape {result.shape}, which jit couldn't foresee."
            )
    return [*results, *(np.int64(n) for result in results for n in result.shape)]


def _at_length(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], refusal: UnknownLength) -> Any:
    call, trace = (tuple(args), dict(kwargs)), context.current()
    if modes.current.get().exports or kwargs.get("out") is not None:
        raise refusal
    (model, is_view), (larger, _) = _trial(function, call, 0), _trial(function, call, GROWTH)
    firsts, seconds = _leaves(model), _leaves(larger)
    if len(firsts) != len(seconds) or not all(type(x) in (Tracer, Ragged) for x in firsts):
        raise refusal
    if trace.orders and any(dtypes.is_inexact(x.dtype) for x in firsts):
        raise DataDependentError(f"np.{function.__name__} has no derivative for an array whose length depends on data.")
    forms = [_form(a, b) for a, b in zip(firsts, seconds)]
    operands = [node for x in _leaves(call) if type(x) in (Tracer, Ragged) for node in _nodes(x)]
    kept = map_nested(
        lambda x: _Place(x) if type(x) in (Tracer, Ragged) else specialised(x) if type(x) is Scalar else x, call
    )
    types = [Type(tuple(extent for extent, _ in form), x.dtype) for form, x in zip(forms, firsts)]
    foreseen = [[(sizes.example(n), is_open or sizes.is_open(n)) for n, is_open in form] for form in forms]
    run = functools.partial(_run, function, kept, foreseen)
    op = ops.Callback(
        f"{function.__name__} at its run-time length", (), (*types, *[Type((), I64)] * sum(map(len, forms))), run
    )
    results = build.call(context.current().graph, op, *operands)
    lengths, values = iter(results[len(types) :]), []
    for node, form, x in zip(results, forms, firsts):
        dimensions = [
            clamped(from_node(n, scalar=True), size) if is_open else size for (size, is_open), n in zip(form, lengths)
        ]
        whole = from_node(node, scalar=type(x) is Tracer and is_scalar(x))
        whole = weak(whole) if type(x) is Tracer and is_python_number(x) else as_read_only(whole) if is_view else whole
        values.append(with_dimensions(whole, dimensions))
    remaining = iter(values)
    return map_nested(lambda _: next(remaining), model)


def _form(a: Any, b: Any) -> list[tuple[int, bool]]:
    """Each axis's capacity, and whether its length varies."""
    first, second = dimensions_of(a), dimensions_of(b)
    return [
        (size, isinstance(own, Run) or not sizes.always_equal(size, other))
        for own, size, other in zip(first, capacities(first), capacities(second), strict=True)
    ]


def _nodes(x: Any) -> list[Any]:
    if type(x) is Tracer:
        return [node_of(x)]
    return [node_of(x.trimmed()), *(node_of(lift(run.length)) for run in x.runs if run)]


FUNCTIONS[UnknownLength] = _at_length
