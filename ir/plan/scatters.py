"""Rewrites a scatter whose indices may repeat, where a target can't resolve the repeats as it stores."""

from __future__ import annotations

import math

from fusee.ir import build, dtypes, ops
from fusee.ir.build import apply
from fusee.ir.dtypes import I64, DType
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.layout import Layout, contiguous
from fusee.ir.targets.target import Target


def expand_scatter(
    graph: Graph, op: ops.Update, inputs: list[Node], target: Target, deterministic: bool
) -> Node | None:
    if op.combine is None:
        return None if target.stores_in_order else _scatter_last_wins(graph, op, *inputs)
    if _combines_in_memory(op.combine, inputs[0].dtype, target, deterministic):
        return None
    return _scatter_sorted(graph, op, *inputs)


def _combines_in_memory(combine: str, dtype: DType, target: Target, deterministic: bool) -> bool:
    if target.stores_in_order and (dtype.kind in "iu" or dtype.char in "fd"):
        return True
    if dtype.kind in "iu":  # there are atomics for these
        return dtype.itemsize >= 4 and combine != "multiply"
    return combine == "add" and dtype.char in "fdFD" and (target.stores_in_order or not deterministic)


def _slots(graph: Graph, layout: Layout, indices: tuple[Node, ...]) -> tuple[Node, int]:
    """One number for the slot that each tuple of indices picks, and the count, which marks a bad tuple."""
    count = math.prod(layout.shape[: len(indices)])
    slot, valid = build.scalar(graph, 0, I64), build.scalar(graph, True, dtypes.BOOL)
    for index, extent in zip(indices, layout.shape):
        wrapped = apply(graph, "where", apply(graph, "less", index, 0), apply(graph, "add", index, extent), index)
        inside = apply(graph, "less", build.cast(graph, wrapped, dtypes.U64), extent)
        slot = apply(graph, "add", apply(graph, "multiply", slot, extent), wrapped)
        valid = apply(graph, "bitwise_and", valid, inside)
    return apply(graph, "where", valid, slot, count), count


def _only_where(graph: Graph, op: ops.Update, chosen: Node, base: Node, value: Node, *indices: Node) -> Node:
    """The scatter of just the `chosen` elements, which must not meet. The others go out of range."""
    first = apply(graph, "where", chosen, indices[0], op.layout.shape[0])
    return graph.add(ops.Update(op.layout, op.combine, unique=True), base, value, first, *indices[1:])


def _scatter_last_wins(graph: Graph, op: ops.Update, base: Node, value: Node, *indices: Node) -> Node:
    """Finds the last writer of each slot first. Only the slots that are written are ever touched."""
    shape = indices[0].shape
    if isinstance(value.op, ops.View) and not any(value.op.layout.strides[: len(shape)]):
        return graph.add(ops.Update(op.layout, unique=True), base, value, *indices)  # any writer will do
    slot, count = _slots(graph, op.layout, indices)
    table, turn = contiguous((count,)), build.reshape(graph, graph.add(ops.Iota(slot.size)), shape)
    last = graph.add(ops.Empty(Type((count,), I64)))
    last = graph.add(ops.Update(table, unique=True), last, build.full(graph, shape, 0, I64), slot)
    last = graph.add(ops.Update(table, "maximum"), last, turn, slot)
    wins = apply(graph, "equal", graph.add(ops.Gather(table), last, slot), turn)
    return _only_where(graph, op, wins, base, value, *indices)


def _scatter_sorted(graph: Graph, op: ops.Update, base: Node, value: Node, *indices: Node) -> Node:
    """Sorts the writes by slot and combines each run in a fixed tree, so that every run gives the same bits."""
    assert op.combine
    length, rest = indices[0].size, op.layout.shape[len(indices) :]
    slot = build.reshape(graph, _slots(graph, op.layout, indices)[0], (length,))
    (order,) = build.call(graph, ops.Library("argsort", (("kind", "stable"),), (slot.type,)), slot)

    def in_order(x: Node, row: tuple[int, ...] = ()) -> Node:
        return graph.add(ops.Gather(contiguous((length, *row))), x, order)

    def same_slot(distance: int) -> Node:
        earlier, later = (build.narrow(graph, slot, 0, start, length - distance) for start in (0, distance))
        return apply(graph, "equal", earlier, later)

    slot, value, distance = in_order(slot), in_order(value, rest), 1
    while distance < length:
        earlier, later = (build.narrow(graph, value, 0, start, length - distance) for start in (0, distance))
        joins = build.spread(graph, same_slot(distance), later.shape, [0])
        later = apply(graph, "where", joins, apply(graph, op.combine, earlier, later), later)
        value = build.concatenate(graph, [build.narrow(graph, value, 0, 0, distance), later], 0)
        distance *= 2
    ends = [apply(graph, "invert", same_slot(1)), build.full(graph, (1,), True, dtypes.BOOL)]
    return _only_where(graph, op, build.concatenate(graph, ends, 0), base, value, *map(in_order, indices))
