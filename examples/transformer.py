"""The forward pass of a small decoder-only transformer with random weights."""

import functools
import math

import harness
import numpy as np

from fusee import jit


def layer_norm(x, gain, bias):
    return gain * (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def attention(x, block, heads):
    batch, length, width = x.shape
    q, k, v = (x @ block["qkv"]).reshape(batch, length, 3, heads, width // heads).transpose(2, 0, 3, 1, 4)
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(width // heads)
    position = np.arange(length)
    scores = np.where(position[:, None] >= position, scores, -np.inf)
    mixed = softmax(scores) @ v
    return mixed.transpose(0, 2, 1, 3).reshape(batch, length, width) @ block["out"]


@jit
def forward(params, tokens, heads):
    """For each position, the probability of each next token."""
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        x += attention(layer_norm(x, *block["norm1"]), block, heads)
        x += gelu(layer_norm(x, *block["norm2"]) @ block["up"]) @ block["down"]
    return softmax(layer_norm(x, *params["norm"]) @ params["tokens"].T)


@functools.cache
def random_model(layers, width, vocabulary, length):
    rng = np.random.default_rng(0)

    def weights(*shape):
        return rng.standard_normal(shape, np.float32) / math.sqrt(shape[0])

    def norm():
        return 1 + weights(width), weights(width)

    def block():
        shapes = {
            "qkv": (width, 3 * width),
            "out": (width, width),
            "up": (width, 4 * width),
            "down": (4 * width, width),
        }
        return {"norm1": norm(), "norm2": norm()} | {name: weights(*shape) for name, shape in shapes.items()}

    blocks = [block() for _ in range(layers)]
    return {"tokens": weights(vocabulary, width), "positions": weights(length, width), "blocks": blocks, "norm": norm()}


def simulate(steps, layers=4, width=128, heads=4, vocabulary=512, batch=4, length=128):
    params = random_model(layers, width, vocabulary, length)
    rng = np.random.default_rng(1)
    for _ in range(steps):
        probabilities = forward(params, rng.integers(vocabulary, size=(batch, length)), heads)
    return (probabilities,)


if __name__ == "__main__":
    (probabilities,) = harness.compare(simulate, steps=30, plain_steps=5)
    print("likeliest next tokens:", probabilities[:, -1].argmax(axis=-1))
