"""Sizes that change between calls.

A shape, a stride or an offset is an int, or a `Size` that acts as one. So the rest of the compiler is written for ints,
and is right for any size that takes the same decisions: each comparison becomes a guard, and `int` specialises.
The functions here avoid a guard where every answer would do. On ints they are the plain ones.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from fusee.ir.sizes import polynomials
from fusee.ir.sizes.facts import LARGEST, Facts, is_tuning
from fusee.ir.sizes.size import Size, example

__all__ = ["Facts", "Size", "example"]


def is_open(*values: Any) -> bool:
    return Size in map(type, values)


@contextlib.contextmanager
def tuning(changes_only_speed: bool = True) -> Iterator[None]:
    """For making a choice that can't change a result. Inside, each size acts as its `hint`, and nothing is guarded.

    So only the choice may be kept, and no index or other thing that was worked out on the way.
    """
    token = is_tuning.set(changes_only_speed)
    try:
        yield
    finally:
        is_tuning.reset(token)


def hint(x: int) -> int:
    """Roughly its value, for a choice that changes only the speed. A size far from that compiles again."""
    if type(x) is Size:
        x.facts.keep_near_example(x)
    return int(example(x))


def most(x: int) -> int:
    """A number that it doesn't exceed, and isn't far below."""
    hint(x)
    return x.facts.range_of(x)[1] if type(x) is Size else x


def always_at_most(a: int, b: int) -> bool:
    """False may also mean that it isn't known."""
    room = b - a
    return room.facts.proves(room) if type(room) is Size else room >= 0


def always_equal(a: int, b: int) -> bool:
    return type(difference := a - b) is not Size and not difference


def always_same(a: Hashable, b: Hashable) -> bool:
    return hash(a) == hash(b) and a == b


def always_divides(divisor: int, x: int) -> bool:
    return always_equal(whole_times(x, divisor) * divisor, x)


def whole_times(x: int, divisor: int) -> int:
    """`x / divisor`, rounded towards zero. Of sizes, as much of it as comes out in every call."""
    if not is_open(x, divisor):
        return x // divisor if x > 0 else -(-x // divisor)
    facts = next(each.facts for each in (x, divisor) if type(each) is Size)
    terms = [each.terms if type(each) is Size else (((), each),) if each else () for each in (x, divisor)]
    times: int = facts.size(polynomials.quotient(*terms))
    return times if always_at_most(0, (x - times * divisor) * (1 if example(x) > 0 else -1)) else 0


def common_factor(*values: int) -> int:
    """Their greatest common divisor. Of sizes, one that they have in every call."""
    if not is_open(*values):
        return math.gcd(*values)
    positive = [abs(x) for x in values if not always_equal(x, 0)]
    if found := [x for x in positive if all(always_divides(x, other) for other in positive)]:
        return found[0]
    return math.gcd(*(c for x in positive for _, c in (x.terms if type(x) is Size else [((), x)])))


def computed(function: Callable[..., int], *operands: int, within: tuple[int, int] = (-(2**63), 2**64)) -> int:
    """Any function of them, which each call works out for its own sizes."""
    facts = next((x.facts for x in operands if type(x) is Size), None)
    return facts.computed(function, operands, within) if facts else function(*operands)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    if type(count) is Size:
        return computed(power_of_two, count, within=(1, LARGEST**2))
    return 1 << max(count - 1, 0).bit_length()


def _extreme(function: Any, a: int, b: int) -> int:
    low, high = (a, b) if example(a) <= example(b) else (b, a)
    if always_at_most(low, high):
        return low if function is min else high
    facts = next(x.facts for x in (a, b) if type(x) is Size)
    result = facts.computed(function, (a, b), tuple(map(function, facts.range_of(a), facts.range_of(b))))
    for x in (a, b):
        facts.learn(x - result if function is min else result - x)
    return result


def smallest(*values: int) -> int:
    return functools.reduce(functools.partial(_extreme, min), values) if is_open(*values) else min(values)


def largest(*values: int) -> int:
    return functools.reduce(functools.partial(_extreme, max), values) if is_open(*values) else max(values)
