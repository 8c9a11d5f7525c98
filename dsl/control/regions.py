"""What goes into a region and what comes out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.ir.graph import Graph, Node
from fusee.tracing.cells import Cell
from fusee.tracing.context import Loan, Trace, is_made_from_nothing, made_again
from fusee.tracing.tracer import Tracer, from_node, is_scalar, is_weak, weak
from fusee.values import trees
from fusee.values.structures import Static, Structure, statics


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
