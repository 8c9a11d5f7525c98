"""For functions whose best formula for the value is a poor one for the slope."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import Tracer, from_node, is_scalar, node_of


def frozen(x: Any) -> Any:
    """The same, as a constant to every derivative."""
    x = lift(x)
    return from_node(context.current().graph.add(ops.StopGradient(), node_of(x)), scalar=is_scalar(x))


def with_slope_of(value: Any, smooth: Callable[[], Any]) -> Any:
    """`value`, with the derivatives of `smooth()`, which is traced only under a derivative."""
    if not context.current().orders:
        return value
    other = np.broadcast_to(converted(smooth(), value.dtype), value.shape)
    return from_node(
        context.current().graph.add(ops.ValuedAs(), node_of(value), node_of(other)), scalar=is_scalar(value)
    )


def flat_at_zero(root: Callable[[Any], Any], total: Any) -> Any:
    """A root of a sum of powers, whose slope at the kink is zero."""
    if not context.current().orders or type(total) is not Tracer:
        return root(total)
    return np.where(total == 0, 0, root(np.where(total == 0, 1, total)))[()]
