"""What each step means to find in its buffers and to leave there. Only the verifier reads this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusee.ir.kernel.buffer import Buffer


@dataclass(eq=False)
class Version:
    """The contents of a buffer while it holds one value."""

    buffer: Buffer
    is_blank: bool = False  # nothing has been put there, so nothing can be lost


class Read(NamedTuple):
    version: Version


class Write(NamedTuple):
    version: Version
    over: Version | None = None  # that it changes a part of, or takes over


Use: TypeAlias = Read | Write
