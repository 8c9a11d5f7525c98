"""What can be proved about a graph's int64 scalars.

Each has a form: an `Index` over symbols, which stand for whatever isn't a sum of multiples. A symbol has a range, and
may have bounds that are forms over earlier symbols, as a loop's counter has its trip count. Putting each symbol's
bound in its place, the latest first, bounds a form. That is how `j < n` follows for j in range(i + 1, n).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusee.ir import dtypes, ops
from fusee.ir.dtypes import I64
from fusee.ir.graph import Node
from fusee.ir.index import ZERO, Atom, Index, linear
from fusee.ir.sizes import example, largest, smallest

LEAST, MOST = dtypes.limits(I64)
MOST_DEPTH = 48  # operations: a longer chain is a symbol
MOST_STEPS = 256  # in bounding one form
_serials = itertools.count()


class Bounds(NamedTuple):
    forms: Sequence[Index] = ()
    each_holds: bool = True  # otherwise only one of them need


class Symbol(Atom):
    __slots__ = ("lower", "upper", "node", "example")

    def __init__(self, lo: int, hi: int, node: Node | None = None, example: int | None = None) -> None:
        super().__init__((4, next(_serials)), lo, hi)
        self.lower = self.upper = Bounds()
        self.node = node
        self.example = example  # for a parameter, its value in the call being traced

    def __repr__(self) -> str:
        return f"s{self.key[1]}"


def symbols_of(form: Index) -> list[tuple[Symbol, int]]:
    return [(atom, scale) for atom, scale in form.terms if isinstance(atom, Symbol)]


def _fits(form: Index) -> bool:
    """If not, the integer may have wrapped around, and comparing it isn't comparing its form."""
    return LEAST <= form.lo and form.hi <= MOST


class Integers:
    def __init__(
        self, origins: Mapping[Node, Node], parameter: Callable[[Node], Symbol | None] = lambda _: None
    ) -> None:
        """`origins` gives the outer value of a region's input, if it is the same for the whole run of the region."""
        self._origins, self._parameter = origins, parameter
        self._forms: dict[Node, Index] = {}
        self._symbols: dict[object, Index] = {}
        self._numbers: dict[object, int] = {}
        self._number_of: dict[Node, int] = {}

    def declare_counter(self, node: Node, most: int, count: Index | None = None) -> Symbol:
        counter = Symbol(0, largest(most - 1, 1), node)
        counter.upper = Bounds([ZERO + (most - 1), *([] if count is None else [count - 1])])
        self._forms[node] = counter.index
        return counter

    def form(self, node: Node, depth: int = 0) -> Index:
        if node not in self._forms:
            form = self._derived(node, depth + 1) if depth < MOST_DEPTH else None
            self._forms[node] = self._opaque(node) if form is None else form
        return self._forms[node]

    def comparable(self, node: Node, depth: int = 0) -> Index:
        """A form that equals the integer itself, and not only up to wrapping around."""
        form = self.form(node, depth)
        return form if _fits(form) else self._symbol(form, lambda: Symbol(LEAST, MOST, node))

    def _symbol(self, key: object, make: Callable[[], Symbol]) -> Index:
        if key not in self._symbols:
            self._symbols[key] = make().index
        return self._symbols[key]

    def _opaque(self, node: Node) -> Index:
        source = node.inputs[0].dtype if isinstance(node.op, ops.Cast) and not node.op.bits else I64
        lo, hi = dtypes.limits(source if source.kind in "biu" and source.itemsize < I64.itemsize else I64)
        return self._symbol(self._number(node), lambda: Symbol(int(lo), int(hi), node))

    def are_alike(self, a: Node, b: Node) -> bool:
        """Whether two values of any type are computed alike."""
        return self._number(a) == self._number(b)

    def _number(self, node: Node, depth: int = 0) -> int:
        """The same for values that are computed alike."""
        if node not in self._number_of:
            key: object = node
            if depth < MOST_DEPTH and (source := self._passed_on(node)):
                self._number_of[node] = self._number(source, depth + 1)
                return self._number_of[node]
            if depth < MOST_DEPTH and node.op.pure and not node.op.overwrites:
                key = node.op, *(self._number(x, depth + 1) for x in node.inputs)
            self._number_of[node] = self._numbers.setdefault(key, len(self._numbers))
        return self._number_of[node]

    def _passed_on(self, node: Node) -> Node | None:
        if isinstance(node.op, (ops.Copy, ops.InRange)):
            return node.inputs[0]
        return self._origins.get(node)

    def _derived(self, node: Node, depth: int) -> Index | None:
        if source := self._passed_on(node):
            return self.form(source, depth)
        match node.op:
            case ops.Constant() if node.size == 1:
                return ZERO + int(node.op.value.flat[0])
            case ops.Extent(size):
                return ZERO + size
            case ops.View() if node.inputs[0].size == 1:
                return self.form(node.inputs[0], depth)
            case ops.Parameter():
                if node.op not in self._symbols and (symbol := self._parameter(node)):
                    self._symbols[node.op] = symbol.index
                return self._symbols.get(node.op)
            case ops.Elementwise(function) if node.size == 1:
                operands = [x for x in node.inputs if x.dtype == I64]
                return self._sum(function.name, operands, depth) or self._bounded(node, function.name, operands, depth)
        return None

    def _sum(self, name: str, operands: Sequence[Node], depth: int) -> Index | None:
        if name not in ("add", "subtract", "negative", "multiply"):
            return None
        a, b = self.form(operands[0], depth), self.form(operands[-1], depth)
        if name == "multiply":
            return a * b.offset if not b.terms else b * a.offset if not a.terms else None
        return a * -1 if name == "negative" else a + b if name == "add" else a - b

    def _bounded(self, node: Node, name: str, operands: Sequence[Node], depth: int) -> Index | None:
        forms = [self.comparable(x, depth) for x in operands]
        if not forms or (found := _range_of(name, forms[0], forms[-1])) is None:
            return None

        def make() -> Symbol:
            symbol = Symbol(*found, node)
            if name in ("minimum", "maximum", "where"):
                symbol.lower, symbol.upper = Bounds(forms, name == "maximum"), Bounds(forms, name == "minimum")
            elif name == "floor_divide" and forms[0].lo >= 0:
                symbol.upper = Bounds(forms[:1])
            return symbol

        return self._symbol((name, self._number(node.inputs[0]) if name == "where" else None, *forms), make)


