"""Runs a plan with steps on a GPU. It queues them and returns, unless a step needs the host.

A small call's caller waits for the launch, so whatever can be done after the launch is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusee.ir.errors import DeviceError
from fusee.ir.plan.steps import Plan
from fusee.runtime import checks, cublas, cufft, devices, links, storage, streams
from fusee.runtime.checks import Outcome, Record
from fusee.runtime.executable import Executable
from fusee.runtime.gpu_steps import CallState, GpuSteps
from fusee.runtime.machines import Loaded
from fusee.runtime.slots import PAUSED, Allocation, Slot, failure_of
from fusee.runtime.storage import Storage
from fusee.runtime.streams import Fence, Queue
from fusee.runtime.support import ffi
from fusee.runtime.table import Stopwatch, Table

SMALL_CALL = 1 << 14  # bytes of results and temporaries: so few may be allocated before the call that needs them
_SLOTS = ffi.typeof("int64_t[]")
_STREAM, _CUBLAS = int(Slot.STREAM), int(Slot.CUBLAS)  # an enum's member is slow to look up


# A call's own allocations, and their addresses. What a transfer will allocate is None, at address 0.
_Fresh: TypeAlias = tuple[list[Storage | None], list[int]]
_Allocator: TypeAlias = Callable[[Queue, int], Storage | None]


def gpu_of(plan: Plan) -> str | None:
    buffers = [*(buffer for step in plan.all_steps for buffer in step.buffers), *(p.buffer for p in plan.results)]
    gpus = sorted(
        {
            *(buffer.device for buffer in buffers),
            *(step.device for step in plan.launches),
            *(nest.device for nest in plan.nests),
        }
        - {"cpu"}
    )
    if len(gpus) > 1:
        raise DeviceError(f"one function uses both {gpus[0]} and {gpus[1]}. Call fusee.device_put outside jit.")
    if gpus:
        return gpus[0]
    return "cuda:0" if any(buffer.is_pinned for buffer in buffers) else None


def _allocator(allocation: Allocation, plan: Plan) -> tuple[_Allocator, int]:
    """How a call gets it, and its bytes."""
    if isinstance(allocation, str):
        device, nbytes, is_pinned = allocation, plan.arenas[allocation], False
    elif allocation.is_transferred and not allocation.is_pinned:
        return lambda *_: None, 0
    else:
        device, nbytes, is_pinned = allocation.device, allocation.nbytes, allocation.is_pinned
    return (lambda *_: storage.on_host(nbytes, is_pinned)) if device == "cpu" else storage.on_gpu, nbytes


class GpuExecutable(Executable):
    def __init__(self, plan: Plan, loaded: Loaded, stopwatch: Stopwatch | None, parameters: int, device: str) -> None:
        with devices.using(device):
            super().__init__(plan, Table(plan, loaded, stopwatch, parameters, None))
        self.device, self.index, self.steps = device, devices.number(device), GpuSteps(plan, self.table)
        self._code, self._head = self.table.code, self.table.layout.head
        written, computed = self.steps.written, self.steps.computed
        # Each argument's number, and whether it is on the GPU, is written, and is more than just transferred.
        self._uses = [(n, b.device != "cpu", b in written, b in computed) for n, b in enumerate(plan.arguments)]
        self._writes_host = any(is_written and not on_gpu for _, on_gpu, is_written, _ in self._uses)
        own = list(self.table.layout.allocations)[len(plan.arguments) :]
        allocators = [_allocator(allocation, plan) for allocation in own]
        self._allocators, self.nbytes = [each for each, _ in allocators], tuple([each for _, each in allocators])
        self._results = [place.buffer for place in plan.results]
        # A result that is only transferred has its copy's fence.
        fenced = [b.device != "cpu" and (b in computed or not b.is_transferred) for b in self._results]
        self._fenced_results = list(enumerate(fenced))
        self._transferred = [n for n, each in enumerate(own) if not isinstance(each, str) and each.is_transferred]
        # They may be dropped, with the function, while its kernels still run.
        self._constants = [memory for memory in loaded.constants.values() if memory.device != "cpu"]
        self._queue, self._current_stream = streams.cupy_queue(device), devices.require().cuda.get_current_stream
        self._allocates_early = all(isinstance(each, str) or not each.is_pinned for each in own)
        self._allocates_early &= not self.steps.replayers  # a graph serves only calls that get the same memory
        self._ready: dict[tuple[Queue, Sequence[int]], _Fresh] = {}  # for the next call, if it is small

    def run(
        self, arguments: Sequence[Storage], addresses: tuple[int, ...], words: Sequence[int], nbytes: Sequence[int]
    ) -> tuple[Sequence[Storage | None], Outcome | None]:
        """The results, and the outcome of the checks that they depend on. An address is of a lowest element.

        `words` are the parameters and the values of `table.layout.sized`, and `nbytes` those of `self.nbytes`.
        """
        queue = self._queue
        is_same = self._current_stream(self.index) is queue.stream and queue.handle != streams.PER_THREAD
        if is_same and not streams.chosen.get() and devices.is_current(self.index):
            return self._run(queue, arguments, addresses, words, nbytes)
        queue = streams.current(self.device)
        if self._current_stream(self.index) is queue.stream:
            self._queue = queue
        with queue.entered():
            return self._run(queue, arguments, addresses, words, nbytes)

    def _run(
        self,
        queue: Queue,
        arguments: Sequence[Storage],
        addresses: tuple[int, ...],
        words: Sequence[int],
        nbytes: Sequence[int],
    ) -> tuple[Sequence[Storage | None], Outcome | None]:
        earlier = self._acquire(queue, arguments)
        ready = self._ready.pop((queue, nbytes), None)
        fresh, fresh_addresses = ready or self._allocate(queue, nbytes)
        slots = ffi.new(_SLOTS, (*self._head, *addresses, *fresh_addresses, *words))
        slots[_STREAM] = queue.handle
        if self.table.uses_cublas:
            slots[_CUBLAS] = cublas.handle(self.device)
        if self.table.transforms:
            plans = cufft.Plans(list(map(self.table.values(slots), self.table.transforms)), queue)
            slots[Slot.CUFFT] = plans.address
        record = checks.take_record(len(self.sites)) if self.sites else None
        if record:
            slots[Slot.ERRORS] = record.address
        try:
            if status := self.run_table(self._code, slots):
                self._go_on(
                    status, CallState(queue, slots, arguments, fresh, earlier, record, self.table.values(slots))
                )
        except BaseException as error:
            outcome = self._release(queue, arguments, fresh, earlier, record, slots)
            if outcome and isinstance(error, Exception):
                outcome.raise_failure()  # a failed check comes before whatever its garbage went on to cause
            raise
        outcome = self._release(queue, arguments, fresh, earlier, record, slots)
        if outcome and self._writes_host:
            outcome.raise_failure()
        if self._allocates_early and sum(nbytes) <= SMALL_CALL:
            self._ready = {(queue, nbytes): self._allocate(queue, nbytes)}
        return fresh, outcome

    def _go_on(self, status: int, call: CallState) -> None:
        while status:
            if status > 0:
                step = self.table.python_steps[status - 1]
                if not self.steps.run(step, call):
                    self.run_on_host(step, call.slots)
            elif status != PAUSED:
                links.raise_for(failure_of(status))
                devices.check(failure_of(status))
            status = self.run_table(self._code, call.slots)

    def _acquire(self, queue: Queue, arguments: Sequence[Storage]) -> list[Outcome]:
        """Orders the call after the work on its arguments. Gives the outcomes that they carry."""
        earlier = []
        for number, on_gpu, is_written, is_computed_with in self._uses:
            memory = arguments[number]
            if on_gpu:
                memory.acquire(queue, is_written)
            elif is_computed_with:
                memory.wait(is_written)
            if (outcome := memory.outcome) and outcome.matters and outcome not in earlier:
                earlier.append(outcome)
        return earlier

    def _allocate(self, queue: Queue, sizes: Sequence[int]) -> _Fresh:
        memories, addresses = [], []
        for allocate, nbytes in zip(self._allocators, sizes):
            memories.append(memory := allocate(queue, nbytes))
            addresses.append(memory.address if memory else 0)
        return memories, addresses

    def _release(
        self,
        queue: Queue,
        arguments: Sequence[Storage],
        fresh: list[Storage | None],
        earlier: list[Outcome],
        record: Record | None,
        slots: Any,
    ) -> Outcome | None:
        """Marks everything that the call has used with its fence, and what it has written with its outcome."""
        fence, outcome = Fence(queue), earlier[0] if earlier else None
        if record or len(earlier) > 1:
            outcome = Outcome(fence, earlier, record, self.sites, self.table.values(slots))
        for number, on_gpu, is_written, _ in self._uses:
            if on_gpu:
                arguments[number].release(fence, is_written)
                if is_written:
                    arguments[number].outcome = outcome
        for memory in self._constants:
            memory.release(fence, False)
        for number, is_fenced in self._fenced_results:
            if not (result := fresh[number]):  # a failed check ended the call before its transfer
                buffer = self._results[number]
                result = fresh[number] = storage.allocate(buffer.device, self.table.values(slots)(buffer.nbytes))
            result.outcome = outcome
            if is_fenced:
                result.written = fence
        for number in self._transferred:
            if (upload := fresh[number]) and upload.device != "cpu":  # it lives in the copy stream's pool
                upload.release(fence, False)
        return outcome
