"""Pools of host memory, pageable and pinned. Fresh pages are slow to touch, and slower to pin."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from fusee.ir.dtypes import DType
from fusee.ir.layout import NDArray, Shape
from fusee.runtime import devices
from fusee.runtime.streams import Parking

DATA_OFFSET = object.__basicsize__  # of an ndarray's pointer: right after the header, by NumPy's stable ABI
POOLED_FROM = 1 << 17  # bytes: smaller arrays come straight from NumPy
_RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Block:
    """`owner` keeps the memory at `address` alive."""

    __slots__ = ("address", "nbytes", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.address, self.nbytes, self.owner = address, nbytes, owner


class Pool:
    """Keeps idle blocks up to `most_bytes`, and drops those that have been idle longest.

    Finalisers give blocks back, at any moment, so every step is one that the GIL makes atomic.
    """

    MOST_BLOCKS = 256

    def __init__(self, allocate: Callable[[int], Block], most_bytes: int) -> None:
        self.allocate, self.most_bytes = allocate, most_bytes
        self._idle: deque[Block] = deque()
        self._lent: set[Block] = set()  # or one whose borrower is in a garbage cycle is finalised, and then given back

    @property
    def idle_bytes(self) -> int:
        return sum([block.nbytes for block in list(self._idle)])

    def take(self, nbytes: int) -> Block:
        block = self._idle_or_new(nbytes)
        self._lent.add(block)
        return block

    def _idle_or_new(self, nbytes: int) -> Block:
        step = 1 << max(nbytes.bit_length() - 4, 12)  # sizes within an eighth share blocks
        size = max(-(-nbytes // step), 1) * step
        for block in reversed(list(self._idle)):
            if block.nbytes == size:
                with contextlib.suppress(ValueError):  # another thread took it
                    self._idle.remove(block)
                    return block
        try:
            return self.allocate(size)
        except MemoryError:
            self._idle.clear()
            return self.allocate(size)

    def give(self, block: Block) -> None:
        self._lent.discard(block)
        if block.nbytes <= self.most_bytes:
            self._idle.append(block)
            with contextlib.suppress(IndexError):
                while len(self._idle) > self.MOST_BLOCKS or self.idle_bytes > self.most_bytes:
                    self._idle.popleft()


def _pageable_block(nbytes: int) -> Block:
    # NumPy's large arrays start just after a page does. A store that runs slightly ahead of a load within
    # the page makes the CPU suspect a dependency and stall, so results start on the page itself.
    memory = np.empty(nbytes + 4096, np.uint8)
    return Block(-(-address_of(memory) // 4096) * 4096, nbytes, memory)


def _pinned_block(nbytes: int) -> Block:
    cupy, cuda = devices.require(), devices.cuda()
    try:
        memory = cupy.cuda.PinnedMemory(nbytes, cuda.hostAllocPortable | cuda.hostAllocMapped)
    except cuda.CUDARuntimeError as error:
        raise MemoryError(f"could not pin {nbytes:,} bytes of host memory: {error}") from None
    return Block(int(memory.ptr), nbytes, memory)


pageable = Pool(_pageable_block, min(_RAM // 16, 1 << 29))
pinned = Pool(_pinned_block, min(_RAM // 8, 1 << 33))
pinned_in_flight = Parking()


def take_pinned(nbytes: int) -> Block:
    if pinned_in_flight.entries:
        pinned_in_flight.sweep(min(pinned.most_bytes, 1 << 30))
    return pinned.take(nbytes)


def address_of(array: NDArray) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_OFFSET).value


class _Window:
    """Shows NumPy some bytes, and keeps `owner` alive for as long as any array views them."""

    def __init__(self, address: int, nbytes: int, owner: object, writeable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, not writeable),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def bytes_at(address: int, nbytes: int, owner: object, writeable: bool = True) -> NDArray:
    return np.asarray(_Window(address, nbytes, owner, writeable)) if nbytes else np.empty(0, np.uint8)


class _Lease:
    __slots__ = ("block", "give")
    suppress = contextlib.suppress

    def __init__(self, block: Block) -> None:
        self.block, self.give = block, pageable.give

    def __del__(self) -> None:
        with self.suppress(Exception):  # the interpreter may be shutting down, and the module's names gone
            self.give(self.block)


def is_pooled(array: NDArray) -> bool:
    """Whether `array` is the one through which all views of a leased block are made."""
    return type(getattr(array.base, "owner", None)) is _Lease


def pooled_empty(shape: Shape, dtype: DType, nbytes: int) -> NDArray:
    """An array whose memory goes back to the pool when its last view has gone."""
    block = pageable.take(nbytes)
    memory: Any = bytes_at(block.address, nbytes, _Lease(block))
    return np.ndarray(shape, dtype, memory)
