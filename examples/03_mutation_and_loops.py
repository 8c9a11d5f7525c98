"""Write into arguments and objects, and keep a long loop inside the compiled program."""

import numpy as np

import fusee


def diffuse(u, rate):
    interior = u[1:-1]  # a view, as in NumPy
    interior += rate * (u[2:] - 2 * interior + u[:-2])
    return u


class Rod:
    def __init__(self, n):
        self.u, self.steps = np.zeros(n), 0
        self.u[n // 2] = 1

    @fusee.jit
    def advance(self, steps, rate):
        for _ in range(steps):  # it stays a loop, for any number of steps
            diffuse(self.u, rate)
            self.steps += 1


# A write to an argument reaches the caller's array.
ours, numpys = Rod(101).u, Rod(101).u
fusee.jit(diffuse)(ours, 0.25)
diffuse(numpys, 0.25)
np.testing.assert_array_equal(ours, numpys)

# So does an attribute that a method rebinds.
rod = Rod(101)
rod.advance(1000, 0.25)
for _ in range(999):
    diffuse(numpys, 0.25)
np.testing.assert_array_equal(rod.u, numpys)
print(f"After {rod.steps} steps the peak is {rod.u.max():.4f}, and every bit equals NumPy's.")
print(rod.advance.lower(1000, 0.25).explain())
