"""Reads the user's Python, so that its own `if`, `for` and `while` compile.

`syntax/` rewrites a function so that each statement that tracing can't see calls a hook. A hook runs the statement as
Python would if it can, and otherwise traces it as a branch or a loop. Importing a module here registers its hooks.
"""

from fusee.frontend import branches, calls, draws, folds, loops, messages, numbers, raising, stores

__all__ = ["branches", "calls", "draws", "folds", "loops", "messages", "numbers", "raising", "stores"]
