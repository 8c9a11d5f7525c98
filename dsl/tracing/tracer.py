"""The stand-in for an array: a strided view of a cell, whose contents are a node of the graph.

Writing through any view gives the cell a new node, so mutation is recorded as pure updates. The
strides are the ones that NumPy would give, since they decide what is a view and what is a copy.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import I64, DType
from fusee.ir.errors import ShapeError, TracedValueError, UnsupportedError
from fusee.ir.graph import Node, Type
from fusee.ir.layout import Layout, NDArray, Shape, contiguous, inverse, memory_order
from fusee.ir.source import library_call, package_of, user_line
from fusee.methods import ArrayMethods, Flat
from fusee.tracing import context, dispatch
from fusee.tracing.context import Trace
from fusee.tracing.scalars import Scalar, replayed


class Cell:
    __slots__ = ("trace", "node", "is_argument", "is_pinned")

    def __init__(self, trace: Trace, node: Node, is_argument: bool = False, is_pinned: bool = False) -> None:
        self.trace, self.node, self.is_argument, self.is_pinned = trace, node, is_argument, is_pinned


class PartCell(Cell):
    """The real or the imaginary parts of a complex cell. Reads and writes go through to that one."""

    __slots__ = ("whole", "part", "_seen")

    def __init__(self, whole: Cell, part: str) -> None:
        self.trace, self.is_argument, self.whole, self.part = whole.trace, False, whole, part
        self.is_pinned = False
        self._seen = whole.node, self._of(part)

    def _of(self, part: str) -> Node:
        return self.trace.graph.add(build.elementwise(part), self.whole.node)

    @property
    def node(self) -> Node:
        if self._seen[0] is not self.whole.node:
            self._seen = self.whole.node, self._of(self.part)
        return self._seen[1]

    @node.setter
    def node(self, value: Node) -> None:
        parts = (value, self._of("imag")) if self.part == "real" else (self._of("real"), value)
        layout = contiguous(value.shape)
        Tracer(self.whole, layout)._write(self.trace.graph.add(build.elementwise("complex"), *parts), layout)


class Pick(NamedTuple):
    """An axis that was indexed by a scalar known only when the program runs."""

    place: Scalar | Tracer
    extent: int
    stride: int


class Tracer(ArrayMethods):
    __slots__ = (
        "_cell", "_layout", "_picks", "dtype", "_writeable", "_is_scalar", "_is_weak", "_is_truth", "_is_argument"
    )  # fmt: skip
    __array_priority__ = 100
    _is_argument: bool  # set only on those that the function was called with

    def __init__(self, cell: Cell, layout: Layout, picks: tuple[Pick, ...] = (), writeable: bool = True) -> None:
        self._cell, self._layout, self._picks, self._writeable = cell, layout, picks, writeable
        self.dtype = cell.node.dtype
        self._is_scalar = False  # it stands for a NumPy scalar, which is immutable, rather than a 0-d array
        self._is_weak = False  # it stands for a Python scalar, which takes the type of the array that it meets
        self._is_truth = False  # it stands for a Python bool, which is an int in arithmetic with Python scalars

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `isinstance` in the user's code, one that stands for a scalar is that scalar."""
        if not self._is_scalar or package_of(sys._getframe(1)) in ("fusee", "numpy", "functools"):
            return Tracer
        return type(self.dtype.type(0).item()) if self._is_weak else self.dtype.type

    def _require_trace(self) -> None:
        if not self._cell.trace.is_open or not context.active_trace():
            raise context.escaped(self._cell.node.line)

    def _viewed(self, layout: Layout, writeable: bool = True) -> Tracer:
        source = from_node(self._node()) if self._is_scalar else self
        if source is not self:
            layout = layout._replace(offset=0)
        return Tracer(source._cell, layout, source._picks, self._writeable and writeable)

    def _window(self, layout: Layout) -> tuple[Layout, list[Node]]:
        """`layout` with the picked axes put back in front, and their indices."""
        extents, strides = [pick.extent for pick in self._picks], [pick.stride for pick in self._picks]
        whole = Layout((*extents, *layout.shape), (*strides, *layout.strides), layout.offset)
        return whole.canonical(), [converted(pick.place, I64)._node() for pick in self._picks]

    def _node(self, layout: Layout | None = None) -> Node:
        """What it holds now, or what another `layout` of its cell does."""
        cell, layout = self._cell, layout or self._layout
        self._require_trace()
        if type(cell) is Cell and not self._picks and cell.trace is context.active_trace():
            if layout == contiguous(cell.node.shape):  # no node is added, so the user's line needn't be found
                return cell.node
        trace = context.current()
        base = trace.adopt(cell.node, cell.trace)
        if not self._picks:
            return build.view(trace.graph, base, layout)
        window, indices = self._window(layout)
        return trace.graph.add(ops.Gather(window), base, *indices)

    def _write(self, value: Node, layout: Layout, indices: Sequence[Node] = (), combine: str | None = None) -> None:
        """Updates the window `layout` of its cell, whose leading axes `indices` pick along."""
        cell, trace = self._cell, context.current()
        if self._is_scalar:
            raise TypeError(f"'numpy.{self.dtype.name}' object does not support item assignment")
        if not self._writeable:
            raise ValueError("assignment destination is read-only")
        if cell.trace is not trace:
            trace.adopt(cell.node, cell.trace)
            raise UnsupportedError(
                "a function passed to control flow or to a transformation writes into an array from outside it. "
                "Pass the array in, as an operand or in the carry, and return it."
            )
        graph = trace.graph
        if cell.is_pinned and cell.node.device and value.device not in (None, cell.node.device):
            value = graph.add(ops.Transfer(cell.node.device), value)
        if not (cell.is_argument or cell.is_pinned or indices or self._picks) and layout.is_whole(cell.node.shape):
            cell.node = graph.add(ops.Copy(), build.reshape(graph, value, cell.node.shape))
            return
        window, picked = self._window(layout)
        picked = [build.broadcast(graph, index, indices[0].shape) for index in picked] if indices else picked
        cell.node = graph.add(ops.Update(window, combine), cell.node, value, *picked, *indices)

    def _known(self) -> NDArray | None:
        """Its value, read-only, if that doesn't depend on an array argument."""
        node = self._node()
        value = context.current().value_of(node)
        if value is not None:
            value = value.view()
            value.flags.writeable = False
        return value

    def _pinned(self, purpose: str = "to call NumPy or Python on it") -> Any:
        value = self._known()
        if value is None:
            raise _unknown_value(self, purpose)
        return value.item() if self._is_weak else value[()] if self._is_scalar else value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(getattr(x, "_takes_over", False) for x in inputs if type(x) not in (Tracer, Scalar)):
            return NotImplemented
        self._require_trace()
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(kind, "_takes_over", False) for kind in types):
            return NotImplemented
        self._require_trace()
        return dispatch.call_function(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        self._require_trace()
        return dispatch.IMPLEMENTATIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch.IMPLEMENTATIONS[operator.setitem](self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        return np.array(
            self._pinned("to make an untraced NumPy array of it, or to index one with it"), dtype, copy=copy
        )

    def __bool__(self) -> bool:
        if self.size != 1:
            raise (
                ValueError(
                    "The truth value of an array with more than one element is ambiguous. Use np.where for each "
                    "element, fusee.cond with a.any() or a.all(), or fusee.device_assert."
                )
                if self.size < 1 or self._known() is not None
                else _unknown_value(self, "for a branch")
            )
        return bool(self._pinned("for a branch"))

    def __int__(self) -> int:
        return int(self._pinned("as an int"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._pinned("as a size or as an index into something untraced"))

    def __float__(self) -> float:
        return float(self._pinned("as a float"))

    def __complex__(self) -> complex:
        return complex(self._pinned("as a complex number"))

    def __hash__(self) -> int:  # type: ignore[override]
        if not self._is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._pinned("as a key"))

    def __repr__(self) -> str:
        return f"Traced<{Type(self.shape, self.dtype)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return dispatch.on_constants(getattr, f"ndarray.{name}", (self, name), {})

    def item(self, *position: Any) -> Any:
        if not position and self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        element = self[position] if len(position) > 1 else self.ravel()[position[0] if position else 0]
        known = element._known()
        return weak(element) if known is None else known.item()

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    @property
    def device(self) -> str:
        return self._cell.node.device or self._cell.trace.device

    @property
    def is_pinned(self) -> bool:
        return self._cell.is_pinned

    @property
    def flags(self) -> Any:
        c, f = self._is_contiguous(), self._is_contiguous(range(self.ndim)[::-1])
        return _Flags(c_contiguous=c, contiguous=c, f_contiguous=f, fortran=f, writeable=self._writeable)

    @property
    def strides(self) -> Shape:
        return tuple(stride * (2 if type(self._cell) is PartCell else 1) for stride in super().strides)

    def _is_contiguous(self, axes: Sequence[int] | None = None) -> bool:
        return super()._is_contiguous(axes) and (type(self._cell) is not PartCell or self.size < 2)

    def _reshape_in_place(self, layout: Layout) -> None:
        if getattr(self, "_is_argument", False):
            raise UnsupportedError("an argument's shape can't be set under jit. Write x = x.reshape(...).")
        self._layout = layout


class _Flags(SimpleNamespace):
    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())


def _rebinding(name: str) -> Any:
    """`s += 1` on a scalar makes a new one."""
    in_place, plain = getattr(ArrayMethods, f"__i{name}__"), getattr(Tracer, f"__{name}__")
    return lambda self, other: plain(self, other) if self._is_scalar else in_place(self, other)


def _keeping_weakness(name: str) -> Any:
    """Python's operators give Python scalars for Python scalars, while ufuncs don't."""
    method, is_logical = getattr(ArrayMethods, name), name.endswith(("and__", "or__", "invert__"))

    def operate(self: Tracer, *others: Any) -> Any:
        if not (self._is_weak or self._is_truth) or not all(is_weak(x) or _is_truth(x) for x in others):
            return method(self, *others)
        operands = [self, *others]
        if not (is_logical and all(map(_is_truth, operands))):
            operands = [weak(converted(x, I64)) if _is_truth(x) else x for x in operands]
        result = method(*operands)
        return result if result is NotImplemented else weak(result)

    return operate


def _is_truth(x: Any) -> bool:
    return x._is_truth if type(x) is Tracer else x.__class__ is bool


for _name in "neg pos abs invert lt le gt ge eq ne".split():
    setattr(Tracer, f"__{_name}__", _keeping_weakness(f"__{_name}__"))
for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    setattr(Tracer, f"__{_name}__", _keeping_weakness(f"__{_name}__"))
    setattr(Tracer, f"__r{_name}__", _keeping_weakness(f"__r{_name}__"))
    setattr(Tracer, f"__i{_name}__", _rebinding(_name))


def _unknown_value(x: Tracer, purpose: str) -> TracedValueError:
    line = user_line()
    if called := library_call():
        way_out, line = f"It is needed by {called[0]}, which can't be traced. Call that outside jit.", called[1]
    elif purpose == "for a branch" and line and line.text.startswith("assert"):
        way_out = 'Write fusee.device_assert(condition, "message") instead of assert.'
    elif purpose == "for a branch":
        way_out = (
            "Use fusee.cond or np.where for an if, fusee.while_loop for a while, "
            "fusee.device_assert for an assert, and np.maximum for max()."
        )
    elif purpose in ("as an int", "as a float", "as a complex number"):
        way_out = (
            "Keep it as an array: astype changes its type. If it is being stored in a global array, or one computed "
            "from globals alone, wrap that in fusee.asarray. Import numpy and math at the top of the module."
        )
    else:
        way_out = (
            "A global array, or one computed from globals alone, is untraced: wrap it in fusee.asarray before indexing "
            "it, writing it or calling its methods. Wrap a list in np.array, and import numpy at the top of the module."
        )
    error = TracedValueError(
        f"Python needs the value of a traced {Type(x.shape, x.dtype)} {purpose}, "
        f"but that isn't known until the compiled program runs. {way_out}"
    )
    error.line = line
    return error


def from_node(node: Node, order: Sequence[int] | None = None, scalar: bool = False) -> Tracer:
    """A new array. Its axes lie in memory in `order`, which is the order that `node` has them in."""
    layout = contiguous(node.shape)
    result = Tracer(
        Cell(context.active_trace() or context.current(), node), layout.transpose(inverse(order)) if order else layout
    )
    result._is_scalar = scalar and not node.shape
    return result


def weak(x: Tracer) -> Tracer:
    """A 0-d array as the Python scalar of its kind."""
    kind = dtypes.kind(x.dtype)
    wide = {"b": dtypes.BOOL, "f": dtypes.F64, "c": dtypes.C128}.get(kind, I64)
    result = from_node(converted(x, wide)._node(), scalar=True)
    result._is_weak, result._is_truth = kind != "b", kind == "b"
    return result


def is_weak(x: Any) -> bool:
    return x._is_weak if type(x) is Tracer else x.__class__ in (int, float, complex)


def order_of(layouts: Sequence[Layout]) -> Shape | None:
    """The memory order for a result made from `layouts`, or None for C order."""
    if len(layouts[0].shape) < 2 or all(layout.is_contiguous for layout in layouts):
        return None
    order = memory_order(layouts)
    return None if order == tuple(range(len(order))) else order


def constant(value: NDArray) -> Tracer:
    """A frozen copy of an untraced array."""
    trace, dtype = context.current(), dtypes.supported(value.dtype)
    if value.size <= 64 and value.flags.c_contiguous:
        return from_node(trace.graph.add(ops.Constant(np.array(value, dtype))))
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    order = memory_order([Layout(distinct.shape, distinct.strides)])
    ordered = np.asarray(distinct.transpose(order), dtype, order="C")
    key = (value.__array_interface__["data"][0], value.shape, value.strides, value.dtype)
    known = trace.constants.get(key)
    if known is None or not np.array_equal(known.value.view(np.uint8), ordered.view(np.uint8)):
        known = trace.constants[key] = ops.Constant(ordered.copy())
    result = from_node(trace.graph.add(known), order)
    return result if distinct.shape == value.shape else result._viewed(result._layout.broadcast(value.shape), False)


def lift(value: Any) -> Tracer:
    """Anything that NumPy would make an array of, as a traced array."""
    kind = type(value)
    if kind is Tracer:
        return value
    if kind is Scalar:
        result = converted(value, dtypes.supported(np.result_type(value._value)))
    elif isinstance(value, (list, tuple)) and contains_traced(value):
        return dispatch.IMPLEMENTATIONS[np.array](value)
    elif kind is Flat:
        return value.copy()
    elif getattr(value, "_takes_over", False):
        raise dispatch.data_dependent()
    else:
        check_plain(value)
        result = constant(
            np.asarray(value.get() if hasattr(value, "__cupy_get_ndarray__") or kind.__module__ == "cupy" else value)
        )
    result._is_scalar = isinstance(value, (int, float, complex, np.generic))
    return result


def check_plain(value: Any) -> None:
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise UnsupportedError(
            f"{type(value).__name__} is not supported, since its operations differ from ndarray's. "
            "Pass np.asarray of it and, for a masked array, its mask as another argument."
        )


def contains_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(contains_traced, value))
    return type(value.base if type(value) is Flat else value) in (Tracer, Scalar)


