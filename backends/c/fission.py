"""Loop fission: cuts the statements of a vector loop into a row of simple loops, which the C compiler vectorises.

What doesn't vary with the lane comes before the loops. There is a cut at each sweep, at each step that can't sit in a
vector loop, and between two slow ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeGuard

from fusee.backends.c.spelling import stays_scalar, strip_function
from fusee.ir.index import Axis
from fusee.ir.kernel.expr import Affine, Expr, Expression, Load, Reduce, Scan, in_order
from fusee.ir.kernel.kernel import Check, Kernel, Store
from fusee.ir.kernel.statements import InnerLoop, Statement, Sweep, named, operands_of, results_of
from fusee.ir.scalar import TRANSCENDENTAL


@dataclass
class LaneLoop:
    statements: list[Statement] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    is_simd: bool = True

    @property
    def results(self) -> list[Expr]:
        return [value for statement in self.statements for value in results_of(statement)]


class StripCall(NamedTuple):
    """A function that takes all the lanes at once."""

    result: Expr


class Invariant(NamedTuple):
    statement: Statement


Part: TypeAlias = LaneLoop | StripCall | Invariant | Sweep | InnerLoop


class _Chain:
    """Follows the values of a loop that wait for a slow function."""

    def __init__(self) -> None:
        self.late: set[Expr] = set()
        self.loaded: set[Expr] = set()  # and those that come from memory

    def grows_long(self, expr: Expr) -> bool:
        """Whether `expr` is a slow function of another. The CPU can't look far enough ahead to overlap such trips."""
        args = named(expr.args)
        waits = not self.late.isdisjoint(args)
        if isinstance(expr, Load) and expr.axes:
            is_slow = not self.loaded.isdisjoint(args)  # a gather
        else:
            is_slow = expr.cost >= TRANSCENDENTAL and bool(expr.axes)
        if (isinstance(expr, Load) and expr.axes) or not self.loaded.isdisjoint(args):
            self.loaded.add(expr)
        if is_slow and waits:
            self.late.clear()
        if is_slow or (waits and not isinstance(expr, Reduce)):
            self.late.add(expr)
        return is_slow and waits


def needs_strips(kernel: Kernel) -> bool:
    """Whether its vector loop will be cut in several, with values waiting in arrays between them."""
    chain = _Chain()
    if any(_is_narrow_load(load) and load.address.args and load.axes for load in kernel.loads):
        return True
    return any(strip_function(expr) or stays_scalar(expr) or chain.grows_long(expr) for expr in kernel.exprs)


def _is_narrow_load(statement: Statement) -> TypeGuard[Load]:
    """No instruction gathers such elements."""
    return isinstance(statement, Load) and statement.dtype.itemsize < 4


class Cutter:
    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.varying: set[Expr] = set()  # with the lane, among the statements that it has cut

    def cut(self, statements: Sequence[Statement], cuts_chains: bool) -> tuple[list[Part], LaneLoop]:
        """The parts in order, and the loop that ends them."""
        parts: list[Part] = []
        loop, chain = LaneLoop(), _Chain()
        for statement in statements:
            if not self._varies(statement):
                parts.append(Invariant(statement))
                continue
            self.varying.update(results_of(statement))
            if apart := _part_of_its_own(statement):
                parts += [loop, apart]
                loop = LaneLoop()
            elif self._is_scalar(statement, cuts_chains):
                parts += [loop, LaneLoop([statement], is_simd=False)]
                loop = LaneLoop()
            elif isinstance(statement, Check):
                loop.checks.append(statement)
            elif cuts_chains and isinstance(statement, Expression) and chain.grows_long(statement):
                parts.append(loop)
                loop = LaneLoop([statement])
            else:
                loop.statements.append(statement)
        return parts, loop

    def _is_scalar(self, statement: Statement, cuts_chains: bool) -> bool:
        if isinstance(statement, Scan):
            return self.axis.reduced
        if _is_narrow_load(statement):
            return cuts_chains and self._is_picked(statement.address)
        return isinstance(statement, Expression) and stays_scalar(statement)

    def _is_picked(self, index: Expr) -> bool:
        """Whether data moves it from lane to lane."""
        if isinstance(index, Affine):
            return any(map(self._is_picked, index.args))
        return index in self.varying and any(isinstance(x, Load) and x in self.varying for x in in_order([index]))

    def _varies(self, statement: Statement) -> bool:
        if isinstance(statement, (Sweep, InnerLoop, Scan)):
            return True
        direct = statement.operands if isinstance(statement, (Store, Check)) else results_of(statement)
        if any(value.axes & self.axis.bit for value in direct):
            return True
        return not self.varying.isdisjoint(operands_of(statement))


def _part_of_its_own(statement: Statement) -> Part | None:
    if isinstance(statement, (Sweep, InnerLoop)):
        return statement
    if isinstance(statement, Expression) and strip_function(statement):
        return StripCall(statement)
    return None
