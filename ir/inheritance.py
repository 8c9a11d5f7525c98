"""Which earlier value's memory a node takes over: an update takes its operand's, and a loop its carries'."""

from __future__ import annotations

from typing import NamedTuple

from fusee.ir import ops
from fusee.ir.graph import Node


class Link(NamedTuple):
    """`heir` takes over the memory of its operand at `position`."""

    heir: Node
    position: int

    @property
    def operand(self) -> Node:
        return self.heir.inputs[self.position]


def link_of(node: Node) -> Link | None:
    heir, number = (node.inputs[0], node.op.number) if isinstance(node.op, ops.Result) else (node, 0)
    position = heir.op.inherits.get(number)
    return None if position is None else Link(heir, position)


def inheritance(node: Node) -> list[Link]:
    """The links by which `node` came by its memory, from the last to the first."""
    links = []
    while link := link_of(node):
        links.append(link)
        node = link.operand
    return links


def origin(node: Node) -> Node:
    """The node that first held `node`'s memory."""
    links = inheritance(node)
    return links[-1].operand if links else node


def origin_through_copies(node: Node) -> Node:
    """The same, if each copy on the way can take over its operand's memory too."""
    while type((node := origin(node)).op) is ops.Copy:
        node = node.inputs[0]
    return node


def first_change(node: Node) -> Node | None:
    """The earliest value on that way, other than a copy, to take over the memory."""
    first = None
    while (link := link_of(node)) or type(node.op) is ops.Copy:
        first, node = (node, link.operand) if link else (first, node.inputs[0])
    return first
