"""Index algebra: affine forms with floor division, remainder and known ranges.

An `Index` is a constant plus integer multiples of atoms. Every constructor simplifies, so two
indices that address the same element usually compare equal. The operand of a `Div` or a `Mod` is
never negative, which lets a backend print them with C's truncating operators.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from fusee.ir import sizes

FIRST_INNER = 100  # axes from this number on belong to one expression, and not to a kernel


class Atom:
    """A variable with an inclusive range. `key` identifies it and orders it among other atoms."""

    __slots__ = ("key", "lo", "hi", "_hash")

    def __init__(self, key: tuple[Any, ...], lo: int, hi: int) -> None:
        self.key, self.lo, self.hi, self._hash = key, lo, hi, hash(key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self._hash == other._hash and self.key == other.key)

    def __hash__(self) -> int:
        return self._hash

    @property
    def index(self) -> Index:
        return Index((), self.lo) if self.lo == self.hi else Index(((self, 1),), 0)


class Axis(Atom):
    """A loop variable that runs from `lo` to `hi`."""

    __slots__ = ("number", "reduced")

    def __init__(self, number: int, extent: int, reduced: bool = False, start: int = 0) -> None:
        super().__init__((0, number, reduced, start, extent), start, start + extent - 1)
        self.number, self.reduced = number, reduced

    @property
    def bit(self) -> int:
        """This axis in a set of axes held as a bit mask. Reduced axes have the odd bits."""
        return 1 << (2 * self.number + self.reduced)

    @property
    def extent(self) -> int:
        return self.hi - self.lo + 1

    def __repr__(self) -> str:
        if self.number >= FIRST_INNER:
            return f"k{self.number - FIRST_INNER}"
        return f"{'r' if self.reduced else 'i'}{self.number}"


class Div(Atom):
    __slots__ = ("operand", "divisor")

    def __init__(self, operand: Index, divisor: int) -> None:
        super().__init__((1, divisor, operand.key), operand.lo // divisor, operand.hi // divisor)
        self.operand, self.divisor = operand, divisor

    def __repr__(self) -> str:
        return f"(({self.operand}) // {self.divisor})"


class Mod(Atom):
    __slots__ = ("operand", "divisor")

    def __init__(self, operand: Index, divisor: int) -> None:
        super().__init__((2, divisor, operand.key), 0, divisor - 1)
        self.operand, self.divisor = operand, divisor

    def __repr__(self) -> str:
        return f"(({self.operand}) % {self.divisor})"


class Index:
    __slots__ = ("terms", "offset", "lo", "hi", "key", "_hash")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], offset: int) -> None:
        lo = hi = offset
        for atom, scale in terms:
            lo += scale * (atom.lo if scale > 0 else atom.hi)
            hi += scale * (atom.hi if scale > 0 else atom.lo)
        self.terms, self.offset, self.lo, self.hi = terms, offset, lo, hi
        self.key = (offset, tuple([(atom.key, scale) for atom, scale in terms]))
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Index) and self._hash == other._hash and self.key == other.key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        parts = [f"{scale} * {atom}" if not sizes.always_equal(scale, 1) else repr(atom) for atom, scale in self.terms]
        return " + ".join(
            [*parts, str(self.offset)]
            if sizes.example(self.offset) or sizes.is_open(self.offset) or not parts
            else parts
        )

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other) if other else self
        return linear([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return linear([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.hi < divisor:
            return whole
        common, coarse, _ = rest._factor(divisor)
        if common > 1:
            return whole + coarse // (divisor // common)
        if len(rest.terms) == 1 and rest.terms[0][1] == 1:
            atom = rest.terms[0][0]
            if isinstance(atom, Div):
                return whole + (atom.operand + rest.offset * atom.divisor) // (atom.divisor * divisor)
            if _wraps_at_multiple(atom, divisor) and not rest.offset:
                return whole + (atom.operand // divisor) % (atom.divisor // divisor)
        return whole + Div(rest, divisor).index

    def __mod__(self, divisor: int) -> Index:
        if any(_wraps_at_multiple(atom, divisor) for atom, _ in self.terms):
            parts = [
                (atom.operand if _wraps_at_multiple(atom, divisor) else atom.index, scale) for atom, scale in self.terms
            ]
            return _sum(parts, self.offset) % divisor
        rest = self._split(divisor)[1]
        if rest.hi < divisor:
            return rest
        common, coarse, fine = rest._factor(divisor)
        if common > 1:
            return (coarse % (divisor // common)) * common + fine
        return Mod(rest, divisor).index

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole, rest` such that self = whole * divisor + rest, and rest starts in [0, divisor)."""
        whole, rest = [], []
        for atom, scale in self.terms:
            times = sizes.whole_times(scale, divisor)
            if times:
                whole.append((atom, times))
            if scale != times * divisor:
                rest.append((atom, scale - times * divisor))
        remainder = Index(tuple(rest), self.offset)
        carried = remainder.lo // divisor
        return Index(tuple(whole), carried), remainder - carried * divisor

    def _factor(self, divisor: int) -> tuple[int, Index, Index]:
        """The largest factor f of `divisor` with self = f * coarse + fine and 0 <= fine < f."""
        for factor in sorted({sizes.common_factor(scale, divisor) for _, scale in self.terms}, reverse=True):
            if factor > 1:
                coarse, fine = self._split(factor)
                if fine.hi < factor:
                    return factor, coarse, fine
        return 1, self, ZERO

    def with_same_sign(self) -> Index:
        """A simpler index that is negative exactly where this one is."""
        factor, coarse, _ = self._factor(0)
        return coarse.with_same_sign() if factor > 1 else self

    @property
    def is_affine(self) -> bool:
        return not any(isinstance(atom, (Div, Mod)) for atom, _ in self.terms)

    def stride(self, atom: Atom) -> int:
        return next((scale for other, scale in self.terms if other == atom), 0)

    def nested(self) -> Iterator[Index]:
        """This index and the operands of all the divisions within it."""
        yield self
        for atom, _ in self.terms:
            if isinstance(atom, (Div, Mod)):
                yield from atom.operand.nested()

    def variables(self) -> list[Atom]:
        return [atom for part in self.nested() for atom, _ in part.terms if not isinstance(atom, (Div, Mod))]

    def substitute(self, replace: Callable[[Atom], Index | None]) -> Index:
        """Replaces each variable for which `replace` gives an index."""
        parts, changed = [], False
        for atom, scale in self.terms:
            if isinstance(atom, (Div, Mod)):
                operand = atom.operand.substitute(replace)
                new = None
                if operand is not atom.operand:
                    new = operand // atom.divisor if isinstance(atom, Div) else operand % atom.divisor
            else:
                new = replace(atom)
            changed |= new is not None
            parts.append((atom.index if new is None else new, scale))
        return linear(parts, self.offset) if changed else self


