"""The examples with published weights: on small random ones, and on the real ones if FUSEE_TEST_PRETRAINED is set."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusee

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / "pretrained" / f"{name}.py"))


def random_weights(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def place(tree, device):
    return tree if device == "cpu" else fusee.device_put(tree, device)


def test_gpt2_agrees_with_numpy_and_serves_many_positions_with_each_program(device):
    gpt2, shapes = example("gpt2"), {"wte.weight": (50, 16), "wpe.weight": (80, 16)}
    layers = {"ln_f": (16,), "h.0.ln_1": (16,), "h.0.ln_2": (16,), "h.0.attn.c_attn": (16, 48)}
    layers |= {"h.0.attn.c_proj": (16, 16), "h.0.mlp.c_fc": (16, 64), "h.0.mlp.c_proj": (64, 16)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = random_weights(shapes)

    def generated(device):
        cache = place(gpt2["empty_cache"](weights, layers=1, heads=2), device)
        tokens = list(gpt2["generate"](place(weights, device), cache, [3, 1, 4, 1, 5], 70))
        return tokens, fusee.tree.map(np.asarray, cache)

    tokens, cache = generated(device)
    with fusee.disable_jit():
        plain_tokens, plain_cache = generated("cpu")
    served = 5 if device == "cpu" else 3  # a GPU's blocks change at each power of two, and with a row's alignment
    assert tokens == plain_tokens and gpt2["next_logits"].cache_info().misses < 70 / served
    np.testing.assert_allclose(cache, plain_cache, atol=1e-5)


def test_resnet18_agrees_with_numpy(device):
    shapes = {"fc.weight": (10, 8), "fc.bias": (10,)}

    def add(convolution, norm, side, inputs=8):
        shapes[f"{convolution}.weight"] = side, side, inputs, 8
        shapes.update({f"{norm}.{part}": (8,) for part in ("weight", "bias", "running_mean", "running_var")})

    add("conv1", "bn1", 7, inputs=3)
    for name in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        add(f"{name}.conv1", f"{name}.bn1", 3)
        add(f"{name}.conv2", f"{name}.bn2", 3)
    add("layer2.0.downsample.0", "layer2.0.downsample.1", 1)
    weights = {name: np.abs(x) + 1 if "_var" in name else x for name, x in random_weights(shapes).items()}
    logits, (pictures,) = example("resnet18")["logits"], random_weights({"": (2, 48, 48, 3)}).values()
    got = np.asarray(logits(*place((weights, pictures), device)))
    np.testing.assert_allclose(got, logits.__wrapped__(weights, pictures), atol=1e-5)


@pytest.mark.skipif("FUSEE_TEST_PRETRAINED" not in os.environ, reason="needs the weights, transformers and timm")
def test_the_published_weights_give_the_reference_implementations_answers():
    subprocess.run([sys.executable, ROOT / "benchmarks" / "pretrained.py"], check=True)
