"""Keeps a GPU's copy of a host array that functions close over, and uploads it again when it has changed."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

from fusee.ir.layout import NDArray
from fusee.programs.arguments import packed
from fusee.values.array_base import ArrayBase, moved, wrap_numpy

MOST_COMPARED = 1 << 20  # bytes: comparing more takes longer than uploading it


class _Copy(NamedTuple):
    original: weakref.ref[NDArray]
    contents: object
    array: ArrayBase


_copies: dict[tuple[int, str], _Copy] = {}


def can_change(x: Any) -> bool:
    """A read-only view may show a writeable array."""
    return isinstance(x, np.ndarray) and (x.flags.writeable or can_change(x.base))


def is_too_large(x: NDArray) -> bool:
    return x.nbytes > MOST_COMPARED and can_change(x)


def copy_on(device: str, array_class: type[ArrayBase], x: NDArray) -> ArrayBase:
    if is_too_large(x):
        return moved(wrap_numpy(array_class, packed(x)), device, False)
    key, contents = (id(x), device), (x.shape, x.strides, x.dtype, x.nbytes <= MOST_COMPARED and x.tobytes())
    if not (copy := _copies.get(key)) or copy.contents != contents:
        original = weakref.ref(x, lambda _: _copies.pop(key, None))
        copy = _copies[key] = _Copy(original, contents, moved(wrap_numpy(array_class, packed(x)), device, False))
    return copy.array
