"""One line on the terminal that says what a long compile is doing."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 1.0
TICK_SECONDS = 0.25


@contextlib.contextmanager
def shown(describe: Callable[[], str]) -> Iterator[None]:
    """Once the block has taken a while, shows what `describe` returns, unless that is empty. Erases it after."""
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(describe, done), name="fusee progress", daemon=True)
    try:
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # stderr is gone, or Python is exiting
            if sys.stderr.isatty():
                ticker.start()
        yield
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()


def _tick(describe: Callable[[], str], done: threading.Event) -> None:
    began, line = time.monotonic(), ""
    with contextlib.suppress(OSError, ValueError):  # the terminal has closed
        while not done.wait(TICK_SECONDS):
            seconds, text = time.monotonic() - began, describe()
            line = _replace(line, f"fusee, {seconds:.0f} s: {text}" if text and seconds >= QUIET_SECONDS else "")
        _replace(line, "")


def _replace(old: str, new: str) -> str:
    new = new[: shutil.get_terminal_size().columns - 1]  # a line that wraps can't be overwritten
    if new != old:
        print("\r" + new.ljust(len(old)) + "\r" * (not new), end="", file=sys.stderr, flush=True)
    return new
