"""What a call works out from its sizes. That is remembered, so sizes that have been met before cost one lookup."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from fusee.frontend.state.script import Script
from fusee.ir.sizes.resolving import Values
from fusee.programs.general import GeneralSizes


class Sized:
    """Its guard's lines go where the script has got to, once all that is wanted is known."""

    def __init__(self, script: Script, general: GeneralSizes) -> None:
        self.script, self.general, self.is_general = script, general, bool(general.given)
        self._position, self._name = len(script.lines), script.fresh()
        self._wanted: list[Any] = []
        self._makers: list[Callable[[Any], Any]] = []

    def made(self, make: Callable[[Any], Any], numbers: tuple[Any, ...]) -> str:
        """The name of `make(numbers)`. They may be in further tuples."""
        if not self.is_general:
            return self.script.constant(make(numbers))
        self._wanted.append(numbers)
        self._makers.append(make)
        return f"{self._name}[{len(self._makers) - 1}]"

    def resolved(self, thing: Any) -> str:
        return f"{self.values()}({self.script.constant(thing)})" if self.is_general else self.script.constant(thing)

    def values(self) -> str:
        facts = self.general.facts
        symbols = facts.read_symbols
        return self.made(
            lambda read: Values(facts, dict(zip(symbols, read))).of_lasting, tuple(map(facts.symbol, symbols))
        )

    def packed(self, words: Sequence[int]) -> str:
        pack = struct.Struct(f"{len(words)}q").pack
        self.made(tuple, tuple(words))  # one of them may keep something alive
        return self.made(lambda values: pack(*values), tuple(words))

    def finish(self) -> None:
        if self.is_general:
            script, makers = self.script, self._makers
            later = script.lines[self._position :]
            del script.lines[self._position :]
            name = self.general.write_guard(script, self._wanted, lambda *values: [*map(operator.call, makers, values)])
            script.line(f"{self._name} = {name}")
            script.lines += later
