"""Scalar expressions over loop axes. They form a DAG, and `builder.py` makes equal ones one object."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.index import FIRST_INNER, Atom, Axis, Index
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.scalar import FUNCTIONS, complex_cost

REDUCED = int("10" * 128, 2)  # the bits of all reduced axes; see Axis.bit
INNER = REDUCED >> 2 * FIRST_INNER + 1 << 2 * FIRST_INNER  # and of all inner axes
_serials = itertools.count()


@dataclass(frozen=True)
class CallParameter:
    """One of the scalars that the prologue works out for each call."""

    number: int


@dataclass(frozen=True)
class LoopCounter:
    """The number of the present trip of a loop around the launch."""

    loop: int


@dataclass(eq=False, repr=False)
class Expression:
    """What every kind has. Annotate with `Expr`, so that mypy checks a `match` for missed kinds."""

    dtype: DType
    args: tuple[Expr, ...]
    axes: int = field(init=False)  # that it varies with, as a mask of `Axis.bit`
    sweeps: int = field(init=False)  # over the reduced axes, that must end before it is known
    serial: int = field(init=False)

    def __post_init__(self) -> None:
        axes = sweeps = 0
        for arg in self.args:
            axes |= arg.axes
            if arg.sweeps > sweeps:
                sweeps = arg.sweeps
        self.axes, self.sweeps, self.serial = axes, sweeps, next(_serials)

    def _fields(self) -> tuple[Any, ...]:
        return operator.attrgetter(*self.__match_args__)(self)

    @property
    def key(self) -> object:
        """The same for two expressions that compute the same."""
        return type(self), self._fields()

    @property
    def cost(self) -> int:
        """For one element, in additions."""
        return 1 if self.args else 0

    def with_args(self, args: tuple[Expr, ...]) -> Self:
        dtype, _, *own = self._fields()
        return type(self)(dtype, args, *own)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} v{self.serial}: {self.dtype.name}>"


@dataclass(eq=False, repr=False)
class Const(Expression):
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(eq=False, repr=False)
class Parameter(Expression):
    """A scalar that is known only when the plan runs. Sharing kernels turns it into an `Argument`."""

    source: CallParameter | LoopCounter


@dataclass(eq=False, repr=False)
class Argument(Expression):
    """One of the scalars that each launch of a shared kernel passes."""

    number: int


@dataclass(eq=False, repr=False)
class Variable(Expression):
    """A name that a backend defines in the code around the expression."""

    name: str


@dataclass(eq=False, repr=False)
class IndexValue(Expression):
    """An index as an int64. The args are the values of its `Dynamic` atoms."""

    index: Index

    def __post_init__(self) -> None:
        super().__post_init__()
        for atom in self.index.variables():
            if isinstance(atom, Axis):
                self.axes |= atom.bit

    @property
    def cost(self) -> int:
        return 0


@dataclass(eq=False, repr=False)
class Load(Expression):
    """load(address): an element as it was before the kernel."""

    buffer: Buffer

    @property
    def address(self) -> Expr:
        return self.args[0]


class Guard(Expression):
    """guard(index): whether the index is at least zero."""


class Branch(Expression):
    """branch(condition, if_true, if_false). Unlike `where`, it makes no load for the arm that isn't taken."""


@dataclass(eq=False, repr=False)
class Reduce(Expression):
    """reduce(value): the value combined over all the kernel's reduced axes."""

    combine: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes &= ~REDUCED
        self.sweeps += 1


@dataclass(eq=False, repr=False)
class Scan(Expression):
    """scan(value): the running total of the value along the reduced axes."""

    combine: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes |= REDUCED


@dataclass(eq=False, repr=False)
class Inner(Expression):
    """A reduction over an axis of its own, so it can stand wherever a value can.

    The next number is kept for the axis's twin, which a backend may use in a product's second operand.
    """

    axis: Axis
    combine: str = "add"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes &= ~(self.axis.bit | self.twin.bit)

    @property
    def twin(self) -> Axis:
        return Axis(self.axis.number + 1, self.axis.extent)

    @property
    def is_nested(self) -> bool:
        """Whether it varies along another's axis."""
        return bool(self.axes & INNER)

    @property
    def peak(self) -> Peak | None:
        return next((expr for expr in varying_parts(self.args) if isinstance(expr, Peak)), None)


