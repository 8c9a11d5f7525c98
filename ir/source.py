"""Finds the line of the user's program that an operation comes from."""

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from types import FrameType, ModuleType, TracebackType
from typing import NamedTuple

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})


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
def package(module: object) -> str:
    return str(module).partition(".")[0]


def package_of(frame: FrameType) -> str:
    return package(frame.f_globals.get("__name__"))


@functools.cache
def _is_users_module(module: object) -> bool:
    return package(module) not in ("fusee", "numpy", "optree", "contextlib", "functools")


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed, rather than one of the user's own files."""
    if not isinstance(module, str) or module == "__main__":
        return False
    top = package(module)
    if top in ("fusee", "numpy") or (top in sys.stdlib_module_names and top not in sys.modules):
        return True
    loaded = sys.modules.get(module)
    file = loaded.__dict__.get("__file__") if type(loaded) is ModuleType else None
    if not isinstance(file, str):
        return module in sys.modules and (top in sys.stdlib_module_names or type(loaded) is not ModuleType)
    return file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or "dist-packages" in file


def library_call() -> tuple[str, Line] | None:
    """The installed function that the user's innermost line has called, if it isn't fusee's, and that line."""
    frame: FrameType | None = sys._getframe(1)
    callee = None
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        callee, frame = callee if "RAISES_AS_PYTHON" in frame.f_globals else frame, frame.f_back
    if frame is None or callee is None or package_of(callee) == "fusee":
        return None
    return f"{package_of(callee)}'s {callee.f_code.co_qualname}", Line(frame.f_code.co_filename, frame.f_lineno)


def user_line() -> Line | None:
    """The innermost line on the stack that is neither fusee's nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users_module(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def call_site() -> object:
    """Tells apart the ways in which the user's code can have got here."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return tuple(
        (id(frame.f_code), frame.f_lasti) for frame in frames if _is_users_module(frame.f_globals.get("__name__"))
    )


def failing_line(traceback: TracebackType | None) -> tuple[Line | None, bool]:
    """The user's innermost line in a traceback, and whether that line had called into fusee.

    A module that only passes on what Python does, errors included, says so with the global RAISES_AS_PYTHON.
    """
    line, in_fusee = None, False
    while traceback is not None:
        frame = traceback.tb_frame
        if _is_users_module(frame.f_globals.get("__name__")):
            line, in_fusee = Line(frame.f_code.co_filename, traceback.tb_lineno), False
        elif package_of(frame) == "fusee" and "RAISES_AS_PYTHON" not in frame.f_globals:
            in_fusee = True
        traceback = traceback.tb_next
    return line, in_fusee
