"""A length with no known bound is given room, which is a size that the program reads like an array's.

If a call needs more, what it has done is undone, the room grows, and the call runs again.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusee.frontend.draws import restore
from fusee.ir.ops.library import printing

FIRST_ROOM = 4096  # elements: from here on, the order of a sum doesn't depend on the room
GROWTH, MOST_ROOM = 4, 2**40


class Room:
    def __init__(self) -> None:
        self.size = FIRST_ROOM

    def outgrown(self, words: Sequence[int]) -> Exception:
        if words[0] > MOST_ROOM:
            return MemoryError(f"an array needs a length of {words[0]:,}, which no machine has")
        return Outgrown(self, words[0])


class Outgrown(Exception):
    def run_again(self, call: Callable[[], Any]) -> Any:
        room, needed = self.args
        before, room.size = room.size, max(needed + needed // GROWTH, GROWTH * room.size)
        try:
            return call()
        except MemoryError:
            room.size = before
            raise


@contextlib.contextmanager
def undone_if_outgrown(written: Sequence[Any], generators: Sequence[Callable[[], Any]]) -> Iterator[None]:
    contents = list(map(np.copy, written))
    states = [(real, copy.deepcopy(real)) for real in (generator() for generator in generators)]
    printing.count, repeated = 0, 0
    try:
        yield
    except Outgrown:
        for array, before in zip(written, contents):
            array[...] = before
        for real, state in states:
            restore(real, state)
        repeated = max(printing.count, printing.repeated)
        raise
    finally:
        printing.repeated = repeated
