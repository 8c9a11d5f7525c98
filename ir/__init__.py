"""Internal: the graph IR, its passes, the kernel IR, fusion and planning. Imports only NumPy."""
