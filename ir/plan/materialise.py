"""Decides which values go to memory. All others are recomputed inside the kernels that use them.

Storing is the cautious choice: if every reader ends up in the writer's kernel, fusion removes the
store again.
"""

from __future__ import annotations

from fusee.ir import dtypes, ops, sizes
from fusee.ir.graph import Graph, Node, users_of
from fusee.ir.inheritance import inheritance
from fusee.ir.plan.recomputing import Recomputing
from fusee.ir.plan.windows import box_of, flat_view, overlaps_itself, under_views
from fusee.ir.simplify import uniform_value
from fusee.ir.targets.target import Target


class Materialised:
    """`stored` maps each node that goes to memory to the reason."""

    def __init__(self, graph: Graph, target: Target, may_nest: bool) -> None:
        """With `may_nest`, a long reduction may be an inner loop of another."""
        self._may_nest = may_nest
        self.graph, self.target, self.users = graph, target, users_of(graph.nodes)
        self.stored: dict[Node, str] = {}
        self._selects: set[Node] = set()  # updates that are done as choices
        self.looped: set[Node] = set()  # reductions that may be inner loops
        self._in_tiles: set[Node] = set()  # nested products, and what is computed from them before it is reduced
        self._store_what_must_be()
        Recomputing(
            graph, target, self.users, self.stored, self._selects, self.looped, self._in_tiles
        ).store_what_pays()
        self._store_before_overwrites()

    def is_in_place(self, update: Node) -> bool:
        return update in self.stored and update.inputs[0] in self.stored

    def _store(self, node: Node, reason: str) -> None:
        self.stored.setdefault(node, reason)

    def _store_what_must_be(self) -> None:
        in_arguments = {link.heir for final in self.graph.writes.values() for link in inheritance(final)}
        depths: dict[Node, int] = {}  # of each update in its chain
        widest: dict[Node, int] = {}  # the largest array in memory that each value is computed from
        for node in self.graph.nodes:
            widest[node] = sizes.largest(*[x.size if x in self.stored else widest[x] for x in node.inputs] or [1])
            match node.op:
                case op if op.is_always_stored:
                    self._store(node, op.stored_because)
                case ops.Reduce():
                    self._place_reduction(node, widest[node])
                case ops.Update() as op:
                    depths[node] = depths.get(node.inputs[0], 0) + 1
                    self._place_update(
                        node, op, depths[node] <= self.target.longest_select and node not in in_arguments
                    )
            if node not in self.stored and (type(node.op) is ops.NestedDot or self._in_tiles.intersection(node.inputs)):
                self._in_tiles.add(node)
            if isinstance(node.op, ops.Dot):
                self._place_operands(node)
            if node.op.runs_alone:
                for operand in node.inputs:
                    self._store(self._to_read_from(node, operand), f"{node.op.name} needs it in memory")
        for output in self.graph.outputs:
            self._store(under_views(output), "it is a result")

    def _place_operands(self, product: Node) -> None:
        for operand in product.inputs:
            source = under_views(operand)
            if isinstance(source.op, ops.Join):
                for part in source.inputs:
                    self._store(part, "tensor cores take a float32 in three parts")
            elif source not in self._in_tiles and overlaps_itself(operand):
                self._store(source, "a matrix product reads overlapping windows of it")

    def _place_reduction(self, node: Node, widest_source: int) -> None:
        terms, target = node.inputs[0].size, self.target
        length = terms // node.size if node.size else 0
        if sizes.is_open(length) and not dtypes.is_inexact(node.dtype):  # no order of its terms need be matched
            self._store(node, "it is a reduction")
        elif length <= target.tiny_axis or (
            length <= target.short_sum and target.pairs_growth * widest_source <= terms
        ):
            return  # it may be unrolled
        elif self._may_nest and _is_over_pairs(node, widest_source, target):
            self.looped.add(node)
        else:
            self._store(node, "it is a reduction")

    def _place_update(self, node: Node, op: ops.Update, may_select: bool) -> None:
        base, _, *indices = node.inputs
        is_fresh = base not in self.stored and (len(self.users[base]) == 1 or uniform_value(base) is not None)
        if may_select and is_fresh and not indices and box_of(op.layout, node.shape):
            self._selects.add(node)
        else:
            self._store(base, "it is updated in place")
            self._store(node, "it is an update in place")

    def _to_read_from(self, step: Node, operand: Node) -> Node:
        """What a step that runs alone needs in memory for `operand`: itself, or the array that it is a view of."""
        window = flat_view(operand, self.stored)
        if not window and step.op.shares_copies and isinstance(operand.op, ops.View):
            window = operand.inputs[0], operand.op.layout  # a copy is needed, which its other views can share
        if not window or not step.op.takes_window(window[1]):
            return operand
        source = window[0]
        is_worth_storing = step.op.is_library and source.size <= self.target.widest_base * operand.size
        return source if source in self.stored or is_worth_storing else operand

    def _store_before_overwrites(self) -> None:
        """A value read lazily from memory that is about to change must be computed first."""
        position = {node: number for number, node in enumerate(self.graph.nodes)}
        last_use = {node: position[users[-1]] if users else -1 for node, users in self.users.items()}
        last_use |= dict.fromkeys(self.graph.outputs, len(position))
        for node in self.graph.nodes:
            if not node.op.overwrites or not (node.op.runs_alone or self.is_in_place(node)):
                continue
            pending, seen = [node.inputs[number] for number in node.op.overwrites], set()
            while pending:
                for user in self.users[pending.pop()]:
                    if user in self.stored or user in seen or position[user] > position[node]:
                        continue
                    seen.add(user)
                    if last_use[user] > position[node]:
                        self._store(user, "what it is computed from is overwritten before its last use")
                    else:
                        pending.append(user)


def _is_over_pairs(reduction: Node, widest_source: int, target: Target) -> bool:
    """Whether it has about as many results as elements that they come from, as distances between all pairs do."""
    assert isinstance(reduction.op, ops.Reduce)
    if len(reduction.op.axes) > 1 or reduction.dtype.kind == "c" or reduction.size < target.many_results:
        return False
    return widest_source <= reduction.size * target.pairs_growth
