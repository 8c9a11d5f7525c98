"""Flow in a square cavity whose lid slides, by finite differences and a pressure projection."""

import harness
import numpy as np

from fusee import jit

PRESSURE_ITERATIONS = 50


def solve_pressure(p, source, h):
    for _ in range(PRESSURE_ITERATIONS):
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * source)
        p[:, 0] = p[:, 1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = p[-2, :]


def ddx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def ddy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def laplacian(f, h):
    return (f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * f[1:-1, 1:-1]) / h**2


@jit
def step(u, v, p, h, dt, viscosity):
    """Advances u, v and p in place, and returns the largest change in u."""
    un, vn = u.copy(), v.copy()
    for new, old in ((u, un), (v, vn)):
        advection = un[1:-1, 1:-1] * ddx(old, h) + vn[1:-1, 1:-1] * ddy(old, h)
        new[1:-1, 1:-1] += dt * (viscosity * laplacian(old, h) - advection)
    u[-1, 1:-1] = 1.0  # the lid

    source = (ddx(u, h) + ddy(v, h)) / dt
    solve_pressure(p, source - source.mean(), h)
    u[1:-1, 1:-1] -= dt * ddx(p, h)
    v[1:-1, 1:-1] -= dt * ddy(p, h)
    return np.abs(u - un).max()


def simulate(steps, n=81, reynolds=100):
    u, v, p = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))
    h, viscosity = 1 / (n - 1), 1 / reynolds
    dt = min(0.2 * h**2 / viscosity, viscosity)
    for _ in range(steps):
        if step(u, v, p, h, dt, viscosity) < 1e-9:
            break
    return u, v, p


def draw(u, v, p):
    import matplotlib.pyplot as plt

    x = np.linspace(0, 1, len(u))
    figure, axes = plt.subplots(figsize=(6.5, 5), layout="constrained")
    figure.colorbar(axes.contourf(x, x, np.hypot(u, v), 20), label="speed")
    axes.streamplot(x, x, u, v, color="white", linewidth=0.6, density=1.4)
    axes.set(title="Lid-driven cavity, Re = 100", xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return figure


if __name__ == "__main__":
    path = harness.picture_path(__doc__)
    harness.show(draw(*harness.compare(simulate, steps=3000, plain_steps=200)), path)
