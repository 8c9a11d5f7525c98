"""Internal: NumPy's functions on traced arrays, as compositions of the IR's few ops.

Importing a module here registers its functions with `tracing.dispatch`.
"""

from fusee.functions import creation, indexing, masks, products, reductions, shapes, sorting, ufuncs

__all__ = ["creation", "indexing", "masks", "products", "reductions", "shapes", "sorting", "ufuncs"]
