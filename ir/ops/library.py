"""Ops that a library runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusee.ir import build, dtypes
from fusee.ir.graph import NOTHING, Cotangents, Differentiated, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.ops import library_rules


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
class Library(Op):
    """A call to the function at `path`, such as "linalg.solve", in NumPy or CuPy. It has several results."""

    path: str
    options: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]

    @property
    def may_raise(self) -> bool:
        return self.path.startswith("linalg.")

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

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        results = build.call(graph, self, *inputs)
        if not any(dtypes.is_inexact(result.dtype) for result in results):
            return results, [None] * len(results)
        if self.path not in library_rules.JVPS or any(x.dtype.kind == "c" for x in (*inputs, *results)):
            raise self.no_derivative()
        operands, changes = ([x and build.Term(graph, x) for x in nodes] for nodes in ([*inputs, *results], tangents))
        found = library_rules.JVPS[self.path](*operands, *changes, **dict(self.options))
        return results, [term and term.node for term in (found if isinstance(found, tuple) else (found,))]

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        """The rules use only `solve` on tangents."""
        return [None, library_rules.solve(build.Term(graph, operands[0]).mT, build.Term(graph, cotangent[0])).node]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        """Every function here takes stacks, or an axis."""
        options = dict(self.options)
        if "axis" in options:
            options["axis"] += options["axis"] >= 0
        if "axes" in options:
            options["axes"] = tuple(axis + (axis >= 0) for axis in options["axes"])
        types = tuple(Type((inputs[0].shape[0], *shape), dtype) for shape, dtype in self.types)
        return build.call(graph, Library(self.path, tuple(options.items()), types), *inputs)


@dataclass(frozen=True)
class Print(Library):
    """Calls `show` with the operands as NumPy arrays, when the program reaches it."""

    show: Callable[..., None]
    pure = False

    @property
    def has_effects(self) -> bool:
        return True

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        self.show(*(x if namespace is np else x.get() for x in inputs))
        return ()

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(self, *(x if flag else build.unmapped(graph, x) for x, flag in zip(inputs, mapped)))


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
