"""The Array API's `linalg` extension and the rest of `numpy.linalg`, inside and outside jit."""

from fusee.namespaces.linalg import *  # noqa: F403
from fusee.namespaces.linalg import __all__ as __all__
