"""Turns `break`, `continue` and `return` into assignments, so that every block runs to its end.

A jump sets EXIT, and the statements that it skips are put under a test of that. A loop's hook reads it after each trip.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.nodes import EXIT, FUNCTION, LOOP, NOTHING, RESULT, TRIP, assign, constant, name, placed

_LOOPS = (ast.For, ast.While)
_CODES = {ast.Continue: TRIP, ast.Break: LOOP, ast.Return: FUNCTION}


class Jumps:
    def __init__(self) -> None:
        self.stopping: dict[ast.stmt, int] = {}  # the loops that may be left early, and the codes of their jumps

    def removed_from(self, body: list[ast.stmt]) -> list[ast.stmt]:
        if not any(_taken(inner) & FUNCTION for statement in body for inner in _blocks(statement)):
            return [*placed([assign(EXIT, constant(NOTHING))], body[0]), *self._block(body, keeps_return=True)]
        ending = placed([ast.Return(None)], body[-1])
        last = placed([ast.Return(nodes.hook("returned", name(RESULT)))], body[-1])
        return [*placed([assign(EXIT, constant(NOTHING))], body[0]), *self._block([*body, *ending]), *last]

    def _block(self, body: Sequence[ast.stmt], keeps_return: bool = False) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for position, statement in enumerate(body, 1):
            rest = [] if _always_leaves([statement]) else list(body[position:])
            if type(statement) in _CODES:
                return done + ([statement] if keeps_return else _jump(statement))
            is_guarded = bool(rest and _taken([statement]))
            if is_guarded and isinstance(statement, ast.If) and (arm := _arm_that_stays(statement)) is not None:
                arm += rest
                rest = []
            done += self._statement(statement)
            if not rest:
                break
            if is_guarded:
                return done + placed([ast.If(_exit_below(TRIP), self._block(rest), [])], rest[0])
        return done

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, _LOOPS):
            return placed(self._loop(statement), statement)
        if isinstance(statement, (ast.Try, ast.TryStar)):
            if statement.orelse and _taken(statement.body):
                statement.orelse = placed([ast.If(_exit_below(TRIP), statement.orelse, [])], statement.orelse[0])
        for body in _blocks(statement):
            body[:] = self._block(body)
        if (
            isinstance(statement, (ast.Try, ast.TryStar))
            and statement.finalbody
            and EXIT in nodes.bound_names([statement])
        ):
            saved = f"{EXIT}{statement.lineno}"  # the block runs as if there had been no jump
            before = placed([assign(saved, name(EXIT)), assign(EXIT, constant(NOTHING))], statement)
            statement.finalbody = [*before, *statement.finalbody, *placed([assign(EXIT, name(saved))], statement)]
        return [statement]

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        taken, otherwise = _taken(loop.body), self._block(loop.orelse)
        loop.body, loop.orelse = self._block(loop.body), []
        if not taken:
            return [loop, *otherwise]
        start, resumed = assign(EXIT, constant(NOTHING)), assign(EXIT, constant(NOTHING))
        loop.body = [*placed([start], loop), *loop.body]
        if taken == TRIP:
            return [loop, resumed, *otherwise]
        self.stopping[loop] = taken
        left = assign(
            EXIT, ast.BinOp(name(EXIT), ast.BitAnd(), constant(FUNCTION)) if taken & FUNCTION else constant(0)
        )
        return [loop, ast.If(_exit_below(LOOP), placed([resumed, *otherwise], loop), [left]) if otherwise else left]


def _jump(statement: ast.stmt) -> list[ast.stmt]:
    result = [assign(RESULT, statement.value or constant(None))] if isinstance(statement, ast.Return) else []
    return placed([*result, assign(EXIT, constant(_CODES[type(statement)]))], statement)


def _exit_below(code: int) -> ast.expr:
    return ast.Compare(name(EXIT), [ast.Lt()], [constant(code)])


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, (*nodes.FUNCTIONS, ast.ClassDef)):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [getattr(part, field) for part in parts for field in ("body", "orelse", "finalbody") if hasattr(part, field)]


def _taken(body: Sequence[ast.stmt]) -> int:
    """The jumps out of it, as a sum of their codes."""
    codes = NOTHING
    for statement in body:
        codes |= _CODES.get(type(statement), NOTHING)
        for inner in _blocks(statement):
            codes |= _taken(inner) & (FUNCTION if isinstance(statement, _LOOPS) and inner is statement.body else -1)
    return codes


def _always_leaves(body: Sequence[ast.stmt]) -> bool:
    for statement in body:
        match statement:
            case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
                return True
            case ast.If() if _always_leaves(statement.body) and _always_leaves(statement.orelse):
                return True
            case ast.While(test=ast.Constant(value=test)) if test and not _taken(statement.body) & LOOP:
                return True
    return False


def _arm_that_stays(branch: ast.If) -> list[ast.stmt] | None:
    """If only one can reach what follows, that can move into it."""
    return branch.orelse if _always_leaves(branch.body) else branch.body if _always_leaves(branch.orelse) else None
