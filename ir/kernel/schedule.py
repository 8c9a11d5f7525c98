"""Orders a kernel's expressions into statements in lexical scopes, which a backend prints as they stand.

A value is computed once, in the outermost scope that always needs it. An inner scope (a pass, or
one side of a masked branch) reuses the values of the scopes around it, and its own never leave it,
except those that a pass is told to keep for later passes.

Index arithmetic becomes ordinary values of these ops:

    axis      attr: the Axis
    affine    attr: (scales, offset); args: the values that the scales multiply
    divide_index, modulo_index    attr: a positive divisor; args: a value that is never negative
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusee.ir.dtypes import DType
from fusee.ir.index import Atom, Axis, Div, Index, Mod
from fusee.ir.kernel.expr import REDUCED, Builder, Dynamic, Expr, in_order
from fusee.ir.kernel.kernel import Check, Kernel, Store

LEAVES = ("const", "param", "axis")  # printed where they are used, in any scope
_SEVERAL = object()  # in place of the one region that needs a value


@dataclass(eq=False)
class Branch:
    """Defines `result`, a branch expression, from the statements of its two sides."""

    result: Expr
    inside: list[Statement]
    outside: list[Statement]


@dataclass(eq=False)
class Pass:
    """One walk over the reduced axes. It defines `reductions`, and leaves `kept` for later passes."""

    body: list[Statement]
    reductions: list[Expr]
    kept: list[Expr] = field(default_factory=list)


Statement: TypeAlias = Expr | Branch | Pass | Store | Check
Scope: TypeAlias = ChainMap[Expr, Expr]


def schedule(kernel: Kernel, index_type: DType, keep: Callable[[Expr], bool] = lambda _: False) -> list[Statement]:
    """The statements for one point of the parallel axes. `keep` picks values not to compute twice."""
    return _Scheduler(_with_plain_indices(kernel, index_type), keep).run()


def is_shift(expr: Expr) -> bool:
    """Whether `expr` only adds a constant to an index, which reads best in place."""
    return expr.op == "affine" and expr.attr[0] in ((), (1,))


def _with_plain_indices(kernel: Kernel, index_type: DType) -> Kernel:
    builder = Builder()
    new: dict[Expr, Expr] = {}

    def atom_value(atom: Atom) -> Expr:
        if isinstance(atom, Axis):
            return builder.make("axis", index_type, (), atom)
        if isinstance(atom, Dynamic):
            return builder.cast(new[atom.expr], index_type)
        assert isinstance(atom, (Div, Mod))
        op = "divide_index" if isinstance(atom, Div) else "modulo_index"
        return builder.make(op, index_type, (index_value(atom.operand),), atom.divisor)

    def index_value(index: Index) -> Expr:
        # The constant comes last and apart, so that a stencil's neighbours share the rest.
        args, scales = tuple(atom_value(atom) for atom, _ in index.terms), tuple(scale for _, scale in index.terms)
        outer = [(arg, scale) for arg, scale in zip(args, scales) if not arg.axes & REDUCED]
        if len(outer) < len(args) and [scale for _, scale in outer] not in ([], [1]):  # the row's part comes once
            row_args, row_scales = zip(*outer)
            inner = [(arg, scale) for arg, scale in zip(args, scales) if arg.axes & REDUCED]
            args, scales = zip((builder.make("affine", index_type, row_args, (row_scales, 0)), 1), *inner)
        if scales not in ((), (1,)):
            args, scales = (builder.make("affine", index_type, args, (scales, 0)),), (1,)
        return (
            args[0] if args and not index.offset else builder.make("affine", index_type, args, (scales, index.offset))
        )

    narrow: dict[Expr, Expr] = {}
    for expr in kernel.exprs:
        if expr.op == "index":
            narrow[expr] = index_value(expr.attr)
            new[expr] = builder.cast(narrow[expr], expr.dtype)
        else:
            source = narrow if expr.op in ("load", "guard") else new
            new[expr] = builder.make(expr.op, expr.dtype, tuple(source[arg] for arg in expr.args), expr.attr)
    effects = [
        effect.rebuilt(new)._replace(address=narrow[effect.address])
        if isinstance(effect, Store)
        else effect.rebuilt(new)
        for effect in kernel.effects
    ]
    return replace(kernel, effects=tuple(effects))


class _Scheduler:
    def __init__(self, kernel: Kernel, keep: Callable[[Expr], bool]) -> None:
        self.kernel, self.keep = kernel, keep
        self.position = {expr: number for number, expr in enumerate(kernel.exprs)}
        self.reads_memory: set[Expr] = set()
        for expr in kernel.exprs:
            if expr.op == "load" or (expr.op != "reduce" and not self.reads_memory.isdisjoint(expr.args)):
                self.reads_memory.add(expr)

    def run(self) -> list[Statement]:
        kernel = self.kernel
        inner = [effect for effect in kernel.effects if kernel.axes_of(effect) & REDUCED]
        outer = [effect for effect in kernel.effects if not kernel.axes_of(effect) & REDUCED]
        reductions = [expr for expr in kernel.exprs if expr.op == "reduce"]
        stages = [max(operand.stage for operand in effect.operands) for effect in inner]
        last = max([*stages, *(expr.stage - 1 for expr in reductions)], default=-1)
        loaded = {load.attr for load in kernel.loads}
        body: list[Statement] = []
        row: Scope = ChainMap()
        earlier: dict[Expr, Expr] = {}
        owners: dict[Expr, Pass] = {}
        for stage in range(last + 1):
            # A store in place waits for the last pass, since every pass must load the old value.
            effects = [
                effect
                for effect, ready in zip(inner, stages)
                if stage == (last if isinstance(effect, Store) and effect.buffer in loaded else ready)
            ]
            ending = [expr for expr in reductions if expr.stage == stage + 1]
            roots = [expr.args[0] for expr in ending] + [operand for effect in effects for operand in effect.operands]
            scope = row.new_child(dict(earlier))
            needed = self._always_needed(roots, scope)
            body += self._define([expr for expr in needed if not expr.axes & REDUCED], row)
            walk = Pass(self._define([expr for expr in needed if expr.axes & REDUCED], scope), [])
            walk.body += [effect.rebuilt(scope) for effect in effects]
            for expr in ending:
                row[expr] = Expr("reduce", expr.dtype, (scope[expr.args[0]],), expr.attr)
                walk.reductions.append(row[expr])
            for value in operands_of(walk):
                if value in owners:
                    owners.pop(value).kept.append(value)
            owners |= {value: walk for statement in walk.body for value in results_of(statement)}
            earlier |= {expr: value for expr, value in scope.maps[0].items() if self.keep(expr)}
            body.append(walk)
        roots = [operand for effect in outer for operand in effect.operands]
        body += self._define(self._always_needed(roots, row), row)
        return body + [effect.rebuilt(row) for effect in outer]

    def _always_needed(self, roots: Sequence[Expr], scope: Scope) -> list[Expr]:
        """What `scope` lacks and must hold for `roots`, whichever way their branches go."""

        def unknown(expr: Expr) -> Sequence[Expr]:
            return () if expr in scope else expr.args

        everything = [expr for expr in in_order(roots, unknown) if expr not in scope]
        # What reads no memory is safe anywhere: it moves out if two regions would each compute it.
        regions: dict[Expr, object] = dict.fromkeys(roots)
        for expr in reversed(everything):
            if expr.op == "scan":
                regions[expr] = None
            here = regions[expr]
            for number, arg in enumerate(expr.args):
                region = (expr, number) if expr.op == "branch" and number and here is None else here
                if regions.setdefault(arg, region) != region or region is _SEVERAL:
                    stays = arg in self.reads_memory and region is not None and regions[arg] is not None
                    regions[arg] = _SEVERAL if stays else None
        return sorted((expr for expr in everything if regions[expr] is None), key=self.position.__getitem__)

    def _define(self, exprs: Iterable[Expr], scope: Scope) -> list[Statement]:
        statements: list[Statement] = []
        for expr in exprs:
            if expr.op == "branch":
                sides, values = [], []
                for value in expr.args[1:]:
                    inner = scope.new_child()
                    sides.append(self._define(self._always_needed([value], inner), inner))
                    values.append(inner[value])
                scope[expr] = Expr("branch", expr.dtype, (scope[expr.args[0]], *values), None)
                statements.append(Branch(scope[expr], *sides))
            else:
                scope[expr] = Expr(expr.op, expr.dtype, tuple(scope[arg] for arg in expr.args), expr.attr)
                if expr.op not in LEAVES and not is_shift(expr):
                    statements.append(scope[expr])
        return statements


def operands_of(statement: Statement) -> list[Expr]:
    """The values from outside `statement` that it uses, with shifted indices looked through."""
    if isinstance(statement, (Branch, Pass)):
        if isinstance(statement, Branch):
            inner, direct = statement.inside + statement.outside, list(statement.result.args)
        else:
            inner, direct = statement.body, [expr.args[0] for expr in statement.reductions]
        used = [value for each in inner for value in operands_of(each)] + named(direct)
        defined = {value for each in inner for value in results_of(each)}
        return [value for value in dict.fromkeys(used) if value not in defined]
    return named(statement.args if isinstance(statement, Expr) else statement.operands)


def results_of(statement: Statement) -> list[Expr]:
    if isinstance(statement, Expr):
        return [statement]
    if isinstance(statement, Branch):
        return [statement.result]
    return statement.reductions if isinstance(statement, Pass) else []


def named(values: Iterable[Expr]) -> list[Expr]:
    """The values among `values`, or under their shifts, that a statement defines."""
    plain = [inner for value in values for inner in in_order([value], lambda e: e.args if is_shift(e) else ())]
    return [value for value in plain if value.op not in LEAVES and not is_shift(value)]
