"""Compiles a wave simulation in plain NumPy and a table in plain loops, checks them, and prints the speed-ups."""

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


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i, letter in enumerate(a, 1):
        corner, row[0] = row[0], i
        for j in range(1, len(row)):
            swap = corner if letter == b[j - 1] else corner + 1
            corner, row[j] = row[j], min(swap, row[j] + 1, row[j - 1] + 1)
    return row[-1]


def show_loops():
    compiled, (a, b) = fusee.jit(edit_distance), np.random.default_rng(0).integers(0, 4, (2, 800))
    answers, seconds = [], []
    for function in (compiled, compiled, edit_distance):
        start = time.perf_counter()
        answers.append(function(a, b))
        seconds.append(time.perf_counter() - start)
    first_call, ours, pythons = seconds
    assert answers[1] == answers[2]
    print(f"\nAn edit distance, in Python's own loops. First call: {first_call:.2f} s")
    print(f"Python {pythons * 1e3:.0f} ms, fusee {ours * 1e3:.1f} ms, with the same answer.", end=" ")
    print(f"Speed-up: {pythons / ours:.0f}x")


def show_arrays():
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
    show_arrays()
    show_loops()
