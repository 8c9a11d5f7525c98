"""Random loops over small windows, whose trips may share vector lanes. FUSEE_FUZZ_COUNT makes a long run."""

import os
import random
import runpy

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee

TERMS = [
    "x[i + p, {step} * j + q] * w[p, q]",
    "abs(x[i + p, {step} * j + q] - w[q, p])",
    "x[i + q, -1 - j - p] - x[i, j]",
    "x[i, j + p * q] + w[0, p]",
]
UPDATES = [
    "total += {term}",
    "total = max(total, {term})",
    "out[i, j] += {term}",
    "out[i, j + q] += {term}",
    "out[i, j] = out[i, j + 1] - {term}",
    "if {term} > total: total = {term}",
    "if {term} > 1: out[i, j] -= w[p, q]",
    "if p != q: total -= {term}",
]


def program(rng):
    def update():
        return rng.choice(UPDATES).format(term=rng.choice(TERMS).format(step=rng.choice([1, 1, 2])))

    lines = [
        "def f(x, w, out):",
        f"    for i in range({rng.choice([9, 20])}):",
        f"        for j in range({rng.choice([16, 37, 70])}):",
        "            total = x[i, j]",
        f"            for p in range({rng.choice([2, 5, 7])}):",
        f"                for q in range({rng.choice([3, 7, 9])}):",
        *(f"                    {update()}" for _ in range(rng.choice([1, 1, 2]))),
        "            out[i, j] += total",
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSEE_FUZZ_COUNT", 12))))
def test_a_window_gives_pythons_bits(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "window.py"
    path.write_text(source := program(rng))
    f, dtype = runpy.run_path(path)["f"], rng.choice(["f4", "f8", "i2", "i4", "i8", "u1"])
    x, w = ((sample(*shape, seed=seed) * 2.7).astype(int) / 3 for shape in [(30, 150), (9, 9)])
    x, w = x.astype(np.result_type(dtype, "i1")).astype(dtype), abs(w).astype(dtype)
    got, want = np.zeros((2, 20, 80), dtype)
    fusee.jit(f)(x, w, got)
    with np.errstate(over="ignore"):
        f(x, w, want)
    assert_same(got, want, source, rtol=0)


def blur(image, weights):
    out = np.zeros((len(image) - 6, len(image) - 6))
    for i in range(len(out)):
        for j in range(len(out)):
            for di in range(7):
                for dj in range(7):
                    out[i, j] += image[i + di, j + dj] * weights[di, dj]
    return out


def test_the_loops_over_a_window_are_unrolled_in_lanes():
    assert fusee.jit(blur).lower(sample(99, 99), sample(7, 7)).source.count("#pragma GCC unroll 7") == 2
