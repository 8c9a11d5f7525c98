"""The stand-in for an array: a strided view of a cell.

The strides are the ones that NumPy would give, since they decide what is a view and what is a copy. To the user's code
it must have only ndarray's attributes, so the rest of fusee reaches it through the functions after the class.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusee.ir import build, dtypes
from fusee.ir.dtypes import I64, DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Node, Type
from fusee.ir.layout import Layout, NDArray, Shape, contiguous, inverse, memory_order
from fusee.ir.sizes import Size
from fusee.ir.source import Line, is_library, package_of
from fusee.tracing import context, dispatch
from fusee.tracing.advice import Purpose, unknown_value
from fusee.tracing.cells import BitsCell, Cell, DerivedCell, PartCell, Pick, with_picked_axes
from fusee.tracing.methods import ArrayMethods
from fusee.tracing.scalars import NUMBERS, Scalar, for_user


class _StandsFor(enum.Enum):
    ARRAY = enum.auto()
    NUMPY_SCALAR = enum.auto()  # which is immutable, unlike a 0-d array
    PYTHON_NUMBER = enum.auto()  # which is weak: it takes the type of the array that it meets
    PYTHON_BOOL = enum.auto()  # which is an int in arithmetic with Python numbers


_ARRAY, _NUMPY_SCALAR, _PYTHON_NUMBER, _PYTHON_BOOL = _StandsFor


class Case(NamedTuple):
    """What a number is on some paths, when it has another dtype on others. See `frontend/kinds.py`."""

    holds: Any
    value: Any


class Tracer(ArrayMethods, dispatch.Traced):
    __slots__ = ("_cell", "_layout", "_picks", "dtype", "_writeable", "_stands_for", "_is_argument", "_cases")
    __array_priority__ = 100

    def __init__(self, cell: Cell, layout: Layout, picks: tuple[Pick, ...] = (), writeable: bool = True) -> None:
        self._cell, self._layout, self._picks, self._writeable = cell, layout, picks, writeable
        self.dtype = cell.node.dtype
        self._stands_for = _ARRAY
        self._is_argument = False  # it stands for the very array that came from outside
        self._cases: Sequence[Case] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` sees. An installed package must not take an array for NumPy's, and hand it to C."""
        caller = sys._getframe(1)
        if package_of(caller) in ("fusee", "numpy", "functools"):
            return Tracer
        return scalar_type(self) or (Tracer if is_library(caller.f_globals.get("__name__")) else np.ndarray)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(getattr(x, "_takes_over", False) for x in inputs if type(x) not in (Tracer, Scalar, Size)):
            return NotImplemented
        self._cell.require_trace()
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(kind, "_takes_over", False) for kind in types):
            return NotImplemented
        self._cell.require_trace()
        return dispatch.call_function(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        self._cell.require_trace()
        return dispatch.IMPLEMENTATIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch.IMPLEMENTATIONS[operator.setitem](self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        return np.array(concrete(self, Purpose.ARRAY), dtype, copy=copy)

    def __bool__(self) -> bool:
        if self.size == 0 or (self.size > 1 and known_value(self) is not None):
            raise ValueError(
                "The truth value of an array with more than one element is ambiguous. Use np.where for each "
                "element, or a.any() or a.all()."
            )
        return bool(concrete(self, Purpose.BRANCH))

    def __int__(self) -> int:
        return int(concrete(self, Purpose.INT))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(concrete(self, Purpose.INDEX))

    def __float__(self) -> float:
        return float(concrete(self, Purpose.FLOAT))

    def __complex__(self) -> complex:
        return complex(concrete(self, Purpose.COMPLEX))

    def __hash__(self) -> int:  # type: ignore[override]
        if not is_scalar(self):
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(concrete(self, Purpose.KEY))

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
        known = known_value(element)
        return weak(element) if known is None else known.item()

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    @property
    def shape(self) -> Shape:
        shape = self._layout.shape
        return for_user(shape) if Size in map(type, shape) and _is_read_by_user() else shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        ArrayMethods.shape.fset(self, shape)  # type: ignore[attr-defined]

    @property
    def size(self) -> int:
        size = self._layout.size
        return for_user(size) if type(size) is Size and _is_read_by_user() else size

    @property
    def nbytes(self) -> int:
        return int(self.dtype.itemsize) * for_user(self._layout.size)

    @property
    def device(self) -> str:
        return self._cell.node.device or self._cell.trace.device

    @property
    def is_pinned(self) -> bool:
        return self._cell.is_pinned

    @property
    def flags(self) -> Any:
        c, f = self._is_contiguous(), self._is_contiguous(range(self.ndim)[::-1])
        return _Flags(self, c, c, f, f)

    @property
    def strides(self) -> Shape:
        return for_user(tuple(stride * (2 if is_part(self) else 1) for stride in super().strides))

    def _is_contiguous(self, axes: Sequence[int] | None = None) -> bool:
        return super()._is_contiguous(axes) and (not is_part(self) or self.size < 2)

    def _reshape_in_place(self, layout: Layout) -> None:
        if self._is_argument:
            raise UnsupportedError(
                "the shape of an array from outside can't be set under jit. Write x = x.reshape(...)."
            )
        self._layout = layout


def _is_read_by_user() -> bool:
    caller = sys._getframe(2)
    return package_of(caller) != "fusee" or "RAISES_AS_PYTHON" in caller.f_globals


@dataclass(frozen=True)
class _Flags:
    _array: Tracer
    c_contiguous: bool
    contiguous: bool
    f_contiguous: bool
    fortran: bool

    @property
    def writeable(self) -> bool:
        cell = self._array._cell.holder
        return self._array._writeable and (not cell.trace.outside or cell.trace.outside.is_writeable(cell))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name.lower())


# Making one


def from_node(node: Node, order: Sequence[int] | None = None, scalar: bool = False) -> Tracer:
    """A new array. Its axes lie in memory in `order`, which is the order that `node` has them in."""
    layout, trace = contiguous(node.shape), context.active_trace() or context.current()
    result = Tracer(Cell(trace, node), layout.transpose(inverse(order)) if order else layout)
    return as_scalar(result, scalar and not node.shape)


def argument(cell: Cell, layout: Layout, scalar: type | None) -> Tracer:
    """What the function is called with. With `scalar`, it stands for a number of that type."""
    result = Tracer(cell, layout)
    result._is_argument = True
    if scalar:
        cell.is_mutable = False
        result._stands_for = _PYTHON_NUMBER if scalar in (int, float) else _NUMPY_SCALAR
    return result


def weak(x: Tracer) -> Tracer:
    """A 0-d array as the Python scalar of its kind."""
    kind, node = dtypes.kind(x.dtype), node_of(x)
    wide = {"b": dtypes.BOOL, "f": dtypes.F64, "c": dtypes.C128}.get(kind, I64)
    result = from_node(node if node.dtype == wide else build.cast(context.current().graph, node, wide), scalar=True)
    result._stands_for = _PYTHON_BOOL if kind == "b" else _PYTHON_NUMBER
    return result


def as_scalar(fresh: Tracer, scalar: bool) -> Tracer:
    """Says whether a new result stands for a NumPy scalar."""
    fresh._stands_for, fresh._cell.is_mutable = _NUMPY_SCALAR if scalar else _ARRAY, not scalar
    return fresh


def with_cases(x: Tracer, cases: Sequence[Case]) -> Tracer:
    result = Tracer(x._cell, x._layout, x._picks)
    result._stands_for, result._cases = x._stands_for, cases
    return result


def as_read_only(fresh: Tracer) -> Tracer:
    fresh._writeable = False
    return fresh


def viewed(x: Tracer, layout: Layout, writeable: bool = True, picks: Sequence[Pick] = ()) -> Tracer:
    """Another view of the same memory, with any further `picks`. A scalar has no memory to share, and is copied."""
    if is_scalar(x):
        return Tracer(from_node(node_of(x))._cell, layout._replace(offset=0), (), x._writeable and writeable)
    return Tracer(x._cell, layout, (*x._picks, *picks), x._writeable and writeable)


def part_of(x: Tracer, part: str) -> Tracer:
    """A view of the "real" or the "imag" parts of a complex array."""
    x._cell.require_trace()
    return Tracer(PartCell(x._cell, part), x._layout, x._picks, x._writeable)


def bits_of(x: Tracer, dtype: DType) -> Tracer:
    """A view with another dtype of the same size."""
    x._cell.require_trace()
    x._cell.node_in(context.current())
    return Tracer(BitsCell(x._cell, dtype), x._layout, x._picks, x._writeable)


def underlying(x: Tracer) -> Tracer:
    """What `part_of` or `bits_of` made it from."""
    assert isinstance(x._cell, DerivedCell)
    return Tracer(x._cell.whole, x._layout, x._picks, x._writeable)


def forked(x: Tracer) -> Tracer | None:
    """A second cell with the same node, if `x` is all of its own. The planner may then update it in place."""
    if x._picks or x.size != x._cell.node.size or x._layout.may_repeat:
        return None
    trace = context.current()
    return Tracer(Cell(trace, x._cell.node_in(trace)), x._layout)


# Reading and writing


def node_of(x: Tracer, order: Sequence[int] | None = None) -> Node:
    """What it holds now, with its axes in `order`."""
    return x._cell.read(x._layout.transpose(order) if order else x._layout, x._picks)


def node_at(x: Tracer, layout: Layout) -> Node:
    """What another layout of its memory holds now."""
    return x._cell.read(layout, x._picks)


def gather(x: Tracer, indices: Sequence[Node]) -> Node:
    """What `indices`, which have one shape, pick along its leading axes."""
    return x._cell.read(x._layout, x._picks, indices)


def write(
    x: Tracer, value: Node, indices: Sequence[Node] = (), combine: str | None = None, unique: bool = False
) -> None:
    """Sets its elements, or those that `indices` pick along its leading axes."""
    refuse_scalar_target(x)
    if not x._writeable:
        raise ValueError("assignment destination is read-only")
    x._cell.write(value, x._layout, x._picks, indices, combine, unique)


def refuse_scalar_target(x: Tracer) -> None:
    if is_scalar(x):
        raise TypeError(f"'numpy.{x.dtype.name}' object does not support item assignment")


def known_value(x: Tracer, at_any_cost: bool = False) -> NDArray | None:
    """Its value, read-only, if that doesn't depend on data."""
    node = node_of(x)
    value = context.current().value_of(node, at_any_cost)
    if value is not None:
        value = value.view()
        value.flags.writeable = False
    return value


def concrete(x: Tracer, purpose: Purpose) -> Any:
    """The array or the scalar that it stands for. It raises if that isn't known."""
    value = known_value(x, at_any_cost=True)
    if value is None:
        raise unknown_value(Type(x.shape, x.dtype), purpose)
    if is_python_number(x):
        return value.item()
    return value[()] if is_scalar(x) else value


# Asking about one


def cases_of(x: Any) -> Sequence[Case]:
    return x._cases if type(x) is Tracer else ()


def has_several_dtypes(x: Any) -> bool:
    return len({np.result_type(_sample(case.value)) for case in cases_of(x)}) > 1


def by_case(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls it in a branch for each type that the operands may have."""
    return dispatch.IMPLEMENTATIONS[by_case](function, *operands)


def integer_case(x: Any, error: Exception) -> Any:
    """For an index, which may be a float on some paths: `best = math.inf`, and later an int."""

    def only_integer(value: Any) -> Any:
        if np.result_type(value).kind not in "biu":
            raise error
        return value

    return by_case(only_integer, x) if cases_of(x) and x.dtype.kind not in "biu" else x


def cell_of(x: Tracer) -> Cell:
    return x._cell


def cells_of(x: Tracer) -> list[Cell]:
    """Its memory, and the cells that hold its traced indices."""
    return [x._cell.holder, *(pick.place for pick in x._picks if isinstance(pick.place, Cell))]


def reach_of(x: Tracer) -> tuple[int, int]:
    """The first and the last element of its cell that it may show."""
    return with_picked_axes(x._layout, x._picks).bounds


def layout_of(x: Tracer) -> Layout:
    return x._layout


def picks_of(x: Tracer) -> tuple[Pick, ...]:
    return x._picks


def origin_line(x: Tracer) -> Line | None:
    return x._cell.node.line


def is_writeable(x: Tracer) -> bool:
    return x._writeable


def is_part(x: Tracer) -> bool:
    return type(x._cell) is PartCell


def stays_in_cell(x: Tracer) -> bool:
    lowest, highest = reach_of(x)
    return not x.size or 0 <= lowest <= highest < x._cell.node.size


def is_scalar(x: Tracer) -> bool:
    return x._stands_for is not _ARRAY


def is_weak(x: Any) -> bool:
    return x._stands_for is _PYTHON_NUMBER if type(x) is Tracer else x.__class__ in (int, float, complex)


def is_python_number(x: Tracer) -> bool:
    return x._stands_for in (_PYTHON_NUMBER, _PYTHON_BOOL)


def scalar_type(x: Tracer) -> type | None:
    if not is_scalar(x):
        return None
    return type(x.dtype.type(0).item()) if is_python_number(x) else x.dtype.type


def order_of(*arrays: Tracer) -> Shape | None:
    """The memory order for a result made from `arrays`, or None for C order."""
    return order_of_layouts([x._layout for x in arrays])


def order_of_layouts(layouts: Sequence[Layout]) -> Shape | None:
    if len(layouts[0].shape) < 2 or all(layout.is_contiguous for layout in layouts):
        return None
    order = memory_order(layouts)
    return None if order == tuple(range(len(order))) else order


# Operators, where scalars differ from arrays


def _rebinding(name: str) -> Any:
    """`s += 1` on a scalar makes a new one."""
    in_place, plain = getattr(ArrayMethods, f"__i{name}__"), getattr(Tracer, f"__{name}__")
    return lambda self, other: plain(self, other) if is_scalar(self) else in_place(self, other)


def _keeping_weakness(name: str) -> Any:
    """Python's operators give Python scalars for Python scalars, while ufuncs don't."""
    method, is_logical = getattr(ArrayMethods, name), name.endswith(("and__", "or__"))

    def operate(self: Tracer, *others: Any) -> Any:
        if self._stands_for is _ARRAY:
            return method(self, *others)
        operands = [self, *others]
        if any(map(cases_of, operands)) and _has_dtype_by_case(operands):
            return by_case(_as_operator(name), *operands)
        if not all(is_weak(x) or _is_python_bool(x) for x in operands):
            return _pythons_on_some_paths(name, operands, method(*operands))
        is_own_not = name == "__invert__" and package_of(sys._getframe(1)) == "fusee"  # Python's ~True is -2
        if not ((is_logical or is_own_not) and all(map(_is_python_bool, operands))):
            operands = [_as_int(x) if _is_python_bool(x) else x for x in operands]
        if others and name[2:-2] not in _COMPARISONS:
            _check_if_pythons(name, *operands)
        result = method(*operands)
        return result if result is NotImplemented else weak(result)

    return operate


def _pythons_on_some_paths(name: str, operands: Sequence[Any], result: Any) -> Any:
    """After `s = 0.0` and a loop of `s += x[i]`, `s / n` is Python's division only if the loop added nothing."""
    cases = [[Case(True, x)] if is_weak(x) else [case for case in cases_of(x) if is_weak(case.value)] for x in operands]
    if not all(cases) or name[2:-2] in _COMPARISONS or type(result) is not Tracer:
        return result
    flags = [functools.reduce(np.logical_or, [case.holds for case in each]) for each in cases]
    holds = functools.reduce(np.logical_and, [flag for flag in flags if flag is not True])
    if name.endswith(("div__", "mod__", "pow__")) or (result.dtype.kind == "i" and name.endswith(("mul__", "shift__"))):
        by_case(functools.partial(_check_if_pythons, name), *operands)
    return with_cases(result, [Case(holds, weak(result)), Case(np.logical_not(holds), result)])


def _check_if_pythons(name: str, *operands: Any) -> None:
    if all(map(is_weak, operands)):
        is_flipped = name[3:-2] in _ARITHMETIC
        check_operands(name[2 + is_flipped : -2], *operands[:: -1 if is_flipped else 1])


def _has_dtype_by_case(operands: Sequence[Any]) -> bool:
    if not all(is_scalar(x) if type(x) is Tracer else isinstance(x, NUMBERS) for x in operands):
        return False
    samples = [[_sample(x), *(_sample(case.value) for case in cases_of(x))] for x in operands]
    return len(set(itertools.starmap(np.result_type, itertools.product(*samples)))) > 1


def _sample(number: Any) -> Any:
    return ((type(number) is Tracer and scalar_type(number)) or number.__class__)(0)


def _as_operator(name: str) -> Callable[..., Any]:
    if name[3:-2] in _ARITHMETIC:
        return lambda a, b: getattr(operator, f"__{name[3:]}")(b, a)
    return getattr(operator, name)


def check_operands(operation: str, a: Any, b: Any) -> None:
    """For Python numbers, which raise where NumPy's don't."""
    dispatch.IMPLEMENTATIONS[check_operands](operation, a, b)


def check_holds(dtype: DType, number: Tracer) -> None:
    """For a number that NumPy would only convert to an integer type that has room for it."""
    dispatch.IMPLEMENTATIONS[check_holds](dtype, number)


def _is_python_bool(x: Any) -> bool:
    return x._stands_for is _PYTHON_BOOL if type(x) is Tracer else x.__class__ is bool


def _as_int(truth: Any) -> Any:
    if type(truth) is not Tracer:
        return +truth
    return weak(from_node(build.cast(context.current().graph, node_of(truth), I64)))


_COMPARISONS = "lt le gt ge eq ne".split()
_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
for _name in ["neg", "pos", "abs", "invert", *_COMPARISONS]:
    setattr(Tracer, f"__{_name}__", _keeping_weakness(f"__{_name}__"))
for _name in _ARITHMETIC:
    setattr(Tracer, f"__{_name}__", _keeping_weakness(f"__{_name}__"))
    setattr(Tracer, f"__r{_name}__", _keeping_weakness(f"__r{_name}__"))
    setattr(Tracer, f"__i{_name}__", _rebinding(_name))
