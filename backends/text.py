"""What both code generators need to write source text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from fusee.ir.kernel.kernel import Kernel
from fusee.ir.kernel.share import Pointer


class Writer:
    def __init__(self, braces: bool) -> None:
        self.braces = braces
        self.lines: list[str] = []
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip() if self.braces else f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1
        if self.braces:
            self.line("}")

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


def pointer_names(kernel: Kernel) -> dict[Pointer, str]:
    names: dict[Pointer, str] = {}
    for pointer in kernel.pointers:
        # Only ASCII letters of a user's name get through, and no keyword ends in _ptr.
        stem = re.sub("[^A-Za-z0-9]+", "_", pointer.label).strip("_")
        name = f"{stem[:40]}_ptr"
        names[pointer] = name if stem[:1].isalpha() and name not in names.values() else f"buffer{pointer.number}"
    return names


def comment(marker: str, text: str) -> str:
    """`text` as a line comment that nothing in it can end or extend."""
    return f"{marker} " + re.sub(r"[^ -~]|\\|\?(?=\?)", "_", text)


def affine(terms: list[tuple[str, int]], offset: int) -> str:
    parts: list[tuple[Any, int]] = [(name if abs(s) == 1 else f"{abs(s)} * {name}", s) for name, s in terms]
    parts += [(abs(offset), offset)] if offset or not terms else []
    text = "".join(f" {'-' if sign < 0 else '+'} {part}" for part, sign in parts)
    return text[3:] if text[1] == "+" else "-" + text[3:]


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
