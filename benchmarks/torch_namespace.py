"""torch under NumPy's names. It already accepts `axis` and `keepdims`, so only the exceptions are spelled out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Axes = int | tuple[int, ...] | None

power = torch.pow


def __getattr__(name: str) -> Any:
    return getattr(torch, name)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return torch.amax(x, () if axis is None else axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return torch.amin(x, () if axis is None else axis, keepdims)


def var(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return torch.var(x, axis, correction=ddof, keepdim=keepdims)


def std(x: Tensor, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return torch.std(x, axis, correction=ddof, keepdim=keepdims)


def maximum(x: Tensor, y: Tensor | float) -> Tensor:
    return torch.maximum(x, y) if isinstance(y, Tensor) else torch.clamp(x, min=y)


def minimum(x: Tensor, y: Tensor | float) -> Tensor:
    return torch.minimum(x, y) if isinstance(y, Tensor) else torch.clamp(x, max=y)


def astype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return x.permute(tuple(reversed(range(x.ndim))) if axes is None else axes)


def roll(x: Tensor, shift: int | tuple[int, ...], axis: Axes = None) -> Tensor:
    return torch.roll(x, shift, () if axis is None else axis)


def pad(x: Tensor, pad_width: int | Sequence[tuple[int, int]], constant_values: Any = 0) -> Tensor:
    pairs = pad_width if isinstance(pad_width, Sequence) else [(pad_width, pad_width)] * x.ndim
    return torch.nn.functional.pad(x, [width for pair in reversed(pairs) for width in pair], value=constant_values)
