"""Short programs on large arrays with lopsided shapes, which is where reductions split and loops are tiled.

`FUSEE_FUZZ_COUNT` and `FUSEE_FUZZ_SEED` work as for `test_programs.py`.
"""

import math
import os
import random

import numpy as np
import pytest

import fusee

COUNT, SEED = int(os.environ.get("FUSEE_FUZZ_COUNT", 0)), int(os.environ.get("FUSEE_FUZZ_SEED", 0))
BATCH = 20
# The number of programs in a quick run, and the sizes of their arguments.
EFFORT = {
    "c": (20, [140_000, 300_000, 1_000_000, 3_000_000]),
    "triton-interpreter": (4, [35_000, 70_000, 150_000]),
    "triton": (20, [40_000, 300_000, 3_000_000]),
}
DTYPES = "f4 f4 f4 f8 f8 i8 i4 i2 i1 u1 ? c16".split()
SHORT = [1, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9, 12, 16, 17, 31, 33, 50, 64, 65, 100, 129, 300]
# Each has the shape of x. `row` broadcasts against it, and `picks` holds a position for each one along `axis`.
TERMS = [
    "x",
    "x",
    "x * y",
    "x * row",
    "x + y",
    "(x.real > y.real)",
    "np.where(row.real > 0, x, y)",
    "np.flip(x, {axis}) * y",
    "np.roll(x, {k}, {axis})",
    "sum(np.roll(x, shift, axis) for shift in (1, -{k}) for axis in (0, -1)) * y",
    "np.where(row.real > 0, x.real > 0, (y.real > 1) ^ (row.real.max() > 1)) * y",
    "np.stack([np.roll(x, n, {axis}) for n in range(3 * {k})]).sum(0)",
    "np.take(x, picks[{axis}], {axis})",
    "np.pad(x, {padding})[{window}]",
]
ENDINGS = [
    *["{t}.sum({axes})"] * 4,
    "{t}.real.max({axes})",
    "({t}.real > 2).any({axes})",
    "np.count_nonzero({t}, {axes})",
    "{t}.real.argmax({axis})",
    "{t}.cumsum({axis})",
    "({t}.real % 1.5).cumsum({axis}) % (y.real + 3)",
    "np.maximum.accumulate({t}.real // 0.75, {axis}).sum({axes})",
    "np.sort({t}, {axis})",
    "np.argsort({t}, {axis}, stable=True)",
    "np.median({t}.real, {axis})",
    "np.stack([{t}.real * n for n in range(11)], -1).max(-1)",
    "{t}.sum({axes}, keepdims=True) + y",
    "({t}.real == {t}.real.max({axes}, keepdims=True)).sum({axes})",
    "{t}.sum({axis}, keepdims=True).real.min({axes})",
    "np.ascontiguousarray({t}.transpose({order}))",
    "{t}",
    "np.concatenate([{t}[{trimmed}].sum({axes}).ravel() for n in range(5)])",  # one kernel serves all five sizes
    "written(np.copy(y), lambda n: np.s_[{trimmed}], {t})",
]


def written(target, key, value):
    for n in range(5):
        target[key(n)] += value[key(n)].astype(target.dtype)
    return target


def write_program(random, size):
    shape = random.choices(SHORT, k=random.choice([1, 2, 2, 2, 3, 3, 4]))
    while math.prod(shape) > size // 2:
        shape.pop()
    shape.insert(random.randint(0, len(shape)), size // math.prod(shape) + random.randint(0, 3))
    rank = range(len(shape))

    def axes():
        return tuple(sorted(random.sample(rank, random.randint(1, len(shape)))))

    def result(reduced):
        padding = [random.choice([(0, 0), (0, 0), (1, 0), (0, 2)]) for _ in rank]
        window = ", ".join(f"{after}:{after + n}" for (_, after), n in zip(padding, shape))
        term = random.choice(TERMS).format(
            axis=random.choice(rank), k=random.randint(1, 5), padding=padding, window=window
        )
        order = random.sample(rank, len(shape))
        trimmed = ", ".join(f"{random.choice([1, 77])} * n:" if n > 500 else ":" for n in shape)
        ending = random.choice(ENDINGS)
        return ending.format(t=f"({term})", axes=reduced, axis=random.choice(rank), order=order, trimmed=trimmed)

    shared = axes()
    results = [result(random.choice([shared, axes()])) for _ in range(random.randint(1, 2))]
    return shape, f"lambda x, y, row, picks: [{', '.join(results)}]"


def make_arguments(rng, shape, dtype):
    def array(shape):
        order = rng.permutation(len(shape)) if rng.random() < 0.25 else np.arange(len(shape))
        parts = rng.integers(-2, 3, (2, *np.take(shape, order)), np.int8)  # so small that every sum is exact
        return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype).transpose(np.argsort(order))

    return (
        array(shape),
        array(shape),
        array([rng.choice([1, n]) for n in shape]),
        [rng.integers(-n, n, n) for n in shape],
    )


@pytest.mark.parametrize("batch", range(max(1, -(-COUNT // BATCH))))
def test_agrees_with_numpy(backend, batch):
    if backend == "numpy":
        pytest.skip("the reference interpreter has no loops to split")
    quick, sizes = EFFORT[backend]
    for number in range(BATCH if COUNT else quick):
        chooser, rng = random.Random(f"{SEED} {batch} {number}"), np.random.default_rng([SEED, batch, number])
        (shape, source), dtype = write_program(chooser, chooser.choice(sizes)), np.dtype(chooser.choice(DTYPES))
        f, args = eval(source), make_arguments(rng, shape, dtype)
        program = f"{dtype}{shape}, strides {[x.strides for x in args[:3]]}: {source}"
        try:
            for got, want in zip(fusee.jit(f, backend=backend)(*args), f(*args), strict=True):
                assert got.dtype == want.dtype and np.array_equal(got, want)
        except Exception as error:
            error.add_note(program)
            raise
