"""The Array API's `fft` extension and the rest of `numpy.fft`, inside and outside jit."""

from fusee.namespaces.fft import *  # noqa: F403
from fusee.namespaces.fft import __all__ as __all__
