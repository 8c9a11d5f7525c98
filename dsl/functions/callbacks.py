"""Steps that call Python on the host: for any ufunc that isn't fused, and for `pure_callback`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.graph import Type
from fusee.tracing import context, dispatch
from fusee.tracing.operands import broadcast_shape, lift
from fusee.tracing.tracer import Tracer, from_node, is_weak, node_of


def on_host(
    name: str, function: Callable[..., Sequence[Any]], operands: Sequence[Any], types: Sequence[Type], **more: Any
) -> list[Tracer]:
    """`function` takes NumPy arrays, and gives a sequence of results. `more` are fields of `ops.Callback`."""
    op = ops.Callback(name, (), tuple(types), function, **more)
    nodes = [node_of(lift(x)) for x in operands or [0]]
    return [from_node(node, scalar=True) for node in build.call(context.current().graph, op, *nodes)]


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A trial on ones tells its results' types."""
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "at" or options.get("where", True) is not True or len(options.get("out", ())) > 1:
        raise dispatch.unsupported(f"the ufunc {name}")
    keywords = {key: value for key, value in options.items() if key != "out"}
    operands, weak = list(map(lift, inputs)), list(map(is_weak, inputs))
    is_elementwise = method == "__call__" and not ufunc.signature

    def run(*arrays: Any) -> Sequence[Any]:
        given = [x.item() if is_number and not x.ndim else x for x, is_number in zip(arrays, weak)]
        results = getattr(ufunc, method)(*given, **keywords)
        return results if isinstance(results, tuple) else [results]

    shapes = [(1,) * x.ndim if is_elementwise else tuple(map(int, x.shape)) for x in operands]
    with np.errstate(all="ignore"):
        trials = list(map(np.asarray, run(*(np.ones(shape, x.dtype) for shape, x in zip(shapes, operands)))))
    whole = broadcast_shape(*(x.shape for x in operands)) if is_elementwise else None
    types = [Type(x.shape if whole is None else whole, dtypes.supported(x.dtype)) for x in trials]
    results = on_host(name, run, operands, types)
    return tuple(results) if results[1:] else dispatch.into(options.get("out"), results[0])
