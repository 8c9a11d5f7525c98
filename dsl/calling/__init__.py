"""Internal: from a call of a jitted function to a compiled program, and back to its results."""
