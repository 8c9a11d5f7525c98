"""NumPy's generators and Python's `random` draw on each call, and give plain Python's stream."""

import random

import numpy as np
import pytest
import scipy.stats
from oracle import Box, Stories, check_story, ramp

import fusee

X, story = ramp(4), Stories()


@story(1)
def generators_live_anywhere(jit):
    box, legacy = Box(rng=np.random.default_rng(0)), np.random.RandomState(1)
    normal = np.random.default_rng(2).normal
    f = jit(lambda x, scale: box.rng.normal(x, scale) + legacy.poisson(x) + normal(size=4) + np.random.rand())
    np.random.seed(3)
    for n in range(4):
        yield f(X, 1.0 + n), box.rng.random(), legacy.rand(), np.random.rand()
        box.rng = np.random.default_rng(n)


@story(1)
def each_call_brings_its_own_generator(jit):
    @jit
    def walk(rng, count):
        position = 0.0
        for _ in range(count):
            position += rng.normal() if rng.random() < 0.5 else rng.integers(0, count)
        return position

    for seed in range(3):
        yield walk(rng := np.random.default_rng(seed), 50 + seed), rng.random()


@story(1)
def a_seed_is_an_argument(jit):
    @jit
    def f(x, seed):
        built = np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed)))
        np.random.seed(seed)
        return np.random.default_rng(seed).normal(x), built.random(2), random.Random(seed).random(), np.random.rand()

    for seed in (1, 2, 1):
        yield f(X, seed)


@story(1)
def rows_and_lists_are_shuffled(jit):
    chance, rng = random.Random(4), np.random.default_rng(4)

    @jit
    def f(x):
        order, rows, constant = list(range(4)), x.copy(), x.copy()
        chance.shuffle(order), rng.shuffle(order), rng.shuffle(rows), np.random.default_rng(1).shuffle(constant)
        return order, rows, constant, x[np.array(order)], rng.permutation(4), rng.choice(x[:, 0], 2, p=x[:, 1] / 20)

    for _ in range(3):
        yield f(ramp(4, 2))


@story(1)
def pythons_random_picks(jit):
    @jit
    def f(x, k):
        picked = random.choice([0.5, 1.5]), random.choice(x), random.sample(range(2, 50, 3), 3)
        return *picked, random.choices((1, 2, 3), [1, 2, k], k=2), random.gauss(x[0], 1), random.randint(0, k)

    random.seed(5)
    for k in range(1, 4):
        yield f(X, k), random.random()


@story(1)
def a_library_draws(jit):
    rng = np.random.default_rng(6)
    f = jit(lambda x: x + scipy.stats.norm.rvs(size=4) + scipy.stats.expon.rvs(size=4, random_state=rng))
    np.random.seed(7)
    for _ in range(3):
        yield f(X)


@story(1)
def a_bit_generator_is_shared(jit):
    bits, out = np.random.PCG64(8), np.zeros(4)
    f = jit(lambda: np.random.Generator(bits).random(out=out) * 2)
    for _ in range(3):
        yield f(), out


@pytest.mark.parametrize(("story", "most_compiles"), story)
def test_a_story_goes_as_in_python(story, most_compiles, backend):
    check_story(story, backend, most_compiles)


@pytest.mark.parametrize("make", [lambda: np.random.default_rng(), lambda: np.random.Generator(np.random.SFC64())])
def test_an_unseeded_generator_varies(make, jit):
    f = jit(lambda: make().random(4))
    assert not np.array_equal(f(), f())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rng: rng.bit_generator.state, "state isn't known"),
        (lambda rng: rng.spawn(2), "state isn't known"),
        (lambda rng: random.choice(["a", "b"]), "only pick at random among numbers"),
        (lambda rng: rng.bytes(4), "no number or array"),
    ],
)
def test_what_cannot_be_drawn_later_is_refused(function, message):
    with pytest.raises(fusee.UnsupportedError, match=message):
        fusee.jit(function)(np.random.default_rng(0))


def test_a_draw_cannot_be_exported(tmp_path):
    with pytest.raises(fusee.UnsupportedError, match="can't be exported"):
        fusee.export(lambda x: x + np.random.rand(), X, path=tmp_path)
