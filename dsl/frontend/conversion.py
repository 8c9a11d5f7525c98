"""Makes the twin of a function that calls the hooks. It shares the function's globals, closure and defaults."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

from fusee.frontend import sources
from fusee.frontend.syntax import nodes
from fusee.frontend.syntax.statements import rewritten

Hook = TypeVar("Hook", bound=Callable[..., Any])

HOOKS = SimpleNamespace()
_HOOKS_CELL = CellType(HOOKS)
_converted: weakref.WeakKeyDictionary[CodeType, dict[str, CodeType | None]] = weakref.WeakKeyDictionary()


def hook(function: Hook) -> Hook:
    """Lets rewritten code call it. It must also work outside a trace, since a rewritten closure may outlive one."""
    setattr(HOOKS, function.__name__, function)
    return function


def converted(function: FunctionType) -> FunctionType | None:
    """None if it has no source."""
    code = function.__code__
    if nodes.HOOKS in code.co_freevars:
        return function
    by_file = _converted.setdefault(code, {})  # code objects from different files can be equal
    if code.co_filename not in by_file:
        by_file[code.co_filename] = _converted_code(function)
    if not (new := by_file[code.co_filename]):
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or ())) | {nodes.HOOKS: _HOOKS_CELL}
    twin = FunctionType(new, function.__globals__, None, function.__defaults__, tuple(map(cells.get, new.co_freevars)))  # type: ignore[arg-type]
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _converted_code(function: FunctionType) -> CodeType | None:
    code, found = function.__code__, sources.definition_of(function)
    if not found:
        return None
    node = found[0]
    if isinstance(node, ast.Lambda):
        definition = nodes.definition("<lambda>", [], nodes.placed([ast.Return(node.body)], node.body))
        definition.args = node.args
        node = ast.copy_location(definition, node)
    new = sources.compiled(rewritten(node, code.co_freevars), code, [nodes.HOOKS])
    return _renamed(new.replace(co_qualname=code.co_qualname), code.co_name)


def _renamed(code: CodeType, around: str) -> CodeType:
    """In a traceback, a block is the function that it came from."""
    name = around if code.co_name.startswith("·") else code.co_name
    constants = tuple(_renamed(x, name) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_name=name, co_consts=constants)
