"""Rewrites expressions, so that calls, tests and accesses to Python's own containers go through hooks.

`visit` is for a value that may be used in any way. `lent` is for one that a hook, or a variable, takes as it is.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection
from typing import Any

from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.nodes import constant, deferred, hook, name

_FOLDS = ("sum", "fsum", "prod", "min", "max", "any", "all", "array", "asarray")
_SEE_FRAME = ("super", "globals", "locals", "vars", "dir", "eval")
_FOLD, _TOTAL, _ROW = "·fold", "·total", "·row"


def _can_wait(*parts: ast.AST) -> bool:
    """Whether they mean the same inside a lambda."""
    return not any(isinstance(x, (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)) for x in nodes.in_scope(parts))


class Expressions(ast.NodeTransformer):
    def __init__(self, variables: Collection[str], receiver: str | None) -> None:
        """`receiver` is the parameter that `super()` goes by."""
        self.variables, self.receiver = variables, receiver
        self.definitions: list[ast.FunctionDef] | None = []  # to go before the present statement, if they can
        self.is_in_message = False

    def _can_defer(self, *parts: ast.expr) -> bool:
        return _can_wait(*parts) or self.definitions is not None

    def _deferred(self, node: ast.expr, is_test: bool = False) -> ast.expr:
        """A function that gives its value. If it assigns a name, that must be one with a `nonlocal`."""
        if _can_wait(node):
            return deferred(self.test(node) if is_test else self.visit(node))
        value = ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), node)) if is_test else node
        body: list[ast.stmt] = [ast.Nonlocal(sorted(nodes.bound_names([node]))), ast.Return(value)]
        return self._defined(nodes.definition("part", [], body), node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def _used(self, node: ast.expr) -> ast.AST:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self.target(node, is_read=isinstance(node.ctx, ast.Del))  # type: ignore[attr-defined]
        new = self.lent(node)
        return new if _is_ours(node) else hook("used", new, at=node)

    visit_Name = visit_Attribute = visit_Subscript = visit_Call = visit_BoolOp = _used

    def lent(self, node: ast.expr) -> Any:
        match node:
            case ast.Name() if node.id in self.variables:
                return hook("read", node, constant(node.id), at=node)
            case ast.Name():
                return node
            case ast.Attribute():
                node.value = hook("holder", self.lent(node.value), constant(node.attr), at=node.value)
            case ast.Subscript():
                node.value = hook("indexed", self.lent(node.value), at=node.value)
                node.slice = self.visit(node.slice)
            case ast.Tuple():
                node.elts = [*map(self.lent, node.elts)]
            case ast.Call():
                return self._call(node)
            case ast.BoolOp():
                return (
                    self._short_circuit(node, False) if self._can_defer(*node.values[1:]) else self.generic_visit(node)
                )
            case _:
                return self.visit(node)
        return node

    def target(self, node: ast.expr, is_read: bool) -> ast.AST:
        if isinstance(node, ast.Attribute):
            node.value = hook("target", self.lent(node.value), constant(node.attr), constant(is_read), at=node.value)
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = hook("target", self.lent(node.value), at=node.value), self.visit(node.slice)
        return node

    def passed_on(self, node: ast.expr) -> Any:
        """For a value that is only assigned, or compared with None."""
        if isinstance(node, ast.Name) and node.id in self.variables:
            return hook("read_or_none", node, constant(node.id), at=node)
        return self.lent(node)

    def taken_apart(self, node: ast.expr, target: ast.expr) -> Any:
        """For a value whose items are assigned to `target`."""
        return hook("filled", self.lent(node), at=node) if isinstance(target, ast.Name) else self.visit(node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter, node.target = self.taken_apart(node.iter, node.target), self.visit(node.target)
        node.ifs = [*map(self.visit, node.ifs)]
        return node

    def test(self, node: ast.expr) -> ast.expr:
        """For a value of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self._can_defer(*node.values[1:]):
            return self._short_circuit(node, is_test=True)
        return hook("truth", self.passed_on(node), at=node)

    def _short_circuit(self, node: ast.BoolOp, is_test: bool) -> ast.expr:
        first, second, *others = node.values
        rest = ast.copy_location(ast.BoolOp(node.op, [second, *others]), second) if others else second
        which = "both" if isinstance(node.op, ast.And) else "either"
        return hook(
            which, self.test(first) if is_test else self.passed_on(first), self._deferred(rest, is_test), at=node
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return hook("negation", self.test(node.operand), at=node) if is_not else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        return hook("choose", self.test(node.test), self._deferred(node.body), self._deferred(node.orelse), at=node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(value=None)]):
                return hook("is_none", self.passed_on(node.left), constant(isinstance(op, ast.Is)), at=node)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as op], comparators=[right]):
                return hook(
                    "identical", self.lent(node.left), self.lent(right), constant(isinstance(op, ast.Is)), at=node
                )
            case ast.Compare(ops=[ast.In() | ast.NotIn() as op], comparators=[right]):
                return hook(
                    "contains", self.visit(node.left), self.lent(right), constant(isinstance(op, ast.In)), at=node
                )
            case ast.Compare(ops=[op], comparators=[right]) if not _is_ours(node.left):
                return hook("compare", self.visit(node.left), constant(type(op).__name__), self.visit(right), at=node)
            case ast.Compare(ops=[_, _, *_]) if _can_wait(*node.comparators) and self._can_defer(*node.comparators):
                names = constant(tuple(type(op).__name__ for op in node.ops))
                return hook(
                    "chain", self.visit(node.left), names, *(deferred(self.visit(x)) for x in node.comparators), at=node
                )
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        makes_list = isinstance(node.left, ast.List) or isinstance(node.right, ast.List)
        is_format = isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str)
        self.generic_visit(node)
        if is_format:
            return hook("percent", node.left, node.right, constant(self.is_in_message), at=node)
        if isinstance(node.op, ast.MatMult):
            return hook("matrix_product", node.left, node.right, at=node)
        return hook("made", node, at=node) if makes_list else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return hook("text", self.generic_visit(node), at=node)  # type: ignore[arg-type]

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.value = hook("shown", self.visit(node.value), constant(self.is_in_message), at=node.value)
        node.format_spec = node.format_spec and self.generic_visit(node.format_spec)  # type: ignore[assignment]
        return node

    def _display(self, node: ast.expr) -> ast.AST:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self.generic_visit(node)
        self._in_own_scope(node) if isinstance(node, nodes.COMPREHENSIONS) else self.generic_visit(node)
        return hook("made", node, at=node)

    visit_List = visit_Dict = visit_Set = _display
    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _display

    def _in_own_scope(self, node: ast.expr) -> Any:
        outer, self.definitions = self.definitions, None
        self.generic_visit(node)
        self.definitions = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        if (
            not any(isinstance(x, ast.Call) and _folded(x) for x in nodes.in_scope([node.body]))
            or self.definitions is None
        ):
            return self._in_own_scope(node)
        function = nodes.definition("<lambda>", [], [ast.copy_location(ast.Return(node.body), node.body)])
        if node.args.defaults or any(node.args.kw_defaults) or not _can_wait(node.body):
            return self._in_own_scope(node)
        function.args = node.args
        return self._defined(function, node)

    def _defined(self, function: ast.FunctionDef, at: ast.AST) -> ast.expr:
        assert self.definitions is not None
        function.name = f"·{function.name}{at.lineno}:{at.col_offset}"  # type: ignore[attr-defined]
        self.definitions.append(ast.fix_missing_locations(ast.copy_location(function, at)))
        return ast.copy_location(name(function.name), at)

    def _call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=nodes.HOOKS))):
                return node
            case ast.Call(func=ast.Name(id="super"), args=[]):
                node.args = [name("__class__"), name(self.receiver)] if self.receiver else []
                return node
            case ast.Call(func=ast.Name(id="print")) if not self.is_in_message:
                self.is_in_message = True
                new = self._call(node)
                self.is_in_message = False
                return new
            case ast.Call(args=[source, *_]) if self.definitions is not None and _folded(node):
                loop = self._defined(_as_loop(copy.deepcopy(source), _called_name(node) in ("any", "all")), source)  # type: ignore[arg-type]
                function, plain = self.visit(node.func), deferred(self.visit(source))
                node.args, node.keywords = [*map(self.visit, node.args[1:])], [*map(self.visit, node.keywords)]
                node.func = hook("folding", function, loop, plain, constant(_has_rows(source)), at=node.func)  # type: ignore[arg-type]
                return node
        which = "call_in_message" if self.is_in_message else "call"
        prepared = hook(which, self.lent(node.func), *map(self.lent, node.args), at=node)
        prepared.keywords = [*map(self._keyword, node.keywords)]
        return ast.copy_location(ast.Call(prepared, [], []), node)

    def _keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = self.lent(node.value) if node.arg else self.visit(node.value)
        return node

    def iterable(self, node: ast.expr, is_lent: bool = True) -> Any:
        """For what a `for` goes over. A call such as `zip(x, range(n))` may then describe its items, and make none."""
        if not isinstance(node, ast.Call) or _folded(node) or getattr(node.func, "id", "") in _SEE_FRAME:
            return self.lent(node)
        passes_items = is_lent and _called_name(node) in ("enumerate", "zip", "reversed")
        node.func = hook("describing", self.lent(node.func), constant(is_lent), at=node.func)
        node.args = [self.iterable(each, passes_items) for each in node.args]
        node.keywords = [*map(self.visit, node.keywords)]
        return node


