"""Gives sizes their values in one call."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fusee.ir.sizes import polynomials
from fusee.ir.sizes.facts import Facts
from fusee.ir.sizes.size import Size

MOST_REMEMBERED = 1024  # combinations of sizes, for one program
Resolve: TypeAlias = Callable[[Any], Any]


class Values:
    """Of all sizes, given those of the symbols that are read. They may be any things that have arithmetic."""

    def __init__(self, facts: Facts, read: Mapping[int, Any], call: Callable[..., Any] = lambda f, *x: f(*x)) -> None:
        self.facts, self._known, self._call = facts, dict(read), call
        self._lasting: dict[int, tuple[Any, Any]] = {}

    def of_symbol(self, number: int) -> Any:
        if number not in self._known:
            _, function, operands = self.facts.symbols[number]
            if function is None:
                raise KeyError(number)
            self._known[number] = self._call(function, *map(self, operands))
        return self._known[number]

    def __call__(self, thing: Any) -> Any:
        """The same, with a value for each size in it. It looks into tuples, lists, text and records."""
        kind = type(thing)
        if kind is Size:
            return polynomials.evaluated(thing.terms, self.of_symbol)
        if kind is str:
            return self.facts.filled(thing, self)
        if issubclass(kind, (tuple, list)):
            return getattr(kind, "_make", kind)(map(self, thing))
        if dataclasses.is_dataclass(kind) and (kind.__eq__ is not object.__eq__ or kind.__dataclass_params__.frozen):  # type: ignore[attr-defined]
            return dataclasses.replace(
                thing, **{f.name: self(getattr(thing, f.name)) for f in dataclasses.fields(thing)}
            )
        return thing

    def of_lasting(self, thing: Any) -> Any:
        """For what the program holds, and each call asks about."""
        if id(thing) not in self._lasting:
            self._lasting[id(thing)] = thing, self(thing)
        return self._lasting[id(thing)][1]


def unchanged(thing: Any) -> Any:
    """In place of `Values`, for a program with no symbols."""
    return thing


def evaluator(facts: Facts, given: Sequence[Any], wanted: Sequence[Any], finish: Callable[..., Any]) -> Any:
    """A function of things like those `given`, each a size or a tuple. It gives None if a guard fails.

    Otherwise it gives `finish` of the values of those `wanted`. A symbol that is read must stand alone in one given.
    """
    parameters = [f"given{number}" for number in range(len(given))]
    places: dict[str, str] = {}
    for name, each in zip(parameters, given):
        for position, size in enumerate(each if type(each) is tuple else [each]):
            places.setdefault(repr(size), f"{name}[{position}]" if type(each) is tuple else f"int({name})")
    guarded = [*map(facts.size, [*facts.guards, *facts.nonzero])]
    first = facts.symbols_behind([guarded, given])
    later = sorted(set(facts.symbols_behind(wanted)).difference(first))
    tests = [f"{name} == {each!r}" for name, each in zip(parameters, given)]
    tests += [_within(facts.size(core), *bounds) for core, bounds in facts.guards.items()]
    tests += [repr(facts.size(terms)) for terms in facts.nonzero]

    def definition(number: int) -> str:
        name, (_, function, operands) = facts.names[number], facts.symbols[number]
        return f"{name} = " + (f"function{number}({', '.join(map(repr, operands))})" if function else places[name])

    lines = [f"def evaluate({', '.join(parameters)}):", "    try:", *(f"        {definition(n)}" for n in first)]
    lines += ["    except ArithmeticError: return None", f"    if not ({' and '.join(tests)}): return None"]
    lines += [*(f"    {definition(n)}" for n in later), f"    return finish({', '.join(map(repr, wanted))})"]
    names = {f"function{number}": symbol.function for number, symbol in enumerate(facts.symbols)}
    exec("\n".join(lines), scope := dict[str, Any](names, finish=finish))
    return functools.lru_cache(MOST_REMEMBERED)(scope.pop("evaluate"))


def _within(size: Size, least: float, most: float) -> str:
    return " <= ".join(
        [*([] if math.isinf(least) else [str(least)]), repr(size), *([] if math.isinf(most) else [str(most)])]
    )
