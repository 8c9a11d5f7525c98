"""Bounds the work of one trace, with its regions, so that a runaway Python loop ends in an error."""

from fusee.ir.errors import UnsupportedError

MOST_OPERATIONS = 300_000
MOST_LIGHT_STEPS = 1_000_000  # an operation on array elements comes with a few


class Length:
    def __init__(self) -> None:
        self.operations = self.light_steps = 0

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            raise too_long(f"{MOST_OPERATIONS:,} operations")

    def count_light_step(self) -> None:
        self.light_steps += 1
        if self.light_steps > MOST_LIGHT_STEPS:
            raise too_long(f"{MOST_LIGHT_STEPS:,} views, copies, constants and operations on scalar arguments")


class TooLong(UnsupportedError):
    """The trace has reached a limit."""


def too_long(limit: str) -> TooLong:
    return TooLong(
        f"the trace is too long: it has reached {limit}. "
        "Make its long loops go over ranges or arrays, or jit one step and loop in Python."
    )
