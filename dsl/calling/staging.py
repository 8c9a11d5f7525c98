"""Traces one call into a graph, and notes how to turn the graph's outputs back into Python's results."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusee.calling import trees
from fusee.calling.arguments import Group, Overlaps, device_of, groups_of, is_array
from fusee.calling.trees import Flattener, Structure
from fusee.functions.selections import Selection
from fusee.ir import ops
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.ownership import origin
from fusee.ir.simplify import simplify
from fusee.ir.verifier import verify
from fusee.tracing import context, dispatch, proxies
from fusee.tracing.context import Trace
from fusee.tracing.prologue import Prologue
from fusee.tracing.scalars import Scalar, replayed
from fusee.tracing.tracer import Cell, PartCell, Tracer, copied, lift, order_of


class Output(NamedTuple):
    """Where one leaf of the results comes from."""

    source: str  # "result", "group" (a view of an argument), "argument", "prologue" or "constant"
    number: Any
    layout: Layout | None = None  # None for a whole result
    shift: int | None = None  # the prologue's value that is added to the layout's offset
    writeable: bool = True
    scalar: type | None = None  # what a 0-d value is converted to on the host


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


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def argument_names(signature: inspect.Signature | None, count: int) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{number}]" for number in range(len(names), count))][:count]


def labels_of(function: Callable[..., Any], structure: Structure) -> list[str]:
    """`structure` is that of (args, kwargs)."""
    positional, named = structure[2]
    names = [*argument_names(signature_of(function), len(positional[2])), *named[1][1]]
    return [path for name, child in zip(names, positional[2] + named[2]) for path in trees.paths(child, name)]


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
        return f"unrolled {length.operations:,} operations; fusee.fori_loop avoids this" * is_growing

    def stage(
        self, function: Callable[..., Any], structure: Structure, donated: Collection[int], fast_math: bool
    ) -> Staged:
        labels = labels_of(function, structure)
        with context.locating_errors(), self.trace.active(), proxies.installed(function, *trees.statics(structure)):
            self._make_inputs(labels)
            initial = [cell.node for cell in self.cells]
            containers: list[Any] = []
            args, kwargs = trees.unflatten(structure, iter(self.stand_ins), containers)
            before = [trees.items_of(container) for container in containers]
            with _unchanged_registered_nodes((args, kwargs)):
                result = function(*args, **kwargs)
            rebound = _rebound(containers, before)
            flattener = Flattener(containers=containers)
            result_structure = flattener.flatten((result, *rebound.values()))
            _refuse_selections(result_structure)
            self._record_writes(initial)
            outputs = self._outputs(flattener.leaves, donated)
        graph = simplify(self.trace.graph.remove_dead_nodes(), fast_math)
        verify(graph)
        return Staged(
            graph, self.trace.device, self.trace.prologue, self.groups, self.shared, self.scalars, labels,
            result_structure, list(rebound), outputs,
        )  # fmt: skip

    def _make_inputs(self, labels: Sequence[str]) -> None:
        trace = self.trace
        for position in self.scalars:
            self.stand_ins[position] = Scalar(trace, trace.prologue.argument(self.leaves[position]))
        for group in self.groups:
            first = self.leaves[group.first.position]
            is_numpy, device = type(first) is np.ndarray, device_of(first)
            aligned = device != "cpu" and first._span.address % 16 == 0
            node = trace.input(Type(group.shape, group.dtype), device, labels[group.first.position], aligned)
            if device != trace.device and (is_numpy or first.is_pinned or self.uploads_all):
                node = trace.graph.add(ops.Transfer(trace.device), node)
            self.cells.append(Cell(trace, node, is_argument=True, is_pinned=not is_numpy and first.is_pinned))
            for position, layout in group.members:
                self.stand_ins[position] = Tracer(self.cells[-1], layout)
                self.stand_ins[position]._is_argument = True
        for position, kind in self.scalar_types.items():
            self.stand_ins[position]._is_scalar, self.stand_ins[position]._is_weak = True, kind in (int, float)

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

    def _outputs(self, leaves: Sequence[Any], donated: Collection[int]) -> list[Output]:
        trace, graph = self.trace, self.trace.graph
        graph_inputs = {cell: number for number, cell in enumerate(self.cells)}
        aliases = {c: n for c, n in graph_inputs.items() if c.node.device == graph.inputs[n].device}
        aliases = {cell: number for cell, number in aliases.items() if not self.groups[number].is_packed}
        untouched = {id(stand_in): position for position, stand_in in enumerate(self.stand_ins)}
        values = [self._returnable(leaf) for leaf in leaves]
        sharers = collections.Counter(x._cell for x in values if type(x) is Tracer)
        numbers: dict[Cell, int] = {}
        outputs = []
        for x in values:
            if type(x) is not Tracer:
                is_replayed = type(x) is Scalar
                outputs.append(Output("prologue", replayed(_same, x)._number) if is_replayed else Output("constant", x))
                continue
            if id(x) in untouched and x._cell.node.device == graph.inputs[graph_inputs[x._cell]].device:
                outputs.append(Output("argument", untouched[id(x)]))
                continue
            scalar = type(x.dtype.type(0).item()) if x._is_weak else x.dtype.type if x._is_scalar else None
            cell, writeable = x._cell, x._writeable and not _is_part_of_argument(x._cell)
            trace.adopt(cell.node, cell.trace)
            is_part = x._layout.size < cell.node.size and not isinstance(cell.node.op, (ops.Matmul, ops.Result))
            is_part &= cell.is_argument or not cell.is_pinned  # a copy wouldn't be pinned
            if any(type(pick.place) is Tracer for pick in x._picks) or (
                is_part and sharers[cell] == 1 and cell not in aliases
            ):
                x = copied(x, order_of([x._layout]))  # just the part that is returned
            shift = _shift(x._picks) if x._picks else None
            if x._cell not in aliases and x._cell not in numbers:
                if (number := self._donor(x._cell.node, donated)) is not None:
                    aliases[x._cell] = number
                else:
                    numbers[x._cell] = len(graph.outputs)
                    graph.outputs.append(x._cell.node)
            if x._cell in aliases:
                outputs.append(Output("group", aliases[x._cell], x._layout, shift, writeable, scalar))
            else:
                is_whole = x._layout == contiguous(x._cell.node.shape) and shift is None and writeable
                outputs.append(
                    Output("result", numbers[x._cell], None if is_whole else x._layout, shift, writeable, scalar)
                )
        return outputs

    def _returnable(self, leaf: Any) -> Any:
        """Python scalars stay on the host, and so do NumPy's if the call does."""
        is_python = type(leaf) is not Tracer and leaf.__class__ in (int, float, complex, bool)
        stays = is_python or (type(leaf) is not Tracer and isinstance(leaf, np.generic) and self.trace.device == "cpu")
        return leaf if stays else lift(leaf)

    def _donor(self, node: Node, donated: Collection[int]) -> int | None:
        """The donated input that `node` is an update of. It is then updated in place, and returned."""
        graph, first = self.trace.graph, origin(node)[0]
        for number, group in enumerate(self.groups):
            if graph.inputs[number] is first and number not in graph.writes and node is not first:
                if all(position in donated for position, _ in group.members) and not group.is_packed:
                    group.is_written, graph.writes[number] = True, node
                    return number
        return None