def converted(value: Any, dtype: DType) -> Tracer:
    """`value` as `dtype`, without a copy if it has it. A Python int that doesn't fit raises, as in NumPy."""
    if type(value) is Scalar:
        trace = context.current()
        if dtype.kind == "c":
            parts = [converted(part, dtypes.real_part(dtype)) for part in (value.real, value.imag)]
            return elementwise("complex", *parts)
        number = trace.prologue.parameter(replayed(_itself, value)._number, dtype)
        return from_node(trace.graph.add(ops.Parameter(Type((), dtype), number)), scalar=True)
    if type(value) in (bool, int, float, complex):
        with np.errstate(all="ignore"):
            return from_node(context.current().graph.add(ops.Constant(np.array(value, dtype))), scalar=True)
    x = lift(value)
    if x.dtype == dtype:
        return x
    if 0 in x._layout.strides and x.size > 1:  # convert each distinct element once
        small = x._layout._replace(shape=tuple(n if s else 1 for n, s in zip(x.shape, x._layout.strides)))
        if small.shape != x.shape:
            result = converted(x._viewed(small), dtype)
            return result._viewed(result._layout.broadcast(x.shape), writeable=False)
    order = order_of([x._layout])
    node = x._node(x._layout.transpose(order) if order else None)
    return from_node(context.current().graph.add(ops.Cast(dtypes.supported(dtype)), node), order, x._is_scalar)