def _is_ours(node: ast.expr) -> bool:
    """Whether it is one of the names that rewriting has added."""
    return isinstance(node, ast.Name) and node.id in (nodes.EXIT, _FOLD, _ROW)


def _folded(call: ast.Call) -> bool:
    """Whether it may reduce or stack a comprehension, which can then stay a loop."""
    if not call.args or not isinstance(source := call.args[0], (ast.ListComp, ast.GeneratorExp)):
        return False
    is_plain = _can_wait(source) and not any(each.is_async for each in source.generators)
    return is_plain and _called_name(call) in _FOLDS


def _called_name(call: ast.Call) -> str:
    return getattr(call.func, "id", getattr(call.func, "attr", ""))


def _has_rows(source: ast.ListComp | ast.GeneratorExp) -> bool:
    return isinstance(source, ast.ListComp) and len(source.generators) == 1 and not source.generators[0].ifs


def _as_loop(source: ast.ListComp | ast.GeneratorExp, may_stop: bool) -> ast.FunctionDef:
    """A function that hands each element to a fold: `folds.py`. The first iterable is found in the scope around it."""

    def ask(method: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Attribute(name(_FOLD), method, ast.Load()), list(arguments), [])

    element, first = source.elt, source.generators[0]
    if isinstance(element, ast.ListComp):
        element = ast.Call(ast.Attribute(name(_FOLD), "array", ast.Load()), [element], [])
    body: list[ast.stmt] = [nodes.assign(_TOTAL, ask("step", name(_TOTAL), element, name(_ROW)))]
    stop: list[ast.stmt] = []
    if may_stop and isinstance(source, ast.GeneratorExp):
        stop.append(ast.If(ask("is_settled", name(_TOTAL)), [ast.Break()], []))
    numbered = ast.Tuple([ast.Name(_ROW, ast.Store()), first.target], ast.Store())
    for clause in reversed(source.generators):
        for test in reversed(clause.ifs):
            body = [ast.If(test, body, [])]
        target, items = (numbered, ask("numbered", first.iter)) if clause is first else (clause.target, clause.iter)
        body = [ast.For(target, items, [*body, *copy.deepcopy(stop)], [])]
    return nodes.definition("<comprehension>", [_FOLD, _TOTAL], [*body, ast.Return(name(_TOTAL))])
