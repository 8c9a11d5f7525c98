"""The task of a kernel that has matrix products.

Each reduction has a local array for its tile, and takes a block of terms at a time. `multiplying.py` prints the
products. The stages of `stages.py` do all else: the operands, the totals and the effects.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusee.backends.c.multiplying import Multiplier
from fusee.backends.c.product_tiles import Box, choose_tile
from fusee.backends.c.spelling import suffix
from fusee.backends.c.stages import NOWHERE, Local, Stages
from fusee.backends.c.tasks import Task
from fusee.backends.c.tiling import Tiling
from fusee.backends.text import Writer
from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import BOOL, I32, DType
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import INNER, Branch, Dot, Expr, Inner, Load, Peak, Reduce, in_order, varying_parts
from fusee.ir.kernel.kernel import Kernel, Store, bits, operands, stride
from fusee.ir.kernel.peaks import is_weight, with_peaks
from fusee.ir.kernel.schedule import ready_with
from fusee.ir.targets import Tuning


class _Rising(NamedTuple):
    """A loop's peak, with its arrays."""

    peak: Peak
    before: Local  # this block
    after: Local
    shrink: Local  # what that rise multiplies the sums by


def _never_subnormal(builder: Builder, weight: Expr) -> Expr:
    """Subnormals multiply a hundred times slower. Beside a weight of 1, raising one this small is lost in rounding."""
    (exponent,), limits = weight.args, np.finfo(weight.dtype)
    vanishes = builder.call("less", exponent, math.log(limits.smallest_subnormal) - math.log(2))
    raised = builder.call("exp", builder.call("maximum", exponent, math.log(limits.tiny / limits.eps)))
    return builder.call("where", vanishes, 0, raised)


