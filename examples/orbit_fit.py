"""Finds an unseen planet from its star's wobble, by differentiating a solver that is written as plain loops.

Kepler's equation is solved for each date by Newton's method, which stops once it has converged.
"""

import math

import harness
import numpy as np

import fusee

TRUTH = {"speed": 55.0, "period": 11.3, "eccentricity": 0.45, "angle": 0.9, "phase": 2.0}
GUESS = {"speed": 40.0, "period": 11.1, "eccentricity": 0.2, "angle": 0.5, "phase": 2.3}
NOISE = 4.0


def velocities(orbit, days):
    e, result = orbit["eccentricity"], np.empty_like(days)
    for n, day in enumerate(days):
        mean = (2 * math.pi * day / orbit["period"] + orbit["phase"]) % (2 * math.pi)
        anomaly, change = math.pi, 1.0
        while abs(change) > 1e-12:
            change = (anomaly - e * math.sin(anomaly) - mean) / (1 - e * math.cos(anomaly))
            anomaly -= change
        true = math.atan2(math.sqrt(1 - e * e) * math.sin(anomaly), math.cos(anomaly) - e)
        result[n] = orbit["speed"] * (math.cos(true + orbit["angle"]) + e * math.cos(orbit["angle"]))
    return result


@fusee.jit
def improved(orbit, days, measured):
    """Half a step of Gauss and Newton's method."""
    vector, unravel = fusee.tree.ravel(orbit)
    slopes = fusee.jacrev(lambda v: velocities(unravel(v), days))(vector)
    return unravel(vector + 0.5 * np.linalg.solve(slopes.T @ slopes, slopes.T @ (measured - velocities(orbit, days))))


def fit():
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 45, 80))
    measured = velocities(TRUTH, days) + NOISE * rng.standard_normal(len(days))  # the same solver, in plain Python
    orbit = GUESS
    for _ in range(30):
        orbit = improved(orbit, days, measured)
    for name, value in orbit.items():
        print(f"{name}: {value:.2f}, where the truth is {TRUTH[name]}")
    assert np.std(measured - velocities(orbit, days)) < 1.1 * NOISE
    return orbit, days, measured


def draw(orbit, days, measured):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 4))
    line = np.linspace(0, 45, 900)
    axes.plot(line, velocities(GUESS, line), ":", color="grey", label="first guess")
    axes.plot(line, velocities(orbit, line), label="fit")
    axes.errorbar(days, measured, NOISE, fmt=".", color="black", label="measured")
    axes.set(xlabel="day", ylabel="the star's velocity, m/s")
    axes.legend()
    return figure


if __name__ == "__main__":
    path = harness.picture_path(__doc__)
    harness.show(draw(*fit()), path)
