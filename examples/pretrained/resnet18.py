"""ResNet-18 classifies a picture. It needs `fusee[pretrained]`.

python examples/pretrained/resnet18.py picture.jpg
"""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusee import jit

MODEL, SIDE, CROP = "timm/resnet18.a1_in1k", 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load():
    """Filters are turned to (height, width, inputs, outputs), since pictures here have their channels last."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name: x.transpose(2, 3, 1, 0).copy() if x.ndim == 4 else x for name, x in weights.items()}


def read_picture(path):
    from PIL import Image, ImageOps

    picture = Image.open(path).convert("RGB")
    square = ImageOps.fit(picture, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION


def windows(x, side, stride, fill=0):
    border = (side // 2, side // 2)
    padded = np.pad(x, [(0, 0), border, border, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (side, side), (1, 2))[:, ::stride, ::stride]


def convolve(x, weights, convolution, norm, stride=1):
    filters = weights[f"{convolution}.weight"]
    y = np.tensordot(windows(x, len(filters), stride), filters, ([4, 5, 3], [0, 1, 2]))
    gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    return (y - weights[f"{norm}.running_mean"]) * gain + weights[f"{norm}.bias"]


def block(x, weights, name):
    is_halving = f"{name}.downsample.0.weight" in weights
    y = np.maximum(convolve(x, weights, f"{name}.conv1", f"{name}.bn1", 2 if is_halving else 1), 0)
    if is_halving:
        x = convolve(x, weights, f"{name}.downsample.0", f"{name}.downsample.1", 2)
    return np.maximum(x + convolve(y, weights, f"{name}.conv2", f"{name}.bn2"), 0)


@jit
def logits(weights, pictures):
    x = np.maximum(convolve(pictures, weights, "conv1", "bn1", 2), 0)
    x = windows(x, 3, 2, -np.inf).max((-2, -1))
    for stage in range(1, 5):
        x = block(block(x, weights, f"layer{stage}.0"), weights, f"layer{stage}.1")
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


if __name__ == "__main__":
    (path,) = sys.argv[1:] or sys.exit(__doc__)
    (scores,) = logits(load(), read_picture(path)[None])
    chances = np.exp(scores - scores.max())
    for number in np.argsort(-scores)[:5]:
        print(f"ImageNet class {number}: {chances[number] / chances.sum():.1%}")
