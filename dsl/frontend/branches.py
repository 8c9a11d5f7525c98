"""`if`, conditional expressions, `and`, `or`, `not`, chained comparisons, and reading what they may leave unset."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from fusee.control.branching import add_branch, new_arm
from fusee.frontend import aliases, raising, reaching
from fusee.frontend.conversion import hook
from fusee.frontend.joins import ANYTHING, EXPRESSION, Conflict, Join
from fusee.frontend.kinds import Kind
from fusee.frontend.lists import TracedList
from fusee.frontend.reader import current_reader
from fusee.frontend.slots import DROPPED, UNSET, Maybe, Missing, Slot, Variable, variables_of
from fusee.frontend.syntax.nodes import EXIT, FUNCTION, RESULT
from fusee.functions.checks import check
from fusee.functions.ragged import Ragged
from fusee.ir.dtypes import BOOL
from fusee.ir.errors import UnsupportedError
from fusee.ir.source import user_line
from fusee.tracing import dispatch
from fusee.tracing.context import Trace
from fusee.tracing.operands import contains_traced, converted
from fusee.tracing.tracer import Case, Tracer, by_case, cases_of, known_value, node_of, weak

Truth = bool | Tracer


@hook
def read(value: Any, name: str) -> Any:
    if type(value) is Maybe:
        if value.otherwise is None:
            check(value.is_there, f"{name!r} is None, where the compiled program needs a value", TypeError)
        else:
            check(value.is_there, _unbound(name), UnboundLocalError)
        return value.value
    if type(value) is not Missing:
        return value
    if value is DROPPED:
        raise UnsupportedError(
            f"{name!r} is read through a closure after a compiled loop or branch set it. Pass it as an argument."
        )
    raise UnboundLocalError(_unbound(name))


def _unbound(name: str) -> str:
    return f"cannot access local variable {name!r} where it is not associated with a value"


@hook
def read_or_none(value: Any, name: str) -> Any:
    return value if type(value) is Maybe and value.otherwise is None else read(value, name)


@hook
def returned(value: Any) -> Any:
    return value.value if type(value) is Maybe and value.otherwise is not None else value


@hook
def is_none(value: Any, wanted: bool) -> Truth:
    if type(value) is not Maybe:
        return (value is None) == wanted
    return negation(value.is_there) if wanted else value.is_there


@hook
def truth(value: Any) -> Truth:
    """A traced one stands for Python's bool."""
    if type(value) is Maybe:
        return both(value.is_there, lambda: truth(value.value))
    if type(value) is TracedList:
        return truth(value.length())
    if type(value) is not Tracer:
        return _is_true(value)
    if value.size != 1 or known_value(value) is not None:
        return bool(value)
    return weak(converted(value.reshape(()), BOOL))


def _is_true(value: Any) -> bool:
    if part := reaching.elements(value):
        return bool(part.length())
    is_sized = hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
    return bool(reaching.filled(value)) if is_sized else True


@hook
def negation(test: Truth) -> Truth:
    return weak(np.logical_not(test)) if type(test) is Tracer else not test


@hook
def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), second, lambda: first)


@hook
def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(truth(first), lambda: first.value if type(first) is Maybe else first, second)


def _contains(item: Any, container: Any) -> Any:
    container = container.as_array() if type(container) is TracedList and not isinstance(item, tuple) else container
    if type(container) in (Tracer, Ragged):
        return truth(np.any(container == item))
    is_keyed = issubclass(type(container), dict)
    if type(container) in (tuple, list) and contains_traced([item, reaching.used(container)]):
        return functools.reduce(lambda found, x: either(found, lambda: truth(compare(x, "Eq", item))), container, False)
    if type(item) is not Tracer or item.ndim or known_value(item) is not None:
        return item in reaching.with_key(container, item) if is_keyed else item in reaching.used(container)
    if type(container) is range:
        steps, rest = divmod(item - container.start, container.step)
        return truth((rest == 0) & (steps >= 0) & (steps < len(container)))
    return truth(functools.reduce(np.logical_or, (item == each for each in reaching.used(container)), False))


@hook
def contains(item: Any, container: Any, wanted: bool = True) -> Truth:
    return _contains(item, container) if wanted else negation(_contains(item, container))


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name.lower()) for name in ("Lt", "Gt", "Eq")},
    **{"LtE": operator.le, "GtE": operator.ge, "NotEq": operator.ne},
    **{"In": contains, "NotIn": functools.partial(contains, wanted=False)},
}


@hook
def compare(left: Any, name: str, right: Any) -> Any:
    is_of_sequences = type(left) is type(right) and type(left) in (tuple, list) and name[:2] not in ("Is", "In")
    if is_of_sequences and name != "NotIn" and contains_traced([left, right]):
        return _compare_sequences(left, name, right)
    return COMPARISONS[name](left, right)


def _compare_sequences(left: Any, name: str, right: Any) -> Any:
    """The first items that differ decide."""
    if not (left and right) or (name in ("Eq", "NotEq") and len(left) != len(right)):
        return COMPARISONS[name](len(left), len(right))
    return choose(
        left[0] is right[0] or truth(compare(left[0], "Eq", right[0])),
        lambda: _compare_sequences(left[1:], name, right[1:]),
        lambda: name == "NotEq" if name in ("Eq", "NotEq") else compare(left[0], name, right[0]),
    )


