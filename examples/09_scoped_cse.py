"""A masked region of a kernel reuses what the code around it has computed."""

import numpy as np

import fusee


def overlay(x):
    costly = np.exp(x)
    # Each part of the concatenation is a masked region. Both need `costly`, and so does the sum outside them.
    return np.concatenate([costly[:10] * 2, costly[10:] + 1]) + costly


x = np.linspace(0, 1, 40)
np.testing.assert_allclose(fusee.jit(overlay)(x), overlay(x))

# One load, one exp, and each constant and mask defined once.
triton = fusee.jit(overlay, backend="triton").lower(x).source
print(triton)
assert triton.count("tl.load(") == triton.count("libdevice.exp(") == 1

# Where it can, the C backend gives each region a loop of its own instead, with no mask at all.
print(fusee.jit(overlay).lower(x).source)
