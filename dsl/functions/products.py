"""Products of arrays. Matrix products of floats go to BLAS or cuBLAS; anything else is a fused sum of products."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusee.functions.shapes import broadcast_to, integers, moveaxis
from fusee.ir import dtypes, ops
from fusee.ir.dtypes import F32
from fusee.ir.errors import ShapeError
from fusee.tracing import context
from fusee.tracing.dispatch import implements, into
from fusee.tracing.operands import broadcast_shape, converted, lift
from fusee.tracing.tracer import Tracer, from_node, layout_of, node_of


def sum_of_products(a: Any, b: Any, axis: Any) -> Any:
    """Adds up in the operands' own dtype as BLAS does, except that halves are multiplied and added as float32."""
    dtype = np.result_type(a.dtype, b.dtype)
    working = F32 if dtypes.is_half(dtype) else dtype
    return converted(np.sum(converted(a, working) * converted(b, working), axis, working), dtype)


@implements(np.matmul, np.linalg.matmul)
def _matmul_ufunc(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tracer:
    """Unlike `dot`, the ufunc has no loop for bfloat16."""
    a, b = lift(x1), lift(x2)
    if dtype is None and any(dtypes.is_bfloat16(x.dtype) for x in (a, b)):
        dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[2]
    return matmul(a, b, dtype=dtype)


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
    working = F32 if dtypes.is_half(result_type) or result_type.kind == "b" else result_type  # the BLAS takes these
    a, b = (converted(converted(x, result_type), working) for x in (a, b))
    if a.ndim == b.ndim == 1:
        return converted(np.sum(a * b, dtype=working), result_type)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    tall = (math.prod(left.shape[:-1]), left.shape[-1])
    if batch and right.ndim == 2 and layout_of(left).reshape(tall):  # so the matrix's gradient is one product too
        product = matmul(left.reshape(tall), right).reshape(*left.shape[:-1], right.shape[-1])
    elif dtypes.is_inexact(working):
        nodes = [node_of(broadcast_to(x, batch + x.shape[-2:])) for x in (left, right)]
        product = from_node(context.current().graph.add(ops.Matmul(), *nodes))
    else:
        product = np.sum(left[..., None] * right[..., None, :, :], axis=-2, dtype=working)
    product = converted(product, result_type)
    return product[..., 0, :] if a.ndim == 1 else product[..., 0] if b.ndim == 1 else product


def _misaligned(name: str, a: Tracer, b: Tracer) -> ShapeError:
    return ShapeError(
        f"{name}: shapes {a.shape} and {b.shape} are not aligned. The summed axes must have equal lengths."
    )


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    left, right = lift(a), lift(b)
    if not isinstance(axes, (tuple, list)) and not np.ndim(axes):
        axes = range(-operator.index(axes), 0), range(operator.index(axes))
    of_left, of_right = (normalize_axis_tuple(integers(each), x.ndim) for each, x in zip(axes, (left, right)))
    summed = [left.shape[axis] for axis in of_left]
    if summed != [right.shape[axis] for axis in of_right]:
        raise _misaligned("tensordot", left, right)
    left, right = moveaxis(left, of_left, range(-len(summed), 0)), moveaxis(right, of_right, range(len(summed)))
    rows, columns, depth = left.shape[: left.ndim - len(summed)], right.shape[len(summed) :], math.prod(summed)
    left = left.reshape((math.prod(rows), depth) if rows else depth)
    right = right.reshape((depth, math.prod(columns)) if columns else depth)
    return matmul(left, right)[...].reshape(rows + columns)


def _contracted(name: str, a: Any, b: Any, axis_of_b: int) -> Any:
    """The sum over the last axis of `a` and one axis of `b`, or a plain product if either is a scalar."""
    left, right = lift(a), lift(b)
    if not (left.ndim and right.ndim):
        return left[...] * right[...]  # as arrays, since these functions know no weak scalars
    axis_of_b = max(axis_of_b, -right.ndim)
    if left.shape[-1] != right.shape[axis_of_b]:
        raise _misaligned(name, left, right)
    return tensordot(left, right, (-1, axis_of_b))[()]


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    return into(out, _contracted("dot", a, b, -2))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    return _contracted("inner", a, b, -1)


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return _contracted("vdot", lift(a).ravel().conj(), lift(b).ravel(), -1)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1, dtype: Any = None, keepdims: Any = False) -> Any:
    a, b = lift(x1), lift(x2)
    if not (a.ndim and b.ndim):
        raise ShapeError("vecdot: an operand does not have enough dimensions. Use * to multiply by a scalar.")
    left, right = (moveaxis(converted(x, np.dtype(dtype or x.dtype)), axis, -1) for x in (a, b))
    if left.shape[-1] != right.shape[-1]:
        raise _misaligned("vecdot", a, b)
    result = sum_of_products(left.conj(), right, -1)
    return np.expand_dims(result, axis) if keepdims else result


