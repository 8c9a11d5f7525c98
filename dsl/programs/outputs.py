"""Where each leaf of a call's results comes from."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fusee import modes
from fusee.ir import ops
from fusee.ir.dtypes import DType
from fusee.ir.graph import Node
from fusee.ir.inheritance import origin
from fusee.ir.layout import Layout, contiguous
from fusee.programs.arguments import Group
from fusee.tracing.cells import Cell, DerivedCell
from fusee.tracing.context import Trace
from fusee.tracing.operands import copied, lift
from fusee.tracing.scalars import Scalar, prologue_number
from fusee.tracing.tracer import (
    Tracer,
    cell_of,
    from_node,
    is_writeable,
    layout_of,
    node_of,
    order_of,
    picks_of,
    scalar_type,
    underlying,
)
from fusee.values.array_base import ArrayBase


@dataclass(frozen=True)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Replayed:
    """One of the prologue's values."""

    number: int


@dataclass(frozen=True)
class Computed:
    """One of the graph's outputs, which is one int."""

    number: int


@dataclass(frozen=True)
class Argument:
    """The very leaf that was passed."""

    position: int


@dataclass(frozen=True)
class _View:
    number: int
    layout: Layout
    shift: Replayed | Computed | None  # what is added to the layout's offset
    writeable: bool
    scalar: type | None  # what a 0-d value is converted to on the host


class ViewOfGroup(_View):
    """Of the memory of some arguments."""


@dataclass(frozen=True)
class ViewOfResult(_View):
    """Of one of the graph's outputs."""

    is_whole: bool


@dataclass(frozen=True)
class Derived:
    """Another output's memory, read in another way."""

    whole: Output
    dtype: DType
    part: int  # which of the elements of this dtype that each of the whole's has room for

    def read(self, whole: Any) -> Any:
        if isinstance(whole, ArrayBase):
            return whole._reinterpreted(self.dtype, self.part)
        if whole.dtype.kind == "c":
            return whole.imag if self.part else whole.real
        return whole.view(self.dtype)


Output: TypeAlias = Fixed | Replayed | Argument | ViewOfGroup | ViewOfResult | Derived


class OutputFinder:
    """Adds to the graph's outputs whatever can't be returned in another way."""

    def __init__(
        self,
        trace: Trace,
        groups: Sequence[Group],
        cells: Sequence[Cell],
        stand_ins: Sequence[Any],
        donated: Collection[int],
    ) -> None:
        self.trace, self.graph, self.groups, self.donated = trace, trace.graph, groups, donated
        unmoved = {cell: n for n, cell in enumerate(cells) if cell.node.device == self.graph.inputs[n].device}
        unmoved = {cell: number for cell, number in unmoved.items() if not groups[number].is_resident}
        arrays = [(position, x) for position, x in enumerate(stand_ins) if type(x) is Tracer]
        self.positions = {id(x): position for position, x in arrays if cell_of(x) in unmoved}
        self.in_groups = {cell: number for cell, number in unmoved.items() if not groups[number].copy}
        self.in_results: dict[Cell, int] = {}
        self._can_derive = not modes.current.get().exports
        self._can_read_offsets = self._can_derive and self._is_all_on_host()

    def _is_all_on_host(self) -> bool:
        return self.trace.device == "cpu" and all(node.device in (None, "cpu") for node in self.graph.nodes)

    def outputs(self, leaves: Sequence[Any]) -> list[Output]:
        values = [leaf if self._stays_on_host(leaf) else lift(leaf) for leaf in leaves]
        sharers = collections.Counter(self._shared_cell(cell_of(x)) for x in values if type(x) is Tracer)
        return [self._output(x, sharers) for x in values]

    def _shared_cell(self, cell: Cell) -> Cell:
        return cell.holder if self._can_derive else cell

    def _stays_on_host(self, leaf: Any) -> bool:
        """Python scalars do, and so do NumPy's if the call does."""
        if type(leaf) is Tracer:
            return False
        is_python = leaf.__class__ in (int, float, complex, bool)
        return is_python or (isinstance(leaf, np.generic) and self.trace.device == "cpu")

    def _output(self, x: Any, sharers: collections.Counter[Cell]) -> Output:
        if type(x) is Scalar:
            return Replayed(prologue_number(x))
        if type(x) is not Tracer:
            return Fixed(x)
        if id(x) in self.positions:
            return Argument(self.positions[id(x)])
        cell, scalar = cell_of(x), scalar_type(x)
        if isinstance(cell, DerivedCell) and self._can_derive and not scalar:
            if cell.holder in self.in_groups or sharers[cell.holder] > 1:
                return Derived(self._output(underlying(x), sharers), x.dtype, cell.position)
        writeable = is_writeable(x) and not _is_part_of_argument(cell)
        self.trace.adopt(cell.node, cell.trace)
        is_shared = cell in self.in_groups or sharers[cell] > 1
        if _is_picked_by_data(x) and not (is_shared and self._can_read_offsets):
            x = copied(x, order_of(x))
        elif not is_shared and self._wastes_memory(x):
            x = copied(x, order_of(x))
        return self._view(x, writeable, scalar)

    def _wastes_memory(self, x: Tracer) -> bool:
        """Whether it is a part of a value that needn't otherwise be made whole."""
        cell = cell_of(x)
        if cell.is_pinned and not cell.is_argument:  # a copy wouldn't be pinned
            return False
        return x.size < cell.node.size and not isinstance(cell.node.op, (ops.Matmul, ops.Result))

    def _view(self, x: Tracer, writeable: bool, scalar: type | None) -> Output:
        cell, layout, shift = cell_of(x), layout_of(x), self._shift(x)
        if cell not in self.in_groups and cell not in self.in_results:
            self._place(cell)
        if cell in self.in_groups:
            return ViewOfGroup(self.in_groups[cell], layout, shift, writeable, scalar)
        is_whole = layout == contiguous(cell.node.shape) and shift is None and writeable
        return ViewOfResult(self.in_results[cell], layout, shift, writeable, scalar, is_whole)

    def _shift(self, x: Tracer) -> Replayed | Computed | None:
        picks: Sequence[Any] = picks_of(x)
        if not _is_picked_by_data(x):
            offset: Any = sum((pick.place % pick.extent) * pick.stride for pick in picks)
            return Replayed(prologue_number(offset)) if picks else None
        offset = sum((from_node(pick.node()) % pick.extent) * pick.stride for pick in picks)
        self.graph.outputs.append(node_of(offset))
        return Computed(len(self.graph.outputs) - 1)

    def _place(self, cell: Cell) -> None:
        if (number := self._donor(cell.node)) is not None:
            self.groups[number].is_written, self.graph.writes[number] = True, cell.node
            self.in_groups[cell] = number
        else:
            self.in_results[cell] = len(self.graph.outputs)
            self.graph.outputs.append(cell.node)

    def _donor(self, node: Node) -> int | None:
        """The donated input that `node` is an update of. It can be updated in place, and returned."""
        first = origin(node)
        if first is node or first not in self.graph.inputs:
            return None
        number = self.graph.inputs.index(first)
        group = self.groups[number]
        is_free = number not in self.graph.writes and not group.copy
        return number if is_free and all(position in self.donated for position in group.positions) else None


def _is_part_of_argument(cell: Cell) -> bool:
    """A part of it is a copy if it was uploaded. A write to that must not pass for one to the argument."""
    return isinstance(cell, DerivedCell) and cell.holder.is_argument


def _is_picked_by_data(x: Tracer) -> bool:
    return any(not isinstance(pick.place, Scalar) for pick in picks_of(x))
