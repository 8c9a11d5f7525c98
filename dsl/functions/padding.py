"""`np.pad`, as a concatenation of borders along each axis in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.functions.assigning import check_stored
from fusee.functions.grids import linspace
from fusee.functions.shapes import axis_of, broadcast_to, concatenate, copy, flip, integers, makes, narrow, ndim, shape
from fusee.ir.errors import ShapeError
from fusee.ir.layout import Shape
from fusee.tracing import dispatch
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}

# Each mode's one keyword, and its default.
_OPTIONS: dict[str, tuple[str, Any]] = {"constant": ("constant_values", 0), "linear_ramp": ("end_values", 0)}
_OPTIONS |= dict.fromkeys(_STATISTICS, ("stat_length", None))
_OPTIONS |= dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even"))
_OPTIONS |= dict.fromkeys(("empty", "edge", "wrap"), ("", 0))


def pairs(value: Any, count: int) -> list[tuple[Any, Any]]:
    """A (before, after) for each of `count` axes, from any form that `pad` takes."""
    if value is None or isinstance(value, str) or not ndim(value):
        return [(value, value)] * count
    rows = list(value) if all(map(ndim, value)) else [value]
    if len(rows) not in (1, count) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"cannot pad {count} axes with a value of shape {shape(value)}. Give a pair for each axis.")
    return [(row[0], row[-1]) for row in rows] * (count // len(rows) if rows else 0)


def _statistic(x: Tracer, axis: int, mode: str, length: Any, at_end: bool) -> Tracer:
    extent = x.shape[axis]
    length = extent if length is None else min(int(length), extent)
    if length < 0:
        raise ValueError("index can't contain negative values")
    start = extent - length if at_end else 0
    value = _STATISTICS[mode](narrow(x, axis, start, start + length), axis, keepdims=True)
    return converted(np.round(value) if x.dtype.kind in "iu" else value, x.dtype)


def _reflected(x: Tracer, axis: int, widths: Shape, mode: str, is_odd: bool) -> list[Any]:
    extent, skip, (before, after) = x.shape[axis], int(mode == "reflect"), widths
    if max(widths) > extent - skip:  # it wraps more than once
        if is_odd:
            raise dispatch.unsupported("np.pad with reflect_type='odd' and a border wider than the array")
        places = np.pad(np.arange(extent), widths, mode)
        return [np.take(x, places[:before], axis), np.take(x, places[before + extent :], axis)]
    if mode == "wrap":
        return [narrow(x, axis, extent - before, extent), narrow(x, axis, 0, after)]
    parts = [flip(narrow(x, axis, at, at + w), axis) for at, w in ((skip, before), (extent - skip - after, after))]
    return [converted(2 * edge - part, x.dtype) for edge, part in zip(_edges(x, axis), parts)] if is_odd else parts


def _edges(x: Tracer, axis: int) -> list[Tracer]:
    return [narrow(x, axis, start, start + 1) for start in (0, x.shape[axis] - 1)]


def _borders(x: Tracer, axis: int, widths: Shape, mode: str, values: Sequence[Any]) -> list[Tracer]:
    if mode in ("constant", "empty"):
        numbers = [lift(value)[...][()] for value in values]
        for number in numbers:
            check_stored(number, x.dtype)
        parts = [converted(number, x.dtype) for number in numbers]
    elif x.shape[axis] == 0:
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
    elif mode in _STATISTICS:
        parts = [_statistic(x, axis, mode, length, at_end) for length, at_end in zip(values, (False, True))]
    elif mode == "edge":
        parts = _edges(x, axis)
    elif mode == "linear_ramp":
        before, after = (
            linspace(lift(value), edge.squeeze(axis), width, False, dtype=x.dtype, axis=axis)
            for value, edge, width in zip(values, _edges(x, axis), widths)
        )
        parts = [before, flip(after, axis)]
    else:
        parts = _reflected(x, axis, widths, mode, values[0] == "odd")
    return [broadcast_to(part, (*x.shape[:axis], width, *x.shape[axis + 1 :])) for part, width in zip(parts, widths)]


@makes(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    x = lift(array)
    if callable(mode):
        return dispatch.on_constants(np.pad, "np.pad with a function as its mode", (x, pad_width, mode), options)
    if mode not in _OPTIONS:
        raise ValueError(f"mode {mode!r} is not supported. Use one of {', '.join(_OPTIONS)}.")
    option = options.pop(*_OPTIONS[mode])
    if options:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {set(options)}")
    if isinstance(pad_width, dict):
        chosen = {axis_of(axis, x.ndim): pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [chosen.get(axis, (0, 0)) for axis in range(x.ndim)]
    result = copy(x)
    for axis, (pair, values) in enumerate(zip(pairs(pad_width, x.ndim), pairs(option, x.ndim))):
        widths = integers(pair)
        if min(widths) < 0:
            raise ValueError("index can't contain negative values")
        if any(widths):
            before, after = _borders(result, axis, widths, mode, values)
            result = concatenate([before, result, after], axis)
    return result
