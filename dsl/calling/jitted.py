"""`jit`: finds or builds the program for a call."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, overload

from fusee import modes
from fusee.calling import arguments, display, pickling, progress, shortcuts, staging, trees
from fusee.calling.program import Admitted, Program
from fusee.calling.shortcuts import MISS
from fusee.calling.trees import Flattener, Static, Structure
from fusee.ir.errors import DeviceError, FuseeError
from fusee.ir.plan.drawing import graphviz
from fusee.ir.plan.explain import explain
from fusee.ir.plan.steps import Stats
from fusee.ir.printer import format_graph
from fusee.ir.source import package, user_line
from fusee.runtime import devices, locks

BACKENDS = ("c", "triton", "triton-interpreter", "numpy")
MOST_PROGRAMS = 256  # kept for one function
MOST_SHORTCUTS = 4
WARN_AFTER = 8  # compiles
_mode = modes.current.get


class CacheInfo(NamedTuple):
    hits: int
    misses: int


class Settings(NamedTuple):
    device: str | None
    backend: str | None
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    fast_math: bool
    any_shape: bool = False  # for eager operations: a new shape is planned anew, but needs no new machine code


class Call(NamedTuple):
    key: tuple[Structure, tuple[Any, ...], bool, bool]
    leaves: list[Any]
    containers: list[Any]


@overload
def jit(fn: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(fn: None = None, /, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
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


class Jitted:
    """A function under `jit`."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        if isinstance(function, (staticmethod, classmethod)):
            raise TypeError(f"put @{type(function).__name__} above @jit, not below it")
        if not callable(function):
            raise TypeError(f"jit needs a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.__signature__ = staging.signature_of(function)  # or `inspect` takes it for a built-in method
        self._settings = settings
        # The object of a bound method, or a callable object, is an argument like any other.
        self._function, self._bound = function, tuple[Any, ...]()
        if type(function) is MethodType:
            self._function, self._bound = function.__func__, (function.__self__,)
        elif Flattener().flatten(function)[0] == "object":
            self._function, self._bound = type(function).__call__, (function,)
        names = staging.argument_names(self.__signature__, 256)
        self._static_numbers = {
            *settings.static_argnums,
            *(n for n, name in enumerate(names) if name in settings.static_argnames),
        }
        self._static_names = {*settings.static_argnames, *(names[n] for n in settings.static_argnums if 0 <= n < 256)}
        _check_names(function, settings.static_argnames)
        self._lock = locks.new_lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets the compiled programs and the counts. Machine code stays in the disk cache."""
        self._programs: dict[Any, tuple[Program, ...]] = {}
        self._shortcuts: tuple[shortcuts.Shortcut, ...] = ()
        self._hits = self._misses = 0

    def cache_info(self) -> CacheInfo:
        """How many calls found a program ready, and how many compiled one."""
        return CacheInfo(self._hits, self._misses)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = _mode()
        try:
            if mode is modes.PLAIN:
                for shortcut in self._shortcuts:
                    result = shortcut(args, kwargs)
                    if result is not MISS:
                        self._hits += 1
                        return result
            if not (mode.trace or mode.jit_disabled):
                return self._call(args, kwargs, mode)
        except FuseeError as error:
            error.line = error.line or user_line()
            raise
        return self.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: modes.Mode) -> Any:
        call = self._take_apart(args, kwargs, mode)
        found = self._find(call)
        if found is None:
            with self._lock:
                found = self._find(call)  # another thread may have compiled it meanwhile
                self._hits += found is not None
                found = found or self._add(call, self._trace(call))
            if not mode.timed:
                return found[0].run(call.leaves, found[1], call.containers)
        else:
            self._hits += 1
        program, admitted = found
        if mode.timed:
            program = mode.timed(program, getattr(self, "__name__", "function"))
        result = program.run(call.leaves, admitted, call.containers)
        if mode is modes.PLAIN:
            if program.shortcut is None:
                program.shortcut = shortcuts.make(program, *call.key[:2], self._bound)
            if program.shortcut not in self._shortcuts:
                self._shortcuts = (program.shortcut, *self._shortcuts[: MOST_SHORTCUTS - 1])
        return result

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Traces and plans the call without running it. For the GPU this needs no GPU."""
        with modes.changed(trace=None):
            call = self._take_apart(args, kwargs, modes.current.get())
            return Lowered(self, call, self._trace(call))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<fusee.jit of {self.__wrapped__!r}>"  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        recipe = Jitted, (self.__wrapped__, self._settings)  # type: ignore[attr-defined]
        return pickling.reduced(self, recipe, is_stateless=not self._bound)

    def _take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: modes.Mode) -> Call:
        if self._static_numbers or self._static_names:
            is_static = [n in self._static_numbers or n - len(args) in self._static_numbers for n in range(len(args))]
            args = tuple(_static(value) if static else value for value, static in zip(args, is_static))
            kwargs = {name: _static(value) if name in self._static_names else value for name, value in kwargs.items()}
        for value in (*args, *kwargs.values()):
            trees.refuse_array_like(value)
        flattener = Flattener()
        structure = flattener.flatten((self._bound + args, kwargs))
        key = structure, arguments.describe(flattener.leaves), mode.repeatable, mode.fills
        return Call(key, flattener.leaves, flattener.containers)

    def _find(self, call: Call) -> tuple[Program, Admitted] | None:
        for program in self._programs.get(call.key, ()):
            if (admitted := program.admit(call.leaves)) is not None:
                return program, admitted
        return None

    def _trace(self, call: Call, scalar_types: Mapping[int, type] | None = None) -> Program:
        settings, (structure, _, repeatable, _), leaves = self._settings, call.key, call.leaves
        requested = settings.device or ("cpu" if settings.backend not in (None, "triton") else None)
        device = arguments.call_device(leaves, requested)
        device = "cuda:0" if device == "cpu" and settings.backend == "triton" else device
        donated = {position for position in self._donated(structure) if not arguments.is_read_only(leaves[position])}
        shared = arguments.Overlaps()
        while True:  # whether arguments overlap matters only once it is known which are written
            stager = staging.Stager(
                leaves, device, bool(settings.device or settings.backend), shared, scalar_types or {}
            )
            with progress.shown(stager.news):
                staged = stager.stage(self._function, structure, donated, settings.fast_math)
            program = Program(
                staged, leaves, settings.backend or "", settings.fast_math, repeatable, donated, settings.any_shape
            )
            found = arguments.overlaps(leaves, program.positions, program.watched)
            if found == shared:
                return program
            shared = found

    def _donated(self, structure: Structure) -> set[int]:
        donated, start, positional = set[int](), 0, structure[2][0][2]
        for number, child in enumerate(positional, -len(self._bound)):
            count = len(trees.paths(child, ""))
            if {number, number + len(self._bound) - len(positional)} & {*self._settings.donate_argnums} and number >= 0:
                donated.update(range(start, start + count))
            start += count
        return donated

    def _add(self, call: Call, program: Program) -> tuple[Program, Admitted]:
        program.compile()
        admitted = program.admit(call.leaves)
        assert admitted is not None, "a program must admit the call that it was traced from"
        self._misses += 1
        if self._misses == WARN_AFTER + 1 and package(getattr(self._function, "__module__", None)) != "fusee":
            self._warn(call, program)
        self._programs[call.key] = (program, *self._programs.pop(call.key, ()))[:MOST_PROGRAMS]
        while sum(map(len, self._programs.values())) > MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program, admitted

    def _warn(self, call: Call, program: Program) -> None:
        cause = _what_changes(self._function, call, program, next(reversed(self._programs)))
        name = getattr(self, "__qualname__", "a function")
        warnings.warn(f"fusee has compiled {name} {WARN_AFTER} times, and must again: {cause}", stacklevel=5)


