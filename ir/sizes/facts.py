"""One program's symbols, and what has been assumed about them. It serves the calls in which all of that holds."""

from __future__ import annotations

import contextvars
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fusee.ir.sizes import polynomials
from fusee.ir.sizes.polynomials import Range, Terms
from fusee.ir.sizes.size import Size, example
from fusee.ir.source import Line, user_line

LARGEST = 2**48
SPREAD = 8  # a program that is tuned for a size serves those within this factor of it
SMALL, LARGE = 64, 1 << 20  # tuning tells no sizes apart below the first, or above the second
is_tuning = contextvars.ContextVar("is_tuning", default=False)  # see `sizes.tuning`
_NAME = re.compile(r"\bsize(\d+)\b")


def name_of(symbol: int) -> str:
    return f"size{symbol}"


def symbols_in(source: str) -> list[int]:
    """Those that some generated code needs as arguments."""
    return sorted({int(number) for number in _NAME.findall(source)})


class Symbol(NamedTuple):
    """It is read from the call, or else it is a function of earlier ones."""

    example: int
    function: Callable[..., int] | None = None
    operands: Sequence[Any] = ()


class Equation(NamedTuple):
    zero: Size
    line: Line | None  # that assumed it


class Facts:
    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.names: list[str] = []
        self.guards: dict[Terms, tuple[float, float]] = {}  # the range that each must lie in
        self.nonzero: dict[Terms, None] = {}  # more guards
        self.equations: list[Equation] = []  # the guards that leave no choice
        self._ranges: dict[Terms, Range] = {}
        self._computed: dict[object, Size] = {}
        self._near: set[Terms] = set()
        self._shown: dict[str, Size] = {}

    def size(self, terms: Terms) -> Any:
        value = polynomials.evaluated(terms, lambda symbol: self.symbols[symbol].example)
        return Size(self, terms, value) if terms and terms[0][0] else value

    def symbol(self, number: int) -> Size:
        return Size(self, (((number,), 1),), self.symbols[number].example)

    def _add(self, symbol: Symbol, bounds: Range) -> Size:
        self.names.append(name_of(len(self.symbols)))
        self.symbols.append(symbol)
        size = self.symbol(len(self.symbols) - 1)
        self._ranges[size.terms] = bounds
        return size

    def read(self, value: int, least: int) -> Size:
        size = self._add(Symbol(value), (least, LARGEST))
        self.guards[size.terms] = least, LARGEST
        return size

    def computed(self, function: Callable[..., int], operands: Sequence[Any], bounds: Range) -> Size:
        key = function, *(x.terms if type(x) is Size else x for x in operands)
        if key not in self._computed:
            self._computed[key] = self._add(Symbol(function(*map(example, operands)), function, operands), bounds)
        return self._computed[key]

    def quotient(self, dividend: Any, divisor: Any) -> Size:
        """The divisor is positive."""
        ends = [a // max(b, 1) for a in self.range_of(dividend) for b in self.range_of(divisor)]
        result = self.computed(operator.floordiv, (dividend, divisor), (min(ends), max(ends)))
        self.learn(rest := dividend - result * divisor)
        self.learn(divisor - 1 - rest)
        return result

    # Ranges

    def range_of(self, x: Any) -> Range:
        if type(x) is not Size:
            return x, x
        scale, core, constant = polynomials.primitive(x.terms)
        low, high = self._range_of_core(core)
        return (scale * low + constant, scale * high + constant)[:: 1 if scale > 0 else -1]  # type: ignore[return-value]

    def _range_of_core(self, core: Terms) -> Range:
        if len(core) == 1 and len(core[0][0]) == 1:
            return self._ranges[core]
        low, high = polynomials.interval(core, self._range_of_symbol)
        known = self._ranges.get(core, (low, high))
        return max(low, known[0]), min(high, known[1])

    def _range_of_symbol(self, number: int) -> Range:
        return self._ranges[((number,), 1),]

    def proves(self, x: Any) -> bool:
        """Whether it is never negative."""
        if self.range_of(x)[0] >= 0 or example(x) < 0:
            return bool(example(x) >= 0)
        from_least = polynomials.evaluated(x.terms, lambda n: self.symbol(n) + self._range_of_symbol(n)[0])
        return all(coefficient > 0 for _, coefficient in from_least.terms)

    def learn(self, x: Any, is_guard: bool = False) -> None:
        """That it isn't negative."""
        if type(x) is not Size:
            return
        scale, core, constant = polynomials.primitive(x.terms)
        least, most = (-(constant // scale), math.inf) if scale > 0 else (-math.inf, constant // -scale)
        low, high = self._range_of_core(core)
        self._ranges[core] = int(max(low, least)), int(min(high, most))
        if is_guard:
            before = self.guards.get(core, (least, most))
            self.guards[core] = max(before[0], least), min(before[1], most)

    # Questions, whose answers hold from then on

    def is_natural(self, x: Any) -> bool:
        answer = bool(example(x) >= 0)
        if type(x) is Size and is_tuning.get():
            self.keep_near_example(x)
        elif type(x) is Size:
            self._require(x if answer else -1 - x)
        return answer

    def _require(self, x: Any) -> None:
        if not self.proves(x):
            self.learn(x, is_guard=True)

    def is_zero(self, x: Any) -> bool:
        if type(x) is not Size:
            return not x
        if is_tuning.get():
            self.keep_near_example(x)
            return not x.example
        if x.example:
            scale, _, constant = polynomials.primitive(x.terms)
            if constant % scale == 0 and not self.proves(x - 1 if x.example > 0 else -1 - x):
                self.nonzero[x.terms] = None
            return False
        if all(x.terms != known.terms for known, _ in self.equations):
            self.equations.append(Equation(x, user_line()))
        return self.is_natural(x) and self.is_natural(-x)

    def keep_near_example(self, x: Any) -> None:
        for number in [] if x.terms in self._near else self.symbols_behind([x]):
            value, function, operands = self.symbols[number]
            if function is None:
                self._require(self.symbol(number) - (min(value, LARGE) // SPREAD if value > SMALL else 0))
                self._require((max(SMALL, value * SPREAD) if value < LARGE else LARGEST) - self.symbol(number))
            elif function in (operator.floordiv, min, max):
                ends = [function(a, b or 1) for a in self.range_of(operands[0]) for b in self.range_of(operands[1])]
                self.learn(self.symbol(number) - min(*ends, 0))
                self.learn(max(ends) - self.symbol(number))
        self._near.add(x.terms)

    @property
    def read_symbols(self) -> list[int]:
        return [number for number, symbol in enumerate(self.symbols) if symbol.function is None]

    def symbols_behind(self, sizes: Iterable[Any]) -> list[int]:
        found, pending = set[int](), list(sizes)
        while pending:
            x = pending.pop()
            pending += x if isinstance(x, (tuple, list)) else ()
            for number in {n for monomial, _ in x.terms for n in monomial} - found if type(x) is Size else ():
                found.add(number)
                pending += self.symbols[number].operands
        return sorted(found)

    # Text

    def text_of(self, size: Size) -> str:
        self._shown[text := polynomials.text(size.terms, self.names)] = size
        return text

    def filled(self, message: str, value_of: Callable[[Size], int]) -> str:
        for text in sorted(self._shown, key=len, reverse=True) if _NAME.search(message) else ():
            if text in message:
                message = message.replace(text, str(value_of(self._shown[text])))
        return message
