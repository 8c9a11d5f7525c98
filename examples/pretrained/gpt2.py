"""GPT-2 continues a text, with a cache of keys and values that grows. It needs `fusee[pretrained]`.

python examples/pretrained/gpt2.py "Alan Turing theorized that computers would one day"
"""

import math
import sys

import numpy as np

from fusee import jit

MODEL, LAYERS, HEADS = "openai-community/gpt2", 12, 12


def load():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return load_file(hf_hub_download(MODEL, "model.safetensors")), tokenizer


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(x, weights, name):
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def attention(qkv, keys, values, start):
    count, stop = len(qkv), start + len(qkv)
    q, keys[:, start:stop], values[:, start:stop] = qkv.reshape(count, 3, len(keys), -1).transpose(1, 2, 0, 3)
    scores = q @ keys[:, :stop].mT / math.sqrt(q.shape[-1])
    scores = np.where(np.arange(start, stop)[:, None] >= np.arange(stop), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return (shares / shares.sum(-1, keepdims=True) @ values[:, :stop]).swapaxes(0, 1).reshape(count, -1)


@jit
def next_logits(weights, cache, tokens, start):
    """`tokens` follow the first `start` of the text, which are in the cache. They are added to it."""
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][start : start + len(tokens)]
    for layer, (keys, values) in enumerate(cache):
        block = f"h.{layer}"
        qkv = linear(layer_norm(x, weights, f"{block}.ln_1"), weights, f"{block}.attn.c_attn")
        x = x + linear(attention(qkv, keys, values, start), weights, f"{block}.attn.c_proj")
        hidden = gelu(linear(layer_norm(x, weights, f"{block}.ln_2"), weights, f"{block}.mlp.c_fc"))
        x = x + linear(hidden, weights, f"{block}.mlp.c_proj")
    return weights["wte.weight"] @ layer_norm(x[-1], weights, "ln_f")


def empty_cache(weights, layers=LAYERS, heads=HEADS):
    places, width = weights["wpe.weight"].shape
    return [tuple(np.zeros((2, heads, places, width // heads), np.float32)) for _ in range(layers)]


def generate(weights, cache, prompt, count):
    """Yields the likeliest token each time."""
    tokens, start = np.array(prompt), 0
    for _ in range(count):
        token = int(next_logits(weights, cache, tokens, start).argmax())
        tokens, start = np.array([token]), start + len(tokens)
        yield token


if __name__ == "__main__":
    text = " ".join(sys.argv[1:]) or "Alan Turing theorized that computers would one day"
    weights, tokenizer = load()
    print(text, end="")
    for token in generate(weights, empty_cache(weights), tokenizer.encode(text).ids, 40):
        print(tokenizer.decode([token]), end="", flush=True)
    print()
