"""Sorts a few values with a fixed series of exchanges, so that each lane can sort a row of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fusee.ir.dtypes import I64
from fusee.ir.kernel.builder import Builder
from fusee.ir.kernel.expr import Expr


def sorted_values(builder: Builder, values: Sequence[Expr]) -> list[Expr]:
    keys = [_key(builder, value) for value in values]
    for a, b in _exchanges(range(len(keys))):
        keys[a], keys[b] = builder.call("minimum", keys[a], keys[b]), builder.call("maximum", keys[a], keys[b])
    dtype = values[0].dtype
    return [builder.bitcast(_mirrored(builder, key), dtype) for key in keys] if dtype.kind == "f" else keys


def sorted_positions(builder: Builder, values: Sequence[Expr]) -> list[Expr]:
    """Equal values keep their order. Adding zero makes -0.0 equal to 0.0."""
    call = builder.call
    keys = [_key(builder, call("add", value, 0)) for value in values]
    positions = [builder.const(position, keys[0].dtype) for position in range(len(keys))]
    for a, b in _exchanges(range(len(keys))):
        earlier = call("minimum", positions[a], positions[b])
        unless_less = call("where", call("equal", keys[b], keys[a]), earlier, positions[a])
        first = call("where", call("less", keys[b], keys[a]), positions[b], unless_less)
        positions[a], positions[b] = first, call("bitwise_xor", first, call("bitwise_xor", positions[a], positions[b]))
        keys[a], keys[b] = call("minimum", keys[a], keys[b]), call("maximum", keys[a], keys[b])
    return [builder.cast(position, I64) for position in positions]


def _key(builder: Builder, value: Expr) -> Expr:
    """An integer that is in the same order. NaNs come last."""
    if value.dtype.kind != "f":
        return value
    with_positive_nan = builder.call("where", builder.call("isnan", value), np.nan, value)
    return _mirrored(builder, builder.bitcast(with_positive_nan, np.dtype(f"i{value.dtype.itemsize}")))


def _mirrored(builder: Builder, bits: Expr) -> Expr:
    """Reverses the order of the negative numbers, as a float's bits need. It is its own inverse."""
    flipped = builder.call("bitwise_xor", bits, np.iinfo(bits.dtype).max)
    return builder.call("where", builder.call("less", bits, 0), flipped, bits)


def _exchanges(places: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    if half := len(places) // 2:
        yield from _exchanges(places[:half])
        yield from _exchanges(places[half:])
        yield from _merging(places[:half], places[half:])


def _merging(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Of two sorted runs. Once their even and their odd elements are merged, only neighbours can be out of order."""
    if len(first) == len(second) == 1:
        yield first[0], second[0]
    elif first and second:
        yield from _merging(first[::2], second[::2])
        yield from _merging(first[1::2], second[1::2])
        evens, odds = [*first[::2], *second[::2]], [*first[1::2], *second[1::2]]
        yield from ((min(pair), max(pair)) for pair in zip(odds, evens[1:]))
