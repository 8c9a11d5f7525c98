"""Runs a plan. Each call has slots, an arena and an error record of its own, so threads may share a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusee.ir import ops
from fusee.ir.dtypes import U8
from fusee.ir.errors import DeviceError
from fusee.ir.kernel.legalise import parameter_type
from fusee.ir.layout import NDArray
from fusee.ir.plan.steps import Buffer, Call, Launch, Place, Plan, Repeat, Step, walk
from fusee.runtime import checks, devices, graphs, library, matmul, pools, storage, streams, transfers
from fusee.runtime import table as tables
from fusee.runtime.storage import Storage
from fusee.runtime.streams import Fence, Queue
from fusee.runtime.support import ffi
from fusee.runtime.table import ERRORS_SLOT, FIRST_BLOCK, HostKernel, HostStep, Machine, ReadFlag, Replay, Table
from fusee.runtime.transfers import Span

Arguments = Sequence[tuple[Storage, int]]  # each with the offset of its lowest element, in bytes
SMALL_RESULTS = 1 << 14  # bytes
_SLOTS, _ADDRESS = ffi.typeof("int64_t[]"), ffi.typeof("intptr_t")
_new = ffi.new


def gpu_of(plan: Plan) -> str | None:
    used = {buffer.device for step in walk(plan.steps) for buffer in (*step.reads, *step.writes)}
    used |= {place.buffer.device for place in plan.results} | {step.device for step in plan.launches}
    if len(gpus := sorted(used - {"cpu"})) > 1:
        raise DeviceError(f"one function uses both {gpus[0]} and {gpus[1]}. Call fusee.device_put outside jit.")
    touched = [buffer for step in walk(plan.steps) for buffer in (*step.reads, *step.writes)]
    pins = any(buffer.is_pinned for buffer in [*touched, *(place.buffer for place in plan.results)])
    return gpus[0] if gpus else "cuda:0" if pins else None


class Executable:
    def __init__(self, plan: Plan, machines: Mapping[Any, Machine], parameters: int, data_offset: int | None) -> None:
        self.sites, self.table = plan.sites, Table(plan, machines, parameters)
        self.code, self.run_table = self.table.write(plan.steps, data_offset), self.table.native.run
        self.counters = [0] * self.table.counters
        self.is_one_call = not (self.sites or self.counters or self.table.host_steps)

    def _memory(self, slots: Any, buffer: Buffer) -> NDArray:
        slot, offset = self.table.locate(buffer)
        return pools.bytes_at(slots[slot] + offset, buffer.nbytes, None)

    def _on_host(self, step: HostStep, slots: Any) -> None:
        """A library call in NumPy, or a kernel in Triton's interpreter."""
        if isinstance(step, Launch):
            kernel, buffers, scalars, extents = step.binding
            arguments: list[Any] = [self._memory(slots, buffer) for buffer in buffers]
            for (slot, offset), dtype in zip(map(self.table.scalar, scalars), kernel.scalars):
                arguments.append(np.array([slots[slot] + offset], np.int64).view(parameter_type(dtype))[0])
            record = pools.bytes_at(slots[ERRORS_SLOT], 8 * (1 + len(self.sites)), None) if kernel.has_checks else None
            arguments += [record, np.int64(slots[tables.TICK_SLOT] + 1)][: kernel.has_checks + kernel.checks_in_loop]
            machine = self.table.machines[kernel]
            assert isinstance(machine, HostKernel)
            machine.run(extents, arguments)
            return
        assert isinstance(step, Call)
        inputs, outputs = (
            [layout.of(self._memory(slots, buffer).view(buffer.dtype)) for buffer, layout in places]
            for places in (step.inputs, step.outputs)
        )
        if isinstance(step.op, ops.Library):
            _assign(outputs, library.on_host(step.op, inputs, step.line))
        else:
            with np.errstate(all="ignore"):
                np.matmul(*inputs, out=outputs[0])


def _assign(outputs: Sequence[Any], results: Sequence[Any]) -> None:
    for output, result in zip(outputs, results):
        output[...] = result


