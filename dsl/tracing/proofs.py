"""Proves facts about traced integers while tracing, so that a check can be left out or a length be fixed.

What depends on a scalar argument is settled by a guard: for `x[i]` with i in range(n), that n <= len(x).
"""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias

from fusee.ir import integers, ops
from fusee.ir.dtypes import I64
from fusee.ir.index import ZERO, Index
from fusee.ir.sizes import Size
from fusee.tracing import context
from fusee.tracing.operands import converted
from fusee.tracing.scalars import Scalar, answer, as_size, is_size
from fusee.tracing.tracer import Tracer, from_node, node_of

Integer: TypeAlias = int | Tracer  # a traced one is an int64 scalar


def integer(value: Any) -> Integer:
    if type(value) is Size or is_size(value):
        return as_size(value)
    return traced_integer(value) if type(value) in (Tracer, Scalar) else int(value)


def traced_integer(value: Any) -> Tracer:
    """It doesn't see later writes."""
    return from_node(node_of(converted(value, I64)), scalar=True)


def form_of(x: Integer) -> Index:
    """It equals the integer itself."""
    return context.current().integers.comparable(node_of(x)) if isinstance(x, Tracer) else ZERO + x


def distance(a: Integer, b: Integer) -> int | None:
    """b - a, if that is always the same, or would be but for wrapping around."""
    known = context.current().integers
    first, second = (known.form(node_of(x)) if isinstance(x, Tracer) else ZERO + x for x in (a, b))
    return None if (second - first).terms else (second - first).offset


def proves_at_most(a: Integer, b: Integer, slack: int = 0) -> bool:
    """Whether a <= b + slack."""
    excess = form_of(a) - form_of(b) - slack
    if excess.hi <= 0 or excess.lo > 0:
        return excess.hi <= 0
    ceilings = integers.ceilings(excess)
    if max(map(integers.example_of, ceilings)) > 0:
        return False
    trace = context.current()
    for ceiling in (each for each in ceilings if each.hi > 0):
        symbols, scales = zip(*integers.symbols_of(ceiling))
        values = [Scalar(trace, trace.prologue.source_of(symbol.node.op.number)) for symbol in symbols]
        answer(_is_not_positive, ceiling.offset, *itertools.chain(*zip(scales, values)))
    return True


def _is_not_positive(offset: int, *factors: int) -> bool:
    return offset + sum(scale * int(value) for scale, value in zip(factors[::2], factors[1::2])) <= 0


def in_range(index: Tracer, extent: int) -> Tracer:
    """The index, marked as needing no check. It must have been proved."""
    node = node_of(index)
    return from_node(context.current().graph.add(ops.InRange(extent), node), scalar=True)


def proved_index(index: Tracer, extent: int) -> Tracer | None:
    """The index counted from the start and marked, if it is always in bounds."""
    if not (proves_at_most(index, extent - 1) and proves_at_most(-extent, index)):
        return None
    if proves_at_most(0, index):
        return in_range(index, extent)
    return in_range(index + extent if proves_at_most(index, -1) else index + (index < 0) * extent, extent)
