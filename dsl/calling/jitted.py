"""`jit`, and the objects that it gives to users."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from fusee import modes
from fusee.arrays import Array
from fusee.calling import display, pickling
from fusee.ir.errors import DeviceError
from fusee.ir.plan.drawing import graphviz
from fusee.ir.plan.explain import explain
from fusee.ir.plan.steps import Stats
from fusee.ir.printer import format_graph
from fusee.programs.binding import Settings, signature_of
from fusee.programs.dispatcher import CacheInfo as CacheInfo  # stored pickles name it here
from fusee.programs.dispatcher import Dispatcher
from fusee.runtime import devices

BACKENDS = ("c", "triton", "triton-interpreter", "numpy")


P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")


@overload
def jit(fn: Callable[P, T], /, **options: Any) -> Jitted[P, T]: ...
@overload
def jit(fn: None = None, /, **options: Any) -> Callable[[Callable[P, T]], Jitted[P, T]]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    /,
    *,
    device: str | None = None,
    backend: str | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    fast_math: bool = False,
) -> Any:
    """Compiles a NumPy function, once for each signature that it is called with.

    device: "cpu", "cuda" or "cuda:N". By default, where the arguments are. Host arguments are uploaded.
    backend: "c", "triton", "triton-interpreter" (Triton on the CPU) or "numpy" (the reference).
    static_argnums, static_argnames: arguments that are passed as they are, and compared by value.
    donate_argnums: arguments whose memory the results may take over.
    fast_math: allows fused multiply-adds and reciprocals, which change the rounding.
    """
    if backend not in (None, *BACKENDS):
        raise ValueError(f"unknown backend {backend!r}. Use one of {', '.join(map(repr, BACKENDS))}.")
    device = None if device is None else devices.parse(device)
    if backend and device and (backend == "triton") != (device != "cpu"):
        raise DeviceError(f"backend {backend!r} doesn't run on {device}. Leave one of them out.")
    numbers, names, donated = (
        (option,) if isinstance(option, (int, str)) else tuple(option or ())
        for option in (static_argnums, static_argnames, donate_argnums)
    )
    settings = Settings(device, backend, numbers, names, donated, bool(fast_math))  # type: ignore[arg-type]
    return functools.partial(Jitted, settings=settings) if fn is None else Jitted(fn, settings)


class Jitted(Dispatcher, Generic[P, T]):
    """A function under `jit`."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def __init__(self, function: Callable[P, T], settings: Settings) -> None:
        if isinstance(function, (staticmethod, classmethod)):
            raise TypeError(f"put @{type(function).__name__} above @jit, not below it")
        if not callable(function):
            raise TypeError(f"jit needs a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        _check_names(function, settings.static_argnames)
        super().__init__(function, settings, Array)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Traces and plans the call without running it. For the GPU this needs no GPU."""
        with modes.changed(trace=None):
            return Lowered(self, args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: Jitted[Concatenate[Any, Q], T], instance: Any, owner: type | None = None) -> Jitted[Q, T]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<fusee.jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        recipe = Jitted, (self.__wrapped__, self._settings)
        return pickling.reduced(self, recipe, is_stateless=not self._callee.bound)


def _check_names(function: Callable[..., Any], names: Sequence[str]) -> None:
    parameters = inspect.signature(function).parameters if names else {}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in names:
            if name not in parameters:
                raise ValueError(f"static_argnames has {name!r}, which is not a parameter of the function")


class _Method:
    """A jitted method bound to its object."""

    __slots__ = ("__func__", "__self__")

    def __init__(self, function: Jitted, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        lowered = self.__func__.lower(self.__self__, *args, **kwargs)
        lowered._callable = self
        return lowered

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    @property
    def __signature__(self) -> inspect.Signature | None:
        return signature_of(MethodType(self.__func__, self.__self__))

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


class Lowered:
    """A call that has been traced and planned but not run. Its text and numbers may change between releases."""

    __module__ = "fusee"

    def __init__(self, function: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._call = function, (args, kwargs, modes.current.get())
        self._program = function._trace(*self._call)
        if self._program.staged.error:
            raise self._program.staged.error
        self._callable: Callable[..., Any] = function

    @property
    def ir(self) -> str:
        """The optimised graph."""
        return format_graph(self._program.staged.graph)

    @property
    def source(self) -> str:
        """The generated C or Triton."""
        return self._program.code.source()

    @property
    def stats(self) -> Stats:
        """kernels, distinct_kernels, library_calls, copies, fills, transfers and temp_bytes, for one call."""
        return self._program.plan.stats

    def explain(self) -> str:
        """What became of loops and sizes. Then each step, its lines, its bytes, and why it wasn't fused further."""
        names = self._program.code.names
        loops = [f"The loop at {line} is {what}.\n" for line, what in sorted(self._program.staged.decisions.items())]
        notes = [f"{note}\n" for note in self._program.staged.general.notes()]
        return "".join(loops + notes) + explain(self._program.plan, names)

    def graphviz(self) -> str:
        """The steps and the buffers between them, in Graphviz's DOT language."""
        return graphviz(self._program.plan, self._program.code.names)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return display.notebook_bundle(self.graphviz(), self.explain())

    def compile(self) -> Callable[..., Any]:
        """Builds the machine code, with or without a GPU, and returns the function, ready for such a call."""
        with self._function._lock:
            if not self._function._find(*self._call):
                self._function._add(self._program, *self._call)
        return self._callable