def _what_changes(function: Callable[..., Any], call: Call, program: Program, last: Any) -> str:
    (structure, described, *_), staged = call.key, program.staged
    names = [*staging.argument_names(staging.signature_of(function), len(structure[2][0][2])), *structure[2][1][1][1]]
    for name, now, before in zip(names, structure[2][0][2] + structure[2][1][2], last[0][2][0][2] + last[0][2][1][2]):
        if place := trees.difference(now, before, name):
            return f"argument {place} is static or a container, and keeps changing. Pass arrays or numbers."
    for label, now, before in zip(staged.labels, described, last[1]):
        if now != before:
            return f"the shape, strides or dtype of argument {label} keeps changing. Pad it to a few fixed shapes."
    if pinned := [staged.labels[staged.scalars[number]] for number in sorted(staged.prologue.pinned_arguments())]:
        return (
            f"Python needs the value of argument {', '.join(pinned)}, which keeps changing. "
            "Use fusee.fori_loop, fusee.cond or np.where rather than range, if or a shape."
        )
    return "the arguments that it is given, or the way that they overlap, keeps changing."


def _static(value: Any) -> Static:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"a static argument must be hashable, and {type(value).__name__} isn't. Pass a tuple instead."
        ) from None
    return Static(value)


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
        return staging.signature_of(MethodType(self.__func__, self.__self__))

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


class Lowered:
    """A call that has been traced and planned but not run. Its text and numbers may change between releases."""

    __module__ = "fusee"

    def __init__(self, function: Jitted, call: Call, program: Program) -> None:
        self._function, self._call, self._program = function, call, program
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
        """Each step, its source lines, its bytes, and why it wasn't fused further."""
        return explain(self._program.plan, self._program.code.names)

    def graphviz(self) -> str:
        """The steps and the buffers between them, in Graphviz's DOT language."""
        return graphviz(self._program.plan, self._program.code.names)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return display.notebook_bundle(self.graphviz(), self.explain())

    def compile(self) -> Callable[..., Any]:
        """Builds the machine code, with or without a GPU, and returns the function, ready for such a call."""
        with self._function._lock:
            if not self._function._find(self._call):
                self._function._add(self._call, self._program)
        return self._callable
