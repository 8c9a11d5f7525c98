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
    float_errors,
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
    ragged,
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
from fusee.tracing import dispatch

for _table in (dispatch.IMPLEMENTATIONS, ragged.FUNCTIONS):
    for _function in filter(_table.__contains__, float_errors.REPORTING):
        _table[_function] = float_errors.reporting(_function.__name__, _table[_function])