class ProductTask(Task):
    def __init__(self, kernel: Kernel, tuning: Tuning) -> None:
        kernel = with_peaks(kernel)
        self.kernel = kernel = kernel.replacing(list(filter(is_weight, kernel.exprs)), _never_subnormal)
        self.tile = tile = tuning.revise(choose_tile(kernel, tuning.cpu))
        self.stages = stages = Stages(kernel, tile, tuning)
        self.builder, self.multiplier = stages.builder, Multiplier(stages)
        tiles = stages.outer | tile.lanes.tiles | tile.across.tiles
        terms = sum(sizes.hint(inner.axis.extent) for inner in kernel.inners)
        self.tiling = Tiling(None, {axis: tiles[axis] for axis in kernel.axes}, terms, tuning.cpu.chunk_work)
        self._work_out(operands(kernel.effects))
        stages.run(kernel.effects, tile.across, tile.lanes)
        self.uses_hidden_zero = stages.uses_hidden_zero

    def print_helpers(self, writer: Writer) -> None:
        for name, definition in self.multiplier.functions.items():
            writer.lines += [f"#ifndef {name}_defined", f"#define {name}_defined", definition, "#endif"]

    def print_declarations(self, writer: Writer) -> None:
        super().print_declarations(writer)
        for line in self.stages.declarations:
            writer.line(line)

    def print(self, writer: Writer, pointers: Mapping[Buffer, str]) -> None:
        for line in self.stages.writer.lines:
            writer.line(line)

    def _work_out(self, roots: Sequence[Expr]) -> None:
        """Prints the loops that fill the arrays of the reductions that `roots` need."""
        stages = self.stages
        needed = in_order(roots, lambda expr: () if expr in stages.held else expr.args)
        inners = [x for x in needed if isinstance(x, Inner) and x.is_nested == bool(stages.walks)]
        for inner in inners:
            if inner not in stages.held:
                self._loop(ready_with(inner, inners, stages.held))

    def _loop(self, inners: Sequence[Inner]) -> None:
        stages, terms = self.stages, [arg for inner in inners for arg in inner.args]
        across = stages.walks[0].box if stages.walks else self.tile.across
        dots = {x: stages.local("sums", x.dtype, across, self.tile.lanes) for x in inners if isinstance(x, Dot)}
        totals = {x: self._for_lanes("running", x.dtype) for x in inners if x not in dots}
        rising = next((self._rising(inner.peak) for inner in inners if inner.peak), None)
        nested = [x for x in varying_parts(terms) if isinstance(x, Dot)]
        for dot in nested:
            self.multiplier.pack_early(dot)
        outside = dict(stages.held)
        with self._again_if_infinite([sums for dot, sums in dots.items() if dot.peak]):
            for inner, total in totals.items():
                stages.fill(total, self.builder.const(dtypes.identity(inner.combine, inner.dtype), inner.dtype))
            with stages.walking(inners[0], may_cut=not (totals or nested or inners[0].is_nested)):
                if nested:
                    self._hold_strided_loads(inners)
                    if rising and rising.peak.args[1:]:
                        self._skip_if_idle(rising, list(dots), nested[0])
                    self._work_out(terms)
                if totals:
                    self._add_totals(totals, list(dots), rising)
                for dot, sums in dots.items():
                    self.multiplier.multiply(dot, sums, rising.shrink if rising and dot.peak else None)
        stages.held = outside | dots | totals

    @contextlib.contextmanager
    def _again_if_infinite(self, rescaled: Sequence[Local]) -> Iterator[None]:
        """An infinity stays one when it is rescaled. Under the final peak its weight may be zero, and give a NaN."""
        stages, lanes = self.stages, self.tile.lanes
        if not rescaled:
            yield
            return
        with stages.writer.block("for (int is_again = 0;; is_again = 1)"):
            yield
            extents = [f"{sums}, {sums.down.present}, {lanes.present}, {sums.pitch}" for sums in rescaled]
            tests = [f"fz_has_infinity_{suffix(sums.buffer.dtype)}({each})" for sums, each in zip(rescaled, extents)]
            stages.writer.line(f"if (is_again || !({' || '.join(tests)})) break;")

    def _for_lanes(self, stem: str, dtype: DType) -> Local:
        return self.stages.local(stem, dtype, along=self.tile.lanes, is_factor=True)

    def _rising(self, peak: Peak) -> _Rising:
        lowest = self.builder.const(np.finfo(peak.dtype).min, peak.dtype)
        before = self.stages.fill(self._for_lanes("running", peak.dtype), lowest)
        return _Rising(peak, before, self._for_lanes("risen", peak.dtype), self._for_lanes("shrink", peak.dtype))

    def _weight(self, score: Expr, peak: Expr) -> Expr:
        return self.builder.call("exp", self.builder.call("subtract", score, peak))

    def _hold_strided_loads(self, inners: Sequence[Inner]) -> None:
        """A stage that reduces makes no local copies, which a mask or a bias beside a nested product needs."""
        stages, lanes, varying = self.stages, self.tile.lanes, varying_parts(inner.args[0] for inner in inners)
        if any(isinstance(expr, Branch) for expr in varying):
            return
        for load in (x for x in varying if isinstance(x, Load) and x.axes & INNER == inners[0].axis.bit):
            if load.axes & bits(lanes.spanned) and stride(load.address, lanes.spanned[-1]) != 1:
                stages.held[load] = stages.fill(stages.local("turned", load.dtype, stages.walks[0].box, lanes), load)

    def _skip_if_idle(self, rising: _Rising, dots: Sequence[Dot], nested: Dot) -> None:
        """The first block is never skipped, since it starts the sums."""
        stages, builder, (_, kept, fill, *limit) = self.stages, self.builder, rising.peak.args
        counts = builder.call("not_equal", self._weight(fill, stages.load(rising.before)), 0)
        with contextlib.ExitStack() as conditions:

            def unless(of_term: Expr, box: Box, of_lane: Expr | None = None) -> None:
                conditions.enter_context(stages.writer.block(f"if (!{self._any(of_term, box, of_lane)})"))

            conditions.enter_context(stages.writer.block(f"if ({stages.walks[0].has_begun})"))
            unless(kept, self.tile.lanes, counts)
            for operand in (builder.cast(dot.args[1], dot.dtype) for dot in dots):
                unless(builder.call("not_equal", builder.call("subtract", operand, operand), 0), self.tile.across)
            if limit:
                conditions.enter_context(stages.in_only_block(nested))
                for operand, box in zip(nested.args, (self.tile.lanes, stages.walks[0].box)):
                    size = builder.call("absolute", builder.cast(operand, nested.dtype))
                    is_small = builder.call("less_equal", size, builder.cast(limit[0], nested.dtype))
                    unless(builder.call("invert", is_small), box)
            stages.writer.line("continue;")

    def _any(self, of_term: Expr, box: Box, of_lane: Expr | None) -> str:
        """Whether it holds for any point of the box, and any term of the innermost block."""
        stages, builder = self.stages, self.builder
        of_lane = of_lane or builder.const(False, BOOL)
        new, flags = stages.rewritten([of_lane, of_term]), stages.local("flags", I32, along=box)
        any_term = builder.add(Reduce(I32, (builder.cast(new[of_term], I32),), "maximum"))
        flag = builder.call("bitwise_or", any_term, builder.cast(new[of_lane], I32))
        stages.reduce([stages.store(flags, flag)], box)
        return f"fz_any({flags}, {box.present})"

    def _add_totals(self, totals: Mapping[Inner, Local], dots: Sequence[Dot], rising: _Rising | None) -> None:
        """Takes in a block, and computes the products' first operands while it is at hand."""
        stages, builder, lanes = self.stages, self.builder, self.tile.lanes
        new = stages.rewritten([inner.args[0] for inner in (*totals, *dots)])
        firsts = {dot.args[0]: stages.local("weights", dot.dtype, stages.walks[-1].box, lanes, True) for dot in dots}
        effects, updates = [stages.store(local, new[first]) for first, local in firsts.items()], list[Store]()
        if rising:
            shrink = self._weight(stages.load(rising.before), stages.load(rising.after))
            effects.append(stages.store(rising.after, new[rising.peak]))
            updates += [stages.store(rising.shrink, shrink), stages.store(rising.before, stages.load(rising.after))]
        for inner, local in totals.items():
            part, so_far = self._for_lanes("part", inner.dtype), stages.load(local)
            term = builder.cast(new[inner.args[0]], so_far.dtype)
            effects.append(stages.store(part, builder.add(Reduce(term.dtype, (term,), inner.combine))))
            so_far = builder.call("multiply", so_far, builder.cast(shrink, so_far.dtype)) if inner.peak else so_far
            updates.append(stages.store(local, builder.call(inner.combine, so_far, stages.load(part))))

        def as_maximum(expr: Expr) -> Expr:
            if not (rising and isinstance(expr, Peak)):
                return expr
            in_block = builder.add(Reduce(expr.dtype, expr.args[:1], "maximum"))
            return builder.call("maximum", stages.load(rising.before), in_block)

        stages.reduce(effects, lanes, as_maximum)
        stages.run(updates, NOWHERE, lanes)
        stages.held |= firsts
