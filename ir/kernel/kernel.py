"""A kernel: effects that happen at every point of some loop axes.

Parallel axes are outermost and run in any order. For each point of them the kernel makes one or
more passes over the reduced axes, as many as its reductions need. All loads see the memory as it
was before the kernel, so whoever builds one must not let an iteration read what another writes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from fusee.ir.dtypes import DType
from fusee.ir.index import Axis, Index
from fusee.ir.kernel.expr import Builder, Dynamic, Expr, Rewriter, in_order


class Store(NamedTuple):
    """Writes `value` at `address` wherever `mask` holds, or combines it with what is there."""

    buffer: Any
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


class Split(NamedTuple):
    """A long reduced axis cut into parts: only points with `part * axis.extent + axis < total` exist."""

    part: Axis
    axis: Axis
    total: Expr


class Trips(NamedTuple):
    """The kernel is a loop's whole body, and one launch runs `batch` of its `total` trips.

    Parameter `counter` arrives as the number of the batch. The trips stop once `condition`, a pointer, holds false.
    """

    counter: int
    batch: int
    total: int
    condition: Any


@dataclass(frozen=True, eq=False)
class Kernel:
    axes: tuple[Axis, ...]
    effects: tuple[Effect, ...]
    split: Split | None = None
    # An axis listed here runs only up to that launch parameter; its own extent is the largest.
    limits: tuple[tuple[Axis, Expr], ...] = ()
    # A shared kernel's parameters in launch order. The error record follows if it has checks.
    pointers: tuple[Any, ...] = ()
    scalars: tuple[DType, ...] = ()
    # It is queued in a loop that can't stop at once, so its checks must not hide an earlier trip's failure.
    in_loop: bool = False
    # Every axis has a limit, and the code must depend on the extents only through a few classes of size.
    any_shape: bool = False
    trips: Trips | None = None

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order(operand for effect in self.effects for operand in effect.operands)

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @cached_property
    def stores(self) -> list[Store]:
        return [effect for effect in self.effects if isinstance(effect, Store)]

    @cached_property
    def parallel(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduced)

    @cached_property
    def reduced(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduced)

    @property
    def size(self) -> int:
        return points(self.axes)

    @property
    def has_checks(self) -> bool:
        return len(self.stores) < len(self.effects)

    @property
    def checks_in_loop(self) -> bool:
        """If so, its last parameter is the number of loop trips that the call has begun."""
        return self.in_loop and self.has_checks

    @property
    def is_ordered(self) -> bool:
        """Whether the reduced axes must be walked in order."""
        return bool(self.reduced) and (
            any(store.scatters for store in self.stores) or any(expr.op == "scan" for expr in self.exprs)
        )

    @property
    def addresses(self) -> list[Expr]:
        return [load.args[0] for load in self.loads] + [store.address for store in self.stores]

    @property
    def only_moves_data(self) -> bool:
        values = in_order((store.value for store in self.stores), lambda e: e.args[1:] if e.op == "branch" else ())
        return (
            not self.has_checks
            and all(expr.op in ("load", "branch") for expr in values)
            and not any(address.args for address in self.addresses if address.axes)
        )

    def axes_of(self, effect: Effect) -> int:
        """The axes along which `effect` must be repeated. A store that combines counts at every point."""
        axes = sum(axis.bit for axis in self.axes) if isinstance(effect, Store) and effect.combine else 0
        for operand in effect.operands:
            axes |= operand.axes
        return axes

    def rewritten(
        self, builder: Builder, axes: Sequence[Axis], mapping: Mapping[Axis, Index], hook: Any = None
    ) -> Kernel:
        """This kernel over new `axes`, with each old axis replaced as `mapping` says."""
        new = Rewriter(builder, mapping, hook).run(self.exprs)
        return replace(self, axes=tuple(axes), effects=tuple(effect.rebuilt(new) for effect in self.effects))


def points(axes: Sequence[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def stride(address: Expr, axis: Axis) -> int | None:
    """How far `address` moves for one step along `axis`, or None if that is not a constant."""
    index: Index = address.attr
    for atom, _ in index.terms:
        if not isinstance(atom, Axis):
            inner = atom.index.variables()
            if any(a == axis or (isinstance(a, Dynamic) and a.expr.axes & axis.bit) for a in inner):
                return None
    return index.stride(axis)
