"""The runtime's C side: the thread pool, the plan runner and the BLAS calls, in `native/`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cffi

from fusee.runtime import locks

ffi = cffi.FFI()
ffi.cdef("""
    int64_t fz_run(const int64_t *table, int64_t *slots);
    void fz_copy(int64_t target, int64_t source, int64_t bytes);
    void fz_set_threads(int count);
    void *dlopen(const char *path, int flags);
    void *dlsym(void *library, const char *name);
    char *dlerror(void);
""")
_libc: Any = ffi.dlopen(None)
_lock = locks.new_lock()
_loaded: list[Support] = []

# Builds a shared library from C source. The runtime may not import a backend, so `fusee` supplies it.
build_library: Callable[..., Path] = NotImplemented


class Library:
    """A shared library, for the addresses of its functions. It stays loaded: threads may be inside it."""

    def __init__(self, path: str | Path) -> None:
        self._handle = _libc.dlopen(os.fsencode(path), os.RTLD_NOW)
        if not self._handle:
            raise OSError(os.fsdecode(ffi.string(_libc.dlerror())))

    def address(self, name: str) -> int:
        """Zero if there is no such function."""
        return int(ffi.cast("intptr_t", _libc.dlsym(self._handle, name.encode())))

    def function(self, name: str, declaration: str) -> Any:
        return ffi.cast(declaration, self.address(name))


class Support(Library):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        functions: Any = ffi.dlopen(self._handle)
        self._functions, self.run, self.copy = functions, functions.fz_run, functions.fz_copy
        self.set_threads = functions.fz_set_threads
        self.set_threads(thread_count())


def source(*names: str) -> str:
    return "\n".join((Path(__file__).parent / "native" / name).read_text() for name in names)


def load() -> Support:
    if not _loaded:
        path = build_library(source("pool.c", "runner.c", "matmul.c"))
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
