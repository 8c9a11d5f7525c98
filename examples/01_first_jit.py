"""Put jit on a NumPy function, and see which calls compile."""

import numpy as np

import fusee


def softmax(x, temperature):
    weights = np.exp((x - x.max(axis=1, keepdims=True)) / temperature)
    return weights / weights.sum(axis=1, keepdims=True)


compiled = fusee.jit(softmax)  # or write @fusee.jit above the function
x = np.random.default_rng(0).standard_normal((100, 50))

# The first call traces the function and compiles it. NumPy arrays go in, and NumPy arrays come out.
np.testing.assert_allclose(compiled(x, 1.0), softmax(x, 1.0))
print("first call:", compiled.cache_info())

# New values, of arrays or of Python numbers, reuse the program.
np.testing.assert_allclose(compiled(2 * x, 0.5), softmax(2 * x, 0.5))
print("new values:", compiled.cache_info())
assert compiled.cache_info().misses == 1

# A new shape, dtype or stride needs another.
assert compiled(x.astype(np.float32), 1.0).dtype == np.float32
print("new dtype: ", compiled.cache_info())
assert compiled.cache_info().misses == 2
