"""Models that the compiler was not tuned on. Run with `--suite more_models`."""

from models import _gelu, _heads, _layer_norm, _relu, _sigmoid, _softmax, _weights

WORKLOADS = {}


def workload(fn):
    WORKLOADS[fn.__name__] = fn
    return fn


@workload
def vision_transformer(xp, data, big):
    """Patches of a picture through two blocks, with a learnt bias on the scores."""
    batch, side, patch, width, heads = (64, 224, 16, 384, 6) if big else (4, 96, 8, 96, 3)
    across = side // patch

    def f(pictures, embed, bias, gains, qkv, out, up, down):
        patches = xp.swapaxes(pictures.reshape(batch, across, patch, across, patch * 3), 2, 3)
        x = patches.reshape(batch, across * across, -1) @ embed
        for i in range(2):
            q, k, v = (_heads(xp, _layer_norm(xp, x, gains[i]) @ qkv[i, j], heads) for j in range(3))
            mixed = _softmax(xp, q @ xp.swapaxes(k, -1, -2) * (width // heads) ** -0.5 + bias) @ v
            x = x + xp.swapaxes(mixed, 1, 2).reshape(x.shape) @ out[i]
            x = x + _gelu(xp, _layer_norm(xp, x, gains[2 + i]) @ up[i]) @ down[i]
        return xp.mean(x, axis=1)

    return f, (
        data.signed(batch, side, side, 3),
        _weights(data, patch * patch * 3, width),
        data.signed(heads, across * across, across * across),
        data.positive(4, width),
        _weights(data, 2, 3, width, width),
        _weights(data, 2, width, width),
        _weights(data, 2, width, 4 * width),
        _weights(data, 2, 4 * width, width),
    )


@workload
def recurrent_net(xp, data, big):
    """Twelve steps of an LSTM."""
    batch, width = (512, 1024) if big else (48, 192)

    def f(inputs, h, from_input, from_state, bias):
        c = h
        for step in range(12):
            gates = inputs[step] @ from_input + h @ from_state + bias
            keep, take, show, new = (gates[:, n * width : (n + 1) * width] for n in range(4))
            c = _sigmoid(xp, keep) * c + _sigmoid(xp, take) * xp.tanh(new)
            h = _sigmoid(xp, show) * xp.tanh(c)
        return h

    matrices = (_weights(data, width, 4 * width) for _ in range(2))
    return f, (data.signed(12, batch, width), data.signed(batch, width), *matrices, data.signed(4 * width))


@workload
def recommender(xp, data, big):
    """Bags of embeddings, the products of all pairs of them, and a network on top."""
    batch, rows, fields, width = (16384, 1_000_000, 26, 64) if big else (768, 50_000, 26, 32)

    def f(ids, table, w1, w2, w3):
        features = xp.sum(table[ids], axis=2)
        pairs = (features @ xp.swapaxes(features, 1, 2)).reshape(batch, -1) / width
        return _sigmoid(xp, _relu(xp, _relu(xp, pairs @ w1) @ w2) @ w3)

    layers = (_weights(data, a, b) for a, b in ((fields * fields, 256), (256, 96), (96, 1)))
    return f, (data.indices(rows, batch, fields, 3), data.signed(rows, width), *layers)


@workload
def wave_net(xp, data, big):
    """Gated, dilated convolutions along time, each a sum over three shifts."""
    batch, length, width = (16, 16000, 128) if big else (2, 3000, 48)

    def f(x, filters, mix):
        for layer, gap in enumerate((1, 3, 9, 27)):
            n = x.shape[1] - 2 * gap
            h = sum(x[:, tap * gap : tap * gap + n] @ filters[layer, tap] for tap in range(3))
            x = x[:, 2 * gap :] + xp.tanh(h[..., :width]) * _sigmoid(xp, h[..., width:]) @ mix[layer]
        return x

    return f, (
        data.signed(batch, length, width),
        _weights(data, 4, 3, width, 2 * width),
        _weights(data, 4, width, width),
    )
