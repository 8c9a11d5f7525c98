"""Prints reductions and scans, which run along the block's second side."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fusee.backends.triton import workarounds
from fusee.backends.triton.frame import FIRST, SECOND, Count, Frame
from fusee.backends.triton.spelling import combined, in_any_order, literal
from fusee.ir import dtypes
from fusee.ir.kernel.expr import Inner, Reduce, Scan
from fusee.ir.kernel.statements import InnerLoop, Sweep


class _Running(NamedTuple):
    """A total for each lane. After each group of trips, a long sum moves to `settled` all that doesn't round away."""

    total: str
    settled: str | None


class Totals:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._carries: dict[Scan, str] = {}  # from one trip to the next

    @contextlib.contextmanager
    def sweep(self, sweep: Sweep) -> Iterator[None]:
        """Prints what goes around the sweep's body."""
        frame = self.frame
        if frame.in_one_trip:
            yield
            for reduction in sweep.reductions:
                frame.names[reduction] = frame.fresh("v", self._across(reduction, self._term(reduction)))
            return
        running = {reduction: self._start(reduction) for reduction in sweep.reductions}
        for scan in (statement for statement in sweep.body if isinstance(statement, Scan)):
            shape = frame.shape(frame.sides_along(scan.args[0].axes) - {SECOND})
            self._carries[scan] = frame.fresh("carry", literal(_identity(scan), shape))
        side = frame.blocks.sides[SECOND]
        with self._loop("start", frame.count(side.axes), side.block, frame.walks_singly(side), running.values()):
            frame.open_side(SECOND, "start + ")
            yield
            for reduction, running_total in running.items():
                self._add(reduction, running_total, frame.fresh("v", self._term(reduction)))
        for reduction, running_total in running.items():
            frame.names[reduction] = frame.fresh("v", self._across(reduction, running_total.total))

    @contextlib.contextmanager
    def inner_loop(self, loop: InnerLoop, mask_axes: int) -> Iterator[None]:
        """Prints what goes around its body, which takes one term for each lane in a trip."""
        frame, extent, running = self.frame, loop.axis.extent, {}
        for inner in loop.inners:
            sides = frame.sides_along(inner.axes | mask_axes | (split.part.bit if (split := frame.kernel.split) else 0))
            running[inner] = self._running(inner, frame.shape(sides), extent)
        step = frame.unused("step")
        with self._loop(step, extent, 1, True, running.values()):
            frame.inner_axes[loop.axis] = frame.fresh("k", f"{step} + {frame.constant(frame.index_type.type(0))}")
            yield
            for inner, running_total in running.items():
                self._add(inner, running_total, frame.operand(inner.args[0]))
        for inner, running_total in running.items():
            frame.names[inner] = running_total.total

    @contextlib.contextmanager
    def _loop(self, name: str, end: Count, step: int, unrolls: bool, totals: Iterable[_Running]) -> Iterator[None]:
        frame, long_sums = self.frame, [each for each in totals if each.settled]
        options = f", loop_unroll_factor={frame.gpu.single_unroll}" * unrolls
        if not long_sums:
            with frame.writer.block(f"for {name} in tl.range(0, {end}, {step}{options})"):
                yield
            return
        group, length = frame.unused("group"), step * frame.gpu.summed_group
        with frame.writer.block(f"for {group} in tl.range(0, {end}, {length})"):
            last = f"tl.minimum({group} + {length}, {end})"
            with frame.writer.block(f"for {name} in tl.range({group}, {last}, {step}{options})"):
                yield
            for total, settled in long_sums:
                lost = frame.fresh("lost", f"({settled} - ({settled} + {total})) + {total}")
                frame.line(f"{settled} += {total}")
                frame.line(f"{total} = tl.where({lost} - {lost} == 0, {lost}, 0.0)")  # an infinity's error is NaN
        for total, settled in long_sums:
            frame.line(f"{total} += {settled}")

    def _running(self, total: Reduce | Inner, shape: str, trips: int) -> _Running:
        fresh, start = self.frame.fresh, literal(dtypes.identity(total.combine, total.dtype), shape)
        is_long = total.combine == "add" and total.dtype.kind == "f" and trips > self.frame.gpu.plain_sum
        return _Running(fresh("total", start), fresh("settled", start) if is_long else None)

    def _add(self, reduction: Reduce | Inner, running: _Running, term: str) -> None:
        is_in_order = isinstance(reduction, Inner) or self.frame.blocks.sides[SECOND].block == 1
        spell = combined if is_in_order else in_any_order
        self.frame.line(f"{running.total} = {spell(reduction.combine, reduction.dtype, running.total, term)}")

    def _start(self, reduction: Reduce) -> _Running:
        frame, split = self.frame, self.frame.kernel.split
        sides = frame.sides_along(reduction.axes | (split.part.bit if split else 0))
        return self._running(reduction, frame.shape(sides | {SECOND}), frame.blocks.sides[SECOND].trips)

    def scan(self, scan: Scan) -> str:
        frame = self.frame
        terms = frame.fresh("v", self._term(scan))
        if FIRST in frame.sides_along(scan.args[0].axes) or frame.blocks.sides[FIRST].block == 1:
            scanned = f"tl.associative_scan({terms}, 1, {self._helper(scan)})"
        else:
            either = f"{frame.name}_either"
            frame.helpers[either] = "a"
            scanned = workarounds.scan_of_shared_row(terms, self._helper(scan), either, frame.fresh)
        if frame.in_one_trip:
            return scanned
        carry, helper = self._carries[scan], self._helper(scan)
        result = frame.fresh("v", f"{helper}({carry}, {scanned})")
        frame.line(f"{carry} = {helper}({carry}, {self._across(scan, terms)})")
        return result

    def _helper(self, total: Reduce | Scan) -> str:
        kind, spell = ("running_", combined) if isinstance(total, Scan) else ("", in_any_order)
        name = f"{self.frame.name}_{kind}{total.combine}_{total.dtype.name}"
        self.frame.helpers[name] = spell(total.combine, total.dtype, "a", "b")
        return name

    def _term(self, total: Reduce | Scan) -> str:
        """What it takes from each lane."""
        frame, (value,) = self.frame, total.args
        text = frame.text(value)
        if SECOND in frame.masks:
            return f"tl.where({frame.masks[SECOND]}, {text}, {frame.constant(_identity(total))})"
        return text if SECOND in frame.sides_along(value.axes) else f"tl.broadcast({text}, y)[0]"

    def _across(self, total: Reduce | Scan, block: str) -> str:
        if total.combine == "add" and total.dtype.itemsize >= 4:  # `tl.sum` would widen a narrower type
            return f"tl.sum({block}, 1, keep_dims=True)"
        return f"tl.reduce({block}, 1, {self._helper(total)}, keep_dims=True)"


def _identity(total: Reduce | Scan) -> np.generic:
    identity = dtypes.identity if isinstance(total, Reduce) else dtypes.scan_identity
    return identity(total.combine, total.dtype)
