"""Prints scheduled statements as Triton. A branch computes both arms, with their loads masked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never

from fusee.backends.triton.frame import FIRST, SECOND, Frame
from fusee.backends.triton.helpers import PACK, PACKED
from fusee.backends.triton.inner_loops import InnerLoops
from fusee.backends.triton.products import joined
from fusee.backends.triton.spelling import spell
from fusee.backends.triton.totals import Totals
from fusee.ir.dtypes import F32
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import (
    Affine,
    Apply,
    Argument,
    Bitcast,
    Branch,
    Cast,
    Const,
    Coordinate,
    Division,
    Expr,
    Guard,
    IndexValue,
    Inner,
    Joined,
    Load,
    Parameter,
    Peak,
    Reduce,
    Scan,
    Shifted,
    Variable,
    waits_for_loop,
)
from fusee.ir.kernel.kernel import Check, Effect, Store, bits
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, needed_for, results_of
from fusee.ir.sizes import power_of_two
from fusee.ir.targets.gpu import WARP

_ATOMICS = {"add": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}


class _Mask(NamedTuple):
    name: str
    axes: int


class StatementPrinter:
    def __init__(self, frame: Frame, interleaved: Mapping[Buffer, list[int]], fast_math: bool) -> None:
        self.frame, self.kernel, self.line, self.text = frame, frame.kernel, frame.line, frame.text
        self.interleaved, self.fast_math = interleaved, fast_math
        self.totals = Totals(frame)
        self.inner_loops = InnerLoops(frame)
        self._arm_masks: dict[str, str] = {}  # their names, by formula
        self._waiting: dict[Buffer, dict[int, Store]] = {buffer: {} for buffer in interleaved}
        self._needs_barrier = True

    def print_kernel(self, statements: Sequence[Statement]) -> None:
        """Whatever needn't come before a product's loop comes after, where it doesn't crowd the registers."""
        products = [inner for loop in statements if isinstance(loop, InnerLoop) for inner in loop.inners]
        early = needed_for(products, statements) if self.kernel.multiplies else []
        late = [statement for statement in statements if not any(statement is each for each in early)]
        is_watched = self.inner_loops.start_watching()
        self.print(early, None)
        if is_watched:
            self._redo(early)
        self.print(late, None)

    def _redo(self, statements: Sequence[Statement]) -> None:
        """If a product has met a number that its quick way can't take, the tile's loops run again plainly."""
        names, masks = dict(self.frame.names), dict(self._arm_masks)
        with self.inner_loops.redoing():
            self.print(statements, None)
            for value in (x for statement in statements for x in results_of(statement) if waits_for_loop(x)):
                self.line(f"{names[value]} = {self.text(value)}")
        self.frame.names, self._arm_masks = names, masks

    def print(self, statements: Sequence[Statement], mask: _Mask | None) -> None:
        for statement in statements:
            match statement:
                case If():
                    self._if(statement, mask)
                case Sweep():
                    self._sweep(statement)
                case InnerLoop():
                    self._inner_loop(statement, mask)
                case Check():
                    self._check(statement)
                case Store():
                    self._store(statement)
                case _:
                    self.frame.names[statement] = self.frame.fresh("v", self._formula(statement, mask))

    def _formula(self, expr: Expr, mask: _Mask | None) -> str:
        frame = self.frame
        match expr:
            case Load():
                return self._load(expr, mask)
            case Guard():
                return f"{self.text(expr.args[0])} >= 0"
            case Scan():
                return self.totals.scan(expr)
            case Peak():
                return self.inner_loops.peak(expr)
            case Apply() if expr.dtype == F32 and expr.function in PACKED and self._fills_packs(expr):
                return f"{PACKED[expr.function]}({', '.join(map(self.text, expr.args))})"
            case Joined():
                return joined([frame.text(arg) for arg in expr.args])
            case Affine():
                return frame.sum(expr)
            case Division():
                return f"{frame.operand(expr.args[0])} {'%' if expr.is_remainder else '//'} {expr.divisor}"
            case Cast() | Bitcast() | Apply():
                return spell(expr, [frame.operand(arg) for arg in expr.args], self.fast_math)
            case (
                Const()
                | Argument()
                | Coordinate()
                | Variable()
                | Parameter()
                | IndexValue()
                | Branch()
                | Reduce()
                | Inner()
                | Shifted()
            ):
                raise AssertionError(f"{expr} is not a statement of a shared and scheduled kernel")
            case _:
                assert_never(expr)

    def _fills_packs(self, expr: Expr) -> bool:
        frame = self.frame
        lanes = math.prod(frame.sides[side].block for side in frame.sides_along(expr.axes))
        return not self.fast_math and lanes >= PACK * WARP * frame.blocks.warps

    def _load(self, load: Load, mask: _Mask | None) -> str:
        pointer = self.frame.pointers[load.buffer]
        if mask:
            place, masking = self._access(pointer, load.address, load.axes | mask.axes, [mask.name])
        else:
            place, masking = self._access(pointer, load.address, load.axes, [], may_be_scalar=True)
        if not self.kernel.multiplies:
            return f"tl.load({place}{masking})"
        self.inner_loops.loads[load] = place, masking = place, masking and f"{masking}, other=0"
        return f"tl.load({place}{masking})"

    def _access(
        self, pointer: str, address: Expr | None, axes: int, conditions: list[str], may_be_scalar: bool = False
    ) -> tuple[str, str]:
        """A block of pointers that spans `axes`, and the keyword that masks its idle lanes."""
        frame, split = self.frame, self.kernel.split
        sides = frame.sides_along(axes)
        if split and SECOND in sides:
            sides |= frame.sides_along(split.part.bit)
        spanned = frame.sides_along(address.axes) if address else set()
        place = f"{pointer} + {frame.operand(address)}" if address else pointer
        if sides != spanned or not (spanned or may_be_scalar):  # reduced values are blocks, even of one
            place += f" + tl.zeros({frame.shape(sides)}, tl.int32)"
        return place, _masking([frame.masks[side] for side in sorted(sides) if side in frame.masks] + conditions)

    def _if(self, statement: If, outer: _Mask | None) -> None:
        test, axes = self.text(statement.condition), statement.condition.axes | (outer.axes if outer else 0)
        within = f"{outer.name} & " if outer else ""
        if statement.if_true:
            self.print(statement.if_true, _Mask(self._arm_mask(within + test) if outer else test, axes))
        if statement.if_false:
            self.print(statement.if_false, _Mask(self._arm_mask(f"{within}~{test}"), axes))
        values = ", ".join(self.text(value) for _, value in statement.arms)
        self.frame.names[statement.result] = self.frame.fresh("v", f"tl.where({test}, {values})")

    def _arm_mask(self, formula: str) -> str:
        if formula not in self._arm_masks:
            self._arm_masks[formula] = self.frame.fresh("mask", formula)
        return self._arm_masks[formula]

    def _sweep(self, sweep: Sweep) -> None:
        outer_masks = dict(self._arm_masks)
        with self.totals.sweep(sweep):
            self.print(sweep.body, None)
        if not self.frame.in_one_trip:  # names made inside a loop are gone
            self._arm_masks = outer_masks

    def _inner_loop(self, loop: InnerLoop, mask: _Mask | None) -> None:
        outer_masks = dict(self._arm_masks)

        def print_trip(body: Sequence[Statement]) -> None:
            self.print(body, mask)
            self._arm_masks = dict(outer_masks)

        if self.kernel.multiplies:
            self.inner_loops.print(loop, print_trip)
            return
        with self.totals.inner_loop(loop, mask.axes if mask else 0):
            print_trip(loop.body)

    def _check(self, check: Check) -> None:
        axes = _axes_of(check)
        slot = check.site.value + 1 if isinstance(check.site, Const) else f"{self.text(check.site)} + 1"
        failing = [f"~{self.text(check.condition)}"]
        if self.kernel.checks_in_loop:  # the record's first word holds the trip that failed first
            place, masking = self._access("errors", None, axes, failing)
            first = self.frame.fresh("v", f"tl.load({place}{masking}, other=0)")
            failing.append(f"(({first} == 0) | ({first} == trip))")
            place, masking = self._access("errors", None, axes, failing)
            self.line(f"tl.store({place}, trip{masking})")
        place, masking = self._access(f"errors + {slot}", None, axes, failing)
        self.line(f"tl.store({place}, {self.text(check.report)}{masking})")

    def _store(self, store: Store) -> None:
        if self._needs_barrier and store.buffer in self.kernel.loaded:
            self.line("tl.debug_barrier()")  # several threads may load the element that one of them stores
            self._needs_barrier = bool(self.kernel.reduced)
        if places := self.interleaved.get(store.buffer):
            group = self._waiting[store.buffer]
            group[places[len(group)]] = store
            if len(group) == len(places):
                self._store_together([group[place] for place in sorted(group)])
            return
        # A scatter that doesn't vary along an axis still happens at each point of it.
        axes = bits(self.kernel.axes) if store.scatters else _axes_of(store)
        conditions = [self.text(store.mask)] if store.mask else []
        place, masking = self._access(self.frame.pointers[store.buffer], store.address, axes, conditions)
        if store.combine:
            self.line(f'tl.{_ATOMICS[store.combine]}({place}, {self.text(store.value)}{masking}, sem="relaxed")')
        else:
            self.line(f"tl.store({place}, {self.text(store.value)}{masking})")

    def _store_together(self, group: list[Store]) -> None:
        frame = self.frame
        width, block = power_of_two(len(group)), frame.blocks.sides[FIRST].block
        values = [f"tl.broadcast_to({self.text(store.value)}, [{block}])" for store in group]
        values += values[-1:] * (width - len(group))
        while half := len(values) // 2:  # a join adds the innermost axis
            values = [f"tl.join({a}, {b})" for a, b in zip(values[:half], values[half:])]
        parts = frame.fresh("parts", f"tl.arange(0, {width})[None, :]")
        masks = [f"{frame.masks[FIRST]}[:, None]"] if FIRST in frame.masks else []
        if width > len(group):
            masks.append(f"({parts} < {len(group)})")
        place = f"{frame.pointers[group[0].buffer]} + {frame.operand(group[0].address)}[:, None] + {parts}"
        self.line(f"tl.store({place}, tl.reshape({values[0]}, [{block}, {width}]){_masking(masks)})")


def _axes_of(effect: Effect) -> int:
    axes = 0
    for operand in effect.operands:
        axes |= operand.axes
    return axes


def _masking(masks: Sequence[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""
