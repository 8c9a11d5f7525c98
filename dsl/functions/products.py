"""Matrix products. Floats go to BLAS or cuBLAS; anything else is a fused sum of products."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.shapes import broadcast_to
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import F32
from fusee.ir.errors import ShapeError
from fusee.tracing import context
from fusee.tracing.dispatch import implements
from fusee.tracing.tracer import Tracer, broadcast_shape, converted, from_node, lift


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tracer:
    a, b = lift(x1), lift(x2)
    if not (a.ndim and b.ndim):
        raise ShapeError("matmul: an operand does not have enough dimensions. Use * to multiply by a scalar.")
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ShapeError(
            f"matmul: shapes {a.shape} and {b.shape} have a mismatch in their core dimension. "
            "The last axis of the first must match the second to last of the second: transpose one, or swap them."
        )
    result_type = dtypes.supported(np.result_type(a.dtype, b.dtype) if dtype is None else dtype)
    working = F32 if dtypes.is_half(result_type) else result_type
    a, b = (converted(converted(x, result_type), working) for x in (a, b))
    if a.ndim == b.ndim == 1:
        return converted(np.sum(a * b, dtype=working), result_type)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    if dtypes.is_inexact(working):
        nodes = [broadcast_to(x, batch + x.shape[-2:])._node() for x in (left, right)]
        product = from_node(context.current().graph.add(ops.Matmul(), *nodes))
    else:
        product = np.sum(left[..., None] * right[..., None, :, :], axis=-2, dtype=working)
    product = converted(product, result_type)
    return product[..., 0, :] if a.ndim == 1 else product[..., 0] if b.ndim == 1 else product