@hook
def chain(left: Any, names: Sequence[str], *others: Callable[[], Any]) -> Any:
    right = others[0]()
    result = compare(left, names[0], right)
    return both(result, lambda: chain(right, names[1:], *others[1:])) if names[1:] else result


@hook
def choose(test: Truth, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if type(test) is not Tracer:
        return if_true() if test else if_false()
    result = Variable(EXPRESSION, CellType(UNSET))
    run_branch(test, lambda: result.set(if_true()), lambda: result.set(if_false()), [result], [])
    return result.get()


@dispatch.implements(by_case)
def _by_case(function: Callable[..., Any], *operands: Any) -> Any:
    def among(mixed: Tracer, first: Case, *others: Case) -> Any:
        if others:
            return choose(first.holds, lambda: among(mixed, first), lambda: among(mixed, *others))
        try:
            return _by_case(function, *(first.value if x is mixed else x for x in operands))
        except (TypeError, OverflowError) as error:  # for this type, whatever the data
            raise error if isinstance(error, raising.REFUSALS) else raising.raised(error) from None

    for operand in operands:
        if cases := cases_of(operand):
            return among(operand, *cases)
    return function(*operands)


@hook
def branch(test: Truth, if_true: Any, if_false: Any, live: Sequence[str], dead: Sequence[str]) -> None:
    if type(test) is Tracer:
        run_branch(test, if_true, if_false, variables_of(if_true, {*live, EXIT} - {*dead}), variables_of(if_true, dead))
    elif test:
        if_true()
    else:
        if_false()


class _Arm(NamedTuple):
    region: Trace
    before: dict[Slot, Any]
    after: dict[Slot, Any]
    failure: Exception | None


def run_branch(
    test: Truth, if_true: Callable[[], Any], if_false: Callable[[], Any], live: Sequence[Slot], dead: Sequence[Slot]
) -> None:
    """The arms may rebind those slots, and any that they announce."""
    if type(test) is not Tracer:
        (if_true if test else if_false)()
        return
    functions, arms, began = (if_true, if_false), list[_Arm](), current_reader().made_so_far
    for side, function in enumerate(functions):
        arms.append(arm := _traced(function, [*live, *dead]))
        if arm.failure:  # the other then needs no branch
            nothing = _traced(lambda: None, []).region
            add_branch(node_of(test), *((arm.region, nothing) if side == 0 else (nothing, arm.region)), [[], []])
            functions[1 - side]()
            return
    try:
        _join(test, arms, dead, began)
    except Conflict as error:
        error.line = error.line or user_line()
        if (known := known_value(test, at_any_cost=True)) is None:
            raise
        functions[not known]()


def _traced(function: Callable[[], Any], slots: Sequence[Slot]) -> _Arm:
    region, failure = new_arm(), None
    with region.active(), current_reader().block(slots) as block:
        try:
            function()
        except Exception as error:
            raising.record(failure := error)
        return _Arm(region, block.before, {slot: slot.get() for slot in block.before}, failure)


def _values(slot: Slot, arms: Sequence[_Arm], own: Sequence[Slot]) -> Iterator[Any]:
    for arm in arms:
        exits = [value for each, value in arm.after.items() if each.label == EXIT]
        has_returned = exits and type(exits[0]) is int and exits[0] == FUNCTION
        yield (
            ANYTHING
            if has_returned and slot in own and slot.label not in (EXIT, RESULT)
            else arm.after.get(slot, slot.get())
        )


def _join(test: Tracer, arms: Sequence[_Arm], dead: Sequence[Slot], began: int) -> None:
    regions, joins = [arm.region for arm in arms], {}
    own = [slot for slot in arms[0].before if slot in arms[1].before and not current_reader().is_shared(slot)]
    for slot in (slot for slot in arms[0].before | arms[1].before if slot not in dead):
        first, second = _values(slot, arms, own)
        if first is not slot.get() or second is not first:
            joins[slot] = Join(slot.label, (first, second), regions)
    outputs, leaves = [], [[leaf for join in joins.values() for leaf in join.leaves(side)] for side in range(2)]
    for side, region in enumerate(regions):
        with region.resumed():
            outputs.append([node for join in joins.values() for node in join.nodes(side)])
    kinds = [kind for join in joins.values() for kind in join.kinds.values()]
    results = list(map(Kind.stand_in, kinds, add_branch(node_of(test), regions[0], regions[1], outputs)))
    sources = [[*aliases.outer_cells(a), *aliases.outer_cells(b)] for a, b in zip(*leaves)]
    labels = [join.label for join in joins.values() for _ in join.kinds]
    aliases.link(results, labels, sources, aliases.overlapping_pairs(*leaves))
    remaining = iter(results)
    for slot, join in joins.items():
        slot.set(join.rebuilt(remaining, began))
    for slot in dead:
        slot.set(DROPPED)
