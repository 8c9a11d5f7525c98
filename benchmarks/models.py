"""Whole models: forward only, with random weights in float32. Run with `--suite models`.

Nothing is created inside a function and nothing is written in place, so that the same text runs under every peer.
"""

import numpy as np

WORKLOADS = {}


def workload(fn):
    WORKLOADS[fn.__name__] = fn
    return fn


def _weights(data, *shape):
    """Scaled by the contracted axis, so that activations stay near 1."""
    return data.signed(*shape) * shape[-2] ** -0.5


def _softmax(xp, x):
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def _masked(x):
    """The score of what is not attended to. torch refuses a number that a half has no room for."""
    return -1e30 if x.dtype.itemsize > 2 else -np.inf


def _sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def _relu(xp, x):
    return xp.where(x > 0, x, 0.0)


def _gelu(xp, h):
    return 0.5 * h * (1 + xp.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


def _layer_norm(xp, x, gain):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * gain


def _rms_norm(xp, x, gain):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def _heads(xp, x, count):
    """(batch, length, width) as (batch, count, length, width / count)."""
    return xp.swapaxes(x.reshape(x.shape[0], x.shape[1], count, -1), 1, 2)


def _zero_border(xp, x):
    """One pixel of zeros around (batch, height, width, channels)."""
    row = xp.zeros_like(x[:, :1])
    x = xp.concatenate([row, x, row], axis=1)
    column = xp.zeros_like(x[:, :, :1])
    return xp.concatenate([column, x, column], axis=2)


@workload
def transformer_prefill(xp, data, big):
    """Two GPT-2 blocks over a prompt, with a causal mask, and the logits of the last position."""
    batch, length, width, heads, vocabulary = (8, 1024, 768, 12, 32000) if big else (2, 256, 256, 4, 4096)

    def f(tokens, position, table, places, gains, qkv, out, up, down):
        x = table[tokens] + places
        causal = position[:, None] >= position[None, :]
        for i in range(2):
            mixed = _layer_norm(xp, x, gains[2 * i]) @ qkv[i]
            q, k, v = (_heads(xp, mixed[:, :, j * width : (j + 1) * width], heads) for j in range(3))
            scores = xp.where(causal, q @ xp.swapaxes(k, -1, -2) * (width // heads) ** -0.5, _masked(q))
            x = x + xp.swapaxes(_softmax(xp, scores) @ v, 1, 2).reshape(batch, length, width) @ out[i]
            x = x + _gelu(xp, _layer_norm(xp, x, gains[2 * i + 1]) @ up[i]) @ down[i]
        return _layer_norm(xp, x[:, -1], gains[4]) @ table.T

    return f, (
        data.indices(vocabulary, batch, length),
        np.arange(length),
        data.signed(vocabulary, width),
        data.signed(length, width),
        data.positive(5, width),
        _weights(data, 2, width, 3 * width),
        _weights(data, 2, width, width),
        _weights(data, 2, width, 4 * width),
        _weights(data, 2, 4 * width, width),
    )


@workload
def decode_step(xp, data, big):
    """One token for each sequence through four Llama-style blocks. Each sequence has filled a different part of its
    cache. Returns the logits, and the new keys and values for the caller to store."""
    batch, slots, width, heads, vocabulary = (16, 1024, 1024, 16, 32000) if big else (4, 256, 256, 4, 4096)
    layers, size = 4, width // heads

    def f(tokens, filled, slot, keys, values, table, gains, qkv, out, up, down):
        x = table[tokens]
        seen = (slot[None, :] < filled[:, None])[:, None, None, :]
        fresh = []
        for i in range(layers):
            mixed = (_rms_norm(xp, x, gains[2 * i]) @ qkv[i]).reshape(batch, 3, heads, 1, size)
            q, k, v = mixed[:, 0] * size**-0.5, mixed[:, 1], mixed[:, 2]
            past = xp.where(seen, q @ xp.swapaxes(keys[i], -1, -2), _masked(q))
            weight = _softmax(xp, xp.concatenate([past, xp.sum(q * k, axis=-1, keepdims=True)], axis=-1))
            x = x + (weight[..., :-1] @ values[i] + weight[..., -1:] * v).reshape(batch, width) @ out[i]
            h = _rms_norm(xp, x, gains[2 * i + 1]) @ up[i]
            gate = h[:, : 3 * width]
            x = x + (gate * _sigmoid(xp, gate) * h[:, 3 * width :]) @ down[i]
            fresh += [k, v]
        return _rms_norm(xp, x, gains[-1]) @ table.T, xp.stack(fresh)

    return f, (
        data.indices(vocabulary, batch),
        data.indices(slots // 2, batch) + slots // 2,
        np.arange(slots),
        data.signed(layers, batch, heads, slots, size),
        data.signed(layers, batch, heads, slots, size),
        data.signed(vocabulary, width),
        data.positive(2 * layers + 1, width),
        _weights(data, layers, width, 3 * width),
        _weights(data, layers, width, width),
        _weights(data, layers, width, 6 * width),
        _weights(data, layers, 3 * width, width),
    )


@workload
def conv_net(xp, data, big):
    """Three 3x3 convolutions by im2col, each with a folded batch norm, ReLU and 2x2 max pooling, then a classifier."""
    batch, side, c = (256, 64, 32) if big else (16, 32, 16)

    def f(x, w1, w2, w3, scale, shift, head):
        for i, w in enumerate((w1, w2, w3)):
            n, s, channels = x.shape[0], x.shape[1], w.shape[1]
            padded = _zero_border(xp, x)
            patches = xp.concatenate([padded[:, a : a + s, b : b + s] for a in range(3) for b in range(3)], axis=3)
            x = _relu(xp, patches.reshape(n * s * s, -1) @ w * scale[i, :channels] + shift[i, :channels])
            x = xp.amax(x.reshape(n, s // 2, 2, s // 2, 2, channels), axis=(2, 4))
        return _softmax(xp, xp.mean(x, axis=(1, 2)) @ head)

    filters = (_weights(data, 9 * a, b) for a, b in ((3, c), (c, 2 * c), (2 * c, 4 * c)))
    image = data.signed(batch, side, side, 3)
    return f, (image, *filters, data.positive(3, 4 * c), data.signed(3, 4 * c), _weights(data, 4 * c, 100))


@workload
def corner_response(xp, data, big):
    """Harris corners of RGB images: grey, a separable 7-tap blur, differences, and three more blurs."""
    batch, height, width = (16, 1080, 1920) if big else (2, 480, 640)

    def f(rgb, taps):
        def blur(x):
            x = sum(taps[i] * x[:, :, i : x.shape[2] - 6 + i] for i in range(7))
            return sum(taps[i] * x[:, i : x.shape[1] - 6 + i] for i in range(7))

        grey = blur(0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2])
        dx, dy = grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
        xx, yy, xy = blur(dx * dx), blur(dy * dy), blur(dx * dy)
        return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2

    return f, (data.positive(batch, height, width, 3), np.array([1, 6, 15, 20, 15, 6, 1], np.float32) / 64)


@workload
def mixture_of_experts(xp, data, big):
    """Top-2 routing at decode time: each token gathers its two experts' matrices. Fused, they are never copied."""
    tokens, experts, width, hidden = (256, 64, 1024, 512) if big else (32, 16, 256, 128)

    def f(x, expert, router, up, down):
        chance = _softmax(xp, x @ router)
        y, total = 0, 0
        for _ in range(2):
            pick, weight = xp.argmax(chance, axis=-1), xp.amax(chance, axis=-1, keepdims=True)
            h = x[:, None, :] @ up[pick]
            y, total = y + weight * ((h * _sigmoid(xp, h)) @ down[pick])[:, 0], total + weight
            chance = xp.where(expert[None, :] == pick[:, None], -1.0, chance)
        return x + y / total

    return f, (
        data.signed(tokens, width),
        np.arange(experts),
        _weights(data, width, experts),
        _weights(data, experts, width, hidden),
        _weights(data, experts, hidden, width),
    )


@workload
def kernel_matvec(xp, data, big):
    """A Gaussian process's prediction: a Matern-5/2 kernel matrix times a vector. Fused, the matrix is never stored."""
    n, m = (16384, 16384) if big else (2000, 2000)

    def f(query, points, scale, alpha):
        d = (query / scale)[:, None, :] - (points / scale)[None, :, :]
        r = xp.sqrt(5 * xp.sum(d * d, axis=-1))
        return ((1 + r + r * r / 3) * xp.exp(-r)) @ alpha

    return f, (data.signed(n, 4), data.signed(m, 4), data.positive(4), data.signed(m))