def _check_ranks(name: str, matrix: Tracer, vector: Tracer) -> None:
    if matrix.ndim < 2 or vector.ndim < 1:
        raise ShapeError(f"{name}: an operand does not have enough dimensions. It takes matrices and vectors.")


def matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tracer:
    _check_ranks("matvec", lift(x1), lift(x2))
    return matmul(x1, lift(x2)[..., None], dtype=dtype)[..., 0]


def vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Tracer:
    _check_ranks("vecmat", lift(x2), lift(x1))
    return matmul(lift(x1).conj()[..., None, :], x2, dtype=dtype)[..., 0, :]


if hasattr(np, "matvec"):  # from NumPy 2.2
    implements(np.matvec)(matvec)
    implements(np.vecmat)(vecmat)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(lift(a).ravel()[:, None], lift(b).ravel(), out=out)


@implements(np.linalg.outer)
def outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    a, b = lift(x1), lift(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"linalg.outer takes two vectors, not shapes {a.shape} and {b.shape}. Use np.outer.")
    return outer(a, b)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    left, right = lift(a), lift(b)
    rank = max(left.ndim, right.ndim)
    blocks, block = ((1,) * (rank - x.ndim) + x.shape for x in (left, right))
    left = left.reshape([extent for n in blocks for extent in (n, 1)])
    right = right.reshape([extent for n in block for extent in (1, n)])
    return (left * right).reshape([m * n for m, n in zip(blocks, block)])[()]


@implements(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    left, right = moveaxis(lift(a), axisa, 0), moveaxis(lift(b), axisb, 0)
    if not {len(left), len(right)} <= {2, 3}:
        raise ShapeError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    np.cross(np.zeros(len(left)), np.zeros(len(right)))  # NumPy deprecates vectors in the plane, and 2.5 refuses them
    dtype = np.result_type(left.dtype, right.dtype)
    u, v = (list(converted(x, dtype)) for x in (left, right))

    def component(i: int, j: int) -> Any:
        """A vector in the plane has no third element, so the terms that need it are left out."""
        if j >= len(v) or i >= len(u):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    if len(u) == len(v) == 2:
        return np.copy(component(0, 1))
    return moveaxis(np.stack([component(1, 2), component(2, 0), component(0, 1)], axis=-1), -1, axisc)


@implements(np.linalg.cross)
def cross_in_space(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    a, b = lift(x1), lift(x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ShapeError(f"linalg.cross takes vectors of length 3, not {a.shape[axis]} and {b.shape[axis]}.")
    return cross(a, b, axis=axis)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    chain = list(map(lift, arrays))
    if len(chain) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(chain) > 2 and (any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}):
        raise np.linalg.LinAlgError("multi_dot takes matrices, and vectors only at its ends")
    sizes = [
        math.prod(chain[0].shape[:-1]),
        *(math.prod(x.shape[:1]) for x in chain[1:]),
        math.prod(chain[-1].shape[1:]),
    ]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications for a part of the chain, and where to split it to get them."""
        costs = (
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop], cut)
            for cut in range(start + 1, stop)
        )
        return min(costs, default=(0, start))

    def product(start: int, stop: int) -> Any:
        cut = cheapest(start, stop)[1]
        return chain[start] if stop - start == 1 else dot(product(start, cut), product(cut, stop))

    return into(out, product(0, len(chain)))
