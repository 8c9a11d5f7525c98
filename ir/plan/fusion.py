"""Merges kernels as they arrive in program order.

A new kernel moves up to the last step that it depends on, through a read after a write, a write
after a read, or a write after a write. It joins that step if their loops match and each iteration
depends only on the same iteration, and then takes what it needs from registers. Otherwise it may
join a recent kernel that it doesn't depend on.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusee.ir import ops
from fusee.ir.index import Axis, Index, disjoint, flatten, unflatten
from fusee.ir.kernel.expr import Builder, Expr, Rewriter
from fusee.ir.kernel.kernel import Kernel, Store, points
from fusee.ir.plan.splitting import is_single_pass, starves
from fusee.ir.plan.steps import Buffer, Call, Launch, Step
from fusee.ir.plan.target import Options
from fusee.ir.source import Line

MOST_EXPRESSIONS = 448  # a costly function counts as several, since it takes as long to compile
MOST_BUFFERS = 32
FEW_TRIPS = 64  # of a Python loop over single elements
LOOK_BACK = 4  # steps searched for a sibling


class Refusal(Exception):
    """Why two kernels can't be one."""


def reads_other_elements(kernel: Kernel) -> bool:
    """Whether one iteration might load what another stores."""
    return any(
        _clashes(store, load.args[0]) for store in kernel.stores for load in kernel.loads if load.attr is store.buffer
    )


def _clashes(store: Store, address: Expr) -> bool:
    same_element = store.address is address and not store.scatters
    return not same_element and not disjoint(store.address.attr, address.attr)


def _pattern(axes: Sequence[Axis]) -> list[tuple[bool, int]]:
    return [(reduced, points(list(run))) for reduced, run in itertools.groupby(axes, lambda axis: axis.reduced)]


def _in_step(axes: Sequence[Axis], host: Sequence[Axis]) -> dict[Axis, Index]:
    """Each of `axes` in terms of `host`, such that both count through their points together."""
    if [axis.extent for axis in axes] == [axis.extent for axis in host]:
        return {axis: other.index for axis, other in zip(axes, host) if axis != other}
    position = flatten([axis.index for axis in host], [axis.extent for axis in host])
    return dict(zip(axes, unflatten(position, [axis.extent for axis in axes])))


def _fit(guest: Kernel, host: Kernel) -> dict[Axis, Index]:
    if guest.reduced:
        if _pattern(guest.axes) == _pattern(host.axes):
            return _in_step(guest.parallel, host.parallel) | _in_step(guest.reduced, host.reduced)
    else:
        for axes in (host.axes, host.parallel):
            if points(axes) == guest.size:
                return _in_step(guest.axes, axes)
    raise Refusal("their loops differ")


