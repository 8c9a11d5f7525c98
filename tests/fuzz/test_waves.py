"""Random chains of stencils, time-tiled in tiny pieces, against plain NumPy. FUSEE_FUZZ_COUNT sets how many."""

import os
import random

import numpy as np
import pytest
from oracle import assert_same, sample

import fusee
from fusee import modes
from fusee.ir.targets import Tuning
from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Gpu
from fusee.runtime import support

TINY = Tuning(Cpu(least_wave_bytes=2048, wave_round_bytes=512, task_points=32, chunk_work=1, deepest_wave=5))
STATEMENTS = [
    "{a}[1:-1, 1:-1] = 0.25 * ({b}[2:, 1:-1] + {b}[:-2, 1:-1] + {a}[1:-1, 2:] + {a}[1:-1, :-2])",
    "{a} = 0.5 * np.roll({a}, {k}, 0) - 0.25 * np.roll({b}, -1, 1) + 0.25 * np.roll({b}, -{k}, 0)",
    "{a}[{k}:] += 0.125 * ({b}[:-{k}] - {a}[{k}:])",
    "{a}[:-{k}] = 0.5 * {a}[{k}:]",
    "{a} = np.concatenate([{b}[:1], 0.5 * ({a}[2:] + {a}[:-2]), {b}[-1:]])",
    "{a} = 0.5 * ({a} - np.roll({b}, 1, 0).max(1, keepdims=True))",
    "{a}[::2] = 0.5 * ({b}[::2] + {a}[::2][::-1])",
    "{a}[:, 0] = {b}[:, 1]",
    "{a}[0] = {b}[-2]",
    "{a}[-{k}] = t",
    "{a}[20, 3] += t",
    "t = 0.5 * t + {a}[{k}, 2]",
    "t += 0.25",
    "{a} *= 0.5 + t % 0.5",
    "u, v = v.copy(), u.copy()",
]


def program(rng, statements=STATEMENTS):
    def statement(choices):
        return rng.choice(choices).format(a=rng.choice("uv"), b=rng.choice("uv"), k=rng.randint(1, 4))

    lines = [statement(statements[:5]), *(statement(statements) for _ in range(rng.randint(0, 4)))]
    rng.shuffle(lines)
    body = "".join(f"        {line}\n" for line in lines)
    run = rng.choice(["return fusee.fori_loop(0, steps, step, (u, v, t))", "return step(0, step(0, (u, v, t)))"])
    head = "def f(u, v, t, steps):\n    def step(_, state):\n        u, v, t = state\n"
    return f"{head}{body}        return u, v, t\n    {run}"


@pytest.fixture
def five_threads():
    support.load().set_threads(5)
    yield
    support.load().set_threads(support.thread_count())


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSEE_FUZZ_COUNT", 24))))
def test_time_tiling_changes_no_bit(seed, five_threads):
    rng, names = random.Random(seed), {"np": np, "fusee": fusee}
    exec(source := program(rng), names)
    compiled, rest = fusee.jit(names["f"]), rng.choice([(7,), (40,), (70,), (5, 9)])
    for rows in rng.sample(range(150, 400), 2):
        u, v = sample(2, rows, *rest, dtype=np.float64)
        args = np.array(u[1, 1]), rng.randint(0, 13)
        with fusee.disable_jit():
            want = names["f"](u.copy(), v.copy(), args[0].copy(), args[1])
        with modes.changed(tuning=TINY):
            got = compiled(u.copy(), v.copy(), *args)
        for ours, theirs in zip(got, want):
            assert_same(ours, theirs, source, rtol=0)


GPU_STATEMENTS = [
    *STATEMENTS[:5],
    "{a} = np.roll({a}, ({k}, -1), (-1, 0)) * 0.5 + np.where({b} > 0, {b}, t) * 0.25",
    "{a}[..., 1:] -= 0.25 * np.diff({b})",
    "{a} = np.pad(0.5 * np.diff(np.diff({a} * {b} % 1, axis=0), axis=0), [(1, 1)] + [(0, 0)] * (u.ndim - 1))",
    "{a} = np.where(np.roll({b} > 0, 1, -1), {a}, np.roll({a}, 1, 0)) * np.linspace(0, 1, u.shape[-1], dtype=u.dtype)",
    "{a} = np.roll(({a} * 0.5 + 1j * {b}) * 0.5j, -1, 0).real.astype(u.dtype)",
    *STATEMENTS[5:],
]


def tiny_tiles(rng):
    block, walk = rng.choice([(32, 1), (64, 1), (128, 2)]), rng.choice([9, 50])
    return Gpu(
        least_tiled_bytes=600, least_tiling_gain=0.01, halo_blocks=(block,), longest_walk=walk, programs=1, halo_warps=1
    )


@pytest.mark.parametrize("backend", ["triton-interpreter", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSEE_FUZZ_COUNT", 8))))
def test_stencils_in_registers_change_no_bit(seed, backend):
    rng, names = random.Random(seed), {"np": np, "fusee": fusee}
    exec(source := program(rng, GPU_STATEMENTS), names)
    compiled, rest = fusee.jit(names["f"], backend=backend), rng.choice([(14,), (37,), (70,), (5, 6)])
    dtype, tuning = rng.choice([np.float64, np.float32, np.float16]), Tuning(gpu=tiny_tiles(rng))
    for rows in rng.sample(range(22, 32), 2):
        u, v = sample(2, rows, *rest, dtype=dtype)
        args = np.array(u[1, 1]), rng.choice([-3, 2, 9])
        with fusee.disable_jit():
            want = names["f"](u.copy(), v.copy(), args[0].copy(), args[1])
        with modes.changed(tuning=tuning):
            got = compiled(u.copy(), v.copy(), *args)
        for ours, theirs in zip(got, want):
            assert_same(ours, theirs, source, rtol=0)


def diffuse(u, steps):
    for _ in range(steps):
        u = 0.5 * (np.roll(u, 1, 0) + np.roll(u, -1, 1))
    return u


@pytest.mark.parametrize("steps", [4, 10_000])
def test_only_large_grids_are_time_tiled(lower, steps):
    def is_tiled(side):
        return "time-tiled" in lower(diffuse, np.empty((side, side)), steps).explain()

    assert is_tiled(2000) and not is_tiled(200)


def test_a_step_that_needs_a_whole_grid_is_not_time_tiled(lower):
    def f(u):
        for _ in range(10_000):
            u = np.roll(u, 1, 0) / u.sum()
        return u

    assert "time-tiled" not in lower(f, np.empty((2000, 2000))).explain()


def test_planes_too_large_for_a_cores_cache_are_time_tiled():
    def f(u):
        for _ in range(100):
            u = 0.1 * sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in range(3))
        return u

    assert "time-tiled" in fusee.jit(f).lower(np.empty((200, 200, 200))).explain()
