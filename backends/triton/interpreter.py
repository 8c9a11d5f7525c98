"""Runs generated Triton in Triton's interpreter, on copies of host memory.

The interpreter must be switched on before Triton is imported, so it lives in a child process, which
runs `interpreter_worker.py`.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.backends.triton.compiler import triton_version
from fusee.backends.triton.generate import TritonKernel
from fusee.backends.triton.ptx import child_process
from fusee.ir.errors import CompilerError

_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_workers: dict[int, subprocess.Popen[bytes]] = {}  # by the process that started each


def run(kernel: TritonKernel, programs: int, arguments: Sequence[Any]) -> None:
    """`arguments` has a flat array for each pointer and a NumPy scalar for each other parameter."""
    arguments = [np.int32(x) if kind == "i32" else x for x, kind in zip(arguments, kernel.signature.values())]
    with _lock:
        worker = _workers.pop(os.getpid(), None) or _start()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((kernel.name, kernel.text, list(kernel.signature.values()), programs, arguments), worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            raise CompilerError(f"Triton's interpreter stopped with status {worker.wait()} in\n{kernel.text}") from None
        except BaseException:
            worker.kill()  # its next reply would answer the wrong request
            raise
        _workers[os.getpid()] = worker
    if isinstance(reply, str):
        raise CompilerError(f"Triton's interpreter failed:\n{reply}\n{kernel.text}")
    for position, changed in reply.items():
        arguments[position][...] = changed


def _start() -> subprocess.Popen[bytes]:
    triton_version()
    return child_process("fusee.backends.triton.interpreter_worker", interprets=True)


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()
