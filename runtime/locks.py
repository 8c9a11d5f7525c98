"""Locks that are free in a forked child, where the threads that held them don't exist."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _cached_property_locks() -> list[Any]:
    """Before Python 3.12, each cached property has one lock for all instances."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fusee.")]
    classes = {item for module in modules for item in list(vars(module).values()) if type(item) is type}
    members = (member for cls in classes for member in vars(cls).values())
    return [vars(member)["lock"] for member in members if type(member) is functools.cached_property]


def _free_orphaned_locks() -> None:
    for lock in [*_locks, *(_cached_property_locks() if sys.version_info < (3, 12) else ())]:
        if not lock._is_owned():  # the thread that forked goes on to release its own
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_orphaned_locks)
