"""Works out a slice whose bounds are traced, as Python would, leaving out the cases that can be ruled out."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from fusee.functions.checks import check
from fusee.ir import integers, sizes
from fusee.ir.dtypes import U64
from fusee.ir.sizes import Size
from fusee.tracing.proofs import Integer, distance, form_of, integer, proves_at_most
from fusee.tracing.scalars import Scalar, as_size, is_size
from fusee.tracing.tracer import Tracer, integer_case


class Run(NamedTuple):
    """The elements that a slice takes along one axis."""

    start: Integer
    step: Integer
    length: Integer
    capacity: int  # that the length never exceeds
    is_usually_full: bool = False  # only the end of the array makes it shorter, as for x[k : k + 3]

    @property
    def is_prefix(self) -> bool:
        return type(self.start) is type(self.step) is int and (self.start, self.step) == (0, 1)


def prefix(length: Integer, capacity: int, is_usually_full: bool = False) -> Run:
    return Run(0, 1, length, capacity, is_usually_full)


def resolve(entry: slice, extent: Integer, capacity: int) -> Run:
    """`capacity` bounds the extent."""
    start, stop = (None if bound is None else _bound(bound) for bound in (entry.start, entry.stop))
    step = 1 if entry.step is None else _bound(entry.step) if type(entry.step) is Tracer else operator.index(entry.step)
    if isinstance(step, Tracer) and not proves_at_most(1, step):
        return _either_way(start, stop, step, extent, capacity)
    if not isinstance(step, Tracer) and not step:
        raise ValueError("slice step cannot be zero")
    is_forward = isinstance(step, Tracer) or step > 0
    first, last = _ends(start, stop, extent, is_forward)
    reach = _at_least(last - first if is_forward else first - last, 0)
    most = sizes.largest(
        0, sizes.smallest(capacity, integers.greatest(form_of(reach)))
    )  # in a loop that never runs, it can be less
    if isinstance(step, Tracer):
        return Run(first, step, _steps(reach, step), most)
    asked = None if start is None or stop is None else distance(start, stop) if is_forward else distance(stop, start)
    if is_usual := asked is not None and 0 <= asked <= capacity:
        most = min(most, asked or 0)
    fixed = distance(0, reach)
    return Run(
        first, step, _steps(reach if fixed is None else max(fixed, 0), abs(step)), _steps(most, abs(step)), is_usual
    )


def _bound(value: Any) -> Integer:
    refusal = TypeError("slice indices must be integers or None or have an __index__ method")
    value = integer_case(value, refusal)
    if type(value) is Size or is_size(value):
        return as_size(value)
    if type(value) not in (Tracer, Scalar):
        return max(-integers.MOST, min(operator.index(value), integers.MOST))
    if np.ndim(value) or np.result_type(value).kind not in "biu":
        raise refusal
    return integer(np.minimum(value, U64.type(integers.MOST)) if np.result_type(value) == U64 else value)


def _ends(start: Integer | None, stop: Integer | None, extent: Integer, is_forward: bool) -> tuple[Integer, Integer]:
    lowest, highest = (0, extent) if is_forward else (-1, extent - 1)
    defaults = (lowest, highest) if is_forward else (highest, lowest)
    first, last = (
        default if bound is None else _clamped(bound, extent, lowest, highest)
        for bound, default in zip((start, stop), defaults)
    )
    return first, last


def _clamped(bound: Integer, extent: Integer, lowest: int, highest: Integer) -> Integer:
    if proves_at_most(0, bound):
        return _at_most(bound, highest)
    from_end = _at_least(bound + extent, lowest)
    if proves_at_most(bound, -1):
        return from_end
    # The outer limits change nothing, and show the range.
    return _at_least(_at_most(np.where(bound < 0, from_end, bound)[()], highest), lowest)


def _at_most(x: Integer, limit: Integer) -> Any:
    return x if proves_at_most(x, limit) else limit if proves_at_most(limit, x) else _extreme(np.minimum, x, limit)


def _at_least(x: Integer, limit: Integer) -> Any:
    return x if proves_at_most(limit, x) else limit if proves_at_most(x, limit) else _extreme(np.maximum, x, limit)


def _extreme(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return (
        ufunc(a, b)
        if Tracer in (type(a), type(b))
        else (sizes.smallest if ufunc is np.minimum else sizes.largest)(a, b)
    )


def _steps(reach: Any, step: Any) -> Any:
    """How many steps start within `reach`, which isn't negative."""
    return reach if type(step) is int and step == 1 else -(-reach // step)


def _either_way(start: Integer | None, stop: Integer | None, step: Tracer, extent: Integer, capacity: int) -> Run:
    check(step != 0, "slice step cannot be zero", ValueError)
    forward, backward = _ends(start, stop, extent, True), _ends(start, stop, extent, False)
    first, last = (np.where(step > 0, *ends)[()] for ends in zip(forward, backward))
    length = np.where(step == 0, 0, np.maximum(-((first - last) // np.where(step == 0, 1, step)), 0))[()]
    return Run(first, step, length, capacity)
