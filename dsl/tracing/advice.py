"""What to tell a user whose Python needs a value that only the compiled program will know."""

from __future__ import annotations

import enum

from fusee.ir.errors import TracedValueError
from fusee.ir.graph import Type
from fusee.ir.source import library_call, user_line


class Purpose(enum.Enum):
    CALL = "to call NumPy or Python on it"
    ARRAY = "to make an untraced NumPy array of it, or to index one with it"
    BRANCH = "for a branch"
    INT = "as an int"
    FLOAT = "as a float"
    COMPLEX = "as a complex number"
    INDEX = "as a size or as an index into something untraced"
    KEY = "as a key"
    TEXT = "to look at the text that it is formatted in"


def unknown_value(value: Type, purpose: Purpose) -> TracedValueError:
    line = user_line()
    way_out = _way_out(purpose)
    if called := library_call():
        name, line = called
        way_out = (
            f"It is needed by {name}, which can't be traced. Call that outside jit, or through fusee.pure_callback."
        )
    error = TracedValueError(
        f"Python needs the value of a traced {value} {purpose.value}, "
        f"but that isn't known until the compiled program runs. {way_out}"
    )
    error.line = line
    return error


def _way_out(purpose: Purpose) -> str:
    if purpose is Purpose.BRANCH:
        return (
            "For each element of an array, use np.where. A test of one value compiles in a function whose source "
            "can be read, but not in a generator or a `match`."
        )
    return "Keep it in arrays (astype changes a type, and np.array makes one of a list), or do this part outside jit."
