"""A graph as text."""

import itertools
from collections.abc import Iterator

from fusee.ir.graph import NOTHING, Graph, Node


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, itertools.count())) + "\n"


def _lines(graph: Graph, numbers: Iterator[int]) -> Iterator[str]:
    names: dict[Node, str] = {}
    for node in graph.nodes:
        names[node] = f"%{next(numbers)}"
        typed = names[node] if node.dtype == NOTHING.dtype else f"{names[node]}: {node.type}"
        operands = f" ({', '.join(names[operand] for operand in node.inputs)})" if node.inputs else ""
        yield f"{typed} = {node.op.describe()}{operands}" + (f"  # {node.line}" if node.line else "")
        for region in node.op.regions:
            yield "  {"
            yield from (f"    {line}" for line in _lines(region, numbers))
            yield "  }"
    for position, node in graph.writes.items():
        yield f"write {names[graph.inputs[position]]} <- {names[node]}"
    yield f"return {', '.join(names[node] for node in graph.outputs)}".rstrip()
