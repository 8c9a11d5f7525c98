"""A kernel as a Triton function. A masked branch computes both sides, with its loads masked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusee.backends.text import Writer, affine, pointer_names, power_of_two
from fusee.backends.triton.accesses import interleaved_buffers
from fusee.backends.triton.blocks import Blocks, Side, choose_blocks
from fusee.backends.triton.buckets import choose_bucket
from fusee.backends.triton.spelling import combiner, literal, signature_type, spell, triton_type
from fusee.ir import dtypes
from fusee.ir.dtypes import I32, I64
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Expr
from fusee.ir.kernel.kernel import Check, Kernel, Store, points
from fusee.ir.kernel.legalise import legalise, parameter_type, storage_type
from fusee.ir.kernel.schedule import Branch, Pass, Statement, is_shift, schedule
from fusee.ir.kernel.verifier import verify

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
PLAIN_SUM = 32  # trips that an accumulator may add up without keeping its rounding error
_ATOMICS = {"add": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}


class TritonKernel(NamedTuple):
    name: str
    text: str
    signature: dict[str, str]
    aligned: tuple[int, ...]  # the positions of the pointers that are aligned to 16 bytes
    blocks: Blocks


class _Mask(NamedTuple):
    name: str
    axes: int


def generate(kernel: Kernel, name: str, fast_math: bool, blocks: Blocks | None = None) -> TritonKernel:
    kernel = legalise(kernel)
    blocks = blocks or (choose_bucket(kernel) if kernel.any_shape else choose_blocks(kernel))
    printer = _Printer(kernel, name, fast_math, blocks)
    signature = {label: f"*{signature_type(storage_type(p.dtype))}" for p, label in printer.pointers.items()}
    signature |= {f"p{number}": signature_type(parameter_type(dtype)) for number, dtype in enumerate(kernel.scalars)}
    signature |= {"errors": "*i64"} if kernel.has_checks else {}
    signature |= {"trip": "i64"} if kernel.checks_in_loop else {}
    body = printer.print()
    lines = [
        f"@triton.jit\ndef {helper}(a, b):\n    return {formula}\n\n" for helper, formula in printer.helpers.items()
    ]
    lines += [f"@triton.jit\ndef {name}({', '.join(signature)}):", *(f"    {line}" for line in body)]
    hinted = kernel.pointers if printer.blocks.vectors else printer.interleaved
    aligned = tuple(pointer.number for pointer in hinted if pointer.aligned)
    return TritonKernel(name, "\n".join(lines) + "\n", signature, aligned, printer.blocks)


def _fits_32_bits(kernel: Kernel) -> bool:
    indices = [part for expr in kernel.exprs if expr.op == "index" for part in expr.attr.nested()]
    reach = [abs(i.offset) + sum(abs(s) * max(-atom.lo, atom.hi) for atom, s in i.terms) for i in indices]
    return max([points(kernel.parallel), points(kernel.reduced), *reach]) < 2**31 - 2**16


def _digits(number: str, bases: Sequence[str]) -> list[str]:
    """`number` in a mixed radix, most significant digit first."""
    digits = []
    for position, base in enumerate(bases):
        fixed = math.prod(int(inner) for inner in bases[position + 1 :] if inner.isdigit())
        divisors = [inner for inner in bases[position + 1 :] if not inner.isdigit()] + [str(fixed)] * (fixed > 1)
        digits.append(" // ".join([number, *divisors]) + (f" % {base}" if position else ""))
    return digits


class _Printer:
    def __init__(self, kernel: Kernel, name: str, fast_math: bool, blocks: Blocks) -> None:
        self.kernel, self.name, self.fast_math = kernel, name, fast_math
        self.blocks = blocks
        self.pointers = pointer_names(kernel)
        self.index_type = I32 if _fits_32_bits(kernel) else I64
        self.limits = {axis: f"p{limit.attr}" for axis, limit in kernel.limits}
        self.writer = Writer(braces=False)
        self.line = self.writer.line
        self.names: dict[Expr, str] = {}
        self.constants: dict[str, str] = {}
        self.helpers: dict[str, str] = {}
        self.masks: dict[int, str] = {}  # for each side that has idle lanes, which lanes are live
        self.branch_masks: dict[str, str] = {}
        self.carries: dict[Expr, str] = {}
        self.interleaved = interleaved_buffers(kernel) if len(self.blocks.sides) == 1 else {}
        self._gathered: dict[object, dict[int, Store]] = {buffer: {} for buffer in self.interleaved}
        self._numbers = itertools.count()
        self._must_wait = not {load.attr for load in kernel.loads}.isdisjoint(s.buffer for s in kernel.stores)

    def print(self) -> list[str]:
        sides = self.blocks.sides
        self.in_one_trip = not sides[-1].is_reduced or not self._may_exceed(sides[-1], 1)
        statements = schedule(self.kernel, self.index_type, lambda _: self.in_one_trip)
        verify(statements)
        self.line("program = tl.program_id(0)" + (".to(tl.int64)" if self.index_type == I64 else ""))
        counts = [self._count([axis]) for axis in self.blocks.outer]
        counts += [self._trips(side) for side in sides if not side.is_reduced]
        digits = _digits("program", counts)
        for axis in self.blocks.outer:
            self.line(f"{axis} = {digits.pop(0)}")
        for number, side in enumerate(sides):
            if not side.is_reduced:
                self._open_side(number, f"{digits[number]} * {side.block} + " if self._may_exceed(side, 1) else "")
            elif self.in_one_trip:
                self._open_side(number, "")
        self._statements(statements, None)
        return [f"{name} = {text}" for text, name in self.constants.items()] + self.writer.lines

    def _may_exceed(self, side: Side, trips: int) -> bool:
        return side.trips > trips or (self.kernel.any_shape and bool(side.axes))

    def _fresh(self, stem: str, formula: str) -> str:
        name = f"{stem}{next(self._numbers)}"
        self.line(f"{name} = {formula}")
        return name

    def _constant(self, value: object) -> str:
        return self.constants.setdefault(literal(value), f"c{len(self.constants)}")

    def _count(self, axes: Sequence[Axis]) -> str:
        """The number of points on `axes`."""
        fixed = math.prod(axis.extent for axis in axes if axis not in self.limits)
        factors = [f"{self.limits[axis]}.to({triton_type(self.index_type)})" for axis in axes if axis in self.limits]
        return f"({' * '.join(factors + [str(fixed)] * (fixed > 1))})" if factors else str(fixed)

    def _trips(self, side: Side) -> str:
        count = self._count(side.axes)
        return str(side.trips) if count.isdigit() else f"tl.cdiv({count}, {side.block})"

    def _open_side(self, number: int, start: str) -> None:
        """Defines the side's axes, and the mask of its live lanes."""
        side, flat = self.blocks.sides[number], "xy"[number]
        spread = ("[:, None]", "[None, :]")[number] if len(self.blocks.sides) == 2 else ""
        wide = ".to(tl.int64)" if self.index_type == I64 else ""
        if self._walks_singly(side):  # as a scalar, what varies only with it is loaded once for each thread
            self.line(f"{flat} = start + {self._constant(self.index_type.type(0))}")
        else:
            self.line(f"{flat} = {start}tl.arange(0, {side.block}){spread}{wide}")
        for axis, digit in zip(side.axes, _digits(flat, [self._count([axis]) for axis in side.axes])):
            self.line(f"{axis} = {digit}")
        count, split, tests = self._count(side.axes), self.kernel.split, []
        if not count.isdigit() or int(count) % side.block:
            tests.append(f"({flat} < {count})")
        if split and side.is_reduced:
            total = split.total.value if split.total.op == "const" else f"p{split.total.attr}"
            tests.append(f"({split.part} * {self._count([split.axis])} + {split.axis} < {total})")
        if tests:
            self.masks[number] = f"{flat}_live"
            self.line(f"{flat}_live = {' & '.join(tests)}")

    def _walks_singly(self, side: Side) -> bool:
        return side.is_reduced and side.block == 1 and not self.kernel.is_ordered

    def _sides(self, axes: int) -> set[int]:
        return {number for number, side in enumerate(self.blocks.sides) if any(axes & a.bit for a in side.axes)}

    def _shape(self, sides: set[int]) -> str:
        return str([side.block if number in sides else 1 for number, side in enumerate(self.blocks.sides)])

    def _access(
        self, pointer: str, address: Expr | None, axes: int, conditions: list[str], is_store: bool = True
    ) -> tuple[str, str]:
        """A block of pointers that spans `axes`, and the keyword that masks its idle lanes."""
        sides, own = self._sides(axes), self._sides(address.axes) if address else set()
        if 1 in sides and self.kernel.split:
            sides |= self._sides(self.kernel.split.part.bit)
        place = pointer if address is None or self._text(address) == "0" else f"{pointer} + {self._operand(address)}"
        if sides != own or (not own and (is_store or conditions)):  # reduced values are blocks, even of one
            place += f" + tl.zeros({self._shape(sides)}, tl.int32)"
        masks = [self.masks[side] for side in sorted(sides) if side in self.masks] + conditions
        return place, f", mask={' & '.join(masks)}" if masks else ""

    def _operand(self, value: Expr) -> str:
        return f"({self._text(value)})" if is_shift(value) and value.args else self._text(value)

    def _text(self, value: Expr) -> str:
        if value.op == "const" or (is_shift(value) and not value.args):
            return self._constant(value.value if value.op == "const" else value.dtype.type(value.attr[1]))
        if value.op == "param":
            return f"p{value.attr}"
        if value.op == "axis":
            return repr(value.attr)
        return self._formula(value, None) if is_shift(value) else self.names[value]

    def _formula(self, expr: Expr, mask: _Mask | None) -> str:
        if expr.op == "load":
            axes, conditions = expr.axes | (mask.axes if mask else 0), [mask.name] if mask else []
            place, masking = self._access(self.pointers[expr.attr], expr.args[0], axes, conditions, is_store=False)
            return f"tl.load({place}{masking})"
        if expr.op == "guard":
            return f"{self._text(expr.args[0])} >= 0"
        if expr.op == "scan":
            return self._scan(expr)
        operands = [self._operand(arg) for arg in expr.args]
        if expr.op == "affine":
            return affine(list(zip(operands, expr.attr[0])), expr.attr[1])
        if expr.op in ("divide_index", "modulo_index"):
            return f"{operands[0]} {'//' if expr.op == 'divide_index' else '%'} {expr.attr}"
        return spell(expr, operands, self.fast_math)

    def _statements(self, statements: Sequence[Statement], mask: _Mask | None) -> None:
        for statement in statements:
            if isinstance(statement, Expr):
                self.names[statement] = self._fresh("v", self._formula(statement, mask))
            elif isinstance(statement, Branch):
                self._branch(statement, mask)
            elif isinstance(statement, Pass):
                self._pass(statement)
            else:
                self._effect(statement)

    def _branch(self, branch: Branch, outer: _Mask | None) -> None:
        condition, *values = branch.result.args
        test, axes = self._text(condition), condition.axes | (outer.axes if outer else 0)
        for side, holds in ((branch.inside, test), (branch.outside, f"~{test}")):
            if side:
                formula = f"{outer.name} & {holds}" if outer else holds
                if formula != test and formula not in self.branch_masks:
                    self.branch_masks[formula] = self._fresh("mask", formula)
                self._statements(side, _Mask(self.branch_masks.get(formula, test), axes))
        self.names[branch.result] = self._fresh("v", f"tl.where({test}, {', '.join(map(self._text, values))})")

    def _effect(self, effect: Store | Check) -> None:
        axes = 0
        for operand in effect.operands:
            axes |= operand.axes
        if isinstance(effect, Check):
            site = effect.site.value + 1 if effect.site.op == "const" else f"{self._text(effect.site)} + 1"
            failing = [f"~{self._text(effect.condition)}"]
            if self.kernel.checks_in_loop:  # the record's first word holds the trip that failed first
                place, mask = self._access("errors", None, axes, failing)
                first = self._fresh("v", f"tl.load({place}{mask}, other=0)")
                failing.append(f"(({first} == 0) | ({first} == trip))")
                self.line("tl.store({}, trip{})".format(*self._access("errors", None, axes, failing)))
            place, mask = self._access(f"errors + {site}", None, axes, failing)
            self.line(f"tl.store({place}, {self._text(effect.report)}{mask})")
            return
        if self._must_wait and any(load.attr == effect.buffer for load in self.kernel.loads):
            self.line("tl.debug_barrier()")  # several threads may load the element that one of them stores
            self._must_wait = bool(self.kernel.reduced)
        if places := self.interleaved.get(effect.buffer):
            group = self._gathered[effect.buffer]
            group[places[len(group)]] = effect
            if len(group) == len(places):
                self._store_together([group[place] for place in sorted(group)])
            return
        conditions = [self._text(effect.mask)] if effect.mask else []
        if effect.scatters:  # a write that doesn't vary along an axis still happens at each point of it
            axes = sum(axis.bit for axis in self.kernel.axes)
        place, mask = self._access(self.pointers[effect.buffer], effect.address, axes, conditions)
        if effect.combine:
            self.line(f'tl.{_ATOMICS[effect.combine]}({place}, {self._text(effect.value)}{mask}, sem="relaxed")')
        else:
            self.line(f"tl.store({place}, {self._text(effect.value)}{mask})")

    def _store_together(self, group: list[Store]) -> None:
        width, block = power_of_two(len(group)), self.blocks.sides[0].block
        values = [f"tl.broadcast_to({self._text(store.value)}, [{block}])" for store in group]
        values += values[-1:] * (width - len(group))
        while half := len(values) // 2:  # a join adds the innermost axis
            values = [f"tl.join({a}, {b})" for a, b in zip(values[:half], values[half:])]
        parts = self._fresh("parts", f"tl.arange(0, {width})[None, :]")
        masks = ["x_live[:, None]"] * (0 in self.masks) + [f"({parts} < {len(group)})"] * (width > len(group))
        place = f"{self.pointers[group[0].buffer]} + {self._operand(group[0].address)}[:, None] + {parts}"
        masking = f", mask={' & '.join(masks)}" if masks else ""
        self.line(f"tl.store({place}, tl.reshape({values[0]}, [{block}, {width}]){masking})")

    def _helper(self, expr: Expr) -> str:
        name = f"{self.name}_{expr.attr}_{expr.dtype.name}"
        self.helpers[name] = combiner(expr.attr, expr.dtype).format("a", "b")
        return name

    def _identity(self, expr: Expr) -> object:
        return (dtypes.identity if expr.op == "reduce" else dtypes.scan_identity)(expr.attr, expr.dtype)

    def _term(self, expr: Expr) -> str:
        """What a reduction or a scan takes from each lane."""
        value = self._text(expr.args[0])
        if 1 in self.masks:
            return f"tl.where(y_live, {value}, {self._constant(self._identity(expr))})"
        return value if 1 in self._sides(expr.args[0].axes) else f"tl.broadcast({value}, y)[0]"

    def _across(self, expr: Expr, block: str) -> str:
        if expr.attr == "add" and expr.dtype.itemsize >= 4:
            return f"tl.sum({block}, 1, keep_dims=True)"
        return f"tl.reduce({block}, 1, {self._helper(expr)}, keep_dims=True)"

    def _scan(self, expr: Expr) -> str:
        terms = self._fresh("v", self._term(expr))
        if 0 in self._sides(expr.args[0].axes) or self.blocks.sides[0].block == 1:
            scanned = f"tl.associative_scan({terms}, 1, {self._helper(expr)})"
        else:  # Triton 3.6 fails on a scan of one row that several share, so each scans it and any one is kept
            self.helpers[f"{self.name}_either"] = "a"
            copies = self._fresh("v", f"tl.associative_scan(tl.broadcast({terms}, x)[0], 1, {self._helper(expr)})")
            scanned = f"tl.reduce({copies}, 0, {self.name}_either, keep_dims=True)"
        if self.in_one_trip:
            return scanned
        carry = self.carries[expr]
        result = self._fresh("v", f"{self._helper(expr)}({carry}, {scanned})")
        self.line(f"{carry} = {self._helper(expr)}({carry}, {self._across(expr, terms)})")
        return result

    def _pass(self, walk: Pass) -> None:
        if self.in_one_trip:
            self._statements(walk.body, None)
            for expr in walk.reductions:
                self.names[expr] = self._fresh("v", self._across(expr, self._term(expr)))
            return
        side, totals, errors = self.blocks.sides[1], {}, {}
        part = self.kernel.split.part.bit if self.kernel.split else 0
        rows = {expr: self._sides(expr.axes | part) for expr in walk.reductions}
        for expr in walk.reductions:
            start = literal(self._identity(expr), self._shape(rows[expr] | {1}))
            totals[expr] = self._fresh("total", start)
            if expr.attr == "add" and expr.dtype.kind == "f" and self._may_exceed(side, PLAIN_SUM):
                errors[expr] = self._fresh("lost", start)
        for expr in (each for each in walk.body if isinstance(each, Expr)):
            if expr.op == "scan":
                shape = self._shape(self._sides(expr.args[0].axes) - {1})
                self.carries[expr] = self._fresh("carry", literal(self._identity(expr), shape))
        outer_masks = dict(self.branch_masks)
        bounds = f"0, {self._count(side.axes)}, {side.block}"
        trips = f"tl.range({bounds}, loop_unroll_factor=4)" if self._walks_singly(side) else f"range({bounds})"
        with self.writer.block(f"for start in {trips}"):
            self._open_side(1, "start + ")
            self._statements(walk.body, None)
            for expr, total in totals.items():
                term = self._fresh("v", self._term(expr))
                if expr in errors:
                    self.line(f"{errors[expr]} += ({total} - ({total} + {term})) + {term}")
                self.line(f"{total} = {combiner(expr.attr, expr.dtype).format(total, term)}")
        self.branch_masks = outer_masks
        for expr, total in totals.items():
            if lost := errors.get(expr):  # once the total is infinite its error is NaN
                self.line(f"{total} += tl.where({lost} - {lost} == 0, {lost}, 0.0)")
            self.names[expr] = self._fresh("v", self._across(expr, total))
