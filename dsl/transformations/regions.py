"""Internal: traces a function as a region, for control flow and the transformations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee import modes
from fusee.calling.jitted import jit
from fusee.ir import ops
from fusee.ir.graph import Graph, Node, Type
from fusee.tracing import context, proxies
from fusee.tracing.cells import Cell
from fusee.tracing.context import Loan, Trace, is_made_from_nothing, made_again
from fusee.tracing.operands import lift
from fusee.tracing.tracer import Tracer, from_node, is_scalar, is_weak, node_of, weak
from fusee.values import trees
from fusee.values.structures import Static, Structure, statics


def staged(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Runs a control-flow function in the active trace, in one of its own, or as `plain` Python."""

    def decorate(traced: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(traced)
        def run(*args: Any, **kwargs: Any) -> Any:
            mode = modes.current.get()
            if mode.trace:
                with proxies.installed(*filter(callable, args)):
                    return traced(*args, **kwargs)
            # A fresh jit each time, since the functions may close over values that have changed.
            return plain(*args, **kwargs) if mode.jit_disabled else jit(run)(*args, **kwargs)

        return run

    return decorate


def leaves_of(value: Any, like: Structure | None = None, name: str = "") -> tuple[list[Any], Structure]:
    """Like `trees.flatten`, but bools and complex numbers are leaves too."""
    leaves, structure = trees.flatten(value)
    if any(type(x) in (bool, complex) for x in statics(structure)):
        value = trees.unflatten(_numbers_as_leaves(structure), iter(leaves))
        leaves, structure = trees.flatten(value)
    return (leaves, structure) if like is None else (trees.flatten_like(like, value, name), like)


def _numbers_as_leaves(structure: Structure) -> Structure:
    node, children = structure
    if isinstance(node, Static) and type(node.value) in (bool, complex):
        return Structure(Static(np.array(node.value)[()]))
    return Structure(node, tuple(map(_numbers_as_leaves, children)))


def stand_in(node: Node, like: Any) -> Tracer:
    """An array of `node` that is a scalar, or a Python scalar, if `like` is."""
    result = from_node(node, scalar=is_scalar(like) if type(like) is Tracer else not hasattr(like, "__setitem__"))
    return weak(result) if is_weak(like) and not node.shape else result


def written_cells(*regions: Trace) -> list[Cell]:
    loans = [loan for region in regions for loan in (region.loans or {}).values()]
    return list(dict.fromkeys(loan.cell for loan in loans if loan.final is not loan.inner))


def captured_by(*regions: Trace, written: Sequence[Cell] = ()) -> list[Node]:
    """The outer values that they only read."""
    nodes = [node for region in regions for node in region.captures]
    loans = [loan for region in regions for loan in (region.loans or {}).values() if loan.cell not in written]
    return list(dict.fromkeys(nodes + [loan.outer for loan in loans if not is_made_from_nothing(loan.outer)]))


def loans_of(region: Trace, cells: Sequence[Cell]) -> list[Loan]:
    """A branch passes on a cell that only the other one uses."""
    assert region.loans is not None
    for cell in cells:
        if cell not in region.loans:
            inner = region.graph.add(ops.Input(cell.node.type, cell.node.device))
            region.loans[cell] = Loan(cell, cell.node, inner, inner)
    return [region.loans[cell] for cell in cells]


def closed(region: Trace, outputs: Sequence[Node], captured: Sequence[Node]) -> Graph:
    """The region's graph, with an input for each of `captured` after its own."""
    graph, new = region.graph, Graph()
    inputs = {node: region.captures.get(node) or graph.add(ops.Input(node.type, node.device)) for node in captured}
    graph.inputs += inputs.values()
    graph.outputs = list(outputs)
    only_read = {loan.inner: loan.outer for loan in (region.loans or {}).values()}

    def visit(node: Node, operands: list[Node]) -> Node:
        if outer := only_read.get(node):
            return made_again(outer, new) or inputs[outer]
        return new.add(node.op, *operands)

    return graph.remove_dead_nodes().rebuild(new, visit)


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
    with region.active(), proxies.installed(function):
        inputs = [region.input(Type(x.shape, x.dtype), getattr(x, "device", None)) for x in types]
        leaves, structure = leaves_of(function(list(map(stand_in, inputs, kinds))))
        return Traced(region, [node_of(lift(x)) for x in leaves], list(map(kind_of, leaves)), structure)
