"""Two discs of stars pass close to each other, by direct summation of gravity and leapfrog steps."""

import harness
import numpy as np

from fusee import jit

SOFTENING = 0.1


def accelerations(pos, mass):
    separation = pos[np.newaxis, :, :] - pos[:, np.newaxis, :]
    r2 = np.sum(separation**2, axis=-1) + SOFTENING**2
    pull = mass / (r2 * np.sqrt(r2))
    return np.sum(separation * pull[:, :, np.newaxis], axis=1)


@jit
def step(pos, vel, mass, dt):
    pos += 0.5 * dt * vel
    vel += dt * accelerations(pos, mass)
    pos += 0.5 * dt * vel


def disc(rng, n, centre, drift):
    """Light stars on circular orbits around a heavy one."""
    r, angle = rng.uniform(0.2, 1, n), rng.uniform(0, 2 * np.pi, n)
    r[0] = 0
    speed = r / (r**2 + SOFTENING**2) ** 0.75
    pos = np.stack([r * np.cos(angle), r * np.sin(angle), 0.02 * r * rng.standard_normal(n)], axis=1)
    vel = np.stack([-speed * np.sin(angle), speed * np.cos(angle), np.zeros(n)], axis=1)
    mass = np.full(n, 0.05 / n)
    mass[0] = 1
    return pos + centre, vel + drift, mass


def simulate(steps, n=1000, dt=0.01):
    rng = np.random.default_rng(0)
    discs = [disc(rng, n // 2, side * np.array([2, 1, 0]), side * np.array([-0.42, 0.05, 0])) for side in (1, -1)]
    pos, vel, mass = (np.concatenate(parts) for parts in zip(*discs))
    for _ in range(steps):
        step(pos, vel, mass, dt)
    return pos, vel


def draw(pos, vel):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 6), layout="constrained")
    for stars in np.split(pos, 2):
        axes.scatter(stars[:, 0], stars[:, 1], s=4)
    axes.set(title="Tidal tails after a close pass", xlim=(-5, 5), ylim=(-5, 5), aspect="equal")
    return figure


if __name__ == "__main__":
    path = harness.picture_path(__doc__)
    harness.show(draw(*harness.compare(simulate, steps=650, plain_steps=15)), path)
