"""Rewrites a function, so that each arm of an `if` and each loop's body is a function that a hook decides how to run.

They share the function's variables through `nonlocal`, so a hook reaches those as their closure's cells.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from typing import Any

from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.guards import Guards
from fusee.frontend.syntax.jumps import Jumps
from fusee.frontend.syntax.liveness import Liveness
from fusee.frontend.syntax.nodes import EXIT, RESULT, constant, deferred, hook, name, placed

_ITEM = "·item"
_SEES_FRAME = {"locals", "eval", "exec", "vars", "dir"}


def rewritten(function: ast.FunctionDef, outer: Collection[str] = ()) -> ast.FunctionDef:
    """`outer` are the variables of the functions around it."""
    for node in nodes.in_scope(function.body):
        match node:
            case ast.Call(func=ast.Name(id=called), args=arguments) if called in _SEES_FRAME:
                if called in ("eval", "exec") or not arguments:
                    return _expressions_only(function, outer)
            case ast.Yield() | ast.YieldFrom():
                return _expressions_only(function, outer)
            case ast.Try(finalbody=ending) if any(
                isinstance(x, (ast.Return, ast.Break, ast.Continue)) for x in nodes.in_scope(ending)
            ):
                return _expressions_only(function, outer)
    function.body = _Statements(function, outer).whole()
    return function


def _expressions_only(function: ast.FunctionDef, outer: Collection[str]) -> ast.FunctionDef:
    """For a function whose statements can't move into others."""
    function.body = _InPlace(outer, None)._block(function.body)
    return function


class _InPlace(Guards):
    def __init__(self, variables: Collection[str], receiver: str | None) -> None:
        super().__init__(variables, receiver)
        self.definitions = None

    def _can_defer(self, *parts: ast.expr) -> bool:
        return False

    def _method(self, node: ast.FunctionDef) -> ast.FunctionDef:
        return rewritten(node, self.variables)


