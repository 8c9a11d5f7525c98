import math
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.random import standard_normal
from oracle import assert_same, ramp

import fusee
from fusee import random

KEY = random.key(2024)
SPLIT, FOLD_IN, EXTRA = 0xA4093822299F31D0, 0x082EFA98EC4E6C89, 0x452821E638D01377

# Counter, key and result: the lines "threefry2x32 20" of Random123's kat_vectors.
KNOWN_ANSWERS = [
    (0, 0, 0x6B200159_99BA4EFE),
    (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
    (0x243F6A88_85A308D3, 0x13198A2E_03707344, 0xC4923A9C_483DF7A0),
]


def number(key):
    high, low = np.asarray(key).tolist()
    return high << 32 | low


def block(key, counter):
    """T(key, counter) of docs/random.md, through the one function that takes any counter."""
    return number(random.fold_in(random.key(key ^ FOLD_IN), counter))


def test_published_vectors(jit):
    compiled = jit(lambda seed, counter: random.fold_in(random.key(seed), counter))
    for counter, key, want in KNOWN_ANSWERS:
        assert block(key, counter) == number(compiled(key ^ FOLD_IN, counter)) == want
    assert compiled.cache_info().misses == 1


def test_streams_are_as_documented():
    blocks = [block(2024, n) for n in range(6)]
    folded = [(b >> 32 ^ b) % 2**32 for b in blocks]
    assert random.bits(KEY, (2, 3)).ravel().tolist() == blocks
    for width in (8, 16, 32):
        assert random.bits(KEY, 6, f"uint{width}").tolist() == [b % 2**width for b in folded]
    assert [number(k) for k in random.split(KEY, 6)] == [block(2024 ^ SPLIT, n) for n in range(6)]
    assert random.uniform(KEY, 6).tolist() == [(b >> 12) / 2**52 for b in blocks]
    assert random.uniform(KEY, 6, np.float32).tolist() == [(b >> 9) / 2**23 for b in folded]
    assert random.uniform(KEY, 6, np.float16).tolist() == [(b % 2**16 >> 6) / 2**10 for b in folded]
    radius = np.sqrt(-2 * np.log([((b >> 24) + 0.5) / 2**40 for b in blocks]))
    assert_same(random.normal(KEY, 6), radius * np.sin([np.pi * ((b % 2**24 + 0.5) / 2**24 - 0.5) for b in blocks]))
    assert_same(random.normal(KEY, 6, np.float32), random.normal(KEY, 6).astype(np.float32))
    assert_same(random.exponential(KEY, 6), -np.log([((b >> 12) + 0.5) / 2**52 for b in blocks]))
    assert random.permutation(KEY, 6).tolist() == sorted(range(6), key=blocks.__getitem__)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 100])
def test_weighted_choice_is_as_documented(length):
    weights = np.arange(1, length + 1) % 3
    want = np.searchsorted(np.cumsum(weights), random.uniform(KEY, 500) * weights.sum(), side="right")
    assert_same(random.choice(KEY, length, 500, p=weights), want)


def test_pinned_values():
    """These may never change."""
    key = random.key(42)
    assert key.tolist() == [0, 42]
    assert random.split(key).tolist() == [[2154764111, 3372302459], [4285464152, 2539778198]]
    assert random.fold_in(key, 1).tolist() == [2732896656, 4239391702]
    assert random.bits(key, 2).tolist() == [7871734211187709741, 276886910877598708]
    assert random.uniform(key, 2).tolist() == [0.4267275666499091, 0.015010069515314584]
    assert random.randint(key, 6, 0, 100).tolist() == [42, 1, 57, 72, 68, 64]
    assert random.randint(key, 2, 0, 2**62).tolist() == [1967933552796927435, 69221727719399677]
    assert random.bernoulli(key, 0.5, 6).tolist() == [True, True, False, False, False, False]
    assert random.permutation(key, 6).tolist() == [1, 0, 2, 5, 4, 3]
    assert random.categorical(key, np.zeros(9), shape=6).tolist() == [3, 4, 7, 1, 2, 2]
    assert_same(random.normal(key, 2), [-1.1925233253536538, 2.419686610246994])


RANGES = [
    (-3, 4, "int64"),
    (0, 256, "uint8"),
    (-1000, 1000, "int8"),
    (-(2**31), 2**31, "int32"),
    (5, 5 + 2**32, "int64"),
    (5, 6 + 2**32, "int64"),
    (-7, 3 * 2**61, "int64"),
    (-(2**63), 2**63, "int64"),
    (0, 2**64, "uint64"),
    (9, 9, "int16"),
    (9, -(2**63), "int64"),
    (-9, 0, "uint32"),
]


