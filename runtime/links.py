"""The links through which a nest calls kernels, libraries, its own parallel loops, and Python's signal handlers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusee.runtime import support
from fusee.runtime.support import ffi

RAISED, NO_MEMORY = 20001, 20002  # as in fusee_nest.h
_LINKED = "int(*)(int64_t *, int64_t *)"
_thread = threading.local()


def _keep(_: type[BaseException], error: BaseException, __: Any) -> None:
    """What a callback raises waits here until the nest has returned."""
    _thread.raised = error


@functools.cache
def _signal_handlers() -> Any:
    """Python runs them on entering any function."""
    return ffi.callback("int(*)(void)", lambda: 0, 1, _keep)


def raise_for(status: int) -> None:
    if status == RAISED:
        raise _thread.__dict__.pop("raised")
    if status == NO_MEMORY:
        raise MemoryError("a parallel loop can't allocate the arrays of its trips")


def address_of(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


class Links:
    """One nest's. It keeps them alive."""

    def __init__(self) -> None:
        self._links: list[Any] = []
        self._callbacks: list[Any] = []
        self.add("fz_linked_poll", [address_of(_signal_handlers())])

    def add(self, function: str, words: Sequence[int]) -> None:
        self._links.append(ffi.new("int64_t[]", [support.load().address(function), *words]))

    def add_python(self, run: Callable[[Any], None]) -> None:
        """`run` takes the words that the nest gives."""

        def linked(_: Any, given: Any) -> int:
            run(given)
            return 0

        self._links.append(ffi.new("int64_t[]", [self._callback(linked)]))

    def surround_last(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        function = ffi.cast(_LINKED, self._links[-1][0])

        def surrounded(own: Any, given: Any) -> int:
            before()
            status = function(own, given)
            after()
            return int(status)

        self._links[-1][0] = self._callback(surrounded)

    def _callback(self, function: Callable[[Any, Any], int]) -> int:
        self._callbacks.append(ffi.callback(_LINKED, function, RAISED, _keep))
        return address_of(self._callbacks[-1])

    @functools.cached_property
    def address(self) -> int:
        self._array = ffi.new("int64_t[]", list(map(address_of, self._links)))
        return address_of(self._array)

    @property
    def held_address(self) -> int:
        """An int that keeps them alive."""
        address = _Holding(self.address)
        address.links = self
        return address


class _Holding(int):
    links: Links
