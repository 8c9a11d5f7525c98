"""From graphs to steps: one for each stored value, in program order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fusee.ir import ops, sizes
from fusee.ir.control import Cond, Loop
from fusee.ir.dtypes import I64
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.index import ZERO, Axis
from fusee.ir.inheritance import origin
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import LoopCounter, index_of
from fusee.ir.kernel.kernel import Kernel, Store
from fusee.ir.layout import Layout, contiguous
from fusee.ir.plan import regions
from fusee.ir.plan.demand import Demand
from fusee.ir.plan.dependence import dependence_of
from fusee.ir.plan.elements import Inliner
from fusee.ir.plan.materialise import Materialised
from fusee.ir.plan.options import Options
from fusee.ir.plan.overlap import read_then_write, reads_other_elements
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
    walk,
)
from fusee.ir.plan.versions import Read, Use, Version, Write
from fusee.ir.plan.windows import flat_view
from fusee.ir.source import Line


def lower(graph: Graph, options: Options, prepare: Callable[[Graph, Options], Graph]) -> Plan:
    """`prepare` runs the graph passes on each region."""
    inputs = [
        Version(Buffer(node.dtype, node.size, node.device or options.device, "argument", op.label, aligned=op.aligned))
        for node in graph.inputs
        if isinstance(op := node.op, ops.Input)
    ]
    plan = Plan(options, inputs)
    region = _Region(_Shared(plan, prepare), graph, inputs, options)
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

    def __init__(self, plan: Plan, prepare: Callable[[Graph, Options], Graph]) -> None:
        self.plan, self.prepare = plan, prepare
        self.counters = map(LoopCounter, itertools.count(1))
        self.unindexed_writes: list[Buffer] = []  # in program order
        self.constants: dict[tuple[ops.Constant, str], Version] = {}


def _lines(node: Node) -> list[Line]:
    return [node.line] if node.line else []


class _Region:
    """Lowers one graph, whose inputs are in memory already."""

    def __init__(self, shared: _Shared, graph: Graph, inputs: Sequence[Version], options: Options) -> None:
        self.shared, self.plan, self.options = shared, shared.plan, options
        self.graph = shared.prepare(graph, options)
        self.demand = Demand(self.graph)
        self.materialised = Materialised(self.graph, self.plan.options.target(), may_nest=not options.in_loop)
        self.steps: list[Step] = []
        self.versions = dict(zip(self.graph.inputs, inputs))
        self._results: dict[Node, list[Version]] = {}  # of the nodes that have several
        self._moved: dict[tuple[Node, str], Version] = {}
        self._waiting_product: Node | None = None
        for node, following in itertools.zip_longest(self.graph.nodes, self.graph.nodes[1:]):
            if node in self.materialised.stored and node not in self.versions:
                self._lower_in_turn(node, following)
        self._lower_waiting_product()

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
        if node is self._waiting_product:
            self._lower_waiting_product()
        version = self.versions.get(node)
        if version is None or version.buffer.device == device:
            return version
        if (node, device) not in self._moved:  # it could have been made anywhere, and was made elsewhere
            self._moved[node, device] = moved = Version(Buffer(node.dtype, node.size, device, is_transferred=True))
            whole = contiguous(node.shape)
            self._add_transfer(node, ops.Transfer(device), (version, whole), Write(moved), whole)
        return self._moved[node, device]

    def _lower_in_turn(self, node: Node, following: Node | None) -> None:
        """A product waits until it is read, so that all else that its epilogue needs comes before it."""
        if node.op.is_always_stored or node.op.overwrites:
            self._lower_waiting_product()
        if isinstance(node.op, ops.Dot):
            self._waiting_product = node
        else:
            self._lower(node, following)

    def _lower_waiting_product(self) -> None:
        if product := self._waiting_product:
            self._waiting_product = None
            self._store(product, self._device(product))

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
                self._product(node, device)
            case ops.Library() as op:
                self._results[node] = self._call(node, LibraryCall([], [], op), op.types, device)
            case Cond() as op:
                self._cond(node, op, device)
            case Loop() as op:
                self._loop(node, op, device)
            case _:
                self._store(node, device)

    def _inliner(self, device: str) -> Inliner:
        return Inliner(
            self.plan.builder, lambda operand: self._memory(operand, device), self.demand, self.materialised.looped
        )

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
        if isinstance(op, ops.Raise):
            self.plan.sites += [
                Site(op, condition.shape, 2 * len(reported)),
                *[Site(op, (), is_detail=True)] * 2 * len(reported),
            ]
        else:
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
        if not node.inputs[2:]:
            self.shared.unindexed_writes.append(base.buffer)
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

    def _product(self, node: Node, device: str) -> None:
        step, lengths = Product([], []), self.demand.of_operand(node, 0)
        (self.versions[node],) = self._call(node, step, [node.type], device)
        held = [lengths.get(axis) and self.window(lengths[axis], device)[0] for axis in range(2)]
        rows, terms = (Place(version.buffer, contiguous(())) if version else None for version in held)
        step.lengths = rows, terms
        step.uses += [Read(version) for version in held if version]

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

    def _nested(self, graph: Graph, inputs: Sequence[Version], options: Options, homes: dict[Version, int]) -> Body:
        """`homes` names what the memory of some inputs holds afterwards."""
        region = _Region(self.shared, graph, inputs, options)
        finals = region.final_inputs
        return Body(region.steps, [Write(version, over=finals[position]) for version, position in homes.items()])

    def _cond(self, node: Node, op: Cond, device: str) -> None:
        (predicate, layout), *operands = (self.window(operand, device) for operand in node.inputs)
        fresh = [each for number, each in enumerate(op.result_types()) if number not in op.inherits]
        inputs = [version for version, _ in operands] + [Version(_buffer_for(x, device), is_blank=True) for x in fresh]
        homes = {Version(inputs[position].buffer): position for position in regions.places_of(node, op)}
        self._results[node] = list(homes)
        if_true, if_false = (
            self._nested(regions.arm(node, op, region, device), inputs, self.options, homes) for region in op.regions
        )
        condition = Place(predicate.buffer, layout)
        self.steps.append(Choose(condition, if_true, if_false, device, lines=_lines(node), uses=[Read(predicate)]))

    def _loop(self, node: Node, op: Loop, device: str) -> None:
        before = [self.window(operand, device)[0] for operand in node.inputs]
        before += [Version(_buffer_for(each, device), is_blank=True) for each in op.result_types()[op.carried :]]
        results = [*op.overwrites, *range(len(node.inputs), len(before))]
        if op.most_trips == 0:
            self._results[node] = [before[position] for position in results]
            return
        counter, first_write = next(self.shared.counters), len(self.shared.unindexed_writes)
        trip = regions.one_trip(node, op, counter, device, self.options.target(device))
        extras = range(len(before), len(trip.homes))
        before += [
            self._zero(node, device) if not x.shape else Version(_buffer_for(x, device), True) for x in trip.extras
        ]
        changed = {n: Version(before[n].buffer, n in extras and before[n].is_blank) for n in [*results, *extras]}
        inputs = [changed.get(position, version) for position, version in enumerate(before)]
        homes = {version: trip.homes[position] for position, version in changed.items()}
        dependence = dependence_of(op)
        options = replace(self.options, in_loop=True, is_sequential=self.options.is_sequential and bool(dependence))
        body = self._nested(trip.graph, inputs, options, homes)

        loop = Repeat(body, counter, device, op.trips, op.most_trips, [x.buffer for x in before], lines=_lines(node))
        loop.uses = [Write(version, over=before[position]) for position, version in changed.items()]
        if op.is_while:
            loop.condition = Place(inputs[0].buffer, contiguous(()))
            loop.uses.append(Read(inputs[0]))
            body.closing.append(Read(inputs[0]))
        elif op.count is not None:
            loop.count = Place(inputs[op.count_position].buffer, contiguous(()))
            loop.uses.append(Read(inputs[op.count_position]))
        loop.dependence = str(dependence) if dependence else self._obstacle(loop, first_write)
        self.steps.append(loop)
        for cycle in trip.cycles:
            inputs = self._rotate(loop, cycle, inputs)
        self._results[node] = [inputs[position] for position in results]

    def _zero(self, node: Node, device: str) -> Version:
        version, builder = Version(Buffer(I64, 1, device)), self.plan.builder
        kernel = Kernel((), (Store(version.buffer, builder.index(ZERO), builder.const(0, I64)),))
        self.steps.append(Launch(kernel, device, lines=_lines(node), uses=[Write(version)]))
        return version

    def _obstacle(self, loop: Repeat, first_write: int) -> str | None:
        """Why independent trips must run in order after all."""
        # The analysis took every copy to be left out. One that isn't is written back whole.
        if not set(loop.shared).isdisjoint(self.shared.unindexed_writes[first_write:]):
            return "each trip writes back a copy of a whole array"
        if call := next((x for x in walk(loop.body.steps) if isinstance(x, LibraryCall) and x.needs_python), None):
            reason = "it draws random numbers" if isinstance(call.op, ops.Draw) else "Python runs a step"
            return f"{reason}, at {call.line}"
        return None

    def _rotate(self, loop: Repeat, cycle: Sequence[int], versions: list[Version]) -> list[Version]:
        """Adds the step that puts each value back in its own buffer's memory after the last trip."""
        members, builder = [versions[position] for position in cycle], self.plan.builder
        buffers = [version.buffer for version in members]
        loop.rotations.append(buffers)
        self.shared.unindexed_writes += buffers
        for buffer, is_aligned in zip(buffers, itertools.repeat(all(buffer.aligned for buffer in buffers))):
            buffer.aligned = is_aligned
        if loop.trips is not None and sizes.always_divides(len(cycle), loop.trips):
            return versions
        axis = Axis(0, buffers[0].size)
        values = [builder.load(buffer, axis.index) for buffer in buffers]
        uses: list[Use] = [Read(version) for version in members]
        if loop.trips is None:
            turns = builder.call("remainder", builder.load(versions[-1].buffer, ZERO), len(cycle))
            uses.append(Read(versions[-1]))
        stores, versions = [], list(versions)
        for number, position in enumerate(cycle):
            value = values[(number + (loop.trips or 0)) % len(cycle)]
            for turn in range(1, len(cycle)) if loop.trips is None else ():
                value = builder.call(
                    "where", builder.call("equal", turns, turn), values[(number + turn) % len(cycle)], value
                )
            if not members[number].is_blank:
                stores.append(Store(buffers[number], builder.index(axis.index), value))
                versions[position] = Version(buffers[number])
                uses.append(Write(versions[position], over=members[number]))
        note = "puts swapped arrays back in their own memory"
        self.steps.append(
            Launch(Kernel((axis,), tuple(stores)), loop.device, lines=loop.lines, notes=[note], uses=uses)
        )
        return versions


def _buffer_for(value: Type, device: str) -> Buffer:
    return Buffer(value.dtype, contiguous(value.shape).size, device)
