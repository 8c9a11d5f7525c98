"""Trains a two-layer network to tell three spirals apart, to at least 97% accuracy on points that it hasn't seen."""

import numpy as np

import fusee

CLASSES, WIDTH, STEPS = 3, 32, 1000


def spirals(rng, n):
    labels, radius = rng.integers(CLASSES, size=n), rng.uniform(0.1, 1, n)
    angle = 2 * np.pi * labels / CLASSES + 5 * radius + 0.2 * rng.standard_normal(n)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), labels


def logits(params, points):
    return np.tanh(points @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss(params, points, labels):
    scores = logits(params, points)
    scores -= scores.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(labels)), labels])


@fusee.jit
def train_step(params, velocity, points, labels, rate):
    """Gradient descent with momentum, in place."""
    value, gradient = fusee.value_and_grad(loss)(params, points, labels)
    for name in params:
        velocity[name] = 0.9 * velocity[name] + gradient[name]
        params[name] -= rate * velocity[name]
    return value


def main():
    rng = np.random.default_rng(0)
    params = {
        "w1": rng.standard_normal((2, WIDTH)),
        "b1": np.zeros(WIDTH),
        "w2": rng.standard_normal((WIDTH, CLASSES)) / np.sqrt(WIDTH),
        "b2": np.zeros(CLASSES),
    }
    velocity = {name: np.zeros_like(value) for name, value in params.items()}
    training, (points, labels) = spirals(rng, 600), spirals(rng, 2000)
    for step in range(STEPS):
        value = train_step(params, velocity, *training, 0.2)
        if step % 200 == 0:
            print(f"step {step}: loss {value:.4f}")
    accuracy = np.mean(logits(params, points).argmax(axis=1) == labels)
    print(f"accuracy on new points: {accuracy:.1%}")
    assert accuracy >= 0.97


if __name__ == "__main__":
    main()
