"""Decides which values go to memory. All others are recomputed inside the kernels that use them.

Storing is the cautious choice: if every reader ends up in the writer's kernel, fusion removes the
store again.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.graph import Graph, Node, users_of
from fusee.ir.kernel.loops import TINY
from fusee.ir.layout import Layout, Shape, axes_of, coordinate_map
from fusee.ir.plan.ownership import origin, overwritten, under_views
from fusee.ir.simplify import uniform_value

# Costs per element, in additions.
LOAD, STORE = 8, 20
COSTLY = 12  # too much to repeat along a broadcast axis
KERNEL_NODES = 320  # past this, a kernel takes in only small expressions
SMALL_EXPRESSION = 12
SHORT = 16  # terms
LONG_SCATTER = 1 << 14  # elements
LONGEST_SELECT = 8  # updates of a fresh array that become choices inside one kernel

OPAQUE = (ops.Matmul, ops.Library, ops.Transfer, Cond, Loop)  # steps that read and write memory themselves
LEAVES = (ops.Parameter, ops.Iota)


class Box(NamedTuple):
    """A window that is a block of its base: the corner, the extents, and each window axis's base axis."""

    start: Shape
    extents: Shape
    axes: tuple[int | None, ...]


@functools.lru_cache(1024)
def box_of(layout: Layout, shape: Shape) -> Box | None:
    coordinates = coordinate_map(layout, shape)
    owners = {index.terms[0][0]: axis for axis, index in enumerate(coordinates) if index.terms}
    if any(len(index.terms) > 1 or not index.is_affine or any(s != 1 for _, s in index.terms) for index in coordinates):
        return None
    if len(owners) < sum(bool(index.terms) for index in coordinates):
        return None
    extents = tuple(index.hi - index.lo + 1 for index in coordinates)
    return Box(tuple(index.lo for index in coordinates), extents, tuple(map(owners.get, axes_of(layout.shape))))


