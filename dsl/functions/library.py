"""Steps that NumPy runs on the CPU and CuPy on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusee.ir import build, ops
from fusee.ir.dtypes import DType
from fusee.ir.graph import Type
from fusee.ir.layout import Shape
from fusee.tracing import context
from fusee.tracing.tracer import Tracer, from_node, node_of


def call(path: str, operands: Sequence[Tracer], results: Sequence[tuple[Shape, DType]], **options: Any) -> list[Any]:
    """The results of the function at `path`. Both libraries must accept these options and the operands' dtypes."""
    op = ops.Library(path, tuple(options.items()), tuple(Type(tuple(shape), dtype) for shape, dtype in results))
    nodes = [node_of(x) for x in operands]
    return [from_node(node, scalar=True) for node in build.call(context.current().graph, op, *nodes)]


def runs_in_numpy(x: Tracer) -> bool:
    """Whether a step on `x` may rely on what NumPy does and CuPy doesn't."""
    return x.device == "cpu"
