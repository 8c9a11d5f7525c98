"""`sum`, `min`, `max`, `any`, `all` and `np.array` of a comprehension or of traced items, as loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from fusee.frontend import branches, calls, iterables, proxies
from fusee.frontend.carries import Variables
from fusee.frontend.conversion import hook
from fusee.frontend.kinds import cases_by_kind, kind_of, promoted
from fusee.frontend.lists import TracedList
from fusee.frontend.loops import Loop
from fusee.frontend.reader import current_reader, made, reader
from fusee.frontend.slots import UNSET, Maybe, Variable
from fusee.functions.checks import check
from fusee.functions.ragged import Ragged, capacities, dimension_for, with_dimensions
from fusee.ir import ops
from fusee.ir.graph import Type
from fusee.ir.layout import contiguous
from fusee.tracing import context
from fusee.tracing.cells import Cell
from fusee.tracing.operands import contains_traced, converted, lift
from fusee.tracing.scalars import Scalar, as_size, is_number, replayed
from fusee.tracing.tracer import Tracer, node_of


class Fold:
    """The rewritten comprehension calls these methods."""

    start: Any = UNSET
    array = staticmethod(lambda row: row)

    def numbered(self, iterable: Any) -> Any:
        numbered = iterables.describing(enumerate)(iterable)
        self.count: Any = getattr(numbered, "count", None)
        return numbered

    numbered.takes_items = True  # type: ignore[attr-defined]

    def step(self, total: Any, element: Any, row: Any) -> Any:
        raise NotImplementedError

    def is_settled(self, total: Any) -> branches.Truth:
        return False

    def result(self, total: Any) -> Any:
        return total

    def of_items(self, iterable: Any) -> Any:
        total = Variable("the total", CellType(self.start))
        loop = Loop(Variables([total], [], [], [total]), None)
        loop.over(iterable, lambda element: total.set(self.step(total.get(), element, None)))
        return self.result(total.get())


class _Total(Fold):
    def __init__(self, combine: Callable[[Any, Any], Any], start: Any) -> None:
        self.combine, self.start, self._latest = combine, start, start
        self._plain_terms: list[Any] = []
        self._depth = len(current_reader().blocks)

    def step(self, total: Any, element: Any, row: Any) -> Any:
        result = self.combine(total, element)
        if total is self._latest and type(result) in (int, float) and not current_reader().blocks[self._depth :]:
            self._plain_terms.append(element)
            self._latest = result
        return result

    def result(self, total: Any) -> Any:
        """From Python 3.12, `sum` adds floats more accurately than `+`."""
        return sum(self._plain_terms, self.start) if total is self._latest and self.combine is operator.add else total


class _Search(Fold):
    def __init__(self, wanted: bool) -> None:
        self.start = not wanted

    def step(self, total: Any, element: Any, row: Any) -> Any:
        return (branches.both if self.start else branches.either)(total, lambda: branches.truth(element))

    def is_settled(self, total: Any) -> branches.Truth:
        return branches.negation(total) if self.start else total


class _Extreme(Fold):
    """The total is the best element so far, with its key."""

    def __init__(self, function: Any, key: Any = None, default: Any = UNSET) -> None:
        self.function, self.key, self.default = function, key and calls.callee(key), default

    def step(self, total: Any, element: Any, row: Any) -> Any:
        new = (element, self.key(element)) if self.key else (element,)
        if type(total) is Maybe:
            return branches.choose(total.is_there, lambda: self._better(total.value, new), lambda: new)
        return new if total is UNSET else self._better(total, new)

    def _better(self, best: tuple[Any, ...], new: tuple[Any, ...]) -> Any:
        pair = best[0], new[0]
        if not self.key and Tracer in map(type, pair) and all(map(_is_real_number, pair)) and _are_alike(*pair):
            return (_extreme_of(self.function, *pair),)
        is_better = branches.truth(branches.compare(new[-1], "Lt" if self.function is min else "Gt", best[-1]))
        return branches.choose(is_better, lambda: new, lambda: best)

    def result(self, total: Any) -> Any:
        if type(total) is not Maybe:
            return total[0] if total is not UNSET else self.function([]) if self.default is UNSET else self.default
        if self.default is not UNSET:
            return branches.choose(total.is_there, lambda: total.value[0], lambda: self.default)
        check(total.is_there, f"{self.function.__name__}() of an empty sequence", ValueError)
        return total.value[0]


def _is_real_number(x: Any) -> bool:
    return (not x.ndim if type(x) is Tracer else is_number(x)) and kind_of(x).dtype.kind != "c"


def _are_alike(a: Any, b: Any) -> bool:
    return len({kind.dtype for kind in cases_by_kind(a) | cases_by_kind(b)}) == 1


def _extreme_of(function: Any, first: Any, second: Any) -> Tracer:
    """With no branch, and for ints in the form whose range can be proved."""
    kind = promoted(kind_of(first), kind_of(second))
    a, b = (converted(x, kind.dtype) for x in (first, second))
    if kind.dtype.kind in "iu":
        return kind.stand_in(node_of(np.minimum(a, b) if function is min else np.maximum(a, b)))
    return kind.stand_in(node_of(np.where(b < a if function is min else a < b, b, a)))


class _Rows(Fold):
    """An unrolled loop makes a list. A compiled one writes to an array, which is made once a row's type is known."""

    start = None

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.finish, self.trace = lambda rows: calls.callee(function)(rows, *args, **kwargs), context.current()
        self.rows: list[Any] = []
        self.table: Tracer | None = None

    @property
    def array(self) -> Any:  # type: ignore[override]
        return np.array

    def numbered(self, iterable: Any) -> Any:
        numbered = super().numbered(iterable)
        self.length = dimension_for(np.maximum(self.count, 0)) if type(self.count) is Tracer else None
        return numbered

    numbered.takes_items = True  # type: ignore[attr-defined]

    def step(self, total: Any, element: Any, row: Any) -> Any:
        if type(row) is int:
            self.rows[row:], self.table = [element], None
            return None
        value = lift(element)
        rows = as_size(self.count) if self.length is None else capacities([self.length])[0]
        wanted = Type((rows, *value.shape), value.dtype)
        if self.table is None or Type(self.table.shape, self.table.dtype) != wanted:
            self.table = Tracer(Cell(self.trace, self.trace.graph.add(ops.Empty(wanted))), contiguous(wanted.shape))
        self.table[row] = value
        return None

    def result(self, total: Any) -> Any:
        if self.table is not None and self.length is not None:
            return self.finish(with_dimensions(self.table, [self.length, *self.table.shape[1:]]))
        return self.finish(self.rows if self.table is None else self.table)