def blas_order(layout: Layout) -> tuple[bool, int] | None:
    """Whether BLAS sees the last two axes as transposed, and their leading dimension, if it can see them."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    for transposed, (count, length, far, near) in enumerate(
        [(rows, columns, down, across), (columns, rows, across, down)]
    ):
        if (near == 1 or length == 1) and (far >= length or count == 1):
            return bool(transposed), far if count > 1 else length
    return None


def flat_view(node: Node, stored: Any) -> tuple[Node, Layout] | None:
    """`node` as one window onto a stored node, if it is one."""
    layout = None
    while node not in stored and isinstance(node.op, ops.View):
        layout = node.op.layout if layout is None else layout.within(node.op.layout)
        if layout is None:
            return None
        node = node.inputs[0]
    return (node, layout) if layout else None


class Storage:
    """`stored` maps each node that goes to memory to the reason. `selects` are updates done as choices."""

    def __init__(self, graph: Graph, serial_scatters: bool) -> None:
        self._serial_scatters = serial_scatters
        self.graph, self.users = graph, users_of(graph.nodes)
        self.stored: dict[Node, str] = {}
        self.selects: set[Node] = set()
        self._short: set[Node] = set()  # reductions that may be unrolled
        self._store_what_must_be()
        self._store_what_pays()
        self._store_before_overwrites()

    def is_in_place(self, update: Node) -> bool:
        return update in self.stored and update.inputs[0] in self.stored

    def _store(self, node: Node, reason: str) -> None:
        self.stored.setdefault(node, reason)

    def _store_what_must_be(self) -> None:
        in_arguments = {node for final in self.graph.writes.values() for node, _ in origin(final)[1]}
        depth: dict[Node, int] = {}
        widest: dict[Node, int] = {}  # the largest array in memory that each value is computed from
        for node in self.graph.nodes:
            op = node.op
            widest[node] = max([x.size if x in self.stored else widest[x] for x in node.inputs], default=1)
            if isinstance(op, ops.Reduce):
                terms = node.inputs[0].size  # a short sum over all pairs of small arrays is worth unrolling too
                if terms <= node.size * (SHORT if 4 * widest[node] <= terms else TINY):
                    self._short.add(node)
            if isinstance(op, (ops.Input, ops.Result, ops.Assert, *OPAQUE)):
                self._store(node, "")
            elif isinstance(op, ops.Constant) and node.size != 1 or isinstance(op, ops.Empty):
                self._store(node, "")
            elif isinstance(op, ops.Pack):
                self._store(node, "matmul is faster with the whole stack in this order")
            elif isinstance(op, ops.Cumulative) or (isinstance(op, ops.Reduce) and node not in self._short):
                self._store(node, "it is a reduction")
            elif isinstance(op, ops.Update):
                base = node.inputs[0]
                depth[node] = depth.get(base, 0) + 1
                fresh = base not in self.stored and (len(self.users[base]) == 1 or uniform_value(base) is not None)
                small = len(node.inputs) == 2 and depth[node] <= LONGEST_SELECT and node not in in_arguments
                if fresh and small and box_of(op.layout, node.shape):
                    self.selects.add(node)
                else:
                    self._store(base, "it is updated in place")
                    self._store(node, "it is an update in place")
            if isinstance(op, OPAQUE):
                for operand in node.inputs:
                    self._store_operand(node, operand)
        for output in self.graph.outputs:
            self._store(under_views(output), "it is a result")

    def _store_operand(self, step: Node, operand: Node) -> None:
        reason = f"{step.op.name} needs it in memory"
        window = flat_view(operand, self.stored)
        if not window and isinstance(step.op, ops.Matmul) and isinstance(operand.op, ops.View):
            window = operand.inputs[0], operand.op.layout  # a copy is needed, which its other views can share
        if window and isinstance(step.op, (ops.Matmul, ops.Library)):
            source, layout = window
            worthwhile = source in self.stored or source.size <= 2 * operand.size
            if worthwhile and (isinstance(step.op, ops.Library) or blas_order(layout)):
                operand = source
        elif window and isinstance(step.op, ops.Transfer) and window[0] in self.stored and window[1].is_contiguous:
            return
        self._store(operand, reason)

    def _estimate(self) -> dict[Node, tuple[int, int, int]]:
        """For each node, if nothing more were stored: its arithmetic, its large loads, and its nodes."""
        costs: dict[Node, tuple[int, int, int]] = {}
        for node in self.graph.nodes:
            work = loads = count = 0
            for operand in dict.fromkeys(node.inputs):
                more = (0, int(operand.size > 1), 1) if operand in self.stored else costs[operand]
                work, loads, count = (
                    work + more[0] * (operand.size > 1 or node.size == 1),
                    loads + more[1],
                    count + more[2],
                )
            if isinstance(node.op, ops.Elementwise):
                work += node.op.function.cost
            elif isinstance(node.op, ops.Reduce):
                times = node.inputs[0].size // max(node.size, 1)
                work, loads, count = (work + 1) * times, loads * times, count * times
            elif isinstance(node.op, ops.View) and node.size > node.inputs[0].size:
                work, loads = min(work, COSTLY) + loads, 0  # a broadcast operand stays in cache
            elif not isinstance(node.op, (ops.View, ops.Copy)) and node.inputs:
                work += 1
            costs[node] = min(work, 1000), min(loads, 1000), min(count + 1, 1000)
        return costs

    def _store_what_pays(self) -> None:
        """Walks back from the stored values, counting how often each element would be computed."""
        costs = self._estimate()
        # A use is a stored node and the path by which it reaches a value, with the number of evaluations.
        uses: dict[Node, dict[tuple[Node, int], float]] = {node: {} for node in self.graph.nodes}
        paths: dict[Any, int] = {}
        sizes: dict[Node, int] = {}
        cuts: set[Any] = set()
        for node in reversed(self.graph.nodes):
            own = uses.pop(node)
            if node not in self.stored and own and node.inputs:
                largest = max(sizes[root] for root, _ in own)
                # Cutting a long chain where it was cut before makes its kernels alike.
                limit = KERNEL_NODES // 2 if (node.line, node.op) in cuts else KERNEL_NODES
                if reason := self._reason(node, own, costs[node]):
                    self._store(node, reason)
                elif largest > limit and costs[node][2] > SMALL_EXPRESSION and _may_cut(node, largest):
                    self._store(node, "the kernel would grow too large")
                    cuts.add((node.line, node.op))
            if node in self.stored:
                own, sizes[node] = {(node, 0): node.inputs[0].size if isinstance(node.op, ops.Assert) else node.size}, 0
            for root, _ in own:
                sizes[root] += 1 + (node.op.function.cost // 4 if isinstance(node.op, ops.Elementwise) else 0)
            for position, operand in enumerate(node.inputs):
                if operand not in self.stored and operand.inputs:
                    moves, share = _reach(node, position, node in self.selects, node not in self.stored)
                    for (root, path), count in own.items():
                        if moves is not None and operand.size > 1:
                            path = paths.setdefault((path, moves), len(paths) + 1)
                        uses[operand][root, path if operand.size > 1 else 0] = count * share

    def _reason(self, node: Node, uses: dict[tuple[Node, int], float], cost: tuple[int, int, int]) -> str | None:
        work, loads, _ = cost
        if isinstance(node.op, (ops.View, ops.Copy)):
            return None
        # A tiny reduction is unrolled only into a larger one, which could not otherwise take it in.
        if isinstance(node.op, ops.Reduce) and not all(
            isinstance(root.op, ops.Reduce) and root not in self._short for root, _ in uses
        ):
            return "it is a reduction"
        if self._serial_scatters and work >= 2 * COSTLY and node.size >= LONG_SCATTER:
            if any(_scatters_elements(user) for user in self.users[node]):
                return "it is costly, and the scatter that uses it runs one element at a time"
        repeats = sum(min(count, node.size) for count in uses.values()) / node.size
        if (repeats - 1) * (work + LOAD * (loads - 1)) > STORE or (len(uses) > 16 and work > 2):
            return "it is used in several places and costs more to recompute"
        picks_elements = isinstance(node.op, ops.Gather) and node.inputs[1].size == node.size
        if (work >= COSTLY or picks_elements) and node.size > 1 and max(uses.values()) > TINY * node.size:
            return "it is costly and each element is used many times"
        return None

    def _store_before_overwrites(self) -> None:
        """A value read lazily from memory that is about to change must be computed first."""
        position = {node: number for number, node in enumerate(self.graph.nodes)}
        outputs = set(self.graph.outputs)
        for node in self.graph.nodes:
            if not overwritten(node) or (isinstance(node.op, ops.Update) and not self.is_in_place(node)):
                continue
            pending, seen = [node.inputs[number] for number in overwritten(node)], set()
            while pending:
                for user in self.users[pending.pop()]:
                    if user in self.stored or user in seen or position[user] > position[node]:
                        continue
                    seen.add(user)
                    if user in outputs or any(position[later] > position[node] for later in self.users[user][-1:]):
                        self._store(user, "what it is computed from is overwritten before its last use")
                    else:
                        pending.append(user)


def _scatters_elements(node: Node) -> bool:
    is_scatter = isinstance(node.op, ops.Update) and len(node.inputs) > 2 and not node.op.unique
    return is_scatter and node.inputs[2].size == node.inputs[1].size


def _may_cut(node: Node, kernel_size: int) -> bool:
    if isinstance(node.op, ops.View):
        return node.size <= node.inputs[0].size and kernel_size > 2 * KERNEL_NODES
    return True


def _reach(node: Node, position: int, is_select: bool, is_unrolled: bool) -> tuple[Any, float]:
    """How `node` reindexes an operand (None if it doesn't), and the operand's evaluations for each of its own."""
    operand = node.inputs[position]
    if isinstance(node.op, (ops.Elementwise, ops.Cast, ops.Copy, ops.Assert)) or (is_select and position == 0):
        return None, 1
    if isinstance(node.op, (ops.View, ops.Gather)):
        return (node.op, node.inputs[1:], position), 1
    if isinstance(node.op, ops.Reduce) and not is_unrolled:
        return None, operand.size / node.size
    if isinstance(node.op, ops.Update) and position > 1:
        return (node, position), math.prod(node.inputs[1].shape) / node.size
    return (node, position), operand.size / node.size
