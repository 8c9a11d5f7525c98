"""Prints the loops over inner axes, with the totals and the matrix products that they work out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusee.backends.triton.frame import FIRST, SECOND, Count, Frame
from fusee.backends.triton.product_tiles import fitted
from fusee.backends.triton.products import Method, Multiplier, coarsely, method_of, scale_of
from fusee.backends.triton.score_masks import bound, separates
from fusee.backends.triton.spelling import in_any_order, literal
from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import F16, F32
from fusee.ir.kernel.expr import Dot, Expr, Inner, Peak
from fusee.ir.kernel.statements import InnerLoop, Statement, needed_for, operands_of

PrintTrip = Callable[[Sequence[Statement]], None]


class _Open(NamedTuple):
    down: int  # the side of the twin
    across: int  # and of the axis


class InnerLoops:
    """A loop takes a block of terms in each trip."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.is_redoing = frame, False
        self.loads: dict[Expr, tuple[str, str]] = {}
        self._multiplier = Multiplier(frame, self.loads)
        self._open: list[_Open] = []
        self._peak = self._shrink = self._suspect = ""
        self._across_block: dict[tuple[str, str], str] = {}

    def _method(self, dot: Dot) -> Method:
        return Method.PLAIN if self.is_redoing else method_of(dot, self.frame.kernel, self.frame.gpu)

    def start_watching(self) -> bool:
        """For sums that aren't finite, if any product may get those wrong."""
        if any(map(self._is_watched, self.frame.kernel.inners)):
            self._suspect = self.frame.fresh("suspect", literal(F32.type(0), self.frame.shape({FIRST})))
        return bool(self._suspect)

    def _is_watched(self, inner: Inner) -> bool:
        """An infinity stays one when it is rescaled. Under the final peak its weight may be zero, and give a NaN."""
        if not isinstance(inner, Dot) or self.is_redoing:
            return False
        return self._method(inner) is Method.IN_PARTS or bool(inner.peak)

    @contextlib.contextmanager
    def redoing(self) -> Iterator[None]:
        with self.frame.writer.block(f"if tl.sum({self._suspect}) != 0"):
            self.is_redoing = True
            yield
            self.is_redoing = False

    def print(self, loop: InnerLoop, print_trip: PrintTrip) -> None:
        frame = self.frame
        totals = {inner: frame.fresh("total", self._start(inner)) for inner in loop.inners}
        peak = next((statement for statement in loop.body if isinstance(statement, Peak)), None)
        if peak:
            self._peak = frame.fresh("peak", literal(np.finfo(peak.dtype).min, frame.shape({FIRST})))
        with self._passes(totals, peak), self._range(loop, peak, print_trip) as bounds, self._trips(loop, *bounds):
            print_trip(loop.body)
            for inner, total in totals.items():
                if inner.peak:
                    frame.line(f"{total} *= {self._shrink}")
                self._add(inner, total)
        for inner, total in totals.items():
            if self._is_watched(inner):
                self._watch(inner, total)
            if isinstance(inner, Dot) and (method := self._method(inner)) is Method.IN_PARTS:
                total = frame.fresh("v", f"{total} * {scale_of(inner, method)}")
            frame.names[inner] = total

    @contextlib.contextmanager
    def _passes(self, totals: Mapping[Inner, str], peak: Peak | None) -> Iterator[None]:
        """A loop that is being redone finds its peak first."""
        if not (peak and self.is_redoing):
            yield
            return
        with self.frame.writer.block(f"for {self.frame.unused('again')} in range(2)"):
            for inner, total in totals.items():
                self.frame.line(f"{total} = {self._start(inner)}")
            yield

    def _sides(self, inner: Inner) -> set[int]:
        """That its value spans."""
        if inner.is_nested:
            return {FIRST, self._open[0].across}
        return {FIRST, SECOND} if isinstance(inner, Dot) else {FIRST}

    def _start(self, inner: Inner) -> str:
        return literal(dtypes.identity(inner.combine, inner.dtype), self.frame.shape(self._sides(inner)))

    def _block(self, loop: InnerLoop) -> int:
        gpu, is_nested = self.frame.gpu, loop.inners[0].is_nested
        if self.is_redoing:  # only a product is as accurate in shorter trips
            is_short = all(isinstance(inner, Dot) and inner.dtype == F32 for inner in loop.inners)
            return gpu.redone_terms if is_short else gpu.narrowest_tile
        return fitted(gpu.widest_nested_side, loop.axis.extent, gpu) if is_nested else self.frame.blocks.terms

    @contextlib.contextmanager
    def _trips(self, loop: InnerLoop, begin: Count, end: Count, stages: int = 0, block: int = 0) -> Iterator[None]:
        """Triton overlaps the loads of a product unasked, and others only with `stages`."""
        frame, block, start = self.frame, block or self._block(loop), "0"
        is_one_trip = sizes.always_at_most(loop.axis.extent, block) or (
            loop.inners[0].is_nested and not self.is_redoing
        )
        with contextlib.ExitStack() as stack:
            if not is_one_trip:
                start, stages = frame.unused("start"), 1 if self.is_redoing else stages
                bounds = f"{begin}, {end}, {block}" + f", num_stages={stages}" * bool(stages)
                stack.enter_context(frame.writer.block(f"for {start} in tl.range({bounds})"))
            self._open.append(_Open(*stack.enter_context(frame.inner_sides(loop.inners[0], start, block))))
            yield
            self._open.pop()

    @contextlib.contextmanager
    def _range(self, loop: InnerLoop, peak: Peak | None, print_trip: PrintTrip) -> Iterator[tuple[Count, Count]]:
        """The terms to take. Those after the last that a mask keeps are taken only if they turn out to count."""
        frame, extent, block = self.frame, loop.axis.extent, self._block(loop)
        if not (peak and peak.args[1:]) or self.is_redoing or sizes.always_at_most(extent, block):
            yield 0, extent
            return
        end = frame.fresh("end", f"tl.cdiv({self._reach_of(loop, peak.args[1], print_trip)}, {block}) * {block}")
        special = self._special_values_from(end, loop, print_trip)
        if peak.args[3:]:
            special += f" + {self._large_values_from(end, loop, frame.text(peak.args[3]), print_trip)}"
        begin = frame.fresh("begin", f"{end} * 0")
        with frame.writer.block(f"while {begin} < {extent}"):
            yield begin, end
            weights = f"libdevice.exp({frame.text(peak.args[2])} - {self._peak})"
            if FIRST in frame.masks:
                weights = f"tl.where({frame.masks[FIRST]}, {weights}, 0.0)"
            frame.line(f"{begin} = tl.where(tl.sum({weights}) + {special} != 0, {end}, {extent})")
            frame.line(f"{end} = {end} * 0 + {extent}")

    def _reach_of(self, loop: InnerLoop, kept: Expr, print_trip: PrintTrip) -> str:
        """How many terms there are, up to the last that any row may keep."""
        frame, is_bounded = self.frame, separates(kept, self.frame)
        gpu, extent = frame.gpu, loop.axis.extent
        longest = gpu.scouted_terms if sizes.is_open(extent) else fitted(gpu.scouted_terms, extent, gpu)
        block = longest if is_bounded else self._block(loop)
        shape = [1 if is_bounded else frame.sides[FIRST].block, block]
        reach = frame.fresh("reach", literal(frame.index_type.type(0), str(shape)))
        with self._trips(loop, 0, extent, 1 if is_bounded else gpu.scouting_stages, block):
            print_trip(needed_for([kept], loop.body))
            sides = [self._open[-1].across] if is_bounded else [FIRST, self._open[-1].across]
            live = [frame.masks[side] for side in sides if side in frame.masks]
            counts = " & ".join([bound(kept, True, frame) if is_bounded else frame.text(kept), *live])
            frame.line(f"{reach} = tl.where({counts}, {frame.inner_axes[loop.axis]} + 1, {reach})")
        return f"tl.max({reach})"

    def _special_values_from(self, begin: str, loop: InnerLoop, print_trip: PrintTrip) -> str:
        """A NaN if a product's second operand has a value there that isn't finite, and otherwise zero."""
        frame, operands = self.frame, [inner.args[1] for inner in loop.inners if isinstance(inner, Dot)]
        if not operands:
            return "0.0"
        dtype = F16 if all(operand.dtype == F16 for operand in operands) else F32  # two halves take one instruction
        zeros = frame.fresh("zeros", literal(dtype.type(0), str([self._block(loop), frame.sides[SECOND].block])))
        with self._trips(loop, begin, loop.axis.extent, frame.gpu.scouting_stages):
            print_trip(needed_for(operands, loop.body))
            for operand in operands:
                values = frame.text(operand) if dtype == F16 else coarsely(operand, frame)
                frame.line(f"{zeros} = tl.fma({values}, {frame.constant(dtype.type(0))}, {zeros})")
        return frame.fresh("v", f"tl.sum({zeros}.to(tl.float32))")

    def _large_values_from(self, begin: str, loop: InnerLoop, limit: str, print_trip: PrintTrip) -> str:
        """Positive if the nested product has an operand there that isn't within the limit, and otherwise zero."""
        frame = self.frame
        nested = next(statement for statement in loop.body if isinstance(statement, InnerLoop))
        shapes = [frame.sides[FIRST].block, self._block(nested)], [self._block(nested), self._block(loop)]
        flags = [frame.fresh("large", literal(F32.type(0), str(shape))) for shape in shapes]
        ends: list[Count] = [f"{begin} + 1", loop.axis.extent]  # the first operand is the same for each block
        for operand, flag, end in zip(nested.inners[0].args, flags, ends):
            with self._trips(loop, begin, end, frame.gpu.scouting_stages):
                print_trip(needed_for(operands_of(nested), loop.body))
                with self._trips(nested, 0, nested.axis.extent):
                    print_trip(needed_for([operand], nested.body))
                    frame.line(f"{flag} = tl.where(tl.abs({coarsely(operand, frame)}) <= {limit}, {flag}, 1.0)")
        return " + ".join(f"tl.sum({flag})" for flag in flags)

    def _add(self, inner: Inner, total: str) -> None:
        if isinstance(inner, Dot):
            down, across = self._open[-1]
            columns = self._open[0].across if inner.is_nested else SECOND
            self._multiplier.add(total, inner, self._method(inner), [(FIRST, across), (columns, down)])
        else:
            block = self._across(inner.combine, inner.args[0])
            self.frame.line(f"{total} = {in_any_order(inner.combine, inner.dtype, total, block)}")

    def _across(self, combine: str, term: Expr) -> str:
        """The terms of this trip, combined."""
        frame, text = self.frame, self.frame.text(term)
        if (combine, text) not in self._across_block:
            across, helper = self._open[-1].across, f"{frame.name}_inner_{combine}_{term.dtype.name}"
            block = f"tl.broadcast_to({text}, {frame.shape({FIRST, across})})"
            if across in frame.masks:
                block = (
                    f"tl.where({frame.masks[across]}, {block}, {frame.constant(dtypes.identity(combine, term.dtype))})"
                )
            frame.helpers[helper] = in_any_order(combine, term.dtype, "a", "b")
            self._across_block[combine, text] = frame.fresh("v", f"tl.reduce({block}, 1, {helper}, keep_dims=True)")
        return self._across_block[combine, text]

    def peak(self, peak: Peak) -> str:
        frame = self.frame
        risen = frame.fresh("v", in_any_order("maximum", peak.dtype, self._peak, self._across("maximum", peak.args[0])))
        self._shrink = frame.fresh("shrink", f"libdevice.exp({self._peak} - {risen})")
        frame.line(f"{self._peak} = {risen}")
        return risen

    def _watch(self, dot: Inner, total: str) -> None:
        frame = self.frame
        live = " & ".join(frame.masks[side] for side in sorted(self._sides(dot)) if side in frame.masks)
        sums = f"tl.where({live}, {total}, 0.0)" if live else total
        frame.line(f"{self._suspect} += (tl.sum({sums}, 1, keep_dims=True) * 0.0).to(tl.float32)")
