"""Makes syntax, and finds the names in it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

# No program can spell these names.
HOOKS, EXIT, RESULT = "·hooks", "·exit", "·result"
# The values of EXIT, which says what has been left early.
NOTHING, TRIP, LOOP, FUNCTION = 0, 1, 2, 4

Syntax = TypeVar("Syntax", bound=ast.AST)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def assign(identifier: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(identifier, ast.Store())], value)


def hook(which: str, *arguments: ast.expr, at: ast.AST | None = None) -> ast.Call:
    call = ast.Call(ast.Attribute(name(HOOKS), which, ast.Load()), list(arguments), [])
    if at and hasattr(at, "lineno"):  # only the start: a traceback gives a method call the line of its name's end
        ast.copy_location(call, at)
        ast.copy_location(call.func, at).end_lineno = call.lineno
        call.func.end_col_offset = call.col_offset
    return call


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(each) for each in names], None, [], [], None, [])


def deferred(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters(), value)


def definition(identifier: str, arguments: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    fields: dict[str, Any] = {"name": identifier, "args": parameters(*arguments), "body": body or [ast.Pass()]}
    fields |= {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(**fields, decorator_list=[])


def placed(statements: Iterable[Syntax], like: ast.AST) -> list[Syntax]:
    """Those that have no line yet get that of `like`."""
    return [each if hasattr(each, "lineno") else ast.copy_location(each, like) for each in statements]


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """They and all within them, but nothing inside a function or a class."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


def bound_names(nodes: Iterable[ast.AST], updates_too: bool = True) -> set[str]:
    """What they assign or delete. `updates_too` counts `x += 1`."""
    found, skipped = set[str](), set[ast.AST]()
    for node in in_scope(nodes):
        match node:
            case ast.comprehension():
                skipped.update(ast.walk(node.target))
            case ast.AugAssign() if not updates_too:
                skipped.add(node.target)
            case ast.Name(ctx=ast.Store() | ast.Del()) if node not in skipped:
                found.add(node.id)
            case ast.alias():
                found.add(node.asname or node.name.partition(".")[0])
            case ast.MatchMapping(rest=str(rest)):
                found.add(rest)
            case ast.stmt() | ast.ExceptHandler() | ast.pattern() if own := getattr(node, "name", None):
                found.add(own if isinstance(own, str) else own.id)
    return found


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {each for node in nodes if isinstance(node, kind) for each in node.names}


def parameter_names(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    given = function.args
    return [x.arg for x in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if x]


def read_names(node: ast.AST) -> set[str]:
    """What it reads from the scope that it is in, now or when it is called."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    found = set[str]().union(*map(read_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    elif isinstance(node, COMPREHENSIONS):
        found -= bound_names(each.target for each in node.generators) - read_names(node.generators[0].iter)
    elif isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        shared = declared(in_scope(body), ast.Nonlocal)
        found = found - bound_names(body) - set(parameter_names(node)) | shared | read_names(node.args)
    return found
