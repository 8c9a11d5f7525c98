"""Views before and after a matrix product launch no kernel and copy nothing."""

import numpy as np

import fusee


def split_heads(x, weights):
    projected = x[8:] @ weights.T  # BLAS gets the slice as an offset, and the transpose as a flag
    return projected.reshape(-1, 4, 16).transpose(1, 0, 2)[None]


rng = np.random.default_rng(0)
args = rng.standard_normal((40, 32)), rng.standard_normal((64, 32))

for backend in ("c", "triton"):
    lowered = fusee.jit(split_heads, backend=backend).lower(*args)
    print(f"{backend}:", lowered.explain(), sep="\n")
    assert (lowered.stats.library_calls, lowered.stats.kernels, lowered.stats.copies) == (1, 0, 0)

# The result is the same view of the product that NumPy returns.
ours, numpys = fusee.jit(split_heads)(*args), split_heads(*args)
np.testing.assert_allclose(ours, numpys, atol=1e-12)
assert ours.strides[1:] == numpys.strides[1:]
