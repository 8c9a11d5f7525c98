"""Makes the twin of a function that calls the hooks."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Mapping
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


def is_rewritten(code: CodeType) -> bool:
    return nodes.HOOKS in code.co_freevars


def twin_of(function: FunctionType, names: dict[str, Any], cells: Mapping[str, CellType]) -> FunctionType:
    """A copy with those globals and that closure, and no defaults. If it has source, it is rewritten."""
    code = function.__code__
    by_file = _converted.setdefault(code, {})  # code objects from different files can be equal
    if code.co_filename not in by_file:
        by_file[code.co_filename] = None if is_rewritten(code) else _converted_code(function)
    new = by_file[code.co_filename] or code
    closure = tuple(_HOOKS_CELL if name == nodes.HOOKS else cells[name] for name in new.co_freevars)
    twin = FunctionType(new, names, function.__name__, None, closure)
    twin.__qualname__, twin.__module__, twin.__doc__ = function.__qualname__, function.__module__, function.__doc__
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
