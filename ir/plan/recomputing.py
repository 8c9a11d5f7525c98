"""Weighs recomputing a value in each kernel that uses it against storing it once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from fusee.ir import ops, sizes
from fusee.ir.graph import Graph, Node
from fusee.ir.plan.epilogues import is_multiplied, stored_epilogues
from fusee.ir.scalar import DIVISION, complex_cost
from fusee.ir.targets.target import Target

CEILING = 1000  # of an estimate, which would otherwise double wherever a value is used twice


class _Cost(NamedTuple):
    """Of one element of a value, if nothing more were stored."""

    work: int
    loads: int  # from large arrays
    nodes: int


# How often a value is evaluated, for each stored node that needs it and each path of reindexing that leads there.
Evaluations: TypeAlias = dict[tuple[Node, int], float]


class Recomputing:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        users: Mapping[Node, Sequence[Node]],
        stored: dict[Node, str],
        selects: Set[Node],
        looped_reductions: Set[Node],
        in_tiles: Set[Node],
    ) -> None:
        self.graph, self.target, self.users = graph, target, users
        self.stored, self.selects = stored, selects
        self.looped_reductions, self.in_tiles = looped_reductions, in_tiles
        self.costs: dict[Node, _Cost] = {}
        self.evaluations: dict[Node, Evaluations] = {node: {} for node in graph.nodes}
        self.paths: dict[tuple[int, Hashable], int] = {}
        self.kernel_sizes: dict[Node, int] = {}  # for each stored node, so far
        self.epilogues = stored_epilogues(graph, users)
        self.cuts: set[Hashable] = set()  # the lines and ops at which long chains were cut

    @sizes.tuning()
    def store_what_pays(self) -> None:
        """Walks back from the stored values, and adds to them."""
        for node in self.graph.nodes:
            self.costs[node] = self._estimate(node)
        for node in reversed(self.graph.nodes):
            own = self.evaluations.pop(node)
            if (
                node not in self.stored
                and own
                and node.inputs
                and not node.op.is_never_stored
                and node not in self.in_tiles
            ):
                if reason := self._reason_to_store(node, own) or self._reason_to_cut(node, own):
                    self.stored[node] = reason
            if node in self.stored:
                own = {(node, 0): sizes.hint(node.inputs[0].size if isinstance(node.op, ops.Assert) else node.size)}
                self.kernel_sizes[node] = 0
            for root, _ in own:
                self.kernel_sizes[root] += self.target.weight(_cost_of(node))
            for position, operand in enumerate(node.inputs):
                if operand not in self.stored and operand.inputs:
                    self._pass_down(node, position, own)

    def _estimate(self, node: Node) -> _Cost:
        work = loads = nodes = 0
        for operand in dict.fromkeys(node.inputs):
            cost = _Cost(0, int(operand.size > 1), 1) if operand in self.stored else self.costs[operand]
            if operand.size > 1 or node.size == 1:  # a scalar is computed outside the loop
                work += cost.work
            loads += cost.loads
            nodes += cost.nodes
        work += _cost_of(node)
        if isinstance(node.op, ops.Reduce):
            terms = sizes.hint(node.inputs[0].size) // max(sizes.hint(node.size), 1)
            work, loads, nodes = work * terms, loads * terms, nodes * (1 if node in self.looped_reductions else terms)
        elif isinstance(node.op, ops.View) and node.size > node.inputs[0].size:
            work, loads = min(work, self.target.costly) + loads, 0  # a broadcast operand stays in cache
        return _Cost(min(work, CEILING), min(loads, CEILING), min(nodes + self._size_of(node), CEILING))

    def _size_of(self, node: Node) -> int:
        return self.target.weight(_cost_of(node)) if node.dtype.kind == "c" else 1

    def _reason_to_store(self, node: Node, evaluations: Evaluations) -> str | None:
        target, (work, loads, _) = self.target, self.costs[node]
        if node.op.only_renames:
            return None
        if isinstance(node.op, ops.Reduce) and not all(self._is_long_reduction(root) for root, _ in evaluations):
            return "it is a reduction"  # it is unrolled only into a larger one, which could not otherwise take it in
        if node in self.looped_reductions and any(isinstance(root.op, ops.Total) for root, _ in evaluations):
            return "it is a reduction"
        if node in self.epilogues:
            return "it follows a matrix product, whose kernel can store it instead"
        if work + target.load_cost * max(loads - 1, 0) >= 2 * target.costly and self._feeds_long_serial_scatter(node):
            return "it is costly, and the scatter that uses it runs one element at a time"
        if work >= target.costly and any(isinstance(user.op, ops.Sorted) for user in self.users[node]):
            return "it is costly, and a sort would repeat its code for each element of a row"
        repeats = sum(min(count, node.size) for count in evaluations.values()) / node.size
        wasted = (repeats - 1) * (work + target.load_cost * (loads - 1))
        if wasted > target.store_cost or (len(evaluations) > target.most_uses and work > target.trivial):
            return "it is used in several places and costs more to recompute"
        picks_elements = isinstance(node.op, ops.Gather) and node.inputs[1].size == node.size
        free_uses = 1 if is_multiplied(node, self.users) else target.tiny_axis  # a product's loop has no time to spare
        is_broadcast = node.size > 1 and max(evaluations.values()) > free_uses * node.size
        is_hot = work >= DIVISION and max(evaluations.values()) >= sizes.largest(
            target.hot, target.hot_reuses * node.size
        )
        if is_broadcast and (work >= target.costly or picks_elements or is_hot):
            return "it is costly and each element is used many times"
        return None

    def _is_long_reduction(self, node: Node) -> bool:
        return isinstance(node.op, ops.Reduce) and node.inputs[0].size > self.target.tiny_axis * node.size

    def _feeds_long_serial_scatter(self, node: Node) -> bool:
        is_long = self.target.stores_in_order and node.size >= self.target.long_scatter
        return is_long and any(map(_scatters_elements, self.users[node]))

    def _reason_to_cut(self, node: Node, evaluations: Evaluations) -> str | None:
        size, limit = max(self.kernel_sizes[root] for root, _ in evaluations), self.target.kernel_nodes
        if isinstance(node.op, ops.View):  # a last resort, since it copies
            if node.size > node.inputs[0].size:
                return None
            limit *= 2
        elif (node.line, node.op) in self.cuts:  # cutting a chain where it was cut before makes its kernels alike
            limit //= 2
        if size <= limit or self.costs[node].nodes <= self.target.small_expression:
            return None
        self.cuts.add((node.line, node.op))
        return "the kernel would grow too large"

    def _pass_down(self, node: Node, position: int, own: Evaluations) -> None:
        operand = node.inputs[position]
        reindexing, share = self._reach(node, position)
        for (root, path), count in own.items():
            if operand.size <= 1:
                path = 0
            elif reindexing is not None:
                path = self.paths.setdefault((path, reindexing), len(self.paths) + 1)
            self.evaluations[operand][root, path] = count * share

    def _reach(self, node: Node, position: int) -> tuple[Hashable, float]:
        """How `node` reindexes an operand (None if it doesn't), and the operand's evaluations for each of its own."""
        if node.op.is_pointwise or (node in self.selects and position == 0):
            return None, 1
        match node.op:
            case ops.View() | ops.Gather():
                return (node.op, node.inputs[1:], position), 1
            case ops.Dot():  # once for each tile of the other operand
                tiles = -(-node.shape[-1 - position] // self.target.product_tile)
                return (node, position), tiles * node.inputs[position].size / node.size
            case ops.Reduce() if node in self.stored:
                return None, node.inputs[position].size / node.size
            case ops.Update() if position > 1:  # an index is evaluated for each element that it places
                return (node, position), math.prod(node.inputs[1].shape) / node.size
        return (node, position), node.inputs[position].size / node.size


def _cost_of(node: Node) -> int:
    return complex_cost(node.op.cost) if node.dtype.kind == "c" else node.op.cost


def _scatters_elements(node: Node) -> bool:
    is_scatter = isinstance(node.op, ops.Update) and len(node.inputs) > 2 and not node.op.unique
    return is_scatter and node.inputs[2].size == node.inputs[1].size
