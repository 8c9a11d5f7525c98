"""Compiles kernels to cubins for a card, through the disk cache.

Triton is used only as a compiler, which needs neither torch nor a GPU. Its launcher imports torch, so CuPy loads
the cubins.
"""

from __future__ import annotations

import functools
import json
import re
import threading
from typing import NamedTuple

from fusee.backends import cache
from fusee.backends.triton.assembler import Assembler, assembler_for, triton_folder
from fusee.backends.triton.generate import TritonKernel, generate
from fusee.backends.triton.ptx import WAIT, Job, to_ptx, waiting
from fusee.backends.triton.workarounds import TWO_ADDS
from fusee.ir.kernel.kernel import Kernel
from fusee.ir.targets import Tuning
from fusee.ir.targets.gpu import Card

MOST_CUBINS = 1024  # kept in memory, where an eager operation on a new shape finds its own
_recent: dict[str, Cubin] = {}  # the least recently used first
_lock = threading.Lock()


class Cubin(NamedTuple):
    code: bytes
    threads: int
    shared_bytes: int


@functools.cache
def triton_version() -> str:
    source = triton_folder() / "__init__.py"
    found = re.search(r"__version__ = ['\"](.*)['\"]", source.read_text())
    return found[1] if found else str(source.stat().st_mtime_ns)


def build_to_fit(
    kernel: Kernel, code: TritonKernel, card: Card, fast_math: bool, tuning: Tuning
) -> tuple[TritonKernel, Cubin]:
    """Halves the block until the card has shared memory for it. Only Triton's layouts tell how much it needs."""
    cubin = build_cubin(code, card, fast_math)
    while cubin.shared_bytes > card.shared_bytes:
        code = generate(kernel, code.name, fast_math, tuning, code.blocks.halved(tuning.gpu))
        cubin = build_cubin(code, card, fast_math)
    return code, cubin


def build_cubin(kernel: TritonKernel, card: Card, fast_math: bool) -> Cubin:
    options = {
        "num_warps": kernel.blocks.warps,
        "num_stages": kernel.blocks.stages,
        "maxnreg": kernel.blocks.registers,
        "enable_fp_fusion": fast_math,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    assembler = assembler_for(card)
    settings = kernel.signature, kernel.divisors, options, card.capability, assembler.version, TWO_ADDS, WAIT
    key = cache.key_of(kernel.text, repr(settings), triton_version())
    with _lock:
        cubin = _recent.pop(key, None)
    if cubin is None:
        job = Job(kernel, card.capability, assembler.version, options)
        stored = cache.fetch(f"fusee-{key}.cubin", lambda: _compile(job, card, assembler, fast_math))[1]
        header, _, code = stored.partition(b"\n")
        cubin = Cubin(code, *json.loads(header))
    with _lock:
        _recent[key] = cubin
        if len(_recent) > MOST_CUBINS:
            del _recent[next(iter(_recent))]
    return cubin


def _compile(job: Job, card: Card, assembler: Assembler, fast_math: bool) -> bytes:
    ptx = to_ptx(job)
    text = waiting(ptx.text) if card.starts_early else ptx.text
    return json.dumps([ptx.threads, ptx.shared_bytes]).encode() + b"\n" + assembler.assemble(text, fast_math)
