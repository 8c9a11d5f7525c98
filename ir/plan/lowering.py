"""From graphs to steps: one for each stored value, in program order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import LoopCounter, index_of
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan.elements import Inliner
from fusee.ir.plan.materialise import Materialised
from fusee.ir.plan.options import Options
from fusee.ir.plan.overlap import read_then_write, reads_other_elements
from fusee.ir.plan.ownership import origin
from fusee.ir.plan.steps import (
    Body,
    Call,
    Choose,
    Launch,
    LibraryCall,
    Place,
    Plan,
    Product,
    Repeat,
    Site,
    Step,
    Transfer,
)
from fusee.ir.plan.versions import Read, Use, Version, Write
from fusee.ir.plan.windows import flat_view
from fusee.ir.source import Line


def lower(graph: Graph, options: Options, prepare: Callable[[Graph], Graph]) -> Plan:
    """`prepare` runs the graph passes on each region."""
    inputs = [
        Version(Buffer(node.dtype, node.size, node.device or options.device, "argument", op.label, aligned=op.aligned))
        for node in graph.inputs
        if isinstance(op := node.op, ops.Input)
    ]
    plan = Plan(options, inputs)
    region = _Region(_Shared(plan, prepare), graph, inputs)
    outputs = [region.window(node) for node in region.graph.outputs]
    for number, (node, (version, layout)) in enumerate(zip(graph.outputs, outputs)):
        buffer = version.buffer
        buffer.role, buffer.label = "result", f"out{number}" if len(outputs) > 1 else "out"
        buffer.is_pinned = origin(node).op.is_pinned  # even if an update had to copy it
        plan.results.append(Place(buffer, layout))
    plan.body = Body(region.steps, [Read(version) for version in [*region.final_inputs, *(v for v, _ in outputs)]])
    return plan


class _Shared:
    """What all the regions of one plan have in common."""

    def __init__(self, plan: Plan, prepare: Callable[[Graph], Graph]) -> None:
        self.plan, self.prepare = plan, prepare
        self.counters = map(LoopCounter, itertools.count(1))
        self.constants: dict[tuple[ops.Constant, str], Version] = {}


def _lines(node: Node) -> list[Line]:
    return [node.line] if node.line else []


class _Region:
    """Lowers one graph, whose inputs are in memory already."""

    def __init__(self, shared: _Shared, graph: Graph, inputs: Sequence[Version]) -> None:
        self.shared, self.plan = shared, shared.plan
        self.graph = shared.prepare(graph)
        self.materialised = Materialised(self.graph, self.plan.options.target())
        self.steps: list[Step] = []
        self.versions = dict(zip(self.graph.inputs, inputs))
        self._results: dict[Node, list[Version]] = {}  # of the nodes that have several
        self._moved: dict[tuple[Node, str], Version] = {}
        for node, following in itertools.zip_longest(self.graph.nodes, self.graph.nodes[1:]):
            if node in self.materialised.stored and node not in self.versions:
                self._lower(node, following)

    @property
    def final_inputs(self) -> list[Version]:
        """What the inputs' memory holds afterwards."""
        return [self.versions[self.graph.writes.get(n, node)] for n, node in enumerate(self.graph.inputs)]

    def window(self, node: Node, device: str | None = None) -> tuple[Version, Layout]:
        """Where a stored node, or a view of one, lies."""
        source, layout = flat_view(node, self.materialised.stored) or (node, contiguous(node.shape))
        version = self._memory(source, device or self._device(source))
        assert version is not None
        return version, layout

    def _device(self, node: Node) -> str:
        return node.device or self.plan.options.device

    def _memory(self, node: Node, device: str) -> Version | None:
        """What holds `node` on `device`, or None if it isn't stored."""
        if isinstance(node.op, ops.Constant) and node in self.materialised.stored:
            constant = Buffer(node.dtype, node.size, device, "constant", value=node.op.value)
            return self.shared.constants.setdefault((node.op, device), Version(constant))
        version = self.versions.get(node)
        if version is None or version.buffer.device == device:
            return version
        if (node, device) not in self._moved:  # it could have been made anywhere, and was made elsewhere
            self._moved[node, device] = moved = Version(Buffer(node.dtype, node.size, device, is_transferred=True))
            whole = contiguous(node.shape)
            self._add_transfer(node, ops.Transfer(device), (version, whole), Write(moved), whole)
        return self._moved[node, device]

    def _lower(self, node: Node, following: Node | None) -> None:
        device = self._device(node)
        match node.op:
            case ops.Constant():
                pass
            case ops.Result(number):
                self.versions[node] = self._results[node.inputs[0]][number]
            case ops.Assert() as op:
                self._check(node, op, device)
            case ops.Update() if self.materialised.is_in_place(node):
                self._update(node, device)
            case ops.Transfer() as op:
                self._transfer(node, op, following)
            case ops.Matmul():
                (self.versions[node],) = self._call(node, Product([], []), [node.type], device)
            case ops.Library() as op:
                self._results[node] = self._call(node, LibraryCall([], [], op), op.types, device)
            case Cond() as op:
                self._cond(node, op, device)
            case Loop() as op:
                self._loop(node, op, device)
            case _:
                self._store(node, device)

    def _inliner(self, device: str) -> Inliner:
        return Inliner(self.plan.builder, lambda operand: self._memory(operand, device))

    def _add_launch(self, inliner: Inliner, kernel: Kernel, device: str, writes: Collection[Write] = ()) -> None:
        loaded = set(kernel.loaded)
        uses: list[Use] = [Read(version) for version in inliner.read if version.buffer in loaded]
        self.steps.append(Launch(kernel, device, lines=[*filter(None, inliner.lines)], uses=[*uses, *writes]))

    def _store(self, node: Node, device: str) -> None:
        is_filled = isinstance(node.op, ops.Empty) and node.op.filled
        is_blank = not node.size or (isinstance(node.op, ops.Empty) and not is_filled)
        buffer = Buffer(node.dtype, node.size, device, note=self.materialised.stored[node], is_pinned=node.op.is_pinned)
        version = Version(buffer, is_blank)
        self.plan.fills += is_filled
        if not is_blank:
            inliner = self._inliner(device)
            self._add_launch(inliner, inliner.store(node, buffer), device, [Write(version)])
        self.versions[node] = version

    def _check(self, node: Node, op: ops.Assert, device: str) -> None:
        condition, *reported = node.inputs
        inliner, site = self._inliner(device), len(self.plan.sites)
        self.plan.sites.append(Site(op, None if reported else condition.shape))
        self._add_launch(inliner, inliner.check(node, site), device)

    def _update(self, node: Node, device: str) -> None:
        base, builder, inliner = self.window(node.inputs[0], device)[0], self.plan.builder, self._inliner(device)
        kernel = inliner.update(node, base, self.plan.options.target(device).stores_in_order)
        (store,) = kernel.stores
        if reads_other_elements(kernel):
            reading, kernel = read_then_write(kernel, builder, device)
            saved = [Version(buffer) for buffer in reading.stored]
            self._add_launch(inliner, reading, device, [Write(version) for version in saved])
            inliner.read.update(dict.fromkeys(saved))
        if not store.combine and store.value is builder.load(base.buffer, index_of(store.address)):
            self.versions[node] = base  # it would write what is there
            return
        self.versions[node] = version = Version(base.buffer)
        self._add_launch(inliner, kernel, device, [Write(version, over=base)])

    def _call(self, node: Node, step: Call, types: Sequence[Type], device: str) -> list[Version]:
        """Completes `step` and adds it. Returns its results."""
        for operand in node.inputs:
            version, layout = self.window(operand, device)
            step.inputs.append(Place(version.buffer, layout))
            step.uses.append(Read(version))
        results = [Version(_buffer_for(each, device)) for each in types]
        step.outputs += [Place(result.buffer, contiguous(each.shape)) for result, each in zip(results, types)]
        step.uses += map(Write, results)
        step.lines = _lines(node)
        self.steps.append(step)
        return results

    def _transfer(self, node: Node, op: ops.Transfer, following: Node | None) -> None:
        source = node.inputs[0]
        if following and (layout := self._run_written_by(following, node)):
            base = self.versions[following.inputs[0]]
            write = Write(Version(base.buffer), over=base)
            self.versions[following] = write.version
        else:
            label = source.op.label if isinstance(source.op, ops.Input) else ""
            write = Write(Version(Buffer(node.dtype, node.size, op.device, label=label, is_transferred=True)))
            layout = contiguous(node.shape)
        self._add_transfer(node, op, self.window(source), write, layout)
        self.versions[node] = write.version

    def _add_transfer(
        self, node: Node, op: ops.Transfer, source: tuple[Version, Layout], write: Write, layout: Layout
    ) -> None:
        places = [Place(source[0].buffer, source[1])], [Place(write.version.buffer, layout)]
        self.steps.append(Transfer(*places, op, lines=_lines(node), uses=[Read(source[0]), write]))

    def _run_written_by(self, update: Node, transfer: Node) -> Layout | None:
        """Where `update` puts what `transfer` brings, if the copy can go straight there."""
        if not isinstance(update.op, ops.Update) or update.inputs[1:] != (transfer,):
            return None
        if self.materialised.users[transfer] != [update] or transfer in self.graph.outputs:
            return None
        base, layout = self.versions.get(update.inputs[0]), update.op.layout
        if base and (layout.is_whole(update.shape) or (base.buffer.is_pinned and layout.is_contiguous)):
            return layout
        return None

    def _nested(self, graph: Graph, inputs: Sequence[Version], handed_on: dict[int, Version]) -> Body:
        """`handed_on` names what the memory of some inputs holds afterwards."""
        region = _Region(self.shared, graph, inputs)
        finals = region.final_inputs
        return Body(region.steps, [Write(version, over=finals[position]) for position, version in handed_on.items()])

    def _cond(self, node: Node, op: Cond, device: str) -> None:
        """Each arm becomes a graph that writes the results' memory."""
        (predicate, layout), *operands = (self.window(operand, device) for operand in node.inputs)
        types = op.result_types()
        self._results[node] = results = [Version(_buffer_for(each, device)) for each in types]
        inputs = [*(Version(result.buffer, is_blank=True) for result in results), *(version for version, _ in operands)]
        arms = []
        for region in op.regions:
            graph = _graph_taking([*types, *(x.type for x in node.inputs[1:])], device)
            graph.writes = dict(enumerate(region.inline(graph, graph.inputs[len(types) :])))
            arms.append(self._nested(graph, inputs, dict(enumerate(results))))
        self.steps.append(Choose(Place(predicate.buffer, layout), *arms, lines=_lines(node), uses=[Read(predicate)]))

    def _loop(self, node: Node, op: Loop, device: str) -> None:
        operands = [self.window(operand, device)[0] for operand in node.inputs]
        stacks = [Version(_buffer_for(each, device), is_blank=True) for each in op.result_types()[op.carried :]]
        if op.trips == 0:
            self._results[node] = operands[: op.carried] + stacks
            return
        before = operands + stacks
        changed = {n: Version(before[n].buffer) for n in [*op.overwrites, *range(len(operands), len(before))]}
        self._results[node] = list(changed.values())
        counter = next(self.shared.counters)
        inputs = [changed.get(position, version) for position, version in enumerate(before)]
        body = self._nested(_one_trip(node, op, counter, device), inputs, changed)
        loop = Repeat(body, counter, op.trips, None, [version.buffer for version in before], lines=_lines(node))
        loop.uses = [Write(version, over=before[position]) for position, version in changed.items()]
        if op.trips is None:
            loop.condition = Place(inputs[0].buffer, contiguous(()))
            loop.uses.append(Read(inputs[0]))
            body.closing.append(Read(inputs[0]))
        self.steps.append(loop)


