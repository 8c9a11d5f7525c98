"""Orders a kernel's expressions into statements in lexical scopes.

A value is computed once, in the outermost scope that always needs it. An inner scope (a sweep, or
one arm of a branch) reuses the values of the scopes around it, and its own never leave it,
except those that a sweep is told to keep for later sweeps.
"""

from __future__ import annotations

import enum
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from fusee.ir.dtypes import DType
from fusee.ir.index import Atom, Axis, Div, Index, Mod
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import (
    INNER,
    REDUCED,
    Affine,
    Branch,
    Coordinate,
    Division,
    Dynamic,
    Expr,
    Guard,
    IndexValue,
    Inner,
    Load,
    Reduce,
    Scan,
    in_order,
)
from fusee.ir.kernel.kernel import Effect, Kernel, Store, operands
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, is_inline, operands_of, results_of

Scope: TypeAlias = ChainMap[Expr, Expr]  # from the kernel's expressions to the values that statements define


def schedule(kernel: Kernel, index_type: DType, keep: Callable[[Expr], bool] = lambda _: False) -> list[Statement]:
    """The statements for one point of the parallel axes. `keep` picks values not to compute twice."""
    return _Scheduler(_IndexWriter(index_type).rewrite(kernel), keep).run()


def ready_with(first: Inner, exprs: Iterable[Expr], known: Container[Expr]) -> list[Inner]:
    """The reductions among `exprs` that can share its loop, since they wait for no other."""

    def waits(inner: Inner) -> bool:
        needed = in_order(inner.args, lambda expr: () if expr in known else expr.args)
        return any(isinstance(x, Inner) and x not in known and not x.axes & inner.axis.bit for x in needed)

    alike = [x for x in exprs if isinstance(x, Inner) and x not in known and x.axis == first.axis]
    return [first, *(inner for inner in alike if inner is not first and not waits(inner))]


