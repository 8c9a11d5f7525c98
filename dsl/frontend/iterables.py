"""What a `for` goes over, as a number of items and a way to make any one of them, from a traced position."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusee.frontend import calls, proxies, reaching, stores
from fusee.frontend.conversion import hook
from fusee.frontend.lists import TracedList
from fusee.frontend.reader import made, reader
from fusee.functions.checks import check
from fusee.functions.ragged import Ragged
from fusee.tracing.methods import Flat
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar, for_user, replayed
from fusee.tracing.tracer import Tracer, integer_case, known_value, weak

LONG_LIST = 64  # numbers: a longer list or tuple is gone over like an array
NO_END = 2**62


def plus(a: Any, b: Any, sign: int = 1) -> Any:
    """For positions, which can't overflow, and so need no check."""
    if type(b) is int and not b:
        return a
    if Tracer in (type(a), type(b)):
        return weak(np.add(a, b) if sign > 0 else np.subtract(a, b))
    return a + b if sign > 0 else a - b


class Items:
    """There are `stop - start` of them, or none. Either may be traced."""

    def __init__(self, start: Any, stop: Any, item: Callable[[Any], Any]) -> None:
        self.start, self.stop, self.item = start, stop, item  # which takes a position, from 0

    @property
    def count(self) -> Any:
        return plus(self.stop, self.start, -1)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))

    @property
    def is_open(self) -> bool:
        """Whether the count comes from an argument, so that unrolling would specialise on that."""
        return type(self.count) is Scalar

    @property
    def is_endless(self) -> bool:
        return self.stop is NO_END


