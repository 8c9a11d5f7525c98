"""Finds the values that a product's kernel should store in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusee.ir import ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.windows import is_reshape

Users = Mapping[Node, Sequence[Node]]


def stored_epilogues(graph: Graph, users: Users) -> set[Node]:
    """The values to store: those narrower than their product, and those that another product would have to compute."""
    products = _products_behind(graph)

    def pays(node: Node) -> bool:
        is_narrower = isinstance(node.op, ops.Cast) and node.dtype.itemsize < node.inputs[0].dtype.itemsize
        joins_another = any(products.get(user, products[node]) is not products[node] for user in users[node])
        return is_narrower or joins_another or is_multiplied(node, users)

    return set(filter(pays, _sole_survivors(products, users)))


def is_multiplied(node: Node, users: Users) -> bool:
    return any(
        is_multiplied(user, users) if isinstance(user.op, ops.View) else isinstance(user.op, ops.Dot)
        for user in users[node]
    )


def _products_behind(graph: Graph) -> dict[Node, Node]:
    """For each value that follows stored products element by element, the last of them."""
    products, positions = dict[Node, Node](), {node: number for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if type(node.op) is ops.Dot:
            products[node] = node
        elif node.op.is_pointwise or is_reshape(node):
            behind = [products[x] for x in node.inputs if x in products and sizes.always_equal(x.size, node.size)]
            if behind:
                products[node] = max(behind, key=positions.__getitem__)
    return products


def _sole_survivors(products: Mapping[Node, Node], users: Users) -> Iterator[Node]:
    """The values that can take their product's place, since nothing else needs it or any step between."""
    needed: dict[Node, dict[Node, int]] = {}  # for each product, its steps' uses that are still to come
    for node, product in products.items():
        steps = needed.setdefault(product, {})
        for operand in (x for x in node.inputs if x in steps):
            steps[operand] -= 1
            if not steps[operand]:
                del steps[operand]
        if not steps:
            yield node
        steps[node] = len(users[node])