class _Statements(Guards):
    def __init__(self, function: ast.FunctionDef, outer: Collection[str]) -> None:
        own = list(nodes.in_scope(function.body))
        self.globals, self.nonlocals = nodes.declared(own, ast.Global), nodes.declared(own, ast.Nonlocal)
        self.function, self.parameters = function, nodes.parameter_names(function)
        self.shared = nodes.declared(
            (x for node in own if isinstance(node, ast.FunctionDef) for x in ast.walk(node)), ast.Nonlocal
        )
        self.shared |= {node.target.id for node in own if isinstance(node, ast.NamedExpr)}
        self.jumps = Jumps()
        self.body = list(map(ast.fix_missing_locations, self.jumps.removed_from(function.body)))
        self.liveness = Liveness(self.body, self.jumps.stopping)
        self.locals = nodes.bound_names(self.body) - self.globals - self.nonlocals
        is_generated = function.name.startswith("·")
        variables = {each for each in {*outer, *self.locals} - self.globals if not each.startswith("·")}
        super().__init__(variables, self.parameters[0] if self.parameters and not is_generated else None)

    def whole(self) -> list[ast.stmt]:
        start = self._declarations(self.globals, self.nonlocals)
        if unset := sorted(self.locals - set(self.parameters)):
            value = ast.Attribute(name(nodes.HOOKS), "UNSET", ast.Load())
            start.append(ast.Assign([ast.Name(each, ast.Store()) for each in unset], value))
        if shared := self.shared & {*self.locals, *self.parameters}:
            start.append(ast.Expr(hook("made_cells", _cells_of(shared))))
        has_docstring = ast.get_docstring(self.function) is not None
        return [*self.function.body[:has_docstring], *placed(start, self.function), *self._block(self.body)]

    def _declarations(self, globals_: Collection[str], nonlocals: Collection[str]) -> list[ast.stmt]:
        return [kind(sorted(names)) for kind, names in ((ast.Global, globals_), (ast.Nonlocal, nonlocals)) if names]

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        outer = self.definitions, self.is_in_message
        for statement in body:
            self.definitions = []
            self.is_in_message = outer[1] or (isinstance(body[-1], ast.Raise) and statement in body[-2:])
            warnings, new = self._before_rebinding(statement), self.visit(statement)
            functions = [rewritten(each, self.variables) for each in self.definitions]
            done += placed([*functions, *warnings, *(new if isinstance(new, list) else [new])], statement)
        self.definitions, self.is_in_message = outer
        return done

    def _before_rebinding(self, statement: ast.stmt) -> list[ast.stmt]:
        if hasattr(statement, "body") or not (self.globals or self.nonlocals):
            return []
        names = nodes.bound_names([statement])
        deleted = names & self.globals if isinstance(statement, ast.Delete) else ()
        return list(map(ast.Expr, [*map(name, deleted), *self._warnings(names, names & self.nonlocals)]))

    def _warnings(self, names: set[str], cells: set[str]) -> list[ast.expr]:
        calls: list[ast.expr] = [hook("rebinding_global", constant(each)) for each in sorted(names & self.globals)]
        return [*calls, hook("rebinding", _cells_of(cells))] if cells else calls

    def _function(self, kind: str, body: Sequence[ast.stmt], *parameters: str, names: Collection[str]) -> ast.stmt:
        head = self._declarations(self.globals & {*names}, {*names} - self.globals)
        return nodes.definition(f"·{kind}", parameters, [*head, *self._block(body)])

    def _names(self, *groups: Collection[str]) -> list[ast.expr]:
        return [constant(tuple(sorted(self.locals & {*group}))) for group in groups]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        names, live = nodes.bound_names([*node.body, *node.orelse]), self.liveness.after[node]
        test, arms = self.test(node.test), {"then": node.body, "else": node.orelse}
        functions = [self._function(kind, body, names=names) for kind, body in arms.items()]
        call = hook(
            "branch", test, name("·then"), name("·else"), *self._names(names & live, names - live), at=node.test
        )
        return [*functions, ast.copy_location(ast.Expr(call), node.test)]

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        error = ast.Call(name("AssertionError"), [node.msg] if node.msg else [], [])
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error, None)], [])
        self.liveness.after[ast.fix_missing_locations(ast.copy_location(check, node))] = self.liveness.after[node]
        return self.visit_If(check) if __debug__ else []

    def _loop(
        self, loop: ast.For | ast.While, which: str, first: ast.expr, start: list[ast.stmt], *parameters: str
    ) -> list[ast.stmt]:
        parts = [*start, *loop.body, *([loop.test] if isinstance(loop, ast.While) else [])]
        names, stops = nodes.bound_names(parts), self.jumps.stopping.get(loop, nodes.NOTHING)
        carried = names & self.liveness.at_start[loop] - {EXIT, RESULT}
        last = names & (self.liveness.after[loop] | ({EXIT} if stops else set())) - carried
        groups = self._names(carried, last, names - carried - last, nodes.bound_names(parts, updates_too=False))
        body = self._function("body", [*start, *loop.body], *parameters, names=names)
        at = loop.iter if isinstance(loop, ast.For) else loop.test
        return [
            body,
            ast.copy_location(ast.Expr(hook(which, first, name("·body"), *groups, constant(stops), at=at)), at),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        start: list[ast.stmt] = placed([ast.Assign([node.target], name(_ITEM))], node.target)
        return self._loop(node, "for_loop", self.iterable(node.iter), start, _ITEM)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        names = nodes.bound_names([node.test])
        loop = self._loop(node, "while_loop", name("·test"), [])
        warnings = self._warnings(names, names & (self.nonlocals | self.locals))  # it may be tested in a branch
        test = placed([*map(ast.Expr, warnings), ast.Return(self.test(node.test))], node.test)
        return [
            nodes.definition("·test", [], [*self._declarations(self.globals & names, names - self.globals), *test]),
            *loop,
        ]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if node.exc and isinstance(node.exc, ast.Call) and not nodes.bound_names([node.exc]):
            node.exc = hook("raised_from", deferred(self.visit(node.exc)), at=node.exc)
        elif node.exc:
            node.exc = hook("raised", self.visit(node.exc), at=node.exc)
        node.cause = node.cause and self.visit(node.cause)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        super().visit_Try(node)
        if caught := [each.type or name("BaseException") for each in node.handlers]:
            watch = ast.withitem(hook("watching", deferred(ast.Tuple(caught, ast.Load()))))
            node.body = placed([ast.With([watch], node.body)], node)
        return node

    visit_TryStar = visit_Try

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if all(isinstance(target, ast.Name) for target in node.targets):
            node.value = self.passed_on(node.value)
        elif all(_is_flat(target) for target in node.targets):
            node.value = hook("filled", self.lent(node.value), at=node.value)
        else:
            node.value = self.visit(node.value)
        node.targets = [*map(self.visit, node.targets)]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        if not isinstance(node.target, ast.Name):
            return super().visit_AugAssign(node)
        old = self.visit(ast.copy_location(name(node.target.id), node.target))
        new = hook("updated", old, constant(type(node.op).__name__), self.visit(node.value), at=node)
        return ast.Assign([node.target], new)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and hook("leaving", self.passed_on(node.value), at=node.value)
        return node

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        unset = ast.Attribute(name(nodes.HOOKS), "UNSET", ast.Load())
        return [
            nodes.assign(each.id, unset) if getattr(each, "id", "") in self.locals else ast.Delete([self.visit(each)])  # type: ignore[attr-defined]
            for each in node.targets
        ]

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [*map(self.visit, node.decorator_list)]
        node.args.defaults = [*map(self.visit, node.args.defaults)]
        node.args.kw_defaults = [each and self.visit(each) for each in node.args.kw_defaults]
        return rewritten(node, self.variables)

    def _method(self, node: ast.FunctionDef) -> ast.FunctionDef:
        return rewritten(node, self.variables)


def _is_flat(target: ast.expr) -> bool:
    return isinstance(target, (ast.Tuple, ast.List)) and all(isinstance(each, ast.Name) for each in target.elts)


def _cells_of(names: Collection[str]) -> ast.expr:
    return deferred(ast.Tuple([name(each) for each in sorted(names)], ast.Load()))
