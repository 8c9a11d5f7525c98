"""Removes the stores that nobody reads, and packs temporaries into arenas by lifetime."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusee.ir.kernel.expr import Builder, Expr
from fusee.ir.kernel.kernel import Store
from fusee.ir.plan.steps import Buffer, Call, Launch, Place, Repeat, Step, walk

ALIGNMENT = 64
LARGE = 1 << 18  # bytes: below this, sharing memory saves too little to be worth another kernel


def remove_dead_stores(steps: list[Step], live: set[Buffer]) -> list[Step]:
    """`live` holds the temporaries that are read later, and gains those that `steps` read."""
    kept = []
    for step in reversed(steps):
        if isinstance(step, Launch):
            effects = [
                effect
                for effect in step.kernel.effects
                if not isinstance(effect, Store) or effect.buffer.role != "temporary" or effect.buffer in live
            ]
            if not effects:
                continue
            if len(effects) < len(step.kernel.effects):
                step.kernel = replace(step.kernel, effects=tuple(effects))
        if isinstance(step, Repeat):  # the next trip reads what this one writes
            live.update(buffer for inner in walk([step]) for buffer in inner.reads)
        for block in step.blocks:
            block[:] = remove_dead_stores(block, live)
        live.update(step.reads)
        kept.append(step)
    return kept[::-1]


def overwrite_dying_inputs(steps: list[Step], builder: Builder) -> None:
    """Lets a kernel write a large temporary over one that it reads for the last time, element for element."""
    if any(step.blocks for step in steps):
        return
    last_use = {buffer: step for step in steps for buffer in (*step.reads, *step.writes)}
    renamed: dict[Buffer, Buffer] = {}
    seen: set[Buffer] = set()
    for step in steps:
        if isinstance(step, Launch):
            loads = step.kernel.loads
            dying = [buffer for buffer in step.reads if last_use[buffer] is step and buffer not in step.writes]
            for store in step.kernel.stores:
                target = store.buffer
                is_whole = (
                    sum(other.buffer is target for other in step.kernel.stores) == 1 and step.kernel.size == target.size
                )
                if target in seen or not (is_whole and _is_large_temporary(target)) or store.address.args:
                    continue
                for source in filter(_is_large_temporary, dying):
                    in_step = all(load.args[0] is store.address for load in loads if load.attr is source)
                    if in_step and (source.dtype, source.size) == (target.dtype, target.size):
                        renamed[target] = renamed.get(source, source)
                        dying.remove(source)
                        break
        seen.update(step.writes)
        if not renamed.keys().isdisjoint([*step.reads, *step.writes]):
            _rename(step, renamed, builder)


def _is_large_temporary(buffer: Buffer) -> bool:
    return buffer.is_in_arena and buffer.nbytes >= LARGE


def _rename(step: Step, renamed: dict[Buffer, Buffer], builder: Builder) -> None:
    def reload(expr: Expr) -> Expr:
        return (
            builder.make("load", expr.dtype, expr.args, renamed[expr.attr])
            if expr.op == "load" and expr.attr in renamed
            else expr
        )

    if isinstance(step, Launch):
        kernel = step.kernel.rewritten(builder, step.kernel.axes, {}, reload)
        effects = [
            e._replace(buffer=renamed.get(e.buffer, e.buffer)) if isinstance(e, Store) else e for e in kernel.effects
        ]
        step.kernel = replace(kernel, effects=tuple(effects))
    elif isinstance(step, Call):
        for places in (step.inputs, step.outputs):
            places[:] = [Place(renamed.get(buffer, buffer), layout) for buffer, layout in places]


def pack_temporaries(steps: list[Step]) -> dict[str, int]:
    """Sets each temporary's offset, and returns the bytes of each device's arena."""
    lifetimes = _lifetimes(steps, itertools.count())
    events = sorted(
        (time, is_end, number, buffer)
        for number, (buffer, span) in enumerate(lifetimes.items())
        for is_end, time in enumerate(span)
    )
    arenas: dict[str, _Arena] = {}
    for _, is_end, _, buffer in events:
        arena = arenas.setdefault(buffer.device, _Arena())
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        if is_end:
            arena.release(buffer.offset, size)
        else:
            buffer.offset = arena.take(size)
    return {device: arena.size for device, arena in arenas.items()}


def _lifetimes(steps: list[Step], clock: Iterator[int]) -> dict[Buffer, tuple[int, int]]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for step in steps:
        start = next(clock)
        used = (*step.reads, *step.writes)
        touched = {buffer: (start, start) for buffer in used if buffer.is_in_arena}
        for block in step.blocks:
            for buffer, (first, last) in _lifetimes(block, clock).items():
                touched[buffer] = touched.get(buffer, (first,))[0], last
        end = next(clock) if step.blocks else start
        for buffer, (first, last) in touched.items():
            if isinstance(step, Repeat) and buffer in step.shared:  # it must survive all the trips
                first, last = start, end
            spans[buffer] = spans.get(buffer, (first,))[0], last
    return spans


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order and apart

    def take(self, size: int) -> int:
        fitting = [(end - start, n) for n, (start, end) in enumerate(self._gaps[-64:]) if end - start >= size]
        if fitting:
            position = min(fitting)[1] + max(len(self._gaps) - 64, 0)
            start, end = self._gaps[position]
            self._gaps[position : position + 1] = [(start + size, end)] if start + size < end else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def release(self, start: int, size: int) -> None:
        end, position = start + size, bisect.bisect(self._gaps, (start, start))
        if position < len(self._gaps) and self._gaps[position][0] == end:
            end = self._gaps.pop(position)[1]
        if position and self._gaps[position - 1][1] == start:
            position -= 1
            start = self._gaps.pop(position)[0]
        if start < end:
            self._gaps.insert(position, (start, end))