class HostExecutable(Executable):
    """A plan that never leaves the CPU: one foreign call, unless it has steps that run in Python."""

    def __init__(self, plan: Plan, machines: Mapping[Any, Machine], parameters: int) -> None:
        super().__init__(plan, machines, parameters, tables.numpy_data_offset())
        sizes = [(at.shape if at.size == b.size else (b.size,), b.dtype, b.nbytes) for b, at in plan.results]
        sizes += [((nbytes,), U8, nbytes) for nbytes in plan.arenas.values()]
        # For each result and the arena, a function that allocates it and that function's arguments.
        self.fresh: list[Any] = [
            (np.empty, *size[:2]) if size[2] < pools.POOLED_FROM else (pools.pooled_empty, *size) for size in sizes
        ]
        self.head, self._clean_record = [0] * FIRST_BLOCK, bytes(8 * (1 + len(self.sites)))

    def run(self, arguments: list[NDArray], parameters: Sequence[int]) -> list[NDArray]:
        """The result buffers, and then any arena. Each argument's buffer lies at its `offset` from its data."""
        fresh = [recipe[0](*recipe[1:]) for recipe in self.fresh]
        self.run_slots([*self.head, *map(id, arguments), *map(id, fresh), *parameters])
        return fresh

    def run_slots(self, words: list[int]) -> None:
        slots = _new(_SLOTS, words + self.counters)
        if self.sites:
            record = _new(_SLOTS, 1 + len(self.sites))
            slots[ERRORS_SLOT] = int(ffi.cast(_ADDRESS, record))
        try:
            while status := self.run_table(self.code, slots):
                if status != tables.PAUSED:
                    self._on_host(self.table.host_steps[status - 1], slots)
        finally:  # a failed check comes before whatever its garbage went on to cause
            if self.sites and (found := ffi.buffer(record)) != self._clean_record:
                raise checks.first_failure(np.frombuffer(found, np.int64), self.sites) or AssertionError from None


class GpuExecutable(Executable):
    """A plan with steps on a GPU. It queues them and returns, unless a step needs the host."""

    def __init__(self, plan: Plan, machines: Mapping[Any, Machine], parameters: int, device: str) -> None:
        with devices.using(device):
            super().__init__(plan, machines, parameters, None)
        self.device, self.index, self.results = device, devices.number(device), [place.buffer for place in plan.results]
        steps = list(walk(plan.steps))
        self.last_step = plan.steps[-1] if plan.steps else None
        self.written = {buffer for step in steps for buffer in step.writes}
        self.computed = {b for step in steps if not _is_transfer(step) for b in (*step.reads, *step.writes)}
        self.arguments = [(b.device != "cpu", b in self.written, b in self.computed) for b in plan.arguments]
        self.waits = any(written and not on_gpu for on_gpu, written, _ in self.arguments)
        self.computes = any(buffer.device != "cpu" for buffer in self.computed) or bool(self.sites)
        self.fresh = [
            (slot, block, plan.arenas[block]) if isinstance(block, str) else (slot, block.device, block.nbytes)
            for block, slot in self.table.blocks.items()
            if isinstance(block, str) or block.is_pinned or (block.role == "result" and not block.is_transferred)
        ]
        self.pinned = {slot for b, slot in self.table.blocks.items() if isinstance(b, Buffer) and b.is_pinned}
        self.awaited = _awaited_copies(plan.steps, set())
        # They may be dropped, with the function, while its kernels still run.
        self.constants = [memory for memory in self.table.constants.values() if memory.device != "cpu"]
        self.later = [0] * (len(self.table.blocks) - len(plan.arguments))
        self.result_slots = [self.table.blocks[buffer] for buffer in self.results]
        self._queue, self._must_choose = streams.cupy_queue(device), streams.chosen.get
        self._current_stream = devices.require().cuda.get_current_stream
        replays = [step for step in self.table.host_steps if isinstance(step, Replay)]
        self.replayers = {step: graphs.Replayer(self.code, step.start) for step in replays}
        self.is_plain = self.is_one_call
        self.is_plain &= all(on_gpu and not written for on_gpu, written, _ in self.arguments)
        self.is_plain &= bool(self.results) and all(place != "cpu" for _, place, _ in self.fresh)
        self._is_small = sum(nbytes for _, _, nbytes in self.fresh) <= SMALL_RESULTS
        self._ready: dict[Queue, tuple[list[Storage], list[int]]] = {}  # the next call's memory, if it is small

    def run(self, arguments: Arguments, parameters: Sequence[int]) -> tuple[list[Storage], checks.Outcome | None]:
        """The results, and the outcome of the checks that they depend on."""
        if self.is_plain:
            addresses = [memory.address + offset for memory, offset in arguments]
            if results := self.run_plain([memory for memory, _ in arguments], addresses, parameters):
                return results, None
        if queue := self._usual_queue():
            return _GpuCall(self, queue, arguments, parameters).run()
        queue = streams.current(self.device)
        if self._current_stream(self.index) is queue.stream:
            self._queue = queue
        with queue.entered():
            return _GpuCall(self, queue, arguments, parameters).run()

    def _usual_queue(self) -> Queue | None:
        """The queue of the last call, if it is still the current one and needs no entering."""
        queue = self._queue
        is_same = self._current_stream(self.index) is queue.stream and queue.handle != streams.PER_THREAD
        return queue if is_same and not self._must_choose() and devices.is_current(self.index) else None

    def run_plain(self, memories: Sequence[Storage], addresses: list[int], parameters: Sequence[int]) -> list[Storage]:
        """What `run` comes to with nothing to check, write, wait for or do on the host. Otherwise it gives nothing.

        A small call's caller waits for the launch, so all that can be done after it is.
        """
        if not (queue := self._usual_queue()):
            return []
        for memory in memories:
            written = memory.written
            if memory.outcome or memory.is_foreign or memory.guests or memory.is_donated:
                return []
            if written and written.queue is not queue and not written.passed:
                return []
        ready = self._ready.pop(queue, None)
        fresh, places = ready or self._allocate(queue)
        cublas = matmul.cublas_handle(self.device) if self.table.uses_cublas else 0
        status = self.run_table(self.code, [0, 0, 0, 0, 0, queue.handle, cublas, 0, *addresses, *places, *parameters])
        fence = Fence(queue)
        for memory in memories:
            memory.release(fence, False)
        for memory in self.constants:
            memory.release(fence, False)
        for memory in fresh:
            memory.written = fence
        if status:
            devices.check(-1 - status)
        if self._is_small:
            self._ready = {queue: self._allocate(queue)}
        return fresh

    def _allocate(self, queue: Queue) -> tuple[list[Storage], list[int]]:
        fresh, places = [], []
        for _, _, nbytes in self.fresh:
            fresh.append(memory := storage.on_gpu(queue, nbytes))
            places.append(memory.address)
        return fresh, places


