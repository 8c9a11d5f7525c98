"""Compiles a wave simulation that is plain NumPy, checks it against NumPy, and prints the speed-up."""

import time

import numpy as np

import fusee


def step(height, velocity, dt):
    """One step of a damped wave equation, in place. Returns the kinetic energy."""
    neighbours = height[2:, 1:-1] + height[:-2, 1:-1] + height[1:-1, 2:] + height[1:-1, :-2]
    velocity[1:-1, 1:-1] += dt * (neighbours - 4 * height[1:-1, 1:-1] - 0.1 * np.tanh(velocity[1:-1, 1:-1]))
    height += dt * velocity
    return 0.5 * np.sum(velocity**2)


def simulate(advance, steps, size=768):
    x = np.linspace(-1, 1, size)
    height = np.exp(-200 * (x[:, None] ** 2 + x**2))
    velocity = np.zeros_like(height)
    start = time.perf_counter()
    energies = [advance(height, velocity, 0.5) for _ in range(steps)]
    return height, energies, time.perf_counter() - start


def main():
    compiled = fusee.jit(step)
    *_, first_call = simulate(compiled, 1)
    height, energies, ours = simulate(compiled, 100)
    want_height, want_energies, numpys = simulate(step, 100)
    np.testing.assert_allclose(height, want_height, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(energies, want_energies, rtol=1e-9)
    print(compiled.lower(height, height.copy(), 0.5).explain())
    print(f"First call, with compiling: {first_call:.2f} s")
    print(f"100 steps: NumPy {numpys * 1e3:.0f} ms, fusee {ours * 1e3:.0f} ms")
    print(f"The results match NumPy. Speed-up: {numpys / ours:.1f}x")


if __name__ == "__main__":
    main()
