"""Finds or builds the program for a call of one function, and runs it."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fusee import modes
from fusee.frontend.calls import entered
from fusee.frontend.state.reads import Miss
from fusee.ir.errors import FuseeError, UnsupportedError
from fusee.ir.source import package, package_of, user_line
from fusee.programs.attempts import History
from fusee.programs.binding import Callee, Settings
from fusee.programs.program import Program
from fusee.programs.rooms import Outgrown
from fusee.programs.running import Run
from fusee.programs.staging import stage
from fusee.runtime import locks
from fusee.values.array_base import ArrayBase

MOST_PROGRAMS = 256  # kept for one function
MOST_RECENT = 4  # programs that a call tries before it looks one up
MOST_TRIES = 3  # for a call whose state changes while it compiles
WARN_AFTER = 8  # compiles
WARN_AFTER_RANGES = 24  # so many are expected first, for ranges of sizes
_mode = modes.current.get
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class CacheInfo(NamedTuple):
    hits: int
    misses: int


class Dispatcher:
    def __init__(self, function: Callable[..., Any], settings: Settings, array_class: type[ArrayBase]) -> None:
        """Results that aren't NumPy's are of `array_class`."""
        self.__wrapped__, self._settings, self._array_class = function, settings, array_class
        self._callee = Callee(function, settings)
        self.__signature__ = self._callee.signature  # or `inspect` takes it for a built-in method
        self._lock = locks.new_lock()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Forgets the compiled programs and the counts. Machine code stays in the disk cache."""
        self._programs: dict[object, tuple[Program, ...]] = {}
        self._recent: tuple[Run, ...] = ()
        self._history = History(self._settings.expects_changes)
        self._hits = self._misses = 0
        self._narrow = 0  # compiles of a program that doesn't serve a range of sizes

    def cache_info(self) -> CacheInfo:
        """How many calls found a program ready, and how many compiled one."""
        return CacheInfo(self._hits, self._misses)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = _mode()
        try:
            if mode is modes.PLAIN:
                for run in self._recent:
                    if type(result := run(args, kwargs)) is not Miss:
                        self._hits += 1
                        return result
            if not (mode.trace or mode.jit_disabled):
                return self._call(args, kwargs, mode)
        except Outgrown as outgrown:
            return outgrown.run_again(lambda: self(*args, **kwargs))
        except FuseeError as error:
            error.line = error.line or user_line()
            raise
        return entered(self.__wrapped__)(*args, **kwargs)

    def _call(self, args: Args, kwargs: Kwargs, mode: modes.Mode) -> Any:
        for _ in range(MOST_TRIES):
            program = self._found(args, kwargs, mode) or self._compiled(args, kwargs, mode)
            run = mode.timed(program, getattr(self.__wrapped__, "__name__", "function")) if mode.timed else program.run
            if mode is modes.PLAIN and run not in self._recent:
                self._recent = (run, *self._recent[: MOST_RECENT - 1])
            if type(result := run(args, kwargs)) is not Miss:
                return result
        raise UnsupportedError(f"no program can be compiled for this call, since {result.why}")

    def _key(self, args: Args, mode: modes.Mode) -> object:
        """It only narrows the search: each program tells whether it applies."""
        shapes = [x.shape if type(x) is np.ndarray or type(x) is self._array_class else None for x in args]
        return mode.repeatable, mode.fills, mode.tuning, *shapes

    def _find(self, args: Args, kwargs: Kwargs, mode: modes.Mode) -> Program | None:
        programs = (*self._programs.get(self._key(args, mode), ()), *self._programs.get(self._key((), mode), ()))
        return next((program for program in programs if not program.miss(args, kwargs)), None)

    def _found(self, args: Args, kwargs: Kwargs, mode: modes.Mode) -> Program | None:
        program = self._find(args, kwargs, mode)
        self._hits += program is not None
        return program

    def _compiled(self, args: Args, kwargs: Kwargs, mode: modes.Mode) -> Program:
        with self._lock:
            if program := self._found(args, kwargs, mode):  # another thread may have compiled it meanwhile
                return program
            program = self._trace(args, kwargs, mode)
            if program.staged.error:
                _run_and_raise(program, args, kwargs)
            self._add(program, args, kwargs, mode)
            return program

    def _trace(self, args: Args, kwargs: Kwargs, mode: modes.Mode) -> Program:
        staged = stage(self._callee.binder(args, kwargs), self._settings, self._history, self._array_class)
        return Program(staged, self._settings, mode, self._array_class)

    def _add(self, program: Program, args: Args, kwargs: Kwargs, mode: modes.Mode) -> None:
        program.compile()
        self._misses += 1
        if not program.facts or program.staged.general.forced() or self._misses > WARN_AFTER_RANGES:
            self._narrow += 1
            if (
                self._narrow == WARN_AFTER + 1
                and package(getattr(self._callee.function, "__module__", None)) != "fusee"
            ):
                self._warn(args, kwargs)
        key, programs = self._key(() if program.facts else args, mode), dict(self._programs)
        programs[key] = (program, *programs.pop(key, ()))[:MOST_PROGRAMS]
        programs = {key: live for key, each in programs.items() if (live := tuple(x for x in each if x.can_match))}
        while sum(map(len, programs.values())) > MOST_PROGRAMS:
            del programs[next(iter(programs))]
        self._programs = programs

    def _warn(self, args: Args, kwargs: Kwargs) -> None:
        misses = (programs[0].miss(args, kwargs) for programs in reversed(self._programs.values()))
        cause = next(filter(None, misses), Miss("the mode that it is called in keeps changing.")).why
        name = getattr(self, "__qualname__", "a function")
        frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
        level = next((level for level, (frame, _) in frames if package_of(frame) != "fusee"), 1)
        warnings.warn(f"fusee has compiled {name} {self._misses - 1} times, and must again: {cause}", stacklevel=level)


def _run_and_raise(program: Program, args: Args, kwargs: Kwargs) -> NoReturn:
    """The program does what the function did before it raised. It isn't kept, so each such call has its traceback."""
    staged, error = program.staged, program.staged.error
    assert error
    if staged.changes or staged.graph.writes or staged.graph.has_effects or staged.outputs:
        if type(contents := program.run(args, kwargs)) is tuple:
            error.args, error.__dict__ = contents
    staged.error = None
    raise error
