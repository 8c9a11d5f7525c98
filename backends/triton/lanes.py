"""Prints a kernel of a nest as what each lane does by itself, under a mask of the lanes that run it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusee.backends.text import Writer, affine
from fusee.backends.triton.spelling import combined, literal, spell, triton_type
from fusee.ir import dtypes, sizes
from fusee.ir.dtypes import F32, F64, I64, DType
from fusee.ir.index import Axis
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import (
    Affine,
    Apply,
    Bitcast,
    CallParameter,
    Cast,
    Const,
    Coordinate,
    Division,
    Expr,
    Guard,
    Load,
    LoopCounter,
    Parameter,
    Reduce,
    Scan,
)
from fusee.ir.kernel.kernel import Check, Kernel, Store
from fusee.ir.kernel.legalise import legalise, storage_type
from fusee.ir.kernel.schedule import schedule
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, is_inline
from fusee.ir.kernel.verifier import verify
from fusee.ir.plan.interfaces import interface_of
from fusee.ir.plan.steps import Launch, Nest, Repeat
from fusee.ir.targets.gpu import WARP

NO_SITE = 2**31 - 1  # in a lane that hasn't failed
_LANES = f"[{WARP}]"


def scalar_name(source: CallParameter | LoopCounter) -> str:
    return f"p{source.number}" if isinstance(source, CallParameter) else f"trip{source.loop}"


def _length(buffer: Buffer) -> int:
    return buffer.nbytes // storage_type(buffer.dtype).itemsize


class _Place(NamedTuple):
    """An element whose address is a sum of counters and parameters."""

    buffer: Buffer
    offset: int
    sources: tuple[CallParameter | LoopCounter, ...]
    scales: tuple[int, ...]


def _place_key(load: Load) -> _Place | None:
    address = load.address
    terms, scales, offset = (
        (address.args, address.scales, address.offset) if isinstance(address, Affine) else ([address], [1], 0)
    )
    sources = tuple(each.source for each in terms if isinstance(each, Parameter))
    return _Place(load.buffer, offset, sources, tuple(scales)) if len(sources) == len(terms) else None


class LanePrinter:
    """A buffer is in registers, in the caller's memory, or in scratch memory where the lanes' elements alternate."""

    def __init__(self, writer: Writer, names: Mapping[Buffer, str], nest: Nest, fast_math: bool) -> None:
        self.writer, self.line, self.names, self.fast_math = writer, writer.line, names, fast_math
        self.scratch = nest.scratch
        self.details = [site for site in nest.own_sites if site in nest.details]
        self._alternates = bool(nest.parallel_loops)  # one lane's scratch may change places with the caller's memory
        self.pointers: dict[Buffer, str] = {}  # for those that aren't at their own name
        self.unused_outside: dict[Buffer, str] = {}  # with a loop's mask: lanes that have left it may hold anything
        self._in_registers: set[Buffer] = set()
        self._constants: dict[str, str] = {}
        self._values: dict[Expr, str] = {}
        self._totals: dict[Expr, str] = {}
        self._axes: dict[Axis, str] = {}
        self._early: dict[_Place | None, str] = {}  # loads that were made before a loop
        self._numbers = itertools.count()

    @property
    def constants(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._constants.items()]

    def fresh(self, stem: str, formula: str) -> str:
        name = f"{stem}{next(self._numbers)}"
        self.line(f"{name} = {formula}")
        return name

    def _constant(self, value: np.generic, shape: str = "()") -> str:
        return self._constants.setdefault(literal(value, shape), f"c{len(self._constants)}")

    def declare(self, local: Buffer) -> None:
        if local in self.scratch:
            start = f"{self.names[self.scratch[local]]} + program * {_length(local) * WARP} + lane"
            self.pointers[local] = self.fresh("own", start)
            return
        self._in_registers.add(local)
        for position in range(_length(local)):
            self.line(f"{self.names[local]}_{position} = {self._constant(storage_type(local.dtype).type(0), _LANES)}")

    def cache(self, buffer: Buffer, mask: str) -> None:
        for position in range(_length(buffer)):
            self.line(f"{self.names[buffer]}_{position} = {self.element(buffer, position, mask)}")
        self._in_registers.add(buffer)

    def write_back(self, buffer: Buffer, mask: str) -> None:
        for position in range(_length(buffer)):
            self.line(f"tl.store({self._place(buffer, str(position))}, {self.names[buffer]}_{position}, mask={mask})")

    def start_of(self, buffer: Buffer) -> str:
        return self.pointers.get(buffer, self.names[buffer])

    def _place(self, buffer: Buffer, address: str) -> str:
        offset = f"{address} * {WARP}" if buffer in self.scratch and self._alternates else address
        return f"{self.start_of(buffer)} + ({offset} + {self._constant(I64.type(0), _LANES)})"

    def element(self, buffer: Buffer, position: int, mask: str) -> str:
        if buffer in self._in_registers:
            return f"{self.names[buffer]}_{position}"
        return f"tl.load({self._place(buffer, str(position))}, mask={mask}, other=0)"

    def kernel(self, kernel: Kernel, mask: str) -> None:
        self._kernel = kernel = legalise(kernel)
        statements = schedule(kernel, I64)
        verify(statements)
        with self._loops(kernel.parallel, mask) as inner:
            self._print(statements, inner)

    @contextlib.contextmanager
    def loading_early(self, loop: Repeat, mask: str) -> Iterator[None]:
        """Makes the loads that are the same in every trip before the first. Triton won't move one that has a mask."""
        outer = dict(self._early)
        written = interface_of(loop.body).written | {buffer for each in loop.rotations for buffer in each}
        for launch in (step for step in loop.body.steps if isinstance(step, Launch)):
            for load in (each for each in schedule(legalise(launch.kernel), I64) if isinstance(each, Load)):
                is_fixed = (
                    load.buffer not in written and load.buffer.role != "local" and load.buffer not in self._in_registers
                )
                if (
                    is_fixed
                    and (key := _place_key(load))
                    and key not in self._early
                    and loop.counter not in key.sources
                ):
                    address = affine(
                        [(scalar_name(source), scale) for source, scale in zip(key.sources, key.scales)], key.offset
                    )
                    self._early[key] = self.fresh(
                        "v", f"tl.load({self._place(load.buffer, f'({address})')}, mask={mask}, other=0)"
                    )
        yield
        self._early = outer

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[Axis], mask: str) -> Iterator[str]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                limit = self._kernel.limits.get(axis)
                length = self.fresh("length", self.element(limit, 0, mask)) if isinstance(limit, Buffer) else None
                most = self.fresh("most", f"tl.max(tl.where({mask}, {length or axis.extent}, 0))")
                self._axes[axis] = step = self.fresh("step", "program * 0")
                loops.enter_context(self.writer.block(f"while {step} < {most}"))
                loops.callback(self.line, f"{step} += 1")
                mask = self.fresh("mask", f"{mask} & ({step} < {length})") if length else mask
            yield mask

    def _operand(self, value: Expr) -> str:
        if not is_inline(value):
            return self._values[value]
        match value:
            case Const():
                return self._constant(value.value)
            case Parameter():
                return scalar_name(value.source)
            case Coordinate():
                return self._axes[value.axis]
            case Affine(args=[]) if sizes.is_open(value.offset):
                return str(value.offset)
            case Affine(args=[]):
                return self._constant(value.dtype.type(value.offset))
        return f"({self._formula(value, '')})"

    def _formula(self, expr: Expr, mask: str) -> str:
        match expr:
            case Load() if expr.buffer in self._in_registers:
                return self.element(expr.buffer, _position(expr.address), mask)
            case Load() if (key := _place_key(expr)) in self._early:
                return self._early[key]
            case Load():
                return f"tl.load({self._place(expr.buffer, self._operand(expr.address))}, mask={mask}, other=0)"
            case Guard():
                return f"{self._operand(expr.args[0])} >= 0"
            case Affine():
                return affine(list(zip(map(self._operand, expr.args), expr.scales)), expr.offset)
            case Division():
                return f"{self._operand(expr.args[0])} {'%' if expr.is_remainder else '//'} {expr.divisor}"
            case Scan():
                self._add(expr, mask)
                return self._result(expr)
            case Cast() | Bitcast() | Apply():
                return spell(expr, [self._operand(arg) for arg in expr.args], self.fast_math)
        raise AssertionError(f"{expr} is not a statement of a scheduled kernel")

    def _print(self, statements: Sequence[Statement], mask: str) -> None:
        for statement in statements:
            match statement:
                case If():
                    self._if(statement, mask)
                case Sweep():
                    self._sweep(statement, mask)
                case Store():
                    self._store(statement, mask)
                case Check():
                    self._check(statement, mask)
                case InnerLoop():
                    raise AssertionError("a kernel with an inner loop is not a part of a nest")
                case _:
                    self._values[statement] = self.fresh("v", self._formula(statement, mask))

    def _if(self, statement: If, mask: str) -> None:
        test = self._operand(statement.condition)
        for (arm, _), holds in zip(statement.arms, (test, f"~{test}")):
            if arm:
                self._print(arm, self.fresh("mask", f"{mask} & {holds}"))
        values = ", ".join(self._operand(value) for _, value in statement.arms)
        self._values[statement.result] = self.fresh("v", f"tl.where({test}, {values})")

    def _store(self, store: Store, mask: str) -> None:
        mask = self.fresh("mask", f"{mask} & {self._operand(store.mask)}") if store.mask else mask
        value = self._operand(store.value)
        if store.combine:  # no other lane writes there
            old = self.fresh("v", self._formula(Load(store.value.dtype, (store.address,), store.buffer), mask))
            value = self.fresh("v", combined(store.combine, store.value.dtype, old, value))
        if store.buffer in self._in_registers:
            register = self.element(store.buffer, _position(store.address), mask)
            if self.unused_outside.get(store.buffer) == mask:
                self.line(f"{register} = tl.broadcast_to({value}, {_LANES})")
            else:
                self.line(f"{register} = tl.where({mask}, {value}, {register})")
        else:
            self.line(f"tl.store({self._place(store.buffer, self._operand(store.address))}, {value}, mask={mask})")

    def _check(self, check: Check, mask: str) -> None:
        site, condition, report = map(self._operand, check)
        if isinstance(check.site, Const) and (number := int(check.site.value)) in self.details:
            is_least = f"((detail{number} == 0) | ({report} < detail{number}))"
            self.line(f"detail{number} = tl.where({mask} & ~{condition} & {is_least}, {report}, detail{number})")
            return
        is_first = f"(({site} < site) | (({site} == site) & ({report} < report)))"
        fails = self.fresh("fails", f"{mask} & ~{condition} & {is_first}")
        self.line(f"report = tl.where({fails}, {report}, report)")
        self.line(f"site = tl.where({fails}, {site}, site)")

    def _sweep(self, sweep: Sweep, mask: str) -> None:
        running: list[Reduce | Scan] = [*sweep.reductions, *(each for each in sweep.body if isinstance(each, Scan))]
        for total in running:
            identity = dtypes.identity if isinstance(total, Reduce) else dtypes.scan_identity
            self._totals[total] = self.fresh("total", self._constant(identity(total.combine, _held(total)), _LANES))
        with self._loops(self._kernel.reduced, mask) as inner:
            self._print(sweep.body, inner)
            for reduction in sweep.reductions:
                self._add(reduction, inner)
        for reduction in sweep.reductions:
            self._values[reduction] = self.fresh("v", self._result(reduction))

    def _add(self, total: Reduce | Scan, mask: str) -> None:
        name, held = self._totals[total], _held(total)
        term = self.fresh("v", f"{self._operand(total.args[0])}.to({triton_type(held)})")
        self.line(f"{name} = tl.where({mask}, {combined(total.combine, held, name, term)}, {name})")

    def _result(self, total: Reduce | Scan) -> str:
        return f"{self._totals[total]}.to({triton_type(total.dtype)})"


def _held(total: Reduce | Scan) -> DType:
    """One lane adds up all the terms, which in float32 would be less accurate than NumPy's sum."""
    return F64 if isinstance(total, Reduce) and total.combine == "add" and total.dtype == F32 else total.dtype


def _position(address: Expr) -> int:
    assert isinstance(address, Affine) and not address.args
    return address.offset
