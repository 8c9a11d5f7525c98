"""Checks that scheduled statements respect their scopes."""

from collections.abc import Iterable, Sequence
from typing import Literal

from fusee.ir.dtypes import BOOL
from fusee.ir.errors import InvalidIRError
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import REDUCED, Expr, Load
from fusee.ir.kernel.kernel import Check, Store
from fusee.ir.kernel.statements import If, InnerLoop, Statement, Sweep, named

Level = Literal["row", "sweep", "arm"]


def verify(statements: Sequence[Statement]) -> None:
    """Rejects a value used outside its scope, and a load that follows a store to its buffer."""
    _Verifier().block(statements, set(), "row")


def _require(condition: object, what: str, value: object = "") -> None:
    if not condition:
        raise InvalidIRError(f"invalid kernel: {value} {what}")


class _Verifier:
    def __init__(self) -> None:
        self.defined: set[Expr] = set()
        self.kept: set[Expr] = set()
        self.stored_by_row: set[Buffer] = set()
        self.stored_by_sweep: set[Buffer] = set()

    def block(self, statements: Sequence[Statement], outer: set[Expr], level: Level) -> set[Expr]:
        """The values that are visible at its end."""
        visible = set(outer)
        for statement in statements:
            match statement:
                case Sweep():
                    _require(level == "row", "is nested", "a sweep")
                    self._sweep(statement, visible)
                case InnerLoop():
                    self._inner_loop(statement, visible, level)
                case If():
                    self._if(statement, visible, level)
                case Store() | Check():
                    _require(level != "arm", "is under a branch", "an effect")
                    self._use(statement.operands, visible)
                case _:
                    self._use(statement.args, visible)
                    self._define(statement, visible, level)
            if isinstance(statement, (Load, Store)):
                self._access(statement)
        return visible

    def _sweep(self, sweep: Sweep, visible: set[Expr]) -> None:
        inner = self.block(sweep.body, visible | self.kept, "sweep")
        self._use([*sweep.kept, *(reduction.args[0] for reduction in sweep.reductions)], inner)
        self.kept.update(sweep.kept)
        for reduction in sweep.reductions:
            self._define(reduction, visible, "row")

    def _inner_loop(self, loop: InnerLoop, visible: set[Expr], level: Level) -> None:
        self._use([arg for inner in loop.inners for arg in inner.args], self.block(loop.body, visible, "arm"))
        for inner in loop.inners:
            self._define(inner, visible, level)

    def _if(self, statement: If, visible: set[Expr], level: Level) -> None:
        _require(statement.condition.dtype == BOOL, "is a condition, but not boolean", statement.condition)
        self._use([statement.condition], visible)
        for arm, value in statement.arms:
            self._use([value], self.block(arm, visible, "arm"))
        self._define(statement.result, visible, level)

    def _access(self, access: Load | Store) -> None:
        is_swept = access.address.axes & REDUCED
        if isinstance(access, Store):
            (self.stored_by_sweep if is_swept else self.stored_by_row).add(access.buffer)
            return
        _require(access.buffer not in self.stored_by_row, "follows a store", access)
        # A sweep stores only elements that no other iteration loads, so none that the row itself does.
        _require(not is_swept or access.buffer not in self.stored_by_sweep, "follows a store", access)

    def _use(self, values: Iterable[Expr], visible: set[Expr]) -> None:
        for value in named(values):
            _require(value in visible, "is used outside the scope that defines it", value)

    def _define(self, value: Expr, visible: set[Expr], level: Level) -> None:
        _require(value not in self.defined, "is defined twice", value)
        _require(level != "row" or not value.axes & REDUCED, "varies with a reduced axis outside a sweep", value)
        self.defined.add(value)
        visible.add(value)
