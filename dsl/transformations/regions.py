"""Internal: traces a function as a region, for control flow and the transformations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusee import modes
from fusee.calling.jitted import jit
from fusee.control.regions import closed, leaves_of, stand_in
from fusee.frontend.calls import entered
from fusee.frontend.reader import current_reader
from fusee.ir.graph import Graph, Node, Type
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, is_scalar, is_weak, node_of
from fusee.values import trees
from fusee.values.structures import Structure

_Function = TypeVar("_Function", bound=Callable[..., Any])


def staged(plain: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Runs a control-flow function in the active trace, in one of its own, or as `plain` Python."""

    def decorate(traced: Callable[..., Any]) -> Any:
        @functools.wraps(traced)
        def run(*args: Any, **kwargs: Any) -> Any:
            mode = modes.current.get()
            if mode.trace:
                read = {name: _body(x) for name, x in kwargs.items()}
                return traced(*map(_body, args), **read)
            # A fresh jit each time, since the functions may close over values that have changed.
            return plain(*args, **kwargs) if mode.jit_disabled else jit(run)(*args, **kwargs)

        return run

    return decorate


def _body(function: Any) -> Any:
    """It is traced once, however often it runs, so it must leave Python's objects as they were."""

    def run(*args: Any) -> Any:
        with current_reader().explicit_block():
            return entered(function)(*args)

    return run if callable(function) else function


def copies(tree: Any) -> Any:
    """Control flow passes values, in and out: each array is one of its own, in C order."""
    leaves, structure = trees.flatten(tree)
    is_array = [hasattr(x, "__setitem__") and not (type(x) is Tracer and is_scalar(x)) for x in leaves]
    return trees.unflatten(structure, (np.copy(x, order="C") if array else x for x, array in zip(leaves, is_array)))


def transformed(function: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    """`traced`, which transforms `function`, as a function that works with or without an outer jit."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if modes.current.get().trace:
            return traced(*args, **kwargs)
        with modes.changed(jit_disabled=False):
            return jit(run)(*args, **kwargs)

    return functools.update_wrapper(run, function, updated=())


class Traced(NamedTuple):
    region: Trace
    outputs: list[Node]
    kinds: list[Any]  # an array, a NumPy scalar or a Python scalar like each output
    structure: Structure

    def closed(self) -> tuple[Graph, list[Node]]:
        """The graph, and the outer values that are its last inputs."""
        captured = list(self.region.captures)
        return closed(self.region, self.outputs, captured), captured

    def rebuilt(self, nodes: Sequence[Node]) -> Any:
        return trees.unflatten(self.structure, map(stand_in, nodes, self.kinds))


def kind_of(x: Any) -> Any:
    """Something untraced that `stand_in` treats like `x`."""
    return 0.0 if is_weak(x) else np.float64(0) if is_scalar(lift(x)) else np.zeros(())


def trace_region(
    function: Callable[..., Any], types: Sequence[Node | Type], kinds: Sequence[Any], orders: int = 0
) -> Traced:
    """Traces `function` of a list of leaves. `orders` more reverse derivatives will be taken of it."""
    region = context.current().region()
    region.orders += orders
    with region.active():
        inputs = [region.input(Type(x.shape, x.dtype), getattr(x, "device", None)) for x in types]
        leaves, structure = leaves_of(function(list(map(stand_in, inputs, kinds))))
        return Traced(region, [node_of(lift(x)) for x in leaves], list(map(kind_of, leaves)), structure)
