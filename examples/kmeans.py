"""Clusters points in the plane with Lloyd's algorithm."""

import functools

import harness
import numpy as np

from fusee import jit


@jit
def step(points, centres):
    """Moves each centre to the mean of the points nearest to it, and returns each point's cluster."""
    distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
    labels = distances.argmin(axis=1)
    for k in range(len(centres)):
        centres[k] = points[labels == k].mean(axis=0)
    return labels


@functools.cache
def blobs(n, clusters):
    """Points around places on a spiral, and first centres that are far apart."""
    rng = np.random.default_rng(0)
    turn = 1 + rng.integers(clusters, size=n)
    points = 4 * np.sqrt(turn)[:, None] * np.stack([np.cos(2.4 * turn), np.sin(2.4 * turn)], axis=1)
    points += rng.standard_normal((n, 2))
    centres = points[:1]
    while len(centres) < clusters:
        farthest = np.linalg.norm(points[:, None] - centres, axis=2).min(axis=1).argmax()
        centres = np.vstack([centres, points[farthest]])
    return points, centres


def simulate(steps, n=100_000, clusters=8):
    points, centres = blobs(n, clusters)
    centres = centres.copy()
    for _ in range(steps):
        labels = step(points, centres)
    return points, centres, labels


def draw(points, centres, labels):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6, 6), layout="constrained")
    axes.scatter(*points[::10].T, c=labels[::10], s=3, cmap="tab10")
    axes.scatter(*centres.T, color="black", marker="x")
    axes.set(title=f"k-means, k = {len(centres)}", aspect="equal")
    return figure


if __name__ == "__main__":
    path = harness.picture_path(__doc__)
    harness.show(draw(*harness.compare(simulate, steps=50, plain_steps=10)), path)
