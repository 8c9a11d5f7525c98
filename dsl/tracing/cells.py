"""A cell: the memory that traced arrays are views of. It holds a node of the graph.

A write gives the cell a new node, so every view sees it and mutation is recorded as pure updates.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusee.ir import build, ops, sizes
from fusee.ir.dtypes import I64, DType
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Node
from fusee.ir.layout import Layout, contiguous
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.scalars import Scalar, parameter_node


class Pick(NamedTuple):
    """An axis that was indexed by a scalar known only when the program runs."""

    place: Scalar | Cell  # which holds one int64
    extent: int
    stride: int

    def node(self) -> Node:
        return parameter_node(self.place, I64) if isinstance(self.place, Scalar) else self.place.read(contiguous(()))


def with_picked_axes(layout: Layout, picks: Sequence[Pick]) -> Layout:
    """`layout` with those axes put back in front."""
    extents, strides = [pick.extent for pick in picks], [pick.stride for pick in picks]
    return Layout((*extents, *layout.shape), (*strides, *layout.strides), layout.offset).canonical()


class Cell:
    __slots__ = ("trace", "node", "is_argument", "is_pinned", "is_mutable", "twins", "is_padded", "is_listed")

    def __init__(self, trace: Trace, node: Node, is_argument: bool = False, is_pinned: bool = False) -> None:
        self.trace, self.node, self.is_argument, self.is_pinned = trace, node, is_argument, is_pinned
        self.is_mutable = True  # a scalar's isn't
        self.is_padded = False  # the user sees only a run-time length of it
        self.is_listed = False  # a traced list has a copy of it, where Python's would have the array itself
        self.twins: dict[Cell, str] = {}  # that may be the same memory, each with the variable that makes it so

    @property
    def holder(self) -> Cell:
        """The cell whose node changes when this one is written."""
        return self

    def node_in(self, trace: Trace) -> Node:
        if self.is_mutable:
            trace.borrow(self.holder)
        return trace.adopt(self.node, self.trace)

    def require_trace(self) -> None:
        if not self.trace.is_open or not context.active_trace():
            raise context.escaped(self.node.line)

    def read(self, layout: Layout, picks: Sequence[Pick] = (), indices: Sequence[Node] = ()) -> Node:
        """The window `layout`, whose leading axes `indices` pick along."""
        self.require_trace()
        is_own = type(self) is Cell and self.trace is context.active_trace()
        if is_own and not picks and not indices and sizes.always_same(layout, contiguous(self.node.shape)):
            return self.node  # no node is added, so the user's line needn't be found
        trace = context.current()
        base = self.node_in(trace)
        if not picks and not indices:
            return build.view(trace.graph, base, layout)
        return trace.graph.add(ops.Gather(with_picked_axes(layout, picks)), base, *_all_indices(picks, indices))

    def write(
        self,
        value: Node,
        layout: Layout,
        picks: Sequence[Pick] = (),
        indices: Sequence[Node] = (),
        combine: str | None = None,
        unique: bool = False,
    ) -> None:
        trace = context.current()
        if not trace.borrow(self.holder):
            trace.adopt(self.node, self.trace)
            raise UnsupportedError(
                "a function passed to a transformation, such as grad or vmap, writes into an array from outside it. "
                "Pass the array in, and return it."
            )
        if self.holder.is_listed:
            raise written_in_list()
        graph = trace.graph
        for twin, variable in self.holder.twins.items():
            if twin.trace.is_open and trace.borrow(twin):
                twin.node = graph.add(ops.Undefined(twin.node.type, twin.node.device, _may_be_changed(variable)))
        if self.is_pinned and self.node.device and value.device not in (None, self.node.device):
            value = graph.add(ops.Transfer(self.node.device), value)
        keeps_memory = self.is_argument or self.is_pinned
        if not (keeps_memory or picks or indices) and layout.is_whole(self.node.shape):
            self.node = graph.add(ops.Copy(), build.reshape(graph, value, self.node.shape))
            return
        places = _all_indices(picks, indices)
        self.node = graph.add(ops.Update(with_picked_axes(layout, picks), combine, unique), self.node, value, *places)


def written_in_list() -> UnsupportedError:
    return UnsupportedError(
        "an array that a compiled loop or branch appends to a list is also written, which would change that item. "
        "Append its .copy()."
    )


def _may_be_changed(variable: str) -> str:
    return (
        f"which array {variable} is depends on a compiled loop or branch, so this write may change an array that is "
        "used later, or belongs to the caller. Use .copy() where it is assigned, or assign to it with [...] =."
    )


def _all_indices(picks: Sequence[Pick], indices: Sequence[Node]) -> list[Node]:
    picked = [pick.node() for pick in picks]
    if indices:
        picked = [build.broadcast(context.current().graph, index, indices[0].shape) for index in picked]
    return [*picked, *indices]


class DerivedCell(Cell):
    """Another cell's memory, read in another way. Reads and writes go through to that one."""

    __slots__ = ("whole", "_seen")

    def __init__(self, whole: Cell) -> None:
        self.whole = whole
        self.is_argument, self.is_pinned, self.is_mutable = False, False, True
        self.is_padded = self.is_listed = False
        self._seen: tuple[Node | None, Node] = None, whole.node

    @property
    def holder(self) -> Cell:
        return self.whole.holder

    @property
    def trace(self) -> Trace:  # type: ignore[override]
        return self.whole.trace

    @property
    def node(self) -> Node:
        if self._seen[0] is not self.whole.node:
            self._seen = self.whole.node, self._derived()
        return self._seen[1]

    @node.setter
    def node(self, value: Node) -> None:
        self.whole.write(self._whole_with(value), contiguous(value.shape))

    @property
    def position(self) -> int:
        """Of each of its elements, within one of the whole's."""
        return 0

    def _derived(self) -> Node:
        raise NotImplementedError

    def _whole_with(self, value: Node) -> Node:
        raise NotImplementedError


class PartCell(DerivedCell):
    """The real or the imaginary parts of a complex cell."""

    __slots__ = ("part",)

    def __init__(self, whole: Cell, part: str) -> None:
        super().__init__(whole)
        self.part = part

    @property
    def position(self) -> int:
        return int(self.part == "imag")

    def _derived(self, part: str | None = None) -> Node:
        return self.trace.graph.add(build.elementwise(part or self.part), self.whole.node)

    def _whole_with(self, value: Node) -> Node:
        parts = (value, self._derived("imag")) if self.part == "real" else (self._derived("real"), value)
        return self.trace.graph.add(build.elementwise("complex"), *parts)


class BitsCell(DerivedCell):
    """The same bits, as another dtype of the same size."""

    __slots__ = ("dtype",)

    def __init__(self, whole: Cell, dtype: DType) -> None:
        super().__init__(whole)
        self.dtype = dtype

    def _derived(self) -> Node:
        return self.trace.graph.add(ops.Cast(self.dtype, bits=True), self.whole.node)

    def _whole_with(self, value: Node) -> Node:
        return self.trace.graph.add(ops.Cast(self.whole.node.dtype, bits=True), value)