class Fuser:
    """Collects the steps of one region."""

    def __init__(self, builder: Builder, options: Options) -> None:
        self.builder, self.options = builder, options
        self.steps: list[Step] = []
        self._written: dict[Buffer, int] = {}  # the last step to write each buffer
        self._used: dict[Buffer, int] = {}  # the last step to read or write it
        self._floor = 0  # nothing moves above a loop or a branch
        self._may_raise = -1  # the last call that may raise, which later checks stay behind
        self._trips = collections.Counter[tuple[Line, ...]]()  # the single-element kernels made from each set of lines
        self._checks: list[Launch] = []  # waiting for a kernel to ride along with

    def add(self, step: Step) -> None:
        if isinstance(step, Launch) and not step.kernel.stores:
            self._add_check(step)
            return
        is_region = not isinstance(step, (Launch, Call))
        may_raise = isinstance(step, Call) and isinstance(step.op, ops.Library) and step.op.may_raise
        overwritten = [check for check in self._checks if not set(check.reads).isdisjoint(step.writes)]
        self._place_checks(self._checks if is_region or may_raise else overwritten)
        position = self._fuse(step) if isinstance(step, Launch) else self._append(step)
        self._checks = [check for check in self._checks if not self._attach(check, position, sharing=True)]
        if may_raise:
            self._may_raise = position
        if is_region:
            self._floor = len(self.steps)

    def finish(self) -> list[Step]:
        self._place_checks(self._checks)
        return self.steps

    def _append(self, step: Step) -> int:
        self.steps.append(step)
        return self._record(step, len(self.steps) - 1)

    def _record(self, step: Step, position: int) -> int:
        for buffer in step.writes:
            self._written[buffer] = self._used[buffer] = position
        for buffer in step.reads:
            self._used[buffer] = max(position, self._used.get(buffer, 0))
        return position

    def _dependency(self, step: Step) -> int:
        after = [self._written.get(b, -1) for b in step.reads] + [self._used.get(b, -1) for b in step.writes]
        return max(after + [self._may_raise] * (not step.writes), default=-1)

    def _recent(self, after: int) -> range:
        return range(len(self.steps) - 1, max(after, self._floor - 1, len(self.steps) - LOOK_BACK - 1), -1)

    def _fuse(self, launch: Launch) -> int:
        dependency, lines = self._dependency(launch), tuple(dict.fromkeys(launch.lines))
        self._trips[lines] += launch.kernel.size == 1 and launch.device == "cpu"
        is_looping = launch.kernel.size == 1 and self._trips[lines] > FEW_TRIPS
        for position in [dependency] * (dependency >= self._floor) + list(self._recent(dependency)):
            other = self.steps[position]
            if isinstance(other, Launch) and other.device == launch.device:
                try:
                    if is_looping and set(lines) <= set(other.lines):
                        raise Refusal("the trips of a long loop over single elements share one kernel instead")
                    merged = self._merge(other.kernel, launch.kernel, launch.device, position == dependency)
                except Refusal as refusal:
                    if position == dependency or (dependency < 0 and position == len(self.steps) - 1):
                        launch.notes.append(f"not fused with the kernel before it: {refusal}")
                else:
                    return self._absorb(position, launch, merged)
        return self._append(launch)

    def _absorb(self, position: int, launch: Launch, merged: Kernel) -> int:
        host = self.steps[position]
        assert isinstance(host, Launch)
        host.kernel = merged
        host.lines += launch.lines
        return self._record(launch, position)

    def _merge(self, first: Kernel, second: Kernel, device: str, dependent: bool) -> Kernel:
        if any(store.scatters for store in first.stores + second.stores):
            raise Refusal("a scatter runs alone")
        if sum(1 + expr.cost // 4 for expr in {*first.exprs, *second.exprs}) > MOST_EXPRESSIONS:
            raise Refusal("the kernel would grow too large")
        if second.reduced and not first.reduced:
            moved, mapping = _fit(first, second), {}
            first = first.rewritten(self.builder, second.axes, moved)
        else:
            moved = mapping = _fit(second, first)
        merged = self._join(first, second, mapping)
        if not dependent and not all(index.is_affine for index in moved.values()):
            if _divisions(merged) > _divisions(second) + _divisions(first) * bool(mapping):
                raise Refusal("their shapes differ")
        if len({load.attr for load in merged.loads} | {store.buffer for store in merged.stores}) > MOST_BUFFERS:
            raise Refusal("the kernel would use too many buffers")
        if merged.reduced and starves(merged, self.options.target(device)):
            if not is_single_pass(merged) or (merged.is_ordered and not dependent):
                raise Refusal("the reduction is long and has few rows, so it is split across the machine")
        return merged

    def _join(self, first: Kernel, second: Kernel, mapping: dict[Axis, Index]) -> Kernel:
        stores: dict[Buffer, list[Store]] = {}
        for store in first.stores:
            stores.setdefault(store.buffer, []).append(store)

        def earlier_store(buffer: Buffer, address: Expr) -> Store | None:
            if any(_clashes(store, address) for store in stores.get(buffer, ())):
                raise Refusal("it needs elements that other iterations write")
            return next((store for store in stores.get(buffer, ()) if store.address is address), None)

        def forward(expr: Expr) -> Expr:
            store = earlier_store(expr.attr, expr.args[0]) if expr.op == "load" else None
            return store.value if store else expr

        new = Rewriter(self.builder, mapping, forward).run(second.exprs)
        effects, added = list(first.effects), [effect.rebuilt(new) for effect in second.effects]
        for effect in added:
            if isinstance(effect, Store):
                if any(load.attr is effect.buffer and _clashes(effect, load.args[0]) for load in first.loads):
                    raise Refusal("it overwrites elements that other iterations read")
                if replaced := earlier_store(effect.buffer, effect.address):
                    effects.remove(replaced)
        return replace(first, effects=(*effects, *added))

    def _add_check(self, check: Launch) -> None:
        dependency = self._dependency(check)
        nearby = [dependency] * (dependency >= self._floor) + list(self._recent(dependency))
        if not any(self._attach(check, position, sharing=True) for position in nearby):
            self._checks.append(check)
            self._place_checks(self._checks[: -2 * LOOK_BACK])

    def _place_checks(self, checks: list[Launch]) -> None:
        """Stops waiting for a kernel that reads what these checks read."""
        self._checks = [check for check in self._checks if check not in checks]
        for check in checks:
            nearby = self._recent(self._dependency(check) - 1)
            if not any(self._attach(check, position, sharing=False) for position in nearby):
                self._append(check)

    def _attach(self, check: Launch, position: int, sharing: bool) -> bool:
        """Checks have no result and may be repeated, so one can run on any of a kernel's axes that fit."""
        host = self.steps[position]
        if not isinstance(host, Launch) or host.device != check.device or position < self._dependency(check):
            return False
        if len(host.kernel.exprs) > 2 * MOST_EXPRESSIONS:
            return False
        for axes in _subsets(host.kernel, check.kernel.size):
            try:
                merged = self._join(host.kernel, check.kernel, _in_step(check.kernel.axes, axes))
            except Refusal:
                continue
            shares = len(merged.loads) < len(host.kernel.loads) + len(check.kernel.loads)
            fits = not sharing and axes in ((), host.kernel.axes, host.kernel.parallel)
            if (shares or fits) and (is_single_pass(merged) or not starves(merged, self.options.target(host.device))):
                self._absorb(position, check, merged)
                return True
        return False


def _divisions(kernel: Kernel) -> int:
    return sum(expr.op == "index" and not expr.attr.is_affine for expr in kernel.exprs)


def _subsets(kernel: Kernel, size: int) -> Iterator[tuple[Axis, ...]]:
    choices = (itertools.combinations(kernel.axes, count) for count in range(len(kernel.axes), -1, -1))
    return (axes for axes in itertools.islice(itertools.chain(*choices), 256) if points(axes) == size)
