"""The typed SSA graph. Nodes are immutable, and a graph lists them in program order."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.errors import InvalidIRError, UnsupportedError
from fusee.ir.layout import Layout, Shape
from fusee.ir.source import Line


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


NOTHING = Type((), np.dtype("V0"))  # the type of an effect, and of a node with several results


class Linear(NamedTuple):
    """In place of an operand that a transpose solves for."""

    shape: Shape
    dtype: DType
    device: str | None


Tangents: TypeAlias = "Sequence[Node | None]"
Differentiated: TypeAlias = "tuple[Sequence[Node], Tangents]"
Operands: TypeAlias = "Sequence[Node | Linear]"
Cotangents: TypeAlias = Sequence[Any]  # for each operand a node, a Part or None
_NOTHING_INHERITED: Mapping[int, int] = {}


class Op:
    """The record of an operation. An instance holds its parameters, and equal instances do the same."""

    pure: ClassVar[bool] = True  # an impure op is never merged with an equal one, or folded

    # What the planner asks.
    is_pointwise: ClassVar[bool] = False  # each element comes from the operands' elements at the same position
    only_renames: ClassVar[bool] = False  # its elements are its operand's, so storing it would save no work
    is_never_stored: ClassVar[bool] = False  # a kernel must see how it is made
    runs_alone: ClassVar[bool] = False  # it is a step of its own, which takes its operands from memory
    is_library: ClassVar[bool] = False  # that step is slow enough to repay storing more than an operand's view shows
    shares_copies: ClassVar[bool] = False  # other ops often take another view of its operands, as with `a` and `a.T`
    is_made_whole: ClassVar[bool] = False  # a step fills its memory, so a part of it is no cheaper than all
    stored_because: ClassVar[str] = ""  # what `explain` says if it is always stored

    @property
    def cost(self) -> int:
        """Of one element, in additions."""
        return 0 if self.only_renames else 1

    @property
    def is_always_stored(self) -> bool:
        """Whether no kernel can compute it along the way."""
        return self.runs_alone or bool(self.stored_because)

    @property
    def inherits(self) -> Mapping[int, int]:
        """For each result that takes over an operand's memory, that operand's position."""
        return _NOTHING_INHERITED

    @property
    def overwrites(self) -> Collection[int]:
        return self.inherits.values()

    @property
    def may_raise(self) -> bool:
        """Whether running it can raise an error at once, rather than through the error record."""
        return False

    @property
    def is_pinned(self) -> bool:
        """Whether its memory is page-locked."""
        return False

    def takes_window(self, layout: Layout) -> bool:
        """For an op that runs alone: whether it can read an operand that lies in memory with this layout."""
        return False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    @property
    def has_effects(self) -> bool:
        return any(region.has_effects for region in self.regions)

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return self

    def infer(self, *inputs: Node) -> Type:
        """The type of the result. Raises InvalidIRError if the inputs don't suit."""
        raise NotImplementedError

    def result_types(self, *inputs: Node) -> Sequence[Type]:
        """The types of the results, for an op that has several."""
        return ()

    def evaluate(self, *inputs: Any) -> Any:
        """The reference meaning, in NumPy."""
        raise NotImplementedError

    def jvp(self, graph: Graph, out: Node, tangents: Tangents) -> Node | None:
        """The tangent of `out`, a node of this op, given its operands' tangents. None is zero."""
        raise self.no_derivative()

    def differentiate(self, graph: Graph, inputs: Sequence[Node], tangents: Tangents, reverse: bool) -> Differentiated:
        """For an op with several results: adds it, and gives the results and their tangents.

        With `reverse` the tangents will only be transposed, never computed.
        """
        raise self.no_derivative()

    def transpose(self, graph: Graph, operands: Operands, cotangent: Any) -> Cotangents:
        """The cotangents of the linear operands of an op that some `jvp` applies to tangents."""
        raise self.no_derivative()

    def batch(self, graph: Graph, inputs: Sequence[Node], mapped: Sequence[bool]) -> Any:
        """The op on operands that all have a new first axis. Those that aren't `mapped` only repeat along it."""
        return graph.add(self, *inputs)

    def no_derivative(self) -> Exception:
        return UnsupportedError(
            f"this line has no derivative ({self.describe()}). "
            "Wrap its operand in fusee.stop_gradient, or give it a rule with fusee.custom_jvp."
        )

    def place(self, *inputs: Node) -> str | None:
        """The device of the result. None means that it can be made wherever it is needed."""
        return next((node.device for node in inputs if node.device), None)

    def describe(self) -> str:
        return self.name

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise InvalidIRError(f"{self.describe()}: {what}")


