"""The array operations, one record each. Control flow is in `control.py`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.errors import DeviceAssertionError, FuseeError, located
from fusee.ir.graph import NOTHING, Node, Op, Type
from fusee.ir.layout import Layout, NDArray, Shape
from fusee.ir.scalar import REDUCTIONS, ScalarFunction
from fusee.ir.source import Line


class Source(Op):
    """An op with no operands."""

    type: Type

    def infer(self, *inputs: Node) -> Type:
        self.require(not inputs, "takes no operands")
        return self.type


@dataclass(frozen=True, eq=False)
class Input(Source):
    type: Type
    device: str | None = None
    label: str = ""
    aligned: bool = True  # to 16 bytes
    pure = False

    def place(self, *inputs: Node) -> str | None:
        return self.device

    def describe(self) -> str:
        return f"input {self.label!r}" if self.label else "input"


@dataclass(frozen=True)
class Parameter(Source):
    """A scalar that each call passes by value."""

    type: Type
    number: int

    def describe(self) -> str:
        return f"parameter {self.number}"


class Constant(Source):
    """Takes over `value`, which nobody may change afterwards."""

    def __init__(self, value: Any) -> None:
        self.value: NDArray = np.asarray(value, order="C")
        self.type = Type(self.value.shape, self.value.dtype)
        # By bits, so that 0.0 and -0.0 differ and a NaN equals itself. Large values go by identity.
        self._key = (self.type, self.value.tobytes() if self.value.nbytes <= 1 << 16 else id(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def evaluate(self, *inputs: Any) -> Any:
        return self.value

    def describe(self) -> str:
        return f"constant {self.value.tolist()}" if self.value.size <= 8 else "constant [...]"


@dataclass(frozen=True)
class Empty(Source):
    """Memory that the user left uninitialised. If `filled`, it holds `dtypes.poison`."""

    type: Type
    filled: bool = False
    pure = False

    def evaluate(self, *inputs: Any) -> Any:
        shape, dtype = self.type
        return np.full(shape, dtypes.poison(dtype) if self.filled else 0, dtype)

    def describe(self) -> str:
        return "empty filled" if self.filled else "empty"


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    length: int

    def infer(self, *inputs: Node) -> Type:
        return Type((self.length,), I64)

    def evaluate(self, *inputs: Any) -> Any:
        return np.arange(self.length, dtype=I64)


@dataclass(frozen=True)
class Elementwise(Op):
    """A scalar function of operands of one dtype. Each has the result's shape or no axes."""

    function: ScalarFunction

    @property
    def name(self) -> str:
        return self.function.name

    def infer(self, *inputs: Node) -> Type:
        function, dtype = self.function, inputs[-1].dtype
        shape = max([node.shape for node in inputs], key=len)
        self.require(len(inputs) == function.arity and dtypes.kind(dtype) in function.kinds, "operands don't suit")
        for position, node in enumerate(inputs):
            wanted = BOOL if position == 0 and function.name == "where" else dtype
            self.require(node.dtype == wanted and node.shape in ((), shape), "operands differ in type")
        return Type(shape, function.result(dtype))

    def evaluate(self, *inputs: Any) -> Any:
        return self.function.reference(*inputs)


@dataclass(frozen=True)
class Cast(Op):
    """Converts values as `astype` does, or with `bits`, reads the same bits as another dtype."""

    dtype: DType
    bits: bool = False

    def infer(self, *inputs: Node) -> Type:
        self.require(not self.bits or inputs[0].dtype.itemsize == self.dtype.itemsize, "sizes differ")
        return Type(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return inputs[0].view(self.dtype) if self.bits else inputs[0].astype(self.dtype)

    def describe(self) -> str:
        return "bitcast" if self.bits else "cast"


@dataclass(frozen=True)
class Copy(Op):
    """The same value. It marks where NumPy made a copy, and so where keeping one costs the least."""

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]


