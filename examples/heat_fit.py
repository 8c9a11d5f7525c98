"""Finds a plate's diffusivity from noisy temperatures, by differentiating a solver that updates arrays in place."""

import numpy as np

import fusee

SIZE, STEPS, DIFFUSIVITY = 32, 100, 0.18


def step(u, diffusivity):
    interior = u[1:-1, 1:-1]
    interior += diffusivity * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * interior)
    u[0] = u[1]  # this edge is insulated, and the others stay cold
    return u


def misfit(diffusivity, start, measured):
    final = fusee.fori_loop(0, STEPS, lambda _, u: step(u, diffusivity), start)
    return np.mean((final - measured) ** 2)


@fusee.jit
def newton_step(diffusivity, start, measured):
    slope, curvature = fusee.value_and_grad(fusee.grad(misfit))(diffusivity, start, measured)
    return diffusivity - slope / curvature


def main():
    start = np.zeros((SIZE, SIZE))
    start[4:12, 10:20] = 1
    measured = start.copy()
    for _ in range(STEPS):  # the same solver, in plain NumPy
        step(measured, DIFFUSIVITY)
    measured += 0.002 * np.random.default_rng(0).standard_normal(measured.shape)

    estimate = np.float64(0.05)
    for number in range(8):
        estimate = newton_step(estimate, start, measured)
        print(f"step {number}: diffusivity {estimate:.5f}")
    print(f"the true value is {DIFFUSIVITY}")
    assert abs(estimate / DIFFUSIVITY - 1) < 0.01


if __name__ == "__main__":
    main()
