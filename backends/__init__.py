"""Internal: from a kernel to source text to machine code."""
