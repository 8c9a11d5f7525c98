"""Internal: NumPy's functions on traced arrays, as compositions of the IR's few ops.

Importing a module here registers its functions with `tracing.dispatch`.
"""

from fusee.functions import (
    contraction,
    creation,
    decompositions,
    filters,
    fourier,
    histograms,
    indexing,
    masks,
    norms,
    products,
    reductions,
    searching,
    shapes,
    sorting,
    ufuncs,
)

__all__ = [
    "contraction",
    "creation",
    "decompositions",
    "filters",
    "fourier",
    "histograms",
    "indexing",
    "masks",
    "norms",
    "products",
    "reductions",
    "searching",
    "shapes",
    "sorting",
    "ufuncs",
]
