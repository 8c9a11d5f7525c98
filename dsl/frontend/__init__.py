"""Reads the user's Python, so that its own `if`, `for` and `while` compile, and all that it reads and writes is live.

`syntax/` rewrites a function so that each statement that tracing can't see calls a hook. A hook runs the statement as
Python would if it can, and otherwise traces it as a branch or a loop. Importing a module here registers its hooks.
"""

from fusee.frontend import (
    branches,
    calls,
    folds,
    generators,
    loops,
    machine,
    messages,
    numbers,
    questions,
    raising,
    stores,
)
from fusee.frontend.state import callables, holders

__all__ = ["branches", "callables", "calls", "folds", "generators", "loops", "messages", "numbers", "questions"]
__all__ += ["holders", "machine", "raising", "stores"]