def _fold_for(function: Any, *args: Any, **kwargs: Any) -> Fold | None:
    if function is sum or function is math.prod:
        start = kwargs.get("start", args[0] if args else int(function is math.prod))
        return _Total(operator.add if function is sum else operator.mul, start)
    if function is min or function is max:
        return None if args else _Extreme(function, **kwargs)
    return _Search(function is any) if function is any or function is all else None


@hook
def folding(function: Any, loop: Callable[[Fold, Any], Any], plain: Callable[[], Any], has_rows: bool) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        real = proxies.real_of(function)
        is_stack = has_rows and getattr(real, "__module__", "") == "numpy"
        fold = reader() and (_Rows(real, *args, **kwargs) if is_stack else _fold_for(real, *args, **kwargs))
        return fold.result(loop(fold, fold.start)) if fold else calls.call(function, plain(), *args, **kwargs)()

    return call


def _is_pythons(items: list[Any]) -> bool:
    return Scalar in map(type, items) and Tracer not in map(type, items) and all(map(is_number, items))


def _sum(start: Any, *terms: Any) -> Any:
    return sum(terms, start)


def _replacement(function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_extreme = function is min or function is max
        items, *rest = [args] if is_extreme and len(args) > 1 else args or [()]
        items = items if hasattr(items, "__len__") or not is_extreme else made(list(items))
        if function is sum and type(items) in (list, tuple) and not kwargs and _is_pythons([*items, *rest]):
            return replayed(_sum, rest[0] if rest else 0, *items)
        is_traced = type(items) in (Tracer, Ragged, TracedList) or contains_traced(items) or kwargs.get("key")
        fold = _fold_for(function, *rest, **kwargs) if args and is_traced else None
        return fold.of_items(items) if fold else function(items, *rest, **kwargs) if args else function(**kwargs)

    return call


calls.REPLACEMENTS |= {function: _replacement(function) for function in (sum, min, max, any, all)}
