"""What people see beside results: a plan in a notebook, and a long compile's progress on a terminal."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

QUIET_SECONDS = 1.0
_Item = TypeVar("_Item")


def notebook_bundle(graphviz: str, text: str) -> dict[str, str]:
    """A drawing where Graphviz is installed, and the text in any case."""
    bundle = {"text/plain": text}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        drawn = subprocess.run(["dot", "-Tsvg"], input=graphviz.encode(), capture_output=True, check=True, timeout=20)
        bundle["image/svg+xml"] = drawn.stdout.decode()
    return bundle


def with_progress(finished: Iterable[_Item], total: int) -> Iterator[_Item]:
    """Once compiling has taken a while, counts the finished files on one line of the terminal, and erases it after."""
    began, shown = time.monotonic(), ""
    try:
        for count, item in enumerate(finished, 1):
            if (seconds := time.monotonic() - began) >= QUIET_SECONDS and _is_terminal():
                shown = f"fusee: compiled {count} of {total} files in {seconds:.0f} s"
                print(f"\r{shown}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced, or closed
        return False
