"""The examples with published weights, beside plain NumPy and the reference implementations in eager torch.

It needs `fusee[pretrained]`, transformers and timm. It stops if an answer differs from the reference's.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

import fusee

sys.path.append(str(Path(__file__).parents[1] / "examples" / "pretrained"))
import gpt2
import resnet18

PROMPT, TOKENS, PICTURES = "Alan Turing theorized that computers would one day", 48, 8


def rate(count, run, turns=3):
    """Of a median turn, after one that may compile."""
    times = []
    for _ in range(1 + turns):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return count / statistics.median(times[1:]), times[0]


def report(title, count, own, reference):
    (compiled, first), (theirs, _) = rate(count, own), rate(count, reference)
    with fusee.disable_jit():
        plain, _ = rate(count, own, turns=1)
    print(f"| {title} | {compiled:.1f} | {plain:.1f} | {theirs:.1f} | {first:.1f} |")


def generating():
    (weights, tokenizer), model = gpt2.load(), transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL)
    prompt, cache = tokenizer.encode(PROMPT).ids, gpt2.empty_cache(weights)

    def own():
        return list(gpt2.generate(weights, cache, prompt, TOKENS))

    def reference():
        text = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
        return text[0, len(prompt) :].tolist()

    report("GPT-2, tokens", TOKENS, own, reference)
    assert own() == reference()


def classifying():
    weights, model = resnet18.load(), timm.create_model(f"hf-hub:{resnet18.MODEL}", pretrained=True).eval()
    pictures = np.random.default_rng(0).standard_normal((PICTURES, resnet18.SIDE, resnet18.SIDE, 3), np.float32)
    model, given = model.to(memory_format=torch.channels_last), torch.from_numpy(pictures).permute(0, 3, 1, 2)
    report("ResNet-18, pictures", PICTURES, lambda: resnet18.logits(weights, pictures), lambda: model(given))
    np.testing.assert_allclose(resnet18.logits(weights, pictures), model(given).numpy(), atol=1e-4)


if __name__ == "__main__":
    print("| A second | fusee | NumPy | torch | First turn, s |\n|---|--:|--:|--:|--:|")
    with torch.no_grad():
        generating()
        classifying()
