"""Copies between devices. They run on copy streams, and fences order them against all other work."""

from __future__ import annotations

import functools
from collections import deque
from typing import NamedTuple

from fusee.runtime import devices, pools, storage, streams, support, timing
from fusee.runtime.storage import Storage
from fusee.runtime.streams import Fence, Queue

CHUNK = 1 << 24  # bytes of pageable memory staged at a time
CHUNKS_IN_FLIGHT = 16
DIRECT = 1 << 16  # a download this small is not worth staging


class Span(NamedTuple):
    storage: Storage
    offset: int  # in bytes

    @property
    def address(self) -> int:
        return self.storage.address + self.offset


def transfer(source: Span, nbytes: int, device: str, non_blocking: bool, target: Span | None = None) -> Storage:
    """Copies to `target`, or to new memory on `device`. A blocking copy has finished when this returns."""
    upward = device != "cpu"
    queue = streams.copy_queue(device if upward else source.storage.device, upward)
    with queue.entered():
        if target is None:
            target = Span(storage.on_gpu(queue, nbytes) if upward else storage.on_host(nbytes, pinned=non_blocking), 0)
        host = source if upward else target
        staged = host.storage.device == "cpu" and not _is_pinned(host) and (upward or nbytes > DIRECT)
        if staged and host.storage.written:
            host.storage.written.wait()
        source.storage.acquire(queue, writing=False)
        target.storage.acquire(queue, writing=True)
        copy = (_upload_staged if upward else _download_staged) if staged else _copy
        timing.timed_copy(copy, device)(target.address, source.address, nbytes, queue)
        fence = Fence(queue)
        for chosen in streams.chosen.get()[-1:]:
            chosen.copies[upward] = fence
        if not (staged and upward):
            source.storage.release(fence, wrote=False)
        target.storage.release(fence, wrote=True)
    target.storage.outcome = source.storage.outcome or target.storage.outcome
    if not non_blocking:
        fence.wait()
    return target.storage


def _is_pinned(span: Span) -> bool:
    """Whether CUDA can reach it in place. It may be pinned by fusee, by CuPy or by anyone else."""
    cuda = devices.cuda()
    if span.storage.is_pinned or not span.storage.nbytes:
        return True
    ends = (span.address, span.storage.address + span.storage.nbytes - 1)
    return all(cuda.pointerGetAttributes(end).type == cuda.memoryTypeHost for end in ends)


def _copy(target: int, source: int, nbytes: int, queue: Queue) -> None:
    if nbytes:
        devices.cuda().memcpyAsync(target, source, nbytes, devices.cuda().memcpyDefault, queue.handle)


def _upload_staged(target: int, source: int, nbytes: int, queue: Queue) -> None:
    """Threads fill one pinned chunk while the link carries the last."""
    for start in range(0, nbytes, CHUNK):
        length = min(CHUNK, nbytes - start)
        if nbytes > CHUNK:
            pools.pinned_in_flight.sweep(CHUNKS_IN_FLIGHT * CHUNK)
        block = pools.take_pinned(min(CHUNK, nbytes))
        support.load().copy(block.address, source + start, length)
        _copy(target + start, block.address, length, queue)
        pools.pinned_in_flight.park([Fence(queue)], block.nbytes, functools.partial(pools.pinned.give, block))


def _download_staged(target: int, source: int, nbytes: int, queue: Queue) -> None:
    arriving: deque[tuple[pools.Block, Fence, int]] = deque()
    for start in range(0, nbytes, CHUNK):
        block = pools.take_pinned(min(CHUNK, nbytes))
        _copy(block.address, source + start, min(CHUNK, nbytes - start), queue)
        arriving.append((block, Fence(queue), start))
        while len(arriving) > (2 if start + CHUNK < nbytes else 0):
            block, fence, begin = arriving.popleft()
            fence.wait()
            support.load().copy(target + begin, block.address, min(CHUNK, nbytes - begin))
            pools.pinned.give(block)
