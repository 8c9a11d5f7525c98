"""One value for a slot that two paths leave differently. Each leaf that differs becomes a result of the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.frontend.kinds import Kind, cases_by_kind, from_cases, holder_of, kind_of, need_cases, promoted
from fusee.frontend.reaching import used
from fusee.frontend.reader import current_reader
from fusee.frontend.slots import UNSET, Maybe, Missing
from fusee.frontend.syntax.nodes import RESULT
from fusee.functions.ragged import Dimension, Ragged, clamped, dimensions_of, with_dimensions
from fusee.functions.slices import Run
from fusee.ir import sizes
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Node
from fusee.tracing.context import Trace
from fusee.tracing.operands import lift
from fusee.tracing.scalars import Scalar, for_user
from fusee.tracing.tracer import Case, Tracer, cases_of, cells_of
from fusee.values import trees
from fusee.values.structures import LEAF, Static, Structure

EXPRESSION = "·expression"
ANYTHING = Missing()  # on a path after which the slot isn't read


class Conflict(UnsupportedError):
    """Two paths leave values that no one variable of the compiled program can hold."""


def called(label: str) -> str:
    return {RESULT: "the result", EXPRESSION: "an expression"}.get(label, repr(label))


def conflict(label: str, first: str, second: str) -> Conflict:
    return Conflict(
        f"{called(label)} is {first} on one path and {second} on another, and which is taken isn't known until "
        "the compiled program runs. Give it one shape and type on both, or use two variables."
    )


def common_kind(label: str, a: Kind, b: Kind) -> Kind:
    if a.shape != b.shape or (a.shape and a.dtype != b.dtype):
        raise conflict(label, str(a), str(b))
    return promoted(a, b)


class Parts(NamedTuple):
    """A value, taken apart. The first leaf says whether it is there at all. The last are for its cases and lengths."""

    structure: Structure | None
    leaves: list[Any]  # None stands for one that doesn't matter
    otherwise: Missing | None
    containers: list[Any]  # the mutable ones
    cases: tuple[tuple[int, Kind], ...] = ()  # the position of a number, and a kind that it has on some paths
    lengths: tuple[tuple[int, int], ...] = ()  # the position of an array, and an axis whose length may differ

    @property
    def own_count(self) -> int:
        return len(self.leaves) - 2 * len(self.cases) - len(self.lengths)

    def is_mixed(self, position: int) -> bool:
        return any(own == position for own, _ in self.cases)

    def is_ragged(self, position: int) -> bool:
        return any(own == position for own, _ in self.lengths)

    def with_details(self, cases: Sequence[tuple[int, Kind]], lengths: Sequence[tuple[int, int]] = ()) -> Parts:
        """A loop knows a leaf by its position, so it starts again if any of these are added."""
        leaves = self.leaves[: self.own_count]
        for position, kind in cases:
            absent = Case(None if leaves[position] is None else False, None)
            leaves += cases_by_kind(leaves[position]).get(kind, absent)
        for position, axis in lengths:
            leaves.append(None if leaves[position] is None else _length(leaves[position], axis))
        return self._replace(leaves=leaves, cases=tuple(cases), lengths=tuple(lengths))

    def rebuilt(self, leaves: Sequence[Any]) -> Any:
        own, rest = list(leaves[: self.own_count]), iter(leaves[self.own_count :])
        if self.structure is None or own[0] is False:
            return self.otherwise
        mixed: dict[int, dict[Kind, Case]] = {}
        for position, kind in self.cases:
            mixed.setdefault(position, {})[kind] = Case(next(rest), next(rest))
        for position, cases in mixed.items():
            own[position] = from_cases(own[position], cases)
        lengths = dict(zip(self.lengths, rest))
        for position in dict.fromkeys(position for position, _ in lengths):
            if type(whole := own[position]) is Tracer:
                sized = enumerate(whole.shape)
                dimensions = [clamped(lengths[position, a], n) if (position, a) in lengths else n for a, n in sized]
                own[position] = with_dimensions(whole, [_traced(each) for each in dimensions])
        value = trees.unflatten(self.structure, iter(own[1:]))
        return value if own[0] is True else Maybe(value, own[0], self.otherwise)


def _length(array: Any, axis: int) -> Any:
    """It is asked for outside the region that the array is from, so it must add no node."""
    own = dimensions_of(array)[axis]
    return for_user(own.length if isinstance(own, Run) else own)


def _traced(dimension: Dimension) -> Dimension:
    return dimension._replace(length=lift(dimension.length)) if isinstance(dimension, Run) else dimension


def padded_kind(label: str, arrays: Sequence[Any], axes: Sequence[int]) -> Kind:
    """With room for each of them along those axes."""
    kinds = [kind_of(x) for x in arrays if x is not None]
    a, b = kinds[0], kinds[-1]
    fixed = [[n for axis, n in enumerate(kind.shape) if axis not in axes] for kind in (a, b)]
    if a.dtype != b.dtype or fixed[0] != fixed[1]:
        raise conflict(label, str(a), str(b))
    return a._replace(shape=tuple(map(sizes.largest, a.shape, b.shape)))


def parts_of(value: Any) -> Parts:
    if value is None or type(value) is Missing:
        return Parts(None, [None if value is ANYTHING else False], value, [])
    is_there, otherwise, inner = (
        (value.is_there, value.otherwise, value.value) if type(value) is Maybe else (True, ANYTHING, value)
    )
    flattener, leaves = trees.Flattener(), [is_there]
    structure = _with_all_numbers(flattener.flatten(used(inner)), iter(flattener.leaves), leaves)
    cases = [(position, kind_of(case.value)) for position, leaf in enumerate(leaves) for case in cases_of(leaf)]
    return Parts(structure, leaves, otherwise, flattener.containers).with_details(cases)


def _with_all_numbers(structure: Structure, given: Iterator[Any], leaves: list[Any]) -> Structure:
    node, children = structure
    if structure is LEAF or (isinstance(node, Static) and type(node.value) in (bool, complex)):
        leaves.append(node.value if isinstance(node, Static) else next(given))
        return LEAF
    return Structure(node, tuple([_with_all_numbers(child, given, leaves) for child in children]))


def lined_up(label: str, a: Parts, b: Parts, *, may_fill: bool = False) -> tuple[Parts, Parts]:
    """With one structure, the same cases and lengths, and one meaning for being missing.

    With `may_fill`, an array may be empty on one side only.
    """
    if a.structure and b.structure and a.structure != b.structure:
        raise conflict(label, _described(a), _described(b))
    structure, count = a.structure or b.structure, max(a.own_count, b.own_count)
    otherwise = (
        None if a.otherwise is None or b.otherwise is None else b.otherwise if a.otherwise is ANYTHING else a.otherwise
    )
    first, second = (
        Parts(structure, [*x.leaves[: x.own_count], *[None] * (count - x.own_count)], otherwise, x.containers)
        for x in (a, b)
    )
    cases = dict.fromkeys([*a.cases, *b.cases])
    for position, pair in enumerate(zip(first.leaves, second.leaves)):
        kinds = [kind for leaf in pair for kind in cases_by_kind(leaf)]
        if need_cases(kinds) or a.is_mixed(position):
            cases |= dict.fromkeys((position, kind) for kind in kinds)
    lengths = dict.fromkeys([*a.lengths, *b.lengths])
    for position, pair in enumerate(zip(first.leaves, second.leaves)):
        for array in (x for x in pair if type(x) is Ragged and pair[0] is not pair[1]):
            if any(other is not None and np.ndim(other) != array.ndim for other in pair):
                raise conflict(label, *(str(kind_of(x)) for x in pair))
            lengths |= dict.fromkeys((position, axis) for axis, run in enumerate(array.runs) if run)
        if may_fill:
            lengths |= dict.fromkeys((position, axis) for axis in _axes_empty_in_one(*pair))
    return first.with_details([*cases], [*lengths]), second.with_details([*cases], [*lengths])


def _axes_empty_in_one(a: Any, b: Any) -> list[int]:
    if not {type(a), type(b)} <= {Tracer, np.ndarray} or a.ndim != b.ndim:
        return []
    is_empty = [[sizes.always_equal(extent, 0) for extent in x.shape] for x in (a, b)]
    return [axis for axis, (first, second) in enumerate(zip(*is_empty)) if first != second]


def _described(parts: Parts) -> str:
    assert parts.structure
    if parts.structure is LEAF:
        return str(kind_of(parts.leaves[1]))
    node, children = parts.structure
    if isinstance(node, Static):
        return f"{node.value!r:.60}"
    return f"a {getattr(node, 'cls', type(node)).__name__} of {len(children)} items"


def is_same(a: Any, b: Any) -> bool:
    return a is b or (
        type(a) is type(b)
        and isinstance(a, (int, float, complex, np.generic))
        and type(a) is not Tracer
        and type(a) is not Scalar
        and repr(a) == repr(b)
    )


def outlives(leaf: Any, region: Trace | None) -> bool:
    """Whether it means the same outside the region."""
    if type(leaf) is Ragged:
        return all(outlives(x, region) for x in (leaf.whole, *(x for run in leaf.runs if run for x in run[:3])))
    if type(leaf) is not Tracer or region is None:
        return True
    return all(cell.trace is not region or cell in (region.loans or ()) for cell in cells_of(leaf))


def note_copied(label: str, originals: Sequence[Any], value: Any) -> None:
    """The value has new containers, although it may really be one of those, so none of them may change."""
    if originals:
        for container in (*originals, *parts_of(value).containers):
            current_reader().uncertain[id(container)] = container, label


class Join:
    def __init__(self, label: str, values: Sequence[Any], regions: Sequence[Trace | None]) -> None:
        """Each of the two values was left by a region, or with None, by the code around them."""
        self.label, self.values = label, values
        self.sides = lined_up(label, *map(parts_of, values), may_fill=True)
        self.kept: dict[int, Any] = {}
        self.kinds: dict[int, Kind] = {}  # of the other leaves
        for position, pair in enumerate(zip(*(side.leaves for side in self.sides))):
            wanted = [(leaf, region) for leaf, region in zip(pair, regions) if leaf is not None]
            if all(is_same(leaf, wanted[0][0]) and outlives(leaf, region) for leaf, region in wanted):
                self.kept[position] = wanted[0][0] if wanted else False
            elif axes := [axis for own, axis in self.sides[0].lengths if own == position]:
                self.kinds[position] = padded_kind(label, pair, axes)
            else:
                kind = common_kind(label, kind_of(wanted[0][0]), kind_of(wanted[-1][0]))
                self.kinds[position] = holder_of(pair) if self.sides[0].is_mixed(position) else kind

    def leaves(self, side: int) -> list[Any]:
        return [self.sides[side].leaves[position] for position in self.kinds]

    def nodes(self, side: int) -> list[Node]:
        return [kind.node(leaf) for kind, leaf in zip(self.kinds.values(), self.leaves(side))]

    def rebuilt(self, results: Iterator[Tracer], began: int) -> Any:
        """`began` is how many objects had been made before the regions."""
        leaves = self.kept | {position: next(results) for position in self.kinds}
        if not self.kinds and (whole := [x for x, side in zip(self.values, self.sides) if side.leaves[0] is True]):
            if len(whole) == 1 and type(whole[0]) is not Maybe:
                return whole[0]
        value = self.sides[0].rebuilt([leaves[position] for position in sorted(leaves)])
        ages = current_reader().age_of
        note_copied(
            self.label,
            [x for side in self.sides for x in side.containers if (ages(x) or 0) < began or ages(x) is None],
            value,
        )
        return UNSET if value is ANYTHING else value
