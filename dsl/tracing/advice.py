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


def unknown_value(value: Type, purpose: Purpose) -> TracedValueError:
    line = user_line()
    way_out = _way_out(purpose)
    if called := library_call():
        name, line = called
        way_out = f"It is needed by {name}, which can't be traced. Call that outside jit."
    error = TracedValueError(
        f"Python needs the value of a traced {value} {purpose.value}, "
        f"but that isn't known until the compiled program runs. {way_out}"
    )
    error.line = line
    return error


def _way_out(purpose: Purpose) -> str:
    match purpose:
        case Purpose.BRANCH:
            return (
                "For each element of an array, use np.where. A test of one value compiles in a function whose source "
                "can be read, but not in a generator, a property, an operator's method or a `match`."
            )
        case Purpose.INT | Purpose.FLOAT | Purpose.COMPLEX:
            return (
                "Keep it as an array: astype changes its type. If it is being stored in a global array, or one "
                "computed from globals alone, wrap that in fusee.asarray. "
                "Import numpy and math at the top of the module."
            )
    return (
        "A global array, or one computed from globals alone, is untraced: wrap it in fusee.asarray before writing "
        "it or calling its methods. Wrap a list in np.array, and import numpy at the top of the module."
    )
