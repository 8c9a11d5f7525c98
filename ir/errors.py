"""fusee's errors. Each is also the built-in or NumPy type that plain NumPy code would catch."""

import functools
from typing import Any

from fusee.ir.source import Line


class FuseeError(Exception):
    """The base of every error that fusee raises. `line` is the user's line, where there is one."""

    line: Line | None = None

    def __str__(self) -> str:
        message = str(self.args[0]) if self.args else ""
        return f"{message}\n  {self.line.describe()}" if self.line else message

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (getattr(type(self), "wrapped", type(self)), self.args, self.line)


class ShapeError(FuseeError, ValueError):
    """Shapes that don't fit together."""


class TracedValueError(FuseeError, TypeError):
    """Python asked for a value that is not known until the compiled program runs."""


class UnsupportedError(FuseeError, NotImplementedError, TypeError):
    """A function, argument or dtype that can't be compiled."""


class DataDependentError(UnsupportedError):
    """The shape or dtype of a result depends on the data. The same call works outside jit."""


class EscapedTracerError(FuseeError, RuntimeError):
    """A traced array was used after the trace that made it had ended."""


class DeviceError(FuseeError, RuntimeError, ValueError):
    """A device is missing, unknown or failing, or an operation mixes devices."""


class CompilerError(FuseeError, RuntimeError):
    """The C compiler or Triton is missing or failed."""


class DeviceAssertionError(FuseeError, AssertionError):
    """A `device_assert` failed."""


class InvalidIRError(FuseeError):
    """A verifier rejected a graph, a plan or a kernel: a bug in fusee."""


@functools.cache
def _with_fusee_base(kind: type) -> type[FuseeError]:
    if issubclass(kind, FuseeError):
        return kind
    return type(kind.__name__, (FuseeError, kind), {"wrapped": kind, "__module__": "fusee"})


def located(kind: type[Exception], message: str, line: Line | None) -> FuseeError:
    """An error that is both a `kind` and a `FuseeError`, and names `line`."""
    return _rebuild(kind, (message,), line)


def blank(kind: Any) -> Any:
    """An exception with no arguments yet. Its class may have a constructor that takes others."""
    return kind.__new__(kind)


def _rebuild(kind: type, args: tuple[Any, ...], line: Line | None) -> FuseeError:
    error: FuseeError = blank(_with_fusee_base(kind))
    error.args, error.line = args, line
    return error