def _itself(value: Any) -> Any:
    return value


def broadcast_shape(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    if all(shape == longest or not shape for shape in shapes):
        return longest
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError as error:
        if "mismatch" not in str(error):  # the result would be too large
            raise
        listed = " ".join(str(shape).replace(" ", "") for shape in shapes)
        raise ShapeError(
            f"operands could not be broadcast together with shapes {listed}. "
            "Counted from the end, their lengths must be equal or 1: reshape one, or add an axis with None."
        ) from None


def elementwise(name: str, *operands: Tracer) -> Tracer:
    """A scalar function of operands that already have the dtypes that it takes."""
    shape = broadcast_shape(*[x._layout.shape for x in operands])
    layouts = [x._layout.broadcast(shape) if x._layout.shape else None for x in operands]
    order = order_of([layout for layout in layouts if layout]) if len(shape) > 1 else None
    nodes = [x._node(layout.transpose(order) if layout and order else layout) for x, layout in zip(operands, layouts)]
    return from_node(context.current().graph.add(build.elementwise(name), *nodes), order, scalar=True)


def copied(x: Tracer, order: Sequence[int] | None = None) -> Tracer:
    """A copy whose axes lie in memory in `order`, by default C order."""
    node = x._node(x._layout.transpose(order) if order else None)
    return from_node(context.current().graph.add(ops.Copy(), node), order)


dispatch.lift = lift
