"""Checks and prints that run inside compiled code."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee import modes
from fusee.arrays import eager
from fusee.calling.jitted import jit
from fusee.frontend.messages import without_values
from fusee.functions.checks import check
from fusee.ir import ops
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import DeviceAssertionError
from fusee.ir.source import user_line
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.tracing.tracer import node_of
from fusee.values import trees


def device_assert(condition: Any, message: str = "device_assert failed") -> None:
    """Raises DeviceAssertionError unless every element of `condition` is true.

    Under jit it runs inside the kernel that computes the condition. On the CPU the call raises. On a GPU nothing
    waits: the error is raised when the call's results are waited for or read, or by `synchronize`.
    """
    if not isinstance(message, str):
        raise TypeError(f"the message must be a str, not {type(message).__name__}")
    if context.active_trace():
        check(converted(lift(condition), BOOL), without_values(message), DeviceAssertionError)
    elif (x := eager.as_array(condition)).device == "cpu":
        ops.Assert(message, line=user_line()).evaluate(np.asarray(x, BOOL))
    else:
        with modes.changed(jit_disabled=False):
            _on_gpu(x, message, user_line())


def debug_print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)` each time that the compiled program gets here. On a GPU it waits."""
    if not context.active_trace():
        print(fmt.format(*args, **kwargs))
        return
    leaves, structure = trees.flatten((args, kwargs))
    nodes = [node_of(lift(x)) for x in leaves or [0]]

    def show(*values: Any) -> None:
        positional, named = trees.unflatten(structure, (value[()] for value in values))
        print(fmt.format(*positional, **named))

    context.current().graph.add(ops.Print("debug_print", (), (), show), *nodes)


@jit(static_argnums=(1, 2))
def _on_gpu(condition: Any, message: str, line: Any) -> None:
    device_assert(condition, message)  # `line` is here so that each place gets a program that names it
