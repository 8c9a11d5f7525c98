"""`for` and `while`: whether Python runs the trips, which unrolls them, or the loop is compiled.

A loop whose number of trips depends on data is compiled. Any other over a range or an array is traced as a compiled
loop first, and unrolled if that fails, or if `policy.py` prefers it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from fusee.control.looping import Count, trips_between
from fusee.frontend import branches, policy, reaching
from fusee.frontend.carries import CompiledLoop, FirstTripDiffers, Lessons, Variables
from fusee.frontend.conversion import hook
from fusee.frontend.iterables import Grid, Items, items_of, plus
from fusee.frontend.reader import current_reader, reader
from fusee.frontend.slots import Slot, Variable, variables_of
from fusee.frontend.syntax.nodes import EXIT, FUNCTION, LOOP
from fusee.ir.errors import FuseeError, UnsupportedError
from fusee.ir.source import call_site, user_line
from fusee.tracing import context
from fusee.tracing.context import Trace
from fusee.tracing.length import TooLong
from fusee.tracing.scalars import Scalar, example, is_changing
from fusee.tracing.tracer import Tracer

MOST_PEELED = 2  # trips


class Loop:
    def __init__(self, variables: Variables, exit_: Slot | None, depth: int = 0) -> None:
        """`exit_` says after each trip whether the loop was left."""
        self.variables, self.exit, self.line = variables, exit_, user_line()
        self.depth = depth  # in a grid

    def goes_on(self) -> branches.Truth:
        return self.exit is None or branches.truth(self.exit.get() < LOOP)

    def unless_left(self, function: Callable[[], Any]) -> None:
        variables = self.variables
        branches.run_branch(
            self.goes_on(), function, lambda: None, [*variables.carried, *variables.last], variables.dead
        )

    def decide(self, decision: str) -> None:
        if (found := reader()) and self.line:
            found.decisions[self.line] = decision

    def _lessons(self) -> Lessons:
        found: dict[object, Lessons] = current_reader().lessons
        return found.setdefault((call_site(), self.depth), Lessons())

    def over(self, iterable: Any, body: Callable[[Any], Any]) -> None:
        if type(iterable) is Grid:
            return self._over_grid(iterable, body, ())
        if not (found := reader()) or not (items := items_of(iterable)):
            if found and isinstance(iterable, Iterator):
                found.before_changing(iterable, "takes items from an iterator")
            return self._unroll(iterable, body, None, "")
        if items.is_endless:
            return self._over_endless(items, body)
        count = example(items.count) if type(items.count) is Scalar else items.count
        known, first, why = None if type(count) is Tracer else int(count), 0, policy.SHORT
        while known is None or known - first > 1 or items.is_open:
            can_peel = known is not None and first < min(known, MOST_PEELED)
            compile_ = functools.partial(self._compile_for, items, body, first, known, can_peel)
            if (why := self._attempted(compile_, known is not None, can_peel)) is None:  # type: ignore[assignment]
                return None
            if why or not items.count > first:
                break
            self.unless_left(functools.partial(body, items.item(first)))
            if self.goes_on() is False:
                return None
            first += 1
        rest = range(first, operator.index(items.count))
        return self._unroll(map(items.item, rest), body, len(rest), why)

    def _over_endless(self, items: Items, body: Callable[[Any], Any]) -> None:
        position = Variable("the loop's position", CellType(0))

        def trip() -> None:
            position.set(plus(position.get(), 1))
            body(items.item(plus(position.get(), -1)))

        Loop(self.variables._replace(carried=[*self.variables.carried, position]), self.exit).while_(lambda: True, trip)

    def _over_grid(self, grid: Grid, body: Callable[[Any], Any], chosen: tuple[Any, ...]) -> None:
        if len(chosen) == len(grid.axes):
            body(grid.item(chosen))
        else:
            inner = Loop(self.variables, self.exit, self.depth + 1)
            self.over(grid.axes[len(chosen)], lambda item: inner._over_grid(grid, body, (*chosen, item)))

    def _attempted(self, compile_: Callable[[], None], can_unroll: bool, can_peel: bool) -> str | None:
        """None if it compiled. Otherwise why it must be unrolled, or nothing if running one trip may be enough."""
        length = context.current().length
        before = length.operations, length.light_steps
        try:
            compile_()
        except policy.Unroll as preference:
            why = str(preference)
        except Exception as error:
            if isinstance(error, FuseeError):
                error.line = error.line or self.line
            if not can_unroll or isinstance(error, (TooLong, RecursionError, MemoryError)):
                raise
            why = "" if can_peel and isinstance(error, FirstTripDiffers) else policy.reason_from(error)
        else:
            self.decide("compiled")
            return None
        length.operations, length.light_steps = before
        return why

    def _compile_for(
        self, items: Items, body: Callable[[Any], Any], first: int, known: int | None, can_peel: bool
    ) -> None:
        if (trips := trips_between(plus(items.start, first), items.stop)) == 0:
            return
        lessons = self._lessons()
        if known is not None and not items.is_open and (why := lessons.unrolled.get(known - first)):
            raise policy.Unroll(why)
        count, outcomes = trips.value if isinstance(trips, Count) else trips, []
        review = policy.Review(
            None if known is None else known - first, items.is_open, self.variables, lessons, is_changing(items.count)
        )

        def trip(number: Tracer) -> None:
            body(items.item(plus(number, first)))

        def trip_that_may_stop(number: Tracer) -> Any:
            trip(number)
            outcomes.append(goes_on := self.goes_on())
            return np.logical_and(goes_on, np.less(np.add(number, 1), count))

        def review_stopping(region: Trace) -> None:
            if outcomes[-1:] and outcomes[-1] is True and self.goes_on() is True:
                raise _NeverStops
            review(region)

        if self.exit:
            with contextlib.suppress(_NeverStops):
                start = branches.both(self.goes_on(), lambda: branches.truth(count > 0))
                return CompiledLoop(self.variables, lessons, trip_that_may_stop, known is not None, can_peel).run(
                    trips, start, review_stopping
                )
        return CompiledLoop(self.variables, lessons, trip, known is not None, can_peel).run(trips, None, review)

    def _unroll(self, items: Iterable[Any], body: Callable[[Any], Any], count: int | None, why: str) -> None:
        if why:
            self.decide(f"unrolled, because {why}")
        with policy.Unrolling(None if self.exit else count, why, self.line) as unrolling:
            guarded = 0
            for item in items:
                self.unless_left(functools.partial(body, item))
                if (goes_on := self.goes_on()) is False:
                    break
                guarded += goes_on is not True
                if guarded > policy.MOST_GUARDED_TRIPS and count is None and isinstance(items, Iterator):
                    raise UnsupportedError(
                        "data decides when this loop ends, but it goes over a long iterator, which only Python can "
                        "run. Write it with `while`, or over a range or an array."
                    )
                unrolling.after_trip()

    def while_(self, test: Callable[[], branches.Truth], body: Callable[[], Any]) -> None:
        def trip(_: object = None) -> branches.Truth:
            body()
            return branches.both(self.goes_on(), test)

        goes_on, why, next_attempt = test(), "", 0 if reader() else -1
        with policy.Unrolling(None, "", self.line) as unrolling:
            for number in itertools.count():
                if goes_on is False:
                    return
                if type(goes_on) is Tracer or number == next_attempt:
                    can_unroll = goes_on is True
                    can_peel = can_unroll and number < MOST_PEELED
                    lessons = self._lessons()
                    loop = CompiledLoop(self.variables, lessons, trip, can_unroll, can_peel)
                    review = policy.Review(
                        None, False, self.variables, lessons, may_stay_python=can_unroll and number <= MOST_PEELED
                    )
                    compile_ = functools.partial(loop.run, None, goes_on, review)
                    if (why := self._attempted(compile_, can_unroll, can_peel)) is None:  # type: ignore[assignment]
                        return
                    next_attempt = number + 1 if not why else policy.MOST_PYTHON_TRIPS if why == policy.NO_DATA else -1
                    unrolling.why = why
                    self.decide(f"unrolled, because {why}")
                goes_on = trip()
                unrolling.after_trip()


class _NeverStops(BaseException):
    """Its `break` and `return` are all in arms that Python has ruled out."""


@contextlib.contextmanager
def _running(body: Any, groups: Sequence[Sequence[str]], stops: int) -> Iterator[Loop]:
    found = reader()
    loop = Loop(
        Variables(*(variables_of(body, names) for names in groups)), variables_of(body, [EXIT])[0] if stops else None
    )
    if found:
        found.loops += 1
    try:
        yield loop
    finally:
        if found:
            found.loops -= 1


@hook
def for_loop(iterable: Any, body: Any, *facts: Any) -> None:
    """The facts are the names of its `Variables`, and the codes of its jumps, if it has a `break` or a `return`."""
    with _running(body, facts[:-1], facts[-1]) as loop:
        loop.over(reaching.filled(iterable), body)
        if loop.exit and type(iterable) is Items and iterable.is_endless and not facts[-1] & LOOP:
            loop.exit.set(FUNCTION)


@hook
def while_loop(test: Any, body: Any, *facts: Any) -> None:
    with _running(body, facts[:-1], facts[-1]) as loop:
        loop.while_(test, body)
