"""Short programs whose loops the C compiler vectorises in unusual ways, which is where its own bugs have been.

`FUSEE_FUZZ_COUNT` and `FUSEE_FUZZ_SEED` work as for `test_programs.py`.
"""

import os
import random

import numpy as np
import pytest

import fusee

COUNT, SEED = int(os.environ.get("FUSEE_FUZZ_COUNT", 25)), int(os.environ.get("FUSEE_FUZZ_SEED", 0))
DTYPES = "f8 f8 f8 f4 f4 i8 i4 i2 i1 u1 c8 c16".split()
# Each rearranges {v}, and keeps its shape.
VIEWS = [
    "{v}",
    "np.flip({v}, {axis})",
    "np.roll({v}, {k}, {axis})",
    "np.roll({v}, -{k}, 0)",
    "np.roll({v}, {k})",
    "np.concatenate([{v}[{k}:], y[:{k}]])",
    "np.where(y[:, :1].real > 0, {v}, 0)",
    "np.take_along_axis({v}, (y.real > {k} - 3).astype(int), {axis})",
]
SQUARE_VIEWS = ["{v}.mT", "np.tril({v}, {k} - 3)", "np.triu({v}).mT"]
COMBINATIONS = ["{}", "{} * {}", "{} + {}", "np.where({}.real > 0, {}, {})", "np.stack([{}, {}], -1)"]
ENDINGS = ["{}", "{}", "{}", "{}.sum(0)", "{}.sum(-1)", "{}.real.max(0)", "{}.real.argmax(-1)", "{}.cumsum(-1)"]
ENDINGS += ["({}.real % 1.5).cumsum(-1)", "({}.real > 0).mean(0)", "{}[..., ::2] * 2", "{}[::-2] + 1"]


def write_program(choose):
    side, is_square = choose([2, 2, 3, 3, 4, 4, 5, 8]), choose([False, True])
    shape = (choose([2, 9, 33, 100, 257, 1000]), *[side] * (1 + is_square))

    def view():
        template = choose(VIEWS + 2 * SQUARE_VIEWS * is_square)
        return template.format(v=choose("xxy"), k=choose(range(1, 7)), axis=choose(range(len(shape))))

    def result():
        return choose(ENDINGS).format(f"({choose(COMBINATIONS).format(view(), view(), view())})")

    return shape, f"lambda x, y: ({result()}, {choose([result(), 'x.sum(0)', 'y.sum()'])})"


@pytest.mark.parametrize("batch", range(-(-COUNT // 25)))
def test_agrees_with_numpy_in_c(batch):
    choose, rng = random.Random(f"{SEED} {batch}").choice, np.random.default_rng([SEED, batch])
    for _ in range(25):
        (shape, source), dtype = write_program(choose), np.dtype(choose(DTYPES))
        parts = rng.integers(-5, 6, (2, 2, *shape))  # small whole numbers, so that every sum is exact
        x, y = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
        f = eval(source)
        for got, want in zip(fusee.jit(f)(x, y), f(x, y)):
            assert np.array_equal(got, want), f"{dtype}{shape}: {source}"
