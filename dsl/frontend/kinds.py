"""What a number or an array is, apart from its value, and what can hold those that several paths leave.

Paths may leave numbers of different dtypes: `best = -1`, and later a uint8. The variable then has a case for each,
with a flag, and a promoted value beside them. That serves wherever the type makes no difference, and the rest is dead.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.functions.ragged import Ragged, capacities, dimensions_of
from fusee.functions.slices import Run, prefix
from fusee.ir import dtypes, ops, sizes
from fusee.ir.dtypes import U64, DType
from fusee.ir.graph import Node, Type
from fusee.ir.layout import Shape
from fusee.tracing import context
from fusee.tracing.operands import converted, lift
from fusee.tracing.scalars import Scalar, example
from fusee.tracing.tracer import (
    Case,
    Tracer,
    cases_of,
    from_node,
    is_python_number,
    is_scalar,
    node_of,
    weak,
    with_cases,
)


class Sort(enum.IntEnum):
    PYTHON_NUMBER = enum.auto()
    NUMPY_SCALAR = enum.auto()
    ARRAY = enum.auto()


class Kind(NamedTuple):
    shape: Shape
    dtype: DType
    sort: Sort

    def __str__(self) -> str:
        return f"an array of {Type(self.shape, self.dtype)}" if self.shape else f"a number of {self.dtype}"

    def stand_in(self, node: Node) -> Tracer:
        result = from_node(node, scalar=self.sort is not Sort.ARRAY)
        return weak(result) if self.sort is Sort.PYTHON_NUMBER else result

    def node(self, leaf: Any) -> Node:
        """Any value will do for None."""
        if leaf is None and self.shape:
            return context.current().graph.add(ops.Empty(Type(self.shape, self.dtype)))
        if type(leaf) is Ragged or (self.shape and kind_of(leaf).shape != self.shape):
            return node_of(_as_ragged(leaf, self.shape).trimmed(self.shape))
        return node_of(converted(0 if leaf is None else leaf, self.dtype))


def _as_ragged(x: Any, capacity: Shape) -> Ragged:
    runs = [
        own if isinstance(own, Run) else None if sizes.always_equal(own, size) else prefix(lift(own), own)
        for own, size in zip(dimensions_of(x), capacity)
    ]
    runs = [
        run and (run if sizes.always_at_most(run.capacity, size) else _cut(run, size))
        for run, size in zip(runs, capacity)
    ]
    return Ragged(x.whole if type(x) is Ragged else lift(x), runs)


def _cut(run: Run, room: int) -> Run:
    return run._replace(length=np.minimum(run.length, room))


def kind_of(leaf: Any) -> Kind:
    if type(leaf) is Tracer:
        sort = Sort.PYTHON_NUMBER if is_python_number(leaf) else Sort.NUMPY_SCALAR if is_scalar(leaf) else Sort.ARRAY
        return Kind(leaf.shape, leaf.dtype, sort)
    if type(leaf) is Ragged:
        return Kind(capacities(leaf.dimensions), leaf.dtype, Sort.ARRAY)
    value = example(leaf) if type(leaf) is Scalar else leaf
    if type(value) in (bool, int, float, complex):
        return Kind((), np.dtype(type(value)), Sort.PYTHON_NUMBER)
    return Kind(
        value.shape, dtypes.supported(value.dtype), Sort.NUMPY_SCALAR if isinstance(value, np.generic) else Sort.ARRAY
    )


def promoted(*kinds: Kind) -> Kind:
    """As if they had been added."""
    dtype = np.result_type(*(x.dtype.type(0).item() if x.sort is Sort.PYTHON_NUMBER else x.dtype for x in kinds))
    sorts = {kind.sort for kind in kinds}
    return Kind(kinds[0].shape, dtype, sorts.pop() if len(sorts) == 1 else Sort.NUMPY_SCALAR)


def cases_by_kind(leaf: Any) -> dict[Kind, Case]:
    return {} if leaf is None else {kind_of(case.value): case for case in cases_of(leaf) or [Case(True, leaf)]}


def need_cases(kinds: Collection[Kind]) -> bool:
    """Python's bool and NumPy's need none."""
    distinct = {(kind.dtype, kind.dtype != bool and kind.sort) for kind in kinds if kind.sort is not Sort.ARRAY}
    return len(distinct) > 1 and all(kind.sort is not Sort.ARRAY for kind in kinds)


def holder_of(leaves: Sequence[Any]) -> Kind:
    """The promoted kind of numbers, or else that of a Python number which has no room in it."""
    cases = [pair for leaf in leaves for pair in cases_by_kind(leaf).items()]
    common = promoted(*(kind for kind, _ in cases))
    too_large = [
        kind for kind, case in cases if kind.sort is Sort.PYTHON_NUMBER and not _fits(case.value, common.dtype)
    ]
    return promoted(*too_large) if too_large else common


def _fits(number: Any, dtype: DType) -> bool:
    if dtype.kind in "iu" and dtype.itemsize < U64.itemsize:
        lowest, highest = dtypes.limits(dtype)
        return kind_of(number).dtype == bool or (type(number) is int and lowest <= number <= highest)
    with np.errstate(over="ignore"):
        is_fixed = type(number) in (int, float) and dtypes.kind(dtype) == "f"
        return not is_fixed or bool(np.isinf(dtype.type(number))) == bool(np.isinf(float(number)))


def from_cases(holder: Any, cases: dict[Kind, Case]) -> Any:
    possible = [
        Case(holds, kind.stand_in(node_of(holder)) if _is_held_exactly(value, holder) else value)
        for kind, (holds, value) in cases.items()
        if holds is not False
    ]
    if len(possible) < 2 or type(holder) is not Tracer:
        return possible[0].value if possible else holder
    return with_cases(holder, possible)


def _is_held_exactly(value: Any, holder: Any) -> bool:
    """A loop then carries it once."""
    return type(value) is type(holder) is Tracer and value.dtype == holder.dtype


def actual_case(cases: Iterable[tuple[Any, Any]]) -> Any:
    """Once the program has run."""
    return next(value for holds, value in cases if holds)