def exact_randint(count, low, high, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    low = min(max(low, least), most)
    span = max(min(high, most + 1) - low, 1)
    fractions = [block(2024, n) << 64 | block(2024 ^ EXTRA, n) * (span > 2**32) for n in range(count)]
    return np.array([low + (fraction * span >> 128) for fraction in fractions], dtype)


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES)
def test_randint_is_exact(low, high, dtype):
    want = exact_randint(30, low, high, dtype)
    assert_same(random.randint(KEY, 30, low, high, dtype), want)
    if high < 2**64:
        assert_same(random.randint(KEY, 30, np.array(low), np.array([high]), dtype), want)


def test_randint_compiled(jit):
    def draw(key, low, high, lows, highs):
        return random.randint(key, 9, low, high), random.randint(key, 9, lows, highs)

    compiled = jit(draw)
    for low, high in [(-3, 4), (0, 2**32), (7, 7), (-7, 3 * 2**61), (0, 2**63)]:
        for got in compiled(KEY, low, high, np.array([low]), np.array(high, np.uint64)):
            assert_same(got, exact_randint(9, low, high, "int64"))
    assert compiled.cache_info().misses == 2  # up to 2**32 values, and more


def exact_draws(key, x):
    return (
        random.split(key, (2, 3)),
        random.fold_in(key, x.size),
        *(random.bits(key, x.shape, dtype) for dtype in (np.uint8, np.uint32, None)),
        *(random.uniform(key, x.shape, dtype, -1.5, x) for dtype in (np.float16, np.float32, None)),
        random.uniform(key),
        random.uniform(key, (0, 2)),
        random.bernoulli(key, x / 16),
        random.randint(key, x.shape, -5, 200, np.int8),
        random.permutation(key, 7),
        random.permutation(key, x, 1),
        random.permutation(key, x, -1, independent=True),
        random.choice(key, x, (2, 2), axis=1),
        random.choice(key, 5, 3, replace=False),
        random.choice(key, 5, (2, 4), p=x[0]),
    )


def rounded_draws(key, x):
    return (
        random.normal(key, x.shape),
        random.normal(key, x.shape, np.float32),
        random.exponential(key, x.shape),
        random.gumbel(key, x.shape),
        random.categorical(key, x / 9, 0, (4, 5)),
        random.categorical(key, x / 9, shape=(2, 3), replace=False),
        random.choice(key, 5, 3, False, x[0]),
    )


@pytest.mark.parametrize(("draws", "rtol"), [(exact_draws, 0), (rounded_draws, None)])
def test_every_backend_gives_the_same_draws(jit, draws, rtol):
    x = ramp(3, 5)
    for n, (got, want) in enumerate(zip(jit(draws)(KEY, x), draws(KEY, x), strict=True)):
        assert_same(got, want, f"draw {n}", rtol=rtol)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_array_keys_outside_jit(device):
    key, x = fusee.device_put(KEY, device), ramp(3, 5)
    for got, want in zip(exact_draws(key, fusee.device_put(x, device)), exact_draws(KEY, x), strict=True):
        assert type(got) is fusee.Array and got.device == device and isinstance(want, (np.ndarray, np.generic))
        assert_same(got, want, rtol=0)
    first, second = random.split(key)
    assert_same(random.normal(second, 4), random.normal(random.split(KEY)[1], 4))


def test_bfloat16(jit):
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    got = np.asarray(jit(lambda key: random.uniform(key, 20, dtype))(KEY))
    assert got.dtype == dtype and np.array_equal(got, random.uniform(KEY, 20, dtype))
    assert got.astype(float).tolist() == ((random.bits(KEY, 20, np.uint16) >> 9) / 128).tolist()


def test_seeds_of_every_kind(jit):
    compiled = jit(random.key)
    for seed in (0, 7, -1, 2**40 + 3, 2**64 - 1, -(2**63)):
        assert number(compiled(seed)) == number(random.PRNGKey(seed)) == seed % 2**64
    assert compiled.cache_info().misses == 1
    for seed in (np.int8(-2), np.array(-2, np.int32), np.array(2**63 + 1, np.uint64)):
        assert number(compiled(seed)) == number(random.key(seed)) == int(seed) % 2**64
    with pytest.raises(OverflowError, match="64 bits"):
        compiled(2**64)


