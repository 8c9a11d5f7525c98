"""The matrix product, and the forms that planning gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusee.ir import build
from fusee.ir.dtypes import F32, U16, U32, DType
from fusee.ir.graph import Cotangents, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Layout


class BlasOrder(NamedTuple):
    is_transposed: bool
    leading_dimension: int


def blas_order(layout: Layout) -> BlasOrder | None:
    """How a BLAS sees the last two axes, if it can."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return BlasOrder(False, down if rows > 1 else columns)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return BlasOrder(True, across if columns > 1 else rows)
    return None


@dataclass(frozen=True)
class Matmul(Op):
    """[..., m, k] by [..., k, n], with equal leading axes and a dtype that BLAS has."""

    runs_alone = is_library = shares_copies = is_made_whole = True

    def takes_window(self, layout: Layout) -> bool:
        return blas_order(layout) is not None

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        self.require(a.dtype == b.dtype and a.dtype.char in "fdFD", "dtypes don't suit")
        self.require(len(a.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1], "shapes don't suit")
        return Type((*a.shape[:-1], b.shape[-1]), a.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.matmul(*inputs)

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        (a, b), (da, db) = out.inputs, tangents
        changes = [graph.add(self, x, y) for x, y in ((da, b), (a, db)) if x and y]
        return changes[0] if len(changes) == 1 else build.apply(graph, "add", *changes)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        (a, b), result = operands, build.Term(graph, cotangent)
        if isinstance(b, Node):
            return [(result @ build.Term(graph, b).mT).node, None]
        return [None, (build.Term(graph, a).mT @ result).node]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        a, b = (build.Term(graph, x) for x in inputs)
        if len(a.node.shape) > 3 or all(mapped):
            return (a @ b).node
        # Against one shared matrix, a stack is one taller product.
        stack, shared = (a, b) if mapped[0] else (b.mT, a.mT)
        size, rows, inner = stack.node.shape
        product = graph.add(
            self, build.reshape(graph, stack.node, (size * rows, inner)), build.unmapped(graph, shared.node)
        )
        result = build.Term(graph, build.reshape(graph, product, (size, rows, product.shape[1])))
        return (result if mapped[0] else result.mT).node


@dataclass(frozen=True)
class Dot(Op):
    """A `Matmul` that a kernel computes, in `dtype`. Its operands may be narrower. Only planning adds it."""

    dtype: DType
    stored_because = "it is a matrix product"
    is_made_whole = True

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        self.require(len(a.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1], "shapes don't suit")
        return Type((*a.shape[:-1], b.shape[-1]), self.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.matmul(*(x.astype(self.dtype) for x in inputs))


@dataclass(frozen=True)
class NestedDot(Dot):
    """Each kernel that reduces it, or what is computed from it, computes it again."""

    stored_because = ""


@dataclass(frozen=True)
class Join(Op):
    """join(high, middle, low): a float32 from the bits of three bfloat16s. Only planning adds it.

    They add up to it times `SCALE`, which keeps the lowest bit of any float32 within their range. If it is too large
    for that, or not finite, `high` is a NaN and the others are its own bits.
    """

    SCALE: ClassVar[float] = 2.0**16
    NAN: ClassVar[int] = 0x7FC0
    is_pointwise = is_never_stored = True

    def infer(self, *inputs: Node) -> Type:
        self.require(all(x.type == (inputs[0].shape, U16) for x in inputs), "operands differ in type")
        return Type(inputs[0].shape, F32)

    def evaluate(self, *inputs: Any) -> Any:
        high, middle, low = (x.astype(U32) << 16 for x in inputs)
        total = high.view(F32) + middle.view(F32) + low.view(F32)
        return np.where(inputs[0] == self.NAN, (middle | low >> 16).view(F32), total / F32.type(self.SCALE))
