"""Checks that a graph is well formed."""

from fusee.ir.errors import InvalidIRError
from fusee.ir.graph import Graph, Node
from fusee.ir.ops import Input, Transfer


def verify(graph: Graph) -> None:
    defined: set[Node] = set()
    inputs = set(graph.inputs)
    for node in graph.nodes:
        require = node.op.require
        require(node not in defined, "is defined twice")
        require(defined.issuperset(node.inputs), "uses a value before its definition")
        require(node.op.infer(*node.inputs) == node.type, "has the wrong type")
        require(isinstance(node.op, Input) == (node in inputs), "the graph's inputs must be its input nodes")
        devices = {operand.device for operand in node.inputs} - {None}
        require(isinstance(node.op, Transfer) or len(devices) <= 1, "mixes devices")
        for region in node.op.regions:
            require(not region.writes, "a region may not write its inputs")
            verify(region)
        defined.add(node)
    if not defined.issuperset([*graph.inputs, *graph.roots]):
        raise InvalidIRError("an input or an output of the graph is not one of its nodes")
    if any(node.type != graph.inputs[position].type for position, node in graph.writes.items()):
        raise InvalidIRError("a write changes the type of an input")
