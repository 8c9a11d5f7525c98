"""Mutable data that has no stand-in, such as a DataFrame, a masked array or an array of strings.

The function computes with a copy while it is traced, so each call compares the contents.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from fusee.frontend.state.parts import Change, Importer, Part
from fusee.frontend.state.reads import Reads, Source, untraced
from fusee.ir.errors import UnsupportedError


def is_data(value: Any) -> bool:
    cls = type(value)
    if hasattr(cls, "__array__") or hasattr(cls, "__array_interface__"):
        return cls.__hash__ is None
    try:
        return not memoryview(value).readonly
    except (TypeError, ValueError):
        return False


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        """A class that can't be imported is no obstacle."""
        return id(value) if isinstance(value, (type, FunctionType)) else None


def contents(value: Any) -> object:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if hasattr(type(value), "_numpy"):
        return contents(value._numpy())
    if hasattr(type(value), "__array__"):
        _Pickler(pickled := io.BytesIO()).dump(value)
        return pickled.getvalue()
    return memoryview(value).format, memoryview(value).shape, bytes(value)


def guard_contents(reads: Reads, source: Source) -> None:
    if not reads.is_frozen(source):
        why = "keeps changing, and Python needs its values."
        reads.miss_if(source, "{1}({0}) != {2}", contents, untraced(contents, source.value), why=why)


def _copied(value: Any) -> Any:
    if hasattr(type(value), "_numpy"):
        return np.array(value._numpy())
    return memoryview(np.array(value)) if type(value) is memoryview else copy.deepcopy(value)


class Snapshot(Part):
    def __init__(self, mirrors: Importer, source: Source) -> None:
        try:
            guard_contents(mirrors.reads, source)
            super().__init__(mirrors, source, untraced(_copied, source.value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnsupportedError(
                f"{source.title} is a {type(source.value).__name__} that can't be copied and compared, so a later "
                "change to it would be missed. Use np.asarray of it."
            ) from error
        self.is_filled = True

    def contents(self) -> Iterable[Any]:
        return ()

    def changes(self) -> Iterator[Change]:
        now, before = (untraced(lambda x: contents(_copied(x)), each) for each in (self.copy, self.source.value))
        if now != before:  # of copies, since a pickle also shows what a library has cached
            raise UnsupportedError(
                f"the function changes {self.source.title}, which it can only read here. "
                "Keep what changes in a NumPy array of numbers, and pass that as an argument."
            )
        return iter(())