ZERO = Index((), 0)


def _wraps_at_multiple(atom: Atom, divisor: int) -> TypeGuard[Mod]:
    return isinstance(atom, Mod) and sizes.always_divides(divisor, atom.divisor)


def _sum(parts: Iterable[tuple[Index, int]], offset: int) -> Index:
    scales: dict[Atom, int] = {}
    for index, factor in parts:
        offset += index.offset * factor
        for atom, scale in index.terms:
            scales[atom] = scales.get(atom, 0) + scale * factor
    terms = [term for term in scales.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: term[0].key)
    return Index(tuple(terms), offset)


def linear(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of `index * factor` over `parts`, plus `offset`."""
    total = _sum(parts, offset)
    return total if len(total.terms) < 2 or total.is_affine else _recombine(total)


def _recombine(index: Index) -> Index:
    """Undoes a split into quotient and remainder: n * (x // n) + x % n is x."""
    for atom, scale in index.terms:
        if isinstance(atom, Mod):
            quotient = atom.operand // atom.divisor
            above = [
                (other, times)
                for other, times in index.terms
                if times == scale * atom.divisor and isinstance(other, (Div, Mod))
            ]
            for other, times in above:
                if other.index == quotient:
                    merged = atom.operand
                elif isinstance(other, Mod):
                    whole = other.operand - quotient
                    merged = _sum([(whole, atom.divisor), (atom.operand, 1)], 0) % (atom.divisor * other.divisor)
                else:
                    continue
                candidate = _sum([(index, 1), (atom.index, -scale), (other.index, -times), (merged, scale)], 0)
                if _divisions(candidate) < _divisions(index):
                    return _recombine(candidate)
    return index


def _divisions(index: Index) -> int:
    return sum(1 for _ in index.nested())


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position of an element in C order."""
    return linear(zip(coordinates, c_strides(shape)))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of the element at `position`, which must lie within `shape`."""
    coordinates, outermost = [], True
    for extent, stride in zip(shape, c_strides(shape)):
        if extent == 1:
            coordinates.append(ZERO)
        else:
            coordinates.append(position // stride if outermost else position // stride % extent)
            outermost = False
    return tuple(coordinates)


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def disjoint(a: Index, b: Index) -> bool:
    """True only if no values of the variables, chosen apart for each, make `a` and `b` equal."""
    if a.hi < b.lo or b.hi < a.lo:
        return True
    for period in {abs(scale) for _, scale in a.terms + b.terms} - {1}:
        first, second = a._split(period)[1], b._split(period)[1]
        if max(first.hi, second.hi) < period and (first.hi < second.lo or second.hi < first.lo):
            return True
    return False
