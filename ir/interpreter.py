"""Runs a graph node by node in NumPy: the reference for what a graph means."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.ir.control import Cond, Loop
from fusee.ir.errors import located
from fusee.ir.graph import NOTHING, Graph, Node
from fusee.ir.layout import NDArray
from fusee.ir.ops import Parameter


def interpret(graph: Graph, arguments: Sequence[NDArray], parameters: Any = ()) -> list[NDArray]:
    """The values of `graph.roots`. They may share memory with each other and with the arguments."""
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    last_user = {operand: node for node in graph.nodes for operand in node.inputs}
    roots = set(graph.roots)
    for node in graph.nodes:
        if node not in values:
            values[node] = evaluate(node, [values[operand] for operand in node.inputs], parameters)
        for operand in node.inputs:
            if last_user[operand] is node and operand not in roots:
                values.pop(operand, None)
    return [values[node] for node in graph.roots]


def evaluate(node: Node, operands: Sequence[Any], parameters: Any = ()) -> Any:
    if isinstance(node.op, (Cond, Loop)):
        return node.op.interpret(lambda region, inputs: interpret(region, inputs, parameters), *operands)
    try:
        with np.errstate(all="ignore"):
            value = parameters[node.op.number] if isinstance(node.op, Parameter) else node.op.evaluate(*operands)
    except np.linalg.LinAlgError as error:
        raise located(type(error), error.args[0], getattr(error, "line", None) or node.line) from None
    return value if node.dtype == NOTHING.dtype else np.asarray(value, node.dtype)
