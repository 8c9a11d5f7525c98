"""Finds or builds the program for a call of one function, and runs it."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

from fusee import modes
from fusee.frontend.calls import entered
from fusee.ir.errors import FuseeError
from fusee.ir.source import package, package_of, user_line
from fusee.programs import arguments, keys, progress, shortcuts
from fusee.programs.keys import Call, Key
from fusee.programs.program import Admitted, Program, Settings
from fusee.programs.running import Convention
from fusee.programs.shortcuts import MISS
from fusee.programs.staging import Stager
from fusee.runtime import locks
from fusee.values.array_base import ArrayBase
from fusee.values.containers import kind_of, refuse_array_like
from fusee.values.structures import ObjectOf, Static, difference, leaf_count
from fusee.values.trees import Flattener

MOST_PROGRAMS = 256  # kept for one function
MOST_SHORTCUTS = 4
MOST_NAMED = 256  # positional arguments that static_argnames and static_argnums can stand in for each other on
WARN_AFTER = 8  # compiles
_mode = modes.current.get


class CacheInfo(NamedTuple):
    hits: int
    misses: int


class Dispatcher:
    def __init__(self, function: Callable[..., Any], settings: Settings, array_class: type[ArrayBase]) -> None:
        """Results that aren't NumPy's are of `array_class`."""
        self.__wrapped__, self._settings, self._array_class = function, settings, array_class
        self.__signature__ = keys.signature_of(function)  # or `inspect` takes it for a built-in method
        # The object of a bound method, or a callable object, is an argument like any other.
        self._function, self._bound = function, tuple[Any, ...]()
        if type(function) is MethodType:
            self._function, self._bound = function.__func__, (function.__self__,)
        elif kind_of(function) is ObjectOf:
            self._function, self._bound = type(function).__call__, (function,)
        names = dict(enumerate(keys.argument_names(self.__signature__, MOST_NAMED)))
        self._static_numbers = {*settings.static_argnums, *(n for n in names if names[n] in settings.static_argnames)}
        self._static_names = {*settings.static_argnames, *(names[n] for n in settings.static_argnums if n in names)}
        self._lock = locks.new_lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets the compiled programs and the counts. Machine code stays in the disk cache."""
        self._programs: dict[Key, tuple[Program, ...]] = {}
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
        return entered(self.__wrapped__)(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: modes.Mode) -> Any:
        call = self._take_apart(args, kwargs, mode)
        found = self._find(call)
        self._hits += found is not None
        program, admitted = found or self._compile(call)
        run = mode.timed(program, getattr(self.__wrapped__, "__name__", "function")) if mode.timed else program.run
        result = run(call.leaves, admitted, call.containers)
        if found and mode is modes.PLAIN:
            program.shortcut = program.shortcut or shortcuts.make(program, self._bound)
            if program.shortcut not in self._shortcuts:
                self._shortcuts = (program.shortcut, *self._shortcuts[: MOST_SHORTCUTS - 1])
        return result

    def _take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: modes.Mode) -> Call:
        if self._static_numbers or self._static_names:
            is_static = [n in self._static_numbers or n - len(args) in self._static_numbers for n in range(len(args))]
            args = tuple(_static(value) if static else value for value, static in zip(args, is_static))
            kwargs = {name: _static(value) if name in self._static_names else value for name, value in kwargs.items()}
        for value in (*args, *kwargs.values()):
            refuse_array_like(value)
        flattener = Flattener()
        structure = flattener.flatten((self._bound + args, kwargs))
        leaf_types = keys.leaf_types(flattener.leaves, self._array_class)
        key = Key(structure, leaf_types, mode.repeatable, mode.fills, mode.tuning)
        return Call(key, flattener.leaves, flattener.containers)

    def _find(self, call: Call) -> tuple[Program, Admitted] | None:
        for program in self._programs.get(call.key, ()):
            if (admitted := program.admit(call.leaves)) is not None:
                return program, admitted
        return None

    def _compile(self, call: Call) -> tuple[Program, Admitted]:
        with self._lock:
            found = self._find(call)  # another thread may have compiled it meanwhile
            self._hits += found is not None
            return found or self._add(call, self._trace(call))

    def _trace(self, call: Call, scalar_types: Mapping[int, type] | None = None) -> Program:
        settings, leaves, device = self._settings, call.leaves, self._device(call)
        ours = frozenset(position for position, leaf in enumerate(leaves) if type(leaf) is self._array_class)
        donated = frozenset(p for p in self._donated(call.key) if not arguments.is_read_only(leaves[p]))
        shared: arguments.Overlaps = ()
        while True:  # whether arguments overlap matters only once it is known which are written
            stager = Stager(leaves, device, bool(settings.device or settings.backend), shared, scalar_types or {})
            with progress.shown(stager.news):
                staged = stager.stage(self._function, call.key, donated, settings.fast_math)
            program = Program(staged, call.key, settings, Convention(self._array_class, ours, donated))
            found = arguments.overlaps(leaves, program.positions, program.watched)
            if found == shared:
                return program
            shared = found

    def _device(self, call: Call) -> str:
        requested, backend = self._settings.device, self._settings.backend
        if backend not in (None, "triton"):
            requested = "cpu"
        device = arguments.call_device(call.leaves, requested)
        return "cuda:0" if device == "cpu" and backend == "triton" else device

    def _donated(self, key: Key) -> set[int]:
        """The positions of the leaves of the donated arguments."""
        counts, numbers = [leaf_count(child) for child in key.positional.children], self._settings.donate_argnums
        bound, donated = len(self._bound), set[int]()
        start, counts = sum(counts[:bound]), counts[bound:]
        for number, count in enumerate(counts):
            if number in numbers or number - len(counts) in numbers:
                donated.update(range(start, start + count))
            start += count
        return donated

    def _add(self, call: Call, program: Program) -> tuple[Program, Admitted]:
        program.compile()
        admitted = program.admit(call.leaves)
        assert admitted is not None, "a program must admit the call that it was traced from"
        self._misses += 1
        if self._misses == WARN_AFTER + 1 and package(getattr(self._function, "__module__", None)) != "fusee":
            self._warn(program)
        self._programs[call.key] = (program, *self._programs.pop(call.key, ()))[:MOST_PROGRAMS]
        while sum(map(len, self._programs.values())) > MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program, admitted

    def _warn(self, program: Program) -> None:
        cause = _what_changes(self._function, program, next(reversed(self._programs)))
        name = getattr(self, "__qualname__", "a function")
        frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
        level = next((level for level, (frame, _) in frames if package_of(frame) != "fusee"), 1)
        warnings.warn(f"fusee has compiled {name} {WARN_AFTER} times, and must again: {cause}", stacklevel=level)


def _what_changes(function: Callable[..., Any], program: Program, last: Key) -> str:
    key, staged = program.key, program.staged
    for (name, now), (_, before) in zip(key.arguments(function), last.arguments(function)):
        if place := difference(now, before, name):
            return f"argument {place} is static or a container, and keeps changing. Pass arrays or numbers."
    for label, new_type, old_type in zip(staged.labels, key.leaf_types, last.leaf_types):
        if new_type != old_type:
            return f"the shape, strides or dtype of argument {label} keeps changing. Pad it to a few fixed shapes."
    if guarded := [staged.labels[staged.scalars[number]] for number in sorted(staged.prologue.guarded_arguments())]:
        return (
            f"Python needs the value of argument {', '.join(guarded)}, which keeps changing. "
            "Keep it out of shapes, or pass it as a 0-d array, so that a branch on it is compiled."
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