class Grid:
    """The items of nested loops."""

    def __init__(self, axes: Sequence[Any], item: Callable[[tuple[Any, ...]], Any] = tuple) -> None:
        self.axes, self.item = axes, item

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, itertools.product(*self.axes))

    def flattened(self) -> Items | None:
        axes = [each for each in map(items_of, self.axes) if each and type(each.count) is int]
        if len(axes) < len(self.axes):
            return None
        counts = [max(each.count, 0) for each in axes]
        steps = [max(math.prod(counts[number + 1 :]), 1) for number in range(len(axes))]
        return Items(
            0,
            math.prod(counts),
            lambda n: self.item(
                tuple(x.item(n // step % max(count, 1)) for x, step, count in zip(axes, steps, counts))
            ),
        )


def items_of(thing: Any, however_short: bool = False) -> Items | None:
    kind = type(thing)
    if kind is Items or kind is Grid:
        return thing if kind is Items else thing.flattened()
    if kind is range:
        return _range(thing.start, thing.stop, thing.step)
    if kind is TracedList:
        return Items(0, thing.length(), thing.__getitem__)
    if kind is Flat:
        return Items(0, for_user(thing.base.size), thing.__getitem__)
    is_array = kind in (Tracer, Ragged) or (kind is np.ndarray and thing.dtype.kind in "biufc")
    is_table = kind in (list, tuple) and (
        however_short or (len(thing) > LONG_LIST and not getattr(thing[0], "ndim", 0))
    )
    if (is_array and thing.ndim) or is_table:
        return Items(0, for_user(thing.shape[0]) if is_array else len(thing), stores.indexed(thing).__getitem__)
    return None


def _bound(x: Any) -> Any:
    x = integer_case(x, TypeError("'float' object cannot be interpreted as an integer"))
    if type(x) is Scalar:
        return x if x.__class__ is int else replayed(operator.index, x)
    if type(x) is not Tracer or x.ndim or x.dtype.kind not in "iub":
        return operator.index(x)
    known = known_value(x)
    return weak(x.astype(np.int64)) if known is None else int(known)


def _range(*bounds: Any) -> Items:
    if not 0 < len(bounds) < 4:
        range(*bounds)  # Python's error
    start, stop, step = map(_bound, (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    if type(step) is Tracer:
        check(lift(step != 0), "range() arg 3 must not be zero", ValueError)
    elif not step:
        raise ValueError("range() arg 3 must not be zero")
    if type(step) is int and abs(step) == 1:
        return (
            Items(start, stop, lambda n: plus(n, start))
            if step == 1
            else Items(stop, start, lambda n: plus(start, n, -1))
        )
    is_forward = type(step) is int and step > 0
    count = (stop - start + step - 1) // step if is_forward else -((start - stop) // step)
    return Items(0, count, lambda n: plus(start, weak(np.multiply(n, step)) if type(n) is Tracer else n * step))


def _count(start: Any = 0, step: Any = 1) -> Items | None:
    is_of_ints = isinstance(start, int) and isinstance(step, int)
    return Items(0, NO_END, lambda n: start + n * step) if is_of_ints else None


def _enumerate(iterable: Any, start: Any = 0) -> Items | None:
    items = items_of(iterable)
    return items and Items(items.start, items.stop, lambda n: (n + start, items.item(n)))


def _smaller(a: Any, b: Any) -> Any:
    return weak(np.minimum(a, b)) if Tracer in (type(a), type(b)) else replayed(min, a, b)


def _zip(*iterables: Any, strict: bool = False) -> Items | None:
    if not any(map(items_of, iterables)):
        return None
    columns = [each for iterable in iterables if (each := items_of(iterable, however_short=True))]
    counts = [each.count for each in columns]
    if len(columns) < len(iterables) or (strict and not all(type(n) is not Tracer and n == counts[0] for n in counts)):
        return None
    return Items(0, functools.reduce(_smaller, counts), lambda n: tuple(each.item(n) for each in columns))


def _reversed(sequence: Any) -> Items | None:
    items = items_of(sequence)
    return items and Items(items.start, items.stop, lambda n: items.item(items.count - 1 - n))


def _ndindex(*shape: Any) -> Grid:
    return Grid([_range(extent) for extent in (shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)])


def _ndenumerate(array: Any) -> Grid | None:
    if type(array) not in (Tracer, Ragged, np.ndarray):
        return None
    return Grid(_ndindex(for_user(array.shape)).axes, lambda index: (index, stores.indexed(array)[index]))


def _product(*iterables: Any, repeat: int = 1) -> Grid:
    """Python takes all the items first."""
    axes = [
        x if type(x) in (Items, range) else x.copy() if type(x) is Tracer and x.ndim == 1 else tuple(x)
        for x in iterables
    ]
    return Grid(axes * repeat)


_DESCRIPTIONS: dict[Any, Callable[..., Any]] = {range: _range, enumerate: _enumerate, zip: _zip, reversed: _reversed}
_DESCRIPTIONS |= {np.ndindex: _ndindex, np.ndenumerate: _ndenumerate, itertools.product: _product}
_DESCRIPTIONS |= {itertools.count: _count}


def _listed(items: Items | Grid) -> Any:
    return made(iter(items) if type(items) is Items and items.is_endless else list(items))


@hook
def describing(function: Any, is_lent: bool = False) -> Callable[..., Any]:
    """With `is_lent`, its items go straight to the loop's variables, so they may be mirrors that aren't open."""
    is_prange = getattr(function, "__name__", "") == "prange" and function.__module__.startswith("numba")
    real = range if is_prange else proxies.real_of(function)
    describe = _DESCRIPTIONS.get(real) if isinstance(real, type) and reader() else None

    def call(*args: Any, **kwargs: Any) -> Any:
        passes_items = is_lent and describe and real in (enumerate, zip, reversed)
        if describe:
            args = tuple(map(reaching.filled if passes_items else reaching.used, args))
        if describe and (found := describe(*args, **kwargs)):
            return found
        if getattr(function, "takes_items", False):
            return function(*args)
        plain = [_listed(x) if type(x) in (Items, Grid) else x for x in args]
        return (calls.callee(function)(*plain, **kwargs)) if passes_items else calls.call(function, *plain, **kwargs)()

    return call
