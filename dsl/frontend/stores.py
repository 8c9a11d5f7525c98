"""Changes to Python's own objects, which a compiled block must hear of first, and traced indices into those objects."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fusee.frontend import proxies, reaching
from fusee.frontend.conversion import hook, is_rewritten
from fusee.frontend.reader import Reader, made, reader, side_effect
from fusee.frontend.slots import Member, variables_of
from fusee.frontend.state.mirrors import active
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import package
from fusee.tracing import dispatch
from fusee.tracing.operands import contains_traced, lift
from fusee.tracing.scalars import NUMBERS, Scalar
from fusee.tracing.tracer import Tracer, as_read_only, is_python_number, known_value, weak

RAISES_AS_PYTHON = True
MUTABLE = (list, dict, set, collections.deque, bytearray, np.ndarray)
_OPERATORS = dict(
    Add="add", Sub="sub", Mult="mul", Div="truediv", FloorDiv="floordiv", Mod="mod", Pow="pow", MatMult="matmul"
)
_OPERATORS |= dict(LShift="lshift", RShift="rshift", BitAnd="and", BitOr="or", BitXor="xor")


def before_changing(found: Reader, thing: Any, change: str) -> None:
    _require_certain(found, thing)
    found.before_changing(thing, change)


def _require_certain(found: Reader, thing: Any) -> None:
    if id(thing) in found.uncertain:
        raise UnsupportedError(
            f"this line changes a {type(thing).__name__} that {found.uncertain[id(thing)][1]!r} refers to on only some "
            "paths. Make a new one instead, or change it inside the branch."
        )


@hook
def made_cells(closure: FunctionType) -> None:
    for variable in variables_of(closure):
        made(variable.owner)


@hook
def rebinding(closure: FunctionType) -> None:
    if (found := reader()) and found.blocks:
        for variable in variables_of(closure):
            found.before_rebinding(variable)


@hook
def rebinding_global(name: str) -> None:
    if (found := reader()) and found.blocks:
        names = reaching.with_key(sys._getframe(1).f_globals, name)
        if name not in names:
            raise side_effect(f"sets the global {name!r} for the first time")
        found.before_rebinding(Member(names, name, False))


def _is_read(function: Any) -> bool:
    return type(function) is FunctionType and is_rewritten(function.__code__)


@hook
def updated(old: Any, name: str, operand: Any) -> Any:
    """`old += operand`, or another such."""
    method = f"__i{_OPERATORS[name]}__"
    if not isinstance(old, dispatch.Traced) and (found := reader()) and hasattr(type(old), method):
        if not _is_read(getattr(type(old), method)):
            before_changing(found, old, f"changes a {type(old).__name__} in place")
    return getattr(operator, method)(old, operand)


@hook
def target(owner: Any, name: str | None = None, is_read: bool = False) -> Any:
    """What to assign that attribute of, or else an item."""
    if issubclass(type(owner), dispatch.Traced) or not (mirrors := active()) or not (found := reader()):
        return owner
    if name is None:
        return _Target(found, owner)
    owner = mirrors.known(owner) if type(owner) is ModuleType else owner
    if not reaching.is_store_known(mirrors, type(owner), name):
        mirrors.opened(owner)
    elif is_read or found.blocks:
        reaching.with_attribute(mirrors, owner, name)
    return _Target(found, owner) if found.blocks or found.uncertain else owner


class _Target:
    def __init__(self, found: Reader, owner: Any) -> None:
        _require_certain(found, owner)
        object.__setattr__(self, "parts", (found, owner))

    def __getattribute__(self, name: str) -> Any:
        found, owner = _parts(self)
        return _to_update(found, getattr(owner, name))

    def __getitem__(self, key: Any) -> Any:
        found, owner = _parts(self)
        if _is_unknown(key):
            found.trace_if_list(owner)
        return _to_update(found, reaching.with_key(owner, key)[key])

    def __setattr__(self, name: str, value: Any) -> None:
        found, owner = _parts(self)
        if _is_read(getattr(getattr(type(owner), name, None), "fset", None)):
            pass  # it announces its own changes
        elif hasattr(owner, name):
            found.before_rebinding(Member(owner, name, True))
        else:
            found.before_changing(owner, f"adds the attribute {name!r}")
        setattr(owner, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        found, owner = _parts(self)
        if _is_unknown(key):
            found.trace_if_list(owner)
        if found.blocks or type(owner) is not dict or type(key) is not str:  # otherwise the old value isn't wanted
            reaching.with_key(owner, key)
        if not found.blocks or _is_read(getattr(type(owner), "__setitem__", None)):
            pass
        elif isinstance(owner, list) and type(key) is not slice:
            found.before_rebinding(Member(owner, range(len(owner))[key], False))
        elif isinstance(owner, dict) and key in owner:
            found.before_rebinding(Member(owner, key, False))
        else:
            found.before_changing(owner, f"writes into a {type(owner).__name__} that isn't traced")
        owner[key] = value

    def __delattr__(self, name: str) -> None:
        found, owner = _parts(self)
        found.before_changing(owner, f"deletes the attribute {name!r}")
        delattr(owner, name)

    def __delitem__(self, key: Any) -> None:
        found, owner = _parts(self)
        found.before_changing(owner, f"deletes from a {type(owner).__name__}")
        del reaching.with_key(owner, key)[key]


def _parts(wrapper: _Target) -> tuple[Reader, Any]:
    return object.__getattribute__(wrapper, "parts")


def _to_update(found: Reader, value: Any) -> Any:
    """A target is read only for `+=` and its kin."""
    if type(value) is not Tracer and isinstance(value, MUTABLE):
        before_changing(found, value, f"changes a {type(value).__name__} in place")
    return reaching.used(value)


@hook
def indexed(owner: Any) -> Any:
    kind = type(owner)
    if kind is Tracer or not active():
        return owner
    return _Table(proxies.proxy_of(owner) if package(kind.__module__) == "numpy" else owner)


class _Table:
    """A traced index can pick from an untraced array, or from a sequence of numbers."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: Any) -> Any:
        owner = self.owner
        if type(key) in (int, Scalar) and (part := reaching.elements(owner)):
            return part.element(operator.index(key))
        if type(owner) not in (np.ndarray, list, tuple, range):
            return reaching.with_key(owner, key)[key]
        if type(key) is int:
            return owner[key]
        if not _is_unknown(key):
            return (
                made(reaching.used(owner)[key])
                if type(key) is slice and type(owner) is list
                else reaching.filled(owner)[key]
            )
        if type(owner) is np.ndarray:
            return as_read_only(lift(owner))[key]
        if type(key) is not Tracer or key.ndim or not (pick := picker(reaching.used(owner))):
            return owner[key]
        return pick(key)


def _is_unknown(key: Any) -> bool:
    if type(key) in (tuple, list, slice):
        return any(map(_is_unknown, (key.start, key.stop, key.step) if type(key) is slice else key))
    return (known_value(key) is None) if type(key) is Tracer else isinstance(key, dispatch.Traced)


def _is_python(x: Any) -> bool:
    return is_python_number(x) if type(x) is Tracer else x.__class__ in (bool, int, float, complex)


def picker(items: Any) -> Callable[[Tracer], Any] | None:
    """For items that are all numbers of one type, or sequences of one length of such items."""
    if len(items) and all(type(x) in (tuple, list) and len(x) == len(items[0]) for x in items):
        columns = list(map(picker, zip(*items)))
        return (lambda key: tuple(column(key) for column in columns if column)) if all(columns) else None
    is_numbers = all(type(x) is Scalar or (not x.ndim if type(x) is Tracer else isinstance(x, NUMBERS)) for x in items)
    if not len(items) or not is_numbers or len({(_is_python(x), np.result_type(x).kind in "fc") for x in items}) > 1:
        return None
    table = lift(list(items) if contains_traced(items) else np.array(items))
    return (lambda key: weak(table[key])) if _is_python(items[0]) else table.__getitem__
