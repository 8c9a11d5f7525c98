"""Finds the line of the user's program that an operation comes from."""

import functools
import linecache
import os
import sys
from types import FrameType, TracebackType
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def describe(self) -> str:
        place = f"at {self.file}:{self.number}"
        return f"{place}\n    {self.text}" if self.text else place


@functools.cache
def _package(module: object) -> str:
    return str(module).partition(".")[0]


def package_of(frame: FrameType) -> str:
    return _package(frame.f_globals.get("__name__"))


@functools.cache
def _is_users_module(module: object) -> bool:
    return _package(module) not in ("fusee", "numpy", "optree", "contextlib", "functools")


def user_line() -> Line | None:
    """The innermost line on the stack that is neither fusee's nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users_module(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def failing_line(traceback: TracebackType | None) -> tuple[Line | None, bool]:
    """The user's innermost line in a traceback, and whether that line had called into fusee."""
    line, in_fusee = None, False
    while traceback is not None:
        frame = traceback.tb_frame
        if _is_users_module(frame.f_globals.get("__name__")):
            line, in_fusee = Line(frame.f_code.co_filename, traceback.tb_lineno), False
        elif package_of(frame) == "fusee":
            in_fusee = True
        traceback = traceback.tb_next
    return line, in_fusee
