"""The runtime's C side: the thread pool, the plan runner and the BLAS calls, in `native/`."""

from __future__ import annotations

import ctypes
import math
import os
from pathlib import Path
from typing import Any

import _cffi_backend

from fusee.backends.c.compiler import build_library
from fusee.runtime import locks, slots

# cffi's compiled half reads C types by itself. `cffi.FFI` would import a C parser, a fifth of fusee's import time.
ffi: Any = _cffi_backend.FFI()
_PARTS = "pool.c", "links.c", "entries.c", "positions.c", "waves.c", "runner.c", "matmul.c", "gpu_libraries.c"
_lock = locks.new_lock()
_loaded: list[Support] = []


class Library:
    """A shared library, for the addresses of its functions. It stays loaded: threads may be inside it."""

    def __init__(self, path: str | Path) -> None:
        self._library = ctypes.CDLL(os.fspath(path))

    def address(self, name: str) -> int:
        """Zero if there is no such function."""
        return ctypes.cast(getattr(self._library, name, 0), ctypes.c_void_p).value or 0

    def function(self, name: str, declaration: str) -> Any:
        return ffi.cast(declaration, self.address(name))


class Support(Library):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.run = self.function("fz_run", "int64_t (*)(const int64_t *, int64_t *)")
        self.start = self.function("fz_start", "int64_t (*)(const int64_t *, const char *)")
        self.end = self.function("fz_end", "void (*)(int64_t *)")
        self.copy = self.function("fz_copy", "void (*)(int64_t, int64_t, int64_t)")
        self.set_threads = self.function("fz_set_threads", "void (*)(int)")
        self.set_threads(thread_count())


def source(*names: str) -> str:
    return "\n".join((Path(__file__).parent / "native" / name).read_text() for name in names)


def load() -> Support:
    if not _loaded:
        path = build_library(slots.c_definitions() + source(*_PARTS))
        with _lock:
            if not _loaded:
                _loaded.append(Support(path))
    return _loaded[0]


def thread_count() -> int:
    """FUSEE_NUM_THREADS, or else the cores that this process may use."""
    if chosen := os.environ.get("FUSEE_NUM_THREADS"):
        if not chosen.strip().isdigit() or int(chosen) < 1:
            raise ValueError(f"FUSEE_NUM_THREADS must be a positive whole number, not {chosen!r}")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]  # as Dask and joblib set for their workers
    return max(1, min(cores, _cgroup_cores() or cores, int(shared) if shared.isdigit() and int(shared) else cores))


def _cgroup_cores() -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None


def is_loaded() -> bool:
    return bool(_loaded)