class Total(Inner):
    """total(term)"""


class Dot(Inner):
    """dot(a, b): the sum of their products, as accurate as a library's. They may be narrower than it is."""


class Peak(Expression):
    """peak(score): a finite number, the same for a block of an inner axis, that no score so far exceeds.

    A sum of terms in exp(score - peak) is rescaled whenever the peak rises.
    In peak(score, kept, fill), the score is at most `fill` wherever `kept` is false, and the loop's sums have no other
    factor than a product's second operand. So a block with nothing kept changes nothing, if exp(fill - peak) is zero
    and that operand is finite. With a fourth arg, no operand of the product in the score may be larger than that.
    """


class Joined(Expression):
    """joined(high, middle, low): the float32 that three bfloat16s, given as bits, stand for. See `ops.Join`."""


@dataclass(eq=False, repr=False)
class Shifted(Expression):
    """shifted(value): the value at the point this many steps along each of the kernel's axes, which wrap round."""

    steps: tuple[int, ...]

    @property
    def cost(self) -> int:
        return 0


class Cast(Expression):
    """cast(value): the nearest value in another dtype."""


class Bitcast(Expression):
    """bitcast(value): the same bits as another dtype."""


@dataclass(eq=False, repr=False)
class Apply(Expression):
    """A function of `ir/scalar.py`, or a primitive of `compositions.py`."""

    function: str

    @property
    def cost(self) -> int:
        cost = FUNCTIONS[self.function].cost if self.function in FUNCTIONS else 1
        return complex_cost(cost) if self.dtype.kind == "c" else cost


# Scheduling writes each IndexValue out in the next three kinds, so that indices share their parts.


@dataclass(eq=False, repr=False)
class Coordinate(Expression):
    axis: Axis

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = self.axis.bit


@dataclass(eq=False, repr=False)
class Affine(Expression):
    """The sum of each arg times its scale, plus an offset."""

    scales: tuple[int, ...]
    offset: int


@dataclass(eq=False, repr=False)
class Division(Expression):
    """The quotient or the remainder of a value that is never negative."""

    divisor: int
    is_remainder: bool


Leaf: TypeAlias = Const | Parameter | Argument | Variable | Coordinate
Arithmetic: TypeAlias = Cast | Bitcast | Apply
OfProducts: TypeAlias = Inner | Peak | Joined
Expr: TypeAlias = (
    Leaf | Arithmetic | OfProducts | IndexValue | Load | Guard | Branch | Reduce | Scan | Shifted | Affine | Division
)


class Dynamic(Atom):
    """An int64 expression used in an index, with a range that its maker vouches for."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr, lo: int, hi: int) -> None:
        super().__init__((3, expr.serial, lo, hi), lo, hi)
        self.expr = expr

    def __repr__(self) -> str:
        return f"v{self.expr.serial}"


def index_of(address: Expr) -> Index:
    """The index of a load, a store or a guard that hasn't been scheduled."""
    assert isinstance(address, IndexValue)
    return address.index


def waits_for_loop(expr: Expr) -> bool:
    """For a whole walk along an inner axis."""
    return any(isinstance(part, Inner) and not part.is_nested for part in in_order([expr]))


def varying_parts(terms: Iterable[Expr]) -> list[Expr]:
    """What `terms` need at each step along an inner axis."""
    return [expr for expr in in_order(terms, lambda x: x.args if x.axes & INNER else ()) if expr.axes & INNER]


def in_order(roots: Iterable[Expr], enter: Callable[[Expr], Sequence[Expr]] | None = None) -> list[Expr]:
    """Everything that `roots` need, operands first. `enter` picks the operands to follow."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend([(arg, False) for arg in reversed(enter(expr) if enter else expr.args) if arg not in seen])
    return order
