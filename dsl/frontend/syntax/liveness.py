"""Finds which of the variables that a branch or a loop assigns may be read afterwards. It takes code with no jumps."""

from __future__ import annotations

import ast
from collections.abc import Container, Sequence

from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.nodes import EXIT


class Liveness:
    def __init__(self, body: Sequence[ast.stmt], stopping: Container[ast.stmt]) -> None:
        self.after: dict[ast.stmt, set[str]] = {}
        self.at_start: dict[
            ast.stmt, set[str]
        ] = {}  # of a loop's trip: what it may read or hand on before it assigns it
        self._read_first: dict[ast.stmt, set[str]] = {}
        self._stopping = stopping
        self._always: set[str] = set()  # inside a `try`, what an exception may lead to
        self._captured: dict[str, set[str]] = {}  # reading a closure's name may call it
        for node in nodes.in_scope(body):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    self._captured.setdefault(name, set()).update(nodes.read_names(node))
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda() | ast.GeneratorExp()):
                    self._captured.setdefault(name, set()).update(nodes.read_names(node))
        self._before(body, set())

    def _read(self, *parts: ast.AST | None) -> set[str]:
        found = set[str]().union(*(nodes.read_names(part) for part in parts if part))
        while more := set[str]().union(*(self._captured.get(name, ()) for name in found)) - found:
            found |= more
        return found

    def _before(self, body: Sequence[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(body):
            self.after[statement] = live | self._always
            live = self._before_one(statement, self.after[statement])
        return live

    def _before_one(self, statement: ast.stmt, live: set[str]) -> set[str]:
        match statement:
            case ast.If():
                return (
                    self._before(statement.body, live)
                    | self._before(statement.orelse, live)
                    | self._read(statement.test)
                )
            case ast.For() | ast.While():
                return self._before_loop(statement, live)
            case ast.With():
                return self._before(statement.body, live) - nodes.bound_names(statement.items) | self._read(
                    *statement.items
                )
            case ast.Try() | ast.TryStar() | ast.Match():
                outer, self._always = self._always, live | self._read(statement)
                for part in [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]:
                    for field in ("body", "orelse", "finalbody"):
                        self._before(getattr(part, field, ()), live)
                self._always = outer
            case ast.Raise():
                live = set()
            case ast.Assign():
                live = live - nodes.bound_names(statement.targets)
            case ast.AnnAssign(value=ast.expr()):
                live = live - nodes.bound_names([statement.target])
            case ast.FunctionDef():
                return live - {statement.name} | self._read(statement.args, *statement.decorator_list)
        return live | self._read(statement)

    def _before_loop(self, loop: ast.For | ast.While, live: set[str]) -> set[str]:
        tested = self._read(loop.test) if isinstance(loop, ast.While) else set()
        at_end = tested | ({EXIT} if loop in self._stopping else set())
        if loop not in self._read_first:  # it doesn't depend on what follows, and finding it again would be exponential
            self._read_first[loop] = self._before_trip(loop, at_end)
        self.at_start[loop] = self._before_trip(loop, live | at_end | self._read_first[loop])
        return live | self.at_start[loop] | at_end | (self._read(loop.iter) if isinstance(loop, ast.For) else set())

    def _before_trip(self, loop: ast.For | ast.While, live: set[str]) -> set[str]:
        live = self._before(loop.body, live)
        return live - nodes.bound_names([loop.target]) | self._read(loop.target) if isinstance(loop, ast.For) else live
