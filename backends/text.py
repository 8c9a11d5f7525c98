"""What both code generators need to write source text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from fusee.ir import sizes
from fusee.ir.kernel.buffer import Buffer
from fusee.ir.kernel.expr import Arithmetic, Expr, Variable
from fusee.ir.sizes.facts import name_of, symbols_in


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


def buffer_names(buffers: Sequence[Buffer]) -> dict[Buffer, str]:
    names: dict[Buffer, str] = {}
    taken = set()
    for number, buffer in enumerate(buffers):
        # Only ASCII letters of a user's name get through, and no keyword ends in _ptr.
        stem = re.sub("[^A-Za-z0-9]+", "_", buffer.label).strip("_")
        name = f"{stem[:40]}_ptr"
        names[buffer] = name if stem[:1].isalpha() and name not in taken else f"buffer{number}"
        taken.add(name)
    return names


def comment(marker: str, text: str) -> str:
    """`text` as a line comment that nothing in it can end or extend."""
    return f"{marker} " + re.sub(r"[^ -~]|\\|\?(?=\?)", "_", text)


def affine(terms: Sequence[tuple[str, int]], offset: int) -> str:
    """The sum of each name times its scale, plus an offset."""
    parts = [_signed(scale, name) for name, scale in terms]
    if sizes.is_open(offset) or offset or not terms:
        parts.append(_signed(offset, ""))
    (first, starts_negative), *rest = parts
    later = "".join(f" {'-' if is_negative else '+'} {part}" for part, is_negative in rest)
    return f"{'-' if starts_negative else ''}{first}{later}"


def _signed(scale: int, name: str) -> tuple[str, bool]:
    is_negative = sizes.example(scale) < 0
    factor = str(-scale if is_negative else scale)
    return name if name and factor == "1" else f"{factor} * {name}" if name else factor, is_negative


def nested(expr: Expr, spell: Callable[[Arithmetic, Sequence[str]], str], variables: Mapping[str, str]) -> str:
    """Arithmetic on `variables`, as one formula."""
    assert isinstance(expr, Arithmetic)
    operands = [variables[a.name] if isinstance(a, Variable) else f"({nested(a, spell, variables)})" for a in expr.args]
    return spell(expr, operands)


def with_symbols(write: Callable[[list[str]], str]) -> tuple[str, list[int]]:
    """Source that takes the sizes that it mentions as its last arguments, and their symbols."""
    symbols = symbols_in(text := write([]))
    return write(list(map(name_of, symbols))) if symbols else text, symbols
