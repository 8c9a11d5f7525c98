"""`x.at[key]`, with JAX's methods, which give a changed copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

_MODES = None, "promise_in_bounds", "clip", "drop", "fill"


class At:
    def __init__(self, array: Any, key: Any, update: Callable[..., Any]) -> None:
        self._array, self._key, self._update = array, key, update

    def __getitem__(self, key: Any) -> At:
        return At(self._array, key, self._update)

    def get(self, *, fill_value: Any = None, **options: Any) -> Any:
        fill = _default_fill(self._array.dtype) if fill_value is None else fill_value
        array, key = _in_bounds(self._array, self._key, fill, **options)
        return array[key]

    def _updated(self, value: Any, combine: str | None, options: dict[str, Any]) -> Any:
        array, key = _in_bounds(self._array, self._key, 0, **options)
        result = self._update(array, key, value, combine)
        return result if array is self._array else result[tuple(map(slice, self._array.shape))].copy()

    def set(self, value: Any, **options: Any) -> Any:
        return self._updated(value, None, options)

    def add(self, value: Any, **options: Any) -> Any:
        return self._updated(value, "add", options)

    def subtract(self, value: Any, **options: Any) -> Any:
        return self.add(np.negative(value) if isinstance(value, (list, tuple)) else -value, **options)

    def multiply(self, value: Any, **options: Any) -> Any:
        return self._updated(value, "multiply", options)

    def min(self, value: Any, **options: Any) -> Any:
        return self._updated(value, "minimum", options)

    def max(self, value: Any, **options: Any) -> Any:
        return self._updated(value, "maximum", options)


def _default_fill(dtype: Any) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return dtype.kind == "b" or np.nan


def _in_bounds(
    x: Any, key: Any, fill: Any, mode: str | None = None, indices_are_sorted: bool = False, unique_indices: bool = False
) -> tuple[Any, Any]:
    """The array and the key to use. To drop an index, it is aimed at a spare slice that the array gains."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    entries = [np.array(each) if type(each) is list else each for each in (key if isinstance(key, tuple) else (key,))]
    axes = _axes_of_integers(entries, x.ndim) if mode in ("clip", "drop", "fill") else {}
    if not axes:
        return x, key
    is_valid: Any = True
    for position, axis in axes.items():
        index, extent = np.add(entries[position], 0, dtype=np.int64), x.shape[axis]
        is_valid = is_valid & (index >= -extent) & (index < extent)
        entries[position] = np.clip(index, -extent, extent - 1) % extent
    if mode == "clip":
        return x, tuple(entries)
    entries[position] = np.where(is_valid, entries[position], extent)
    return np.concatenate([x, np.full_like(x[(slice(None),) * axis + (slice(1),)], fill)], axis), tuple(entries)


def _axes_of_integers(entries: list[Any], rank: int) -> dict[int, int]:
    """For each entry that holds integers, the axis that it indexes."""
    kinds = [getattr(getattr(each, "dtype", None), "kind", "i" if isinstance(each, int) else "") for each in entries]
    widths = [0 if x is None or x is ... else x.ndim if kind == "b" else 1 for x, kind in zip(entries, kinds)]
    widths = [rank - sum(widths) if each is ... else width for each, width in zip(entries, widths)]
    return {position: sum(widths[:position]) for position, kind in enumerate(kinds) if kind in ("i", "u")}
