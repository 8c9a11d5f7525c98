"""The context-local state that decides what a call does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from fusee.ir.targets import DEFAULT, Tuning


class Mode(NamedTuple):
    trace: Any = None  # read it with `context.active_trace`
    jit_disabled: bool = False
    repeatable: bool = False
    fills: bool = False
    tuning: Tuning = DEFAULT
    exports: bool = False  # the program will have no Python to call
    timed: Callable[[Any, str], Any] | None = None  # under `profile`: a program's timed run, given a name for it


PLAIN = Mode()
current: ContextVar[Mode] = ContextVar("fusee_mode", default=PLAIN)


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    token = current.set(current.get()._replace(**fields))
    try:
        yield
    finally:
        current.reset(token)


@contextlib.contextmanager
def deterministic(*, fill_uninitialized: bool = True) -> Iterator[None]:
    """Makes results repeatable within the block.

    A float scatter-add on the GPU adds in a fixed order. With `fill_uninitialized`, arrays from
    `empty` and `empty_like` hold NaN, their integer type's maximum, or True.
    """
    with changed(repeatable=True, fills=bool(fill_uninitialized)):
        yield


@contextlib.contextmanager
def disable_jit() -> Iterator[None]:
    """Runs jitted functions, and fusee's control flow, as plain Python within the block."""
    with changed(jit_disabled=True):
        yield
