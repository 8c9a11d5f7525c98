"""The array operations, one record each: type, reference, derivative and batching. Control flow is in `ir/control`."""

from fusee.ir.ops.elementwise import (
    Assert,
    Barrier,
    Cast,
    Copy,
    Elementwise,
    Length,
    Pack,
    Raise,
    Scale,
    StopGradient,
    Transfer,
    ValuedAs,
)
from fusee.ir.ops.extents import InRange, Live, Positions, Span, Trim
from fusee.ir.ops.library import Callback, Draw, Entry, Fourier, Library, Print, Result
from fusee.ir.ops.products import Dot, Join, Matmul, NestedDot
from fusee.ir.ops.reductions import Cumulative, Reduce, Total
from fusee.ir.ops.sources import Constant, Empty, Extent, Input, Iota, Parameter, Trip, Undefined
from fusee.ir.ops.windows import Concatenate, Gather, Part, Update, View

__all__ = [
    "Assert",
    "Barrier",
    "Callback",
    "Cast",
    "Concatenate",
    "Constant",
    "Copy",
    "Cumulative",
    "Dot",
    "Draw",
    "Elementwise",
    "Empty",
    "Entry",
    "Extent",
    "Fourier",
    "Gather",
    "InRange",
    "Input",
    "Iota",
    "Join",
    "Length",
    "Library",
    "Live",
    "Matmul",
    "NestedDot",
    "Pack",
    "Parameter",
    "Print",
    "Part",
    "Positions",
    "Raise",
    "Reduce",
    "Result",
    "Scale",
    "Span",
    "StopGradient",
    "Total",
    "Transfer",
    "Trim",
    "Trip",
    "Undefined",
    "Update",
    "ValuedAs",
    "View",
]