class Node:
    """One value. Its elements are numbered in C order, which is what a `Layout` over it counts."""

    __slots__ = ("op", "inputs", "shape", "dtype", "size", "device", "line")

    def __init__(self, op: Op, inputs: tuple[Node, ...], line: Line | None) -> None:
        self.op, self.inputs, self.line = op, inputs, line
        self.shape, self.dtype = op.infer(*inputs)
        self.size = math.prod(self.shape)
        self.device = op.place(*inputs)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.op.describe()}: {self.type}>"


class Graph:
    """A function from `inputs` to `outputs`. `writes` gives the final value of each input it changes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.writes: dict[int, Node] = {}
        self.has_effects = False
        self.line: Line | None = None  # given to the nodes added next

    def add(self, op: Op, *inputs: Node) -> Node:
        return self.append(Node(op, inputs, self.line))

    def reuse(self, node: Node, inputs: Sequence[Node]) -> Node:
        """Adds `node`'s op on `inputs`, as the very same node if they are its own."""
        return self.append(node if node.inputs == tuple(inputs) else Node(node.op, tuple(inputs), node.line))

    def append(self, node: Node) -> Node:
        self.nodes.append(node)
        self.has_effects |= node.op.has_effects
        return node

    @property
    def roots(self) -> list[Node]:
        """The values that outlive a run."""
        return [*self.outputs, *self.writes.values()]

    def count_uses(self) -> Mapping[Node, int]:
        return collections.Counter([*self.roots, *(operand for node in self.nodes for operand in node.inputs)])

    def rebuild(self, into: Graph, visit: Callable[[Node, list[Node]], Node] | None = None) -> Graph:
        """Copies this graph `into` an empty one. `visit(node, new_inputs)` makes each node's stand-in."""
        into.inputs = [into.append(node) for node in self.inputs]
        new = self.replay(into, into.inputs, visit)
        into.outputs = [new[node] for node in self.outputs]
        into.writes = {position: new[node] for position, node in self.writes.items()}
        return into

    def replay(
        self, into: Graph, arguments: Sequence[Node], visit: Callable[[Node, list[Node]], Node] | None = None
    ) -> dict[Node, Node]:
        new = dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            if node not in new:
                into.line = node.line
                inputs = [new[operand] for operand in node.inputs]
                new[node] = visit(node, inputs) if visit else into.add(node.op, *inputs)
        return new

    def inline(self, into: Graph, arguments: Sequence[Node]) -> list[Node]:
        """Adds this graph's nodes to `into`, applied to `arguments`, and returns its outputs there."""
        line, new = into.line, self.replay(into, arguments)
        into.line = line
        return [new[node] for node in self.outputs]

    def remove_dead_nodes(self) -> Graph:
        """Keeps only what the results or an effect need."""
        live = {*self.inputs, *self.roots}
        for node in reversed(self.nodes):
            if node in live or node.op.has_effects:
                live.add(node)
                live.update(node.inputs)
        self.nodes = [node for node in self.nodes if node in live]
        return self


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Each node's users in program order, once for each use."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users[node] = []
        for operand in node.inputs:
            users[operand].append(node)
    return users
