"""Checks that scheduled statements respect their scopes."""

from collections.abc import Iterable, Sequence

from fusee.ir.dtypes import BOOL
from fusee.ir.errors import InvalidIRError
from fusee.ir.kernel.expr import REDUCED, Expr
from fusee.ir.kernel.kernel import Check, Store
from fusee.ir.kernel.schedule import Branch, Pass, Statement, named


def verify(statements: Sequence[Statement]) -> None:
    """Rejects a value used outside its scope, and a load that follows a store to its buffer."""
    _Verifier().block(statements, set(), "row")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise InvalidIRError(f"invalid kernel: {what}")


class _Verifier:
    def __init__(self) -> None:
        self.defined: set[Expr] = set()
        self.kept: set[Expr] = set()
        self.stored: set[object] = set()

    def use(self, values: Iterable[Expr], visible: set[Expr]) -> None:
        for value in named(values):
            _require(value in visible, f"{value} is used outside the scope that defines it")

    def define(self, value: Expr, visible: set[Expr], level: str) -> None:
        _require(value not in self.defined, f"{value} is defined twice")
        _require(level != "row" or not value.axes & REDUCED, f"{value} varies with a reduced axis outside a pass")
        self.defined.add(value)
        visible.add(value)

    def block(self, statements: Sequence[Statement], outer: set[Expr], level: str) -> set[Expr]:
        visible = set(outer)
        for statement in statements:
            if isinstance(statement, Pass):
                _require(level == "row", "a pass is nested")
                inner = self.block(statement.body, visible | self.kept, "pass")
                self.use([*statement.kept, *(expr.args[0] for expr in statement.reductions)], inner)
                self.kept.update(statement.kept)
                for reduction in statement.reductions:
                    self.define(reduction, visible, level)
            elif isinstance(statement, Branch):
                condition, *values = statement.result.args
                _require(condition.dtype == BOOL, "a branch's condition is not boolean")
                self.use([condition], visible)
                for side, value in zip((statement.inside, statement.outside), values):
                    self.use([value], self.block(side, visible, "mask"))
                self.define(statement.result, visible, level)
            elif isinstance(statement, (Store, Check)):
                _require(level != "mask", "an effect is under a branch")
                self.use(statement.operands, visible)
                if isinstance(statement, Store):
                    self.stored.add((statement.buffer, bool(statement.address.axes & REDUCED)))
            else:
                if statement.op == "load":
                    # A pass stores only elements that no other iteration loads, so none that the row itself does.
                    along = (False, bool(statement.axes & REDUCED))
                    _require(self.stored.isdisjoint((statement.attr, each) for each in along), "a load follows a store")
                self.use(statement.args, visible)
                self.define(statement, visible, level)
        return visible