class Windowed(Op):
    """An op on a strided window of its first operand.

    Index operands, all int64 and of one shape, pick along the window's leading axes, and that
    shape replaces those axes. Negative indices count from the end. Checking them is a separate
    `Assert`: out of range, a read gives some element and a write is dropped.
    """

    layout: Layout

    def window_shape(self, base: Node, indices: Sequence[Node]) -> Shape:
        lowest, highest = self.layout.bounds
        self.require(self.layout.size == 0 or 0 <= lowest <= highest < base.size, "the window is out of bounds")
        self.require(all(index.type == (indices[0].shape, I64) for index in indices), "indices differ in type")
        return (indices[0].shape if indices else ()) + self.layout.shape[len(indices) :]

    def in_range(self, indices: Sequence[NDArray]) -> Any:
        return np.all([(-n <= index) & (index < n) for index, n in zip(indices, self.layout.shape)], axis=0)

    def describe(self) -> str:
        shape, strides, offset = self.layout
        return f"{self.name} shape={shape} strides={strides} offset={offset}"


@dataclass(frozen=True)
class View(Windowed):
    """Any mix of slicing, transposing, reshaping and broadcasting."""

    layout: Layout

    def infer(self, *inputs: Node) -> Type:
        return Type(self.window_shape(inputs[0], ()), inputs[0].dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return self.layout.of(np.asarray(inputs[0], order="C"))


@dataclass(frozen=True)
class Gather(Windowed):
    """gather(base, *indices)"""

    layout: Layout

    def infer(self, *inputs: Node) -> Type:
        return Type(self.window_shape(inputs[0], inputs[1:]), inputs[0].dtype)

    def evaluate(self, *inputs: Any) -> Any:
        base, *indices = inputs
        valid = self.in_range(indices)
        return self.layout.of(np.asarray(base, order="C"))[tuple(np.where(valid, index, 0) for index in indices)]


@dataclass(frozen=True)
class Update(Windowed):
    """update(base, value, *indices): `base` with its window replaced by, or combined with, `value`.

    With indices it is a scatter. Where they repeat, the last value wins or all are combined.
    """

    layout: Layout
    combine: str | None = None
    unique: bool = False  # the indices are known not to repeat

    def infer(self, *inputs: Node) -> Type:
        base, value, *indices = inputs
        self.require(value.type == (self.window_shape(base, indices), base.dtype), "the value doesn't fit")
        self.require(self.combine is None or (indices and self.combine in REDUCTIONS), "can't combine")
        return base.type

    def evaluate(self, *inputs: Any) -> Any:
        base, value, *indices = inputs
        result = np.array(base, order="C")
        window = self.layout.of(result)
        if not indices:
            window[...] = value
            return result
        valid = self.in_range(indices)
        chosen = tuple(index[valid] for index in indices)
        if self.combine:
            getattr(np, self.combine).at(window, chosen, value[valid])
        else:
            window[chosen] = value[valid]
        return result

    def describe(self) -> str:
        return super().describe() + (f" combine={self.combine}" if self.combine else "")


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def infer(self, *inputs: Node) -> Type:
        axis, first = self.axis, inputs[0]
        others = {(node.shape[:axis], node.shape[axis + 1 :], node.dtype) for node in inputs}
        self.require(len(others) == 1 and axis < len(first.shape), "operands differ in type")
        length = sum(node.shape[axis] for node in inputs)
        return Type((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.concatenate(inputs, self.axis)

    def describe(self) -> str:
        return f"concatenate axis={self.axis}"


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, in any order, and drops those axes."""

    combine: str
    axes: Shape

    def infer(self, *inputs: Node) -> Type:
        (x,) = inputs
        self.require(self.combine in REDUCTIONS and all(0 <= a < len(x.shape) for a in self.axes), "bad parameters")
        return Type(tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes), x.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        (x,) = inputs
        # NumPy sums pairwise only along the innermost axis.
        wide = np.result_type(x, np.float64) if self.combine == "add" and x.dtype.kind in "fc" else x.dtype
        initial = dtypes.identity(self.combine, wide)
        return getattr(np, self.combine).reduce(x, self.axes, wide, initial=initial).astype(x.dtype)

    def describe(self) -> str:
        return f"reduce {self.combine} axes={self.axes}"


@dataclass(frozen=True)
class Cumulative(Op):
    combine: str
    axis: int

    def infer(self, *inputs: Node) -> Type:
        self.require(self.combine in REDUCTIONS and 0 <= self.axis < len(inputs[0].shape), "bad parameters")
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return getattr(np, self.combine).accumulate(inputs[0], self.axis, inputs[0].dtype)

    def describe(self) -> str:
        return f"cumulative {self.combine} axis={self.axis}"


@dataclass(frozen=True)
class Matmul(Op):
    """[..., m, k] by [..., k, n], with equal leading axes and a dtype that BLAS has."""

    def infer(self, *inputs: Node) -> Type:
        a, b = inputs
        self.require(a.dtype == b.dtype and a.dtype.char in "fdFD", "dtypes don't suit")
        self.require(len(a.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1], "shapes don't suit")
        return Type((*a.shape[:-1], b.shape[-1]), a.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.matmul(*inputs)


@dataclass(frozen=True)
class Library(Op):
    """A call to the function at `path`, such as "linalg.solve", in NumPy or CuPy. It has several results."""

    path: str
    options: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]

    def infer(self, *inputs: Node) -> Type:
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return self.types

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        function = namespace
        for name in self.path.split("."):
            function = getattr(function, name)
        results = function(*inputs, **dict(self.options))
        return tuple(results) if isinstance(results, tuple) else (results,)

    def evaluate(self, *inputs: Any) -> Any:
        return self.call(np, *inputs)

    def describe(self) -> str:
        return " ".join([f"library {self.path}", *(f"{key}={value!r}" for key, value in self.options)])


@dataclass(frozen=True)
class Result(Op):
    """One result of a node that has several."""

    number: int

    def infer(self, *inputs: Node) -> Type:
        types = inputs[0].op.result_types(*inputs[0].inputs)
        self.require(self.number < len(types), "no such result")
        return types[self.number]

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0][self.number]

    def describe(self) -> str:
        return f"result {self.number}"


@dataclass(frozen=True)
class Transfer(Op):
    device: str
    non_blocking: bool = False

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def place(self, *inputs: Node) -> str | None:
        return self.device

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def describe(self) -> str:
        return f"transfer to={self.device} non_blocking={self.non_blocking}"


@dataclass(frozen=True)
class Assert(Op):
    """assert(condition), or assert(condition, value) to report a failing element's nonzero value.

    With a value, `message` has a `{}` for it. Without, the message is the user's text, untouched.
    """

    message: str
    error: type[Exception] = DeviceAssertionError
    line: Line | None = field(default=None, compare=False)

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].dtype == BOOL, "the condition must be boolean")
        self.require(all(value.type == (inputs[0].shape, I64) for value in inputs[1:]), "the value doesn't fit")
        return NOTHING

    def evaluate(self, *inputs: Any) -> Any:
        condition, *values = inputs
        if not condition.all():
            position = int(np.argmin(condition))
            report = int(values[0].flat[position]) if values else position + 1
            raise self.failure(report, None if values else condition.shape)

    def failure(self, report: int, shape: Shape | None) -> FuseeError:
        """The error for a report: a value, or one more than a position in a condition of `shape`."""
        if shape is None:
            return located(self.error, self.message.format(report), self.line)
        index = tuple(map(int, np.unravel_index(report - 1, shape)))
        return located(self.error, f"{self.message}\n  failed at index {index}" if shape else self.message, self.line)

    def describe(self) -> str:
        return f"assert {self.message!r}"
