"""The stand-in for an int that differs between the calls that one program serves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusee.ir.sizes import polynomials
from fusee.ir.sizes.polynomials import Terms

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object  # or C code would read a value out of it unseen


def _terms_of(x: Any) -> Terms:
    return x.terms if type(x) is Size else (((), int(x)),) if x else ()


def _of_integers(method: Callable[[Size, Any], Any]) -> Any:
    """With any other number it is specialised. An array has a method of its own."""

    @functools.wraps(method)
    def checked(self: Size, other: Any) -> Any:
        kind = type(other)
        if kind is int or kind is bool or (kind is Size and other.facts is self.facts):
            return method(self, other)
        if issubclass(kind, np.integer):
            return method(self, int(other))
        if kind is float and math.isinf(other):
            return getattr(float, method.__name__)(float(self.example), other)
        if kind is float:
            return getattr(float, method.__name__)(float(self), other)
        return NotImplemented

    return checked


class Size(_Integer):
    """A polynomial in a program's symbols, with its value in the call being compiled.

    A comparison gives that call's answer, which is proved or else guarded. Sizes hash by their form, so equal ones of
    different forms are different keys. In text it is a formula, over the symbols' names.
    """

    __slots__ = ("facts", "terms", "example", "_hash")
    __array_priority__ = 50
    facts: Any  # the `Facts` that its symbols belong to
    terms: Terms
    example: int
    _hash: int

    def __init__(self, facts: Any, terms: Terms, example: int) -> None:
        self.facts, self.terms, self.example, self._hash = facts, terms, example, hash((id(facts), terms))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # what isinstance sees

    def _like(self, terms: Terms, example: int) -> Any:
        return Size(self.facts, terms, example) if terms and terms[0][0] else example

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self.facts.text_of(self)

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> Size:
        return self

    def __index__(self) -> int:
        """The program will serve only calls in which it is the same."""
        self.facts.is_zero(self - self.example)
        return self.example

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    shape, ndim, size = (), 0, 1  # or `np.shape` and its kin would ask for its value

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return not self.facts.is_zero(self)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    @_of_integers
    def __add__(self, other: Any) -> Any:
        if type(other) is int and not other:
            return self
        return self._like(polynomials.collected(self.terms + _terms_of(other)), self.example + example(other))

    @_of_integers
    def __mul__(self, other: Any) -> Any:
        if type(other) is Size:
            return self._like(polynomials.product(self.terms, other.terms), self.example * other.example)
        return self if other == 1 else self._like(polynomials.scaled(self.terms, other), self.example * other)

    __radd__, __rmul__ = __add__, __mul__

    @_of_integers
    def __sub__(self, other: Any) -> Any:
        return self + -other

    @_of_integers
    def __rsub__(self, other: Any) -> Any:
        return -self + other

    @_of_integers
    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self.facts, self, other)

    @_of_integers
    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(self.facts, other, self)

    @_of_integers
    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    @_of_integers
    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, power: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * power) if type(power) is int and power >= 0 else int(self) ** power

    @_of_integers
    def __truediv__(self, other: Any) -> Any:
        return int(self) / int(other)

    @_of_integers
    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    @_of_integers
    def __eq__(self, other: Any) -> bool:
        return self.facts.is_zero(self - other)

    @_of_integers
    def __ge__(self, other: Any) -> bool:
        return self.facts.is_natural(self - other)

    @_of_integers
    def __gt__(self, other: Any) -> bool:
        return self.facts.is_natural(self - (other + 1))

    @_of_integers
    def __le__(self, other: Any) -> bool:
        return not self > other

    @_of_integers
    def __lt__(self, other: Any) -> bool:
        return not self >= other


def example(x: Any) -> Any:
    """Its value in the call being compiled. Nothing that the program computes may depend on that."""
    return x.example if type(x) is Size else x


def _quotient(facts: Any, dividend: Any, divisor: Any) -> Any:
    """The part that divides exactly is taken out, so that equal quotients mostly have one form."""
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    if divisor < 0:
        return -dividend // -divisor
    if type(dividend) is Size and dividend.terms[0][1] < 0:
        return -((divisor - 1 - dividend) // divisor) if type(divisor) is int else _rest(facts, dividend, divisor)
    whole = facts.size(polynomials.quotient(_terms_of(dividend), _terms_of(divisor)))
    rest = dividend - whole * divisor
    if type(divisor) is not int:
        return whole + _rest(facts, rest, divisor)
    if type(rest) is int:
        return whole + rest // divisor
    scale, _, constant = polynomials.primitive(rest.terms)
    common = math.gcd(scale, divisor)
    lowered = (
        (rest - constant) // common + constant % divisor // common
        if common > 1
        else rest - constant // divisor * divisor
    )
    return whole + constant // divisor + facts.quotient(lowered, divisor // common)


def _rest(facts: Any, dividend: Any, divisor: Size) -> Any:
    times = example(dividend) // divisor.example
    left = dividend - times * divisor
    return times if facts.proves(left) and facts.proves(divisor - 1 - left) else facts.quotient(dividend, divisor)
