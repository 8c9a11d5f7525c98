"""The memory that kernels load from and store to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from fusee.ir import sizes
from fusee.ir.dtypes import DType
from fusee.ir.layout import NDArray

# A plan has the first four. A shared kernel has pointers in their place, and a backend may add local arrays.
Role: TypeAlias = Literal["argument", "result", "constant", "temporary", "pointer", "local"]


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    device: str
    role: Role = "temporary"
    label: str = ""
    value: NDArray | None = None  # of a constant
    note: str = ""  # why the value is in memory
    aligned: bool = True  # to 16 bytes
    is_transferred: bool = False  # a transfer allocates it, apart from the arena, to overlap with other work
    is_pinned: bool = False  # page-locked host memory, also apart from the arena
    offset: int = 0  # bytes into its device's arena, or from an argument's first element

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def bytes_reached(self, accesses: int) -> int:
        return sizes.smallest(self.size, accesses) * self.dtype.itemsize

    @property
    def is_in_arena(self) -> bool:
        return self.role == "temporary" and not (self.is_transferred or self.is_pinned)

    def __repr__(self) -> str:
        return self.label or f"<{self.role} {self.dtype.name}[{self.size}]>"

    def shares_arena_with(self, other: Buffer) -> bool:
        if self is other or not (self.is_in_arena and other.is_in_arena) or self.device != other.device:
            return False
        return max(self.offset, other.offset) < min(self.offset + self.nbytes, other.offset + other.nbytes)
