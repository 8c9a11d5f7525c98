"""Every function that has an implementation of its own, by name."""

import math

import numpy as np
import scipy.special

from fusee.functions.ufuncs import ufunc_method
from fusee.tracing import dispatch

MODULES = {"": np, "linalg.": np.linalg, "fft.": np.fft, "lib.stride_tricks.": np.lib.stride_tricks}
MODULES |= {"math.": math, "scipy.special.": scipy.special}


def is_supported(value):
    if isinstance(value, np.ufunc):
        return ufunc_method(value, "__call__") is not None
    return any(key is value or key is type(value) is not np.ndarray for key in dispatch.IMPLEMENTATIONS)


SUPPORTED = {
    prefix + name: value
    for prefix, module in MODULES.items()
    for name, value in vars(module).items()
    if not name.startswith("_") and is_supported(value)
}