@contextlib.contextmanager
def _unchanged_registered_nodes(arguments: Any) -> Iterator[None]:
    """A registered class is rebuilt by its own function, so nothing tells how to write its attributes back."""
    flattener = Flattener()
    flattener.flatten(arguments)
    before = [dict(trees.attributes(node)) for node in flattener.registered]
    yield
    for node, old in zip(flattener.registered, before):
        for name in (name for name, value in old.items() if getattr(node, name, None) is not value):
            raise UnsupportedError(
                f"the function rebinds {name!r} of a {type(node).__name__}, which is a registered pytree node. "
                "Write it in place with [...] =, return the new value, or leave the class unregistered."
            )


def _refuse_selections(results: Structure) -> None:
    for value in trees.statics(results):
        if type(value) is Selection:
            error = dispatch.data_dependent()
            error.line = value.mask._cell.node.line
            raise error


def _is_part_of_argument(cell: Cell) -> bool:
    """The real part of an argument is returned as a copy, so a write to it must not pass for one to the argument."""
    return type(cell) is PartCell and cell.whole.is_argument


def _shift(picks: Sequence[Any]) -> int:
    """The prologue's value that holds the offset of what Python scalars pick."""
    offset: Any = sum((pick.place % pick.extent) * pick.stride for pick in picks)
    return offset._number


def _same(value: Any) -> Any:
    return value


def _rebound(containers: Sequence[Any], before: Sequence[dict[Any, Any]]) -> dict[tuple[int, Any], Any]:
    """The items and attributes that the function gave new values."""
    rebound: dict[tuple[int, Any], Any] = {}
    for number, (container, old) in enumerate(zip(containers, before)):
        new = trees.items_of(container)
        if list(new) != list(old):
            added, removed = [key for key in new if key not in old], [key for key in old if key not in new]
            change = f"adds {added[0]!r} to" if added else f"removes {removed[0]!r} from" if removed else "reorders"
            raise UnsupportedError(
                f"the function {change} an argument's {type(container).__name__}, but it may only rebind the items and "
                "attributes that are there. Create them before the call, or return the new values."
            )
        rebound |= {(number, key): value for key, value in new.items() if value is not old[key]}
    return rebound
