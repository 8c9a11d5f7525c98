"""Ops that treat each element alone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusee.ir import build, dtypes
from fusee.ir.dtypes import BOOL, I64, DType
from fusee.ir.errors import DeviceAssertionError, FuseeError, located
from fusee.ir.graph import NOTHING, Cotangents, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Layout, Shape
from fusee.ir.scalar import ScalarFunction
from fusee.ir.source import Line


def linear(graph: Graph, out: Node, tangents: Tangents) -> Node:
    """The derivative of an op that is linear in its float operands: the op itself, on their tangents."""
    operands = [
        t or (build.zeros_like(graph, x) if dtypes.is_inexact(x.dtype) else x) for t, x in zip(tangents, out.inputs)
    ]
    return graph.add(out.op, *operands)


# Their transposes. As in JAX, a cotangent pairs with a tangent as the real part of their plain product.
_LINEAR_IN_PARTS: dict[str, Callable[[Any], list[Any]]] = {
    "real": lambda c: [c.complex(0)],
    "imag": lambda c: [c.call("complex", 0, -c)],
    "conjugate": lambda c: [c.conjugate()],
    "complex": lambda c: [c.real(), -c.imag()],
}


def _of_polar_form(name: str, z: Any, change: Any) -> Any:
    size, direction = z.absolute(), z.sign()
    turned = direction.conjugate() * change
    if name == "absolute":
        return turned.real()
    return direction * z.call("complex", 0, turned.imag() / size.equal(0).where(1, size))


@dataclass(frozen=True)
class Elementwise(Op):
    """A scalar function of operands of one dtype. Each has the result's shape or no axes."""

    function: ScalarFunction
    is_pointwise = True

    @property
    def cost(self) -> int:
        return self.function.cost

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

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        name, terms = self.name, [build.Term(graph, x) for x in (*out.inputs, out)]
        if name == "where":
            return build.apply(
                graph, name, out.inputs[0], *(t or build.scalar(graph, 0, out.dtype) for t in tangents[1:])
            )
        if name in _LINEAR_IN_PARTS:
            return linear(graph, out, tangents)
        if name in ("absolute", "sign") and out.inputs[0].dtype.kind == "c":
            return _of_polar_form(name, terms[0], build.Term(graph, tangents[0])).node
        if self.function.partials is None:
            return super().jvp(graph, out, tangents)
        total = None
        for position, (tangent, partial) in enumerate(zip(tangents, self.function.partials)):
            if tangent and partial:
                term = build.Term(graph, tangent)
                change = term / terms[1] if (name, position) == ("divide", 0) else term * partial(*terms)
                if name in ("maximum", "minimum", "fmax", "fmin"):  # even an infinite slope is left out
                    change = partial(*terms).not_equal(0).where(change, 0)
                total = change if total is None else total + change
        return total.node if total else None

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        a, b = operands[0], operands[-1]
        if self.name == "where":
            return [None, *(build.apply(graph, "where", a, *pair) for pair in ((cotangent, 0), (0, cotangent)))]
        if self.name in _LINEAR_IN_PARTS:
            return [share.node for share in _LINEAR_IN_PARTS[self.name](build.Term(graph, cotangent))]
        if self.name == "add":
            return [cotangent, cotangent]
        if self.name in ("subtract", "negative"):
            return [cotangent, build.apply(graph, "negative", cotangent)][-len(operands) :]
        scaled = build.apply(graph, self.name, cotangent, b if isinstance(b, Node) else a)  # multiply or divide
        return [scaled, scaled]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(self, *_of_one_shape(graph, inputs))


def _of_one_shape(graph: Graph, stacks: Sequence[Node]) -> list[Node]:
    shape = max([x.shape for x in stacks], key=len)
    return [x if x.shape == shape else build.spread(graph, x, shape, [0]) for x in stacks]


