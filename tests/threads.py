"""Makes small loops run as large ones do, so that a quick test meets their code."""

import contextlib
import random
from unittest import mock

from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu
from fusee.runtime import links
from fusee.runtime.support import ffi

SMALL = {"largest_copied_carry": 2, "largest_local": 8}
EAGER = Tuning(
    Cpu(
        chunk_work=1,
        fewest_parallel_trips=2,
        most_stack_bytes=32,
        largest_inline_kernel=6,
        lockstep_lanes=4,
        fewest_busy_lanes=2,
        fewest_lockstep_trips=2,
        fewest_lockstep_tasks=1,
        **SMALL,
    ),
    Gpu(**SMALL),
)


@ffi.callback("int(*)(int64_t *, int64_t *)")
def _shuffled_loop(link, given):
    task, trips = ffi.cast("void(*)(int64_t *, int64_t, int64_t)", given[0]), given[1]
    for trip in random.Random(trips).sample(range(trips), trips):
        task(given + 2, trip, trip + 1)
    return 0


@contextlib.contextmanager
def eager_threads(shuffled=False):
    """Every independent loop is parallel. If its trips are `shuffled`, a wrong verdict shows without a lucky race."""
    add = links.Links.add

    def adding(self, function, words):
        add(self, function, words)
        if shuffled and function == "fz_linked_loop":
            self._links[-1][0] = links.address_of(_shuffled_loop)

    with modes.changed(tuning=EAGER), mock.patch.object(links.Links, "add", adding):
        yield
