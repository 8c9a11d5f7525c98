"""Two passes over what kernels store: one removes what nobody reads, and one reuses memory that is in cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Expr, Load
from fusee.ir.kernel.kernel import Effect, Kernel, Store
from fusee.ir.plan.steps import Body, Call, Launch, Place, Plan, Repeat, Step, walk


def remove_dead_stores(plan: Plan) -> None:
    _remove_dead_stores(plan.body, set())


def _remove_dead_stores(body: Body, live: set[Buffer]) -> None:
    """`live` holds the temporaries that are read later, and gains those that `body` reads."""
    kept = []
    for step in reversed(body.steps):
        if isinstance(step, Launch):
            effects = tuple(effect for effect in step.kernel.effects if not _is_dead(effect, live))
            if not effects:
                continue
            if len(effects) < len(step.kernel.effects):
                step.kernel = replace(step.kernel, effects=effects)
        if isinstance(step, Repeat):  # the next trip reads what this one writes
            live.update(buffer for inner in walk([step]) for buffer in inner.reads)
        for inner_body in step.bodies:
            _remove_dead_stores(inner_body, live)
        live.update(step.reads)
        kept.append(step)
    body.steps = kept[::-1]


def _is_dead(effect: Effect, live: Set[Buffer]) -> bool:
    return isinstance(effect, Store) and effect.buffer.role == "temporary" and effect.buffer not in live


def overwrite_dying_inputs(plan: Plan) -> None:
    """Lets a kernel write a large temporary over one that it reads for the last time, element for element."""
    steps, least_bytes = plan.body.steps, plan.options.target().large_temporary
    if any(step.bodies for step in steps):
        return
    last_use = {buffer: step for step in steps for buffer in step.buffers}
    large = {buffer for buffer in last_use if buffer.is_in_arena and buffer.nbytes >= least_bytes}
    unwritten = set(large)
    renamed: dict[Buffer, Buffer] = {}
    for step in steps:
        if isinstance(step, Launch) and not step.kernel.shifts:
            dying = [b for b in step.reads if b in large and last_use[b] is step and b not in step.writes]
            for target, source in _overwrites(step.kernel, dying, unwritten):
                renamed[target] = renamed.get(source, source)
        unwritten.difference_update(step.writes)
        _rename(step, renamed, plan.builder)


def _overwrites(kernel: Kernel, dying: list[Buffer], unwritten: Set[Buffer]) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a buffer that the kernel fills and a dying one that can hold it."""
    for store in kernel.stores:
        if store.buffer in unwritten and _fills(kernel, store):
            if source := next((buffer for buffer in dying if _is_read_in_step(kernel, buffer, store)), None):
                dying.remove(source)
                yield store.buffer, source


def _fills(kernel: Kernel, store: Store) -> bool:
    is_alone = sum(other.buffer is store.buffer for other in kernel.stores) == 1
    return is_alone and not kernel.limits and kernel.size == store.buffer.size and not store.address.args


def _is_read_in_step(kernel: Kernel, buffer: Buffer, store: Store) -> bool:
    is_alike = (buffer.dtype, buffer.size) == (store.buffer.dtype, store.buffer.size)
    return is_alike and all(load.address is store.address for load in kernel.loads if load.buffer is buffer)


def _rename(step: Step, renamed: Mapping[Buffer, Buffer], builder: Builder) -> None:
    def new(buffer: Buffer) -> Buffer:
        return renamed.get(buffer, buffer)

    def reload(expr: Expr) -> Expr:
        return builder.add(Load(expr.dtype, expr.args, new(expr.buffer))) if isinstance(expr, Load) else expr

    if renamed.keys().isdisjoint(step.buffers):
        return
    for use in step.uses:
        use.version.buffer = new(use.version.buffer)
    if isinstance(step, Launch):
        kernel = step.kernel.rewritten(builder, step.kernel.axes, {}, reload)
        step.kernel = kernel.with_stores(lambda store: store._replace(buffer=new(store.buffer)))
    elif isinstance(step, Call):
        step.inputs = [Place(new(buffer), layout) for buffer, layout in step.inputs]
        step.outputs = [Place(new(buffer), layout) for buffer, layout in step.outputs]
