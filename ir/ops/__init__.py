"""The array operations, one record each: type, reference, derivative and batching. Control flow is in `ir/control`."""

from fusee.ir.ops.elementwise import Assert, Barrier, Cast, Copy, Elementwise, Length, Pack, StopGradient, Transfer
from fusee.ir.ops.extents import InRange, Live, Span
from fusee.ir.ops.library import Entry, Library, Print, Result
from fusee.ir.ops.products import Matmul
from fusee.ir.ops.reductions import Cumulative, Reduce
from fusee.ir.ops.sources import Constant, Empty, Input, Iota, Parameter, Trip
from fusee.ir.ops.windows import Concatenate, Gather, Part, Update, View

__all__ = [
    "Assert",
    "Barrier",
    "Cast",
    "Concatenate",
    "Constant",
    "Copy",
    "Cumulative",
    "Elementwise",
    "Empty",
    "Entry",
    "Gather",
    "InRange",
    "Input",
    "Iota",
    "Length",
    "Library",
    "Live",
    "Matmul",
    "Pack",
    "Parameter",
    "Print",
    "Part",
    "Reduce",
    "Result",
    "Span",
    "StopGradient",
    "Transfer",
    "Trip",
    "Update",
    "View",
]
