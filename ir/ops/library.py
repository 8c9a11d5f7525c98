"""Ops that a library runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusee.ir import build, dtypes
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import NOTHING, Cotangents, Differentiated, Graph, Node, Op, Operands, Tangents, Type
from fusee.ir.layout import Layout, Shape
from fusee.ir.ops import library_rules
from fusee.ir.ops.products import blas_order


@dataclass(frozen=True)
class Library(Op):
    """A call to the function at `path`, such as "linalg.solve", in NumPy or CuPy. It has several results."""

    path: str
    options: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]
    is_final: bool = field(default=False, kw_only=True)  # planning has already tried to do without it
    runs_alone = is_library = True

    def takes_window(self, layout: Layout) -> bool:
        return self.path != "linalg.solve_lower" or blas_order(layout) is not None

    @property
    def may_raise(self) -> bool:
        return self.path.startswith("linalg.")

    def infer(self, *inputs: Node) -> Type:
        return NOTHING

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        return self.types

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        if self.path == "linalg.solve_lower":  # neither library has it, so the runtime has its own too
            lower = namespace.tril(inputs[0])
            return (
                namespace.linalg.solve(
                    lower.swapaxes(-1, -2) if dict(self.options)["transposed"] else lower, inputs[1]
                ),
            )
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
        if type(self) is Library and self.path.startswith("fft."):
            return results, build.call(graph, self, *filter(None, tangents))
        if type(self) is not Library or self.path not in library_rules.JVPS:
            raise self.no_derivative()
        operands, changes = ([x and build.Term(graph, x) for x in nodes] for nodes in ([*inputs, *results], tangents))
        found = library_rules.JVPS[self.path](*operands, *changes, **dict(self.options))
        return results, [term and term.node for term in (found if isinstance(found, tuple) else (found,))]

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        result, options = build.Term(graph, cotangent[0]), dict(self.options)
        if self.path.startswith("fft."):
            return [library_rules.fft_transposed(self.path, operands[0].shape, result, **options).node]
        if self.path not in library_rules.TRANSPOSES or not isinstance(operands[0], Node):
            raise self.no_derivative()
        return [None, library_rules.TRANSPOSES[self.path](build.Term(graph, operands[0]), result, **options).node]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        """Every function here takes stacks, or an axis."""
        options = dict(self.options)
        if "axis" in options:
            options["axis"] += options["axis"] >= 0
        if "axes" in options:
            options["axes"] = tuple(axis + (axis >= 0) for axis in options["axes"])
        types = tuple(Type((inputs[0].shape[0], *shape), dtype) for shape, dtype in self.types)
        return build.call(graph, Library(self.path, tuple(options.items()), types), *inputs)


class _Printing(threading.local):
    count = 0
    repeated = 0  # the first so many were printed by a run of this call that had to start again


printing = _Printing()


@dataclass(frozen=True)
class Callback(Library):
    """Calls `function` on the host. Its results may be smaller than their types, and fill the start of each axis."""

    function: Callable[..., Sequence[Any]]
    mapped_axes: int = 0  # leading ones, for each of whose points it is called
    takes_stacks: bool = False
    transposed: Callable[..., Sequence[Any]] | None = None  # if it is linear in its last operand, and has one result

    @property
    def may_raise(self) -> bool:
        return True

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        on_host = [x if namespace is np else x.get() for x in inputs]
        return tuple(map(namespace.asarray, self.evaluate(*on_host) if self.mapped_axes else self.function(*on_host)))

    def evaluate(self, *inputs: Any) -> Any:
        results = tuple(np.zeros(*each) for each in self.types)
        for index in np.ndindex(inputs[0].shape[: self.mapped_axes]):
            for result, part in zip(results, self.function(*(x[(*index, ...)] for x in inputs))):
                result[(*index, *map(slice, np.shape(part)))] = part
        return results

    def describe(self) -> str:
        return f"library {self.path}, on the host"

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        *others, last = tangents
        if self.transposed and last and not any(others):
            return build.call(graph, self, *inputs), build.call(graph, self, *inputs[:-1], last)
        return super().differentiate(graph, inputs, tangents, reverse)

    def transpose(self, graph: Graph, operands: Any, cotangent: Any) -> Cotangents:
        assert self.transposed
        op = replace(self, function=self.transposed, transposed=self.function)
        return [*[None] * len(operands[:-1]), *build.call(graph, op, *operands[:-1], cotangent[0])]

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        types = tuple(Type((inputs[0].shape[0], *shape), dtype) for shape, dtype in self.types)
        return build.call(
            graph, replace(self, types=types, mapped_axes=self.mapped_axes + (not self.takes_stacks)), *inputs
        )


@dataclass(frozen=True)
class Print(Library):
    """Calls `show` with the operands as NumPy arrays, when the program reaches it."""

    show: Callable[..., Any]
    pure = False

    @property
    def has_effects(self) -> bool:
        return True

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        printing.count += 1
        if printing.count > printing.repeated:
            self.show(*(x if namespace is np else x.get() for x in inputs))
        return ()

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        return graph.add(self, *(x if flag else build.unmapped(graph, x) for x, flag in zip(inputs, mapped)))


@dataclass(frozen=True)
class Draw(Print):
    """Gives what `show` draws from a random generator."""

    entry: int | None = None  # a C function that does the same, given the operand as a pointer

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        results: Any = self.show(*(x if namespace is np else x.get() for x in inputs))
        return tuple(namespace.asarray(result, each.dtype) for result, each in zip(results, self.types))

    def describe(self) -> str:
        return f"random {self.path}"

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        raise UnsupportedError("vmap can't map a draw from one of NumPy's generators. Use fusee.random.")


@dataclass(frozen=True)
class Entry(Library):
    """One of the C functions behind NumPy's function at `path`. Its last result says whether it failed."""

    function: np.ufunc | str  # a generalised ufunc, or else any kind of sort: it takes rows and how much of each to use
    in_place: bool  # the first result is what it leaves in a copy of the first operand

    def takes_window(self, layout: Layout) -> bool:
        return layout.is_contiguous

    @property
    def may_raise(self) -> bool:
        return False

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        if isinstance(self.function, str):
            (rows, length), result = inputs, np.empty(*self.types[0])
            found = getattr(np, self.path)(rows[..., :length], **({"kind": self.function} if self.function else {}))
            result[..., : found.shape[-1]] = found
            return result, 0
        failures: list[int] = []
        copies = [x.copy() for x in inputs[: self.in_place]]
        outputs = tuple(np.empty(*each) for each in self.types[self.in_place : -1])
        with np.errstate(all="ignore", invalid="call", call=lambda *_: failures.append(1)):
            self.function(*copies, *inputs[self.in_place :], out=outputs)
        return *copies, *outputs, len(failures)


@dataclass(frozen=True)
class Fourier(Library):
    """One call of cuFFT: an unscaled transform of the last axes. Its second result is room for the operand."""

    lengths: Shape

    def takes_window(self, layout: Layout) -> bool:
        return layout.is_contiguous

    @property
    def name(self) -> str:
        return self.path.removeprefix("fft.")

    def call(self, namespace: Any, *inputs: Any) -> tuple[Any, ...]:
        norm, axes = "forward" if self.name.startswith("i") else "backward", range(-len(self.lengths), 0)
        return getattr(np.fft, f"{self.name}n")(*inputs, self.lengths, axes, norm), *inputs

    def describe(self) -> str:
        return f"library {self.path} lengths={self.lengths}"


@dataclass(frozen=True)
class Result(Op):
    """One result of a node that has several."""

    number: int
    is_always_stored = is_made_whole = True

    def infer(self, *inputs: Node) -> Type:
        types = inputs[0].op.result_types(*inputs[0].inputs)
        self.require(self.number < len(types), "no such result")
        return types[self.number]

    def evaluate(self, *inputs: Any) -> Any:
        return inputs[0][self.number]

    def describe(self) -> str:
        return f"result {self.number}"
