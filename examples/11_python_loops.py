"""Python's own `for`, `while` and `if`: what is compiled, what runs in parallel, and what a failure looks like."""

import math

import numpy as np

import fusee


def eccentric_anomaly(mean, eccentricity):
    """Solves Kepler's equation by Newton's method. A helper needs no decorator."""
    angle = math.pi
    while abs(miss := angle - eccentricity * math.sin(angle) - mean) > 1e-12:
        angle -= miss / (1 - eccentricity * math.cos(angle))
    return angle


@fusee.jit
def distances(means, eccentricities):
    found = np.empty_like(means)
    for i, (mean, eccentricity) in enumerate(zip(means, eccentricities)):
        if not 0 <= eccentricity < 1:
            raise ValueError(f"orbit {i} is open: its eccentricity is {eccentricity:.2f}")
        found[i] = 1 - eccentricity * math.cos(eccentric_anomaly(mean, eccentricity))
    return found


rng = np.random.default_rng(0)
means, eccentricities = rng.uniform(0, 2 * math.pi, 5000), rng.uniform(0, 0.9, 5000)
with fusee.disable_jit():
    plain = distances(means, eccentricities)
np.testing.assert_allclose(distances(means, eccentricities), plain, rtol=1e-10)

# No trip of the `for` depends on another, so they are shared among the cores. Those of the `while` must run in order.
for line in distances.lower(means, eccentricities).explain().splitlines():
    if "loop" in line and "stored" not in line and ".py:" not in line.split()[0]:
        print(line.strip())

# The exception is your own, from the earliest trip that raises it.
eccentricities[[1234, 4000]] = 1.5
try:
    distances(means, eccentricities)
except ValueError as error:
    print(error)