@dataclass(frozen=True)
class Scale(Op):
    """scale(cotangent, factor): their product or quotient, but zero wherever the cotangent is."""

    function: str
    is_pointwise = True

    def infer(self, *inputs: Node) -> Type:
        return Type(max([x.shape for x in inputs], key=len), inputs[0].dtype)

    def evaluate(self, *inputs: Any) -> Any:
        return np.where(inputs[0] == 0, inputs[0], getattr(np, self.function)(*inputs))

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        (cotangent, factor), (own, other) = out.inputs, tangents
        weight = (
            cotangent if self.function == "multiply" else build.apply(graph, "negative", graph.add(self, out, factor))
        )
        first, second = own and graph.add(self, own, factor), other and graph.add(Scale("multiply"), weight, other)
        return build.apply(graph, "add", first, second) if first and second else first or second

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        a, b = (x if isinstance(x, Node) else cotangent for x in operands)
        return [graph.add(self, a, b)] * 2

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(self, *_of_one_shape(graph, inputs))


@dataclass(frozen=True)
class ValuedAs(Op):
    """valued_as(value, smooth): `value`, with the derivatives of `smooth`, another formula for it."""

    is_pointwise = True

    def infer(self, *inputs: Node) -> Type:
        self.require(inputs[0].type == inputs[1].type, "operands differ in type")
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return tangents[1]


@dataclass(frozen=True)
class Cast(Op):
    """Converts values as `astype` does, or with `bits`, reads the same bits as another dtype."""

    dtype: DType
    bits: bool = False
    is_pointwise = True

    def infer(self, *inputs: Node) -> Type:
        self.require(not self.bits or inputs[0].dtype.itemsize == self.dtype.itemsize, "sizes differ")
        return Type(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            return inputs[0].view(self.dtype) if self.bits else inputs[0].astype(self.dtype)

    def describe(self) -> str:
        return "bitcast" if self.bits else "cast"

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return None if self.bits else linear(graph, out, tangents)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        return [build.cast(graph, cotangent, operands[0].dtype)]


@dataclass(frozen=True)
class Copy(Op):
    """The same value. It marks where NumPy made a copy, and so where keeping one costs the least."""

    is_pointwise = only_renames = True

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return tangents[0]

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        return [cotangent]


@dataclass(frozen=True)
class StopGradient(Copy):
    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return None


@dataclass(frozen=True)
class Pack(Copy):
    """A copy that is always made, for the sake of its layout or its type. Only planning adds it."""

    stored_because = "it is faster to read in this form"


@dataclass(frozen=True)
class Length(Copy):
    """A run-time length, in memory that nothing overwrites, where kernels can find it. Only planning adds it."""

    stored_because = "it is the length of a slice"


@dataclass(frozen=True)
class Barrier(Copy):
    """A copy that CSE doesn't see through, so that what follows from it is computed again."""

    pure = False


@dataclass(frozen=True)
class Transfer(Op):
    device: str
    non_blocking: bool = False
    runs_alone = is_made_whole = True

    def takes_window(self, layout: Layout) -> bool:
        return layout.is_contiguous

    def infer(self, *inputs: Node) -> Type:
        return inputs[0].type

    def place(self, *inputs: Node) -> str | None:
        return self.device

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0]

    def describe(self) -> str:
        return f"transfer to={self.device} non_blocking={self.non_blocking}"

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        return linear(graph, out, tangents)

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        device = operands[0].device
        return [graph.add(replace(self, device=device), cotangent) if device else cotangent]


@dataclass(frozen=True)
class Assert(Op):
    """assert(condition), or assert(condition, value) to report a failing element's nonzero value.

    With a value, `message` has a `{}` for it. Without, the message is the user's text, untouched.
    """

    message: str
    error: type[Exception] = DeviceAssertionError
    line: Line | None = field(default=None, compare=False)
    is_pointwise = is_always_stored = True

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


@dataclass(frozen=True)
class Raise(Assert):
    """raise(condition, *words): the user's own exception, which is made from some int64s if the condition fails.

    A failure reports its position, and each half of each word at a site of its own.
    """

    make: Callable[[Sequence[int]], Exception] = field(default=Exception)

    def evaluate(self, *inputs: Any) -> Any:
        condition, *words = inputs
        if not condition.all():
            raise self.make([int(word.flat[np.argmin(condition)]) for word in words])
