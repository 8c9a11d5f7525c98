"""Vortices shed by a cylinder in a channel, by the lattice-Boltzmann method (D2Q9, one relaxation time)."""

import harness
import numpy as np

from fusee import jit

CX = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
CY = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
WEIGHTS = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]
LEFTWARD = [3, 6, 7]


def equilibrium(rho, ux, uy):
    feq = np.zeros((9, *rho.shape))
    speed2 = ux**2 + uy**2
    for i in range(9):
        cu = 3 * (CX[i] * ux + CY[i] * uy)
        feq[i] = WEIGHTS[i] * rho * (1 + cu + 0.5 * cu**2 - 1.5 * speed2)
    return feq


class Channel:
    def __init__(self, ny, nx, reynolds=120, speed=0.1):
        y, x = np.mgrid[:ny, :nx]
        radius = ny / 9
        self.solid = (x - nx / 5) ** 2 + (y - ny / 2) ** 2 < radius**2
        self.tau = 0.5 + 3 * speed * 2 * radius / reynolds
        self.ux = np.full((ny, nx), speed)
        self.uy = 0.3 * speed * np.exp(-(((x - 0.3 * nx) / radius) ** 2))  # a gust, to start the shedding early
        self.f = equilibrium(np.ones((ny, nx)), self.ux, self.uy)
        self.inflow = self.f[:, :, 0].copy()

    @jit
    def step(self):
        f = self.f
        f[LEFTWARD, :, -1] = f[LEFTWARD, :, -2]
        f[:, :, 0] = self.inflow

        rho = f.sum(axis=0)
        self.ux = np.sum(f * CX[:, None, None], axis=0) / rho
        self.uy = np.sum(f * CY[:, None, None], axis=0) / rho

        collided = f - (f - equilibrium(rho, self.ux, self.uy)) / self.tau
        for i in range(9):
            collided[i, self.solid] = f[OPPOSITE[i], self.solid]
        for i in range(9):
            f[i] = np.roll(collided[i], (CY[i], CX[i]), axis=(0, 1))


def simulate(steps, ny=64, nx=220):
    channel = Channel(ny, nx)
    for _ in range(steps):
        channel.step()
    return channel.ux, channel.uy, channel.solid


def draw(ux, uy, solid):
    import matplotlib.pyplot as plt

    vorticity = np.ma.array(np.gradient(uy, axis=1) - np.gradient(ux, axis=0), mask=solid)
    figure, axes = plt.subplots(figsize=(10, 3), layout="constrained")
    image = axes.imshow(vorticity, cmap="RdBu_r", vmin=-0.02, vmax=0.02, origin="lower")
    figure.colorbar(image, label="vorticity", shrink=0.8)
    axes.set(title="Flow past a cylinder, Re = 120", facecolor="black")
    return figure


if __name__ == "__main__":
    path = harness.picture_path(__doc__)
    harness.show(draw(*harness.compare(simulate, steps=3000, plain_steps=100)), path)
