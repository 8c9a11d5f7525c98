"""Finds a function's syntax tree, and checks it against the code object, since the file may have changed."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from fusee.frontend.syntax import nodes

Definition: TypeAlias = ast.FunctionDef | ast.Lambda
_FUTURES = __future__.annotations.compiler_flag


class Excerpt(NamedTuple):
    """Some lines of a file."""

    first: int
    lines: Sequence[str]

    def parsed(self) -> ast.Module:
        text, before = "".join(self.lines), self.first - 1
        is_indented = text[:1].isspace() and before > 0
        return ast.parse("\n" * (before - is_indented) + "if 1:\n" * is_indented + text)


carried: dict[
    tuple[str, int], list[Excerpt]
] = {}  # from pickles, by the name and line of a function: its file may be lost


def definition_of(function: FunctionType) -> tuple[Definition, Excerpt] | None:
    code = function.__code__
    for excerpt in _excerpts(code, function.__globals__):
        with contextlib.suppress(SyntaxError):
            for node in _candidates(excerpt.parsed(), code):
                if _is_rewritten_by_pytest(code) or _fingerprint(compiled(node, code)) == _fingerprint(code):
                    return node, excerpt
    return None


def _excerpts(code: CodeType, names: dict[str, Any]) -> Iterator[Excerpt]:
    """Its own lines are usually enough, and much quicker to parse than the file."""
    file, first = code.co_filename, code.co_firstlineno
    yield from carried.get((code.co_name, first), ())
    last = max(end or first for inner in codes_in(code) for _, end, _, _ in inner.co_positions())
    for is_fresh in (False, True):
        if is_fresh:
            linecache.checkcache(file)
        if lines := linecache.getlines(file, names):
            yield Excerpt(first, lines[first - 1 : last])
            yield Excerpt(1, lines)
    if file == "<string>":  # it may have come from `python -c`
        yield from (Excerpt(1, word.splitlines(keepends=True)) for word in sys.orig_argv[1:])


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _candidates(tree: ast.Module, code: CodeType) -> Iterator[Definition]:
    line, start = code.co_firstlineno, [at for at in code.co_positions() if at[2] or at[3]][-1:]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == line:
                yield node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == line:
            ends = (node.end_lineno, node.end_col_offset)
            if all((line, node.col_offset) <= (at[0], at[2]) and (at[1], at[3]) <= ends for at in start):
                yield node


def _is_rewritten_by_pytest(code: CodeType) -> bool:
    return any("@pytest_ar" in inner.co_names for inner in codes_in(code))


def compiled(node: Definition, like: CodeType, more: Sequence[str] = ()) -> CodeType:
    """The function's code, in scopes like those around `like`, where `more` are variables too."""
    statement: ast.stmt = node if isinstance(node, ast.FunctionDef) else ast.Expr(node)
    if isinstance(node, ast.FunctionDef) and node.name not in like.co_freevars:  # its own name is then a global
        body: list[ast.stmt] = [ast.Global([node.name]), statement]
    else:
        body = [statement]
    outer: ast.stmt = nodes.definition("·outer", [*like.co_freevars, *more], body)
    *scopes, _ = like.co_qualname.split(".")
    classes = [name for name, following in zip(scopes, [*scopes[1:], ""]) if "<" not in name + following[:1]]
    if classes:  # for the mangling of private names
        outer = ast.parse(f"class {classes[-1]}: pass").body[0]
        outer.body = [nodes.definition("·outer", [*like.co_freevars, *more], body)]  # type: ignore[attr-defined]
    module = ast.fix_missing_locations(ast.Module([outer], []))
    top = compile(module, like.co_filename, "exec", like.co_flags & _FUTURES, dont_inherit=True)
    holder = next(code for code in codes_in(top) if code.co_name == "·outer")
    while "<generic" in (code := [x for x in holder.co_consts if isinstance(x, CodeType)][-1]).co_name:
        holder = code
    return code


# Whether a module was imported, or a function is nested, changes how calls are spelled, and so how far jumps go.
_SKIPPED = {dis.opmap[name] for name in ("CACHE", "PUSH_NULL", "EXTENDED_ARG")}
_METHOD = {dis.opmap["LOAD_METHOD"]: dis.opmap["LOAD_ATTR"]} if sys.version_info < (3, 12) else {}
_FLAGGED = {dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_ATTR")[: 1 if _METHOD else 2]}
_JUMPS = set(dis.hasjrel)


def _fingerprint(code: CodeType) -> object:
    pairs = zip(code.co_code[::2], code.co_code[1::2])
    steps = [
        (_METHOD.get(op, op), 0 if op in _JUMPS else argument >> (op in _FLAGGED))
        for op, argument in pairs
        if op not in _SKIPPED
    ]
    constants = [
        _fingerprint(x) if isinstance(x, CodeType) else x if type(x) in (str, frozenset) else repr(x)
        for x in code.co_consts
    ]
    return steps, constants, code.co_names, code.co_varnames, {line for _, _, line in code.co_lines()}
