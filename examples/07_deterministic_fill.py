"""Find a read of uninitialised memory, by having `empty` filled with NaN."""

import numpy as np

import fusee


@fusee.jit
def differences(x):
    result = np.empty_like(x)
    result[1:] = x[1:] - x[:-1]  # the bug: nothing sets result[0]
    return result


@fusee.jit
def gram(x):
    return np.tanh(x @ x.T).sum()


x = np.arange(4.0)
with fusee.deterministic(fill_uninitialized=True):
    print("compiled:", differences(x))
    print("eager:   ", fusee.empty(2), fusee.empty(2, dtype=np.int8), fusee.empty(2, dtype=bool))
    assert np.isnan(differences(x)[0])

    # Only your own arrays are filled. The compiler's temporaries, like this product, cost nothing extra.
    stats = gram.lower(np.ones((8, 8))).stats
    print(stats)
    assert stats.temp_bytes > 0 and stats.fills == 0
