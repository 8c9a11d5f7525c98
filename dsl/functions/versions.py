"""Where NumPy's own behaviour has changed. fusee follows the version that is installed."""

import numpy as np


def _since(version: str) -> bool:
    return bool(np.lib.NumpyVersion(np.__version__) >= f"{version}.0.dev0")


# A Python int that doesn't fit used to wrap in these functions. Now it raises, as in a ufunc.
WHERE_WRAPS = not _since("2.5")
CHOOSE_AND_CONCATENATE_WRAP = not _since("2.6")

RECIPROCAL_OF_ZERO_IS_INFINITE = _since("2.6")  # of a complex zero, in its real part
