"""Finds the products that are never stored, as the scores of attention needn't be.

Such a product is far larger than its operands. All that is computed from it goes element by element until it is
reduced along one of the matrix's two axes, or multiplied by a narrow matrix. Each of those consumers computes the
product again, a tile at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import ops, sizes
from fusee.ir.graph import Graph, Node, users_of
from fusee.ir.layout import coordinate_map
from fusee.ir.plan.demand import Demand
from fusee.ir.plan.options import Options
from fusee.ir.targets.target import Target

BATCH, ROW, COLUMN = range(3)
Roles = tuple[frozenset[int], ...]  # for each of a value's axes, those of the product that it moves along


class _Reach(NamedTuple):
    values: dict[Node, Roles]
    consumers: dict[Node, tuple[int, int]]  # the axis of their operand that they reduce, and its role


class NestedProducts:
    def __init__(self, graph: Graph, candidates: Sequence[Node], options: Options, demand: Demand) -> None:
        """`candidates` are the products that a kernel could compute."""
        self.products: dict[Node, set[int]] = {}  # with the operands that each consumer reads only once
        self.values: set[Node] = set()
        self.consumers: dict[Node, int] = {}
        self._users, self._roots, self._candidates = users_of(graph.nodes), set(graph.roots), set(candidates)
        self._positions, self._demand = {node: number for number, node in enumerate(graph.nodes)}, demand
        reaches = {x: found for x in candidates if (found := self._reach(x, options.target(x.device)))}
        for product, reach in reaches.items():
            together = [other for other in reaches.values() if not other.values.keys().isdisjoint(reach.values)]
            consumers, target = {x for other in together for x in other.consumers}, options.target(product.device)
            passes = sum(isinstance(x.op, ops.Matmul) for x in consumers)
            if len(consumers) - passes > target.most_nested_totals:
                continue
            if _is_worth_repeating(product, max(1, passes), target) and self._agrees(reach):
                self._add(product, reach)

    def _agrees(self, reach: _Reach) -> bool:
        """With those found so far: products nest only one deep, and in one operand."""
        if not self.consumers.keys().isdisjoint(reach.values):
            return False
        for consumer, (axis, _) in reach.consumers.items():
            inside = [x for x in consumer.inputs if x in reach.values or x in self.values]
            if len(inside) > 1 or self.consumers.get(consumer, axis) != axis or consumer in self.products:
                return False
        return True

    def _add(self, product: Node, reach: _Reach) -> None:
        walked = {role for _, role in reach.consumers.values()}
        self.products[product] = {position for position, role in enumerate((ROW, COLUMN)) if role not in walked}
        self.values.update(reach.values)
        self.consumers |= {consumer: axis for consumer, (axis, _) in reach.consumers.items()}

    def _reach(self, product: Node, target: Target) -> _Reach | None:
        if not _is_worth_repeating(product, 1, target):
            return None
        roles = [BATCH] * (len(product.shape) - 2) + [ROW, COLUMN]
        reach = _Reach({product: tuple(frozenset([role]) for role in roles)}, {})
        pending = [product]
        while pending:
            value = min(pending, key=self._positions.__getitem__)
            pending.remove(value)
            if value in self._roots or value.dtype.kind == "c" or self._demand.of_value(value):
                return None
            if len(reach.values) > target.most_nested_nodes:
                return None
            for user in self._users[value]:
                if consumed := self._consumed(user, value, reach.values[value], target):
                    reach.consumers[user] = consumed
                elif not (followed := _followed(user, value, reach.values[value])):
                    return None
                elif user not in reach.values:
                    reach.values[user] = followed
                    pending.append(user)
                elif _moving(user, reach.values[user]) != _moving(user, followed):  # as in x + x.T
                    return None
        return reach

    def _consumed(self, user: Node, value: Node, roles: Roles, target: Target) -> tuple[int, int] | None:
        rank = len(value.shape)
        if isinstance(user.op, ops.Reduce) and not self._demand.of_operand(user, 0):
            along = [axis for axis in user.op.axes if roles[axis] in ({ROW}, {COLUMN})]
            if not along:
                return None
            axis, free = along[-1], range(rank)
        elif user in self._candidates and user.inputs.count(value) == 1:
            position = user.inputs.index(value)
            if user.shape[-1 - position] > target.widest_nested_side:
                return None
            axis, free = rank - 1 - position, range(rank - 2, rank)
        else:
            return None
        if roles[axis] not in ({ROW}, {COLUMN}) or value.shape[axis] <= 2 * target.few_rows:
            return None
        rows = math.prod(value.shape[each] for each in free if roles[each] == {ROW, COLUMN} - roles[axis])
        is_starved = (
            value.shape[axis] > target.starved_by * rows and value.size < value.shape[axis] * target.enough_nested_rows
        )
        return None if is_starved or rows <= target.few_rows else (axis, min(roles[axis]))


def _moving(value: Node, roles: Roles) -> list[frozenset[int]]:
    return [own for own, extent in zip(roles, value.shape) if extent > 1]


def _followed(user: Node, value: Node, roles: Roles) -> Roles | None:
    """The roles of the user's axes, if it has an element for each of the value's."""
    if isinstance(user.op, (ops.Elementwise, ops.Cast)) or type(user.op) is ops.Copy:
        return roles
    if not isinstance(user.op, ops.View) or not sizes.always_equal(user.size, value.size) or user.op.layout.may_repeat:
        return None
    moved: list[frozenset[int]] = [frozenset()] * len(user.shape)
    for own, index in zip(roles, coordinate_map(user.op.layout, value.shape)):
        for axis in index.variables():
            moved[axis.key[1]] |= own
    return tuple(moved)


def _is_worth_repeating(product: Node, passes: int, target: Target) -> bool:
    """Each of several passes reads the operands again, so the product must be that much larger than they are."""
    (rows, columns), terms = product.shape[-2:], product.inputs[0].shape[-1]
    if terms > target.widest_nested_side or product.size < target.least_nested_size:
        return False
    return 2 * rows * columns >= (3 * passes - 2) * terms * (rows + columns)
