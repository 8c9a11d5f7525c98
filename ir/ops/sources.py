"""Ops with no operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusee.ir import dtypes
from fusee.ir.dtypes import I64
from fusee.ir.errors import UnsupportedError
from fusee.ir.graph import Node, Op, Type
from fusee.ir.layout import NDArray


class Source(Op):
    """An op with no operands."""

    type: Type
    cost = 0

    def infer(self, *inputs: Node) -> Type:
        self.require(not inputs, "takes no operands")
        return self.type


@dataclass(frozen=True, eq=False)
class Input(Source):
    type: Type
    device: str | None = None
    label: str = ""
    aligned: bool = True  # to 16 bytes
    pure = False
    is_always_stored = True

    def place(self, *inputs: Node) -> str | None:
        return self.device

    def describe(self) -> str:
        return f"input {self.label!r}" if self.label else "input"


@dataclass(frozen=True)
class Parameter(Source):
    """A scalar that each call passes by value."""

    type: Type
    number: int

    def describe(self) -> str:
        return f"parameter {self.number}"


@dataclass(frozen=True)
class Extent(Source):
    """A size that differs between calls, as a value."""

    size: int
    type = Type((), I64)

    def evaluate(self, *inputs: Any) -> Any:
        return int(self.size)

    def describe(self) -> str:
        return f"extent {self.size}"


@dataclass(frozen=True)
class Trip(Source):
    """The number of a loop's present trip. Only planning adds it."""

    loop: int
    type = Type((), I64)

    def describe(self) -> str:
        return f"trip of loop {self.loop}"


class Constant(Source):
    """Takes over `value`, which nobody may change afterwards."""

    def __init__(self, value: Any) -> None:
        self.value: NDArray = np.asarray(value, order="C")
        self.type = Type(self.value.shape, self.value.dtype)
        # By bits, so that 0.0 and -0.0 differ and a NaN equals itself. Large values go by identity.
        self._key = (self.type, self.value.tobytes() if self.value.nbytes <= 1 << 16 else id(self.value))

    @property
    def is_always_stored(self) -> bool:
        return self.value.size != 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def evaluate(self, *inputs: Any) -> Any:
        return self.value

    def describe(self) -> str:
        return f"constant {self.value.tolist()}" if self.value.size <= 8 else "constant [...]"


@dataclass(frozen=True)
class Empty(Source):
    """Memory that the user left uninitialised. If `filled`, it holds `dtypes.poison`."""

    type: Type
    filled: bool = False
    pinned: bool = False  # it is page-locked host memory
    pure = False
    is_always_stored = True

    @property
    def is_pinned(self) -> bool:
        return self.pinned

    def place(self, *inputs: Node) -> str | None:
        return "cpu" if self.pinned else None

    def evaluate(self, *inputs: Any) -> Any:
        shape, dtype = self.type
        return np.full(shape, dtypes.poison(dtype) if self.filled else 0, dtype)

    def describe(self) -> str:
        name = "empty filled" if self.filled else "empty"
        return f"{name} pinned=True" if self.pinned else name


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    length: int
    cost = 0

    def infer(self, *inputs: Node) -> Type:
        return Type((self.length,), I64)

    def evaluate(self, *inputs: Any) -> Any:
        return np.arange(self.length, dtype=I64)


@dataclass(frozen=True)
class Undefined(Source):
    """A value that the tracing couldn't follow. A graph that needs it is refused."""

    type: Type
    device: str | None
    reason: str
    pure = False

    def place(self, *inputs: Node) -> str | None:
        return self.device

    def evaluate(self, *inputs: Any) -> Any:
        raise UnsupportedError(self.reason)
