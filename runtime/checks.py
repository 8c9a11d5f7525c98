"""The assertion buffer: error records that GPU kernels write and the host reads without a copy.

A record is int64s in mapped pinned memory: a word that loops watch, then a slot for each assertion. A failed check is
one store into it. A trap would end the CUDA context.
"""

from __future__ import annotations

import atexit
import copy
import os
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusee.ir.errors import blank
from fusee.ir.layout import NDArray
from fusee.ir.plan.steps import Site
from fusee.ir.sizes.resolving import Resolve
from fusee.runtime import devices, pools
from fusee.runtime.streams import Fence

SLAB_WORDS = 1 << 12
MOST_UNREPORTED = 100


class Record(NamedTuple):
    words: NDArray
    address: int


_lock = threading.RLock()
_spare: defaultdict[int, list[Record]] = defaultdict(list)
_in_flight: deque[Outcome] = deque()
_unreported: dict[int, Exception] = {}  # by identity, oldest first
_process = os.getpid()


def first_failure(record: NDArray, sites: Sequence[Site], at: Resolve) -> Exception | None:
    failed = [site for site in np.flatnonzero(record[1:]) if not sites[site].is_detail]
    return sites[failed[0]].failure(record[1 + failed[0] :], at) if failed else None


def _copied(error: Exception) -> Exception:
    new: Exception = blank(type(error))
    new.args = error.args
    vars(new).update({name: copy.copy(value) for name, value in vars(error).items()})
    return new


def take_record(sites: int) -> Record:
    """A zeroed record."""
    words = 1 << sites.bit_length()
    with _lock:
        if not _spare[words]:
            block = pools.take_pinned(8 * max(words, SLAB_WORDS))
            slab = pools.bytes_at(block.address, 8 * max(words, SLAB_WORDS), block).view(np.int64)
            slab[:] = 0
            _spare[words] += [
                Record(slab[at : at + words], block.address + 8 * at) for at in range(0, slab.size, words)
            ]
        return _spare[words].pop()


class Outcome:
    """Whether a call's checks passed, and those of the calls whose results it used."""

    __slots__ = ("fence", "record", "sites", "at", "earlier", "error", "is_known")

    def __init__(
        self, fence: Fence, earlier: Sequence[Outcome], record: Record | None, sites: Sequence[Site], at: Resolve
    ) -> None:
        self.fence, self.earlier, self.record, self.sites = fence, earlier, record, sites
        self.at = at
        self.error: Exception | None = None
        self.is_known = False
        with _lock:
            # Settling finished calls as new ones come keeps the chains short and the records few.
            for _ in range(2):
                if _in_flight and (_in_flight[0].is_known or _in_flight[0].fence.poll()):
                    _in_flight.popleft().settle()
            _in_flight.append(self)

    @property
    def matters(self) -> bool:
        return not self.is_known or self.error is not None

    def settle(self) -> None:
        """Waits for the call, and finds the earliest failure that it depends on."""
        pending = [self]
        while pending:
            outcome = pending[-1]
            if unknown := [earlier for earlier in outcome.earlier if not earlier.is_known]:
                pending += unknown
                continue
            outcome.fence.wait()
            with _lock:
                if not outcome.is_known:
                    outcome._read()
            pending.pop()

    def _read(self) -> None:
        self.error = next((earlier.error for earlier in self.earlier if earlier.error), None)
        if self.record:
            words = self.record.words
            if np.count_nonzero(words):
                # A failure on the garbage that an earlier one left is not news.
                if self.error is None and (own := first_failure(words, self.sites, self.at)):
                    self.error = own
                    if len(_unreported) < MOST_UNREPORTED:
                        _unreported[id(own)] = own
                words[:] = 0
            _spare[words.size].append(self.record)
        self.earlier, self.record, self.is_known = (), None, True

    def raise_failure(self) -> None:
        self.settle()
        if self.error:
            _unreported.pop(id(self.error), None)
            raise _copied(self.error)  # a fresh traceback each time, which holds no old frames alive


def _take_unreported() -> list[Exception]:
    with _lock:
        while _in_flight:
            _in_flight.popleft().settle()
        errors = list(_unreported.values())
        _unreported.clear()
    return errors


def raise_unreported() -> None:
    """Raises the first failure that nobody has been told of, with any others as notes."""
    if errors := _take_unreported():
        first = _copied(errors[0])
        for other in errors[1:]:
            first.add_note(f"Also failed: {type(other).__name__}: {other}")
        raise first


@atexit.register
def _report_at_exit() -> None:
    if os.getpid() == _process and devices.is_started():
        for error in _take_unreported():
            print("fusee: a check failed on the GPU, and its result was never read:", file=sys.stderr)
            traceback.print_exception(error)