def _range_of(name: str, a: Index, b: Index) -> tuple[int, int] | None:
    match name:
        case "minimum":
            return smallest(a.lo, b.lo), smallest(a.hi, b.hi)
        case "maximum":
            return largest(a.lo, b.lo), largest(a.hi, b.hi)
        case "where":
            return smallest(a.lo, b.lo), largest(a.hi, b.hi)
        case "remainder" if b.lo > 0:
            return 0, b.hi - 1
        case "floor_divide" if b.lo > 0:
            return smallest(a.lo // b.lo, a.lo // b.hi), largest(a.hi // b.lo, a.hi // b.hi)
        case "bitwise_and" if largest(a.lo, b.lo) >= 0:
            return 0, smallest(*(x.hi for x in (a, b) if x.lo >= 0))
        case "absolute" if a.lo > LEAST:
            return 0, largest(-a.lo, a.hi)
        case "multiply":
            ends = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
            return (smallest(*ends), largest(*ends)) if LEAST <= smallest(*ends) and largest(*ends) <= MOST else None
    return None


def greatest(form: Index) -> int:
    """A number that it never exceeds."""
    return largest(*(ceiling.hi for ceiling in _Bounder(keeps_parameters=False).ceilings(form)))


def ceilings(form: Index) -> list[Index]:
    """Forms over parameters alone, such that it never exceeds the largest of them."""
    return _Bounder(keeps_parameters=True).ceilings(form)


def example_of(form: Index) -> int:
    return form.offset + sum(scale * (symbol.example or 0) for symbol, scale in symbols_of(form))


class _Bounder:
    def __init__(self, keeps_parameters: bool) -> None:
        self.keeps_parameters, self.steps = keeps_parameters, 0

    def ceilings(self, form: Index) -> list[Index]:
        terms = [term for term in symbols_of(form) if term[0].example is None or not self.keeps_parameters]
        if not terms:
            return [form]
        self.steps += 1
        symbol, scale = terms[-1]
        rest, bounds = linear([(form, 1), (symbol.index, -scale)]), symbol.upper if scale > 0 else symbol.lower
        choices = [self.ceilings(rest + scale * (symbol.hi if scale > 0 else symbol.lo))]
        if bounds.forms and self.steps < MOST_STEPS:
            found = [self.ceilings(rest + bound * scale) for bound in bounds.forms]
            choices += found if bounds.each_holds else [[ceiling for each in found for ceiling in each]]
        return min(
            choices, key=lambda choice: (max(example(example_of(x)) for x in choice), sum(len(x.terms) for x in choice))
        )
