"""Internal: NumPy's functions on traced arrays, as compositions of the IR's few ops.

Importing a module here registers its functions with `tracing.dispatch`.
"""

from fusee.functions import (  # noqa: F401
    at_length,
    bits,
    calculus,
    contraction,
    creation,
    decompositions,
    diagonals,
    fallback,
    filters,
    fourier,
    grids,
    grouping,
    histograms,
    indexing,
    joining,
    masks,
    math_module,
    nans,
    norms,
    padding,
    pointwise,
    products,
    python_numbers,
    ragged_functions,
    ragged_shapes,
    reductions,
    searching,
    shapes,
    sorting,
    summaries,
    ufuncs,
    writing,
)
