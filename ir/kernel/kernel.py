"""A kernel: effects that happen at every point of some loop axes.

Parallel axes are outermost and run in any order. For each point of them the kernel makes one or
more sweeps over the reduced axes, as many as its reductions need. All loads see the memory as it
was before the kernel, so whoever builds one must not let an iteration read what another writes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fusee.ir import sizes
from fusee.ir.dtypes import DType, is_inexact
from fusee.ir.index import Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.builder import Builder, Rewriter
from fusee.ir.kernel.expr import (
    INNER,
    REDUCED,
    Branch,
    Dot,
    Dynamic,
    Expr,
    IndexValue,
    Inner,
    Load,
    Reduce,
    Scan,
    Shifted,
    in_order,
    index_of,
)


class Store(NamedTuple):
    """Writes `value` at `address` wherever `mask` holds, or combines it with what is there."""

    buffer: Buffer
    address: Expr
    value: Expr
    mask: Expr | None = None
    combine: str | None = None
    scatters: bool = False  # data decides where each element goes, so two may meet

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.address, self.value) if self.mask is None else (self.address, self.value, self.mask)

    def rebuilt(self, new: Mapping[Expr, Expr]) -> Store:
        return self._replace(address=new[self.address], value=new[self.value], mask=self.mask and new[self.mask])


class Check(NamedTuple):
    """Where `condition` fails, writes the nonzero int64 `report` to slot `site` of the error record."""

    site: Expr
    condition: Expr
    report: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(self)

    def rebuilt(self, new: Mapping[Expr, Expr]) -> Check:
        return Check(*(new[operand] for operand in self))


Effect: TypeAlias = Store | Check
Access: TypeAlias = Load | Store  # each has a buffer and an address


class Split(NamedTuple):
    """A long reduced axis cut into parts: only points with `part * axis.extent + axis < total` exist."""

    part: Axis
    axis: Axis
    total: Expr
    length: Buffer | None = None  # holds a number that is no greater, which takes its place


@dataclass(frozen=True, eq=False)
class Kernel:
    axes: tuple[Axis, ...]
    effects: tuple[Effect, ...]
    split: Split | None = None
    # An axis listed here runs only up to that argument, or what that buffer holds. Its extent is the most.
    limits: Mapping[Axis, int | Buffer] = field(default_factory=dict)
    # What a launch of a shared kernel passes, in order. The error record follows if it has checks.
    pointers: tuple[Buffer, ...] = ()
    scalars: tuple[DType, ...] = ()
    # It is queued in a loop that can't stop at once, so its checks must not hide an earlier trip's failure.
    in_loop: bool = False
    gate: Buffer | None = None  # it does nothing while this holds false
    thickest_slab: int | None = None  # steps of its first axis in a task

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order(operands(self.effects))

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.exprs if isinstance(expr, Load)]

    @cached_property
    def stores(self) -> list[Store]:
        return [effect for effect in self.effects if isinstance(effect, Store)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [expr for expr in self.exprs if isinstance(expr, Reduce)]

    @cached_property
    def inners(self) -> list[Inner]:
        return [expr for expr in self.exprs if isinstance(expr, Inner)]

    @cached_property
    def shifts(self) -> list[Shifted]:
        """If it has any, it is several stencils in one, and its axes are a grid that no pass may change."""
        return [expr for expr in self.exprs if isinstance(expr, Shifted)]

    @property
    def multiplies(self) -> bool:
        """Whether it has a matrix product, so that a backend must work on it in tiles."""
        return any(isinstance(inner, Dot) for inner in self.inners)

    @cached_property
    def parallel(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduced)

    @cached_property
    def reduced(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduced)

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads, *self.stores]

    @property
    def addresses(self) -> list[Expr]:
        return [access.address for access in self.accesses]

    @property
    def indices(self) -> list[Index]:
        return [expr.index for expr in self.exprs if isinstance(expr, IndexValue)]

    @property
    def loaded(self) -> list[Buffer]:
        return list(dict.fromkeys([load.buffer for load in self.loads] + self.controls))

    @property
    def controls(self) -> list[Buffer]:
        """What decides how much of it runs."""
        length = self.split and self.split.length
        return [each for each in (*self.limits.values(), length, self.gate) if isinstance(each, Buffer)]

    @property
    def stored(self) -> list[Buffer]:
        return list(dict.fromkeys([store.buffer for store in self.stores]))

    @property
    def size(self) -> int:
        return points(self.axes)

    @property
    def traffic(self) -> int:
        """In bytes. Each buffer counts once if it is read and once if it is written."""
        counts = [Counter(access.buffer for access in each) for each in (self.loads, self.stores)]
        return sum(buffer.bytes_reached(count * self.size) for each in counts for buffer, count in each.items())

    @property
    def point_cost(self) -> int:
        """The arithmetic at each point, in additions."""
        terms = max((sizes.hint(inner.axis.extent) for inner in self.inners), default=1)
        return sum(expr.cost * (terms if expr.axes & INNER else 1) for expr in self.exprs if expr.axes)

    @property
    def has_checks(self) -> bool:
        return len(self.stores) < len(self.effects)

    @property
    def checks_in_loop(self) -> bool:
        """If so, its last parameter is the number of loop trips that the call has begun."""
        return self.in_loop and self.has_checks

    @property
    def scatters(self) -> bool:
        return any(store.scatters for store in self.stores)

    @property
    def rounds_totals(self) -> bool:
        """Whether the order of its reductions shows in its results."""
        totals = [expr for expr in self.exprs if isinstance(expr, (Reduce, Scan, Inner))]
        return any(total.combine in ("add", "multiply") and is_inexact(total.dtype) for total in totals)

    @property
    def is_ordered(self) -> bool:
        """Whether the reduced axes must be walked in order."""
        return bool(self.reduced) and (self.scatters or any(isinstance(expr, Scan) for expr in self.exprs))

    @property
    def swept_effects(self) -> list[Effect]:
        """Those that happen at each step along the reduced axes."""
        return [effect for effect in self.effects if self.axes_of(effect) & REDUCED]

    @property
    def row_effects(self) -> list[Effect]:
        """Those that happen once for each point of the parallel axes."""
        return [effect for effect in self.effects if not self.axes_of(effect) & REDUCED]

    @property
    def is_single_sweep(self) -> bool:
        """Whether nothing that runs along the reduced axes waits for a reduction."""
        if any(operand.sweeps for operand in operands(self.swept_effects)):
            return False
        return all(reduction.sweeps == 1 for reduction in self.reductions)

    @property
    def reduces_columns(self) -> bool:
        """Whether more of what the sweeps touch is contiguous along the last parallel axis than along a reduced one."""
        if not self.parallel or not self.reduced:
            return False
        swept = [address for address in self.addresses if address.axes & REDUCED]

        def contiguous_elements(axis: Axis) -> int:
            contiguous = [address for address in swept if is_contiguous(address, axis)]
            return sum(points([each for each in self.axes if address.axes & each.bit]) for address in contiguous)

        across, along = contiguous_elements(self.parallel[-1]), contiguous_elements(self.reduced[-1])
        return across > along and (across >= self.size or not along)

    def interleaves_rows(self, most: int) -> bool:
        """Whether up to so many neighbouring rows lie closer together than the terms of one, contiguous or not."""
        swept = [address for address in self.addresses if address.axes & REDUCED]
        if not (self.parallel and swept):
            return False
        row, term = self.parallel[-1], self.reduced[-1]
        return all(0 < distance(address, row) < distance(address, term) for address in swept) and row.extent <= most

    @property
    def only_moves_data(self) -> bool:
        def arms(expr: Expr) -> Sequence[Expr]:
            return expr.args[1:] if isinstance(expr, Branch) else ()

        values = in_order([store.value for store in self.stores], arms)
        gathers = any(address.args for address in self.addresses if address.axes)
        return not self.has_checks and not gathers and all(isinstance(expr, (Load, Branch)) for expr in values)

    def axes_of(self, effect: Effect) -> int:
        """The axes along which `effect` must be repeated. A store that combines counts at every point."""
        axes = bits(self.axes) if isinstance(effect, Store) and effect.combine else 0
        for operand in effect.operands:
            axes |= operand.axes
        return axes

    def rewritten(
        self,
        builder: Builder,
        axes: Sequence[Axis],
        mapping: Mapping[Axis, Index],
        hook: Callable[[Expr], Expr] | None = None,
    ) -> Kernel:
        """This kernel over new `axes`, with each old axis replaced as `mapping` says."""
        new = Rewriter(builder, mapping, hook).run(self.exprs)
        moved = {axis.index: axis for axis in axes}
        limits = {moved[mapping.get(axis, axis.index)]: limit for axis, limit in self.limits.items()}
        return replace(self, axes=tuple(axes), effects=tuple(each.rebuilt(new) for each in self.effects), limits=limits)

    def replacing(self, chosen: Collection[Expr], replacement: Callable[[Builder, Expr], Expr]) -> Kernel:
        """This kernel with a replacement for each chosen expression, made after its operands have been replaced."""
        if not chosen:
            return self
        rewriter, chosen = Rewriter(Builder(), {}), set(chosen)
        for expr in self.exprs:
            new = rewriter.visit(expr)
            if expr in chosen:
                rewriter.new[expr] = replacement(rewriter.builder, new)
        return replace(self, effects=tuple(effect.rebuilt(rewriter.new) for effect in self.effects))

    def with_stores(self, change: Callable[[Store], Store]) -> Kernel:
        return replace(self, effects=tuple(change(e) if isinstance(e, Store) else e for e in self.effects))


def operands(effects: Iterable[Effect]) -> list[Expr]:
    return [operand for effect in effects for operand in effect.operands]


def points(axes: Sequence[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def bits(axes: Sequence[Axis]) -> int:
    """`axes` as a mask, like `Expr.axes`."""
    return sum(axis.bit for axis in axes)


def stride(address: Expr, axis: Axis) -> int | None:
    """How far `address` moves for one step along `axis`, or None if that is not a constant."""
    index = index_of(address)
    for atom, _ in index.terms:
        if not isinstance(atom, Axis):
            inner = atom.index.variables()
            if any(a == axis or (isinstance(a, Dynamic) and a.expr.axes & axis.bit) for a in inner):
                return None
    return index.stride(axis)


def distance(address: Expr, axis: Axis) -> int:
    """The size of the stride, or zero if that is not a constant."""
    return abs(stride(address, axis) or 0)


def is_contiguous(address: Expr, axis: Axis) -> bool:
    return distance(address, axis) == 1


def needs_memory(access: Access) -> bool:
    """Whether its buffer can't be a register for each element, as the address or the size is known only at run time."""
    address = index_of(access.address)
    return bool(address.terms) or sizes.is_open(address.offset, access.buffer.size)
