"""Writes a Python function line by line. Values reach it only as names bound to them, never as text."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any


class Script:
    def __init__(self, name: str, *parameters: str) -> None:
        self.lines = [f"def {name}({', '.join(parameters)}):"]
        self._name, self._values = name, dict[str, Any](__name__=__name__)
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(f"    {text}")

    def fresh(self) -> str:
        return f"x{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        name = f"k{next(self._numbers)}"
        self._values[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def define(self, formula: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {formula}")
        return name

    def unpack(self, sequence: str, count: int) -> list[str]:
        names = [self.fresh() for _ in range(count)]
        if names:
            self.line(f"{tuple_of(names)} = {sequence}")
        return names

    def catch(self, result: Any) -> None:
        """If a line so far raises, it returns `result`."""
        self.lines[1:] = ["    try:", *(f"    {line}" for line in self.lines[1:])]
        self.line(f"except Exception: return {self.constant(result)}")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        start = len(self.lines)
        yield
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]

    def continued(self, without: Container[str] = ()) -> Script:
        """A copy, to which lines can be added."""
        new = copy.copy(self)
        new.lines, new._values = [line for line in self.lines if line.strip() not in without], dict(self._values)
        return new

    def function(self) -> Callable[..., Any]:
        exec("\n".join(self.lines), self._values)
        return self._values.pop(self._name)  # left there, it would be in a cycle with its globals


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(map('{}, '.format, items))})"
