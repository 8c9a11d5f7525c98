"""Random chains of matrix products, with drawn shapes, layouts, operands and sequels.

FUSEE_FUZZ_COUNT and FUSEE_FUZZ_SEED make a longer run, as for `test_programs.py`.
"""

import os
import random

import numpy as np
import pytest

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu

FIRST, COUNT = int(os.environ.get("FUSEE_FUZZ_SEED", 0)), int(os.environ.get("FUSEE_FUZZ_COUNT", 16))
LOW = dict.fromkeys(["least_tiled_work", "least_fused_work", "least_streamed_work", "least_nested_size"], 1)
TUNINGS = [Tuning(Cpu(**LOW), Gpu(**LOW, least_presplit_work=work, fewest_presplit_uses=1)) for work in (1, 2**60)]
SIDES = [2, 3, 5, 16, 17, 24, 40, 64, 65, 96, 130, 200, 300]

# Each gives an operand of the shape of {x}, which has room to spare around it in {whole}.
OPERANDS = [
    "{x}",
    "{x}.mT.copy().mT",
    "{x}[..., ::-1, :]",
    "{x}[..., ::-1]",
    "np.tanh({x})",
    "({x} * 8).astype(np.int8)",
    "{x}.astype(np.float16).astype(np.float32)",
    "{x}[..., np.arange({x}.shape[-2]) * 5 % {x}.shape[-2], :]",
    "np.roll({x}, 1, -1)",
    "np.broadcast_to({x}[..., :1, :], {x}.shape)",
    "np.broadcast_to({x}[:1], {x}.shape)",
    "np.cos(np.broadcast_to({x}[..., :1], {x}.shape))",
    "np.ones_like({x})",
    "windows(np.tile({whole}[..., 0, :], 400), {x}.shape[-1], -1)[..., : {x}.shape[-2], :]",
]
STEPS = [
    "s = s * 0.25",
    "s = np.exp(s / 3 * 0.5 - 9) * 1000",
    "s = np.where(abs(np.arange(s.shape[-2])[:, None] - np.arange(s.shape[-1])) % 50 < 9, s, -9.0)",
    "s = np.where(np.tri(*s.shape[-2:], 30, bool) & ~np.tri(*s.shape[-2:], -40, bool), s, -30.0)",
    "s = np.maximum(s, 0)",
    "s = s + c[..., :, :1].mT",
    "s = s + a[..., :1]",
    "s = np.where(np.arange(s.shape[-2])[:, None] >= np.arange(s.shape[-1]), s, -9.0)",
    "s = np.where(c[..., :, :1].mT > 0, -30.0, s)",
    "s = s + np.triu(np.full(s.shape[-2:], -np.inf, s.dtype), 1); s = np.exp(s - s.max(-1, keepdims=True))",
    "s = np.exp(s - s.max(-1, keepdims=True))",
    "s = np.exp(s - s.max(-1, keepdims=True)); s /= s.sum(-1, keepdims=True)",
    "s = np.exp(s - s.max(-2, keepdims=True)); s = s / s.sum(-2, keepdims=True)",
    "s = s - s.mean(-1, keepdims=True)",
    "s = s * np.sin(a @ b)",
    "s[..., 0, :] = 1",
    "a *= 0.5",
    "s = s.mT.copy().mT",
]
ENDS = [
    "s",
    "s @ c",
    "(s @ c).swapaxes(0, -2).copy()",
    "(s @ c, s.sum(-1))",
    "s.mT @ a",
    "(s @ c, s.mT @ a)",
    "c.mT @ s.mT + 1",
    "(s.max(-1), s.min(-2))",
    "s.sum()",
    "s @ c[..., :1]",
    "np.tanh(s @ c) @ c.mT",
    "np.tanh(s @ c) * (np.cos(s) @ c)",
    "(w := np.exp(s - s.max(-1, keepdims=True))) / w.sum(-1, keepdims=True) @ c",
]


def program(rng):
    lines = ["def f(whole_a, whole_b, c):", "a, b = whole_a[..., 1:, :], whole_b[..., 1:]"]
    a, b = (rng.choice([OPERANDS[0], rng.choice(OPERANDS)]).format(x=x, whole=f"whole_{x}") for x in "ab")
    lines += [f"s = ({a}).astype(np.float32) @ {b}", *rng.choices(STEPS, k=rng.randrange(4))]
    return "\n    ".join([*lines, f"return {rng.choice(ENDS)}"])


@pytest.mark.parametrize("backend", ["c", "triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_products_agree_with_numpy(backend, seed):
    rng, values, names = random.Random(seed), np.random.default_rng(seed), {"np": np}
    names["windows"] = np.lib.stride_tricks.sliding_window_view
    exec(text := program(rng), names)
    batch, (m, k, n, width) = rng.choice([(), (), (3,), (2, 2)]), rng.choices(SIDES, k=4)
    compiled, k = fusee.jit(names["f"], backend=backend), rng.choice([k, 8, 12])
    with modes.changed(tuning=rng.choice(TUNINGS)):
        for _ in range(rng.choice([1, 3])):  # the later calls have symbols for their sizes
            shapes = (*batch, m + 1, k), (*batch, k, n + 1), (*batch, n, width)
            args = [values.standard_normal(shape, np.float32) / 3 for shape in shapes]
            got, want = (function(*(x.copy() for x in args)) for function in (compiled, names["f"]))
            for own, numpys in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, want)), strict=True):
                scale = max(1, np.abs(numpys).max(), np.sqrt(m * n) * (numpys.ndim == 0))
                np.testing.assert_allclose(np.asarray(own), numpys, rtol=0, atol=1e-4 * scale, err_msg=text)
            m, k, n = (side + rng.choice([0, 1, 7]) for side in (m, k, n))
