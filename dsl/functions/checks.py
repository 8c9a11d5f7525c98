"""Assertions that NumPy's functions make on their operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.ir.dtypes import I64
from fusee.tracing import context
from fusee.tracing.operands import converted
from fusee.tracing.proofs import proved_index
from fusee.tracing.tracer import Tracer, node_of


def check(
    condition: Tracer, message: str, error: type[Exception], value: Tracer | None = None, live: Tracer | None = None
) -> None:
    """Records an assertion, on the `live` elements. A failure reports `value`, which isn't zero, or the position."""
    nodes = [node_of(condition if live is None else np.where(live, condition, True))]
    if value is not None:
        nodes.append(node_of(converted(value, I64)))
    graph = context.current().graph
    graph.add(ops.Assert(message, error, graph.line), *nodes)


def checked_index(index: Tracer, axis: int, extent: int, live: Any = None) -> Tracer:
    """Only the `live` elements of an array are checked: all for None, and none for False."""
    index = converted(index, I64)
    if live is False and index.ndim:
        return index
    if extent == 0 and index.size:
        message = f"an index is out of bounds for axis {axis} with size 0"
        if live is None or not index.ndim:
            raise IndexError(message)
        check(np.logical_not(live), message, IndexError)  # it can't report the index, which may be zero
        return index
    if not index.ndim and context.current().is_in_loop and (proved := proved_index(index, extent)) is not None:
        return proved
    inside = (index >= -extent) & (index < extent)
    message = f"index {{}} is out of bounds for axis {axis} with size {extent}"
    check(inside, message, IndexError, index, live if index.ndim else None)
    return index
