"""Traces one call into a graph, and notes how to turn the graph's outputs back into Python's results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusee.frontend import raising
from fusee.frontend.calls import entered
from fusee.frontend.joins import conflict
from fusee.frontend.reader import current_reader, made
from fusee.frontend.slots import Maybe
from fusee.frontend.syntax.nodes import RESULT
from fusee.functions.selections import Selection
from fusee.ir import ops
from fusee.ir.errors import UnsupportedError, located
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.layout import contiguous
from fusee.ir.simplify import simplify
from fusee.ir.source import Line
from fusee.ir.verifier import verify
from fusee.programs.arguments import Group, Overlaps, device_of, groups_of, is_array
from fusee.programs.keys import Key
from fusee.programs.outputs import Output, OutputFinder
from fusee.tracing import context, dispatch, proxies
from fusee.tracing.cells import Cell
from fusee.tracing.context import Trace
from fusee.tracing.prologue import Prologue
from fusee.tracing.scalars import Scalar
from fusee.tracing.tracer import argument, origin_line
from fusee.values import trees
from fusee.values.array_base import ArrayBase
from fusee.values.containers import attributes, items_of
from fusee.values.structures import Structure, statics
from fusee.values.trees import Flattener


@dataclass
class Staged:
    graph: Graph
    device: str
    prologue: Prologue
    groups: list[Group]
    overlaps: Overlaps
    scalars: list[int]  # the positions of the leaves that are the prologue's arguments
    labels: list[str]  # of all leaves
    structure: Structure  # of the result, and then of each rebound item
    rebinds: list[tuple[int, Any]]  # a container's number, and the key
    outputs: list[Output]
    decisions: dict[Line, str]  # what became of each Python loop


class Stager:
    def __init__(
        self, leaves: Sequence[Any], device: str, uploads_all: bool, shared: Overlaps, scalar_types: Mapping[int, type]
    ) -> None:
        """`scalar_types` has the positions of 0-d arrays that the function must see as scalars of those types."""
        self.leaves, self.uploads_all, self.shared, self.scalar_types = leaves, uploads_all, shared, scalar_types
        self.trace = Trace(device)
        self.groups = groups_of(leaves, shared, device != "cpu")
        self.cells: list[Cell] = []
        self.stand_ins: list[Any] = list(leaves)
        self.scalars = [position for position, leaf in enumerate(leaves) if not is_array(leaf)]
        self._reported = 0

    def news(self) -> str:
        """Empty while the trace hardly grows, since the user's code may be at a debugger's prompt."""
        length = self.trace.length
        before, self._reported = self._reported, length.operations + length.light_steps
        if not self.trace.is_open:
            return f"simplifying {length.operations:,} operations"
        is_growing = self._reported - before > 100
        return f"unrolled {length.operations:,} operations" if is_growing else ""

    def stage(self, function: Callable[..., Any], key: Key, donated: Collection[int], fast_math: bool) -> Staged:
        labels, structure = key.labels(function), key.structure
        with context.locating_errors(), self.trace.active(), proxies.installed(function, *statics(structure)):
            self._make_inputs(labels)
            initial = [cell.node for cell in self.cells]
            containers: list[Any] = []
            args, kwargs = trees.unflatten(structure, iter(self.stand_ins), containers)
            before = [items_of(container) for container in containers]
            with _unchanged_registered_nodes((args, kwargs)):
                for container in containers:
                    made(container)
                result = _called(function, args, kwargs)
            decisions = current_reader().decisions
            rebound = _rebound(containers, before)
            flattener = Flattener(containers=containers)
            result_structure = flattener.flatten((result, *rebound.values()))
            _refuse_selections(result_structure)
            self._record_writes(initial)
            outputs = OutputFinder(self.trace, self.groups, self.cells, self.stand_ins, donated).outputs(
                flattener.leaves
            )
        graph = simplify(self.trace.graph.remove_dead_nodes(), fast_math)
        _refuse_undefined(graph)
        verify(graph)
        return Staged(
            graph, self.trace.device, self.trace.prologue, self.groups, self.shared, self.scalars, labels,
            result_structure, list(rebound), outputs, decisions,
        )  # fmt: skip

    def _make_inputs(self, labels: Sequence[str]) -> None:
        trace = self.trace
        for position in self.scalars:
            self.stand_ins[position] = Scalar(trace, trace.prologue.argument(self.leaves[position]))
        for group in self.groups:
            first = self.leaves[group.first.position]
            is_numpy, device = not isinstance(first, ArrayBase), device_of(first)
            is_pinned = not is_numpy and first.is_pinned
            aligned = device != "cpu" and first._span.address % 16 == 0
            node = trace.input(Type(group.shape, group.dtype), device, labels[group.first.position], aligned)
            if device != trace.device and (is_numpy or is_pinned or self.uploads_all):
                node = trace.graph.add(ops.Transfer(trace.device), node)
            self.cells.append(Cell(trace, node, is_argument=True, is_pinned=is_pinned))
            for position, layout in group.members:
                self.stand_ins[position] = argument(self.cells[-1], layout, self.scalar_types.get(position))

    def _record_writes(self, initial: Sequence[Node]) -> None:
        graph = self.trace.graph
        for number, (group, cell) in enumerate(zip(self.groups, self.cells)):
            if cell.node is not initial[number]:
                group.is_written, final, target = True, cell.node, graph.inputs[number]
                if final.device != target.device:
                    graph.line = final.line
                    final = graph.add(
                        ops.Update(contiguous(target.shape)), target, graph.add(ops.Transfer("cpu"), final)
                    )
                graph.writes[number] = final


@contextlib.contextmanager
def _unchanged_registered_nodes(arguments: Any) -> Iterator[None]:
    """A registered class is rebuilt by its own function, so nothing tells how to write its attributes back."""
    flattener = Flattener()
    flattener.flatten(arguments)
    before = [dict(attributes(node)) for node in flattener.registered]
    yield
    for node, old in zip(flattener.registered, before):
        for name in (name for name, value in old.items() if getattr(node, name, None) is not value):
            raise UnsupportedError(
                f"the function rebinds {name!r} of a {type(node).__name__}, which is a registered pytree node. "
                "Write it in place with [...] =, return the new value, or leave the class unregistered."
            )


def _called(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        result = entered(function)(*args, **kwargs)
    except Exception as error:
        if not raising.may_have_raised():
            raise
        raising.record(error)  # since it comes second
        return None
    if type(result) is Maybe:
        refusal = conflict(RESULT, "None", "a value")
        refusal.line = origin_line(result.is_there)
        raise refusal
    return result


def _refuse_undefined(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, ops.Undefined):
            raise located(UnsupportedError, node.op.reason, node.line)
        for region in node.op.regions:
            _refuse_undefined(region)


def _refuse_selections(results: Structure) -> None:
    for value in statics(results):
        if type(value) is Selection:
            error = dispatch.data_dependent()
            error.line = origin_line(value.mask)
            raise error


def _rebound(containers: Sequence[Any], before: Sequence[dict[Any, Any]]) -> dict[tuple[int, Any], Any]:
    """The items and attributes that the function gave new values."""
    rebound: dict[tuple[int, Any], Any] = {}
    for number, (container, old) in enumerate(zip(containers, before)):
        new = items_of(container)
        if list(new) != list(old):
            added, removed = [key for key in new if key not in old], [key for key in old if key not in new]
            change = f"adds {added[0]!r} to" if added else f"removes {removed[0]!r} from" if removed else "reorders"
            raise UnsupportedError(
                f"the function {change} an argument's {type(container).__name__}, but it may only rebind the items and "
                "attributes that are there. Create them before the call, or return the new values."
            )
        rebound |= {(number, key): value for key, value in new.items() if value is not old[key]}
    return rebound
