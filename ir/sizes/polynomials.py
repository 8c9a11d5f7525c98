"""Sums of products of numbered symbols, with integer coefficients, in one normal form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # its symbols, in order
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # from the highest degree down to any constant
Range: TypeAlias = tuple[int, int]  # inclusive


def collected(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    return tuple(sorted(kept, key=_rank, reverse=True) if len(kept) > 1 else kept)


def _rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0][::-1]


def scaled(terms: Terms, factor: int) -> Terms:
    return tuple([(monomial, coefficient * factor) for monomial, coefficient in terms]) if factor else ()


def product(a: Terms, b: Terms) -> Terms:
    return collected((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


def primitive(terms: Terms) -> tuple[int, Terms, int]:
    """`scale, core, constant`, where the core has no constant or common factor, and starts with a positive term."""
    constant = 0 if terms[-1][0] else terms[-1][1]
    rest = terms[:-1] if constant else terms
    scale = math.gcd(*[coefficient for _, coefficient in rest]) * (1 if rest[0][1] > 0 else -1)
    return scale, rest if scale == 1 else tuple([(monomial, c // scale) for monomial, c in rest]), constant


def quotient(terms: Terms, divisor: Terms) -> Terms:
    """Of long division, which goes on while the divisor's first term divides one that is left."""
    found: Terms = ()
    while part := next(filter(None, (_term_quotient(term, divisor[0]) for term in terms)), None):
        found = collected(found + part)
        terms = collected(terms + scaled(product(part, divisor), -1))
    return found


def _term_quotient(term: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Terms | None:
    left = list(term[0])
    for symbol in divisor[0]:
        if symbol not in left:
            return None
        left.remove(symbol)
    return None if term[1] % divisor[1] else ((tuple(left), term[1] // divisor[1]),)


def interval(terms: Terms, range_of: Callable[[int], Range]) -> Range:
    lowest = highest = 0
    for monomial, coefficient in terms:
        low = high = coefficient
        for symbol in monomial:
            ends = [a * b for a in (low, high) for b in range_of(symbol)]
            low, high = min(ends), max(ends)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def evaluated(terms: Terms, value_of: Callable[[int], Any]) -> Any:
    total: Any = 0
    for monomial, coefficient in terms:
        total = total + math.prod(map(value_of, monomial), start=coefficient)
    return total


def text(terms: Terms, names: Sequence[str]) -> str:
    """As Python and C both write it."""
    parts = []
    for monomial, coefficient in terms:
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        parts += ["-" if coefficient < 0 else "+", " * ".join([*factors, *(names[symbol] for symbol in monomial)])]
    whole = " ".join(parts).removeprefix("+ ")
    return whole if whole.isidentifier() else f"({whole})"
