"""The steps of a GPU's plan that run in Python: transfers, library calls, conditions and CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusee.ir.dtypes import I64
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.layout import NDArray
from fusee.ir.plan.steps import LibraryCall, Place, Plan, Repeat, Step, Transfer, walk
from fusee.ir.sizes.resolving import Resolve
from fusee.runtime import devices, graphs, library, pools, transfers
from fusee.runtime.checks import Outcome, Record
from fusee.runtime.slots import Slot
from fusee.runtime.storage import Storage
from fusee.runtime.streams import Fence, Queue
from fusee.runtime.table import PythonStep, ReadFlag, Replay, Table
from fusee.runtime.transfers import Span


@dataclass
class CallState:
    queue: Queue
    slots: Any
    arguments: Sequence[Storage]
    fresh: list[Storage | None]  # the allocations after the arguments
    earlier: Sequence[Outcome]  # that the arguments carry
    record: Record | None
    at: Resolve
    flag: NDArray = field(default_factory=lambda: np.zeros(1, I64))


class GpuSteps:
    def __init__(self, plan: Plan, table: Table) -> None:
        steps, self.table = plan.all_steps, table
        self.written = {buffer for step in steps for buffer in step.writes}
        self.computed = {buffer for step in steps if not isinstance(step, Transfer) for buffer in step.buffers}
        replays = [step for step in table.python_steps if isinstance(step, Replay)]
        self.replayers = {step: graphs.Replayer(table.code, step.start) for step in replays}
        self._queues_work = any(buffer.device != "cpu" for buffer in self.computed) or bool(plan.sites)
        self._last_steps = plan.body.steps[-1:]
        self._awaited = _awaited_transfers(plan.body.steps, set(), set())

    def run(self, step: PythonStep, call: CallState) -> bool:
        """False for a step that isn't the GPU's."""
        match step:
            case ReadFlag():
                self._read_flag(step.place, call)
            case Replay():
                self.replayers[step].run(list(call.slots))
                call.slots[Slot.RESUME] = step.end
            case Transfer():
                self._transfer(step, call)
            case LibraryCall() if step.device != "cpu":
                inputs, outputs = (
                    [self._cupy(step, p, call) for p in places] for places in (step.inputs, step.outputs)
                )
                library.assign(outputs, library.on_gpu(call.at(step.op), inputs, step.line))
            case _:
                return False
        return True

    def _span(self, place: Place, call: CallState, step: LibraryCall | None = None) -> Span:
        slot, offset = self.table.start_of(place, step)
        memory = self._memory(place.buffer, call)
        return Span(memory, call.slots[slot] + call.at(offset) - memory.address)

    def _memory(self, buffer: Buffer, call: CallState) -> Storage:
        if buffer.role == "constant":
            return self.table.loaded.constant(buffer)
        number, count = self.table.layout.number_of(buffer), len(call.arguments)
        memory = call.arguments[number] if number < count else call.fresh[number - count]
        assert memory, "a transfer comes before any use of its target"
        return memory

    def _cupy(self, step: LibraryCall, place: Place, call: CallState) -> Any:
        memory, offset = self._span(place, call, step)
        return memory.cupy(call.at(place.layout)._replace(offset=0), place.buffer.dtype, offset)

    def _read_flag(self, place: Place, call: CallState) -> None:
        cuda = devices.cuda()
        call.slots[Slot.FLAG] = address = pools.address_of(call.flag)
        cuda.memcpyAsync(
            address,
            self._span(place, call).address,
            place.buffer.dtype.itemsize,
            cuda.memcpyDeviceToHost,
            call.queue.handle,
        )
        cuda.streamSynchronize(call.queue.handle)
        for outcome in call.earlier:
            outcome.settle()
        if any(outcome.error for outcome in call.earlier) or (call.record and np.count_nonzero(call.record.words)):
            call.slots[Slot.RESUME] = self.table.end  # the condition is garbage

    def _transfer(self, step: Transfer, call: CallState) -> None:
        queue, op, (source,), (target,) = call.queue, step.op, step.inputs, step.outputs
        origin = self._span(source, call)
        into = None if target.buffer.is_transferred else self._span(target, call)
        for memory, _ in filter(None, (origin, into)):
            if memory.device != "cpu" and self._queues_work:  # the copy stream must see this call's work so far
                memory.acquire(queue, writing=True)
                memory.release(Fence(queue), wrote=True)
        is_awaited = step in self._awaited
        non_blocking = op.non_blocking and not (op.device == "cpu" and is_awaited)
        arrived = transfers.transfer(
            origin, call.at(target.layout).size * target.buffer.dtype.itemsize, op.device, non_blocking, into
        )
        if target.buffer.is_transferred:
            self._adopt(target.buffer, arrived, call)
        if self._must_precede_queue(step):
            queue.wait_for(arrived.written)
        if is_awaited and arrived.written:
            arrived.written.wait()

    def _adopt(self, buffer: Buffer, arrived: Storage, call: CallState) -> None:
        number = self.table.layout.number_of(buffer)
        from_last_trip = call.fresh[number - len(call.arguments)]
        if from_last_trip and from_last_trip.device != "cpu":
            from_last_trip.release(Fence(call.queue), wrote=False)
        call.fresh[number - len(call.arguments)] = arrived
        call.slots[self.table.layout.address_slot(number)] = arrived.address

    def _must_precede_queue(self, step: Transfer) -> bool:
        """Later kernels may read the target or reuse the source, and a written argument ends with the call's fence."""
        if self._queues_work and step not in self._last_steps:
            return True
        return any(b.role == "argument" and b.device != "cpu" and b in self.written for b in step.buffers)


def _awaited_transfers(steps: Sequence[Step], later: set[Buffer], changed: set[Buffer]) -> set[Step]:
    """The transfers that the host must wait for, since it goes on to use their host memory.

    `later` has the buffers that the host computes with after `steps`, and `changed` those of them that it writes.
    """
    awaited = set[Step]()
    for step in reversed(steps):
        for inner in walk([step]) if isinstance(step, Repeat) else [step]:  # a loop's next trip comes later too
            if not isinstance(inner, Transfer):
                later.update(inner.buffers)
                changed.update(inner.writes)
        for body in step.bodies:
            awaited |= _awaited_transfers(body.steps, later, changed)
        if isinstance(step, Transfer) and _host_needs(step, later, changed):
            awaited.add(step)
    return awaited


def _host_needs(transfer: Transfer, later: set[Buffer], changed: set[Buffer]) -> bool:
    (source,), (target,) = transfer.reads, transfer.writes
    if target.device == "cpu":
        return target in later or not (target.is_transferred or target.is_pinned)
    return source.device == "cpu" and source in changed
