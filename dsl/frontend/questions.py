"""`type`, `isinstance`, `hasattr`, `len`, `id` and `is`, with the answers that plain Python would give."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.frontend import branches, calls, reaching, unread
from fusee.frontend.conversion import hook
from fusee.frontend.lists import TracedList
from fusee.frontend.state.mirrors import active, current_mirrors
from fusee.frontend.state.reads import Source
from fusee.frontend.untracing import is_stand_in, python_type
from fusee.functions.ragged import Ragged
from fusee.tracing.scalars import Scalar, answer
from fusee.tracing.tracer import Tracer, by_case, cases_of

RAISES_AS_PYTHON = True


def _answers(builtin: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        calls.REPLACEMENTS[builtin] = function
        calls.TAKING_MIRRORS.add(function)
        return function

    return register


@_answers(type)
def _type(first: Any, /, *rest: Any, **options: Any) -> type:
    return type(first, *reaching.used(rest), **options) if rest else by_case(python_type, first)


@_answers(isinstance)
def _isinstance(value: Any, classes: Any, /) -> branches.Truth:
    if cases_of(value):
        return by_case(_isinstance, value, classes)
    if type(classes) is tuple:
        return any(_isinstance(value, each) for each in classes)
    if is_stand_in(value) or type(value) is TracedList:
        kind = python_type(value)
        return isinstance(
            np.empty(0) if kind is np.ndarray else np.empty(0).flat if kind is np.flatiter else kind(), classes
        )
    return isinstance(value if type(classes) in (type, abc.ABCMeta) else reaching.used(value), classes)


@_answers(hasattr)
def _hasattr(owner: Any, name: str, /) -> bool:
    if is_stand_in(owner):
        return hasattr(python_type(owner), name)
    try:
        _getattr(owner, name)
    except AttributeError:
        return False
    return True


@_answers(getattr)
def _getattr(owner: Any, name: str, /, *default: Any) -> Any:
    if default and not _hasattr(owner, name):
        return default[0]
    return getattr(reaching.holder(owner, name), name)


@_answers(len)
def _len(value: Any, /) -> Any:
    if part := reaching.elements(value):
        return part.length()
    if type(value) is TracedList:
        return value.length()
    return value.shape[0] if type(value) in (Ragged, Tracer) and value.ndim else len(reaching.filled(value))


def _source(value: Any) -> Source | None:
    mirrors = current_mirrors()
    return mirrors.leaves.source_of(value) if type(value) is Tracer else mirrors.source_of(value)


@_answers(id)
def _id(value: Any, /) -> int:
    if not (source := _source(value)):
        return id(value)
    current_mirrors().reads.miss_if(
        source, "id({0}) != {1}", id(source.value), why="keeps changing, and its id is used."
    )
    return id(source.value)


@hook
def identical(a: Any, b: Any, wanted: bool = True) -> branches.Truth:
    answer_ = _is(*map(unread.real_of, (b, a) if type(a) is bool else (a, b))) if active() else a is b
    return answer_ if wanted else branches.negation(answer_)


def _is(a: Any, b: Any) -> branches.Truth:
    if type(b) is bool and is_stand_in(a) and python_type(a) is bool:
        return answer(operator.is_, a, b) if type(a) is Scalar else branches.truth(a == b)
    if type(a) is type(b) is Tracer and a is not b and (first := _source(a)) and (second := _source(b)):
        return current_mirrors().reads.are_identical(first, second)
    return a is b


calls.REPLACEMENTS |= {operator.is_: identical, operator.is_not: lambda a, b: identical(a, b, False)}
branches.COMPARISONS |= {"Is": identical, "IsNot": calls.REPLACEMENTS[operator.is_not]}