def _buffer_for(value: Type, device: str) -> Buffer:
    return Buffer(value.dtype, contiguous(value.shape).size, device)


def _graph_taking(types: Sequence[Type], device: str, line: Line | None = None) -> Graph:
    graph = Graph()
    graph.line = line
    graph.inputs = [graph.add(ops.Input(each, device)) for each in types]
    return graph


def _one_trip(node: Node, op: Loop, counter: LoopCounter, device: str) -> Graph:
    """A graph of the loop's operands and stacked outputs. It updates the carries, and a row of each stack, in place."""
    count = len(node.inputs)
    graph = _graph_taking([*(x.type for x in node.inputs), *op.result_types()[op.carried :]], device, node.line)
    trip = graph.add(ops.Trip(counter.loop))
    carries, sequences, invariants = op.split(graph.inputs[:count])
    rows = [graph.add(ops.Gather(contiguous(sequence.shape)), sequence, trip) for sequence in sequences]
    outputs = op.body.inline(graph, [trip, *carries, *rows, *invariants])
    graph.writes = {n: output for n, output in enumerate(outputs[: op.carried]) if output is not carries[n]}
    for position, row in enumerate(outputs[op.carried :], count):
        stack = graph.inputs[position]
        graph.writes[position] = graph.add(ops.Update(contiguous(stack.shape)), stack, row, trip)
    return graph