class _IndexWriter:
    """Writes indices out as arithmetic in `dtype`."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.builder = dtype, Builder()
        self.values: dict[Expr, Expr] = {}
        self.addresses: dict[Expr, Expr] = {}  # indices, before they are widened to int64

    def rewrite(self, kernel: Kernel) -> Kernel:
        for expr in kernel.exprs:
            if isinstance(expr, IndexValue):
                self.addresses[expr] = self._index(expr.index)
                self.values[expr] = self.builder.cast(self.addresses[expr], expr.dtype)
            else:
                new = self.addresses if isinstance(expr, (Load, Guard)) else self.values
                self.values[expr] = self.builder.add(expr.with_args(tuple([new[arg] for arg in expr.args])))
        return replace(kernel, effects=tuple(map(self._effect, kernel.effects)))

    def _effect(self, effect: Effect) -> Effect:
        if isinstance(effect, Store):
            return effect.rebuilt(self.values)._replace(address=self.addresses[effect.address])
        return effect.rebuilt(self.values)

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Axis):
            return self.builder.add(Coordinate(self.dtype, (), atom))
        if isinstance(atom, Dynamic):
            return self.builder.cast(self.values[atom.expr], self.dtype)
        assert isinstance(atom, (Div, Mod))
        return self.builder.add(Division(self.dtype, (self._index(atom.operand),), atom.divisor, isinstance(atom, Mod)))

    def _index(self, index: Index) -> Expr:
        terms = [(self._atom(atom), scale) for atom, scale in index.terms]
        of_row = [(value, scale) for value, scale in terms if not value.axes & (REDUCED | INNER)]
        swept = [(value, scale) for value, scale in terms if value.axes & (REDUCED | INNER)]
        if swept and [scale for _, scale in of_row] not in ([], [1]):  # the row's part is computed before the sweep
            terms = [(self._sum(of_row), 1), *swept]
        # The constant comes last and apart, so that a stencil's neighbours share the rest.
        return self._sum([(self._sum(terms), 1)] if terms else [], index.offset)

    def _sum(self, terms: Sequence[tuple[Expr, int]], offset: int = 0) -> Expr:
        values, scales = tuple(value for value, _ in terms), tuple(scale for _, scale in terms)
        if scales == (1,) and not offset:
            return values[0]
        return self.builder.add(Affine(self.dtype, values, scales, offset))


class _Need(enum.Enum):
    ALWAYS = enum.auto()
    IN_SEVERAL_ARMS = enum.auto()


_Where: TypeAlias = _Need | tuple[Branch, int]  # or in just one arm of one branch


class _Scheduler:
    def __init__(self, kernel: Kernel, keep: Callable[[Expr], bool]) -> None:
        self.kernel, self.keep = kernel, keep
        self.position = {expr: number for number, expr in enumerate(kernel.exprs)}
        self.reads_memory: set[Expr] = set()
        for expr in kernel.exprs:
            if isinstance(expr, Load) or (not isinstance(expr, Reduce) and not self.reads_memory.isdisjoint(expr.args)):
                self.reads_memory.add(expr)
        self.body: list[Statement] = []
        self.row: Scope = ChainMap()
        self.keepable: dict[Expr, Expr] = {}  # from the sweeps so far
        self.open_axes = 0  # the inner ones whose loops are being filled
        self.makers: dict[Expr, Sweep] = {}  # of the values that no later sweep has used yet

    def run(self) -> list[Statement]:
        for number, effects in enumerate(self._effects_by_sweep(), 1):
            self._add_sweep(effects, [reduction for reduction in self.kernel.reductions if reduction.sweeps == number])
        effects = self.kernel.row_effects
        self.body += self._define(self._always_needed(operands(effects), self.row), self.row)
        return self.body + [effect.rebuilt(self.row) for effect in effects]

    def _effects_by_sweep(self) -> list[list[Effect]]:
        effects, loaded = self.kernel.swept_effects, set(self.kernel.loaded)
        waits = [max(operand.sweeps for operand in effect.operands) for effect in effects]
        count = max([*(wait + 1 for wait in waits), *(total.sweeps for total in self.kernel.reductions)], default=0)
        sweeps: list[list[Effect]] = [[] for _ in range(count)]
        for effect, wait in zip(effects, waits):
            is_in_place = isinstance(effect, Store) and effect.buffer in loaded
            sweeps[-1 if is_in_place else wait].append(effect)  # every sweep must load the old value
        return sweeps

    def _add_sweep(self, effects: Sequence[Effect], reductions: Sequence[Reduce]) -> None:
        scope = self.row.new_child(dict(self.keepable))
        needed = self._always_needed([reduction.args[0] for reduction in reductions] + operands(effects), scope)
        self.body += self._define([expr for expr in needed if not expr.axes & REDUCED], self.row)
        sweep = Sweep(self._define([expr for expr in needed if expr.axes & REDUCED], scope), [])
        sweep.body += [effect.rebuilt(scope) for effect in effects]
        for reduction in reductions:
            self.row[reduction] = total = reduction.with_args((scope[reduction.args[0]],))
            sweep.reductions.append(total)
        for value in operands_of(sweep):
            if value in self.makers:
                self.makers.pop(value).kept.append(value)
        self.makers |= {value: sweep for statement in sweep.body for value in results_of(statement)}
        self.keepable |= {expr: value for expr, value in scope.maps[0].items() if self.keep(expr)}
        self.body.append(sweep)

    def _always_needed(self, roots: Sequence[Expr], scope: Scope) -> list[Expr]:
        """What `scope` lacks and must hold for `roots`, whichever way their branches go."""
        lacking = [expr for expr in in_order(roots, lambda e: () if e in scope else e.args) if expr not in scope]
        needs: dict[Expr, _Where] = dict.fromkeys(roots, _Need.ALWAYS)
        for expr in reversed(lacking):
            if isinstance(expr, Scan) or (
                isinstance(expr, Inner) and self.kernel.multiplies
            ):  # neither can skip a step
                needs[expr] = _Need.ALWAYS
            for number, arg in enumerate(expr.args):
                where = needs[expr]
                if where is _Need.ALWAYS and number and isinstance(expr, Branch):
                    where = (expr, number)
                if needs.setdefault(arg, where) != where or where is _Need.IN_SEVERAL_ARMS:
                    needs[arg] = self._meet(arg, needs[arg], where)
        return sorted((expr for expr in lacking if needs[expr] is _Need.ALWAYS), key=self.position.__getitem__)

    def _meet(self, expr: Expr, first: _Where, second: _Where) -> _Need:
        """What reads no memory is safe anywhere, so it moves out if two arms would each compute it."""
        if expr in self.reads_memory and first is not _Need.ALWAYS and second is not _Need.ALWAYS:
            return _Need.IN_SEVERAL_ARMS
        return _Need.ALWAYS

    def _define(self, exprs: Iterable[Expr], scope: Scope) -> list[Statement]:
        statements: list[Statement] = []
        here = [expr for expr in exprs if not expr.axes & INNER & ~self.open_axes]
        for expr in here:
            if expr in scope:
                continue
            if isinstance(expr, Inner):
                statements += self._define_inners(ready_with(expr, here, scope), scope)
                continue
            if isinstance(expr, Branch):
                statements.append(self._define_branch(expr, scope))
                continue
            scope[expr] = value = expr.with_args(tuple([scope[arg] for arg in expr.args]))
            if not is_inline(value):
                statements.append(value)
        return statements

    def _define_inners(self, inners: Sequence[Inner], scope: Scope) -> list[Statement]:
        terms, outside = [arg for inner in inners for arg in inner.args], self.open_axes
        before = self._define(self._always_needed(terms, scope), scope)
        self.open_axes |= inners[0].axis.bit | inners[0].twin.bit
        within = scope.new_child()
        loop = InnerLoop(self._define(self._always_needed(terms, within), within), [])
        self.open_axes = outside
        for inner in inners:
            scope[inner] = value = inner.with_args(tuple([within[arg] for arg in inner.args]))
            loop.inners.append(value)
        return [*before, loop]

    def _define_branch(self, branch: Branch, scope: Scope) -> If:
        arms, values = [], []
        for value in branch.args[1:]:
            inner = scope.new_child()
            arms.append(self._define(self._always_needed([value], inner), inner))
            values.append(inner[value])
        scope[branch] = result = branch.with_args((scope[branch.args[0]], *values))
        return If(result, *arms)
