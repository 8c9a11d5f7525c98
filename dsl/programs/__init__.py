"""Internal: from a call to a compiled program, and from its buffers back to Python's results."""