def _is_transfer(step: object) -> bool:
    return isinstance(step, Call) and isinstance(step.op, ops.Transfer)


def _awaited_copies(steps: Sequence[Step], later: set[Buffer], changed: set[Buffer] | None = None) -> set[Step]:
    """The transfers that the host must wait for, since it goes on to use their host memory.

    `later` has the buffers that the host computes with after `steps`, and `changed` those of them that it writes.
    """
    awaited, changed = set[Step](), set() if changed is None else changed
    for step in reversed(steps):
        for inner in walk([step]) if isinstance(step, Repeat) else [step]:  # a loop's next trip comes later too
            if not _is_transfer(inner):
                later.update(inner.reads, inner.writes)
                changed.update(inner.writes)
        for block in step.blocks:
            awaited |= _awaited_copies(block, later, changed)
        if _is_transfer(step):
            (source,), (target,) = step.reads, step.writes
            if target.device == "cpu":
                must_wait = target in later or not (target.is_transferred or target.is_pinned)
            else:
                must_wait = source.device == "cpu" and source in changed
            if must_wait:
                awaited.add(step)
    return awaited


class _GpuCall:
    __slots__ = ("plan", "queue", "arguments", "blocks", "slots", "record", "earlier", "flag")

    def __init__(self, plan: GpuExecutable, queue: Queue, arguments: Arguments, parameters: Sequence[int]) -> None:
        self.plan, self.queue, self.arguments, self.earlier = plan, queue, arguments, list[checks.Outcome]()
        words = [0, 0, 0, 0, 0, queue.handle, matmul.cublas_handle(plan.device) if plan.table.uses_cublas else 0, 0]
        blocks: dict[int, Storage] = {}
        self.blocks = blocks
        for (memory, offset), (on_gpu, written, computed) in zip(arguments, plan.arguments):
            if on_gpu:
                memory.acquire(queue, written)
            elif computed:
                memory.wait(written)
            if (outcome := memory.outcome) and outcome.matters and outcome not in self.earlier:
                self.earlier.append(outcome)
            blocks[len(words)] = memory
            words.append(memory.address + offset)
        words += plan.later
        for slot, device, nbytes in plan.fresh:
            memory = storage.on_host(nbytes, slot in plan.pinned) if device == "cpu" else storage.on_gpu(queue, nbytes)
            blocks[slot] = memory
            words[slot] = memory.address
        self.record = checks.take_record(len(plan.sites)) if plan.sites else None
        words[ERRORS_SLOT] = self.record[1] if self.record else 0
        self.slots = _new(_SLOTS, [*words, *parameters, *plan.counters])

    def run(self) -> tuple[list[Storage], checks.Outcome | None]:
        plan = self.plan
        try:
            while status := plan.run_table(plan.code, self.slots):
                if status > 0:
                    self._host_step(plan.table.host_steps[status - 1])
                elif status != tables.PAUSED:
                    devices.check(-1 - status)
        except Exception:
            if outcome := self._finish():
                outcome.raise_failure()  # a failed check comes before whatever its garbage went on to cause
            raise
        except BaseException:
            self._finish()
            raise
        outcome = self._finish()
        if outcome and plan.waits:
            outcome.raise_failure()
        return [self.blocks[slot] for slot in plan.result_slots], outcome

    def _finish(self) -> checks.Outcome | None:
        plan, blocks, fence = self.plan, self.blocks, Fence(self.queue)
        outcome = self.earlier[0] if self.earlier else None
        if self.record or len(self.earlier) > 1:
            outcome = checks.Outcome(fence, self.earlier, self.record, plan.sites)
        for (memory, _), (on_gpu, written, _) in zip(self.arguments, plan.arguments):
            if on_gpu:
                memory.release(fence, written)
                if written:
                    memory.outcome = outcome
        for memory in plan.constants:
            memory.release(fence, wrote=False)
        for buffer, slot in zip(plan.results, plan.result_slots):
            if slot not in blocks:  # a failed check ended the call early
                blocks[slot] = storage.allocate(buffer.device, buffer.nbytes)
            memory = blocks[slot]
            memory.outcome = outcome
            if buffer.device != "cpu" and (buffer in plan.computed or not buffer.is_transferred):
                memory.written = fence
        for slot in (
            range(FIRST_BLOCK + len(self.arguments), plan.table.first_parameter) if plan.table.host_steps else ()
        ):
            if slot in blocks and blocks[slot].device != "cpu":  # uploads live in the copy stream's pool
                blocks[slot].release(fence, wrote=False)
        return outcome

    def _span(self, place: Place) -> Span:
        buffer, table = place.buffer, self.plan.table
        slot, offset = table.locate(buffer)
        memory = table.constant(buffer) if buffer.role == "constant" else self.blocks[slot]
        return Span(memory, self.slots[slot] + offset + place.layout.offset * buffer.dtype.itemsize - memory.address)

    def _host_step(self, step: HostStep) -> None:
        if isinstance(step, ReadFlag):
            self._read_flag(step.place)
        elif isinstance(step, Replay):
            self.plan.replayers[step].run(list(self.slots))
            self.slots[tables.RESUME_SLOT] = step.end
        elif isinstance(step, Call) and isinstance(step.op, ops.Transfer):
            self._transfer(step, step.op)
        elif isinstance(step, Call) and isinstance(step.op, ops.Library) and step.inputs[0].buffer.device != "cpu":
            inputs, outputs = ([self._cupy(place) for place in places] for places in (step.inputs, step.outputs))
            _assign(outputs, library.on_gpu(step.op, inputs, step.line, self.queue))
        else:
            self.plan._on_host(step, self.slots)

    def _cupy(self, place: Place) -> Any:
        memory, offset = self._span(place)
        return memory.cupy(place.layout._replace(offset=0), place.buffer.dtype, offset)

    def _read_flag(self, place: Place) -> None:
        cuda, self.flag = devices.cuda(), np.zeros(1, U8)
        self.slots[tables.FLAG_SLOT] = address = pools.address_of(self.flag)
        cuda.memcpyAsync(address, self._span(place).address, 1, cuda.memcpyDeviceToHost, self.queue.handle)
        cuda.streamSynchronize(self.queue.handle)
        for outcome in self.earlier:
            outcome.settle()
        if any(outcome.error for outcome in self.earlier) or (self.record and np.count_nonzero(self.record[0])):
            self.slots[tables.RESUME_SLOT] = len(self.plan.code) - 1  # the condition is garbage: stop

    def _transfer(self, step: Call, op: ops.Transfer) -> None:
        plan, queue, (source,), (target,) = self.plan, self.queue, step.inputs, step.outputs
        origin, buffer = self._span(source), target.buffer
        into = None if buffer.is_transferred else self._span(target)
        for span in filter(None, (origin, into)):
            if span.storage.device != "cpu" and plan.computes:  # the copy stream must see this call's work so far
                span.storage.acquire(queue, writing=True)
                span.storage.release(Fence(queue), wrote=True)
        blocking = not op.non_blocking or (op.device == "cpu" and step in plan.awaited)
        nbytes = target.layout.size * buffer.dtype.itemsize
        arrived = transfers.transfer(origin, nbytes, op.device, not blocking, into)
        if buffer.is_transferred:
            slot = plan.table.blocks[buffer]
            if slot in self.blocks and op.device != "cpu":  # from the last trip of a loop
                self.blocks[slot].release(Fence(queue), wrote=False)
            self.blocks[slot], self.slots[slot] = arrived, arrived.address
        # Later kernels may read the target or reuse the source, and a written argument ends with the call's fence.
        in_argument = any(
            b.role == "argument" and b.device != "cpu" and b in plan.written for b in (source.buffer, buffer)
        )
        if in_argument or (step is not plan.last_step and plan.computes):
            queue.wait_for(arrived.written)
        if step in plan.awaited and arrived.written:
            arrived.written.wait()
