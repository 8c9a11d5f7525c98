"""Checks a plan's invariants, after any pass:

1. Addresses stay in range: each load, store and window lies within its buffer.
2. No iteration of a kernel loads what another stores.
3. A step touches only its own device's memory, unless it is a transfer. Nothing writes a constant.
4. Each step finds the values that lowering meant it to read: they have been written, and not overwritten since.
   So does the caller, in the results and the arguments.
5. Live buffers don't overlap, and lie within their arena.

The first two are checked at a sample of points (`kernel/sampling.py`), and the rest by a dry run (`versions.py`).
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from fusee.ir.errors import InvalidIRError
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import index_of
from fusee.ir.kernel.kernel import Access, Kernel
from fusee.ir.kernel.sampling import Sample
from fusee.ir.plan.steps import Body, Call, Choose, Launch, Nest, Plan, Repeat, Step, Transfer
from fusee.ir.plan.versions import Read, Use, Version, Write
from fusee.ir.sizes import example


def _require(condition: object, what: str, *buffers: Buffer) -> None:
    if not condition:
        raise InvalidIRError("invalid plan: " + what.format(*buffers))


class Verifier:
    def __init__(self) -> None:
        self._sound: set[Kernel] = set()  # most passes leave most kernels alone

    def verify(self, plan: Plan) -> None:
        for step in plan.all_steps:
            if isinstance(step, Launch) and step.kernel not in self._sound:
                _verify_kernel(step.kernel)
                self._sound.add(step.kernel)
            _verify_placement(step, plan)
        _DryRun(plan).run(plan.body)


def _verify_kernel(kernel: Kernel) -> None:
    unproved = [access for access in kernel.accesses if not _is_in_range(access)]
    in_place = [(load, store) for store in kernel.stores for load in kernel.loads if load.buffer is store.buffer]
    apart = [(load, store) for load, store in in_place if load.address is not store.address or store.scatters]
    if not unproved and not apart:
        return
    sample = Sample(kernel)
    for access in unproved:
        addresses = sample.addresses(access)
        _require(
            np.all((0 <= addresses) & (addresses < example(access.buffer.size))),
            "{} is accessed out of range",
            access.buffer,
        )
    for load, store in apart:
        meet = sample.meet_across_iterations(load, store)
        _require(not meet, "an iteration loads an element of {} that another stores", load.buffer)


def _is_in_range(access: Access) -> bool:
    index = index_of(access.address)
    return 0 <= index.lo and index.hi < access.buffer.size


def _verify_placement(step: Step, plan: Plan) -> None:
    for buffer in step.writes:
        _require(buffer.role != "constant", "the constant {} is written", buffer)
    if isinstance(step, Call):
        for buffer, layout in (*step.inputs, *step.outputs):
            lowest, highest = layout.bounds
            _require(not layout.size or 0 <= lowest <= highest < buffer.size, "{} is accessed out of range", buffer)
    for buffer in step.buffers:
        if isinstance(step, (Launch, Call)) and not isinstance(step, Transfer):
            _require(buffer.device == step.device, "{} is used on another device", buffer)
        if plan.arenas and buffer.is_in_arena:
            _require(buffer.offset + buffer.nbytes <= plan.arenas[buffer.device], "{} lies outside its arena", buffer)


class _DryRun:
    """Follows which version each buffer holds."""

    def __init__(self, plan: Plan) -> None:
        self.is_packed = bool(plan.arenas)
        self.held = {version.buffer: version for version in plan.inputs}

    def run(self, body: Body) -> None:
        for step in body.steps:
            self._step(step)
        self._hand_on(body.closing)

    def _step(self, step: Step) -> None:
        match step:
            case Repeat():
                self._hand_on(step.uses)
                for _ in range(2):  # the second trip sees what the first leaves
                    self.run(step.body)
            case Nest():
                self.run(step.body)
            case Choose():
                self._hand_on(step.uses)
                before = dict(self.held)
                self.run(step.if_true)
                after_true, self.held = self.held, before
                self.run(step.if_false)
                self.held = dict(self.held.items() & after_true.items())
            case _:
                self._execute(step.uses, set(step.reads), set(step.writes))

    def _holds(self, version: Version | None) -> bool:
        if version is None or version.is_blank or version.buffer.role == "constant" or not version.buffer.size:
            return True
        return self.held.get(version.buffer) is version

    def _require_held(self, version: Version) -> None:
        _require(self._holds(version), "{} is read, but was never written or has been overwritten", version.buffer)

    def _write(self, write: Write, is_held: bool) -> None:
        """Changing a part of garbage gives garbage, which is no fault unless it is read."""
        if is_held:
            self.held[write.version.buffer] = write.version
        else:
            self.held.pop(write.version.buffer, None)

    def _hand_on(self, uses: Sequence[Use]) -> None:
        """At the edge of a body, where versions change their names and no memory is touched."""
        writes = [use for use in uses if isinstance(use, Write)]
        for write, is_held in [(write, self._holds(write.over)) for write in writes]:  # they may exchange memory
            self._write(write, is_held)
        for use in uses:
            if isinstance(use, Read):
                self._require_held(use.version)

    def _execute(self, uses: Sequence[Use], loaded: set[Buffer], stored: set[Buffer]) -> None:
        """A fused kernel's uses include those that now pass through registers, and touch no memory."""
        writes = [use for use in uses if isinstance(use, Write)]
        for buffer in loaded - {use.version.buffer for use in uses if isinstance(use, Read)}:
            _require(False, "{} is read by a step that wasn't meant to", buffer)
        made, replaced = set[Version](), set[Version | None]()
        for use in uses:
            if isinstance(use, Write):
                made.add(use.version)
                replaced.add(use.over)
                continue
            _require(
                use.version not in replaced, "{} is read after its own step has overwritten it", use.version.buffer
            )
            if use.version not in made and use.version.buffer in loaded:
                self._require_held(use.version)
        for buffer in stored - {write.version.buffer for write in writes}:
            self.held.pop(buffer, None)
        for write in writes:
            if write.version.buffer in stored:
                self._write(write, self._holds(write.over))
        if self.is_packed:
            self._overwrite_neighbours(stored, loaded)

    def _overwrite_neighbours(self, stored: Collection[Buffer], loaded: Collection[Buffer]) -> None:
        for buffer in stored:
            for other in itertools.chain(stored, loaded):
                _require(
                    not buffer.shares_arena_with(other), "{} and {} overlap, and one step uses both", buffer, other
                )
            self.held = {other: version for other, version in self.held.items() if not buffer.shares_arena_with(other)}