def test_keys_in_a_loop(jit):
    def step(n, carry):
        key, subkey = random.split(carry[0])
        return key, carry[1] + random.uniform(random.fold_in(subkey, n), 3)

    got = jit(lambda key: fusee.fori_loop(0, 2, step, (key, np.zeros(3))))(KEY)
    for ours, want in zip(got, step(1, step(0, (KEY, np.zeros(3))))):
        assert_same(ours, want, rtol=0)


def test_counters_past_32_bits(jit, backend):
    if backend == "numpy":
        pytest.skip("the reference would compute all 2**33 elements")
    compiled = jit(lambda key: random.bits(key, 2**33)[2**32 - 2 : 2**32 + 2])
    assert compiled.lower(KEY).stats.temp_bytes == 0
    assert np.asarray(compiled(KEY)).tolist() == [block(2024, 2**32 + n) for n in range(-2, 2)]


@pytest.mark.parametrize(
    "consumer",
    [
        lambda key, x: x * random.uniform(key, x.shape, x.dtype, -1, 1) + 1,
        lambda key, x: np.tanh(x + 0.1 * random.normal(key, x.shape)),
        lambda key, x: np.where(random.bernoulli(key, 0.9, x.shape), x / 0.9, 0),
        lambda key, x: x + random.randint(key, x.shape, 0, 10),
        lambda key, x: (x * random.normal(key, x.shape, x.dtype)).sum(axis=1),
        lambda key, x: random.categorical(key, x),
        lambda key, x: random.split(key, x.shape),
    ],
)
def test_a_draw_fuses_into_its_consumer(lower, consumer):
    counts = lower(consumer, KEY, np.ones((2048, 256), np.float32)).stats
    assert (counts.kernels, counts.temp_bytes) == (1, 0)


# The keys are fixed, so these tests are too. A sound generator passes each for 999 keys in 1,000.
COUNT = 200_000
normal_cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)


