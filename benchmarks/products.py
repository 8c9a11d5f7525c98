"""Plain NumPy under `jit` beside torch's own fused calls: a product with an epilogue, attention and convolution.

python benchmarks/products.py [name ...] [--device cuda]
"""

import argparse
import statistics
import time

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

import fusee

TURNS = 7


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q, k, v):
    return softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


def causal_attention(q, k, v):
    position = np.arange(q.shape[-2])
    return softmax(np.where(position[:, None] >= position, q @ k.mT * q.shape[-1] ** -0.5, -np.inf)) @ v


def convolution(x, w):
    return np.einsum("nhwcab,oabc->nhwo", sliding_window_view(x, w.shape[1:3], (1, 2)), w)


def torch_convolution(x, w):
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def programs(big):
    """Each with torch's version, and its shapes."""
    rows, width = (8192, 1024) if big else (512, 256)
    heads = [(1, 32, 2048, 64) if big else (1, 8, 1024, 64)] * 3
    fused = functional.scaled_dot_product_attention
    return {
        "dense_layer": (
            lambda x, w, bias: np.maximum(x @ w + bias, 0),
            lambda x, w, bias: torch.addmm(bias, x, w).relu_(),
            [(rows, width), (width, 4 * width), (4 * width,)],
        ),
        "attention": (attention, fused, heads),
        "causal_attention": (causal_attention, lambda *heads: fused(*heads, is_causal=True), heads),
        "convolution": (convolution, torch_convolution, [(64 if big else 4, 58, 58, 64), (64, 3, 3, 64)]),
    }


def turn(function, args, wait, calls):
    """It outlasts the spinning of the other side's threads first."""
    time.sleep(0.03)
    seconds(function, args, wait, 2)
    return seconds(function, args, wait, calls)


def seconds(function, args, wait, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    wait()
    return (time.perf_counter() - start) / calls


def compare(function, peer, arrays, device):
    """The first call, and the median time of each side."""
    is_gpu = device != "cpu"
    own = fusee.jit(function), [fusee.device_put(x, device) if is_gpu else x for x in arrays], fusee.synchronize
    theirs = peer, [torch.from_numpy(x).to(device) for x in arrays], torch.cuda.synchronize if is_gpu else int
    first = seconds(*own, calls=1)
    want = peer(*theirs[1]).cpu().numpy()
    tolerance = 64 * np.finfo(want.dtype).eps if want.dtype == np.float32 else 0.02
    np.testing.assert_allclose(np.asarray(own[0](*own[1])), want, atol=tolerance * np.abs(want).max())
    turns = [[turn(*side, calls=20 if is_gpu else 5) for side in (own, theirs)] for _ in range(TURNS)]
    return first, *map(statistics.median, zip(*turns))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    rng, known = np.random.default_rng(0), programs(big=options.device != "cpu")
    print("| Program | dtype | fusee, ms | torch, ms | Speed-up | First call, s |\n|---|---|--:|--:|--:|--:|")
    for name in options.names or known:
        function, peer, shapes = known[name]
        for dtype in ["float32"] if options.device == "cpu" else ["float32", "float16"]:
            arrays = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
            first, own, theirs = compare(function, peer, arrays, options.device)
            print(f"| {name} | {dtype} | {own * 1e3:.3f} | {theirs * 1e3:.3f} | {theirs / own:.2f} | {first:.2f} |")


if __name__ == "__main__":
    main()
