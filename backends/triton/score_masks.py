"""Makes a softmax's mask cheap: to apply, and to search for the last term that any of a tile's rows keeps."""

from __future__ import annotations

import numpy as np

from fusee.backends.text import affine
from fusee.backends.triton.frame import FIRST, Frame
from fusee.ir.dtypes import BOOL, I64
from fusee.ir.index import ZERO, Index
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import INNER, Affine, Apply, Const, Expr, Guard, IndexValue, Peak
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.tiles import has_nested

_ORDERINGS = {"less": "<", "less_equal": "<="}
_JUNCTIONS = {"bitwise_and": "&", "bitwise_or": "|"}
_LARGEST_CONSTANT = 2**30  # a larger one would widen all the kernel's indices


def has_masked_scores(kernel: Kernel) -> bool:
    return any(isinstance(expr, Peak) and expr.args[1:] for expr in kernel.exprs)


def with_index_guards(kernel: Kernel) -> Kernel:
    """With comparisons of int64 positions as guards, which are narrower, and work out each side's part once."""
    if not has_nested(kernel):
        return kernel
    return kernel.replacing([x for x in kernel.exprs if isinstance(x, Apply) and x.args[0].dtype == I64], _by_indices)


def _by_indices(builder: Builder, call: Expr) -> Expr:
    """It must vary as it did, since a tile's sides are told from that."""
    rewritten = _rewritten(builder, call)
    return rewritten if rewritten.axes == call.axes else call


def _rewritten(builder: Builder, call: Expr) -> Expr:
    match call, [_as_index(arg) for arg in call.args]:
        case Apply(function="add"), [Index() as a, Index() as b]:
            return builder.index(a + b)
        case Apply(function="subtract"), [Index() as a, Index() as b]:
            return builder.index(a - b)
        case Apply(function="less"), [Index() as a, Index() as b]:
            return builder.guard(b - a - 1)
        case Apply(function="less_equal"), [Index() as a, Index() as b]:
            return builder.guard(b - a)
    return call


def _as_index(value: Expr) -> Index | None:
    if isinstance(value, Const) and abs(int(value.value)) < _LARGEST_CONSTANT:
        return ZERO + int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def separates(value: Expr, frame: Frame) -> bool:
    """Whether it can be bounded over a tile's rows without working it out for each row and term."""
    if FIRST not in frame.sides_along(value.axes):
        return True
    if value.dtype.kind in "iu" and not value.axes & INNER:
        return True
    match value:
        case Affine() | Guard():
            is_monotonic = True
        case Apply(args=[first, *_]) if first.dtype == BOOL:
            is_monotonic = value.function in (*_JUNCTIONS, "invert")
        case Apply():
            is_monotonic = value.function in _ORDERINGS
        case _:
            is_monotonic = False
    return is_monotonic and all(separates(arg, frame) for arg in value.args)


def bound(value: Expr, is_upper: bool, frame: Frame) -> str:
    """Over a tile's rows, of a value that `separates`. A condition's upper bound holds if it may hold for any."""
    if FIRST not in frame.sides_along(value.axes):
        return frame.operand(value)
    if value.dtype != BOOL and not value.axes & INNER:
        return _extreme(value, is_upper, frame)
    match value:
        case Affine():
            ends = [bound(x, is_upper == (by > 0), frame) for x, by in zip(value.args, value.scales)]
            return f"({affine(list(zip(ends, value.scales)), value.offset)})"
        case Guard(args=[index]):
            return f"({bound(index, is_upper, frame)} >= 0)"
        case Apply(function="invert", args=[condition]):
            return f"(~{bound(condition, not is_upper, frame)})"
        case Apply(args=[a, b]) if value.function in _ORDERINGS:
            return f"({bound(a, not is_upper, frame)} {_ORDERINGS[value.function]} {bound(b, is_upper, frame)})"
        case Apply(args=[a, b]):
            return f"({bound(a, is_upper, frame)} {_JUNCTIONS[value.function]} {bound(b, is_upper, frame)})"
    raise AssertionError(f"{value} does not separate")


def _extreme(of_rows: Expr, is_upper: bool, frame: Frame) -> str:
    text, limits = frame.operand(of_rows), np.iinfo(of_rows.dtype)
    if FIRST in frame.masks:
        idle = frame.constant(of_rows.dtype.type(limits.min if is_upper else limits.max))
        text = f"tl.where({frame.masks[FIRST]}, {text}, {idle})"
    return frame.fresh("v", f"tl.{'max' if is_upper else 'min'}({text})")