def assert_frequencies(draws, weights):
    counts = np.bincount(np.ravel(draws), minlength=len(weights))
    expected = np.divide(weights, np.sum(weights)) * counts.sum()
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0]
    # The cube root of chi-squared over its degrees of freedom is close to normal.
    mean_square, variance = ((counts - expected) ** 2 / expected).sum() / (len(counts) - 1), 2 / 9 / (len(counts) - 1)
    assert np.cbrt(mean_square) < 1 - variance + 3.09 * math.sqrt(variance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_distributions(dtype):
    laws = {
        random.uniform: lambda x: x,
        random.normal: normal_cdf,
        random.exponential: lambda x: 1 - np.exp(-x),
        random.gumbel: lambda x: np.exp(-np.exp(-x)),
    }
    for draw, cdf in laws.items():
        values = draw(KEY, COUNT, dtype)
        distance = np.abs(cdf(np.sort(values).astype(float)) - (np.arange(COUNT) + 0.5) / COUNT).max()
        assert values.dtype == dtype and distance < 1.95 / math.sqrt(COUNT)  # Kolmogorov and Smirnov's test
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 3.29 / math.sqrt(COUNT)


def test_normal_tails():
    edges = np.array([0, 1, 2, 3, 3.5, 4, 4.5, 40])
    sizes = fusee.jit(lambda key: np.abs(random.normal(key, 4_000_000, np.float32)))(KEY)
    assert_frequencies(np.searchsorted(edges[1:], sizes), np.diff(normal_cdf(edges)))


def test_discrete_distributions():
    weights = np.array([1, 0, 5, 2.5, 0.01, 0])
    logits = np.log(weights, out=np.full(6, -np.inf), where=weights > 0)
    assert_frequencies(random.bernoulli(KEY, 0.3, COUNT), [0.7, 0.3])
    assert_frequencies(random.randint(KEY, COUNT, -3, 4) + 3, np.ones(7))
    assert_frequencies(random.randint(KEY, COUNT, 0, 3 * 2**61) >> 61, np.ones(3))  # a modulo would give 3:3:2
    assert_frequencies(random.randint(KEY, COUNT, 0, 3 * 2**61) % 3, np.ones(3))  # and so would a short fraction
    assert_frequencies(random.categorical(KEY, logits, shape=COUNT), weights)
    assert_frequencies(random.choice(KEY, 6, COUNT, p=weights), weights)
    rows = random.permutation(KEY, np.tile(np.arange(4), (COUNT // 4, 1)), 1, independent=True)
    assert_frequencies(np.unique(rows @ 4 ** np.arange(4), return_inverse=True)[1], np.ones(24))
    first, second = random.categorical(KEY, np.tile(logits, (COUNT // 4, 1)), shape=(2, COUNT // 4), replace=False)
    assert_frequencies(first, weights)
    assert_frequencies(second[first == 2], weights * (np.arange(6) != 2))


def test_related_streams_are_independent():
    keys = [KEY, random.key(2025), *random.split(KEY), random.fold_in(KEY, 0), random.fold_in(KEY, 1)]
    streams = [random.bits(key, COUNT // 4) for key in keys]
    streams.append(random.split(KEY, COUNT // 4).astype(np.uint64) @ np.array([2**32, 1], np.uint64))
    assert len(np.unique(streams)) == np.size(streams)
    assert len({number(key) for key in keys} & set(streams[0].tolist())) == 0
    assert_frequencies(sum((stream >> 63).astype(int) << n for n, stream in enumerate(streams)), np.ones(2**7))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda key: random.uniform(3), TypeError, r"fusee.random.key\(seed\)"),
        (lambda key: random.normal(random.split(key)), TypeError, "vmap"),
        (lambda key: random.key(1.5), TypeError, "must be an integer"),
        (lambda key: random.fold_in(key, key), TypeError, "must be a scalar"),
        (lambda key: random.uniform(key, 3, int), ValueError, "float type"),
        (lambda key: random.bits(key, 3, np.int32), ValueError, "unsigned"),
        (lambda key: random.normal(key, -1), ValueError, "negative"),
        (lambda key: random.uniform(key, (), minval=np.zeros(3)), ValueError, "minval has shape"),
        (lambda key: random.randint(key, 3, 0, 2.5), TypeError, "maxval must be an integer"),
        (lambda key: random.categorical(key, np.ones((2, 3)), shape=(3,)), ValueError, "logits"),
        (lambda key: random.choice(key, 3, 4, replace=False), ValueError, "without replacement"),
        (lambda key: random.choice(key, 3, p=np.ones(4)), ValueError, "one weight for each"),
        (lambda key: random.choice(key, 0), ValueError, "empty"),
    ],
)
def test_errors(call, error, message):
    for function in (call, fusee.jit(call)):
        with pytest.raises(error, match=message):
            function(KEY)


SHARED = np.random.default_rng(0)


def through_the_module(x):
    y = np.power(x, 2)
    y = y + np.random.rand(3)
    return y + np.random.rand(3)


def imported_by_name(x):
    return x + standard_normal(3)


def imported_inside(x):
    import numpy.random as legacy

    return x + legacy.normal(size=3)


def in_a_helper_in_a_loop(x):
    return fusee.fori_loop(0, 2, lambda n, y: imported_by_name(y), x)


def from_a_global(x):
    return x + SHARED.random(3)


def from_an_argument(x, rng):
    return x + rng.uniform(size=3)


class Simulation:
    def __init__(self):
        self.rng, self.beta = np.random.default_rng(0), 2.0

    def f(self, x):
        return x * self.beta

    def noise(self):
        return self.rng.normal(size=3)

    def step(self, x):
        return self.f(x) + self.noise()


@pytest.mark.parametrize(
    ("function", "extra"),
    [
        *((f, ()) for f in (through_the_module, imported_by_name, imported_inside, in_a_helper_in_a_loop)),
        (from_a_global, ()),
        (from_an_argument, (np.random.default_rng(0),)),
        (from_an_argument, (np.random.RandomState(0),)),
        (Simulation().step, ()),
    ],
)
def test_numpy_draws_happen_on_each_call(function, extra):
    compiled = fusee.jit(function, backend="numpy")
    assert not np.array_equal(compiled(np.ones(3), *extra), compiled(np.ones(3), *extra))


def test_code_with_no_source_draws_on_each_call():
    compiled = fusee.jit(eval("lambda x: x + SHARED.random(3)"), backend="numpy")
    assert not np.array_equal(compiled(np.ones(3)), compiled(np.ones(3)))


def test_generators_that_are_unused_or_made_inside_do_not_warn():
    with warnings.catch_warnings(action="error"):
        fusee.jit(Simulation().f, backend="numpy")(np.ones(3))
        fusee.jit(lambda x: x + np.random.default_rng(1).random(3), backend="numpy")(np.ones(3))


def test_tracing_does_not_import_numpy_random():
    script = """if True:
        import sys, numpy as np, fusee
        fusee.jit(lambda key: fusee.random.normal(key, 3), backend="numpy")(fusee.random.key(0))
        assert "numpy.random" not in sys.modules
        noisy = fusee.jit(lambda x: x + np.random.rand(3), backend="numpy")
        assert (noisy(np.ones(3)) != noisy(np.ones(3))).all()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
