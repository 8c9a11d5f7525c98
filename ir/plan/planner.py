"""From a simplified graph to a plan. `make_plan` lists the stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusee.ir import ops
from fusee.ir.control import Cond, Loop
from fusee.ir.dtypes import I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Graph, Node, Type
from fusee.ir.index import Axis, flatten
from fusee.ir.kernel.expr import Builder, Rewriter, in_order
from fusee.ir.kernel.kernel import Kernel, Store, Trips
from fusee.ir.kernel.loops import normalise
from fusee.ir.kernel.share import Binding, share
from fusee.ir.layout import contiguous
from fusee.ir.plan.expand import expand
from fusee.ir.plan.fusion import Fuser, reads_other_elements
from fusee.ir.plan.lowering import Lowering
from fusee.ir.plan.memory import overwrite_dying_inputs, pack_temporaries, remove_dead_stores
from fusee.ir.plan.ownership import assign_ownership, origin
from fusee.ir.plan.splitting import split
from fusee.ir.plan.steps import Buffer, Call, Choose, Launch, Place, Plan, Repeat, Site, Step, walk
from fusee.ir.plan.storage import Storage, flat_view
from fusee.ir.plan.target import Options, Target

MOST_BYTES = 2**60  # so that every address fits in an int64
MOST_DISTINCT_KERNELS = 1000
SMALL_BODY = 1024  # points


def make_plan(graph: Graph, options: Options) -> Plan:
    program = _Program(options)
    arguments = [
        Buffer(node.dtype, node.size, node.device or options.device, "argument", op.label, aligned=op.aligned)
        for node in graph.inputs
        if isinstance(op := node.op, ops.Input)
    ]
    region = _Region(program, graph, arguments)
    results = [region.place(node) for node in region.graph.outputs]
    for number, (buffer, _) in enumerate(results):
        buffer.role, buffer.label = "result", f"out{number}" if len(results) > 1 else "out"
    for node, (buffer, _) in zip(graph.outputs, results):  # even if an update had to copy it
        buffer.is_pinned = _is_pinned(origin(node)[0])
    steps = remove_dead_stores(region.steps, set())
    overwrite_dying_inputs(steps, program.builder)
    steps = program.tune(steps)
    plan = Plan(steps, arguments, results, program.sites, pack_temporaries(steps), program.fills)
    if (nbytes := max([*plan.arenas.values(), *(buffer.nbytes for buffer, _ in results)], default=0)) > MOST_BYTES:
        raise MemoryError(f"the function needs {nbytes:,} bytes at once, which no machine has")
    for device in {launch.device for launch in plan.launches}:
        launches = [launch for launch in plan.launches if launch.device == device]
        for launch, binding in zip(launches, share([launch.kernel for launch in launches], options.any_shape)):
            launch.binding = binding
    for step in walk(steps):
        if isinstance(step, Repeat):
            _batch_trips(step, options)
    if (count := len({launch.binding.kernel for launch in plan.launches})) > MOST_DISTINCT_KERNELS:
        raise UnsupportedError(
            f"the function needs {count} distinct kernels, and the limit is {MOST_DISTINCT_KERNELS}. "
            "Write its long Python loops with fusee.fori_loop, or jit one step and loop in Python."
        )
    return plan


def _is_pinned(node: Node) -> bool:
    return isinstance(node.op, ops.Empty) and node.op.pinned


def _batch_trips(loop: Repeat, options: Options) -> None:
    """Moves a CPU loop whose body is one small kernel into that kernel."""
    launch = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(launch, Launch) or not options.target(launch.device).ordered_stores:
        return
    kernel, buffers, scalars, extents = launch.binding
    flag = loop.condition and loop.condition.buffer
    if kernel.size > SMALL_BODY or kernel.limits or (flag and flag not in buffers):
        return
    counter = next((n for n, scalar in enumerate(scalars) if type(scalar) is int and scalar == loop.counter), None)
    if counter is None:
        counter, scalars, kernel = (
            len(scalars),
            [*scalars, loop.counter],
            replace(kernel, scalars=(*kernel.scalars, I64)),
        )
    batch, condition = 256 * SMALL_BODY // kernel.size, kernel.pointers[buffers.index(flag)] if flag else None
    trips = Trips(counter, batch, 2**62 if loop.trips is None else loop.trips, condition)
    launch.binding = Binding(replace(kernel, trips=trips), buffers, scalars, extents)
    loop.trips = loop.trips and -(-loop.trips // batch)


class _Program:
    """What all the regions of one plan have in common."""

    def __init__(self, options: Options) -> None:
        self.options, self.builder = options, Builder()
        self.sites: list[Site] = []
        self.fills = 0
        self.counters = itertools.count(-1, -1)  # parameter numbers, apart from the call's own
        self.constants: dict[tuple[ops.Constant, str], Buffer] = {}

    def tune(self, steps: list[Step], in_loop: bool = False) -> list[Step]:
        """Gives each finished kernel its final loops, and splits long reductions."""
        tuned: list[Step] = []
        for step in steps:
            tuned.append(step)
            for block in step.blocks:
                block[:] = self.tune(block, in_loop or isinstance(step, Repeat))
            if isinstance(step, Launch):
                target = self.options.target(step.device)
                step.kernel = self._normalise(step.kernel, target)
                if in_loop and not target.ordered_stores:
                    step.kernel = replace(step.kernel, in_loop=True)
                if halves := split(step.kernel, self.builder, target, step.device):
                    step.kernel, finish = halves[0], self._normalise(halves[1], target)
                    note = "combines the parts of a long reduction that was split across the machine"
                    tuned += [Launch(finish, step.device, lines=step.lines, notes=[note])] if finish.effects else []
        return tuned

    def _normalise(self, kernel: Kernel, target: Target) -> Kernel:
        return normalise(kernel, self.builder, target.ordered_stores, unroll=not self.options.any_shape)


class _Region:
    """Plans one graph, whose inputs are in `arguments`."""

    def __init__(self, program: _Program, graph: Graph, arguments: Sequence[Buffer]) -> None:
        self.program, self.options = program, program.options
        self.graph = assign_ownership(expand(graph, self.options))
        self.storage = Storage(self.graph, self.options.target(None).ordered_stores)
        self.buffers = dict(zip(self.graph.inputs, arguments))
        self._results: dict[Node, list[Buffer]] = {}
        self._moved: dict[tuple[Node, str], Buffer] = {}
        self._fuser = Fuser(program.builder, self.options)
        for node, following in itertools.zip_longest(self.graph.nodes, self.graph.nodes[1:]):
            if node in self.storage.stored and node not in self.buffers:
                self._plan(node, following)
        self.steps = self._fuser.finish()

    def _device(self, node: Node) -> str:
        return node.device or self.options.device

    def _fresh(self, value: Type, device: str, note: str = "") -> Buffer:
        return Buffer(value.dtype, contiguous(value.shape).size, device, note=note)

    def _memory(self, node: Node, device: str) -> Buffer | None:
        """The buffer on `device` that holds `node`, or None if it isn't stored."""
        if isinstance(node.op, ops.Constant) and node in self.storage.stored:
            constant = Buffer(node.dtype, node.size, device, "constant", value=node.op.value)
            return self.program.constants.setdefault((node.op, device), constant)
        buffer = self.buffers.get(node)
        if buffer is None or buffer.device == device:
            return buffer
        if (node, device) not in self._moved:  # it could have been made anywhere, and was made elsewhere
            self._moved[node, device] = moved = Buffer(node.dtype, node.size, device, is_transferred=True)
            self._call(node, ops.Transfer(device), [Place(buffer, contiguous(node.shape))], [moved], [node.type])
        return self._moved[node, device]

    def place(self, node: Node, device: str | None = None) -> Place:
        source, layout = flat_view(node, self.storage.stored) or (node, contiguous(node.shape))
        buffer = self._memory(source, device or self._device(source))
        assert buffer is not None
        return Place(buffer, layout)

    def _plan(self, node: Node, following: Node | None) -> None:
        op, device = node.op, self._device(node)
        lowering = Lowering(self.program.builder, lambda operand: self._memory(operand, device))
        match op:
            case ops.Constant():
                pass
            case ops.Result(number):
                self.buffers[node] = self._results[node.inputs[0]][number]
            case ops.Assert():
                self.program.sites.append(Site(op, None if node.inputs[1:] else node.inputs[0].shape))
                self._launch(lowering, lowering.check(node, len(self.program.sites) - 1), device)
            case ops.Update() if self.storage.is_in_place(node):
                self._update(node, lowering, device)
            case ops.Transfer():
                self._transfer(node, op, following)
            case ops.Matmul() | ops.Library():
                types = op.types if isinstance(op, ops.Library) else (node.type,)
                self._results[node] = [self._fresh(each, device) for each in types]
                self._call(node, op, [self.place(x, device) for x in node.inputs], self._results[node], types)
                if isinstance(op, ops.Matmul):
                    self.buffers[node] = self._results[node][0]
            case Cond():
                self._cond(node, op, device)
            case Loop():
                self._loop(node, op, device)
            case _:
                buffer = self._fresh(node.type, device, self.storage.stored[node])
                buffer.is_pinned = _is_pinned(node)
                self.program.fills += isinstance(op, ops.Empty) and op.filled
                if node.size and (not isinstance(op, ops.Empty) or op.filled):
                    self._launch(lowering, lowering.store(node, buffer), device)
                self.buffers[node] = buffer

    def _launch(self, lowering: Lowering, kernel: Kernel, device: str, *notes: str) -> None:
        self._fuser.add(Launch(kernel, device, lines=[line for line in lowering.lines if line], notes=list(notes)))

    def _call(
        self,
        node: Node,
        op: ops.Matmul | ops.Library | ops.Transfer,
        inputs: list[Place],
        outputs: Sequence[Buffer],
        types: Sequence[Type],
    ) -> None:
        places = [Place(buffer, contiguous(each.shape)) for buffer, each in zip(outputs, types)]
        self._fuser.add(Call(op, inputs, places, lines=[node.line] if node.line else []))

    def _transfer(self, node: Node, op: ops.Transfer, following: Node | None) -> None:
        label = getattr(node.inputs[0].op, "label", "")
        target = following and self._destination(node, following)
        if following and target:
            self.buffers[following] = target.buffer
        else:
            buffer = Buffer(node.dtype, node.size, op.device, label=label, is_transferred=True)
            target = Place(buffer, contiguous(node.shape))
        self._fuser.add(Call(op, [self.place(node.inputs[0])], [target], lines=[node.line] if node.line else []))
        self.buffers[node] = target.buffer

    def _destination(self, transfer: Node, update: Node) -> Place | None:
        """Where `update` puts what `transfer` brings, if the copy can go straight there."""
        op, buffer = update.op, self.buffers.get(update.inputs[0]) if update.inputs else None
        is_only_use = self.storage.users[transfer] == [update] and transfer not in self.graph.outputs
        if not (is_only_use and buffer and isinstance(op, ops.Update) and update.inputs[1:] == (transfer,)):
            return None
        is_run = op.layout.is_whole(update.shape) or (buffer.is_pinned and op.layout.is_contiguous)
        return Place(buffer, op.layout) if is_run else None

    def _update(self, node: Node, lowering: Lowering, device: str) -> None:
        buffer, builder = self.place(node.inputs[0], device).buffer, self.program.builder
        kernel = lowering.update(node, buffer, self.options.target(device).ordered_stores)
        (store,) = kernel.stores
        if reads_other_elements(kernel):
            staging, kernel = _stage(kernel, builder, device)
            self._launch(lowering, staging, device)
        if store.combine or store.value is not builder.load(buffer, store.address.attr):
            self._launch(lowering, kernel, device)
        self.buffers[node] = buffer

    def _nested(self, graph: Graph, arguments: Sequence[Buffer]) -> list[Step]:
        return _Region(self.program, graph, arguments).steps

    def _cond(self, node: Node, op: Cond, device: str) -> None:
        predicate, *operands = (self.place(operand, device) for operand in node.inputs)
        types = op.result_types()
        self._results[node] = results = [self._fresh(each, device) for each in types]
        blocks = []
        for region in op.regions:
            graph = Graph()
            graph.inputs = [graph.add(ops.Input(each, device)) for each in [*types, *(x.type for x in node.inputs[1:])]]
            graph.writes = dict(enumerate(region.inline(graph, graph.inputs[len(types) :])))
            blocks.append(self._nested(graph, [*results, *(operand.buffer for operand in operands)]))
        self._fuser.add(Choose(predicate, *blocks, lines=[node.line] if node.line else []))

    def _loop(self, node: Node, op: Loop, device: str) -> None:
        """The body becomes a graph that updates the carries, and a row of each stacked output, in place."""
        operands = [self.place(operand, device).buffer for operand in node.inputs]
        stack_types = op.result_types()[op.carried :]
        stacks = [self._fresh(each, device) for each in stack_types]
        self._results[node] = operands[: op.carried] + stacks
        if op.trips == 0:
            return
        graph, counter = Graph(), next(self.program.counters)
        graph.line = node.line
        graph.inputs = [graph.add(ops.Input(each, device)) for each in [*(x.type for x in node.inputs), *stack_types]]
        step = graph.add(ops.Parameter(op.body.inputs[0].type, counter))
        carries, sequences, invariants = op.split(graph.inputs[: len(operands)])
        rows = [graph.add(ops.Gather(contiguous(sequence.shape)), sequence, step) for sequence in sequences]
        outputs = op.body.inline(graph, [step, *carries, *rows, *invariants])
        graph.writes = {n: output for n, output in enumerate(outputs[: op.carried]) if output is not carries[n]}
        for position, row in enumerate(outputs[op.carried :], len(operands)):
            stack = graph.inputs[position]
            graph.writes[position] = graph.add(ops.Update(contiguous(stack.shape)), stack, row, step)
        outer = [*operands, *stacks]
        condition = Place(operands[0], contiguous(())) if op.trips is None else None
        lines = [node.line] if node.line else []
        self._fuser.add(Repeat(self._nested(graph, outer), counter, op.trips, condition, outer, lines=lines))


def _stage(update: Kernel, builder: Builder, device: str) -> tuple[Kernel, Kernel]:
    """Splits an update that reads what it overwrites into a kernel that reads and one that writes."""
    (store,) = update.stores
    position = flatten([axis.index for axis in update.axes], [axis.extent for axis in update.axes])
    rewriter, saved = Rewriter(builder, {}), []
    for expr in (store.value, *store.address.args, *filter(None, [store.mask])):
        if any(inner.op == "load" and inner.attr is store.buffer for inner in in_order([expr])):
            stage = Buffer(expr.dtype, update.size, device, note="the update reads what it overwrites")
            saved.append(Store(stage, builder.index(position), expr))
            rewriter.new[expr] = builder.load(stage, position)
    new = rewriter.run(expr for expr in update.exprs if expr not in rewriter.new)
    parallel = [Axis(axis.number, axis.extent) for axis in update.axes]
    unordered = {old: axis.index for old, axis in zip(update.axes, parallel)}
    staging = Kernel(update.axes, tuple(saved)).rewritten(builder, parallel, unordered)
    return staging, Kernel(update.axes, (store.rebuilt(new),))
