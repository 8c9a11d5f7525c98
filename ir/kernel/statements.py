"""A scheduled kernel: statements in lexical scopes, in the order in which a backend prints them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Affine, Branch, Expr, Inner, Leaf, Reduce, in_order
from fusee.ir.kernel.kernel import Check, Store


@dataclass(eq=False)
class If:
    """Defines `result` from the statements of its two arms."""

    result: Branch
    if_true: list[Statement]
    if_false: list[Statement]

    @property
    def condition(self) -> Expr:
        return self.result.args[0]

    @property
    def arms(self) -> list[tuple[list[Statement], Expr]]:
        """The statements of each, and the value that it gives."""
        return [(self.if_true, self.result.args[1]), (self.if_false, self.result.args[2])]


@dataclass(eq=False)
class Sweep:
    """One walk over the reduced axes. It defines `reductions`, and leaves `kept` for later sweeps."""

    body: list[Statement]
    reductions: list[Reduce]
    kept: list[Expr] = field(default_factory=list)


@dataclass(eq=False)
class InnerLoop:
    """One walk along an inner axis. It defines `inners`."""

    body: list[Statement]
    inners: list[Inner]

    @property
    def axis(self) -> Axis:
        return self.inners[0].axis


Statement: TypeAlias = Expr | If | Sweep | InnerLoop | Store | Check  # an expression defines its own value


def is_shift(expr: Expr) -> bool:
    """Whether `expr` only adds a constant to an index."""
    return isinstance(expr, Affine) and expr.scales in ((), (1,))


def is_inline(expr: Expr) -> bool:
    """Whether `expr` is printed where it is used, with no statement of its own."""
    return isinstance(expr, Leaf) or is_shift(expr)


def named(values: Iterable[Expr]) -> list[Expr]:
    """The values among `values`, or under their shifts, that a statement defines."""
    plain = [inner for value in values for inner in in_order([value], lambda e: e.args if is_shift(e) else ())]
    return [value for value in plain if not is_inline(value)]


def operands_of(statement: Statement) -> list[Expr]:
    """The named values from outside `statement` that it uses."""
    match statement:
        case If():
            return _from_outside(statement.if_true + statement.if_false, statement.result.args)
        case Sweep():
            return _from_outside(statement.body, [reduction.args[0] for reduction in statement.reductions])
        case InnerLoop():
            return _from_outside(statement.body, [arg for inner in statement.inners for arg in inner.args])
        case Store() | Check():
            return named(statement.operands)
        case _:
            return named(statement.args)


def _from_outside(body: list[Statement], used_afterwards: Iterable[Expr]) -> list[Expr]:
    used = [value for statement in body for value in operands_of(statement)] + named(used_afterwards)
    defined = {value for statement in body for value in results_of(statement)}
    return [value for value in dict.fromkeys(used) if value not in defined]


def needed_for(values: Iterable[Expr], body: Sequence[Statement]) -> list[Statement]:
    """The statements of `body` that compute them."""
    wanted, found = set(named(values)), list[Statement]()
    for statement in reversed(body):
        if not wanted.isdisjoint(results_of(statement)):
            wanted.update(operands_of(statement))
            found.append(statement)
    return found[::-1]


def results_of(statement: Statement) -> list[Expr]:
    match statement:
        case If():
            return [statement.result]
        case Sweep():
            return [*statement.reductions]
        case InnerLoop():
            return [*statement.inners]
        case Store() | Check():
            return []
        case _:
            return [statement]
