"""`scipy.spatial.distance.cdist`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusee.functions.slopes import with_slope_of
from fusee.ir.dtypes import F64
from fusee.ir.errors import ShapeError
from fusee.scientific.tables import Table, require
from fusee.tracing.operands import converted

FUNCTIONS = Table("scipy.spatial.distance")
resolve = FUNCTIONS.resolve
_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


@FUNCTIONS.add
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, p: Any = 2) -> Any:
    a, b = converted(XA, F64), converted(XB, F64)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ShapeError("XA and XB must be 2-dimensional arrays with the same number of columns.")
    if metric in ("cosine", "correlation"):
        a, b = (x - x.mean(1, keepdims=True) if metric == "correlation" else x for x in (a, b))
        cosines = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        return 1 - with_slope_of(np.clip(cosines, -1, 1), lambda: cosines)
    if metric == "sqeuclidean":
        return np.sum((a[:, None] - b) ** 2, -1)
    require(metric in (*_ORDERS, "minkowski"), f"metric={metric!r}")
    return np.linalg.vector_norm(a[:, None] - b, axis=-1, ord=_ORDERS.get(metric, p))
