"""Rewrites the statements that stay where they are, so that none swallows a refusal or looks into a mirror unseen."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.expressions import Expressions
from fusee.frontend.syntax.nodes import constant, hook, name, placed


class Guards(Expressions):
    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(list(body), [])).body  # type: ignore[attr-defined]

    def _method(self, node: ast.FunctionDef) -> ast.FunctionDef:
        raise NotImplementedError

    def visit_Try(self, node: ast.Try) -> ast.AST:
        node.body, node.orelse, node.finalbody = map(self._block, (node.body, node.orelse, node.finalbody))
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            handler.body = [*placed([ast.Expr(hook("caught"))], handler), *self._block(handler.body)]
        return node

    visit_TryStar = visit_Try  # type: ignore[assignment]

    def visit_With(self, node: ast.With) -> ast.AST:
        outside, inside = (ast.withitem(hook(which, at=node)) for which in ("outside_with", "inside_with"))
        node.items, node.body = [outside, *map(self.visit, node.items), inside], self._block(node.body)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        before = self._opening([node.target]) if isinstance(node.target, ast.Name) else []
        node.target, node.value = self.target(node.target, is_read=True), self.visit(node.value)  # type: ignore[assignment]
        return [*placed(before, node), node]

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        before = self._opening([case.pattern for case in node.cases])
        node.subject = self.visit(node.subject)
        for case in node.cases:
            case.guard, case.body = case.guard and self.visit(case.guard), self._block(case.body)
        return [*placed(before, node), node]

    def visit_ClassDef(self, node: ast.ClassDef) -> list[ast.stmt]:
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
        heads = [x for each in methods for x in (*each.decorator_list, each.args)]
        before = self._opening([*node.bases, *node.keywords, *node.decorator_list, *node.body, *heads])
        node.body = [self._method(each) if isinstance(each, ast.FunctionDef) else each for each in node.body]
        return [*placed(before, node), node]

    def visit_AsyncFunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        """What it takes from one of the user's modules is state."""
        taken = []
        for each in node.names:
            module = hook("module", constant("." * node.level + (node.module or "")))
            value = ast.Attribute(hook("holder", module, constant(each.name)), each.name, ast.Load())
            taken.append(nodes.assign(each.asname or each.name, value))
        return [node, *placed(taken, node)]

    def _opening(self, parts: Iterable[ast.AST]) -> list[ast.stmt]:
        """For what Python evaluates with no hooks."""
        read = sorted({each.id for each in nodes.in_scope(parts) if isinstance(each, ast.Name)})
        return [ast.Expr(hook("opening", nodes.deferred(name(each)))) for each in read]
