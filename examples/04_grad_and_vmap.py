"""Differentiate a NumPy function, and map it over a batch."""

import numpy as np

import fusee


def loss(params, x, y):
    """Of one example."""
    return (np.sum(params["weights"] * x) + params["bias"] - y) ** 2


rng = np.random.default_rng(0)
params = {"weights": rng.standard_normal(3), "bias": 0.5}
xs, ys = rng.standard_normal((5, 3)), rng.standard_normal(5)

# The gradient by the first argument has that argument's structure.
gradient = fusee.grad(loss)
print("one example:", gradient(params, xs[0], ys[0]))

# vmap shares the parameters and maps the rest. Put jit outermost, or every call traces again.
per_example = fusee.jit(fusee.vmap(gradient, in_axes=(None, 0, 0)))
found = per_example(params, xs, ys)
print("each example:", found["weights"], sep="\n")

residuals = xs @ params["weights"] + params["bias"] - ys
np.testing.assert_allclose(found["bias"], 2 * residuals)
np.testing.assert_allclose(found["weights"], 2 * residuals[:, None] * xs)
