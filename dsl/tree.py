"""Functions on pytrees: whatever `jit` takes apart into arrays and numbers."""

from fusee.namespaces.tree import flatten, leaves, map, ravel, structure, unflatten

__all__ = ["flatten", "leaves", "map", "ravel", "structure", "unflatten"]
