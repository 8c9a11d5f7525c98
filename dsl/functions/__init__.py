"""Internal: NumPy's functions on traced arrays, as compositions of the IR's few ops.

Importing a module here registers its functions with `tracing.dispatch`.
"""

from fusee.functions import (  # noqa: F401
    bits,
    calculus,
    creation,
    diagonals,
    grids,
    indexing,
    joining,
    masks,
    nans,
    padding,
    pointwise,
    products,
    reductions,
    shapes,
    sorting,
    summaries,
    ufuncs,
    writing,
)
