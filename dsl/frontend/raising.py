"""Exceptions in compiled blocks. One that an arm raises while it is traced is raised when the arm is taken."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusee.frontend.conversion import hook
from fusee.frontend.messages import Template, without_values
from fusee.frontend.reader import reader
from fusee.ir import build, dtypes, ops
from fusee.ir.dtypes import BOOL, F64, I64
from fusee.ir.errors import (
    DeviceError,
    EscapedTracerError,
    FuseeError,
    ShapeError,
    TracedValueError,
    UnsupportedError,
    blank,
)
from fusee.ir.graph import Node, Type
from fusee.ir.source import failing_line
from fusee.tracing import context
from fusee.tracing.operands import converted
from fusee.tracing.tracer import Tracer, node_of

MOST_SHOWN = 16  # elements of an array in a message
# Python raises these whatever the data. Any other may come from its having been given a stand-in.
_CERTAIN = (IndexError, ZeroDivisionError, NameError, ShapeError)


REFUSALS = (TracedValueError, UnsupportedError, EscapedTracerError, DeviceError)


class CheckInTry(UnsupportedError):
    """The function would catch an exception that only the compiled program can raise."""


@hook
def raised(error: Any) -> Any:
    error = error() if isinstance(error, type) else error
    if found := reader():
        found.last_raised = error
    return error


@hook
def raised_from(make: Callable[[], Any]) -> Any:
    if not (found := reader()):
        return make()
    before, found.is_in_message = found.is_in_message, True
    try:
        return raised(make())
    finally:
        found.is_in_message = before


def record(error: Exception) -> None:
    """Makes the program raise it here. Raises it now if it is a refusal, or a fault of the tracing."""
    found, graph = reader(), context.current().graph
    if not found or (error is not found.last_raised and not isinstance(error, _CERTAIN)):
        raise error
    line = getattr(error, "line", None) if isinstance(error, FuseeError) else None
    line = line or failing_line(error.__traceback__)[0]
    template, kind = Template((error.args, {} if isinstance(error, FuseeError) else vars(error))), type(error)
    fill, types = template.filler(), [Type(x.shape, x.dtype) for x in template.arrays]

    def rebuilt(words: Sequence[int]) -> Exception:
        new, remaining = blank(kind), iter(words)
        new.args, attributes = fill([_from_words(each, remaining) for each in types])
        vars(new).update(attributes)
        if line:
            new.add_note(f"  {line.describe()}")
        return new

    words = [word for array in template.arrays for word in _words_of(array)]
    graph.line = line
    graph.add(
        ops.Raise(without_values(str(error.args[0])) if error.args else kind.__name__, kind, line, rebuilt),
        build.scalar(graph, False, BOOL),
        *words,
    )


class _Elided:
    """In place of a large array."""

    def __init__(self, value: Type) -> None:
        self.text = f"<array of {value}>"

    def copy(self) -> str:
        return self.text


def _words_of(array: Tracer) -> list[Node]:
    if array.size > MOST_SHOWN:
        return []
    parts = [array.real, array.imag] if array.dtype.kind == "c" else [array]
    wide = [converted(x, F64).view(I64) if dtypes.is_inexact(x.dtype) else converted(x, I64) for x in parts]
    return [node_of(element) for part in wide for element in part.ravel()]


def _from_words(value: Type, words: Iterator[int]) -> Any:
    size, is_complex = int(np.prod(value.shape)), value.dtype.kind == "c"
    if size > MOST_SHOWN:
        return _Elided(value)
    wide = np.fromiter(words, I64, size * (1 + is_complex))
    numbers = wide.view(F64) if dtypes.is_inexact(value.dtype) else wide
    numbers = np.ascontiguousarray(numbers.reshape(2, size).T).view(complex) if is_complex else numbers
    return numbers.astype(value.dtype).reshape(value.shape)


@hook
def caught() -> None:
    """Starts each handler. In a compiled block, an exception may only be there because the block is traced."""
    error, found = sys.exception(), reader()
    if error and not isinstance(error, (Exception, KeyboardInterrupt, SystemExit, GeneratorExit)) and found:
        raise error
    if found and isinstance(error, REFUSALS):
        raise error
    if found and found.can_unroll and error is not found.last_raised:
        raise UnsupportedError(f"a trip catches {type(error).__name__}") from error


@hook
class inside_with:
    """With `outside_with`, it keeps a context manager from swallowing a refusal."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if (found := reader()) and isinstance(error, REFUSALS):
            found.refusal = error


@hook
class outside_with(inside_with):
    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if (found := reader()) and (refusal := found.refusal):
            found.refusal = None
            if not error:
                raise refusal


@hook
@contextlib.contextmanager
def watching(kinds: Callable[[], Any]) -> Iterator[None]:
    trace = context.active_trace()
    start = len(trace.graph.nodes) if trace else 0
    yield
    for node, error in _failures(trace.graph.nodes[start:] if trace else []):
        if issubclass(error, kinds()):
            refusal = CheckInTry(
                f"this line may raise {error.__name__} when the compiled program runs, which the `try` around it "
                "can't catch. Test for the failure with `if`, or catch it outside the jitted function."
            )
            refusal.line = node.line
            raise refusal


def _failures(nodes: Sequence[Node]) -> Iterator[tuple[Node, type[Exception]]]:
    for node in nodes:
        if isinstance(node.op, ops.Assert):
            yield node, node.op.error
        elif isinstance(node.op, ops.Library) and node.op.path in ("linalg.solve", "linalg.inv", "linalg.cholesky"):
            yield node, np.linalg.LinAlgError
        for region in node.op.regions:
            yield from _failures(region.nodes)
